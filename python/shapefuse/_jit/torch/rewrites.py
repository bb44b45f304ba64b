"""Operators that are traced by way of others, where PyTorch's own way would not do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shapefuse._jit.torch import recurrent
from shapefuse._operators import Unsupported

aten = torch.ops.aten


def _average_pool(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """For one pixel, the composite would change the strides of a mean in place."""
    if len(sizes) != 2 or not all(type(size) is int and size == 1 for size in sizes):
        raise Unsupported
    return x.mean((-2, -1), keepdim=True)


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    """A place that is listed twice must not count twice in the value's gradient."""
    is_filled = torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True)
    return torch.where(is_filled, value.to(x.dtype), x)


def _batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
    """The composite would pick cuDNN. An empty batch leaves the running statistics as they are."""
    mean, variance, is_training, momentum, epsilon, _ = rest
    if is_training and mean is not None and x.numel() == 0:
        mean = variance = None
    return aten.native_batch_norm(x, weight, bias, mean, variance, is_training, momentum, epsilon)[
        0
    ]


def _geometric(x: Tensor, chance: float, **options: Any) -> Tensor:
    """The decomposition would draw its uniform numbers as integers."""
    if x.is_floating_point():
        raise Unsupported
    return aten.geometric(x.float(), chance, **options).to(x.dtype)


REWRITES: dict[str, Callable[..., Any]] = {
    "adaptive_avg_pool2d.default": _average_pool,
    "batch_norm": _batch_norm,
    "geometric.default": _geometric,
    "index_fill.int_Tensor": _index_fill,
    "mkldnn_rnn_layer.default": recurrent.lstm_layer,
    "max_pool1d.default": aten.max_pool1d.default.decompose,  # which has a kernel for plain tensors
}
