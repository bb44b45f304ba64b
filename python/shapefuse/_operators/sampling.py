"""Drawing categories by their weights."""

import math
from typing import Any

from shapefuse._builder import Size, Value
from shapefuse._dtypes import FLOAT64, INT64, math_type
from shapefuse._operators.creation import rand, random_words
from shapefuse._operators.promotion import is_literal
from shapefuse._operators.sorting import topk
from shapefuse._operators.table import Unsupported, lowers

_CATEGORY_BITS = 24  # as many as PyTorch allows


def _by_race(weights: Value, count: Size) -> Value:
    """Each category takes an exponential time, at the rate of its weight, and the first ones win.
    One winner is a reduction, so it joins the softmax before it. A time is never 0, which would
    let a category of any weight win."""
    builder, axis = weights.builder, weights.rank - 1
    uniform = (random_words(builder, weights.shape).to(weights.dtype) + 0.5) * 2.0**-32
    speeds = (weights > 0).select(weights / -(-uniform).apply("log1p"), -1)
    if is_literal(count, 1):
        return speeds.arg_reduce("maximum", [axis], keep=True)
    return topk(speeds, count)[1]


def _by_bisection(weights: Value, count: Size) -> Value:
    """Finds the first running total that exceeds a uniform share of the whole."""
    builder, axis = weights.builder, weights.rank - 1
    last, shape = weights.shape[axis] - 1, [*weights.shape[:axis], count]
    # Totals may be summed in any order, so the running maximum keeps them level over a weight of 0.
    totals = (weights > 0).select(weights.to(FLOAT64).scan("add", axis), 0).scan("maximum", axis)
    share = rand(builder, shape, dtype=FLOAT64) * totals.narrow(axis, last, 1)
    passed = builder.full(shape, 0, INT64)
    for bit in reversed(range(_CATEGORY_BITS)):
        further = (passed + (1 << bit)).minimum(last)
        total = totals.gather([*range(axis), (further - 1).maximum(0)], shape)
        passed = (total <= share).select(further, passed)
    return passed


@lowers("multinomial")
def multinomial(weights: Value, count: Size, replaces: bool = False, **options: Any) -> Value:
    races = not replaces or is_literal(count, 1)
    if options.get("generator") is not None:
        raise Unsupported
    builder, axis = weights.builder, weights.rank - 1
    builder.check(weights.rank in (1, 2), "multinomial takes a vector or a matrix")
    size = weights.shape[axis]
    builder.check(count >= 1, "multinomial must draw at least once")
    builder.check(size >= (1 if replaces else count), "multinomial has too few categories")
    builder.check(size <= 1 << _CATEGORY_BITS, "multinomial takes at most 2^24 categories")
    weights = builder.detach(weights).to(math_type(weights.dtype))
    largest = (weights < 0).select(math.inf, weights).reduce("maximum", [axis], keep=True)
    drawn = _by_race(weights, count) if races else _by_bisection(weights, count)
    reason = "the weights of multinomial must be finite, at least 0, and not all 0."
    return drawn.checked((largest > 0) & (largest < math.inf), reason)
