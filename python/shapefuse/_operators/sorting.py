"""Sorting and top-k."""

from shapefuse._builder import Size, Value, dense_strides
from shapefuse._dtypes import FLOAT8
from shapefuse._operators.axes import wrap_axis
from shapefuse._operators.indexing import gather
from shapefuse._operators.table import Unsupported, lowers


def _first(x: Value, dim: int, descending: bool, count: Size | None) -> list[Value]:
    """Values and their places: all along the axis, or the first so many."""
    if x.dtype in FLOAT8:
        raise Unsupported
    builder, axis = x.builder, wrap_axis(dim, x.rank)
    if not x.rank:
        return [each.reshape([]) for each in _first(x.reshape([1]), 0, descending, None)]
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    rows = builder.detach(x).permute(order)
    kept = None if count is None else Value(builder, builder.graph.size_value(count))
    strides = dense_strides([*rows.shape[:-1], rows.shape[-1] if count is None else count])
    attributes, results = {"descending": descending}, dict.fromkeys(range(2), strides)
    made = builder.product("sort", None, [rows, kept], attributes, results)
    values, places = (each.permute([*map(order.index, range(x.rank))]) for each in made if each)
    return [gather(x, axis, places) if builder.differentiates else values, places]


@lowers("sort.default", "sort.stable")
def sort(x: Value, dim: int = -1, descending: bool = False, **_stable: bool | None) -> list[Value]:
    return _first(x, dim, descending, None)


@lowers("topk")
def topk(
    x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    length = x.shape[wrap_axis(dim, x.rank)] if x.rank else 1
    x.builder.check(k >= 0, "topk cannot take fewer than 0 elements")
    x.builder.check(k <= length, "topk cannot take more elements than its axis has")
    return _first(x, dim, largest, k)
