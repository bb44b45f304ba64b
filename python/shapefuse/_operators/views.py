"""Operators that rearrange elements by position."""

import math
from collections.abc import Sequence
from itertools import accumulate

from shapefuse import _C
from shapefuse._builder import Operand, Shape, Size, Value, dense_strides
from shapefuse._operators.axes import Axes, reduced_axes, replaced, wrap_axis, wrap_index
from shapefuse._operators.promotion import is_literal, result_type
from shapefuse._operators.table import lowers

NO_END = (1 << 63) - 1  # how PyTorch writes an open slice


@lowers("view.default", "_unsafe_view", "reshape")
def reshape(x: Value, shape: Shape) -> Value:
    for axis, size in enumerate(shape):
        if is_literal(size, -1):
            rest = math.prod(replaced(shape, axis))
            return x.reshape(replaced(shape, axis, _C.cancel(math.prod(x.shape), rest)))
    return x.reshape(shape)


@lowers("permute")
def permute(x: Value, order: Sequence[int]) -> Value:
    return x.permute([wrap_axis(axis, x.rank) for axis in order])


@lowers("transpose.int", "t")
def transpose(x: Value, a: int = 0, b: int = -1) -> Value:
    a, b = wrap_axis(a, x.rank), wrap_axis(b, x.rank)
    return x.permute([b if axis == a else a if axis == b else axis for axis in range(x.rank)])


@lowers("expand")
def expand(x: Value, shape: Shape, *, implicit: bool = False) -> Value:
    added = len(shape) - x.rank
    return x.expand([x.shape[i - added] if is_literal(n, -1) else n for i, n in enumerate(shape)])


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(x: Value, shape: Shape, places: Sequence[int]) -> Value:
    kept = dict(zip(places, x.shape, strict=True))
    return x.reshape([kept.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@lowers("squeeze", "prims.squeeze")
def squeeze(x: Value, dim: Axes = None) -> Value:
    axes = [] if dim in ([], ()) else reduced_axes(x, dim)
    holds = x.builder.holds
    return x.reshape([n for i, n in enumerate(x.shape) if not (i in axes and holds(n == 1))])


@lowers("unsqueeze")
def unsqueeze(x: Value, dim: int) -> Value:
    axis = wrap_axis(dim, x.rank + 1)
    return x.reshape([*x.shape[:axis], 1, *x.shape[axis:]])


@lowers("slice.Tensor")
def slice_axis(
    x: Value, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Value:
    return x.slice(wrap_axis(dim, x.rank), start, None if is_literal(end, NO_END) else end, step)


def slice_start(start: Size, size: Size) -> Size:
    """Where a slice begins: wrapped once, then clamped."""
    return 0 if start is None else _C.sym_min(_C.sym_max(wrap_index(start, size), 0), size)


@lowers("select.int")
def select(x: Value, dim: int, index: Size) -> Value:
    axis = wrap_axis(dim, x.rank)
    return x.narrow(axis, wrap_index(index, x.shape[axis]), 1).reshape(replaced(x.shape, axis))


@lowers("split_with_sizes")
def split_with_sizes(x: Value, sizes: Shape, dim: int = 0) -> list[Value]:
    starts = accumulate(sizes, initial=0)
    axis = wrap_axis(dim, x.rank)
    return [x.narrow(axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers("cat")
def cat(parts: Sequence[Value], dim: int = 0) -> Value:
    """An empty vector may stand among tensors of any rank."""
    dtype, rank = result_type(*parts), max(part.rank for part in parts)
    kept = [part.to(dtype) for part in parts if part.rank == rank]
    return parts[0].builder.cat(kept, wrap_axis(dim, rank) if rank > 1 else 0)


@lowers("constant_pad_nd")
def constant_pad(x: Value, widths: Shape, fill: Operand = 0) -> Value:
    """Widths come in pairs, from the last axis."""
    widths = [*widths, *[0] * (2 * x.rank - len(widths))]
    return x.pad(widths[-2::-2], widths[::-2], fill)


@lowers("flip", "prims.rev")
def flip(x: Value, dims: Sequence[int]) -> Value:
    axes = reduced_axes(x, dims) if dims else []
    subscripts = [
        (size - 1) - x.builder.iota(size, x.rank - 1 - axis) if axis in axes else axis
        for axis, size in enumerate(x.shape)
    ]
    return x.gather(subscripts, x.shape) if axes else x


@lowers("roll")
def roll(x: Value, shifts: Sequence[Size] | Size, dims: Sequence[int] | int = ()) -> Value:
    shifts, dims = (each if isinstance(each, Sequence) else [each] for each in (shifts, dims))
    if not dims and len(shifts) == 1:
        return roll(x.reshape([math.prod(x.shape)]), shifts, [0]).reshape(x.shape)
    if not x.rank or not dims or len(shifts) != len(dims):
        raise _C.ArgumentError("roll needs a shift for each axis that it is given, or one for all.")
    for shift, dim in zip(shifts, dims, strict=True):
        axis = wrap_axis(dim, x.rank)
        size = x.shape[axis]
        place = x.builder.iota(size, x.rank - 1 - axis) - shift % _C.sym_max(size, 1)
        # The clamps change nothing, but let a kernel bound the place.
        place = (place < 0).select(place + size, place).maximum(0).minimum(size - 1)
        x = x.gather(replaced(range(x.rank), axis, place), x.shape)
    return x


@lowers("repeat")
def repeat(x: Value, counts: Shape) -> Value:
    shape = [*[1] * (len(counts) - x.rank), *x.shape]
    x = x.reshape(shape)
    for axis, count in enumerate(counts):
        if not is_literal(count, 1):
            size = shape[axis]
            copies = unsqueeze(x, axis).expand(replaced(x.shape, axis, count, size))
            x = copies.reshape(replaced(x.shape, axis, count * size))
    return x


@lowers("unfold")
def unfold(x: Value, dim: int, size: Size, step: Size) -> Value:
    if not x.rank:
        return x.reshape([1]).narrow(0, 0, size)
    axis, strides = wrap_axis(dim, x.rank), dense_strides(x.shape)
    shape = replaced(x.shape, axis, (x.shape[axis] - size) // step + 1)
    steps = replaced(strides, axis, strides[axis] * step)
    return x.layout(strides).strided([*shape, size], [*steps, strides[axis]], 0)


def _diagonal_places(
    x: Value, offset: Size, dim1: int, dim2: int
) -> tuple[list[Value | int], Shape]:
    """The subscripts of a diagonal, and its shape."""
    starts = {
        wrap_axis(dim1, x.rank): _C.sym_max(-offset, 0),
        wrap_axis(dim2, x.rank): _C.sym_max(offset, 0),
    }
    length = _C.sym_max(_C.sym_min(*(x.shape[axis] - at for axis, at in starts.items())), 0)
    others = [axis for axis in range(x.rank) if axis not in starts]
    subscripts = [
        x.builder.iota(length) + starts[axis] if axis in starts else others.index(axis)
        for axis in range(x.rank)
    ]
    return subscripts, [*(x.shape[axis] for axis in others), length]


@lowers("diagonal")
def diagonal(x: Value, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return x.gather(*_diagonal_places(x, offset, dim1, dim2))


@lowers("diagonal_scatter")
def diagonal_scatter(
    x: Value, source: Value, offset: Size = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    return x.scatter("copy", _diagonal_places(x, offset, dim1, dim2)[0], source.to(x.dtype))


def overwrite(x: Value, source: Value, axis: int, start: Size, step: Size) -> Value:
    builder, length, source = x.builder, source.shape[axis], source.to(x.dtype)
    if builder.proves(length == x.shape[axis]):
        return source
    if x.id in builder.updated or not is_literal(step, 1):  # a scatter can be done in place
        places = builder.iota(length, x.rank - 1 - axis) * step + start
        return x.scatter("copy", replaced(range(x.rank), axis, places), source)
    end = start + length
    parts = x.narrow(axis, 0, start), source, x.narrow(axis, end, x.shape[axis] - end)
    return builder.cat([part for part in parts if not is_literal(part.shape[axis], 0)] or [x], axis)


@lowers("slice_scatter")
def slice_scatter(
    x: Value, source: Value, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Value:
    axis = wrap_axis(dim, x.rank)
    return overwrite(x, source, axis, slice_start(start, x.shape[axis]), step)


@lowers("select_scatter")
def select_scatter(x: Value, source: Value, dim: int, index: Size) -> Value:
    axis = wrap_axis(dim, x.rank)
    return overwrite(x, unsqueeze(source, axis), axis, wrap_index(index, x.shape[axis]), 1)


@lowers("slice_backward")
def slice_backward(
    grad: Value, shape: Shape, dim: int, start: Size, end: Size, step: Size
) -> Value:
    axis = wrap_axis(dim, grad.rank)
    if not is_literal(step, 1):
        return slice_scatter(grad.builder.full(shape, 0, grad.dtype), grad, dim, start, end, step)
    before, none = slice_start(start, shape[axis]), [0] * grad.rank
    after = shape[axis] - before - grad.shape[axis]
    return grad.pad(replaced(none, axis, before), replaced(none, axis, after), 0)


@lowers("select_backward")
def select_backward(grad: Value, shape: Shape, dim: int, index: Size) -> Value:
    axis = wrap_axis(dim, len(shape))
    return slice_backward(unsqueeze(grad, axis), shape, axis, index, None, 1)


def _diagonal_number(x: Value) -> Value:
    return x.builder.iota(x.shape[-1]) - x.builder.iota(x.shape[-2], 1)


@lowers("tril")
def tril(x: Value, diagonal: Size = 0) -> Value:
    return (_diagonal_number(x) <= diagonal).select(x, 0)


@lowers("triu")
def triu(x: Value, diagonal: Size = 0) -> Value:
    return (_diagonal_number(x) >= diagonal).select(x, 0)
