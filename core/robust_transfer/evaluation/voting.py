"""A smoothed classifier: a model's majority vote under noise, found by sampling.

The certifier gives the noise, and the share of votes that proves a row. The host draws the votes
and tests them.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Certifier, SmoothingCertifier, Task, Threat
from robust_transfer.errors import InputError, require
from robust_transfer.evaluation.rounding import with_rounding
from robust_transfer.evaluation.subject import outputs_of
from robust_transfer.randomness import stream
from robust_transfer.theory.sequential import leads, looks, share_lower

GIVE_UP = 0.02
"""A row is dropped when its count is this unlikely for any row that could still be proved."""


def smoothing_for(
    certifiers: Sequence[Certifier], threat: Threat, task: Task
) -> SmoothingCertifier | None:
    """The certifier that smooths the model, if there is one, with its noise fixed."""
    found = next((each for each in certifiers if isinstance(each, SmoothingCertifier)), None)
    if found is None:
        return None
    require(
        len(certifiers) == 1,
        "Smoothing replaces the model by its vote under noise, of which other certifiers prove "
        "nothing. List it as the only certifier.",
    )
    require(task.classes, "Smoothing takes a vote among classes, so it does not suit regression.")
    fewest = math.ceil(math.log2(4 / found.alpha))
    require(
        min(found.samples, found.votes) >= fewest,
        f"Smoothing with alpha={found.alpha:g} needs samples and votes of at least {fewest}.",
    )
    return found.sized_for(threat, torch.zeros(1, *task.shape))


def out_of_reach(certifier: SmoothingCertifier, needed: float) -> str | None:
    """A warning if even a unanimous vote would not prove the share that is needed."""
    if needed < share_lower(certifier.samples, *looks(certifier.samples, certifier.alpha)[-1]):
        return None
    return (
        f"Smoothing cannot certify any row: the threat is too large for this noise and "
        f"{certifier.samples:,} samples. Use more noise, or a smaller threat."
    )


def abstains(outputs: Tensor) -> Tensor:
    """Which rows of a smoothed classifier's outputs have no single winner."""
    if outputs.shape[1] == 1:
        return outputs[:, 0] == 0
    return outputs.topk(2).values.diff()[:, 0] == 0


class Smoothed(nn.Module):
    """The class that `base` predicts most often under noise. It has no gradient.

    Its outputs are the logits of the votes' shares. It abstains with a tie between the two leading
    classes, or with 0 if there is one logit. A row's noise is seeded by the row's own values, so
    its result can be repeated and does not depend on the rest of the batch.
    """

    certifier: SmoothingCertifier

    def __init__(
        self, base: nn.Module, certifier: SmoothingCertifier, batch_size: int = 256
    ) -> None:
        super().__init__()
        self.base, self.certifier, self.batch_size = base, certifier, batch_size
        self.passes = 0

    def forward(self, x: Tensor) -> Tensor:
        return self.vote(x)

    def vote(self, x: Tensor, keys: Sequence[object] | None = None) -> Tensor:
        """The outputs. Equal rows get independent noise if their `keys` differ."""
        undecided = torch.ones(len(x), dtype=torch.bool)
        for counts, _, level in self._tallies(x, keys, "vote", self.certifier.votes, undecided):
            first, second = counts.topk(2).values.T
            undecided &= ~torch.from_numpy(leads(first.numpy(), second.numpy(), level))
        counts = counts.where(~undecided[:, None], counts.minimum(second[:, None]))
        logits = (counts + 0.5).log().log_softmax(dim=1)  # the half keeps them finite
        return (logits.diff() if self._one_logit else logits).to(x)

    def certify(
        self, x: Tensor, y: Tensor, threat: Threat, keys: Sequence[object] | None = None
    ) -> Tensor:
        """Whether the class y is proved to keep the majority under every allowed change."""
        needed, limit = self.needed_share(threat, x), self.certifier.samples
        proved = torch.zeros(len(x), dtype=torch.bool)
        if out_of_reach(self.certifier, needed):
            return proved
        # The share of the votes with which the last look would pass.
        every = torch.arange(limit + 1).numpy()
        passing = (share_lower(every, *looks(limit, self.certifier.alpha)[-1]) <= needed).mean()
        active = ~proved
        for counts, draws, level in self._tallies(x, keys, "certify", limit, active):
            hits = counts.gather(1, y.cpu()[:, None])[:, 0].numpy()
            proved |= active & torch.from_numpy(share_lower(hits, draws, level) > needed)
            hopeless = 1 - share_lower(draws - hits, draws, GIVE_UP) < passing
            active &= ~proved & ~torch.from_numpy(hopeless)
        return proved

    def shares(self, x: Tensor, y: Tensor) -> Tensor:
        """A lower bound on each row's share of votes for y, from all the draws of `certify`."""
        best, every = torch.zeros(len(x), dtype=torch.float64), torch.ones(len(x), dtype=torch.bool)
        for counts, draws, level in self._tallies(
            x, None, "certify", self.certifier.samples, every
        ):
            hits = counts.gather(1, y.cpu()[:, None])[:, 0].numpy()
            best = best.maximum(torch.from_numpy(share_lower(hits, draws, level)))
        return best

    def needed_share(self, threat: Threat, x: Tensor) -> float:
        """The share of votes that proves a row. It allows for rounding, and is at least half."""
        exact = x.cpu().double()
        needed = self.certifier.needed_share(with_rounding(threat, exact, x.dtype), exact)
        return 1.0 if math.isnan(needed) else max(needed, 0.5)

    @torch.no_grad()
    def require_independent_votes(self, x: Tensor) -> None:
        copies = x[:1].expand(8, *x.shape[1:]).contiguous()
        copies = copies + self.certifier.noise(copies, stream(0, device=x.device))
        together = outputs_of(self.base, copies)
        apart = torch.cat([outputs_of(self.base, part) for part in copies.split([3, 5])])
        types = [x.dtype, *(p.dtype for p in self.base.parameters() if p.is_floating_point())]
        share = max(1e-3, *(16 * torch.finfo(dtype).eps for dtype in types))
        limit = share * float(together.nan_to_num(0.0, 0.0, 0.0).abs().max())
        if not torch.allclose(together, apart, 0, limit, equal_nan=True):
            raise InputError(
                "Smoothing needs independent votes, but the model's output for a row changes "
                "from call to call, or with the other rows of its batch."
            )

    @torch.no_grad()
    def _tallies(
        self, x: Tensor, keys: Sequence[object] | None, purpose: str, limit: int, active: Tensor
    ) -> Iterator[tuple[Tensor, int, float]]:
        """Draw votes, and pause at each sample size that the sequential test looks at.

        It yields the counts (rows, classes), the sample size and the test's level there. The caller
        clears `active` for the rows that need no more votes.
        """
        width = outputs_of(self.base, x[:1]).shape[1]
        self._one_logit, classes = width == 1, max(width, 2)
        digests = (hashlib.blake2b(row.tobytes()).hexdigest() for row in x.cpu().float().numpy())
        generators = [
            stream(0, purpose, digest, key, device=x.device)
            for digest, key in zip(digests, keys or [None] * len(x), strict=True)
        ]
        counts, drawn = torch.zeros(len(x), classes, dtype=torch.long), 0
        for draws, level in looks(limit, self.certifier.alpha):
            while drawn < draws:
                size = min(draws - drawn, self.batch_size)
                for rows in active.nonzero()[:, 0].split(self.batch_size // size):
                    if len(rows):
                        copies = [(x[row], generators[row]) for row in rows.tolist()]
                        counts[rows] += self._counts(copies, size, classes)
                drawn += size
            yield counts, draws, level
            if not active.any():
                return

    def _counts(
        self, rows: Sequence[tuple[Tensor, torch.Generator]], size: int, classes: int
    ) -> Tensor:
        noisy = [x + self.certifier.noise(x.expand(size, *x.shape), draw) for x, draw in rows]
        outputs = outputs_of(self.base, torch.cat(noisy))
        self.passes += len(outputs)
        chosen = (outputs[:, 0] > 0).long() if self._one_logit else outputs.argmax(dim=1)
        chosen = chosen.masked_fill(outputs.isnan().any(dim=1), classes).cpu().view(-1, size)
        counts = chosen.new_zeros(len(rows), classes + 1)  # NaN is a vote for no class
        return counts.scatter_add(1, chosen, torch.ones_like(chosen))[:, :classes]
