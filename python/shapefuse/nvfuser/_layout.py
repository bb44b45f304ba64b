"""Between strides and nvFuser's description of them: contiguity and stride order."""

from collections.abc import Sequence

from shapefuse import _C
from shapefuse._builder import Shape, Size


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """Returns the `contiguity` and `stride_order` that describe a tensor to `define_tensor`."""
    if len(sizes) != len(strides):
        raise _C.ShapeError(
            f"{len(sizes)} sizes came with {len(strides)} strides. Give one of each for every axis."
        )
    if any(stride < 0 for stride in strides):
        raise _C.ShapeError(f"the strides {list(strides)} hold a negative one. Copy the tensor.")
    axes = range(len(sizes))
    outermost_first = sorted((axis for axis in axes if strides[axis]), key=lambda a: -strides[a])
    for axis in axes:
        if not strides[axis]:
            outermost_first.insert(axis, axis)
    contiguity: list[bool | None] = []
    stride_order, dense = [0] * len(sizes), 1
    for place, axis in enumerate(reversed(outermost_first)):
        stride_order[axis] = place
        if sizes[axis] == 1 or not strides[axis]:
            contiguity.append(None)
        else:
            contiguity.append(strides[axis] == dense)
            dense = strides[axis] * sizes[axis]
    return contiguity[::-1], stride_order


def innermost_first(stride_order: Sequence[int], rank: int) -> list[int]:
    """The axes in memory order. An empty `stride_order` is row-major."""
    places = [place + rank if place < 0 else place for place in stride_order]
    if places and sorted(places) != list(range(rank)):
        raise _C.ShapeError(
            f"stride_order {list(stride_order)} does not fit a tensor of rank {rank}. Leave it "
            f"empty, or name each of 0 to {rank - 1} once."
        )
    return sorted(range(rank), key=places.__getitem__) if places else list(range(rank))[::-1]


def ordered_strides(shape: Shape, stride_order: Sequence[int]) -> list[Size]:
    """Dense strides in the given order."""
    strides: list[Size] = [0] * len(shape)
    dense: Size = 1
    for axis in innermost_first(stride_order, len(shape)):
        strides[axis] = dense
        dense = dense * _C.sym_max(shape[axis], 1)
    return strides
