"""The `auxiliary` keys of a config: where trained models come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from robust_transfer.errors import require


@dataclass(frozen=True, kw_only=True)
class AuxiliaryConfig:
    """A trained model to transfer from, or source tasks to train one model each on.

    The keys `crop`, `size`, `channels`, `mean`, `std` and `shape` turn the run's inputs into the
    model's, and apply in that order.
    """

    run: str | None = None
    """The id of an earlier run."""
    store: str | None = None
    """The tracking URI of that earlier run. With null, it is this run's."""
    factory: str | None = None
    """`module:callable`, which takes no arguments and returns an nn.Module."""
    timm: str | None = None
    """The name of a timm model, such as `resnet18.a1_in1k`."""
    huggingface: str | None = None
    """An image model's name, such as facebook/dinov2-small, or the folder that it was saved in."""
    onnx: Path | None = None
    """An ONNX file."""
    weights: Path | None = None
    """A state dict or safetensors file for `factory`, or in place of timm's own weights."""
    model: Any = None
    """From Python, an nn.Module or a fitted scikit-learn model or pipeline."""
    sources: tuple[str, ...] | None = None
    """A list of source tasks, or `all`. One model is trained on each."""

    crop: int | None = None
    """Keep the central square of this side."""
    size: int | tuple[int, int] | None = None
    """Resize to this side, or to [height, width]."""
    channels: Literal[1, 3] | None = None
    """3 repeats a grey image as colour, and 1 averages a colour image to grey."""
    mean: tuple[float, ...] | None = None
    """Subtract this: one number, one for each channel, or one for each feature."""
    std: tuple[float, ...] | None = None
    """Divide by this, which has the same form as `mean`."""
    shape: tuple[int, ...] | None = None
    """Give each input this shape, such as [784]."""

    classes: tuple[str, ...] | None = None
    """The names of the model's classes, in the order of its outputs."""
    outputs: Mapping[str, tuple[str, ...]] | None = None
    """For each of the target's classes, the model's classes that stand for it."""
    match: Literal["names", "position"] = "names"
    """Pair the model's classes and features with the target's by their `names`, where the model has
    names for them, or by `position`."""
    returns: Literal["auto", "logits", "probabilities"] = "auto"
    """Whether a classifier returns `logits` or `probabilities`. `auto` finds out by running it."""
    weights_key: str | None = None
    """Which set of weights to take from a file that holds several, such as `ema`."""
    resize: Literal["publisher", "bilinear"] = "publisher"
    """`publisher` resizes and crops as a timm or Hugging Face model's publisher does. `bilinear`
    keeps the whole image."""

    @staticmethod
    def shorthand(value: Any) -> dict[str, Any]:
        """The keys that a bare value stands for: the word `sources`, a run's id, or a model."""
        if isinstance(value, str):
            return {"sources": "all"} if value == "sources" else {"run": value}
        return {"model": value}

    def __post_init__(self) -> None:
        keys = ("run", "factory", "timm", "huggingface", "onnx", "model", "sources")
        given = [key for key in keys if getattr(self, key) is not None]
        require(
            len(given) == 1 or given == ["factory", "model"],
            f"Give one of {', '.join(keys)}{', not ' if given else ''}{' and '.join(given)}."
            + (" A weights file needs the factory that builds its model." * bool(self.weights)),
        )
        require(
            self.weights is None or given in (["factory"], ["timm"]),
            "weights goes with factory or timm.",
        )
        require(self.weights_key is None or self.weights, "weights_key goes with weights.")
        require(self.store is None or self.run, "store goes with run.")
        sides = self.size if isinstance(self.size, tuple) else (self.size,)
        sizes = (*sides, self.crop, *(self.shape or ()))
        require(all(s is None or s > 0 for s in sizes), "crop, size and shape must be positive.")
        require(all(s > 0 for s in self.std or ()), "std must be positive.")
        steps = (self.crop, self.size, self.channels, self.mean, self.std, self.shape)
        require(
            self.sources is None or not any(steps),
            "Models trained on sources take the run's inputs as they are, so leave out "
            "crop, size, channels, mean, std and shape.",
        )
