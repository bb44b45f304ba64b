"""The orthogonal polynomials. Their degree may differ from element to element."""

import math
from collections.abc import Callable
from functools import partial

from shapefuse._builder import Operand, Value
from shapefuse._dtypes import FLOAT64
from shapefuse._operators.promotion import converted, float_type
from shapefuse._operators.table import lowers

_HIGHEST_DEGREE = 1 << 15  # see shapefuse/ops.h

Polynomial = Callable[[Value, Value], Value]


def _evaluate(polynomial: Polynomial, x: Operand, degree: Operand) -> Value:
    dtype = float_type(x, degree)
    x, degree = (each.to(FLOAT64) for each in converted(dtype, x, degree))
    degree = degree.ne(degree).select(-1, degree.apply("trunc"))
    reason = f"a polynomial's degree must be at most {_HIGHEST_DEGREE}."
    degree = degree.checked(degree <= _HIGHEST_DEGREE, reason)
    return x.builder.detach(polynomial(x, degree).to(dtype))


def _chebyshev(kind: str, x: Value, degree: Value) -> Value:
    """Each kind is U, plus a multiple of the U before it."""
    u, before = x.apply("chebyshev_u", degree), x.apply("chebyshev_u", degree - 1)
    if kind == "u":
        return u
    return (degree < 1).select(u, u + before * {"t": -x, "v": -1, "w": 1}[kind])


def _shifted_chebyshev(kind: str, x: Value, degree: Value) -> Value:
    return _chebyshev(kind, x * 2 - 1, degree)


def _hermite(primitive: str, x: Operand, degree: Operand) -> Value:
    """Eager gives up at a degree that would overflow."""
    limit = 512 if float_type(x, degree) is FLOAT64 else 128

    def limited(x: Value, degree: Value) -> Value:
        return (degree > limit).select(math.nan, x.apply(primitive, degree.minimum(limit)))

    return _evaluate(limited, x, degree)


for _kind in "tuvw":
    for _name, _family in (("chebyshev", _chebyshev), ("shifted_chebyshev", _shifted_chebyshev)):
        lowers(f"special_{_name}_polynomial_{_kind}")(partial(_evaluate, partial(_family, _kind)))
for _kind in ("h", "he"):
    lowers(f"special_hermite_polynomial_{_kind}")(partial(_hermite, f"hermite_{_kind}"))
lowers("special_laguerre_polynomial_l")(partial(_evaluate, lambda x, n: x.apply("laguerre", n)))
lowers("special_legendre_polynomial_p")(partial(_evaluate, lambda x, n: x.apply("legendre", n)))
