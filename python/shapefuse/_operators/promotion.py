"""PyTorch's rules for the dtype of a result, and for the precision in which it is computed."""

import functools
import math
from collections.abc import Callable
from typing import Any

from shapefuse._builder import Builder, Number, Operand, Value
from shapefuse._dtypes import BOOL, FLOAT8, FLOAT16, INT64, DType, math_type, promote_types


def builder_of(*operands: Operand) -> Builder:
    return next(x.builder for x in operands if isinstance(x, Value))


def number_type(builder: Builder, x: Operand) -> DType:
    """The dtype that a number has when no tensor decides."""
    if isinstance(x, Value):
        return builder.default_float if x.dtype.is_float else BOOL if x.dtype is BOOL else INT64
    return builder.default_float if isinstance(x, float) else BOOL if type(x) is bool else INT64


def result_type(*operands: Operand) -> DType:
    """Tensors with axes outrank those without, which outrank numbers. A lower rank counts only if
    it is of a higher kind: bool, then integer, then float."""
    ranks: list[DType | None] = [None, None, None]
    for x in operands:
        if type(x) is Value:
            rank, dtype = (2 if x.rank else 1), x.dtype
        else:
            rank, dtype = 0, number_type(builder_of(*operands), x)
        seen = ranks[rank]
        ranks[rank] = promote_types(seen, dtype) if seen else dtype
    lower, *higher = (dtype for dtype in ranks if dtype)
    for dtype in higher:
        widens = not dtype.is_float and (dtype is BOOL or lower.is_float)
        lower = promote_types(dtype, lower) if widens else dtype
    return lower


def float_type(*operands: Operand) -> DType:
    """The result type of an operator that takes integers to floats."""
    dtype = result_type(*operands)
    return dtype if dtype.is_float else builder_of(*operands).default_float


def converted(dtype: DType, *operands: Operand) -> list[Value]:
    builder = builder_of(*operands)
    return [builder.constant(x, dtype) for x in operands]


def promoted(*operands: Operand) -> list[Value]:
    return converted(result_type(*operands), *operands)


def _is_exact_in_16_bits(x: float, dtype: DType) -> bool:
    if not math.isfinite(x):
        return True
    digits, exponents = (11, range(-13, 17)) if dtype is FLOAT16 else (8, range(-125, 129))
    fraction, exponent = math.frexp(x)
    return exponent in exponents and (fraction * 2**digits).is_integer()


def _keeps_its_precision(x: Operand, dtype: DType) -> bool:
    """Whether x is a scalar that would lose digits as a 16-bit float. Eager leaves it wide."""
    if isinstance(x, Value):
        return isinstance(x, Number) or (x.dtype is not dtype and not x.rank)
    return dtype in FLOAT8 or not (isinstance(x, int | float) and _is_exact_in_16_bits(x, dtype))


def widened(dtype: DType, *operands: Operand) -> list[Value]:
    """The operands of a composite whose result has `dtype`, in the type that it computes in."""
    wide, builder = math_type(dtype), builder_of(*operands)
    return [
        builder.constant(x if _keeps_its_precision(x, dtype) else builder.constant(x, dtype), wide)
        for x in operands
    ]


def arithmetic(op: str, dtype: DType, a: Operand, b: Operand) -> Value:
    """One primitive: directly in `dtype`, wherever that gives what float32 and rounding would."""
    wide = math_type(dtype) is not dtype and any(_keeps_its_precision(x, dtype) for x in (a, b))
    x, y = widened(dtype, a, b) if wide else converted(dtype, a, b)
    return x.apply(op, y).to(dtype)


def composite(function: Callable[..., Value]) -> Callable[..., Value]:
    """Makes a function of float tensors compute in float32 or wider, and round once."""

    @functools.wraps(function)
    def rounded(*args: Any, **kwargs: Any) -> Value:
        dtype = float_type(*(x for x in args if type(x) is Value))
        wide = math_type(dtype)
        return function(*(x.to(wide) if isinstance(x, Value) else x for x in args), **kwargs).to(
            dtype
        )

    return rounded


def is_literal(x: Operand, value: float) -> bool:
    return isinstance(x, int | float) and x == value
