"""NumPy's functions, by name. Each takes the dialect and then NumPy's own arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._builder import Shape, Value
from shapefuse._dtypes import BOOL, FLOAT64, INT64, DType
from shapefuse._jit.core.aliasing import all_of
from shapefuse._jit.core.numbers import Scalar, kind_of, operand_of, size_of
from shapefuse._jit.core.views import View
from shapefuse._jit.numpy.array import Dialect, TracedArray, numpy_dtype, our_dtype
from shapefuse._jit.numpy.layouts import order_without
from shapefuse._operators import Unsupported, indexing, pointwise, reductions, sorting, views
from shapefuse._operators.axes import replaced, wrap_axis
from shapefuse._operators.products import Request, matmul

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def _is(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return decorate


def _listed(x: Any) -> Sequence[Any]:
    return x if isinstance(x, tuple | list) else [x]


def _shape(x: Any) -> Shape:
    return [size_of(n.item() if isinstance(n, TracedArray) else n) for n in _listed(x)]


def _axes(rank: int, axis: Any) -> list[int]:
    """Unlike in PyTorch, no axes means none."""
    listed = range(rank) if axis is None else _listed(axis)
    axes = [wrap_axis(operator.index(each), rank) for each in listed]
    if len(set(axes)) < len(axes):
        raise _C.ArgumentError(f"an axis is repeated in {axis}. Name each once.")
    return axes if rank else []


def _flat_unless(d: Dialect, a: Any, axis: Any) -> tuple[Value, int]:
    x = d.value(a)
    return (views.reshape(x, [-1]), 0) if axis is None else (x, _axes(max(x.rank, 1), axis)[0])


def _as_float(x: Value, dtype: Any = None) -> Value:
    return x.to(our_dtype(dtype) if dtype else x.dtype if x.dtype.is_float else FLOAT64)


# Reductions


def _reduced(d: Dialect, made: Value, a: Any, axes: Sequence[int]) -> TracedArray:
    if not isinstance(a, TracedArray) or made.rank in (0, 1, a.ndim):
        return d.result(made, like=[a] * (made.rank > 1))
    return TracedArray(d, View.fresh(made, order_without(a.traced, axes)))


def _accumulated(x: Value, dtype: Any) -> Value:
    return x.to(our_dtype(dtype or np.zeros(1, numpy_dtype(x.dtype)).sum().dtype))


def _total(
    op: str, d: Dialect, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    x = _accumulated(d.value(a), dtype)
    axes = _axes(x.rank, axis)
    return _reduced(d, x.reduce(op, axes, keepdims), a, axes)


def _running(op: str, d: Dialect, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    x, axis = _flat_unless(d, a, axis)
    return d.result(_accumulated(x, dtype).scan(op, axis), like=[a] * (x.rank > 1))


def _extreme(
    op: str, d: Dialect, a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None
) -> Any:
    x = d.value(a)
    axes = _axes(x.rank, axis)
    if initial is not None:
        return _reduced(
            d, x.reduce(op, axes, keepdims).apply(op, d.element(initial, x.dtype)), a, axes
        )
    return _reduced(d, reductions.extreme_value(op, x, axes, keepdims) if axes else x, a, axes)


def _extreme_place(op: str, d: Dialect, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = d.value(a)
    return d.result(reductions.extreme_place(op, x, _axes(x.rank, axis), keepdims))


def _truth(op: str, d: Dialect, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = d.value(a, BOOL)
    axes = _axes(x.rank, axis)
    return _reduced(d, x.reduce(op, axes, keepdims), a, axes)


for _op, _names in {"add": ("sum", "cumsum"), "mul": ("prod", "cumprod")}.items():
    _is(_names[0])(partial(_total, _op))
    _is(_names[1])(partial(_running, _op))
for _name, _truth_name in (("max", "any"), ("min", "all")):
    _is(_name, f"a{_name}")(partial(_extreme, f"{_name}imum"))
    _is(f"arg{_name}")(partial(_extreme_place, f"{_name}imum"))
    _is(_truth_name)(partial(_truth, f"{_name}imum"))


@_is("mean")
def _mean(
    d: Dialect, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    x = _as_float(d.value(a), dtype)
    axes = _axes(x.rank, axis)
    return _reduced(d, reductions.mean(x, axes, keepdims) if axes else x, a, axes)


def _spread(
    of: Callable[..., Any],
    d: Dialect,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
) -> Any:
    x = _as_float(d.value(a), dtype)
    axes = _axes(x.rank, axis)
    if x.rank and not axes:
        raise Unsupported
    return _reduced(d, of(x, axes, correction=operand_of(ddof), keepdim=keepdims)[0], a, axes)


_is("var")(partial(_spread, reductions.var_mean))
_is("std")(partial(_spread, reductions.std_mean))


@_is("count_nonzero")
def _count_nonzero(d: Dialect, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _total("add", d, d.result(d.value(a, BOOL), like=[a]), axis, keepdims=keepdims)


@_is("norm")
def _norm(d: Dialect, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    y = _as_float(d.value(x))
    axes, order = _axes(y.rank, axis), 2 if ord in (None, "fro") else float(ord)
    if ord is not None and (ord == "fro") != (len(axes) > 1):  # such as a matrix norm
        raise Unsupported
    return _reduced(d, reductions.vector_norm(y, order, axes, keepdims), x, axes)


# Elementwise


@_is("where")
def _where(d: Dialect, condition: Any, *choices: Any) -> Any:
    if not choices:
        return _nonzero(d, condition)
    dtype = d.common_dtype(choices)
    x = d.value(condition, BOOL).select(*(d.value(each, dtype) for each in choices))
    return d.result(x, like=(condition, *choices), is_scalar=False)


@_is("clip")
def _clip(
    d: Dialect, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    bounds = [a_min if min is None else min, a_max if max is None else max]
    dtype = d.common_dtype([a, *(bound for bound in bounds if bound is not None)])
    for bound, sign in zip(bounds, (1, -1), strict=True):
        if type(bound) is int and bound * sign > 0:  # one that cannot bind need not fit
            d.element(bound, dtype)
    given = (
        bound if bound is None or type(bound) is int else d.value(bound, dtype) for bound in bounds
    )
    return d.result(pointwise.clamp(d.value(a, dtype), *given), like=[a, *bounds])


@_is("round", "around")
def _round(d: Dialect, a: Any, decimals: int = 0) -> Any:
    x, decimals = d.value(a), operator.index(decimals)
    wide = _as_float(x) if decimals < 0 else x
    return d.result(pointwise.round_half_to_even(wide, decimals=decimals).to(x.dtype), like=[a])


@_is("nan_to_num")
def _nan_to_num(
    d: Dialect, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    y = d.value(x)
    if y.dtype.is_float:
        largest = float(np.finfo(numpy_dtype(y.dtype)).max)
        high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
        for found, stand_in in ((y.ne(y), nan), (y.eq(math.inf), high), (y.eq(-math.inf), low)):
            y = found.select(d.value(stand_in, y.dtype), y)
    return d.result(y, like=[x])


@_is("isclose")
def _isclose(
    d: Dialect, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    dtype = d.common_dtype([a, b, 1.0])
    x, y, relative, absolute = (d.value(each, dtype) for each in (a, b, rtol, atol))
    is_near = (x - y).apply("abs") <= absolute + relative * y.apply("abs")
    close = (is_near & ~pointwise.isinf(y)) | x.eq(y)
    return d.result(close | (x.ne(x) & y.ne(y)) if equal_nan else close, like=[a, b])


def _triangle(keep: Callable[..., Value], d: Dialect, m: Any, k: Any = 0) -> Any:
    x = d.value(m)
    return d.result(keep(x.expand(x.shape * 2) if x.rank == 1 else x, size_of(k)))


_is("tril")(partial(_triangle, views.tril))
_is("triu")(partial(_triangle, views.triu))


# Views


def _view(function: Callable[..., View]) -> Callable[..., Any]:
    def take(d: Dialect, a: Any, *args: Any, **kwargs: Any) -> TracedArray:
        made = function(d.view(a), *args, **kwargs)
        return TracedArray(d, made, isinstance(a, TracedArray) and a.is_scalar and not made.rank)

    return take


def _reshape(x: View, shape: Any = None, order: str = "C", *, newshape: Any = None) -> View:
    if order != "C":
        raise Unsupported
    return x.reshape(_shape(newshape if shape is None else shape))


def _ravel(x: View) -> View:
    return x.contiguous(range(x.rank)).reshape([-1])


def _transpose(x: View, axes: Any = None) -> View:
    return x.permute(range(x.rank)[::-1] if axes is None else _axes(x.rank, axes))


def _moveaxis(x: View, source: Any, destination: Any) -> View:
    moved = dict(zip(_axes(x.rank, destination), _axes(x.rank, source), strict=True))
    rest = (axis for axis in range(x.rank) if axis not in moved.values())
    return x.permute([moved[axis] if axis in moved else next(rest) for axis in range(x.rank)])


def _expand_dims(x: View, axis: Any) -> View:
    for each in sorted(_axes(x.rank + len(_listed(axis)), axis)):
        x = x.unsqueeze(each)
    return x


def _squeeze(x: View, axis: Any = None) -> View:
    for each in () if axis is None else _axes(x.rank, axis):
        x.builder.check(x.shape[each] == 1, "an axis that is squeezed must have size 1")
    return x.squeeze(_axes(x.rank, axis))


def _flip(x: View, axis: Any = None) -> View:
    for each in _axes(x.rank, axis):
        x = x.slice(each, None, None, -1)
    return x


_is("reshape")(_view(_reshape))
_is("ravel")(_view(_ravel))
_is("transpose", "permute_dims")(_view(_transpose))
_is("swapaxes")(_view(lambda x, axis1, axis2: x.transpose(int(axis1), int(axis2))))
_is("moveaxis")(_view(_moveaxis))
_is("expand_dims")(_view(_expand_dims))
_is("squeeze")(_view(_squeeze))
_is("flip")(_view(_flip))


@_is("broadcast_to")
def _broadcast_to(d: Dialect, array: Any, shape: Any) -> TracedArray:
    sizes = _shape(shape)
    d.trace.expect_or_raise(all_of(n >= 0 for n in sizes), ValueError("negative size in a shape"))
    return TracedArray(d, d.view(array).expand(sizes))


@_is("split")
def _split(d: Dialect, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[TracedArray]:
    x, cuts = d.view(ary), indices_or_sections
    (axis,) = _axes(x.rank, axis)
    if isinstance(cuts, tuple | list):
        bounds = [None, *_shape(cuts), None]
        return [TracedArray(d, x.slice(axis, *bounds[i : i + 2])) for i in range(len(cuts) + 1)]
    count, whole = operator.index(cuts), x.shape[axis]
    x.builder.check(whole % count == 0, "a split must divide the axis equally")
    return [
        TracedArray(d, x.narrow(axis, whole // count * i, whole // count)) for i in range(count)
    ]


# Rearranging


@_is("concatenate", "concat")
def _concatenate(d: Dialect, arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    common = our_dtype(dtype) if dtype else d.common_dtype(arrays, weak=False)
    parts, axes = zip(*(_flat_unless(d, each, axis) for each in arrays), strict=True)
    if not all(np.can_cast(x.dtype.name, common.name, "same_kind") for x in parts):
        raise _C.DTypeError(f"the arrays cannot be joined as {common}. Convert them first.")
    made = d.builder.cat([part.to(common) for part in parts], axes[0])
    return d.result(made, like=() if axis is None else arrays)


@_is("stack")
def _stack(d: Dialect, arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    parts = [TracedArray(d, _expand_dims(d.view(each), axis)) for each in arrays]
    return _concatenate(d, parts, axis, dtype=dtype)


def _of_least_rank(d: Dialect, a: Any, rank: int) -> TracedArray:
    x = d.view(a)
    return TracedArray(d, _expand_dims(x, list(range(rank - x.rank))))


@_is("vstack")
def _vstack(d: Dialect, tup: Any) -> Any:
    return _concatenate(d, [_of_least_rank(d, each, 2) for each in tup])


@_is("hstack")
def _hstack(d: Dialect, tup: Any) -> Any:
    parts = [_of_least_rank(d, each, 1) for each in tup]
    return _concatenate(d, parts, int(parts[0].ndim > 1))


@_is("tile")
def _tile(d: Dialect, A: Any, reps: Any) -> Any:
    x, counts = d.value(A), _shape(reps)
    return d.result(views.repeat(x, [*[1] * (x.rank - len(counts)), *counts]))


@_is("repeat")
def _repeat(d: Dialect, a: Any, repeats: Any, axis: Any = None) -> Any:
    if np.ndim(repeats):
        raise Unsupported
    (x, axis), (count,) = _flat_unless(d, a, axis), _shape(repeats)
    copies = views.unsqueeze(x, axis + 1).expand(replaced(x.shape, axis, x.shape[axis], count))
    return d.result(copies.reshape(replaced(x.shape, axis, x.shape[axis] * count)))


@_is("roll")
def _roll(d: Dialect, a: Any, shift: Any, axis: Any = None) -> Any:
    whole = d.value(a)
    x = views.reshape(whole, [-1]) if axis is None else whole
    axes, shifts = _axes(x.rank, axis), _shape(shift)
    for each, by in zip(axes, [*shifts] * len(axes) if len(shifts) == 1 else shifts, strict=True):
        cut = -by % _C.sym_max(x.shape[each], 1)
        x = d.builder.cat([x.slice(each, cut, None), x.slice(each, None, cut)], each).reshape(
            x.shape
        )
    return d.result(x.reshape(whole.shape), like=() if axis is None else [a])


@_is("pad")
def _pad(
    d: Dialect, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Any:
    if mode != "constant" or np.ndim(constant_values):
        raise Unsupported
    x, given = d.value(array), _listed(pad_width)
    pairs = (
        [_shape(each) for each in given] if isinstance(given[0], tuple | list) else [_shape(given)]
    )
    pairs = pairs * x.rank if len(pairs) == 1 else pairs
    for pair in pairs:
        if len(pair) > 2:
            raise _C.ShapeError("a pad has two widths for each axis.")
        d.builder.check(_C.sym_min(pair[0], pair[-1]) >= 0, "a pad's widths must not be negative")
    before, after = [pair[0] for pair in pairs], [pair[-1] for pair in pairs]
    is_fortran = d.view(array).order == list(range(x.rank))[::-1]
    made = x.pad(before, after, d.element(constant_values, x.dtype))
    return d.result(made, like=[array] * is_fortran)


@_is("diff")
def _diff(d: Dialect, a: Any, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        raise _C.ArgumentError(f"a difference cannot have order {n}.")
    if n == 0:
        return a
    x, axis = _flat_unless(d, a, axis)
    for _ in range(n):
        x = x.slice(axis, 1, None).apply(
            "ne" if x.dtype is BOOL else "sub", x.slice(axis, None, -1)
        )
    return d.result(x, like=[a])


def _indices(d: Dialect, indices: Any) -> Value:
    if isinstance(indices, TracedArray) and indices.traced.dtype.is_float:
        raise _C.DTypeError("indices must be integers. Convert them with astype.")
    return d.value(indices, INT64)


@_is("take")
def _take(d: Dialect, a: Any, indices: Any, axis: Any = None) -> Any:
    x, axis = _flat_unless(d, a, axis)
    return d.result(indexing.index(x, [*[None] * axis, _indices(d, indices)]))


@_is("take_along_axis")
def _take_along_axis(d: Dialect, arr: Any, indices: Any, axis: Any = -1) -> Any:
    x, axis = _flat_unless(d, arr, axis)
    places = _indices(d, indices)
    if places.rank != x.rank:
        raise _C.ShapeError(f"the indices have rank {places.rank}, and the array {x.rank}.")
    shape = d.builder.broadcast_shape([places.shape, replaced(x.shape, axis, 1)])
    x = x.expand(replaced(shape, axis, x.shape[axis]))
    return d.result(x.gather(replaced(range(x.rank), axis, places), shape, wrap=True))


@_is("nonzero")
def _nonzero(d: Dialect, a: Any) -> Any:
    if not d.view(a).rank:
        raise _C.ShapeError("nonzero needs an array with an axis. Reshape it.")
    places = d.value(a).nonzero()
    return tuple(d.result(views.select(places, 1, axis)) for axis in range(places.shape[1]))


_is("flatnonzero")(lambda d, a: _nonzero(d, d.result(_flat_unless(d, a, None)[0]))[0])


# The host's own


@_is("matmul")
def _matmul(d: Dialect, a: Any, b: Any) -> Any:
    dtype = d.common_dtype([a, b], weak=False)
    return d.result(matmul(Request(), d.value(a, dtype), d.value(b, dtype)))


@_is("dot")
def _dot(d: Dialect, a: Any, b: Any) -> Any:
    x, y = d.view(a), d.view(b)
    if x.rank > 1 and y.rank > 2:
        raise Unsupported
    pair = TracedArray(d, x), TracedArray(d, y)
    return _matmul(d, *pair) if x.rank and y.rank else pair[0] * pair[1]


@_is("outer")
def _outer(d: Dialect, a: Any, b: Any) -> Any:
    return TracedArray(d, d.view(a).reshape([-1, 1])) * TracedArray(d, d.view(b).reshape([1, -1]))


@_is("argsort")
def _argsort(d: Dialect, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    x, axis = _flat_unless(d, a, axis)
    return d.result(sorting.sort(x, axis)[1])


@_is("sort")
def _sort(d: Dialect, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    made = _take_along_axis(d, a, _argsort(d, a, axis), axis)
    return made if axis is None else d.result(made.traced.value, like=[a])


# Making arrays


def _order(x: View, order: str | None) -> Sequence[int]:
    return {"C": range(x.rank), "F": range(x.rank)[::-1]}.get(order or "K", x.order)


def _filling(d: Dialect, x: Any, dtype: DType | None) -> Value:
    is_integer = type(x) in (int, Scalar) and kind_of(x) is int
    return d.element(x, dtype) if dtype and is_integer else d.value(x, dtype)


@_is("full")
def _full(d: Dialect, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    x = _filling(d, fill_value, our_dtype(dtype) if dtype else None).expand(_shape(shape))
    return TracedArray(d, View.fresh(x, range(x.rank)[:: -1 if order == "F" else 1]))


@_is("full_like")
def _full_like(d: Dialect, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    like = d.view(a)
    if shape is not None:
        made = _full(d, shape, fill_value, dtype or numpy_dtype(like.dtype))
        return (
            made if made.ndim != like.rank else TracedArray(d, made.traced.copied(order=like.order))
        )
    x = _filling(d, fill_value, our_dtype(dtype) if dtype else like.dtype).expand(like.shape)
    return TracedArray(d, View.fresh(x, like.order))


def _filled(fill: int, d: Dialect, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    return _full(d, shape, fill, dtype or float, order)


def _filled_like(fill: int, d: Dialect, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _full_like(d, a, fill, dtype, shape=shape)


for _name, _fill in (("zeros", 0), ("ones", 1), ("empty", 0)):
    _is(_name)(partial(_filled, _fill))
    _is(f"{_name}_like")(partial(_filled_like, _fill))


@_is("arange")
def _arange(d: Dialect, *bounds: Any, dtype: Any = None) -> Any:
    numbers = [x.item() if isinstance(x, TracedArray | np.generic) else x for x in bounds]
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    is_real = float in map(kind_of, numbers)
    count = math.ceil((stop - start) / step) if is_real else -((start - stop) // step)
    exact = FLOAT64 if is_real else INT64
    result = our_dtype(dtype or exact.name)
    first, gap = d.value(start, exact), d.value(step, exact)
    if is_real and not result.is_float:  # NumPy goes on from the first two, once truncated
        first, gap = first.to(INT64), (first + gap).to(INT64) - first.to(INT64)
    x = d.builder.iota(_C.sym_max(size_of(count), 0)).to(first.dtype)
    return d.result((x * gap + first).to(result))


@_is("linspace")
def _linspace(
    d: Dialect, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    first, last, (count,) = d.value(start, FLOAT64), d.value(stop, FLOAT64), _shape(num)
    result = our_dtype(dtype) if dtype else d.common_dtype([start, stop, 1.0])
    if first.rank or last.rank or not result.is_float:
        raise Unsupported
    steps, places = _C.sym_max(count - bool(endpoint), 1), d.builder.iota(count)
    x = places.to(FLOAT64) * ((last - first) / steps) + first
    return d.result(places.eq(steps).select(last, x).to(result))


@_is("eye")
def _eye(d: Dialect, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    rows, columns, offset = _shape([N, N if M is None else M, k])
    is_diagonal = (d.builder.iota(rows, 1) + offset).eq(d.builder.iota(columns))
    return d.result(is_diagonal.to(our_dtype(dtype)))


@_is("array")
def _array(
    d: Dialect, object: Any, dtype: Any = None, *, copy: Any = True, order: Any = None
) -> Any:
    x = d.view(object)
    wanted: DType = our_dtype(dtype) if dtype else x.dtype
    if copy is False:
        dense = x.density(_order(x, order)) if order in ("C", "F") else []
        is_kept = isinstance(object, TracedArray) and wanted is x.dtype and all_of(dense)
        d.trace.expect_or_raise(is_kept, ValueError("need for a copy, with copy=False"))
    if wanted is x.dtype and not copy:
        if not isinstance(object, TracedArray) or object.is_scalar:
            return TracedArray(d, x.copied())
        kept = x if order in (None, "K", "A") else x.contiguous(_order(x, order))
        return object if kept is x else TracedArray(d, kept)
    return TracedArray(d, View.fresh(x.value.to(wanted), _order(x, order)))


@_is("asarray", "asanyarray")
def _asarray(d: Dialect, a: Any, dtype: Any = None, order: Any = None) -> Any:
    return _array(d, a, dtype, copy=None, order=order)


@_is("ascontiguousarray")
def _ascontiguousarray(d: Dialect, a: Any, dtype: Any = None) -> Any:
    made = _asarray(d, a, dtype, "C")
    return made if made.ndim else made.reshape(1)


_is("copy")(lambda d, a, order="K": _array(d, a, order=order))
_is("astype")(lambda d, x, dtype, copy=True: x.astype(dtype, copy=copy))
_is("shape")(lambda d, a: tuple(d.trace.numbers(d.view(a).shape)))
_is("ndim")(lambda d, a: d.view(a).rank)
_is("size")(lambda d, a: d.trace.number(math.prod(d.view(a).shape)))
_is("result_type")(lambda d, *given: numpy_dtype(d.common_dtype(given)))
