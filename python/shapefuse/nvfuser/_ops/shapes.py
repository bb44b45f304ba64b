"""Operators that read sizes or rearrange elements by position."""

import math
from collections.abc import Sequence

from shapefuse import _C
from shapefuse._builder import Shape, Size, Value, dense_strides
from shapefuse._operators import views
from shapefuse._operators.axes import replaced
from shapefuse._operators.promotion import is_literal
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._items import Item, Lowering, host_scalar, plain
from shapefuse.nvfuser._layout import ordered_strides
from shapefuse.nvfuser._ops.table import (
    Extent,
    Extents,
    Flag,
    Flags,
    Int,
    Ints,
    MaybeExtents,
    MaybeScalar,
    Tensor,
    Tensors,
    distinct_axes,
    operator,
    wrap,
)


def _one_for_each_axis(what: str, given: Sequence[object], x: Item) -> None:
    if len(given) != x.rank:
        raise _C.ShapeError(
            f"{what} has {len(given)} entries, but the tensor has rank {x.rank}. Give one for each "
            "axis."
        )


@operator()
def size(_: Lowering, arg: Tensor, dim: Int) -> Item:
    return host_scalar(DataType.Index, arg.shape[wrap(dim, arg.rank)])


@operator("tensor_sizes")
@operator()
def shape(_: Lowering, arg: Tensor) -> list[Item]:
    return [host_scalar(DataType.Index, extent) for extent in arg.shape]


def _with_axes_at(x: Item, places: Sequence[int], rank: int) -> Item:
    """The other axes have size 1."""

    def spread(figures: Shape) -> Shape:
        kept = dict(zip(places, figures, strict=True))
        return [kept.get(axis, 1) for axis in range(rank)]

    expanded = frozenset(places[axis] for axis in x.expanded)
    return x.map(
        lambda v: v.reshape(spread(x.shape)), expanded=expanded, window=x.restrided(spread)
    )


@operator()
def broadcast(_: Lowering, arg: Tensor, is_broadcast_dim: Flags) -> Item:
    places = [axis for axis, is_new in enumerate(is_broadcast_dim) if not is_new]
    if len(places) != arg.rank:
        raise _C.ShapeError(
            f"is_broadcast_dim has {len(places)} False entries, but the tensor has rank "
            f"{arg.rank}. Give one for each of its axes."
        )
    return _with_axes_at(arg, places, len(is_broadcast_dim))


@operator()
def expand(lowering: Lowering, arg: Tensor, shape: Extents) -> Item:
    added = len(shape) - arg.rank
    if added < 0:
        raise _C.ShapeError(f"a tensor of rank {arg.rank} cannot expand to rank {len(shape)}.")
    arg = _with_axes_at(arg, range(added, len(shape)), len(shape))
    sizes, expanded = [], set(arg.expanded)
    for axis, (own, wanted) in enumerate(zip(arg.shape, shape, strict=True)):
        keeps = lowering.ask(wanted == -1)
        sizes.append(own if keeps else wanted)
        if keeps is None and lowering.is_dry:
            sizes[-1] = lowering.env.symbol()
        if not is_literal(sizes[-1], 1) and lowering.may_be_one(own):
            expanded.add(axis)
    window = arg.restrided(
        lambda strides: [
            _C.sym_select(own == 1, 0, stride) if axis in expanded else stride
            for axis, (own, stride) in enumerate(zip(arg.shape, strides, strict=True))
        ]
    )
    return arg.map(
        lambda x: lowering.stretch(x, sizes), expanded=frozenset(expanded), window=window
    )


@operator(output_shape="shape")
def broadcast_in_dim(lowering: Lowering, arg: Tensor, shape: Extents, broadcast_dims: Ints) -> Item:
    _one_for_each_axis("broadcast_dims", broadcast_dims, arg)
    places = sorted(distinct_axes(broadcast_dims, len(shape)))
    return expand(lowering, _with_axes_at(arg, places, len(shape)), shape)


@operator(shape="new_shape")
def reshape(lowering: Lowering, arg: Tensor, new_shape: Extents) -> Item:
    answers = [lowering.ask(extent == -1) for extent in new_shape]
    sizes = [
        lowering.env.symbol() if answer is None and lowering.is_dry else extent
        for extent, answer in zip(new_shape, answers, strict=True)
    ]
    if answers.count(True) > 1:
        raise _C.ShapeError("more than one size is -1. Only one can be inferred.")
    if True in answers:
        axis = answers.index(True)
        rest = math.prod(replaced(sizes, axis))
        lowering.check(rest != 0, "a size of -1 can be inferred only if the others are not 0")
        sizes[axis] = plain(math.prod(arg.shape) // rest)
    is_dense = arg.window and all(
        is_literal(own, 1) or lowering.proves(stride == dense)
        for own, stride, dense in zip(
            arg.shape, arg.window.strides, dense_strides(arg.shape), strict=True
        )
    )
    window = arg.restrided(lambda _: ordered_strides(sizes, ())) if is_dense else None
    return arg.map(lambda x: x.reshape(sizes), window=window)


@operator()
def permute(_: Lowering, arg: Tensor, dims: Ints) -> Item:
    _one_for_each_axis("dims", dims, arg)
    order = distinct_axes(dims, arg.rank)
    return arg.map(
        lambda x: x.permute(order),
        expanded=frozenset(map(order.index, arg.expanded)),
        window=arg.restrided(lambda strides: [strides[axis] for axis in order]),
    )


@operator()
def squeeze(lowering: Lowering, arg: Tensor, dims: Ints, squeeze_expanded: Flag = False) -> Item:
    axes = distinct_axes(dims, arg.rank)
    kept = [axis for axis in range(arg.rank) if axis not in axes]

    def squeezed(x: Value) -> Value:
        for axis in axes:
            if axis in arg.expanded and squeeze_expanded:
                x = x.narrow(axis, 0, 1)
            elif lowering.may_be_one(x.shape[axis]):
                lowering.check(x.shape[axis] == 1, f"squeeze: axis {axis} must have size 1")
            elif axis in arg.expanded:
                raise _C.ShapeError(f"axis {axis} is expanded. Pass squeeze_expanded=True.")
            else:
                raise _C.ShapeError(f"axis {axis} is not a broadcast axis. Declare its size as 1.")
        return x.reshape([x.shape[axis] for axis in kept])

    return arg.map(
        squeezed,
        expanded=frozenset(kept.index(axis) for axis in arg.expanded if axis in kept),
        window=arg.restrided(lambda strides: [strides[axis] for axis in kept]),
    )


@operator()
def stride_order(_: Lowering, arg: Tensor, stride_order: Ints) -> Item:
    strides = ordered_strides(arg.shape, stride_order) if stride_order else None
    return Item(arg.dtype, arg.parts, strides=strides)


def _check_constant_bounds(axis: int, start: Size, end: Size) -> None:
    if isinstance(start, int) and start < 0:
        raise _C.ShapeError(
            f"the start on axis {axis} is {start}. A constant start cannot be negative: add the "
            "axis's size, or pass it at run time."
        )
    if isinstance(start, int) and isinstance(end, int) and end < start:
        raise _C.ShapeError(f"the end on axis {axis} is {end}, before the start {start}. Raise it.")


@operator("slice", start="start_indices", end="end_indices")
def slice_tensor(
    lowering: Lowering,
    arg: Tensor,
    start_indices: Extents,
    end_indices: Extents,
    strides: MaybeExtents = None,
    manual_normalization: Flag = False,
) -> Item:
    steps = [1] * arg.rank if strides is None else strides
    _one_for_each_axis("start_indices", start_indices, arg)
    _one_for_each_axis("end_indices", end_indices, arg)
    _one_for_each_axis("strides", steps, arg)
    bounds = list(enumerate(zip(start_indices, end_indices, steps, strict=True)))
    for axis, (start, end, step) in bounds:
        _check_constant_bounds(axis, start, end)
        lowering.check(step >= 1, f"slice: the stride on axis {axis} must be 1 or more")

    def sliced(x: Value) -> Value:
        for axis, (start, end, step) in bounds:
            if manual_normalization and not (is_literal(start, 0) and isinstance(end, int)):
                x = x.narrow(axis, start, _C.ceildiv(end - start, step), step)
            else:
                x = x.slice(axis, start, end, step)
        return x

    return arg.map(sliced)


@operator()
def pad(lowering: Lowering, arg: Tensor, pad_widths: Extents, value: MaybeScalar = None) -> Item:
    if len(pad_widths) % 2 or len(pad_widths) > 2 * arg.rank:
        raise _C.ShapeError(
            f"{len(pad_widths)} widths were given for a tensor of rank {arg.rank}. Give a pair for "
            "each padded axis, from the last."
        )
    if value and value.category is not arg.category:
        raise _C.DTypeError(f"a {value.dtype} cannot pad a {arg.dtype} tensor. Cast the value.")
    fill = lowering.values(value or host_scalar(arg.dtype, 0), arg.dtype)
    parts = (views.constant_pad(x, pad_widths, v) for x, v in zip(arg.parts, fill, strict=True))
    before = [*[0] * (arg.rank - len(pad_widths) // 2), *pad_widths[-2::-2]]
    return Item(arg.dtype, tuple(parts), padding=before)


def _overlay(parts: Sequence[Value], starts: Shape, axis: int) -> Value:
    """Each part takes over where its padding ends."""
    result = parts[0]
    place = result.builder.iota(result.shape[axis], result.rank - 1 - axis)
    for part, start in zip(parts[1:], starts[1:], strict=True):
        result = (place >= start).select(part, result)
    return result


@operator()
def cat(lowering: Lowering, tensors: Tensors, dim: Int = 0, manual_padding: Flag = False) -> Item:
    if not tensors:
        raise _C.ArgumentError("the list of tensors is empty. Give at least one.")
    first = tensors[0]
    for x in tensors:
        if x.dtype is not first.dtype:
            raise _C.DTypeError(f"the tensors are {first.dtype} and {x.dtype}. Cast them alike.")
        if x.rank != first.rank:
            raise _C.ShapeError(f"the tensors have ranks {first.rank} and {x.rank}. Reshape one.")
    axis = wrap(dim, first.rank)
    groups = list(zip(*(x.parts for x in tensors), strict=True))
    if not manual_padding:
        return Item(first.dtype, tuple(lowering.cat(group, axis) for group in groups))
    starts = [x.padding[axis] for x in tensors if x.padding]
    if len(starts) != len(tensors):
        raise _C.ArgumentError("with manual_padding, every tensor must be the result of a pad.")
    return Item(first.dtype, tuple(_overlay(group, starts, axis) for group in groups))


@operator(offset="diagonal")
def triu(_: Lowering, arg: Tensor, diagonal: Extent = 0) -> Item:
    if arg.rank < 2:
        raise _C.ShapeError(f"the tensor has rank {arg.rank}. Give one with two axes or more.")
    return arg.map(lambda x: views.triu(x, diagonal))
