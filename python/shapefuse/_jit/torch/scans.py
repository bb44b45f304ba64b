"""PyTorch's `associative_scan`, which models turn to when they are compiled. Its own code would
start Dynamo."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shapefuse._jit.core.code import followed


def associative_scan(
    combine_fn: Callable[[Any, Any], Any],
    xs: Any,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Any:
    leaves, structure = pytree.tree_flatten(xs)

    def combine(*sides: list[torch.Tensor]) -> list[torch.Tensor]:
        return pytree.tree_leaves(followed(combine_fn, *map(structure.unflatten, sides)))

    rows = [(x.flip(dim) if reverse else x).movedim(dim, 0) for x in leaves]
    length = rows[0].shape[0]
    if combine_mode == "pointwise" and len({x.dim() for x in rows}) == 1:
        step = 1
        while step < length:  # so that lengths up to the next power of two share the trace
            later = combine([x[:-step] for x in rows], [x[step:] for x in rows])
            rows = [torch.cat([x[:step], y]) for x, y in zip(rows, later, strict=True)]
            step *= 2
    else:
        totals = [[x[0] for x in rows]]
        for position in range(1, length):
            totals.append(combine(totals[-1], [x[position] for x in rows]))
        rows = [torch.stack(column) for column in zip(*totals, strict=True)]
    rows = [x.movedim(0, dim) for x in rows]
    return structure.unflatten([x.flip(dim) if reverse else x for x in rows])
