"""The operators that a library computes for a traced function: products, and sorting.

Each takes the trace and then the operator's arguments, as a lowering does.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shapefuse._builder import Shape, Size, Value, dense_strides
from shapefuse._dtypes import INT64
from shapefuse._jit.core.trace import Trace
from shapefuse._operators import Unsupported, indexing
from shapefuse._operators.axes import replaced, wrap_axis
from shapefuse._operators.products import MATMULS, PRODUCTS, Request

_MOST_ROUNDS = 32  # of a topk that is generated


def _product(name: str, trace: Trace, *args: Any, **kwargs: Any) -> Any:
    return PRODUCTS[name](Request(), *args, **kwargs)


def _convolution(trace: Trace, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Any:
    def pinned(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [trace.pin(each) for each in given]
        return given if isinstance(given, int) else trace.pin(given)

    return _product("aten.convolution.default", trace, x, weight, bias, *map(pinned, settings))


def _attention(trace: Trace, *args: Any, **kwargs: Any) -> Any:
    # The node's dropout has no gradient, and a CPU generates it only where it is written out.
    if any(args[4:5]) and (trace.builder.differentiates or trace.host.cuda_index < 0):
        raise Unsupported
    return _product("aten.scaled_dot_product_attention.default", trace, *args, **kwargs)


def _ordered(
    trace: Trace, name: str, function: Callable[..., Any], x: Value, dim: int, count: Shape
) -> list[Value]:
    """Values and their places. With a count, that many along the axis."""
    builder = trace.builder
    shape = replaced(x.shape, wrap_axis(dim, x.rank), *count) if count and x.rank else x.shape
    types = [(dtype, shape, dense_strides(shape)) for dtype in (x.dtype, INT64)]
    function = trace.host.wrap_call(function)
    values, places = builder.library_call(name, function, [x], types, sizes=count)
    return [indexing.gather(x, dim, places) if builder.differentiates else values, places]


def _sort(
    trace: Trace, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> list[Value]:
    function = partial(torch.sort, dim=dim, descending=descending, stable=stable)
    return _ordered(trace, "aten.sort.default", function, x, dim, [])


def _best_places(x: Value, count: int, axis: int, largest: bool) -> Value:
    """Each round takes the best element that comes after the last round's. NaN is the largest."""
    builder, length = x.builder, x.shape[axis]
    builder.check(length >= count, "topk cannot take more elements than its axis has")
    better, worse = ("maximum", "minimum") if largest else ("minimum", "maximum")
    key, position = x, builder.iota(length, x.rank - 1 - axis)
    if x.dtype.is_float:  # the position, plus the length for the loser, parts NaN from infinity
        key = x.eq(x).select(x, math.inf)
        position = (x.eq(x) if largest else x.ne(x)).select(position + length, position)
    worst, is_left, found = key.reduce(worse, [axis], True), key.eq(key), []
    for _ in range(count):
        best = is_left.select(key, worst).reduce(better, [axis], True)
        ties = (is_left & key.eq(best)).select(position, 2 * length)
        found.append(ties.reduce("minimum", [axis], True))
        is_left = (key < best if largest else key > best) | (key.eq(best) & (position > found[-1]))
    return builder.cat(found, axis).apply("mod", length)


def _topk(
    trace: Trace, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    if trace.is_shipped and isinstance(k, int) and 0 < k <= _MOST_ROUNDS and x.rank:
        places = _best_places(x, k, wrap_axis(dim, x.rank), largest)
        return [indexing.gather(x, dim, places), places]
    function = partial(torch.topk, dim=dim, largest=largest, sorted=sorted)
    return _ordered(trace, "aten.topk.default", function, x, dim, [k])


LIBRARY: dict[str, Callable[..., Any]] = {
    **{name.removeprefix("aten."): partial(_product, name) for name in MATMULS},
    "convolution.default": _convolution,
    "scaled_dot_product_attention.default": _attention,
    "sort.default": _sort,
    "sort.stable": _sort,
    "topk.default": _topk,
}
