"""BatchNorm over the whole batch when ranks hold parts of it. Torch's own needs a GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor) -> Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _sum_over_ranks(gradient)


_sum_over_ranks: Callable[[Tensor], Tensor] = _SumOverRanks.apply


class WholeBatchStatistics(TorchFunctionMode):
    """Inside it, a BatchNorm that updates its running statistics sees every rank's rows.

    It uses DDP's own process group, so that no two groups have collectives in flight at once.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.batch_norm and kwargs["training"] and args[1] is not None:
            return self._normalize(*args, **kwargs)
        return function(*args, **kwargs)

    def _normalize(
        self,
        x: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        axes, channels = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
        wide = x.to(running_mean.dtype)
        mine = torch.cat([wide.sum(axes), wide.new_full((1,), x.numel() / x.shape[1])])
        total = _sum_over_ranks(mine)
        count = total[-1].detach()
        mean = total[:-1] / count
        centred = wide - mean.view(channels)
        variance = _sum_over_ranks(centred.square().sum(axes)) / count
        with torch.no_grad():
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * count / (count - 1), momentum)
        gain = (variance + eps).rsqrt() * (1 if weight is None else weight)
        result: Tensor = centred * gain.view(channels)
        return (result if bias is None else result + bias.view(channels)).to(x.dtype)
