"""NumPy's ufuncs, by name, on operands that already have the dtypes of NumPy's own loop."""

import math
from collections.abc import Callable
from functools import partial

from shapefuse._builder import Value
from shapefuse._operators import find_lowering, pointwise
from shapefuse._operators.promotion import composite


def _from_table(name: str, *operands: Value) -> Value:
    lowering = find_lowering(f"aten.{name}.default", checked=False)
    assert lowering is not None
    return lowering(operands[0].builder, *operands)


def _sign(x: Value) -> Value:
    return pointwise.isnan(x).select(x, pointwise.sign(x))


@composite
def _logaddexp(a: Value, b: Value) -> Value:
    larger = a.maximum(b)
    rest = (a.minimum(b) - larger).apply("exp").apply("log1p")
    return larger + a.eq(b).select(math.log(2), rest)  # equal infinities have no difference


@composite
def _scaled(x: Value, factor: float) -> Value:
    return x * factor


def _heaviside(x: Value, at_zero: Value) -> Value:
    return x.eq(0).select(at_zero, _sign(x).maximum(0))


_SAME_NAME = """
    add remainder fmod floor_divide sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh
    tanh hypot copysign floor ceil trunc maximum minimum fmax fmin logical_and logical_or
    logical_xor logical_not bitwise_and bitwise_or bitwise_xor isnan isinf signbit
    erf erfc erfinv
"""
_RENAMED = {
    **{"subtract": "sub", "multiply": "mul", "divide": "true_divide", "negative": "neg"},
    **{"power": "pow", "float_power": "pow", "absolute": "abs", "fabs": "abs", "rint": "round"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt"},
    **{"greater_equal": "ge", "invert": "bitwise_not", "positive": "alias", "conjugate": "alias"},
    **{"left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift", "clip": "clamp"},
    **{"expit": "sigmoid", "gammaln": "lgamma"},  # SciPy's
}

UFUNCS: dict[str, Callable[..., Value | tuple[Value, ...]]] = {
    **{name: partial(_from_table, name) for name in _SAME_NAME.split()},
    **{name: partial(_from_table, ours) for name, ours in _RENAMED.items()},
    **dict.fromkeys(("deg2rad", "radians"), partial(_scaled, factor=math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), partial(_scaled, factor=180 / math.pi)),
    "divmod": lambda a, b: (a.apply("floor_div", b), a.apply("mod", b)),
    "heaviside": _heaviside,
    "isfinite": lambda x: ~(pointwise.isnan(x) | pointwise.isinf(x)),
    "logaddexp": _logaddexp,
    "reciprocal": lambda x: x.apply("reciprocal") if x.dtype.is_float else 1 / x,
    "sign": _sign,
    "square": lambda x: x * x,
}
