"""What stands for a NumPy array while a function is traced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from shapefuse import _C
from shapefuse._builder import Value
from shapefuse._dtypes import BOOL, DTYPES, INT64, NOT_IN_NUMPY, DType
from shapefuse._jit.core.builder import GuardingBuilder
from shapefuse._jit.core.numbers import Scalar, size_of
from shapefuse._jit.core.trace import Trace, untraceable
from shapefuse._jit.core.views import View
from shapefuse._operators import indexing

_OURS = {np.dtype(dtype.name): dtype for dtype in DTYPES if dtype not in NOT_IN_NUMPY}
# The methods that are NumPy's functions of the same name.
_METHODS = (
    *("all", "any", "argmax", "argmin", "argsort", "clip", "cumprod", "cumsum", "dot", "max"),
    *("mean", "min", "nonzero", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum"),
    *("swapaxes", "take", "var"),
)
_AUGMENTED = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "matmul": np.matmul},
    **{"truediv": np.divide, "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
    **{"and": np.bitwise_and, "xor": np.bitwise_xor, "or": np.bitwise_or},
}


def our_dtype(dtype: Any) -> DType:
    dtype = np.dtype(dtype)
    if dtype not in _OURS:
        raise _C.DTypeError(
            f"NumPy would compute this in {dtype}, which Shapefuse does not. Convert an operand, "
            "or give a dtype: bool, uint8, a signed integer or a 16-, 32- or 64-bit float."
        )
    return _OURS[dtype]


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype in NOT_IN_NUMPY:
        raise _C.DTypeError(f"NumPy has no {dtype}. Write the function with PyTorch's operators.")
    return np.dtype(dtype.name)


def _is_integer(x: Any) -> bool:
    return type(x) is int or isinstance(x, np.integer) or (type(x) is Scalar and x.kind is int)


class Dialect(Protocol):
    """What arrays and functions need of the dialect."""

    trace: Trace
    builder: GuardingBuilder
    rebinds: bool

    def view(self, x: Any) -> View: ...
    def value(self, x: Any, dtype: DType | None = None) -> Value: ...
    def element(self, x: Any, dtype: DType) -> Value: ...
    def result(self, x: Value, like: Sequence[Any] = (), is_scalar: bool = True) -> TracedArray: ...
    def common_dtype(self, operands: Sequence[Any], weak: bool = True) -> DType: ...
    def apply_function(self, function: Any, args: Any, kwargs: Any) -> Any: ...
    def apply_ufunc(self, ufunc: Any, method: str, inputs: Any, options: Any) -> Any: ...


class TracedArray(NDArrayOperatorsMixin):
    __array_priority__ = 100.0

    def __init__(self, dialect: Dialect, view: View, is_scalar: bool = False) -> None:
        self.dialect, self.traced = dialect, view
        self.is_scalar = is_scalar  # NumPy's scalars, unlike its arrays of rank 0, never change
        self.number: Callable[[], Any] | None = None  # for a scalar made from Python's numbers

    def __repr__(self) -> str:
        return f"traced {self.traced.dtype}{list(self.traced.shape)}"

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.dialect.trace.numbers(self.traced.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.traced.dtype)

    @property
    def ndim(self) -> int:
        return self.traced.rank

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.traced.dtype.bytes

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self._call(np.swapaxes, -2, -1)

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.dialect.apply_function(function, (self, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(self._call, getattr(np, name))
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise untraceable(f"ndarray.{name}", "it outside the function")
        raise AttributeError(name)

    def transpose(self, *axes: Any) -> Any:
        is_listed = len(axes) == 1 and not _is_integer(axes[0])
        return self._call(np.transpose, axes[0] if is_listed else axes or None)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self._call(np.reshape, shape[0] if len(shape) == 1 else shape, **options)

    def copy(self, order: str = "C") -> Any:
        return self if self.is_scalar else self._call(np.copy, order)

    def flatten(self) -> Any:
        return self._call(np.ravel).copy()

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        if not copy and np.dtype(dtype) == self.dtype:
            return self
        view = View.fresh(self.dialect.value(self).to(our_dtype(dtype)), self.traced.order)
        return TracedArray(self.dialect, view, self.is_scalar)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise _C.ShapeError("an array is filled with one number. Assign an array with [...].")
        self[...] = value

    def item(self) -> Any:
        if self.number is not None:
            return self.number()
        return self.dialect.trace.item(self.dialect.value(self))

    def eager_type(self) -> type:
        return self.dtype.type if self.is_scalar else np.ndarray

    def _update(self, ufunc: Any, other: Any) -> Any:
        """An augmented assignment, which makes a new array where the old one is immutable."""
        given = getattr(self.traced.storage.place, "value", None)
        is_writable = isinstance(given, np.ndarray) and given.flags.writeable
        if self.is_scalar or (self.dialect.rebinds and not is_writable):
            return ufunc(self, other)
        return ufunc(self, other, out=(self,))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self.dialect.apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return self.dialect.apply_function(function, args, kwargs)

    def __array_namespace__(self, **_version: Any) -> Any:
        return np

    def __array__(self, *_args: Any, **_kwargs: Any) -> Any:
        raise untraceable("a conversion to a real array", "it outside the function")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.number() if self.number else self.astype(bool).item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.traced.dtype.is_float:
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return int(self)

    def __float__(self) -> float:
        return float(self.item())

    def _indexes_as_integer(self) -> bool:
        """So that the result is a view. In the libraries that run on a GPU it is a copy."""
        is_known = self.number is not None or self.dialect.trace.host.cuda_index < 0
        return self.is_scalar and self.dtype.kind in "iu" and is_known

    def _subscripts(self, key: Any) -> list[Any]:
        """An int, slice, None or Value for each part of a key, with the ellipsis spelled out."""
        parts = []
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, TracedArray) and part._indexes_as_integer():
                part = part.item()
            if not (part is None or part is ... or isinstance(part, slice) or _is_integer(part)):
                part = self.dialect.value(
                    part, INT64 if isinstance(part, list) and not part else None
                )
                if part.dtype.is_float or (part.dtype is BOOL and not part.rank):
                    raise _C.OutOfRangeError("an index must be an integer, or a mask with axes.")
                part = part if part.dtype is BOOL else part.to(INT64)
            parts.append(part)
        taken = sum(_axes_taken(part) for part in parts)
        ellipses = [i for i, part in enumerate(parts) if part is ...]
        if taken > self.ndim or len(ellipses) > 1:
            raise _C.OutOfRangeError(
                f"there are too many indices for an array of rank {self.ndim}."
            )
        at = ellipses[0] if ellipses else len(parts)
        return [*parts[:at], *[slice(None)] * (self.ndim - taken), *parts[at + 1 :]]

    def _bound(self, x: Any) -> Any:
        return size_of(x.item() if isinstance(x, TracedArray) else x)

    def _locate(self, key: Any) -> tuple[View, list[Value | None]]:
        """The view that the basic parts of a key take, and the arrays that then index it, if any.
        Beside an array, an integer counts as an array."""
        self.dialect.trace.require_active()
        parts, view, axis = self._subscripts(key), self.traced.alias(), 0
        is_advanced = any(isinstance(part, Value) for part in parts)
        indices: list[Value | None] = []
        for part in parts:
            if part is None:
                view = view.unsqueeze(axis)
            elif isinstance(part, slice):
                start, stop, step = map(self._bound, (part.start, part.stop, part.step))
                view = view.slice(axis, start, stop, 1 if step is None else step)
            elif not is_advanced:
                view = view.select(axis, size_of(part))
                continue
            elif not isinstance(part, Value):
                part = view.builder.constant(size_of(part), INT64)
            indices.append(part if isinstance(part, Value) else None)
            axis += 1 if part is None else _axes_taken(part)
        while indices and indices[-1] is None:
            indices.pop()
        return view, indices

    def __getitem__(self, key: Any) -> TracedArray:
        view, indices = self._locate(key)
        if indices:
            return self.dialect.result(indexing.index(view.value, indices))
        has_ellipsis = any(part is ... for part in (key if isinstance(key, tuple) else (key,)))
        is_element = not view.rank and not has_ellipsis
        return self.dialect.result(view.value) if is_element else TracedArray(self.dialect, view)

    def __setitem__(self, key: Any, source: Any) -> None:
        view, indices = self._locate(key)
        x = self.dialect.element(source, view.dtype)
        if self.is_scalar:
            raise TypeError("a NumPy scalar does not support item assignment")
        if x.rank and not view.rank and key is not ...:
            raise _C.ShapeError("one element cannot be set to an array. Index the array too.")
        view.write(indexing.index_put(view.value, indices, x) if indices else x)


for _name, _ufunc in _AUGMENTED.items():
    setattr(TracedArray, f"__i{_name}__", functools.partialmethod(TracedArray._update, _ufunc))


def _axes_taken(part: Any) -> int:
    if isinstance(part, Value):
        return part.rank if part.dtype is BOOL else 1
    return part is not None and part is not ...
