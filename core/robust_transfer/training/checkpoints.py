"""The weights at the end of each fit, one safetensors file a path."""

from pathlib import Path
from urllib.parse import quote

from safetensors.torch import save_file

from robust_transfer.contracts import Fitted

FORMAT = 1


def save_checkpoint(folder: Path, path: str, fitted: Fitted) -> None:
    """Write beside the final name and then rename, so that a crash leaves no half file."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{quote(path.replace('/', '.'), safe='')}.safetensors"
    state = fitted.stage.model.state_dict()
    notes = {"format": FORMAT, "objective": fitted.objective, "steps": fitted.steps}
    save_file(
        {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()},
        file.with_suffix(".partial"),
        metadata={name: str(value) for name, value in notes.items()},
    )
    file.with_suffix(".partial").replace(file)
