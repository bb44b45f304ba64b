"""Pooling over the last two or three axes, and its gradients."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

from shapefuse import _C
from shapefuse._builder import Builder, Size, Value
from shapefuse._dtypes import INT64, extreme, math_type
from shapefuse._operators.axes import replaced
from shapefuse._operators.promotion import composite, is_literal
from shapefuse._operators.table import Unsupported, lowers

_MOST_TAPS = 512  # a window is unrolled into one slice for each of its elements
_NEEDS_AN_ELEMENT = "adaptive pooling needs an element along each axis"

Ints = int | Sequence[int]


class _Axis(NamedTuple):
    """How windows lie along one axis, which `trailing` others follow."""

    size: Size
    kernel: int
    stride: int
    padding: int
    dilation: int
    count: Size
    trailing: int

    @property
    def overhang(self) -> Size:
        """How far the last window may pass the end."""
        return self.padding + self.stride - 1

    @property
    def end(self) -> Size:
        """Of the last window."""
        return (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1 - self.padding

    def starts(self, builder: Builder) -> Value:
        return builder.iota(self.count, self.trailing) * self.stride - self.padding


def _axes(
    x: Value, rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[_Axis]:
    def each(given: Ints) -> Sequence[int]:
        listed = [given] if isinstance(given, int) else list(given)
        if not all(isinstance(number, int) for number in listed):
            raise Unsupported
        return listed * rank if len(listed) == 1 else listed

    axes = []
    columns = x.shape[-rank:], each(kernel), each(stride or kernel), each(padding), each(dilation)
    for i, (size, k, s, p, d) in enumerate(zip(*columns, strict=True)):
        if min(k, s, d) < 1 or not 0 <= 2 * p <= d * (k - 1) + 1:
            raise _C.ArgumentError(
                "pooling needs a positive kernel, stride and dilation, and padding from 0 to half "
                f"the window, not {k}, {s}, {d} and {p}."
            )
        count = (size + 2 * p - d * (k - 1) - 1 + (s - 1 if ceil_mode else 0)) // s + 1
        if ceil_mode:  # no window starts in the padding at the end
            count = _C.sym_min(count, (size + p - 1) // s + 1)
        x.builder.check(count >= 1, "a pooling window must fit in its input")
        axes.append(_Axis(size, k, s, p, d, count, rank - 1 - i))
    if math.prod(axis.kernel for axis in axes) > _MOST_TAPS:
        raise Unsupported
    return axes


def _taps(x: Value, axes: list[_Axis], fill: float) -> Iterator[tuple[list[int], Value]]:
    """For each element of a window, in row-major order: its offsets and its values."""
    lead, builder = x.rank - len(axes), x.builder
    after = [0 if builder.proves(a.end <= a.size) else a.overhang for a in axes]
    padded = x.pad([0] * lead + [a.padding for a in axes], [0] * lead + after, fill)
    for offsets in product(*(range(0, a.kernel * a.dilation, a.dilation) for a in axes)):
        tap = padded
        for i, (axis, offset) in enumerate(zip(axes, offsets, strict=True)):
            tap = tap.narrow(lead + i, offset, axis.count, axis.stride)
        yield list(offsets), tap


def _flat_place(axes: list[_Axis], places: Sequence[Size]) -> Size:
    flat = places[0]
    for axis, place in zip(axes[1:], places[1:], strict=True):
        flat = flat * axis.size + place
    return flat


def _later_if_larger(
    earlier: tuple[Value, Value], later: tuple[Value, Value]
) -> tuple[Value, Value]:
    (best, place), (value, its_place) = earlier, later
    return best.maximum(value), ((value > best) | value.ne(value)).select(its_place, place)


def max_pool(
    rank: int,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    """The first maximum wins, or the last NaN."""
    axes = _axes(x, rank, kernel, stride, padding, dilation, ceil_mode)
    starts = [axis.starts(x.builder) for axis in axes]
    first_inside = [
        (start < 0).select(start.apply("mod", axis.dilation), start)
        for axis, start in zip(axes, starts, strict=True)
    ]
    lowest, corner = extreme(x.dtype, highest=False), _flat_place(axes, starts)
    taps = [(tap, corner + _flat_place(axes, at)) for at, tap in _taps(x, axes, lowest)]
    # Row by row, so that windows which share a row share its maximum.
    width = axes[-1].kernel
    rows = [reduce(_later_if_larger, taps[i : i + width]) for i in range(0, len(taps), width)]
    nothing = x.builder.constant(lowest, x.dtype), _flat_place(axes, first_inside)
    best, place = reduce(_later_if_larger, rows)
    return best, _later_if_larger(nothing, (best, place))[1]


def max_pool_backward(rank: int, grad: Value, x: Value, *window_and_places: Value) -> Value:
    lead, wide = x.rank - rank, math_type(x.dtype)
    flat = x.builder.full([*x.shape[:lead], math.prod(x.shape[lead:])], 0, wide)
    summed = flat.scatter("add", [*range(lead), window_and_places[-1]], grad.to(wide))
    return summed.reshape(x.shape).to(x.dtype)


def _divisor(builder: Builder, axes: list[_Axis], counts_padding: bool) -> Value:
    extents = []
    for axis in axes:
        margin, start = axis.padding if counts_padding else 0, axis.starts(builder)
        if margin == axis.padding and builder.proves(axis.end <= axis.size + margin):
            extents.append(builder.constant(axis.kernel, INT64))
        else:
            end = (start + axis.kernel).minimum(axis.size + margin)
            extents.append(end - start.maximum(-margin))
    return reduce(Value.__mul__, extents)


def avg_pool(
    rank: int,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if divisor == 0:
        raise _C.ArgumentError("divisor_override must not be 0. Use None for the window's size.")
    axes, wide = _axes(x, rank, kernel, stride, padding, 1, ceil_mode), math_type(x.dtype)
    total = reduce(Value.__add__, (tap.to(wide) for _, tap in _taps(x, axes, 0)))
    return (total / (divisor or _divisor(x.builder, axes, counts_padding).to(wide))).to(x.dtype)


def avg_pool_backward(
    rank: int,
    grad: Value,
    x: Value,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Value:
    """One axis at a time, each element gathers from the few windows that hold it."""
    axes, builder = _axes(x, rank, kernel, stride, padding, 1, ceil_mode), x.builder
    wide = math_type(x.dtype)
    shares = grad.to(wide) / (divisor or _divisor(builder, axes, counts_padding).to(wide))
    for axis in axes:
        at = x.rank - 1 - axis.trailing
        place, parts = builder.iota(axis.size, axis.trailing) + axis.padding, []
        for back in range(-(-axis.kernel // axis.stride)):
            window = place / axis.stride - back
            holds = (
                (window >= 0) & (window < axis.count) & (place - window * axis.stride < axis.kernel)
            )
            subscripts = replaced(range(x.rank), at, holds.select(window, 0))
            parts.append(
                holds.select(shares.gather(subscripts, replaced(shares.shape, at, axis.size)), 0)
            )
        shares = reduce(Value.__add__, parts)
    return shares.to(x.dtype)


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(partial(max_pool_backward, _rank))
    lowers(f"avg_pool{_rank}d")(partial(avg_pool, _rank))
    lowers(f"avg_pool{_rank}d_backward")(partial(avg_pool_backward, _rank))


def _divides(builder: Builder, count: Size, size: Size) -> bool:
    return not is_literal(count, 0) and builder.proves(size % count == 0)


def _bin_edges(bins: Value, size: Size, count: Size) -> tuple[Value, Value]:
    return bins * size / count, ((bins + 1) * size + (count - 1)) / count


def _longest_bin(size: Size, count: Size) -> Size:
    return _C.ceildiv(size, _C.sym_max(count, 1)) + 1


def _bin_sums(x: Value, axis: int, count: Size) -> Value:
    """Sums one axis over each of `count` bins, which may share the elements at their edges."""
    builder, size, trailing = x.builder, x.shape[axis], x.rank - 1 - axis
    width = _longest_bin(size, count)
    start, end = _bin_edges(builder.iota(count, trailing + 1), size, count)
    place = start + builder.iota(width, trailing)
    subscripts = [*range(axis), place.minimum(end - 1), *range(axis + 2, x.rank + 1)]
    bins = x.gather(subscripts, replaced(x.shape, axis, count, width))
    return (place < end).select(bins, 0).reduce("add", [axis + 1])


def _adaptive_step(x: Value, axis: int, size: Size, count: Size, forward: bool) -> Value:
    """Averages one axis from `size` to `count` elements, or spreads gradients back."""
    builder = x.builder
    if _divides(builder, count, size):
        binned = replaced(x.shape, axis, count, size // count)
        if forward:
            return x.reshape(binned).reduce("add", [axis + 1]) / (size // count)
        shares = (x / (size // count)).reshape(replaced(x.shape, axis, count, 1))
        return shares.expand(binned).reshape(replaced(x.shape, axis, size))
    start, end = _bin_edges(builder.iota(count, x.rank - 1 - axis), size, count)
    lengths = (end - start).to(x.dtype)
    # The bins that hold an element are one bin of the pooling from `count` back to `size`.
    return _bin_sums(x, axis, count) / lengths if forward else _bin_sums(x / lengths, axis, size)


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
@composite
def adaptive_avg_pool(x: Value, counts: Sequence[Size]) -> Value:
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x.builder.check(x.shape[axis] >= 1, _NEEDS_AN_ELEMENT)
        x = _adaptive_step(x, axis, x.shape[axis], count, forward=True)
    return x


@composite
def adaptive_avg_pool_backward(rank: int, grad: Value, x: Value) -> Value:
    for axis in range(x.rank - rank, x.rank):
        grad = _adaptive_step(grad, axis, x.shape[axis], grad.shape[axis], forward=False)
    return grad


def _largest_in_bins(
    x: Value, places: Sequence[Value], counts: Sequence[Size], widths: Sequence[Size]
) -> tuple[Value, Value]:
    """The first maximum wins, or the last NaN. `places` run over the bins, and then within one."""
    lead, flat = x.rank - len(places), x.builder.constant(0, INT64)
    for size, place in zip(x.shape[lead:], places, strict=True):
        flat = flat * size + place
    bins = x.gather([*range(lead), *places], [*x.shape[:lead], *counts, *widths])
    axes = list(range(x.rank, bins.rank))
    best = bins.reduce("maximum", axes, keep=True)
    last_nan = bins.ne(bins).select(flat, -1).reduce("maximum", axes)
    first = bins.eq(best).select(flat, extreme(INT64, highest=True)).reduce("minimum", axes)
    return best.reshape(first.shape), (last_nan < 0).select(first, last_nan)


def adaptive_max_pool(rank: int, x: Value, counts: Sequence[Size]) -> tuple[Value, Value]:
    """A short bin repeats its last element."""
    builder, lead = x.builder, x.rank - rank
    builder.check(len(counts) == rank and lead in (1, 2), "adaptive pooling takes images")
    places, widths = [], []
    for i, (size, count) in enumerate(zip(x.shape[lead:], counts, strict=True)):
        builder.check(size >= 1, _NEEDS_AN_ELEMENT)
        is_even = _divides(builder, count, size)
        widths.append(size // count if is_even else _longest_bin(size, count))
        start, end = _bin_edges(builder.iota(count, 2 * rank - 1 - i), size, count)
        places.append((start + builder.iota(widths[i], rank - 1 - i)).minimum(end - 1))
    return _largest_in_bins(x, places, counts, widths)


def fractional_max_pool(
    rank: int, x: Value, kernel: Sequence[Size], counts: Sequence[Size], samples: Value
) -> tuple[Value, Value]:
    """Windows start at even steps that are rounded down, from a phase that each plane draws."""
    builder, lead = x.builder, x.rank - rank
    is_image = len(kernel) == len(counts) == rank and lead in (1, 2) and samples.rank == 3
    builder.check(is_image, "fractional pooling takes images, and samples of rank 3")
    batch, channels = (1, *x.shape[:lead])[-2:]
    fits = (samples.shape[0] >= batch) & (samples.shape[1] == channels) & (samples.shape[2] == rank)
    builder.check(fits, "fractional pooling needs a sample for each axis of each plane")
    # Eager's steps round to these types, and in two dimensions its samples start with the width.
    dtype, places = math_type(x.dtype) if builder.on_gpu else x.dtype, []
    samples = builder.detach(samples).narrow(0, 0, batch).to(dtype)
    for i, (size, width, count) in enumerate(zip(x.shape[lead:], kernel, counts, strict=True)):
        fits = (width >= 1) & (count + width - 1 <= size)
        builder.check(fits, "fractional pooling needs a place for each window")
        phase = samples.narrow(2, 1 - i if rank == 2 else i, 1)
        phase = phase.reshape([*x.shape[:lead], *[1] * (2 * rank)])
        step = builder.constant(size - width, dtype) / builder.constant(count - 1, dtype)
        window = builder.iota(count, 2 * rank - 1 - i)
        start = ((window.to(dtype) + phase) * step).to(INT64) - (phase * step).to(INT64)
        start = window.eq(count - 1).select(size - width, start)
        places.append(start + builder.iota(width, rank - 1 - i))
    return _largest_in_bins(x, places, counts, kernel)


for _rank in (2, 3):
    lowers(f"adaptive_max_pool{_rank}d")(partial(adaptive_max_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d_backward")(partial(max_pool_backward, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(partial(adaptive_avg_pool_backward, _rank))
    lowers(f"fractional_max_pool{_rank}d")(partial(fractional_max_pool, _rank))
    lowers(f"fractional_max_pool{_rank}d_backward")(partial(max_pool_backward, _rank))
