"""All that checks and fingerprints need to know about some inputs, gathered in one pass."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_VALUES_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False)
class Survey:
    sha256: bytes
    """Of the rows' bytes, end to end."""
    extremes: Tensor
    """(2, ...): each feature's lowest and highest value, as stored."""
    digests: Tensor
    """(rows,): see `row_digests`."""
    keys: Tensor
    """Like `digests`, but the same for 0 and -0. Equal rows have equal keys."""

    @classmethod
    def of(cls, batches: Iterable[tuple[Tensor, Tensor]]) -> "Survey":
        """From batches of rows, each with its `digests_and_keys`."""
        whole, extremes, found = hashlib.sha256(), list[Tensor](), bytearray()
        for x, hashes in batches:
            whole.update(x.contiguous().numpy().data)
            extremes = [x.amin(dim=0), x.amax(dim=0), *extremes]
            extremes = list(torch.stack(extremes).aminmax(dim=0))
            found += hashes.numpy().tobytes()  # a worker's tensor holds a file open
        digests, keys = torch.frombuffer(found, dtype=torch.long).view(-1, 2).T.clone()
        return cls(whole.digest(), torch.stack(extremes), digests, keys)


def row_digests(x: Tensor) -> Tensor:
    """64 bits for each row, from the float32 values that a model would be given."""
    found = bytearray()
    for part in x.detach().cpu().split(max(1, _VALUES_AT_ONCE // max(1, x[:1].numel()))):
        values = part.float() / 255 if part.dtype == torch.uint8 else part.float()
        for row in values.contiguous().numpy():
            found += hashlib.sha256(row.data).digest()[:8]
    return torch.from_numpy(np.frombuffer(found, "<i8").copy())


def digests_and_keys(x: Tensor) -> Tensor:
    """(rows, 2). Adding zero turns -0 into 0."""
    digests = row_digests(x)
    signed_zeros = x.is_floating_point() and bool((x.signbit() & (x == 0)).any())
    return torch.stack([digests, row_digests(x + 0.0) if signed_zeros else digests], dim=1)
