"""Arithmetic, comparisons, logic and elementary functions."""

import math
from functools import partial, reduce
from typing import Any

from shapefuse._builder import Builder, Number, Operand, Value
from shapefuse._dtypes import BOOL, FLOAT64, INT32, INT64, UINT8, DType, extreme, math_type
from shapefuse._operators.bits import as_bits
from shapefuse._operators.promotion import (
    arithmetic,
    builder_of,
    composite,
    converted,
    float_type,
    is_literal,
    promoted,
    result_type,
    widened,
)
from shapefuse._operators.table import creates, lowers

_LARGEST_POWER_AS_PRODUCT = 8


def _float_function(op: str, *operands: Operand) -> Value:
    x, *others = converted(float_type(*operands), *operands)
    return x.apply(op, *others)


def rounding(op: str, x: Value) -> Value:
    return x.apply(op) if x.dtype.is_float else x


def _promoting(op: str, a: Operand, b: Operand) -> Value:
    x, y = promoted(a, b)
    return x.apply(op, y)


def _reversed(op: str, a: Operand, b: Operand) -> Value:
    return _promoting(op, b, a)


def _logical(op: str, a: Value, b: Value) -> Value:
    return a.to(BOOL).apply(op, b.to(BOOL))


_FLOAT_FUNCTIONS = """
    reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma atan2 copysign
"""
for _op in _FLOAT_FUNCTIONS.split():
    lowers(_op)(partial(_float_function, _op))
for _op in ("floor", "ceil", "trunc"):
    lowers(_op)(partial(rounding, _op))
for _op in ("and", "or", "xor"):
    lowers(f"bitwise_{_op}", f"__{_op}__")(partial(_promoting, _op))
    lowers(f"logical_{_op}")(partial(_logical, _op))
for _op, _names in {
    "eq": ["eq"],
    "ne": ["ne"],
    "lt": ["lt"],
    "le": ["le"],
    "maximum": ["maximum", "max.other", "clamp_min"],
    "minimum": ["minimum", "min.other", "clamp_max"],
    "mod": ["remainder"],
    "rem": ["fmod", "prims.fmod"],
    "shift_left": ["bitwise_left_shift", "__lshift__"],
    "shift_right": ["bitwise_right_shift", "__rshift__"],
}.items():
    lowers(*_names)(partial(_promoting, _op))
lowers("gt")(partial(_reversed, "lt"))
lowers("ge")(partial(_reversed, "le"))
lowers("neg")(Value.__neg__)
lowers("bitwise_not")(Value.__invert__)


def _add_scaled(op: str, a: Operand, b: Operand, alpha: Operand) -> Value:
    dtype = result_type(a, b)
    if is_literal(alpha, 1):
        return arithmetic(op, dtype, a, b)
    x, y, scale = widened(dtype, a, b, alpha)
    return x.apply(op, y * scale).to(dtype)


@lowers("add")
def add(a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _add_scaled("add", a, b, alpha)


@lowers("sub")
def sub(a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _add_scaled("sub", a, b, alpha)


@lowers("rsub")
def rsub(a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return sub(b, a, alpha)


@lowers("mul", "prims.mul")
def mul(a: Operand, b: Operand) -> Value:
    return arithmetic("mul", result_type(a, b), a, b)


@lowers("true_divide")
def true_divide(a: Operand, b: Operand) -> Value:
    dtype = float_type(a, b)
    invertible = isinstance(b, int | float) and 2.0**-100 < abs(b) < 2.0**100
    # Exact for a power of two. On a GPU, eager does it for every number.
    if invertible and (abs(math.frexp(b)[0]) == 0.5 or builder_of(a).on_gpu):
        return arithmetic("mul", dtype, a, 1 / b)
    return arithmetic("div", dtype, a, b)


@lowers("floor_divide")
def floor_divide(a: Operand, b: Operand) -> Value:
    return arithmetic("floor_div", result_type(a, b), a, b)


@lowers("div")
def div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return true_divide(a, b)
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return rounding("trunc", arithmetic("div", result_type(a, b), a, b))


def repeated_product(x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


@lowers("pow")
def power(base: Operand, exponent: Operand) -> Value:
    dtype = result_type(base, exponent)
    if dtype is BOOL:
        return power(*converted(UINT8, base, exponent)).to(BOOL)
    if dtype.is_float and is_literal(base, 2):
        return _float_function("exp2", exponent.to(dtype))
    if isinstance(exponent, Number) and exponent.dtype.is_float:  # eager takes a root for a half
        is_root = exponent.apply("abs").eq(0.5) & base.to(dtype).eq(-math.inf)
        return is_root.select(math.nan, arithmetic("pow", dtype, base, exponent))
    if not isinstance(exponent, int | float):
        return arithmetic("pow", dtype, base, exponent)
    x = base.to(dtype)
    if exponent == 0:
        return x.builder.full(x.shape, 1, dtype)
    if exponent in (1, 2):
        return repeated_product(x, int(exponent))
    if exponent in range(3, _LARGEST_POWER_AS_PRODUCT + 1):
        return repeated_product(x.to(math_type(dtype)), int(exponent)).to(dtype)
    if dtype.is_float and exponent in (0.5, -0.5, -1):
        return x.apply({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent])
    if dtype.is_float and exponent == -2:
        return repeated_product(x.to(math_type(dtype)), 2).apply("reciprocal").to(dtype)
    return arithmetic("pow", dtype, x, exponent)


def _power_of_two(exponent: Value) -> Value:
    """Exactly, as a normal float64."""
    return (exponent + 1023).apply("shift_left", 52).bitcast(FLOAT64)


@lowers("ldexp")
def ldexp(x: Value, exponent: Value) -> Value:
    """With an integer exponent, the power itself need not fit the dtype."""
    if exponent.dtype.is_float or not x.dtype.is_float:
        return mul(x, power(2.0, exponent))
    left = exponent.to(INT32).to(INT64)
    factors: list[Value] = []
    for _ in range(3 if x.dtype is FLOAT64 else 1):
        step = left.maximum(-1022).minimum(1022)
        left, factors = left - step, [_power_of_two(step), *factors]
    return reduce(Value.__mul__, factors, x.to(FLOAT64)).to(x.dtype)


@lowers("abs")
def absolute(x: Value) -> Value:
    return x if x.dtype is BOOL else x.apply("abs")


@lowers("sign", "sgn")
def sign(x: Value) -> Value:
    return x if x.dtype is BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@lowers("signbit")
def signbit(x: Value) -> Value:
    return (as_bits(x) if x.dtype.is_float else x) < 0


@lowers("round")
def round_half_to_even(x: Value, *, decimals: int = 0) -> Value:
    if decimals == 0 or not x.dtype.is_float:
        return rounding("round", x)
    wide, scale = x.to(math_type(x.dtype)), 10.0 ** abs(decimals)
    if decimals > 0:
        return ((wide * scale).apply("round") / scale).to(x.dtype)
    return ((wide / scale).apply("round") * scale).to(x.dtype)


@lowers("logical_not")
def logical_not(x: Value) -> Value:
    return ~x.to(BOOL)


@lowers("isnan")
def isnan(x: Value) -> Value:
    return x.ne(x)


@lowers("isinf")
def isinf(x: Value) -> Value:
    return x.apply("abs").eq(math.inf) if x.dtype.is_float else isnan(x)


def _ignoring_nan(op: str, a: Value, b: Value) -> Value:
    x, y = promoted(a, b)
    return isnan(x).select(y, isnan(y).select(x, x.apply(op, y)))


lowers("fmax")(partial(_ignoring_nan, "maximum"))
lowers("fmin")(partial(_ignoring_nan, "minimum"))


@lowers("hypot")
@composite
def hypot(a: Value, b: Value) -> Value:
    """Scales by the longer side, so that the squares cannot overflow."""
    x, y = absolute(a), absolute(b)
    longer = x.maximum(y)
    ratio = x.minimum(y) / longer
    length = longer.eq(0).select(0, longer * (ratio * ratio + 1).apply("sqrt"))
    return (isinf(x) | isinf(y)).select(math.inf, length)


@lowers("clamp")
def clamp(x: Value, low: Operand = None, high: Operand = None) -> Value:
    dtype = result_type(x, *(bound for bound in (low, high) if bound is not None))
    x = x.to(dtype)
    for op, bound in (("maximum", low), ("minimum", high)):
        if isinstance(bound, int) and not dtype.is_float:  # a distant bound must not wrap round
            bound = min(max(bound, extreme(dtype, False)), extreme(dtype, True))
        if bound is not None:
            x = x.apply(op, x.builder.constant(bound, dtype))
    return x


@lowers("hardtanh")
def hardtanh(x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return clamp(x, low, high).to(x.dtype)


@lowers("where.self")
def where(condition: Value, a: Operand, b: Operand) -> Value:
    return condition.to(BOOL).select(*promoted(a, b))


@lowers("masked_fill")
def masked_fill(x: Value, mask: Value, fill: Operand) -> Value:
    return mask.to(BOOL).select(x.builder.constant(fill, x.dtype), x)


@lowers("lerp")
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    """Works from the nearer end, so that both ends are exact."""
    dtype = result_type(start, end, weight)
    a, b, w = widened(dtype, start, end, weight)
    near_start = absolute(w) < 0.5
    return (near_start.select(a, b) + near_start.select(w, w - 1) * (b - a)).to(dtype)


def _add_combined(op: str, x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    dtype = result_type(x, a, b)
    x, a, b, scale = widened(dtype, x, a, b, value)
    return (x + (a if is_literal(value, 1) else scale * a).apply(op, b)).to(dtype)


lowers("addcmul")(partial(_add_combined, "mul"))
lowers("addcdiv")(partial(_add_combined, "div"))
lowers("prims.fma")(lambda a, b, x: _add_combined("mul", x, a, b))


@lowers("addr")
def add_outer(x: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Value:
    """With a beta of 0, x may hold NaN."""
    dtype = result_type(x, a, b)
    x, a, b, beta, alpha = widened(dtype, x, a, b, beta, alpha)
    outer = mul(mul(alpha, a.reshape([*a.shape, 1])), b)
    return add(mul(beta, beta.eq(0).select(0, x)).expand(outer.shape), outer).to(dtype)


@lowers("clone", "alias", "detach", "lift_fresh", "lift_fresh_copy", "prims.view_of")
def identity(x: Value, **_layout: Any) -> Value:
    return x


@creates("_to_copy", "prims.convert_element_type")
def convert(builder: Builder, x: Operand, dtype: DType | None = None, **_placement: Any) -> Value:
    return builder.constant(x, dtype or x.dtype)


@lowers("copy")
def copy(destination: Value, source: Operand, non_blocking: bool = False) -> Value:
    x = destination.builder.constant(source, destination.dtype)
    if x.rank > destination.rank:  # leading axes of size 1 are dropped
        x = x.reshape(x.shape[x.rank - destination.rank :])
    return x.expand(destination.shape)
