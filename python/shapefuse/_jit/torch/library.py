"""The operators that PyTorch computes for a traced function: their shapes, and their gradients.

Each takes the trace and then the operator's arguments, as a lowering does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from shapefuse import _C
from shapefuse._builder import Operand, Shape, Size, Value, dense_strides
from shapefuse._dtypes import FLOAT64, INT64
from shapefuse._jit.core.matmul import matmul
from shapefuse._jit.core.trace import Trace
from shapefuse._operators import Unsupported, indexing, pointwise
from shapefuse._operators.axes import replaced, wrap_axis
from shapefuse._operators.promotion import is_literal
from shapefuse._operators.views import transpose

aten = torch.ops.aten


def _matmul(trace: Trace, a: Value, b: Value) -> Value:
    return matmul(trace.host.wrap_call, a, b)


def _add_product(
    trace: Trace, bias: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    is_plain = is_literal(beta, 1) and is_literal(alpha, 1) and (bias.rank, b.rank) == (1, 2)
    if is_plain and trace.builder.proves(bias.shape[0] == b.shape[1]):
        return matmul(trace.host.wrap_call, a, b, bias)
    if not a.dtype.is_float:
        alpha, beta = (int(x) if isinstance(x, float) else x for x in (alpha, beta))
    product = pointwise.mul(_matmul(trace, a, b), alpha)
    if is_literal(beta, 0):
        return product
    if not isinstance(beta, int | float):  # a bias that counts for nothing may hold NaN
        bias = trace.builder.constant(beta, FLOAT64).eq(0).select(0, bias)
    return pointwise.add(product, bias, beta).expand(product.shape)


def _linear(trace: Trace, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.rank > 2:
        raise _C.ShapeError(
            f"linear takes a matrix of weights, not rank {weight.rank}. Use matmul."
        )
    if bias is None:
        return _matmul(trace, x, transpose(weight))
    trace.builder.broadcast_shape([bias.shape[-1:], weight.shape[:1]])
    return _add_product(trace, bias, x, transpose(weight))


def _convolution(
    trace: Trace,
    x: Value,
    weight: Value,
    bias: Value | None,
    *settings: Any,
) -> Value:
    builder, wrap, rank = trace.builder, trace.host.wrap_call, x.rank - 2

    def pinned(given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return given if isinstance(given, int) else trace.pin(given)
        return [trace.pin(each) for each in given] * (rank if len(given) == 1 else 1)

    fixed = stride, padding, dilation, transposed, extra, groups = list(map(pinned, settings))
    if weight.rank != x.rank:
        raise _C.ShapeError(
            f"a convolution's weight has rank {weight.rank}, and its input {x.rank}."
        )
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for i, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        reach = dilation[i] * (taps - 1) + 1 - 2 * padding[i]
        grown = (size - 1) * stride[i] + reach + extra[i]
        shape.append(grown if transposed else (size - reach) // stride[i] + 1)
    operands = [x, weight] if bias is None else [x, weight, bias]

    def forward(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        return torch.convolution(x, weight, bias, *fixed)

    def rule(given: list[Any], wanted: list[bool]) -> list[Value | None]:
        def backward(*tensors: torch.Tensor) -> list[torch.Tensor]:
            found = aten.convolution_backward(*tensors, None, *fixed, [*wanted[:2], False])
            return [each for each, want in zip(found, wanted[:2], strict=False) if want]

        (g,) = given
        found = _gradient_call(
            trace, "aten.convolution_backward.default", backward, g, operands[:2], wanted
        )
        return found if bias is None else [*found, g.reduce("add", [0, *range(2, g.rank)])]

    name = "aten.convolution.default"
    return builder.library_call(name, wrap(forward), operands, [(x.dtype, shape, None)], rule)[0]


def _gradient_call(
    trace: Trace,
    name: str,
    backward: Callable[..., Any],
    g: Value,
    operands: Sequence[Value],
    wanted: Sequence[bool],
) -> list[Value | None]:
    """`backward(g, *operands)` returns the gradients that are wanted."""
    pairs = list(zip(operands, wanted, strict=False))
    types = [(x.dtype, x.shape, None) for x, want in pairs if want]
    if not types:
        return [None] * len(operands)
    function = trace.host.wrap_call(backward)
    found = iter(trace.builder.library_call(name, function, [g, *operands], types))
    return [next(found) if want else None for _, want in pairs]


def _attention(
    trace: Trace,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Value:
    """The backward pass runs the forward again, since only PyTorch knows what its kernel saves."""
    builder = trace.builder
    if dropout and builder.differentiates:
        raise Unsupported
    operands, kept = [query, key, value], 3 if options.get("enable_gqa") else 2
    stack = builder.broadcast_shape([x.shape[:-kept] for x in operands])
    shape = [*stack, *query.shape[-kept:-1], value.shape[-1]]
    operands += [] if mask is None else [mask]
    forward = partial(
        torch.nn.functional.scaled_dot_product_attention,
        dropout_p=dropout,
        is_causal=is_causal,
        **options,
    )

    def rule(given: list[Any], wanted: list[bool]) -> list[Value | None]:
        def backward(g: torch.Tensor, *tensors: torch.Tensor) -> Any:
            with torch.enable_grad():
                leaves = [
                    x.detach().requires_grad_(w) for x, w in zip(tensors, wanted, strict=True)
                ]
                asked = [x for x in leaves if x.requires_grad]
                return torch.autograd.grad(forward(*leaves), asked, g)

        name = "aten._scaled_dot_product_attention_backward"
        return _gradient_call(trace, name, backward, given[0], operands, wanted)

    return builder.library_call(
        "aten._scaled_dot_product_attention",
        trace.host.wrap_call(forward),
        operands,
        [(query.dtype, shape, None)],
        rule,
        has_effects=dropout > 0,
    )[0]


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
    "addmm.default": _add_product,
    "addmv.default": _add_product,
    "baddbmm.default": _add_product,
    "bmm.default": _matmul,
    "convolution.default": _convolution,
    "dot.default": _matmul,
    "linear.default": _linear,
    "matmul.default": _matmul,
    "mm.default": _matmul,
    "mv.default": _matmul,
    "scaled_dot_product_attention.default": _attention,
    "sort.default": _sort,
    "sort.stable": _sort,
    "topk.default": _topk,
}
