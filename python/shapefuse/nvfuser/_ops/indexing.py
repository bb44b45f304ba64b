"""Operators whose places come from data."""

from shapefuse import _C
from shapefuse._builder import Value
from shapefuse._dtypes import math_type
from shapefuse._operators import indexing, views
from shapefuse._operators.axes import replaced
from shapefuse._operators.reductions import vector_norm
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._items import Item, Lowering
from shapefuse.nvfuser._ops.table import (
    Extent,
    Int,
    MaybeScalar,
    Operand,
    Tensor,
    operator,
    require_category,
    wrap,
    wrap_along,
)
from shapefuse.nvfuser._types import Category

# PyTorch adds this to a row's norm before it divides by it.
_NORM_EPSILON = 1e-7


def _places(index: Item, *ranks: int) -> Value:
    require_category(index.dtype, Category.INTEGER)
    if ranks and index.rank not in ranks:
        needed = " or ".join(map(str, ranks))
        raise _C.ShapeError(f"the index has rank {index.rank}. Reshape it to rank {needed}.")
    return index.real


@operator()
def index_select(_: Lowering, arg: Tensor, index: Tensor, dim: Int) -> Item:
    axis, places = wrap_along(dim, arg.rank), _places(index, 0, 1)
    return arg.with_an_axis().map(lambda x: indexing.index_select(x, axis, places)).ranked_like(arg)


@operator()
def select(_: Lowering, arg: Tensor, index: Extent, dim: Int) -> Item:
    axis = wrap(dim, arg.rank)
    return arg.map(lambda x: views.select(x, axis, index))


def _check_fits(lowering: Lowering, index: Item, within: Item, but: int | None, what: str) -> None:
    for axis, (own, most) in enumerate(zip(index.shape, within.shape, strict=True)):
        if axis != but:
            lowering.check(own <= most, f"on axis {axis}, the index must be no longer than {what}")


@operator()
def gather(lowering: Lowering, arg: Tensor, index: Tensor, dim: Int) -> Item:
    arg, wide_index = arg.with_an_axis(), index.with_an_axis()
    axis, places = wrap(dim, arg.rank), _places(wide_index, arg.rank)
    _check_fits(lowering, wide_index, arg, axis, "the tensor")
    return arg.map(lambda x: indexing.gather(x, axis, places)).ranked_like(index)


@operator()
def take_along_axis(lowering: Lowering, arg: Tensor, index: Tensor, dim: Int) -> Item:
    axis, places = wrap_along(dim, arg.rank), _places(index, arg.rank)
    if not arg.rank:
        return take_along_axis(lowering, arg.with_an_axis(), index.with_an_axis(), 0).ranked_like(
            arg
        )
    shape = lowering.common_shape([index.shape, replaced(arg.shape, axis, 1)])
    subscripts = replaced(range(arg.rank), axis, lowering.stretch(places, shape))
    whole = replaced(shape, axis, arg.shape[axis])
    return arg.map(lambda x: lowering.stretch(x, whole).gather(subscripts, shape, wrap=True))


@operator()
def scatter(lowering: Lowering, arg: Tensor, index: Tensor, src: Operand, dim: Int) -> Item:
    if not (arg.rank and index.rank) or (src.is_tensor and not src.rank):
        whole, index, src = (x.with_an_axis() for x in (arg, index, src))
        return scatter(lowering, whole, index, src, dim).ranked_like(arg)
    axis, places = wrap(dim, arg.rank), _places(index, arg.rank)
    _check_fits(lowering, index, arg, axis, "the tensor")
    if src.is_tensor:
        _places(index, src.rank)
        _check_fits(lowering, index, src, None, "the source")
    pairs = zip(arg.parts, lowering.values(src, arg.dtype), strict=True)
    return Item(arg.dtype, tuple(indexing.scatter(x, axis, places, new) for x, new in pairs))


@operator()
def index_put_accumulate(lowering: Lowering, acc: Tensor, index: Tensor, value: Tensor) -> Item:
    """acc[index] += value, out of place."""
    wrap(0, acc.rank)
    places = _places(index)
    if index.rank == value.rank == acc.rank > 1:  # the index came with axes for the rows' elements
        places = places.reshape(index.shape[:1])
    pairs = zip(acc.parts, lowering.values(value, acc.dtype), strict=True)
    return Item(acc.dtype, tuple(indexing.index_put(x, [places], new, True) for x, new in pairs))


@operator()
def embedding_fwd(
    lowering: Lowering,
    input: Tensor,
    weight: Tensor,
    padding_idx: MaybeScalar = None,
    max_norm: MaybeScalar = None,
    norm_type: MaybeScalar = None,
    scale_grad_by_freq: MaybeScalar = None,
    sparse: MaybeScalar = None,
) -> Item:
    """`max_norm` scales the rows that are returned and, as in PyTorch, those of an input."""
    if weight.rank != 2:
        raise _C.ShapeError(f"the weight has rank {weight.rank}. Give one row for each index.")
    ids = _places(input)
    updated = lowering.write_backs.get(weight, weight)
    rows = updated.map(lambda table: indexing.embedding(table, ids))
    if max_norm is None:
        return rows
    require_category(weight.dtype, Category.FLOAT)
    wide = types.widened(weight.dtype)
    x, most = rows.real.to(math_type(rows.real.dtype)), lowering.value(max_norm, wide)
    order = 2 if norm_type is None else norm_type.real
    if norm_type is not None and not norm_type.is_constant:
        order = lowering.value(norm_type, wide)
    norm = vector_norm(x, order, [-1], keepdim=True)
    scaled = (norm > most).select(x * (most / (norm + _NORM_EPSILON)), x)
    scaled = scaled.to(rows.real.dtype)
    if weight in lowering.input_items:
        lowering.write_backs[weight] = updated.map(lambda x: indexing.index_put(x, [ids], scaled))
    return Item(weight.dtype, (scaled,))
