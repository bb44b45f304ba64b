"""Tracing NumPy's operators, with NumPy's own rules for dtypes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shapefuse import _C, _numpy_host
from shapefuse._builder import Value
from shapefuse._dtypes import BOOL, FLOAT64, INT64, DType
from shapefuse._jit.core import foreign
from shapefuse._jit.core.aliasing import all_of
from shapefuse._jit.core.builder import GuardingBuilder
from shapefuse._jit.core.numbers import Scalar, combine, kind_of, operand_of
from shapefuse._jit.core.pattern import Fetch, Pattern, Place, Test, is_array
from shapefuse._jit.core.results import Compiled, Recipe, Results
from shapefuse._jit.core.trace import Trace, untraceable
from shapefuse._jit.core.views import View
from shapefuse._jit.numpy.array import TracedArray, numpy_dtype, our_dtype
from shapefuse._jit.numpy.functions import FUNCTIONS
from shapefuse._jit.numpy.layouts import order_like
from shapefuse._jit.numpy.ufuncs import UFUNCS
from shapefuse._operators import Unsupported, pointwise

_LIKE_NUMPY = ("cupy", "jax.numpy")
_ELSEWHERE = "it outside the function, or PyTorch and sf.compile"
# NumPy offers no way to intercept these, so the function calls stand-ins.
_ALWAYS_TRACED = ("zeros", "ones", "empty", "full")  # since they are often written to next
_MAKERS = (
    *_ALWAYS_TRACED,
    *("arange", "linspace", "eye", "array", "asarray", "asanyarray", "ascontiguousarray"),
)
_OF_SHAPES = ("prod", "sum", "mean", "max", "min")  # NumPy does not look for stand-ins in a tuple
# Python's operators that agree with a ufunc on 64-bit numbers.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod},
    **{"less": operator.lt, "less_equal": operator.le, "equal": operator.eq},
    **{"greater": operator.gt, "greater_equal": operator.ge, "not_equal": operator.ne},
    **{"ceil": math.ceil, "floor": math.floor, "trunc": math.trunc},
    **{name: functools.partial(combine, name) for name in ("minimum", "maximum", "sqrt")},
}
_SUMS = ("sum", "prod", "cumsum", "cumprod")  # which widen to the dtype of `out`
_ARITHMETIC = (*_SUMS, "mean", "var", "std", "norm", "matmul", "dot", "diff")
_NEGATIVE_POWER = "an integer cannot have a negative power. Convert it to a float."
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_REDUCTIONS = {
    "reduce": {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
    | {"logical_or": "any", "logical_and": "all"},
    "accumulate": {"add": "cumsum", "multiply": "cumprod"},
}


class NumpyHost:
    framework, cuda_index, differentiates = _numpy_host.FRAMEWORK, -1, False

    def new_builder(self) -> GuardingBuilder:
        return GuardingBuilder(_C.ShapeEnv(), default_float=FLOAT64, library=_numpy_host.LIBRARY)

    def admit(self, trace: Trace, place: Place) -> tuple[type, ...]:
        if type(place.value) not in (np.ndarray, np.memmap):
            kind = type(place.value).__name__
            raise untraceable(f"'{place.name}', a {kind} among NumPy's arrays", "np.asarray on it")
        return np.ndarray, np.memmap

    def constant(self, x: Any) -> Any:
        return x if isinstance(x, np.ndarray) else np.from_dlpack(x)

    def wrap_call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def note_updates(self, arrays: tuple[Any, ...]) -> None:
        """NumPy keeps no count of changes."""

    def compile(self, trace: Trace, results: Results, options: Mapping[str, Any]) -> Compiled:
        return results.compile(options)


def _holds_traced(x: Any) -> bool:
    if isinstance(x, list | tuple | dict):
        return any(map(_holds_traced, x.values() if isinstance(x, dict) else x))
    return isinstance(x, TracedArray | Scalar)


def _is_weak(x: Any) -> bool:
    return type(x) in (bool, int, float, Scalar)


def _number_of(x: Any) -> Callable[[], Any] | None:
    return x.number if isinstance(x, TracedArray) else (lambda: x) if _is_weak(x) else None


def _keep_number(made: TracedArray, compute: Callable[..., Any], operands: Sequence[Any]) -> None:
    """Lets a scalar that comes from sizes serve as a size, as `np.prod(x.shape)` does."""
    numbers = [number for x in operands if (number := _number_of(x))]
    dtype = made.traced.dtype
    if made.is_scalar and len(numbers) == len(operands) and dtype in (BOOL, INT64, FLOAT64):
        finish = functools.partial(combine, "float") if dtype is FLOAT64 else lambda x: x
        made.number = lambda: finish(compute(*[number() for number in numbers]))


def _stops_at_faults() -> bool:
    return not {"raise", "call"}.isdisjoint(np.geterr().values())


def _guard_error_state(pattern: Pattern) -> None:
    """np.geterr is slow, so while nothing has been set a call tests only for that."""
    variable = getattr(np._core.umath, "_extobj_contextvar", None)  # type: ignore[attr-defined]
    if variable is not None and variable.get(None) is None:
        place = pattern.add(variable.get(), "np.errstate", Fetch.CONTEXT, None, variable)
        place.require(Test.IDENTICAL, place.value)
    else:
        pattern.setting(_stops_at_faults, "np.errstate")


def _read_only(x: Any) -> Any:
    x.flags.writeable = False
    return x


class NumpyDialect:
    def __init__(self, trace: Trace, rebinds: bool = False) -> None:
        """With `rebinds`, `x += 1` makes a new array, as in JAX."""
        self.trace, self.builder, self.rebinds = trace, trace.builder, rebinds
        self._makers = {
            id(getattr(np, name)): functools.partial(self._make, name)
            for name in (*_MAKERS, *_OF_SHAPES)
        }
        _guard_error_state(trace.pattern)
        self._captured: dict[int, TracedArray] = {}

    # What the rest of sf.jit asks

    def wrap_number(self, number: Any) -> Any:
        return number

    def argument(self, place: Place) -> Any:
        if is_array(place.value):
            return TracedArray(self, self.trace.array_input(place))
        if isinstance(place.value, np.generic):
            made = self.result(self.trace.scalar_input(place, our_dtype(place.value.dtype)))
            if isinstance(place.value, np.integer):
                made.number = functools.cache(lambda: self.trace.number_argument(place))
            return made
        return self.trace.number_argument(place)

    def stand_in(self, x: Any) -> Any:
        if type(x) is types.ModuleType and x.__name__ in _LIKE_NUMPY:
            return np
        if is_array(x) or foreign.is_foreign(x):
            with contextlib.suppress(_C.DTypeError, _C.ArgumentError):  # such as an array of names
                return self._captured_array(x)
        return self._makers.get(id(x), x)

    def _captured_array(self, x: Any) -> TracedArray:
        trace = self.trace
        if id(x) not in self._captured:
            if is_array(x):
                view = trace.captured_input(x)
            else:
                place = trace.state.objects[id(x)]
                slot, is_numpy = place.slot, isinstance(trace.host, NumpyHost)
                convert = foreign.as_ndarray if is_numpy else foreign.as_tensor
                shared = trace.pattern.derive(lambda *slots: convert(slots[slot]), place.name)
                view = trace.array_input(shared, is_static=True)
            self._captured[id(x)] = TracedArray(self, view)
        return self._captured[id(x)]

    def view_of(self, x: Any) -> View | None:
        return self.view(x) if isinstance(x, TracedArray) else None

    def recipe(self, x: TracedArray) -> Recipe | None:
        """NumPy's views need only strides. A tensor's cannot be negative, so that is a copy."""
        strides = x.traced.strides or ()
        if isinstance(self.trace.host, NumpyHost) or all(
            self.builder.holds(n >= 0) for n in strides
        ):
            return None
        return Recipe(lambda copy: copy, [TracedArray(self, x.traced.copied())])

    def attributes_of(self, x: Any) -> dict[str, Any]:
        return {}

    def finisher(self, x: Any) -> Callable[[Any], Any] | None:
        if not (isinstance(x, TracedArray) and isinstance(self.trace.host, NumpyHost)):
            return None
        return operator.itemgetter(()) if x.is_scalar else _read_only if x.traced.repeats else None

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    untraced = tracing

    def is_scratch(self, holder: Any, key: Any) -> bool:
        return False

    def note_call(self, function: Any, arguments: Sequence[Any]) -> None:
        """NumPy's arrays see all that matters."""

    # Operands and results

    def view(self, x: Any) -> View:
        if not isinstance(x, TracedArray):
            return View.fresh(self.value(x))
        x.dialect.trace.require_active()
        return x.traced

    def value(self, x: Any, dtype: DType | None = None) -> Value:
        """Anything that NumPy would make an array of."""
        if isinstance(x, TracedArray):
            made = self.view(x).value
        elif _is_weak(x):
            dtype = dtype or {bool: BOOL, int: INT64, float: FLOAT64}[kind_of(x)]
            made = self.builder.constant(operand_of(x), dtype)
        elif isinstance(x, list | tuple) and _holds_traced(x):
            made = FUNCTIONS["stack"](self, x).traced.value
        else:
            made = self.trace.constant(np.array(x))
        return made.to(dtype or made.dtype)

    def element(self, x: Any, dtype: DType) -> Value:
        """As `value`, where NumPy refuses a Python number that the dtype cannot hold."""
        if isinstance(x, list | tuple) and not _holds_traced(x):
            x = np.array(x, numpy_dtype(dtype))
        elif _is_weak(x) and not dtype.is_float and dtype is not BOOL:
            x = x if kind_of(x) is bool else math.trunc(x)
            self._require_fit(x, dtype)
        return self.value(x, dtype)

    def result(self, x: Value, like: Sequence[Any] = (), is_scalar: bool = True) -> TracedArray:
        """A new array, laid out like the operands `like`. One of rank 0 is a scalar."""
        operands = [each.traced for each in like if isinstance(each, TracedArray)]
        view = View.fresh(x, order_like(x.shape, operands))
        return TracedArray(self, view, is_scalar and not x.rank)

    def _dtype(self, x: Any) -> np.dtype[Any]:
        return np.dtype(x) if isinstance(x, type | np.dtype) else numpy_dtype(self.view(x).dtype)

    def common_dtype(self, operands: Sequence[Any], weak: bool = True) -> DType:
        """Python's numbers are weak: they take the dtype of an array of their kind."""
        given = (kind_of(x)() if weak and _is_weak(x) else self._dtype(x) for x in operands)
        return our_dtype(np.result_type(*given))

    def _require_fit(self, x: Any, dtype: DType) -> None:
        if _is_weak(x) and kind_of(x) is int and not dtype.is_float and dtype is not BOOL:
            limits = np.iinfo(dtype.name)
            fits = x.size() if isinstance(x, Scalar) else x
            error = OverflowError(f"Python integer out of bounds for {dtype}")
            if dtype is not INT64 or not isinstance(x, Scalar):
                self.trace.expect_or_raise((fits >= limits.min) & (fits <= limits.max), error)

    # Operators

    def _make(self, name: str, *args: Any, **kwargs: Any) -> Any:
        is_traced = name in _ALWAYS_TRACED or _holds_traced([args, kwargs])
        if not is_traced:
            return getattr(np, name)(*args, **kwargs)
        made = self.apply_function(getattr(np, name), args, kwargs)
        if (
            name in ("prod", "sum")
            and not kwargs
            and len(args) == 1
            and type(*args) in (list, tuple)
        ):
            total: Any = math.prod if name == "prod" else sum
            _keep_number(made, lambda *numbers: total(numbers), *args)
        return made

    def _require_quiet_faults(self) -> None:
        if _stops_at_faults():
            raise untraceable(
                "arithmetic while np.errstate asks to raise or call at a floating-point fault",
                "np.errstate(all='ignore') inside the function, and test its results",
            )

    def apply_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self._apply(function.__name__, args, kwargs)

    def _apply(self, name: str, args: Any, kwargs: Any) -> Any:
        self.trace.require_active()
        ours, kwargs = FUNCTIONS.get(name), dict(kwargs)
        if ours is None:
            raise untraceable(f"numpy.{name}", _ELSEWHERE)
        out = kwargs.pop("out", None)
        if name in _ARITHMETIC:
            self._require_quiet_faults()
        if name in _SUMS and isinstance(out, TracedArray) and len(args) < 3:
            kwargs["dtype"] = kwargs.get("dtype") or np.result_type(out.dtype, self._dtype(args[0]))
        try:
            inspect.signature(ours).bind(self, *args, **kwargs)
        except TypeError as error:
            raise untraceable(f"numpy.{name} with these arguments ({error})", _ELSEWHERE) from None
        try:
            made = ours(self, *args, **kwargs)
        except Unsupported:
            raise untraceable(f"numpy.{name} with these arguments", _ELSEWHERE) from None
        if out is None:
            return made
        (out,) = out if isinstance(out, tuple) else (out,)
        if isinstance(out, TracedArray) and name not in ("clip", "matmul"):  # which broadcast
            fits = (a == b for a, b in zip(made.traced.shape, out.traced.shape, strict=True))
            misfit = _C.ShapeError(f"`out` of another shape than the result of numpy.{name}")
            self.trace.expect_or_raise(made.ndim == out.ndim and all_of(fits), misfit)
        return self._write(out, made.traced.value, True, "same_kind")

    def _write(self, out: Any, x: Value, where: Any, casting: Any) -> TracedArray:
        if not isinstance(out, TracedArray) or out.is_scalar:
            raise untraceable("a write to an array that is not traced", "np.zeros to make it")
        if not np.can_cast(numpy_dtype(x.dtype), out.dtype, casting):
            raise _C.DTypeError(f"a {x.dtype} result cannot be written to a {out.dtype} array.")
        if x.rank > out.ndim:
            raise _C.ShapeError(f"a result of rank {x.rank} cannot be written to rank {out.ndim}.")
        view, x = self.view(out), x.to(out.traced.dtype)
        view.write(x if where is True else self.value(where, BOOL).select(x, view.value))
        return out

    def apply_ufunc(self, ufunc: Any, method: str, inputs: Any, options: Any) -> Any:
        self.trace.require_active()
        name = ufunc.__name__
        if name in _REDUCTIONS.get(method, ()):
            return self._apply(_REDUCTIONS[method][name], inputs, {"axis": 0, **options})
        if name == "matmul" and method == "__call__":
            return self._apply(name, inputs, options)
        if method == "outer":
            first, second = (TracedArray(self, self.view(x)) for x in inputs)
            return ufunc(first[(..., *[None] * second.ndim)], second, **options)
        known = {"out", "where", "casting", "dtype"}.issuperset(options)
        if method != "__call__" or name not in UFUNCS or not known:
            suffix = (
                f".{method}" if method != "__call__" else "" if known else " with these options"
            )
            raise untraceable(f"numpy.{name}{suffix}", _ELSEWHERE)
        made = self._compute(
            ufunc, inputs, options.get("dtype"), options.get("casting", "same_kind")
        )
        outs = options.get("out") or (None,) * len(made)
        where, casting = options.get("where", True), options.get("casting", "same_kind")
        results = [
            self.result(x, like=inputs) if out is None else self._write(out, x, where, casting)
            for x, out in zip(made, outs, strict=True)
        ]
        if name in _IN_PYTHON and not options:
            _keep_number(results[0], _IN_PYTHON[name], inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def _compute(self, ufunc: Any, inputs: Any, dtype: Any, casting: Any) -> Sequence[Value]:
        name = ufunc.__name__
        given = [
            kind_of(x) if _is_weak(x) and kind_of(x) is not bool else self._dtype(x) for x in inputs
        ]
        signature = (*[None] * ufunc.nin, *[dtype and np.dtype(dtype)] * ufunc.nout)
        loop = ufunc.resolve_dtypes(
            (*given, *[None] * ufunc.nout), signature=signature, casting=casting
        )
        dtypes = list(map(our_dtype, loop))
        if dtypes[-1].is_float or name in ("floor_divide", "remainder", "fmod", "divmod"):
            self._require_quiet_faults()
        if name in _COMPARISONS and not dtypes[0].is_float and any(kind is int for kind in given):
            dtypes[:2] = INT64, INT64  # an int that the array's dtype cannot hold still compares
        operands = []
        for x, wanted in zip(inputs, dtypes, strict=False):
            self._require_fit(x, wanted)
            operands.append(self.value(x, wanted))
        exponent = inputs[-1]
        if name == "power" and _is_weak(exponent) and not dtypes[0].is_float and exponent < 0:
            raise _C.DomainError(_NEGATIVE_POWER)
        if name == "power" and type(exponent) in (int, float):
            return [pointwise.power(operands[0], exponent).to(dtypes[-1])]
        if name == "power" and not _is_weak(exponent) and not dtypes[0].is_float:
            operands[1] = operands[1].checked(operands[1] >= 0, _NEGATIVE_POWER)
        made = UFUNCS[name](*operands)
        results = made if isinstance(made, tuple) else (made,)
        return [x.to(wanted) for x, wanted in zip(results, dtypes[ufunc.nin :], strict=True)]
