"""Operators whose gradient at a kink or tie is not that of the primitives that compute them.

Each takes the table's result and then the operator's arguments, and gives the same values by a path
that has PyTorch's gradient.
"""

import math
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from typing import Any

import torch

from shapefuse._builder import Operand, Value
from shapefuse._operators import Unsupported, indexing, norms, reductions, views
from shapefuse._operators.axes import reduced_axes
from shapefuse._operators.promotion import is_literal


def _relu(y: Value, x: Value) -> Value:
    return (x <= 0).select(y.builder.detach(y), x)


@cache
def _share_at_a_bound(is_tensor: bool) -> float:
    """The gradient that eager gives a value that equals a bound of clamp. Releases differ."""

    def ask() -> float:
        x = torch.zeros((), device="cpu", requires_grad=True)
        backward: Any = x.clamp(torch.zeros_like(x) if is_tensor else 0).grad_fn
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
    share = _share_at_a_bound(Value in (type(low), type(high)))
    if share == 0:
        return reduce(operator.or_, ties).select(y.builder.detach(y), clamped)
    if share < 1:  # halves, as maximum and minimum give, unless x equals both bounds
        return reduce(Value.ne, ties).select(y, clamped)
    return clamped


def _hardtanh(y: Value, x: Value, low: Operand = -1, high: Operand = 1) -> Value:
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


def _vector_norm(y: Value, x: Value, *args: Any, **options: Any) -> Value:
    return _flat_at_zero(reductions.vector_norm(_flat_at_zero(x), *args, **options))


def _safe_softmax(y: Value, x: Value, dim: int, dtype: Any = None) -> Value:
    """A row of nothing but minus infinity has no gradient."""
    is_masked = x.eq(-math.inf).reduce("minimum", reduced_axes(x, dim), keep=True)
    return is_masked.select(0, norms.softmax(is_masked.select(0, x.to(y.dtype)), dim))


KINKS: dict[str, Callable[..., Any]] = {
    "_safe_softmax": _safe_softmax,
    "clamp": _clamp,
    "clamp_max": lambda y, x, high: _clamp(y, x, None, high),
    "clamp_min": _clamp,
    "embedding": _embedding,
    "hardtanh": _hardtanh,
    "linalg_vector_norm": _vector_norm,
    "max.dim": _extreme_with_place,
    "min.dim": _extreme_with_place,
    "relu": _relu,
    "std.correction": _flat_at_zero,
    **{f"max_pool{rank}d_with_indices": partial(_max_pool, rank) for rank in (2, 3)},
}
