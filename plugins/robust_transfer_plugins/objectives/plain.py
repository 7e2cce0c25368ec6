"""The configured loss itself: on clean inputs, on attacked ones, or at its certified worst."""

from dataclasses import dataclass

from torch import Tensor

from robust_transfer.contracts import Batch, ObjectiveTraits


def _with_clean_loss(worst: Tensor, batch: Batch) -> Tensor:
    share = batch.training.clean_weight
    return worst.lerp(batch.loss(), share) if share else worst


@dataclass(frozen=True)
class Standard:
    """The loss on the inputs as they are."""

    traits = ObjectiveTraits(attacks=False, plain_loss="clean")

    def value(self, batch: Batch) -> Tensor:
        return batch.loss()


@dataclass(frozen=True)
class Adversarial:
    """The loss on the inputs that the attack finds (Madry et al., 2018)."""

    traits = ObjectiveTraits(plain_loss="attacked")

    def value(self, batch: Batch) -> Tensor:
        return _with_clean_loss(batch.loss(batch.attacked()), batch)


@dataclass(frozen=True)
class Certified:
    """The largest loss that interval bounds allow (Gowal et al., 2018)."""

    traits = ObjectiveTraits(attacks=False, certifies=True, plain_loss="certified")

    def value(self, batch: Batch) -> Tensor:
        return _with_clean_loss(batch.certified_loss(), batch)


OFFERS = {"standard": Standard, "adversarial": Adversarial, "certified": Certified}
