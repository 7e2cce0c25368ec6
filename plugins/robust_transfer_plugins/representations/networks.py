"""ReLU networks, built only from layers that can be stored and certified."""

import math
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from robust_transfer.errors import require
from robust_transfer.nn import Normalize, Sum, limit_layer_norms, lipschitz_bound


@dataclass(frozen=True, kw_only=True)
class Network:
    features: int | None = 64
    """The width of the last, fully connected layer. With null, that layer is left out."""
    normalize: bool = True
    """Whether to standardise the inputs first. The statistics come from the sources, or from the
    target's training rows where no source is used."""
    batch_norm: bool = False
    """Whether to add batch normalisation to each layer."""
    norm_limit: float | None = None
    """A limit on the operator norm of every layer, which is enforced after each step."""
    init_std: float | None = None
    """One standard deviation for the initial weights of all layers. With null, torch's default
    applies, which is smaller for layers with more inputs. With `batch_norm`, one deviation lets one
    learning rate suit both wide and narrow layers."""
    clip: tuple[float, float] | None = None
    """Clip raw inputs to this range first, so that changes to values well outside it do nothing. It
    needs `normalize: false`."""

    def __post_init__(self) -> None:
        sizes = (self.features, *getattr(self, "hidden", ()), *getattr(self, "channels", ()))
        require(all(size is None or size > 0 for size in sizes), "Layer sizes must be positive.")
        require(self.norm_limit is None or self.norm_limit > 0, "norm_limit must be positive.")
        require(self.init_std is None or self.init_std > 0, "init_std must be positive.")
        require(
            self.clip is None or (self.clip[0] < self.clip[1] and not self.normalize),
            "clip needs a lower and a higher value, and normalize: false.",
        )
        require(
            not (self.batch_norm and self.norm_limit),
            "batch_norm rescales every layer, which would undo norm_limit. Choose one.",
        )

    def constrain(self, module: nn.Module) -> None:
        if self.norm_limit is not None:
            limit_layer_norms(module, self.norm_limit)

    def lipschitz(self, module: nn.Module) -> float | None:
        return None if self.norm_limit is None else lipschitz_bound(module, self.norm_limit)

    def _network(self, *layers: nn.Module) -> nn.Module:
        if self.clip is None:
            return nn.Sequential(*layers)
        low, width = self.clip[0], self.clip[1] - self.clip[0]
        # Built from ReLUs, which every certifier knows. The lower end becomes 0, as padding is.
        cuts = [_shift(low, 1), nn.ReLU(), _shift(width, -1), nn.ReLU(), _shift(width, -1)]
        return nn.Sequential(*cuts, *layers)

    def _dense(self, inputs: int, outputs: int) -> list[nn.Module]:
        norm = [nn.BatchNorm1d(outputs)] if self.batch_norm else []
        return [self._started(nn.Linear(inputs, outputs)), *norm, nn.ReLU()]

    def _last(self, inputs: int) -> list[nn.Module]:
        return self._dense(inputs, self.features) if self.features else []

    def _conv(self, inputs: int, outputs: int, stride: int, kernel: int = 3) -> list[nn.Module]:
        norm = [nn.BatchNorm2d(outputs)] if self.batch_norm else []
        return [self._started(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)), *norm]

    def _started(self, layer: nn.Linear | nn.Conv2d) -> nn.Module:
        if self.init_std:
            nn.init.normal_(layer.weight, std=self.init_std)
        return layer


def _shift(origin: float, sign: int) -> nn.Module:
    """x ↦ sign · (x − origin)."""
    layer = Normalize((1,))
    layer.mean.fill_(origin)
    layer.deviation.fill_(sign)
    return layer


def _as_image(shape: tuple[int, ...]) -> tuple[list[nn.Module], tuple[int, ...]]:
    """Layers that give a grey image its channel axis, and the shape after them."""
    require(
        len(shape) in (2, 3),
        f"A convolutional representation needs images (channels, height, width), but each input "
        f"has shape {shape}. Use representation=mlp.",
    )
    return ([nn.Unflatten(1, (1, shape[0]))], (1, *shape)) if len(shape) == 2 else ([], shape)


@dataclass(frozen=True)
class MLP(Network):
    """Fully connected ReLU layers."""

    hidden: tuple[int, ...] = (64,)
    """The width of each layer before the last."""

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        sizes = (math.prod(shape), *self.hidden)
        hidden = (layer for pair in pairwise(sizes) for layer in self._dense(*pair))
        return self._network(nn.Flatten(), *hidden, *self._last(sizes[-1]))


@dataclass(frozen=True)
class CNN(Network):
    """Convolutions, then one fully connected layer."""

    channels: tuple[int, ...] = (16, 32)
    """The number of output channels of each convolution."""
    strides: tuple[int, ...] | None = None
    """The stride of each convolution. With null, it is 1 if there are `pools`. Otherwise the last
    layers halve the image, for as long as that leaves 4 pixels a side."""
    kernels: tuple[int, ...] | None = None
    """The side of each convolution's kernel, an odd number. With null, it is 3."""
    pools: tuple[int, ...] | None = None
    """The side of the max-pooling after each convolution. 1 means no pooling."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("strides", "kernels", "pools"):
            sizes = getattr(self, name)
            require(
                sizes is None or (len(sizes) == len(self.channels) and min(sizes, default=1) > 0),
                f"{name} needs one positive entry for each entry of channels.",
            )
        require(all(side % 2 for side in self.kernels or ()), "kernels must be odd.")

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        layers, (inputs, height, width) = _as_image(shape)
        halvings = 0 if self.pools else int(math.log2(max(min(height, width) / 4, 1)))
        depth = len(self.channels)
        strides = self.strides or [2 if depth - index <= halvings else 1 for index in range(depth)]
        sizes = (self.channels, strides, self.kernels or [3] * depth, self.pools or [1] * depth)
        for outputs, stride, kernel, pool in zip(*sizes, strict=True):
            convolution, *norm = self._conv(inputs, outputs, stride, kernel)
            pooling = [nn.MaxPool2d(pool, ceil_mode=True)] if pool > 1 else []
            layers += [convolution, *pooling, *norm, nn.ReLU()]
            inputs, height, width = outputs, *(-(-n // (stride * pool)) for n in (height, width))
        return self._network(*layers, nn.Flatten(), *self._last(inputs * height * width))


@dataclass(frozen=True)
class ResNet(Network):
    """One residual block for each entry of `channels`; all but the first halve the image."""

    channels: tuple[int, ...] = (16, 32)
    """The number of channels in each residual block."""

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        require(self.channels, "representation.channels cannot be empty.")
        layers, (colours, height, width) = _as_image(shape)
        inputs = self.channels[0]
        layers += [*self._conv(colours, inputs, 1), nn.ReLU()]
        for index, outputs in enumerate(self.channels):
            stride = 2 if index else 1
            residual = [
                *self._conv(inputs, outputs, stride),
                nn.ReLU(),
                *self._conv(outputs, outputs, 1),
            ]
            shortcut = self._conv(inputs, outputs, stride, kernel=1) if index else []
            layers += [Sum(nn.Sequential(*shortcut), nn.Sequential(*residual)), nn.ReLU()]
            inputs, height, width = outputs, -(-height // stride), -(-width // stride)
        return self._network(*layers, nn.Flatten(), *self._last(inputs * height * width))


@dataclass(frozen=True, kw_only=True)
class PreActResNet(Network):
    """A pre-activation ResNet (He et al., 2016). By default, the ResNet-18 for 32×32 images."""

    channels: tuple[int, ...] = (64, 128, 256, 512)
    """The width of each group of blocks. All groups but the first halve the image."""
    blocks: int = 2
    """Residual blocks in each group."""
    features: int | None = None
    """The width of a fully connected layer after the average pooling. With null, there is none."""
    batch_norm: bool = True
    """Whether to add batch normalisation before each ReLU."""

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        require(self.channels and self.blocks > 0, "channels and blocks cannot be empty or zero.")
        layers, (colours, _, _) = _as_image(shape)
        inputs = self.channels[0]
        layers.append(self._plain_conv(colours, inputs, 1))
        for group, outputs in enumerate(self.channels):
            for block in range(self.blocks):
                layers += self._block(inputs, outputs, 2 if group and not block else 1)
                inputs = outputs
        pooled = [*self._activation(inputs), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return self._network(*layers, *pooled, *self._last(inputs))

    def _block(self, inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        residual = [
            self._plain_conv(inputs, outputs, stride),
            *self._activation(outputs),
            self._plain_conv(outputs, outputs, 1),
        ]
        if stride == 1:
            return [Sum(nn.Sequential(), nn.Sequential(*self._activation(inputs), *residual))]
        shortcut = nn.Sequential(self._plain_conv(inputs, outputs, stride, kernel=1))
        return [*self._activation(inputs), Sum(shortcut, nn.Sequential(*residual))]

    def _activation(self, channels: int) -> list[nn.Module]:
        return [*([nn.BatchNorm2d(channels)] if self.batch_norm else []), nn.ReLU()]

    def _plain_conv(self, inputs: int, outputs: int, stride: int, kernel: int = 3) -> nn.Module:
        bias = not self.batch_norm
        return self._started(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias))


OFFERS = {"mlp": MLP, "cnn": CNN, "resnet": ResNet, "preact_resnet": PreActResNet}
