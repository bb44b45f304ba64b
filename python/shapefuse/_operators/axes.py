"""Axis arguments, as PyTorch reads them."""

import math
from collections.abc import Sequence

from shapefuse import _C
from shapefuse._builder import Size, Value

Axes = int | Sequence[int] | None


def wrap_axis(axis: int, rank: int) -> int:
    """Counts from the front. A rank-0 tensor answers to 0 and -1."""
    count = max(rank, 1)
    if not -count <= axis < count:
        raise _C.OutOfRangeError(
            f"axis {axis} is out of range for rank {rank}. Use one from {-count} to {count - 1}."
        )
    return axis % count


def reduced_axes(x: Value, axes: Axes) -> list[int]:
    """In rising order. None and the empty list mean every axis."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    wrapped = sorted({wrap_axis(axis, x.rank) for axis in listed})
    if len(wrapped) < len(listed):
        raise _C.ArgumentError(f"the axes {list(listed)} name one axis twice.")
    return wrapped if x.rank else []


def count_over(x: Value, axes: Sequence[int]) -> Size:
    return math.prod(x.shape[axis] for axis in axes)


def replaced(items: Sequence[Size], axis: int, *new: Size) -> list[Size]:
    """The items, with the one at `axis` replaced by none, one or several."""
    return [*items[:axis], *new, *items[axis + 1 :]]


def wrap_index(index: Size, size: Size) -> Size:
    """Counts a negative index from the end."""
    return _C.sym_select(index < 0, index + size, index)
