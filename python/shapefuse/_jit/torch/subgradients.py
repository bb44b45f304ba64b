"""Operators whose subgradient, at a corner or a tie, is not that of their primitives.

Each takes the result of the table or of a decomposition, and then the operator's arguments. It
gives the same values by a path that has PyTorch's gradient.
"""

import math
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from typing import Any

import torch

from shapefuse._builder import Operand, Value
from shapefuse._dtypes import FLOAT64, math_type
from shapefuse._operators import Unsupported, bessel, indexing, norms, reductions, special, views
from shapefuse._operators.axes import reduced_axes
from shapefuse._operators.pointwise import sign
from shapefuse._operators.promotion import converted, is_literal, promoted


def _relu(y: Value, x: Value) -> Value:
    return (x <= 0).select(y.builder.detach(y), x)


@cache
def _share_at_a_tie(method: str, is_tensor: bool) -> float:
    """The gradient that eager gives a value that equals the other operand. Releases differ."""

    def ask() -> float:
        x = torch.zeros((), device="cpu", requires_grad=True)
        backward: Any = getattr(x, method)(torch.zeros_like(x) if is_tensor else 0).grad_fn
        found = backward(torch.ones_like(x))
        return (found[0] if is_tensor else found).item()

    with ThreadPoolExecutor(1) as outside_the_trace:  # PyTorch's modes belong to a thread
        return outside_the_trace.submit(ask).result()


def _clamp(y: Value, x: Value, low: Operand = None, high: Operand = None) -> Value:
    clamped = x = x.to(y.dtype)
    ties = []
    for bound, passes in ((low, Value.__lt__), (high, Value.__gt__)):
        if bound is not None:
            bound = y.builder.constant(bound, y.dtype)
            clamped = (passes(clamped, bound) | bound.ne(bound)).select(bound, clamped)
            ties.append(x.eq(bound))
    share = _share_at_a_tie("clamp", Value in (type(low), type(high)))
    if share == 0:
        return reduce(operator.or_, ties).select(y.builder.detach(y), clamped)
    if share < 1:  # halves, as maximum and minimum give, unless x equals both bounds
        return reduce(Value.ne, ties).select(y, clamped)
    return clamped


def _hardtanh(y: Value, x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    low, high = converted(x.dtype, x, low, high)[1:]
    return ((x <= low) | (x >= high)).select(y.builder.detach(y), x)


def _extreme_with_place(found: Any, x: Value, dim: int, keepdim: bool = False) -> Any:
    values, places = found
    kept = places if keepdim or not x.rank else views.unsqueeze(places, dim)
    return indexing.gather(x, dim, kept).reshape(values.shape), places


def _max_pool(rank: int, found: Any, x: Value, *_window: Any) -> Any:
    values, places = found
    lead = x.rank - rank
    flat = x.reshape([*x.shape[:lead], math.prod(x.shape[lead:])])
    return flat.gather([*range(lead), places], values.shape), places


def _embedding(y: Value, _table: Value, ids: Value, padding_row: int = -1, *options: bool) -> Value:
    if any(options):  # scaling by frequency, or a sparse gradient
        raise Unsupported
    is_padding = views.unsqueeze(ids.eq(padding_row), ids.rank)
    return y if is_literal(padding_row, -1) else is_padding.select(y.builder.detach(y), y)


def _flat_at_zero(y: Value, *_arguments: Any, **_options: Any) -> Value:
    """A root has an infinite slope at 0, where PyTorch takes the subgradient 0."""
    return y.eq(0).select(y.builder.detach(y), y)


def _std_mean(_found: Any, x: Value, *args: Any, **options: Any) -> Any:
    variance, mean = reductions.var_mean(x.to(math_type(x.dtype)), *args, **options)
    return _flat_at_zero(variance).apply("sqrt").to(x.dtype), mean.to(x.dtype)


def _vector_norm(y: Value, x: Value, *args: Any, **options: Any) -> Value:
    return _flat_at_zero(reductions.vector_norm(_flat_at_zero(x), *args, **options))


def _safe_softmax(y: Value, x: Value, dim: int, dtype: Any = None) -> Value:
    """The gradient comes from the result, so a row of nothing but minus infinity has none."""
    builder: Any = y.builder
    weights, x = (each.to(math_type(y.dtype)) for each in (builder.detach(y), x))
    mean = (weights * x).reduce("add", reduced_axes(x, dim), keep=True)
    return builder.with_gradient_of((weights * (x + -mean)).to(y.dtype), y)


def _hardsigmoid(y: Value, x: Value) -> Value:
    return (x.apply("abs") >= 3).select(y.builder.detach(y), y)


def _hardswish(y: Value, x: Value) -> Value:
    return (x >= 3).select(x, _hardsigmoid(y, x))


def _ignoring_nan(wins: Callable[..., Value], y: Value, a: Value, b: Value) -> Value:
    a, b = promoted(a, b)
    return (wins(a, b) | b.ne(b)).select(a, b) if _share_at_a_tie("fmax", True) == 1 else y


def _div(y: Value, *_operands: Operand, rounding_mode: str | None = None) -> Value:
    return y if rounding_mode is None else y.builder.detach(y)


def _x_log_y(log: str, y: Value, x: Operand, other: Operand) -> Value:
    """The choice of 0 where x is 0 hides a slope in x."""
    x, other = converted(y.dtype, x, other)
    slope = y.builder.detach(other.apply(log))
    return (x.eq(0) & (slope.apply("abs") < math.inf)).select(x * slope, y)


def _binary_cross_entropy(
    y: Value, chance: Value, target: Value, weight: Value | None = None, reduction: int = norms.MEAN
) -> Value:
    """Eager's slope is finite at chances of 0 and 1. It comes in by terms whose value is 0."""
    detach, wide = y.builder.detach, math_type(y.dtype)
    chance, target = chance.to(wide), target.to(wide)
    p, t = detach(chance), detach(target)
    by_chance = (p - t) / ((1 - p) * p).maximum(1e-12)
    by_target = (-p).apply("log1p").maximum(-100) - p.apply("log").maximum(-100)
    zeros = (chance - p) * by_chance + (target - t) * by_target
    zeros = zeros if weight is None else zeros * detach(weight.to(wide))
    if reduction != norms.NO_REDUCTION:
        zeros = reductions.mean(zeros) if reduction == norms.MEAN else reductions.total(zeros)
    return detach(y) + zeros.to(y.dtype)


def _fixed_statistics(found: Any, *_arguments: Any) -> Any:
    y, *statistics = found
    return y, *map(y.builder.detach, statistics)


def _with_slope(y: Value, x: Value, slope: Value) -> Value:
    """For a function whose approximation has a less exact derivative, or none where it joins."""
    builder: Any = y.builder
    return builder.with_gradient_of((x.to(slope.dtype) * builder.detach(slope)).to(y.dtype), y)


def _by_formula(slope: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda y, x: _with_slope(y, x, slope(*converted(math_type(y.dtype), x, y)))


def _slope_of_i1(x: Value, y: Value, is_scaled: bool = False) -> Value:
    slope = bessel.bessel_i(x, 0, is_scaled) - y / x
    return (x.apply("abs") < 1e-20).select(0.5, slope - y * sign(x) if is_scaled else slope)


def _zeta(y: Value, s: Operand, q: Operand) -> Value:
    """Eager has no slope along the exponent."""
    s, q = converted(y.dtype, s, q)
    return _with_slope(y, q, -s * special.zeta(s + 1, q))


def _incomplete_gamma(direction: int, y: Value, a: Value, x: Value) -> Value:
    """Eager refuses a slope along a, so that is NaN."""
    builder: Any = y.builder
    a, x = (each.to(FLOAT64) for each in converted(y.dtype, a, x))
    slope = ((a - 1) * x.apply("log") - x - a.apply("lgamma")).apply("exp") * direction
    return builder.with_gradient_of((x * builder.detach(slope) + a * math.nan).to(y.dtype), y)


_SLOPES: dict[str, Callable[[Value, Value], Value]] = {  # from x and the result
    "digamma": lambda x, _: special.polygamma(1, x),
    "i0": lambda x, _: bessel.bessel_i(x, 1),
    "special_erfcx": lambda x, y: x * y * 2 - 2 / math.sqrt(math.pi),
    "special_i0e": lambda x, y: bessel.bessel_i(x, 1, is_scaled=True) - y * sign(x),
    "special_i1": _slope_of_i1,
    "special_i1e": partial(_slope_of_i1, is_scaled=True),
    "special_ndtri": lambda _, y: (y * y * 0.5).apply("exp") * math.sqrt(2 * math.pi),
}

SUBGRADIENTS: dict[str, Callable[..., Any]] = {
    "_euclidean_dist": _flat_at_zero,
    "_safe_softmax": _safe_softmax,
    "binary_cross_entropy": _binary_cross_entropy,
    "clamp": _clamp,
    "clamp_max": lambda y, x, high: _clamp(y, x, None, high),
    "clamp_min": _clamp,
    "div": _div,
    "embedding": _embedding,
    "fmax": partial(_ignoring_nan, Value.__ge__),
    "fmin": partial(_ignoring_nan, Value.__le__),
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
    "hardtanh": _hardtanh,
    "igamma": partial(_incomplete_gamma, 1),
    "igammac": partial(_incomplete_gamma, -1),
    "linalg_vector_norm": _vector_norm,
    "max.dim": _extreme_with_place,
    "min.dim": _extreme_with_place,
    "native_group_norm": _fixed_statistics,
    "native_layer_norm": _fixed_statistics,
    "polygamma": lambda y, n, x: _with_slope(y, x, special.polygamma(n + 1, x)),
    "relu": _relu,
    "special_xlog1py": partial(_x_log_y, "log1p"),
    "special_zeta": _zeta,
    "std.correction": lambda *args, **options: _std_mean(*args, **options)[0],
    "std_mean.correction": _std_mean,
    "xlogy": partial(_x_log_y, "log"),
    **{f"max_pool{rank}d_with_indices": partial(_max_pool, rank) for rank in (2, 3)},
    **{f"adaptive_max_pool{rank}d": partial(_max_pool, rank) for rank in (2, 3)},
    **{f"fractional_max_pool{rank}d": partial(_max_pool, rank) for rank in (2, 3)},
    **{name: _by_formula(slope) for name, slope in _SLOPES.items()},
}

# Where a decomposition uses an operator with another slope than its own.
WITHIN: dict[str, dict[str, Callable[..., Any]]] = {
    f"grid_sampler_{rank}d": {"clamp": _hardtanh} for rank in (2, 3)
}
