"""PyTorch's operators that return views. Each takes a View, with sizes as expressions."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from shapefuse import _C
from shapefuse._builder import Shape, Size
from shapefuse._jit.core.trace import Trace
from shapefuse._jit.core.views import View
from shapefuse._jit.torch.tensors import order_of
from shapefuse._operators import Unsupported, views
from shapefuse._operators.axes import Axes, reduced_axes, replaced, wrap_axis, wrap_index
from shapefuse._operators.promotion import is_literal


def _slice(
    trace: Trace, x: View, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> View:
    if not x.rank:
        raise _C.OutOfRangeError("a tensor of rank 0 cannot be sliced.")
    if not trace.expect(step > 0, "a slice's step must be positive"):
        raise _C.ArgumentError("a slice's step must be positive. Use flip to reverse an axis.")
    return x.slice(dim, start, None if is_literal(end, views.NO_END) else end, step)


def _narrow(_trace: Trace, x: View, dim: int, start: Size, length: Size) -> View:
    size = x.shape[wrap_axis(dim, x.rank)]
    x.builder.check((start >= -size) & (start <= size), "narrow must start within its axis")
    return x.narrow(dim, wrap_index(start, size), length)


def _split_with_sizes(_trace: Trace, x: View, sizes: Shape, dim: int = 0) -> list[View]:
    whole = x.shape[wrap_axis(dim, x.rank)]
    x.builder.check(sum(sizes) == whole, "the sizes of a split must add up to that of the axis")
    starts = accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


def _pieces(trace: Trace, x: View, length: Size, count: Size, dim: int) -> list[View]:
    count, whole = trace.pin(count), x.shape[wrap_axis(dim, x.rank)]
    return _split_with_sizes(trace, x, [*[length] * (count - 1), whole - length * (count - 1)], dim)


def _split(trace: Trace, x: View, length: Size, dim: int = 0) -> list[View]:
    whole = x.shape[wrap_axis(dim, x.rank)]
    x.builder.check((length > 0) | (whole == 0), "the pieces of a split must not be empty")
    count = _C.sym_max(_C.ceildiv(whole, _C.sym_max(length, 1)), 1)
    return _pieces(trace, x, length, count, dim)


def _chunk(trace: Trace, x: View, chunks: int, dim: int = 0) -> list[View]:
    whole = x.shape[wrap_axis(dim, x.rank)]
    x.builder.check(chunks > 0, "there must be at least one chunk")
    if x.builder.holds(whole % chunks == 0):
        return _pieces(trace, x, whole // chunks, chunks, dim)
    return _split(trace, x, _C.ceildiv(whole, chunks), dim)


def _unbind(trace: Trace, x: View, dim: int = 0) -> list[View]:
    return [x.select(dim, i) for i in range(trace.pin(x.shape[wrap_axis(dim, x.rank)]))]


def _squeeze(_trace: Trace, x: View, dim: Axes = None) -> View:
    return x.squeeze([] if dim in ([], ()) else reduced_axes(x.value, dim))


def _matrix_transpose(_trace: Trace, x: View) -> View:
    if x.rank > 2:
        raise _C.ShapeError(f"t() takes a rank of at most 2, not {x.rank}. Use transpose.")
    return x.transpose(0, -1)


def _unfold(_trace: Trace, x: View, dim: int, size: Size, step: Size) -> View:
    axis = wrap_axis(dim, x.rank)
    x.builder.check(step > 0, "the step of unfold must be positive")
    x.builder.check(size <= (x.shape[axis] if x.rank else 1), "a window must fit in its axis")
    return x.windows(dim, size, step)


def _diagonal(_trace: Trace, x: View, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> View:
    if wrap_axis(dim1, x.rank) == wrap_axis(dim2, x.rank):
        raise _C.ArgumentError(f"a diagonal needs two axes, not {dim1} and {dim2}.")
    return x.diagonal(offset, dim1, dim2)


def _contiguous(_trace: Trace, x: View, *, memory_format: Any = None) -> View:
    return x.contiguous(order_of(memory_format, x.rank))


def _as_strided(_trace: Trace, x: View, shape: Shape, strides: Shape, offset: Size = None) -> View:
    """An input's place in its storage is not known, nor what lies in the gaps between its own
    elements."""
    root = x.storage.root
    is_absolute = offset is not None and x.storage.place is not None
    if x.strides is None or is_absolute or not root.is_dense(root.order):
        raise Unsupported
    if x.dtype is not root.dtype or (x.tracked and x.history is not root.history):
        raise Unsupported
    return x.strided(shape, strides, x.offset if offset is None else offset)


def _method(method: Callable[..., View], **fixed: Any) -> Callable[..., View]:
    return lambda _trace, *args, **_hints: method(*args, **fixed)


def _flatten(_trace: Trace, x: View, first: int = 0, last: int = -1) -> View:
    first, last = wrap_axis(first, x.rank), wrap_axis(last, x.rank)
    if first > last:
        raise _C.ArgumentError(f"flatten needs its axes in order, not {first} and then {last}.")
    merged = math.prod(x.shape[first : last + 1])
    return x.reshape([*x.shape[:first], merged, *x.shape[last + 1 :]])


def _unflatten(_trace: Trace, x: View, dim: int, sizes: Sequence[Size]) -> View:
    axis, rest = wrap_axis(dim, x.rank), math.prod(n for n in sizes if not is_literal(n, -1))
    sizes = [_C.cancel(x.shape[axis], rest) if is_literal(size, -1) else size for size in sizes]
    return x.reshape(replaced(x.shape, axis, *sizes), always_view=True)


# By overload, or by operator for all of its overloads.
VIEWS: dict[str, Callable[..., Any]] = {
    "alias": _method(View.alias),
    "as_strided": _as_strided,
    "chunk": _chunk,
    "contiguous": _contiguous,
    "detach": _method(View.detached),
    "diagonal.default": _diagonal,
    "expand": _method(View.expand),
    "flatten.using_ints": _flatten,
    "narrow.default": _narrow,
    "permute": _method(View.permute),
    "reshape": _method(View.reshape),
    "select.int": _method(View.select),
    "slice.Tensor": _slice,
    "split.Tensor": _split,
    "split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "t": _matrix_transpose,
    "transpose.int": _method(View.transpose),
    "unbind.int": _unbind,
    "unflatten.int": _unflatten,
    "unfold": _unfold,
    "unsafe_chunk": _chunk,
    "unsafe_split.Tensor": _split,
    "unsqueeze": _method(View.unsqueeze),
    "view.default": _method(View.reshape, always_view=True),
    "view.dtype": _method(View.reinterpreted),
    "_unsafe_view": _method(View.reshape, always_view=True),
}
