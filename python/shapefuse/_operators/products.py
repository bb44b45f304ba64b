"""Matmuls, convolutions and attention, as product nodes.

A function in `PRODUCTS` takes a `Request` and then its operator's own arguments.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import eq
from typing import Any, NamedTuple

from shapefuse import _C
from shapefuse._builder import Number, Operand, Shape, Size, Value, dense_strides
from shapefuse._dtypes import FLOAT8, FLOAT32, FLOAT64, INT64, DType, math_type
from shapefuse._operators import pointwise
from shapefuse._operators.promotion import is_literal
from shapefuse._operators.scalar_ranges import fitting
from shapefuse._operators.table import Function, Unsupported
from shapefuse._operators.views import transpose

PRODUCTS: dict[str, Callable[..., Any]] = {}
Results = list[Value | None]

_TENSOR_WISE, _ROW_WISE = range(2)  # of torch.nn.functional.ScalingType
_EFFICIENT_ROWS = 32  # that kernel's log-sum-exp has a multiple of this many


class Kernel(enum.IntEnum):
    """Which of PyTorch's kernels eager would run."""

    ANY = 0
    FLASH_FOR_CPU = enum.auto()
    FLASH = enum.auto()
    EFFICIENT = enum.auto()
    CUDNN = enum.auto()
    MATRIX_VECTOR = enum.auto()


class Request(NamedTuple):
    """What a front end knows of an operator beyond its arguments."""

    name: str | None = None  # in reports and in `sf.stats`
    # The results that are used, by position, with their strides if the library's are known.
    results: Mapping[int, Shape | None] = {0: None}


def _enters(*names: str) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        PRODUCTS.update({f"aten.{name}.default": function for name in names})
        return function

    return decorate


def _add(request: Request, op: str, operands: Sequence[Value | None], **attributes: Any) -> Results:
    first = operands[0]
    assert first is not None
    return first.builder.product(op, request.name, operands, attributes, request.results)


# Matmuls


def _as_matrices(a: Value, b: Value) -> tuple[Value, Value, list[Size]]:
    """By NumPy's and PyTorch's rules for vectors and stacks; and the shape of their product."""
    builder = a.builder
    if not (a.rank and b.rank):
        raise _C.ShapeError("a matrix product needs operands with axes. Use * for a scalar.")
    if a.dtype is not b.dtype:
        raise _C.DTypeError(
            f"a matrix product needs one dtype, not {a.dtype} and {b.dtype}. Convert an operand."
        )
    left = a if a.rank > 1 else a.reshape([1, *a.shape])
    right = b if b.rank > 1 else b.reshape([*b.shape, 1])
    reason = "the inner sizes of a matrix product must be equal"
    builder.check(left.shape[-1] == right.shape[-2], reason)
    stack = builder.broadcast_shape([left.shape[:-2], right.shape[:-2]])
    if right.rank > 2:
        left, right = (x.expand([*stack, *x.shape[-2:]]) for x in (left, right))
    return left, right, [*stack, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())]


@_enters("matmul", "mm", "bmm", "mv", "dot")
def matmul(
    request: Request, a: Value, b: Value, bias: Value | None = None, **factors: Any
) -> Value:
    left, right, shape = _as_matrices(a, b)
    if bias is not None:
        whole = bias.expand(shape)  # which also settles the axes that broadcast
        if min(a.rank, b.rank) == 1 and bias.rank:
            bias = whole.reshape([*left.shape[:-1], right.shape[-1]])
    kernel = Kernel.MATRIX_VECTOR if a.rank > b.rank == 1 else Kernel.ANY
    operands = left, right, bias
    product = _add(Request(request.name), "matmul", operands, host_kernel=kernel, **factors)[0]
    assert product is not None
    return product.reshape(shape)


def _truncated(x: Operand) -> Operand:
    if isinstance(x, Value):
        return Number.of(x.to(INT64))
    return int(x) if isinstance(x, float) else x


@_enters("addmm", "addmv", "baddbmm")
def _add_product(
    request: Request, bias: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    kept_in = a.dtype if b.rank == 1 else math_type(a.dtype)
    alpha, beta = (fitting(a.builder, x, kept_in) for x in (alpha, beta))
    factors = {"alpha": alpha, "beta": beta}
    factors = {name: x for name, x in factors.items() if not is_literal(x, 1)}
    if not factors or (a.dtype.is_float and all(isinstance(x, int | float) for x in (alpha, beta))):
        return matmul(request, a, b, bias, **factors)
    if not a.dtype.is_float:
        alpha, beta = map(_truncated, (alpha, beta))
    elif not isinstance(beta, int | float):  # a bias that counts for nothing may hold NaN
        bias = a.builder.constant(beta, FLOAT64).eq(0).select(0, bias)
    product = pointwise.mul(matmul(request, a, b), alpha)
    if is_literal(beta, 0):
        return product
    return pointwise.add(product, bias, beta).expand(product.shape)


@_enters("linear")
def linear(request: Request, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.rank > 2:
        raise _C.ShapeError(
            f"linear takes a matrix of weights, not rank {weight.rank}. Use matmul."
        )
    return matmul(request, x, transpose(weight), bias)


@_enters("_int_mm")
def _int_matmul(request: Request, a: Value, b: Value) -> Value | None:
    if a.dtype is not b.dtype:
        raise Unsupported
    return _add(Request(request.name), "scaled_matmul", [a, b])[0]


@_enters("_scaled_mm")
def _scaled_matmul(
    request: Request,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: DType | None = None,
    use_fast_accum: bool = False,
) -> Value | None:
    """A result in 8 bits is scaled and saturated in ways that depend on the device."""
    if scale_result is not None or out_dtype is None or out_dtype in FLOAT8:
        raise Unsupported
    if scale_a.dtype is not FLOAT32:
        raise Unsupported
    holds, sizes = a.builder.holds, (*scale_b.shape, *scale_a.shape)
    by_line = 1, b.shape[-1], a.shape[0], 1
    if all(holds(size == 1) for size in sizes):
        scale_a, scale_b = scale_a.reshape([]), scale_b.reshape([])
    elif scale_a.rank != 2 or scale_b.rank != 2 or not all(map(holds, map(eq, sizes, by_line))):
        raise Unsupported  # a scale for each block
    operands = a, b, None if bias is None else bias.reshape(b.shape[1:]), scale_a, scale_b
    attributes = {"dtype": out_dtype.code, "fast_sums": use_fast_accum}
    return _add(Request(request.name), "scaled_matmul", operands, **attributes)[0]


@_enters("_scaled_mm_v2")
def _scaled_by_recipe(
    request: Request,
    a: Value,
    b: Value,
    scales_a: Sequence[Value],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scales_b: Sequence[Value],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Value | None,
    out_dtype: DType | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Value | None:
    is_plain = list(recipe_a) == list(recipe_b) in ([_TENSOR_WISE], [_ROW_WISE])
    if not is_plain or any([*swizzle_a, *swizzle_b]) or contraction_dim:
        raise Unsupported
    scales = scales_a[0], scales_b[0]
    return _scaled_matmul(request, a, b, *scales, bias, None, out_dtype, use_fast_accum)


@_enters("_grouped_mm")
def grouped_matmul(
    request: Request,
    a: Value,
    b: Value,
    offs: Value | None = None,
    bias: Value | None = None,
    out_dtype: DType | None = None,
) -> Value:
    if bias is not None or out_dtype not in (None, a.dtype):
        raise Unsupported
    if offs is None and a.rank == b.rank == 3:
        a.builder.check(a.shape[0] == b.shape[0], "both operands need a matrix for each group")
        return matmul(request, a, b)
    if offs is None:
        raise _C.ArgumentError("a grouped matmul with an operand of rank 2 needs offsets.")
    product = _add(Request(request.name), "grouped_matmul", [a, b, offs])[0]
    assert product is not None
    return product


MATMULS = tuple(PRODUCTS)


# Convolutions


def _convolution_attributes(x: Value, *settings: Any) -> dict[str, Any]:
    stride, padding, dilation, transposed, output_padding, groups = settings
    lists = {"stride": stride, "padding": padding, "dilation": dilation}
    lists["output_padding"] = output_padding if transposed else [0]
    numbers = [groups, *(number for each in lists.values() for number in each)]
    # PyTorch gives a result with no channels for an input that has none.
    if not all(isinstance(each, int) for each in numbers) or is_literal(x.shape[1], 0):
        raise Unsupported
    if min(groups, *stride, *dilation) < 1:
        raise _C.ShapeError("a convolution's stride, dilation and groups must be 1 or more.")
    for name, each in lists.items():
        if len(each) not in (1, x.rank - 2):
            raise _C.ShapeError(f"{name} is {each}. Give one number, or one for each spatial axis.")
        lists[name] = list(each) * (x.rank - 2 if len(each) == 1 else 1)
    return {**lists, "transposed": transposed, "groups": groups}


@_enters("convolution")
def _convolution(
    request: Request, x: Value, weight: Value, bias: Value | None, *settings: Any
) -> Value | None:
    attributes = _convolution_attributes(x, *settings)
    return _add(request, "convolution", [x, weight, bias], **attributes)[0]


@_enters("convolution_backward")
def _convolution_backward(
    request: Request, gradient: Value, x: Value, weight: Value, _bias_sizes: Any, *settings: Any
) -> Results:
    attributes = _convolution_attributes(x, *settings[:-1])
    return _add(request, "convolution_backward", [x, weight, gradient], **attributes)[:3]


# Attention


def attention(
    request: Request,
    kernel: Kernel,
    operands: Sequence[Value | None],
    dropout: Any,
    is_causal: Any,
    scale: Any,
) -> Results:
    """The operands are those of the node: with more than four, it is the backward form."""
    query, key, is_backward = operands[0], operands[1], len(operands) > 4
    assert query is not None and key is not None
    if not all(isinstance(each, int | float | None) for each in (dropout, is_causal, scale)):
        raise Unsupported
    # Only the library's own backward can repeat its random numbers.
    if dropout and (is_backward or max(request.results) > 1):
        raise Unsupported
    # This kernel aligns a causal mask that is not square with the other corner.
    is_square = query.builder.proves(query.shape[-2] == key.shape[-2])
    if kernel is Kernel.FLASH and is_causal and not is_square:
        raise Unsupported
    wanted = {i: each for i, each in request.results.items() if is_backward or i < 2}
    return _add(
        request._replace(results=wanted or {0: None}),
        "attention_backward" if is_backward else "attention",
        operands,
        scale=scale,
        causal=is_causal,
        dropout=dropout,
        log_sum_exp_multiple=_EFFICIENT_ROWS if kernel is Kernel.EFFICIENT else 1,
        host_kernel=kernel,
    )


@_enters("scaled_dot_product_attention")
def _any_attention(
    request: Request,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value | None:
    operands, kept = [query, key, value], 3 if enable_gqa else 2
    stack = query.builder.broadcast_shape([x.shape[:-kept] for x in operands])
    query, key, value = (x.expand([*stack, *x.shape[-kept:]]) for x in operands)
    if attn_mask is not None:
        attn_mask.expand([*query.shape[:-1], *key.shape[-2:-1]])  # settles the axes that broadcast
    if request.results[0] is None and query.builder.proves(query.shape[-2] == 1):
        # The kernels' layouts differ only in where the queries lie, so no call need wait for one.
        strides = dense_strides([*query.shape[:-1], value.shape[-1]])
        request = request._replace(results={0: strides})
    if 1 in request.results:
        request = request._replace(results={**request.results, 1: dense_strides(query.shape[:-1])})
    given = query, key, value, attn_mask
    return attention(request, Kernel.ANY, given, dropout_p, is_causal, scale)[0]


@_enters("_scaled_dot_product_flash_attention_for_cpu")
def _flash_for_cpu(
    request: Request,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Results:
    operands = query, key, value, attn_mask
    return attention(request, Kernel.FLASH_FOR_CPU, operands, dropout_p, is_causal, scale)


@_enters("_scaled_dot_product_flash_attention")
def _flash(
    request: Request,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    _return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    return attention(request, Kernel.FLASH, (query, key, value, None), dropout_p, is_causal, scale)


def _with_bias(
    kernel: Kernel,
    request: Request,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    compute_log_sum_exp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    _return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    if 1 in request.results:
        if not compute_log_sum_exp:
            raise Unsupported
        strides = request.results[1]  # cuDNN's has a fourth axis, of size 1
        request = request._replace(results={**request.results, 1: strides and strides[:3]})
    return attention(request, kernel, (query, key, value, bias), dropout_p, is_causal, scale)


_enters("_scaled_dot_product_efficient_attention")(partial(_with_bias, Kernel.EFFICIENT))
_enters("_scaled_dot_product_cudnn_attention")(partial(_with_bias, Kernel.CUDNN))


@_enters("_scaled_dot_product_flash_attention_for_cpu_backward")
def _flash_for_cpu_backward(
    request: Request, *given: Any, attn_mask: Value | None = None, scale: float | None = None
) -> Results:
    gradient, query, key, value, output, sums, dropout_p, is_causal = given
    operands = query, key, value, attn_mask, gradient, output, sums
    return attention(request, Kernel.FLASH_FOR_CPU, operands, dropout_p, is_causal, scale)


@_enters("_scaled_dot_product_flash_attention_backward")
def _flash_backward(request: Request, *given: Any, scale: float | None = None) -> Results:
    gradient, query, key, value, output, sums, starts, _, _, _, dropout_p, is_causal, _, _ = given
    if starts is not None:
        raise Unsupported
    operands = query, key, value, None, gradient, output, sums
    return attention(request, Kernel.FLASH, operands, dropout_p, is_causal, scale)


@_enters("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(request: Request, *given: Any, scale: float | None = None) -> Results:
    gradient, query, key, value, bias, output, sums, _, _, dropout_p, _, *is_causal = given
    operands = query, key, value, bias, gradient, output, sums
    return attention(request, Kernel.EFFICIENT, operands, dropout_p, any(is_causal), scale)


@_enters("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(request: Request, *given: Any, scale: float | None = None) -> Results:
    gradient, query, key, value, output, sums, _, _, bias, starts, *_, dropout_p, is_causal = given
    if starts is not None:
        raise Unsupported
    operands = query, key, value, bias, gradient, output, sums.reshape(query.shape[:-1])
    return attention(request, Kernel.CUDNN, operands, dropout_p, is_causal, scale)
