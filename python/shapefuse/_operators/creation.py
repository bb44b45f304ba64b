"""Tensors made from nothing: constants, ranges and random numbers.

Device, layout and memory format are the front end's business, and are ignored here.
"""

import math
from functools import partial
from typing import Any

from shapefuse import _C
from shapefuse._builder import Builder, Operand, Shape, Size, Value
from shapefuse._dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, DType, math_type
from shapefuse._operators.pointwise import mul
from shapefuse._operators.promotion import builder_of, is_literal, number_type, result_type, widened
from shapefuse._operators.table import Unsupported, creates, lowers

_SIGNIFICANT_BITS = {BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}


@creates("full")
def full(
    builder: Builder, shape: Shape, fill: Operand, *, dtype: DType | None = None, **_: Any
) -> Value:
    return builder.full(shape, fill, dtype or number_type(builder, fill))


@lowers("full_like", "fill")
def full_like(x: Value, fill: Operand, *, dtype: DType | None = None, **_: Any) -> Value:
    return x.builder.full(x.shape, fill, dtype or x.dtype)


@creates("scalar_tensor", "prims.scalar_tensor")
def scalar_tensor(builder: Builder, x: Operand, *, dtype: DType | None = None, **_: Any) -> Value:
    return builder.constant(x, dtype or builder.default_float)


def _filled(fill: float, builder: Builder, shape: Shape, *_strides: Any, **options: Any) -> Value:
    return full(builder, shape, fill, **options)


def _filled_like(fill: float, x: Value, **options: Any) -> Value:
    return full_like(x, fill, **options)


@lowers("new_full")
def new_full(
    x: Value, shape: Shape, fill: Operand, *, dtype: DType | None = None, **_: Any
) -> Value:
    return x.builder.full(shape, fill, dtype or x.dtype)


def _new_filled(fill: float, x: Value, shape: Shape, *_strides: Any, **options: Any) -> Value:
    return new_full(x, shape, fill, **options)


for _name, _fill in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0)):
    creates(_name)(partial(_filled, _fill))
    lowers(f"{_name}_like")(partial(_filled_like, _fill))
    lowers(f"new_{_name}")(partial(_new_filled, _fill))
creates("empty_strided", "empty_permuted", "_efficientzerotensor")(partial(_filled, 0.0))
lowers("new_empty_strided")(partial(_new_filled, 0.0))
lowers("zero")(partial(_filled_like, 0.0))


def arange_bounds(bounds: tuple[Any, ...]) -> tuple[Any, ...]:
    """The start, end and step, whichever of them were given."""
    return (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]


@creates("arange")
def arange(builder: Builder, *bounds: Operand, dtype: DType | None = None, **_: Any) -> Value:
    start, end, step = arange_bounds(bounds)
    real = any(isinstance(x, float | Value) for x in bounds)
    dtype = dtype or (builder.default_float if real else INT64)
    if real and dtype is INT64 and all(isinstance(x, int | float) for x in bounds):
        start, end, step, real = int(start), int(end), int(step), False
    elif real and dtype is INT64:
        start, end, step = (builder.constant(x, FLOAT64).apply("trunc") for x in (start, end, step))
        bounds = start, end, step
    if not real:
        length = _C.ceildiv(end - start, step)
    elif all(isinstance(x, int | float) for x in bounds):
        length = math.ceil((end - start) / step)
    elif not any(isinstance(x, Value) or (isinstance(x, float) and x % 1) for x in bounds):
        whole = (int(x) if isinstance(x, float) else x for x in bounds)
        return arange(builder, *whole, dtype=dtype)
    else:
        span = builder.constant(end, FLOAT64) - builder.constant(start, FLOAT64)
        length = (span / builder.constant(step, FLOAT64)).apply("ceil").to(INT64).item()
    # Eager truncates the start and step of integers, not each result.
    exact = FLOAT64 if real and dtype.is_float else INT64
    steps = builder.iota(length).to(exact)
    if not is_literal(step, 1):
        steps = steps * builder.constant(step, exact)
    return (steps if is_literal(start, 0) else steps + builder.constant(start, exact)).to(dtype)


@creates("linspace")
def linspace(
    builder: Builder, start: Operand, end: Operand, count: Size, *, dtype: Any = None, **_: Any
) -> Value:
    """Works from the nearer end, in the type that eager does: an integer result shows the error."""
    dtype = dtype or builder.default_float
    wide = math_type(dtype) if dtype.is_float else FLOAT32 if builder.on_gpu else FLOAT64
    first, last = (builder.constant(x, dtype).to(wide) for x in (start, end))
    place = builder.iota(count)
    step = (last - first) / builder.constant(_C.sym_max(count - 1, 1), wide)
    # A GPU fuses the multiplication and the addition. Float64 holds such a product exactly.
    fused = wide if dtype.is_float else FLOAT64
    first, last, step = (x.to(fused) for x in (first, last, step))
    rising = first + step * place.to(wide).to(fused)
    falling = last - step * ((-place) + (count - 1)).to(wide).to(fused)
    return (place < _C.sym_max(count // 2, 1)).select(rising, falling).to(wide).to(dtype)


@creates("prims.iota")
def iota(
    builder: Builder, length: Size, *, start: Size, step: Size, dtype: DType, **_: Any
) -> Value:
    return arange(builder, start, start + length * step, step, dtype=dtype)


def random_words(builder: Builder, shape: Shape) -> Value:
    """Integers from 0 to 2^32 - 1, from a Philox stream of their own."""
    return builder.next_seed().apply("random_bits", builder.iota(math.prod(shape)).reshape(shape))


def _random_bits(builder: Builder, shape: Shape, count: int) -> Value:
    words = random_words(builder, shape)
    if count <= 32:
        return words.apply("shift_right", 32 - count)
    return words.apply("shift_left", count - 32) | _random_bits(builder, shape, count - 32)


@creates("rand")
def rand(builder: Builder, shape: Shape, *, dtype: DType | None = None, **options: Any) -> Value:
    """Uses no more bits than the dtype holds, so that nothing rounds up to 1."""
    if options.get("generator") is not None:
        raise Unsupported
    dtype = dtype or builder.default_float
    if dtype not in _SIGNIFICANT_BITS:
        raise _C.DTypeError(f"rand is not defined on {dtype}. Draw a wider float, and convert it.")
    count = _SIGNIFICANT_BITS[dtype]
    return (_random_bits(builder, shape, count).to(math_type(dtype)) * 2.0**-count).to(dtype)


@creates("randn")
def randn(builder: Builder, shape: Shape, *, dtype: DType | None = None, **options: Any) -> Value:
    """The Box-Muller transform."""
    dtype = dtype or builder.default_float
    u, v = (rand(builder, shape, dtype=math_type(dtype), **options) for _ in range(2))
    radius = ((1 - u).apply("log") * -2).apply("sqrt")
    return (radius * (v * (2 * math.pi)).apply("cos")).to(dtype)


@creates("randint.default", "randint.low")
def randint(builder: Builder, *args: Any, dtype: DType | None = None, **_: Any) -> Value:
    shape, high, low = args[-1], args[-2], args[0] if len(args) == 3 else 0
    builder.check(low < high, "the lower bound of randint must be less than the upper")
    span = high - low
    if isinstance(span, int) and span >= 1 << 48:  # a remainder of 63 bits would be biased
        raise Unsupported
    return (_random_bits(builder, shape, 63).apply("rem", span) + low).to(dtype or INT64)


def _random_like(
    draw: Any, x: Value, *bounds: Size, dtype: DType | None = None, **options: Any
) -> Value:
    return draw(x.builder, *bounds, x.shape, dtype=dtype or x.dtype, **options)


lowers("rand_like")(partial(_random_like, rand))
lowers("randn_like")(partial(_random_like, randn))
lowers("randint_like.default", "randint_like.low_dtype")(partial(_random_like, randint))


@lowers("uniform")
def uniform(x: Value, low: float = 0, high: float = 1, **options: Any) -> Value:
    draw = rand(x.builder, x.shape, dtype=x.dtype, **options).to(math_type(x.dtype))
    drawn = (draw * (high - low) + low).to(x.dtype)
    return (drawn < high).select(drawn, low)  # what rounds up to the open end goes to the other


@lowers("normal_functional")
def normal(x: Value, mean: float = 0, std: float = 1, **options: Any) -> Value:
    return (randn(x.builder, x.shape, dtype=math_type(x.dtype), **options) * std + mean).to(x.dtype)


@lowers("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal_around(mean: Operand, std: Operand = 1, **options: Any) -> Value:
    """PyTorch gives the draw no gradient."""
    builder, dtype = builder_of(mean, std), result_type(mean, std)
    mean, std = widened(dtype, mean, std)
    draw = randn(
        builder, builder.broadcast_shape([mean.shape, std.shape]), dtype=std.dtype, **options
    )
    return builder.detach(draw * std + mean).to(dtype)


@lowers("bernoulli")
def bernoulli(x: Value, chance: Operand = None, **options: Any) -> Value:
    draw = rand(x.builder, x.shape, dtype=FLOAT32, **options)
    return (draw < x.builder.constant(x if chance is None else chance, FLOAT32)).to(x.dtype)


@lowers("native_dropout_backward")
def keep_scaled(x: Value, kept: Value, scale: Operand) -> Value:
    """Multiplies rather than selects, as eager does: a dropped NaN stays NaN."""
    return mul(x * kept.to(x.dtype), scale)


@lowers("native_dropout")
def dropout(x: Value, chance: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, x.builder.full(x.shape, True, BOOL)
    kept = rand(x.builder, x.shape, dtype=FLOAT32) >= chance
    return keep_scaled(x, kept, 0.0 if chance == 1 else 1 / (1 - chance)), kept
