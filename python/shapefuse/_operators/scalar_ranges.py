"""The scalar arguments that PyTorch refuses, rather than wraps, if their dtype cannot hold them.

Its kernels differ: some convert a scalar to the tensor's dtype, and some to the type that they
compute in. Each check here takes the unchecked lowering, and then the operator's arguments.
"""

import math
from functools import partial
from typing import Any

from shapefuse import _C
from shapefuse._builder import Builder, Operand, Shape, Value
from shapefuse._dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8_E4M3FN,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT8,
    DType,
    extreme,
    math_type,
)
from shapefuse._operators.promotion import is_literal, number_type, result_type
from shapefuse._operators.table import Lowering, checks

LARGEST = {FLOAT16: 65504, BFLOAT16: (2 - 2**-7) * 2.0**127, FLOAT32: (2 - 2**-23) * 2.0**127}
LARGEST |= {FLOAT8_E4M3FN: 448, FLOAT8_E5M2: 57344}


def _range(dtype: DType, of_reals: bool) -> tuple[float, float]:
    if dtype.is_float:
        return -LARGEST[dtype], LARGEST[dtype]
    if dtype is UINT8 and not of_reals:  # a negative integer may wrap round once
        return -255, 255
    return extreme(dtype, highest=False), extreme(dtype, highest=True)


def fitting(builder: Builder, x: Operand, dtype: DType, sign: int = 1) -> Operand:
    """The scalar x. The call fails unless `dtype` can hold it, times the sign."""
    is_real = isinstance(x, float) or (isinstance(x, Value) and x.dtype.is_float)
    holds_all = dtype is BOOL or dtype is FLOAT64 or (isinstance(x, Value) and x.dtype is dtype)
    if x is None or holds_all or (not is_real and dtype in (INT64, BFLOAT16, FLOAT32)):
        return x
    low, high = sorted(sign * bound for bound in _range(dtype, is_real))
    reason = f"cannot be converted to {dtype} without overflow. Use a wider dtype"
    if isinstance(x, int | float):
        if not (low <= x <= high or (dtype.is_float and not math.isfinite(x))):
            raise _C.DomainError(f"{x} {reason}.")
        return x
    if not isinstance(x, Value):
        builder.check((x >= low) & (x <= high), f"an integer {reason}")
        return x
    wide = x.to(FLOAT64)
    if dtype.is_float:
        size = wide.apply("abs")
        return x.checked(~((size > high) & (size < math.inf)), f"a number {reason}.")
    return x.checked((wide >= low) & (wide <= high), f"a number {reason}.")


def _computed_in(builder: Builder, dtype: DType) -> DType:
    """For kernels that keep a scalar wide on a GPU alone."""
    return math_type(dtype) if builder.on_gpu else dtype


def _fill_value(builder: Builder, fill: Operand, shape: Shape, dtype: DType, device: Any) -> Any:
    """A tensor's value wraps. One 16-bit float on the CPU becomes infinite."""
    if type(fill) is Value:
        return fill
    on_cpu = not builder.on_gpu if device is None else device.type == "cpu"
    is_lenient = on_cpu and math_type(dtype) is not dtype and builder.proves(math.prod(shape) == 1)
    return fill if is_lenient else fitting(builder, fill, dtype)


@checks("full")
def _full(lower: Lowering, builder: Builder, shape: Shape, fill: Operand, **options: Any) -> Any:
    dtype = options.get("dtype") or number_type(builder, fill)
    fill = _fill_value(builder, fill, shape, dtype, options.get("device"))
    return lower(shape, fill, **options)


@checks("scalar_tensor")
def _scalar_tensor(lower: Lowering, builder: Builder, x: Operand, **options: Any) -> Any:
    dtype = options.get("dtype") or builder.default_float
    return lower(_fill_value(builder, x, [], dtype, options.get("device")), **options)


@checks("full_like", "fill", "new_full")
def _full_like(lower: Lowering, builder: Builder, x: Value, *args: Any, **options: Any) -> Any:
    shape, fill = (x.shape, *args)[-2:]
    fill = _fill_value(builder, fill, shape, options.get("dtype") or x.dtype, options.get("device"))
    return lower(x, *args[:-1], fill, **options)


@checks("masked_fill", "index_fill", "scatter.value", "scatter.value_reduce")
def _fill_some(lower: Lowering, builder: Builder, x: Value, *args: Any, **options: Any) -> Any:
    return lower(x, *args[:-1], fitting(builder, args[-1], x.dtype), **options)


@checks("constant_pad_nd")
def _pad(lower: Lowering, builder: Builder, x: Value, widths: Shape, fill: Operand = 0) -> Any:
    only_crops = all(builder.proves(width <= 0) for width in widths)
    return lower(x, widths, fill if only_crops else fitting(builder, fill, x.dtype))


@checks("clamp.default", "clamp_min.default", "clamp_max.default")
def _clamp(lower: Lowering, builder: Builder, x: Value, *bounds: Operand) -> Any:
    dtype = result_type(x, *(bound for bound in bounds if bound is not None))
    bounds = tuple(fitting(builder, bound, _computed_in(builder, dtype)) for bound in bounds)
    if dtype is UINT8:
        bounds = tuple(bound % 256 if isinstance(bound, int) else bound for bound in bounds)
    return lower(x, *bounds)


@checks("hardtanh")
def _hardtanh(lower: Lowering, builder: Builder, x: Value, *bounds: Operand) -> Any:
    return lower(x, *(fitting(builder, bound, _computed_in(builder, x.dtype)) for bound in bounds))


@checks("threshold")
def _threshold(lower: Lowering, builder: Builder, x: Value, level: Operand, fill: Operand) -> Any:
    level = fitting(builder, level, x.dtype if builder.on_gpu else math_type(x.dtype))
    return lower(x, level, fitting(builder, fill, x.dtype))


def _alpha(
    sign: int, lower: Lowering, builder: Builder, a: Operand, b: Operand, alpha: Operand = 1
) -> Any:
    if not is_literal(alpha, 1):
        alpha = fitting(builder, alpha, _computed_in(builder, result_type(a, b)), sign)
    return lower(a, b, alpha)


checks("add")(partial(_alpha, 1))
checks("sub", "rsub")(partial(_alpha, -1))


@checks("index_add")
def _index_add(lower: Lowering, builder: Builder, x: Value, *args: Any, alpha: Operand = 1) -> Any:
    return lower(x, *args, alpha=fitting(builder, alpha, x.dtype))


@checks("addcmul", "addcdiv")
def _scaled_term(lower: Lowering, builder: Builder, *args: Any, value: Operand = 1) -> Any:
    x, a, b, value = (*args, value)[:4]
    dtype = math_type(result_type(x, a, b))
    dtype = INT64 if builder.on_gpu and not dtype.is_float else dtype
    return lower(x, a, b, fitting(builder, value, dtype))


@checks("addr")
def _factors(lower: Lowering, builder: Builder, *operands: Value, **factors: Operand) -> Any:
    dtype = result_type(*operands)
    return lower(*operands, **{name: fitting(builder, x, dtype) for name, x in factors.items()})


@checks("lerp.Scalar")
def _lerp(lower: Lowering, builder: Builder, start: Value, end: Value, weight: Operand) -> Any:
    return lower(start, end, fitting(builder, weight, math_type(start.dtype)))


@checks("leaky_relu", "elu", "softplus")
def _slopes(lower: Lowering, builder: Builder, x: Value, *numbers: Operand) -> Any:
    return lower(x, *(fitting(builder, number, math_type(x.dtype)) for number in numbers))


@checks("linspace")
def _linspace(lower: Lowering, builder: Builder, *args: Any, **options: Any) -> Any:
    dtype = options.get("dtype") or builder.default_float
    return lower(*(fitting(builder, end, dtype) for end in args[:2]), *args[2:], **options)


@checks("pow.Tensor_Scalar")
def _exponent(lower: Lowering, builder: Builder, x: Value, exponent: Operand) -> Any:
    dtype = result_type(x, exponent)
    stays_wide = dtype is FLOAT32 and not builder.on_gpu
    return lower(x, exponent if stays_wide else fitting(builder, exponent, dtype))
