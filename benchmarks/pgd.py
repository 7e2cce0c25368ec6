"""PGD beside torchattacks, Foolbox, ART and the bare passes that it needs, with one thread.

    pip install foolbox adversarial-robustness-toolbox && pip install --no-deps torchattacks
    python benchmarks/pgd.py [ROUNDS]

Every contender takes the same steps from the clean input, on a model with frozen weights. They
take turns, and each is timed against the bare passes of the same round.
"""

import ctypes
import sys
import time
import warnings
from collections.abc import Callable
from statistics import median

import foolbox
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier
from attack_models import Case, cifar_cnn_a, mnist_cnn_a
from torch import Tensor, nn

from robust_transfer.attacking import perturb
from robust_transfer.contracts import Scoring
from robust_transfer_plugins.attacks.gradient import PGD
from robust_transfer_plugins.losses.margin import CrossEntropy
from robust_transfer_plugins.threats.balls import L2, Linf

STEPS, ROWS = 20, 128


def deeper() -> Case:
    """Four convolutions with random weights: a network whose passes dominate, as most do."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 32, 1), (32, 32, 2), (32, 64, 1), (64, 64, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.ReLU()]
    case = cifar_cnn_a()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 10)).eval()
    return Case(model, case.x[:24], case.y[:24], "linf", 2 / 255)


def contenders(case: Case, norm: str, eps: float) -> dict[str, Callable[[], Tensor]]:
    model, x, y = case.model.requires_grad_(False), case.x[:ROWS], case.y[:ROWS]
    size, linf = 2.5 * eps / STEPS, norm == "linf"

    def bare() -> Tensor:
        """A gradient for each step, and one forward pass to judge the result."""
        for _ in range(STEPS):
            leaf = x.detach().requires_grad_()
            torch.autograd.grad(nn.functional.cross_entropy(model(leaf), y), leaf)
        model(x)
        return x

    def ours() -> Tensor:
        """Through the host, with all its checks."""
        return perturb(
            PGD(steps=STEPS),
            "pgd",
            model=model,
            forward=lambda candidates, _: model(candidates),
            x=x,
            y=y,
            threat=(Linf if linf else L2)(eps, (0, 1)),
            scoring=Scoring("multiclass", CrossEntropy()),
            generator=torch.Generator(),
        )

    first = (torchattacks.PGD if linf else torchattacks.PGDL2)(model, eps, size, STEPS, False)
    second = (foolbox.attacks.LinfPGD if linf else foolbox.attacks.L2PGD)(
        abs_stepsize=size, steps=STEPS, random_start=False
    )
    wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), x.shape[1:], 10, clip_values=(0, 1), device_type="cpu"
    )
    third = ProjectedGradientDescentPyTorch(
        classifier, "inf" if linf else 2, eps, size, max_iter=STEPS, batch_size=ROWS, verbose=False
    )
    return {
        "bare": bare,
        "ours": ours,
        "torchattacks": lambda: first(x, y),
        "Foolbox": lambda: second(wrapped, x, y, epsilons=eps)[1],
        "ART": lambda: torch.tensor(third.generate(x.numpy(), y.numpy())),
    }


def steady_allocator() -> None:
    """Stop glibc returning freed memory between steps, for every contender alike.

    Whether it does is an accident of the heap's layout, and moves any of the timings by a third.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)


def main() -> None:
    steady_allocator()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 9
    print("Time as a multiple of the bare passes, and the mean cross-entropy reached.")
    print("| Model | Threat | Bare seconds | Ours | torchattacks | Foolbox | ART |")
    print("|---|---|---|---|---|---|---|")
    for build, norm, eps in (
        (mnist_cnn_a, "linf", 0.3),
        (cifar_cnn_a, "linf", 2 / 255),
        (deeper, "linf", 2 / 255),
        (cifar_cnn_a, "l2", 0.5),
        (deeper, "l2", 0.5),
    ):
        case = build()
        runs = contenders(case, norm, eps)
        losses = {
            name: float(nn.functional.cross_entropy(case.model(run()), case.y[:ROWS]))
            for name, run in runs.items()
        }
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(rounds):
            for name, run in runs.items():
                start = time.process_time()
                run()
                seconds[name].append(time.process_time() - start)
        bare = seconds.pop("bare")
        cells = [
            f"{median(t / b for t, b in zip(times, bare, strict=True)):.2f} ({losses[name]:.3f})"
            for name, times in seconds.items()
        ]
        row = [build.__name__, norm, f"{median(bare):.2f}", *cells]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
