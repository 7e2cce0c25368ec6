"""Image models from Hugging Face, by name or from a folder.

Only transformers' own classes are built and only safetensors files are read, so nothing that comes
with a model is run. A recipe holds the model's configuration, so it is built again offline.
"""

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.auxiliary.preprocessing import Processor
from robust_transfer.errors import InputError, require

# transformers would fetch code or further weights for these.
_NOT_FOLLOWED = ("auto_map", "implementation", "transformers_weights", "_name_or_path")
_REFUSED = ("quantization_config", "use_timm_backbone", "use_pretrained_backbone")
_SAFE = {"trust_remote_code": False}


class ImageModel(nn.Module):
    """A transformers model as a function from normalised pixels to one of its outputs."""

    def __init__(self, model: nn.Module, output: str) -> None:
        super().__init__()
        self.model, self.output = model, output
        self.stretches = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters

    def forward(self, x: Tensor) -> Tensor:
        options = {"interpolate_pos_encoding": True} if self.stretches else {}
        result: Mapping[str, Tensor] = self.model(pixel_values=x, return_dict=True, **options)
        if self.output != "last_hidden_state" and self.output in result:
            return result[self.output].flatten(1)
        found = result["last_hidden_state"]  # take the class token, or the mean of a feature map
        return found[:, 0] if found.ndim == 3 else found.mean((2, 3))


def load(place: str) -> tuple[ImageModel, dict[str, Any]]:
    """The model with the publisher's weights, and its recipe."""
    with _transformers(f"Cannot load {place!r} from Hugging Face") as library:
        settings = library.PretrainedConfig.get_config_dict(place)[0]
        require(settings, f"{place} has no config.json.")
        classifies = any("ForImageClassif" in name for name in settings.get("architectures") or ())
        if not classifies:  # of a model of images and text, such as CLIP, the half for images
            settings = _config(library, settings).to_dict().get("vision_config") or settings
        model, report = _class(library, classifies).from_pretrained(
            place,
            config=_config(library, settings),
            attn_implementation="eager",  # the others have no second derivative
            dtype=torch.float32,
            use_safetensors=True,
            output_loading_info=True,
            **_SAFE,
        )
        require(
            model.main_input_name == "pixel_values",
            f"{place} takes {model.main_input_name}, not images. Only image models are supported.",
        )
        # transformers fills in what the file lacks with random numbers.
        missing = sorted(key for key in report["missing_keys"] if "num_batches" not in key)
        if lacking := [key for key in missing if not key.startswith("pooler.")]:
            raise InputError(f"The weights of {place} lack {', '.join(lacking[:3])}.")
        features = "last_hidden_state" if missing else "pooler_output"
        output = "logits" if classifies else features
        config = _inert(json.loads(model.config.to_json_string(use_diff=False)))
        return ImageModel(model, output), {"huggingface": config, "output": output}


def build(recipe: Mapping[str, Any]) -> ImageModel:
    """The structure that a recipe describes, with random weights."""
    with _transformers("transformers cannot build the stored model") as library:
        config, output = _config(library, recipe["huggingface"]), recipe["output"]
        model = _class(library, output == "logits").from_config(
            config, attn_implementation="eager", dtype=torch.float32, **_SAFE
        )
        return ImageModel(model, output)


def processor_of(place: str) -> Processor:
    problem = (
        "To do without it, set `resize: bilinear` and give size, mean and std. "
        f"The image processor of {place!r} cannot be used"
    )
    with _transformers(problem) as library:
        auto = library.models.auto.image_processing_auto.AutoImageProcessor
        processor = auto.from_pretrained(place, backend="pil", **_SAFE)

    def process(image: Any) -> Tensor:
        with _transformers(problem):
            return torch.as_tensor(processor(image)["pixel_values"][0].copy())

    return process


def class_names(config: Mapping[str, Any]) -> tuple[str, ...] | None:
    """In the order of the outputs, unless they are only transformers' placeholders."""
    labels = config["id2label"]
    names = tuple(str(labels[key]) for key in sorted(labels, key=int))
    return None if len(names) < 2 or all(name.startswith("LABEL_") for name in names) else names


def _class(library: Any, classifies: bool) -> Any:
    return library.AutoModelForImageClassification if classifies else library.AutoModel


def _config(library: Any, settings: Mapping[str, Any]) -> Any:
    kind = settings.get("model_type")
    require(
        kind not in (None, "timm_wrapper", "timm_backbone") or "pretrained_cfg" not in settings,
        "This is a timm model. Give its name under `timm`, as in `timm: resnet18.a1_in1k`.",
    )
    require(
        kind in library.CONFIG_MAPPING,
        f"transformers has no model of the type {kind!r}, and a model's own code is never run. "
        "Upgrade transformers, or build the model in a `factory`.",
    )
    settings = _inert(settings)
    if "mask_ratio" in settings:  # a masked autoencoder would hide random patches
        settings["mask_ratio"] = 0.0
    return library.CONFIG_MAPPING[kind].from_dict(settings)


def _inert(settings: Mapping[str, Any]) -> dict[str, Any]:
    for key in _REFUSED:
        require(not settings.get(key), f"Models that set {key} are not supported.")
    return {
        key: _inert(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if not any(word in str(key) for word in _NOT_FOLLOWED)
    }


@contextmanager
def _transformers(problem: str) -> Iterator[Any]:
    """The library, kept quiet, with its errors explained as `problem`."""
    try:
        import transformers  # optional, and slow to import
    except ImportError as error:
        raise InputError(
            f"transformers cannot be imported ({error}). "
            "Run: pip install 'robust-transfer[huggingface]'"
        ) from error
    logging: Any = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # the library and the hub's client have many kinds of their own
        raise InputError(f"{problem}: {str(error).strip().partition(chr(10))[0]}") from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
