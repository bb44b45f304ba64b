"""The products of a traced function, which a library may compute.

Each takes the trace and then the operator's arguments, as a lowering does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from shapefuse import _C
from shapefuse._builder import Value
from shapefuse._dtypes import FLOAT32
from shapefuse._jit.core.builder import hint
from shapefuse._jit.core.trace import Trace
from shapefuse._operators import Unsupported
from shapefuse._operators.products import MATMULS, PRODUCTS, Request


def _product(name: str, trace: Trace, *args: Any, **kwargs: Any) -> Any:
    return PRODUCTS[name](Request(), *args, **kwargs)


def _convolution(trace: Trace, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Any:
    def pinned(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [trace.pin(each) for each in given]
        return given if isinstance(given, int) else trace.pin(given)

    return _product("aten.convolution.default", trace, x, weight, bias, *map(pinned, settings))


def _saves_log_sum_exp(trace: Trace, *operands: Value) -> bool:
    """For a GPU's generated backward pass. Any other repeats the forward pass."""
    dtype = operands[0].dtype
    width = max((hint(size) or 0 for x in operands for size in x.shape[-1:]), default=0)
    is_generated = _C.generates_attention(trace.host.cuda_index, dtype.code, width)
    return trace.builder.differentiates and dtype is not FLOAT32 and is_generated


def _attention(trace: Trace, *args: Any, **kwargs: Any) -> Any:
    # The node's dropout has no gradient, and a CPU generates it only where it is written out.
    if any(args[4:5]) and (trace.builder.differentiates or trace.host.cuda_index < 0):
        raise Unsupported
    results = dict.fromkeys(range(1 + _saves_log_sum_exp(trace, *args[:3])))
    lowering = PRODUCTS["aten.scaled_dot_product_attention.default"]
    return lowering(Request(results=results), *args, **kwargs)


LIBRARY: dict[str, Callable[..., Any]] = {
    **{name.removeprefix("aten."): partial(_product, name) for name in MATMULS},
    "convolution.default": _convolution,
    "scaled_dot_product_attention.default": _attention,
}
