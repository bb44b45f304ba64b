"""PyTorch's pointwise operators on complex tensors.

A front end holds such a tensor as its **pairs**: a real one with a last axis of 2.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shapefuse._builder import Builder, Operand, Value
from shapefuse._dtypes import BOOL, FLOAT32, FLOAT64, DType
from shapefuse._operators import complex_math, views
from shapefuse._operators.complex_math import Complex
from shapefuse._operators.promotion import is_literal
from shapefuse._operators.table import Unsupported


def from_pairs(pairs: Value) -> Complex:
    return Complex(views.select(pairs, -1, 0), views.select(pairs, -1, 1))


def _to_pairs(z: Complex) -> Value:
    return z.re.builder.iota(2).eq(0).select(*(views.unsqueeze(part, -1) for part in z))


def conjugate(z: Complex) -> Complex:
    return Complex(z.re, -z.im)


def _as_complex(builder: Builder, dtype: DType, x: Operand) -> Complex:
    parts = x if isinstance(x, Complex) else (x.real, x.imag) if type(x) is complex else (x, 0)
    return Complex(*(builder.constant(part, dtype) for part in parts))


def _with_alpha(combine: Callable[..., Complex], a: Complex, b: Complex, alpha: Any = None) -> Any:
    return combine(a, b if alpha is None else complex_math.mul(alpha, b))


def _equal(a: Complex, b: Complex) -> Value:
    return a.re.eq(b.re) & a.im.eq(b.im)


def _filled(like: Complex, *parts: Operand) -> Complex:
    return Complex(*(like.re.builder.full(like.re.shape, x, like.re.dtype) for x in parts))


def _polar(length: Complex, turn: Complex) -> Complex:
    return Complex(length.re * turn.re.apply("cos"), length.re * turn.re.apply("sin"))


def _in_float64(function: Callable[..., Complex], *operands: Complex) -> Complex:
    """The cases that keep zeros and infinities right would give wrong slopes."""
    if operands[0].re.builder.differentiates:
        raise Unsupported
    return function(*map(complex_math.widened, operands))


_FUNCTIONS: dict[str, Callable[..., Complex | Value]] = {
    **{name: partial(_in_float64, each) for name, each in complex_math.FUNCTIONS.items()},
    "_conj": conjugate,
    "_conj_physical": conjugate,
    "_to_copy": lambda z: z,
    "abs": complex_math.magnitude,
    "add": partial(_with_alpha, complex_math.add),
    "angle": complex_math.angle,
    "clone": lambda z: z,
    "complex": lambda re, im: Complex(re.re, im.re),
    "conj_physical": conjugate,
    "div": complex_math.div,
    "full_like": lambda like, z: _filled(like, *z),
    "eq": _equal,
    "isnan": lambda z: ~_equal(z, z),
    "mul": complex_math.mul,
    "ne": lambda a, b: ~_equal(a, b),
    "neg": complex_math.neg,
    "ones_like": lambda like: _filled(like, 1, 0),
    "polar": _polar,
    "pow": partial(_in_float64, complex_math.power),
    "reciprocal": complex_math.reciprocal,
    "rsub": lambda a, b, *alpha: _with_alpha(complex_math.sub, b, a, *alpha),
    "scalar_tensor": lambda z: z,
    "sgn": partial(_in_float64, complex_math.sign),
    "sub": partial(_with_alpha, complex_math.sub),
    "where": lambda condition, a, b: complex_math.select(condition.re.ne(0), a, b),
    "zeros_like": lambda like: _filled(like, 0, 0),
}


def is_pointwise(name: str) -> bool:
    """For an operator such as "mul"."""
    return name in _FUNCTIONS


def lower_pointwise(
    builder: Builder,
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    dtype: DType,
    gives_pairs: bool,
) -> Value:
    """A complex tensor among the arguments is a `Complex`. `dtype` is that of the result, or of its
    pairs."""
    parts = [x.re for x in args if isinstance(x, Complex)]
    wide = dtype
    if not gives_pairs:
        tensors = parts + [x for x in args if type(x) is Value]
        deciding = [x for x in tensors if x.rank and x.dtype.is_float] or tensors
        wide = FLOAT64 if any(x.dtype is FLOAT64 for x in deciding) else FLOAT32
    if wide not in (FLOAT32, FLOAT64) or kwargs.get("rounding_mode"):
        raise Unsupported
    if name == "pow" and is_literal(args[1], 2):
        name, args = "mul", [args[0], args[0]]
    args = [*args, *([kwargs["alpha"]] if "alpha" in kwargs else [])]
    made = _FUNCTIONS[name](*(_as_complex(builder, wide, x) for x in args))
    if not isinstance(made, Complex):
        return made.to(dtype)
    if gives_pairs:
        return _to_pairs(made).to(dtype)
    return made.re.ne(0) | made.im.ne(0) if dtype is BOOL else made.re.to(dtype)
