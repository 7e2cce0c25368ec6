"""Finding the Datasets behind a torch DataLoader or a LightningDataModule."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate, default_convert

from robust_transfer.errors import require

_LOADERS = {"train": "train_dataloader", "validation": "val_dataloader", "test": "test_dataloader"}
_MOST_LISTED = 16 * 2**30


def loaders_of(module: Any, warnings: list[str]) -> dict[str, Any]:
    """The module's loaders by their use."""
    module.prepare_data()
    warnings += [
        f"The data module's {name} is not used: only its datasets are read."
        for name in ("on_before_batch_transfer", "on_after_batch_transfer")
        if _own_method(module, name)
    ]
    loaders = {}
    for use, name in _LOADERS.items():
        if (method := _own_method(module, name)) is None:
            continue
        if use != "validation":
            module.setup("fit" if use == "train" else "test")
        loader = method()
        if isinstance(loader, list | tuple | dict):
            require(len(loader) < 2, f"data.dataset: {name} must return one DataLoader.")
            loader = next(iter(loader.values() if isinstance(loader, dict) else loader), None)
        if loader is not None:
            loaders[use] = loader
    require("train" in loaders, "data.dataset is a data module with no train_dataloader.")
    return loaders


def _own_method(module: Any, name: str) -> Any:
    """Lightning is not imported: its base class's methods are known by their names."""
    method = getattr(module, name, None)
    return None if getattr(method, "__qualname__", "").startswith("DataHooks.") else method


def dataset_behind(given: Any, what: str, warnings: list[str]) -> Any:
    """A Dataset that can be indexed. A loader's batch size, order and workers are not used."""
    if isinstance(given, DataLoader):
        if given.collate_fn not in (default_collate, default_convert):
            warnings.append("The DataLoader's collate_fn is not used: only its dataset is read.")
        sampler: Any = getattr(given.batch_sampler, "sampler", given.sampler)
        # A sampler of some rows is how many programs divide one dataset between loaders.
        rows = getattr(sampler, "indices", sampler)
        chosen = isinstance(rows, list | tuple | range | np.ndarray | torch.Tensor)
        dataset: Any = given.dataset
        sized = isinstance(sampler, Sized) and isinstance(dataset, Sized)
        if not chosen and sized and len(sampler) != (count := len(dataset)):
            warnings.append(
                f"The DataLoader's sampler yields {len(sampler):,} rows, but it is not used: all "
                f"{count:,} rows of its dataset are read. Choose rows with torch's Subset."
            )
        given = Subset(dataset, sorted(map(int, rows))) if chosen else dataset
    if isinstance(given, IterableDataset):
        warnings.append(
            f"{what} is an IterableDataset, so it is read once, into memory. Any random "
            "transforms in it do not run again."
        )
        return _listed(given)
    require(
        hasattr(given, "__getitem__") and hasattr(given, "__len__"),
        f"{what} must be a torch Dataset, a DataLoader or a LightningDataModule, "
        f"not {type(given).__name__}.",
    )
    return given


def _listed(dataset: IterableDataset[Any]) -> list[Any]:
    items, size = [], 0
    for item in dataset:
        items.append(item)
        size += getattr(item[0], "nbytes", 0) if isinstance(item, tuple | list) and item else 0
        require(
            size <= _MOST_LISTED, "An IterableDataset is held in memory, so its limit is 16 GiB."
        )
    return items
