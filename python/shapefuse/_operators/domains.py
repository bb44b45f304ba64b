"""The values that PyTorch's kernels refuse, and that its tracer lets through.

Each check takes the unchecked lowering, and then the operator's arguments.
"""

import math
from collections.abc import Callable
from typing import Any

from shapefuse import _C
from shapefuse._builder import Builder, Operand, Size, Value
from shapefuse._dtypes import BOOL, FLOAT32, FLOAT64, INT64, extreme, math_type
from shapefuse._operators.creation import arange_bounds
from shapefuse._operators.promotion import result_type
from shapefuse._operators.scalar_ranges import LARGEST, fitting
from shapefuse._operators.table import Lowering, checks


def _within(builder: Builder, x: Operand, holds: Callable[[Any], Any], reason: str) -> Operand:
    """A number, size or tensor, for which `holds` must be true."""
    if isinstance(x, Value):
        return x.checked(holds(x), f"{reason}.")
    if not isinstance(x, int | float):
        builder.check(holds(x), reason)
    elif not holds(x):
        raise _C.DomainError(f"{reason}, not {x}.")
    return x


def _chance(builder: Builder, x: Operand, name: str = "a probability") -> Operand:
    return _within(builder, x, lambda p: (p >= 0) & (p <= 1), f"{name} must be from 0 to 1")


def _deviation(builder: Builder, x: Operand) -> Operand:
    return _within(builder, x, lambda std: std >= 0, "a standard deviation must be at least 0")


@checks("floor_divide", "remainder", "fmod", "prims.fmod", "div.Tensor_mode", "div.Scalar_mode")
def _divisor(lower: Lowering, builder: Builder, a: Operand, b: Operand, **mode: Any) -> Any:
    """On a GPU, eager does not look."""
    dtype = result_type(a, b)
    if dtype.is_float or builder.on_gpu or mode == {"rounding_mode": None}:
        return lower(a, b, **mode)
    if dtype is INT64 and not isinstance(b, Value) and builder.proves(b != 0):
        return lower(a, b, **mode)
    made, is_valid = lower(a, b, **mode), builder.constant(b, dtype).ne(0)
    if not is_valid.rank and not builder.proves(math.prod(made.shape) != 0):
        is_valid |= builder.constant(math.prod(made.shape) == 0, BOOL)
    return made.checked(is_valid, "integer division by zero.")


@checks("pow.Tensor_Scalar")
def _exponent(lower: Lowering, builder: Builder, x: Value, exponent: Operand) -> Any:
    if not result_type(x, exponent).is_float:
        reason = "an integer's exponent must be at least 0"
        exponent = _within(builder, exponent, lambda n: n >= 0, reason)
    return lower(x, exponent)


@checks("celu")
def _celu(lower: Lowering, builder: Builder, x: Value, alpha: Operand = 1) -> Any:
    """Eager's kernel takes the reciprocal too."""
    largest = LARGEST[FLOAT32] if x.dtype is not FLOAT64 else math.inf
    alpha = builder.constant(fitting(builder, alpha, math_type(x.dtype)), FLOAT64)
    is_refused = alpha.eq(0) | (alpha.apply("abs") < 1 / largest)
    alpha = alpha.checked(~is_refused, "celu's alpha cannot be 0, or too small to invert.")
    return lower(x, alpha)


@checks("binary_cross_entropy")
def _chances(lower: Lowering, builder: Builder, x: Value, target: Value, *rest: Any) -> Any:
    x = _chance(builder, x, "each input of binary_cross_entropy")
    return lower(x, _chance(builder, target, "each target of binary_cross_entropy"), *rest)


@checks("bernoulli")
def _bernoulli(lower: Lowering, builder: Builder, *args: Operand, **options: Any) -> Any:
    return lower(*args[:-1], _chance(builder, args[-1]), **options)


@checks("native_dropout")
def _dropout(lower: Lowering, builder: Builder, x: Value, chance: Operand, train: Any) -> Any:
    return lower(x, _chance(builder, chance), train)


@checks("normal_functional")
def _normal_like(
    lower: Lowering, builder: Builder, x: Value, mean: Operand = 0, std: Operand = 1, **options: Any
) -> Any:
    return lower(x, mean, _deviation(builder, std), **options)


@checks("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def _normal(
    lower: Lowering, builder: Builder, mean: Operand, std: Operand = 1, **options: Any
) -> Any:
    return lower(mean, _deviation(builder, std), **options)


@checks("uniform")
def _uniform(
    lower: Lowering, builder: Builder, x: Value, low: Operand = 0, high: Operand = 1, **options: Any
) -> Any:
    if isinstance(low, int | float) and isinstance(high, int | float):
        reason = "the bounds of uniform must be finite and in order: their distance is at least 0"
        _within(builder, high - low, lambda span: 0 <= span < math.inf, reason)
        for number in (low, high, high - low):
            fitting(builder, number, x.dtype)
    return lower(x, low, high, **options)


@checks("randint.default", "randint.low", "randint_like.default", "randint_like.low_dtype")
def _randint(lower: Lowering, builder: Builder, *args: Any, **options: Any) -> Any:
    is_like = isinstance(args[0], Value)
    dtype = options.get("dtype") or (args[0].dtype if is_like else INT64)
    *low, high = args[1:] if is_like else args[:-1]
    for drawn in (*low, high - 1):
        if dtype.is_float:
            fitting(builder, drawn, dtype)
        elif dtype is not INT64:
            least, most = extreme(dtype, highest=False), extreme(dtype, highest=True)
            builder.check((drawn >= least) & (drawn <= most), f"randint's range must fit {dtype}")
    return lower(*args, **options)


@checks("arange")
def _arange(lower: Lowering, builder: Builder, *bounds: Operand, **options: Any) -> Any:
    start, end, step = arange_bounds(bounds)
    reason = "the step of arange must lead from its start to its end"
    if not any(isinstance(x, float | Value) for x in bounds):
        builder.check(((step > 0) & (start <= end)) | ((step < 0) & (start >= end)), reason)
        return lower(*bounds, **options)
    start, end, step = (builder.constant(x, FLOAT64) for x in (start, end, step))
    is_finite = (end - start).apply("abs") < math.inf
    leads = ((step > 0) & (start <= end)) | ((step < 0) & (start >= end))
    end.checked(is_finite & leads, f"{reason}, and those must be finite.")
    return lower(*bounds, **options)


@checks("repeat_interleave.Tensor")
def _counts(lower: Lowering, builder: Builder, counts: Value, *, output_size: Size = None) -> Any:
    made = lower(counts, output_size=output_size)
    if output_size is None:
        return made
    counts = _within(builder, counts, lambda n: n >= 0, "a count of repeats must be at least 0")
    adds_up = counts.to(INT64).reduce("add", [0]).eq(output_size)
    return made.checked(adds_up, "the output_size of repeat_interleave must be the counts' sum.")
