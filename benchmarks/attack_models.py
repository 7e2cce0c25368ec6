"""The models that the attack benchmarks share: three public ones, and some trained on the spot."""

import gzip
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from robust_transfer.nn import Normalize

ROWS = 200


@dataclass(frozen=True)
class Case:
    model: nn.Module
    x: Tensor
    y: Tensor
    norm: str
    eps: float

    @property
    def threat(self) -> dict:
        return {"name": self.norm, "eps": self.eps, "domain": [0, 1]}


class Quantize(nn.Module):
    """Round each pixel to one of a few levels. Its gradient is zero, which protects nothing."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.gaps = levels - 1

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gaps).round() / self.gaps


class WinnersTakeAll(nn.Module):
    """Keep the largest eighth of the units. The jumps mislead gradients without flattening them."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (x >= x.topk(x.shape[1] // 8, dim=1).values[:, -1:])


def data_folder() -> Path:
    if "ROBUST_TRANSFER_TEST_DATA" not in os.environ:
        sys.exit("Set ROBUST_TRANSFER_TEST_DATA to the folder of data sets and public models.")
    return Path(os.environ["ROBUST_TRANSFER_TEST_DATA"])


def mnist() -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        raw = gzip.decompress((data_folder() / "mnist" / name).read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    images = read("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return images / 255, read("t10k-labels-idx1-ubyte.gz", 8).long()


def usps(split: str) -> tuple[Tensor, Tensor]:
    arrays = np.load(data_folder() / "usps" / "usps.npz")
    images = torch.tensor(arrays[f"{split}_data"]).float().view(-1, 1, 16, 16)
    return images.clamp(0, 1), torch.tensor(arrays[f"{split}_target"]).long()


def network(channels: int, side: int, classes: int = 10, width: int = 16) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, width, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 4, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * width * (side // 4) ** 2, 100),
        nn.ReLU(),
        nn.Linear(100, classes),
    )


def published(path: str, channels: int, side: int) -> nn.Module:
    model = network(channels, side)
    model.load_state_dict(torch.load(data_folder() / "models" / path, "cpu", weights_only=True))
    return model.eval()


def cnn_a_rows(name: str) -> tuple[Tensor, Tensor]:
    folder = data_folder() / "models" / "cnn_a" / name
    x = torch.tensor(np.load(folder / "X_sdp.npy")).float().permute(0, 3, 1, 2)
    return x.clone(memory_format=torch.contiguous_format), torch.tensor(
        np.load(folder / "y_sdp.npy")
    ).long()


def train(model: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float, epochs: int) -> nn.Module:
    """Adversarial training with three steps of PGD, and eps ramped up over the first half."""
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(50)]
    for step, rows in enumerate(batches):
        radius, clean = eps * min(1, 2 * (step + 1) / len(batches)), x[rows]
        point = clean.clone()
        for _ in range(3 if eps else 0):
            loss = cross_entropy(model(point.requires_grad_()), y[rows])
            (slope,) = torch.autograd.grad(loss, point)
            change = point.detach() - clean
            if norm == "linf":
                change = (change + radius / 2 * slope.sign()).clamp(-radius, radius)
            else:
                slope = nn.functional.normalize(slope, dim=(1, 2, 3))
                change = (change + radius / 2 * slope).renorm(2, 0, radius)
            point = (clean + change).clamp(0, 1)
        optimiser.zero_grad()
        cross_entropy(model(point), y[rows]).backward()
        optimiser.step()
    return model.eval()


def mnist_cnn_a() -> Case:
    model = published("cnn_a/mnist_cnn_a_adv.model", 1, 28)
    return Case(model, *cnn_a_rows("mnist"), "linf", 0.3)


def cifar_cnn_a() -> Case:
    normalize = Normalize((3, 1, 1))
    normalize.mean[:, 0, 0] = torch.tensor([125.3, 123.0, 113.9]) / 255
    normalize.deviation[:, 0, 0] = torch.tensor([63.0, 62.1, 66.7]) / 255
    model = nn.Sequential(normalize, published("cnn_a/cifar_cnn_a_adv.model", 3, 32)).eval()
    return Case(model, *cnn_a_rows("cifar"), "linf", 2 / 255)


def wong_kolter() -> Case:
    x, y = mnist()
    return Case(published("wong_kolter/mnist.pth", 1, 28), x[:ROWS], y[:ROWS], "linf", 0.1)


def two_classes() -> Case:
    """MNIST's fours against its nines."""
    torch.manual_seed(0)
    x, y = mnist()
    x, y = x[(y == 4) | (y == 9)], (y[(y == 4) | (y == 9)] == 9).long()
    model = train(network(1, 28, classes=2, width=8), x[ROWS:], y[ROWS:], "linf", 0.15, epochs=8)
    return Case(model, x[:ROWS], y[:ROWS], "linf", 0.15)


def usps_l2() -> Case:
    torch.manual_seed(0)
    model = train(network(1, 16), *usps("train"), "l2", 1.0, epochs=3)
    x, y = usps("test")
    return Case(model, x[:ROWS], y[:ROWS], "l2", 1.0)


def usps_masked() -> Case:
    """An ordinary network behind a quantiser."""
    torch.manual_seed(0)
    model = train(nn.Sequential(Quantize(16), network(1, 16)), *usps("train"), "linf", 0, epochs=4)
    x, y = usps("test")
    return Case(model, x[:ROWS], y[:ROWS], "linf", 0.1)


def usps_mlp(activation: nn.Module, trained_eps: float, eps: float) -> Case:
    torch.manual_seed(1)
    hidden = nn.Linear(256, 128), activation, nn.Linear(128, 128), activation
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))
    model, (x, y) = train(model, *usps("train"), "linf", trained_eps, epochs=3), usps("test")
    return Case(model, x[ROWS : 2 * ROWS], y[ROWS : 2 * ROWS], "linf", eps)


def usps_tanh() -> Case:
    return usps_mlp(nn.Tanh(), 0.15, 0.15)


def usps_winners() -> Case:
    return usps_mlp(WinnersTakeAll(), 0, 0.06)


def mnist_cnn_a_l2() -> Case:
    """A network that was trained under linf has poor gradients for an l2 attack."""
    case = mnist_cnn_a()
    return Case(case.model, case.x[:100], case.y[:100], "l2", 2.0)


CASES = {
    build.__name__: build
    for build in (mnist_cnn_a, cifar_cnn_a, wong_kolter, two_classes, usps_l2, usps_masked)
}
OTHER_CASES = {build.__name__: build for build in (usps_tanh, usps_winners, mnist_cnn_a_l2)}
