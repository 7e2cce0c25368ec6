"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, 1998), as two-way splits."""

from dataclasses import dataclass, replace
from itertools import combinations

import torch

from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.errors import require
from robust_transfer_plugins.datasets.arrays import Arrays


@dataclass(frozen=True)
class Digits:
    """8×8 digits in [0, 1]. Each task asks which of two groups of digits an image belongs to."""

    sources: int = 32
    """The number of source tasks. Each splits the ten digits into two groups in its own way."""
    source_size: int = 1200
    """The number of images that the sources label. The target never sees them."""
    train_size: int = 40
    """The number of the target's training images."""
    validation_size: int = 0
    """The number of the target's validation images."""
    target: tuple[int, ...] | None = None
    """The digits of the target's positive class. With null, five are drawn with the seed."""
    held_out_share: float = 0.0
    """The share of the remaining images that is kept for held-out tasks, and not for testing.
    With 0, held-out tasks take a fifth of the sources' images."""
    test_size: int | None = None
    """The number of test images, which may be 0. With null, it is all that are left."""
    share_images: bool = True
    """With true, every source labels the same images. With false, the images are divided among the
    sources, which makes the sources independent."""

    def __post_init__(self) -> None:
        require(
            0 <= self.sources <= 125, "sources must be 0 to 125: there are only 126 even splits."
        )
        require(
            min(self.source_size, self.train_size) > 1, "source_size and train_size must exceed 1."
        )
        require(self.validation_size >= 0, "validation_size cannot be negative.")
        require(
            self.share_images or self.source_size >= 3 * self.sources,
            "Without share_images, source_size must give each source at least 3 images.",
        )
        require((self.test_size or 0) >= 0, "test_size cannot be negative.")
        require(0 <= self.held_out_share < 1, "held_out_share must be at least 0 and below 1.")
        require(
            self.target is None or (self.target and set(self.target) < set(range(10))),
            "target must list some, but not all, of the digits 0 to 9.",
        )

    def load(self, generator: torch.Generator) -> Tasks:
        return self.load_holding_out(generator, 0)

    def load_holding_out(self, generator: torch.Generator, count: int) -> Tasks:
        """Held-out tasks are further splits. They label the target's training images too."""
        from sklearn.datasets import load_digits  # slow to import

        images, labels = load_digits(return_X_y=True)
        x, digit = torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels)
        sizes = [self.source_size, self.train_size, self.validation_size]
        require(
            sum(sizes) < len(x), f"data: the sizes leave none of the {len(x):,} images for testing."
        )
        order = torch.randperm(len(x), generator=generator)
        shared, train, validation, test = order.split([*sizes, len(x) - sum(sizes)])
        spare, test = test.tensor_split([int(self.held_out_share * len(test))])
        require(
            (self.test_size or 0) <= len(test),
            f"data.test_size is {self.test_size}, but only {len(test):,} images are left.",
        )
        test = test[: self.test_size]

        # Every group holds the digit 0, so no two are the same split seen from opposite sides.
        splits = [frozenset((0, *others)) for others in combinations(range(1, 10), 4)]
        splits = [splits[index] for index in torch.randperm(len(splits), generator=generator)]
        target = frozenset(self.target or splits[0])
        others = [split for split in splits if target not in (split, frozenset(range(10)) - split)]

        def task(group: frozenset[int], inputs: torch.Tensor, rows: torch.Tensor) -> Task:
            names = [
                "".join(str(d) for d in range(10) if (d in group) == side) for side in (False, True)
            ]
            y = torch.isin(digit[rows], torch.tensor(sorted(group))).long()
            return Task(f"{names[1]}-vs-{names[0]}", inputs, y, tuple(names))

        def target_task(rows: torch.Tensor) -> Task:
            sides = (", ".join(map(str, sorted(s))) for s in (target, set(range(10)) - target))
            return replace(task(target, x[rows], rows), name=f"digits {' against '.join(sides)}")

        held = others[-count:] if 0 < count < len(others) else []
        if held and not self.held_out_share:
            spare, shared = shared.tensor_split([len(shared) // 5])
        used = others[: min(self.sources, len(others) - len(held))]
        rows = torch.cat([train, validation, spare])
        pool, held_pool = x[shared], x[rows]
        sources = [task(group, pool, shared) for group in used]
        if not self.share_images:
            sources = [t.select(slice(i, None, len(used))) for i, t in enumerate(sources)]
        return Tasks(
            sources=tuple(sources),
            held_out_tasks=tuple(task(group, held_pool, rows) for group in held),
            train=target_task(train),
            test=target_task(test),
            validation=target_task(validation) if len(validation) else None,
            inputs=Inputs((1, 8, 8), encoding={"layout": "channels_last", "bytes": True}),
        )

    read_inputs = staticmethod(Arrays.read_inputs)


OFFERS = {"digits": Digits}
