"""Hardshrink, whose trace takes a bound that its dtype cannot hold."""

import torch

from shapefuse._torch.composites.table import composes


@composes(torch.ops.aten.hardshrink.default)
def hardshrink(x: torch.Tensor, lambd: float = 0.5) -> torch.Tensor:
    return torch.where(x.abs() <= torch.full_like(x, lambd), 0, x)
