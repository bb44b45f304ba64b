"""How NumPy lays a result out in memory. An order lists the axes from the outermost in."""

from collections.abc import Sequence

from shapefuse._builder import Shape
from shapefuse._jit.core.views import View
from shapefuse._operators.promotion import is_literal


def _moving_axes(x: View, rank: int) -> list[int]:
    """Its order, as axes of a result of this rank, without those along which it is broadcast."""
    moving = [
        axis + rank - x.rank
        for axis in x.order
        if not (
            x.builder.proves(x.shape[axis] == 1) or (x.strides and is_literal(x.strides[axis], 0))
        )
    ]
    if len(moving) > 1:
        x.guard_order()
    return moving


def order_like(shape: Shape, operands: Sequence[View]) -> list[int]:
    """One axis goes inside a later one only if all operands that have both agree."""
    orders = [_moving_axes(x, len(shape)) for x in operands]
    inner_first: list[int] = []
    for axis in reversed(range(len(shape))):
        place = len(inner_first)
        for position, other in reversed(list(enumerate(inner_first))):
            votes = [o.index(axis) > o.index(other) for o in orders if axis in o and other in o]
            if not all(votes):
                break
            place = position if votes else place
        inner_first.insert(place, axis)
    return inner_first[::-1]


def order_without(x: View, axes: Sequence[int]) -> list[int]:
    """For a reduction that drops these axes."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    x.guard_order()
    return [kept.index(axis) for axis in x.order if axis in kept]
