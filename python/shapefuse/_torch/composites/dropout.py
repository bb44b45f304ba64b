"""Dropout, whose trace copies the input where eager returns the input itself."""

from typing import Any

import torch

from shapefuse._torch.composites.table import composes

aten = torch.ops.aten


@composes(aten.dropout.default)
def dropout(input: torch.Tensor, p: float, train: bool) -> Any:
    torch._check(0 <= p <= 1, lambda: f"dropout's probability must be from 0 to 1, not {p}")
    return aten.native_dropout(input, p, train)[0] if train and p != 0 else input
