"""Reductions and scans."""

import math
from collections.abc import Sequence
from functools import partial

from shapefuse._builder import Operand, Value
from shapefuse._dtypes import BOOL, INT64, UINT8, DType, math_type
from shapefuse._operators.axes import Axes, count_over, reduced_axes, wrap_axis
from shapefuse._operators.pointwise import isinf, power
from shapefuse._operators.promotion import composite, is_literal
from shapefuse._operators.table import lowers


def _accumulated(x: Value, dtype: DType | None) -> Value:
    return x.to(dtype or (x.dtype if x.dtype.is_float else INT64))


def _total(
    op: str, x: Value, dim: Axes = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Value:
    return _accumulated(x, dtype).reduce(op, reduced_axes(x, dim), keepdim)


def _running(op: str, x: Value, dim: int, *, dtype: DType | None = None) -> Value:
    x, axis = _accumulated(x, dtype), wrap_axis(dim, x.rank)
    return x.scan(op, axis) if x.rank else x


def _non_empty_axes(x: Value, dim: Axes) -> list[int]:
    axes = reduced_axes(x, dim)
    for axis in axes:
        reason = f"an empty axis has no extreme, and axis {axis} is reduced to one"
        x.builder.check(x.shape[axis] >= 1, reason)
    return axes


def extreme_value(op: str, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return x.reduce(op, _non_empty_axes(x, dim), keepdim)


def extreme_place(op: str, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return x.arg_reduce(op, _non_empty_axes(x, dim), keepdim)


def _extreme_with_place(op: str, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return extreme_value(op, x, dim, keepdim), extreme_place(op, x, dim, keepdim)


def _running_extreme(op: str, x: Value, dim: int) -> tuple[Value, Value]:
    """With its place: that of the latest element to equal it, or of the latest NaN."""
    axis = wrap_axis(dim, x.rank)
    if not x.rank:
        return x, x.builder.constant(0, INT64)
    best, place = x.scan(op, axis), x.builder.iota(x.shape[axis], x.rank - 1 - axis)
    return best, (x.eq(best) | x.ne(x)).select(place, 0).scan("maximum", axis)


def _truth(op: str, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    axes = [] if dim in ([], ()) else reduced_axes(x, dim)
    return x.to(BOOL).reduce(op, axes, keepdim).to(UINT8 if x.dtype is UINT8 else BOOL)


total = lowers("sum")(partial(_total, "add"))
lowers("prod")(partial(_total, "mul"))
lowers("cumsum")(partial(_running, "add"))
lowers("cumprod")(partial(_running, "mul"))
lowers("any")(partial(_truth, "maximum"))
lowers("all")(partial(_truth, "minimum"))
for _name in ("max", "min"):
    lowers(f"a{_name}", f"{_name}.default")(partial(extreme_value, f"{_name}imum"))
    lowers(f"arg{_name}")(partial(extreme_place, f"{_name}imum"))
    lowers(f"cum{_name}.default")(partial(_running_extreme, f"{_name}imum"))
    lowers(f"{_name}.dim")(partial(_extreme_with_place, f"{_name}imum"))


def average(x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """The mean in x's own dtype."""
    return x.reduce("add", axes, keep) / count_over(x, axes)


@lowers("mean")
def mean(x: Value, dim: Axes = None, keepdim: bool = False, *, dtype: DType | None = None) -> Value:
    dtype = dtype or x.dtype
    return average(x.to(math_type(dtype)), reduced_axes(x, dim), keepdim).to(dtype)


def _moments(x: Value, dim: Axes, correction: Operand, keepdim: bool) -> tuple[Value, Value]:
    """The variance and the mean, unrounded."""
    axes, x = reduced_axes(x, dim), x.to(math_type(x.dtype))
    count = x.builder.constant(count_over(x, axes), x.dtype)
    centre = average(x, axes)
    centred = x - centre
    squares = (centred * centred).reduce("add", axes, keepdim)
    # The mean was rounded, so the deviations do not sum to 0. Taking that out keeps the variance
    # accurate when the mean dwarfs the spread.
    drift = centred.reduce("add", axes, keepdim)
    squares = squares - drift * drift / count
    freedom = count - x.builder.constant(1 if correction is None else correction, x.dtype)
    return squares.maximum(0) / freedom.maximum(0), centre.reshape(drift.shape)


@lowers("var_mean.correction")
def var_mean(
    x: Value, dim: Axes = None, *, correction: Operand = None, keepdim: bool = False
) -> tuple[Value, Value]:
    variance, centre = _moments(x, dim, correction, keepdim)
    return variance.to(x.dtype), centre.to(x.dtype)


@lowers("std_mean.correction")
def std_mean(
    x: Value, dim: Axes = None, *, correction: Operand = None, keepdim: bool = False
) -> tuple[Value, Value]:
    variance, centre = _moments(x, dim, correction, keepdim)
    return variance.apply("sqrt").to(x.dtype), centre.to(x.dtype)


lowers("var.correction")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
lowers("std.correction")(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@lowers("logsumexp")
@composite
def logsumexp(x: Value, dim: Axes, keepdim: bool = False) -> Value:
    axes = reduced_axes(x, dim)
    peak = x.builder.detach(x.reduce("maximum", axes, keep=True))
    shift = isinf(peak).select(0, peak)
    sums = (x - shift).apply("exp").reduce("add", axes, keepdim)
    return sums.apply("log") + shift.reshape(sums.shape)


@lowers("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Value, dim: int) -> Value:
    return _running("logaddexp", x, dim)


def _norm_of_any_order(size: Value, order: Value, dim: Axes, keepdim: bool) -> Value:
    """For an order that may turn out to be 0 or infinite, which are no powers."""
    counts, is_extreme = order.eq(0), isinf(order)
    exponent = (counts | is_extreme).select(1, order)
    terms = counts.select(size.ne(0).to(size.dtype), power(size, exponent))
    sign = 1 - 2 * (order < 0).to(size.dtype)
    extreme = (size * sign).reduce("maximum", reduced_axes(size, dim), keepdim) * sign
    return is_extreme.select(extreme, power(total(terms, dim, keepdim), 1 / exponent))


@lowers("linalg_vector_norm")
def vector_norm(
    x: Value,
    order: Operand = 2,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Value:
    dtype = dtype or x.dtype
    size = x.to(math_type(dtype)).apply("abs")
    if not isinstance(order, int | float):
        norm = _norm_of_any_order(size, x.builder.constant(order, size.dtype), dim, keepdim)
    elif is_literal(order, 0):
        norm = total(size.ne(0).to(size.dtype), dim, keepdim)
    elif is_literal(order, math.inf) or is_literal(order, -math.inf):
        norm = extreme_value("maximum" if order > 0 else "minimum", size, dim, keepdim)
    else:
        if order < 0:
            _non_empty_axes(x, dim)
        norm = power(total(power(size, order), dim, keepdim), 1 / order)
    return norm.to(dtype)
