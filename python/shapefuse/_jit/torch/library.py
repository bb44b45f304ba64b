"""The operators that a library computes for a traced function: products, and sorting.

Each takes the trace and then the operator's arguments, as a lowering does.
"""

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


def _product(name: str, trace: Trace, *args: Any, **kwargs: Any) -> Any:
    return PRODUCTS[name](Request(), *args, **kwargs)


def _convolution(trace: Trace, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Any:
    def pinned(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [trace.pin(each) for each in given]
        return given if isinstance(given, int) else trace.pin(given)

    return _product("aten.convolution.default", trace, x, weight, bias, *map(pinned, settings))


def _attention(trace: Trace, *args: Any, **kwargs: Any) -> Any:
    if any(args[4:5]) and trace.builder.differentiates:  # dropout has no gradient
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


def _topk(
    trace: Trace, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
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
