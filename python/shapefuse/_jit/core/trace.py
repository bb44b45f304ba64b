"""One trace: its inputs, its guards, and the numbers that it derives from them."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from shapefuse import _C
from shapefuse._arguments import is_tensor
from shapefuse._builder import Shape, Size, Value, parameter
from shapefuse._dtypes import BOOL, DTYPES, FLOAT64, DType
from shapefuse._jit.core.builder import GuardingBuilder, hint
from shapefuse._jit.core.numbers import Reader, Scalar
from shapefuse._jit.core.pattern import Place, Test
from shapefuse._jit.core.state import State
from shapefuse._jit.core.views import Storage, View, strides_in_order
from shapefuse._marks import MARKED, Mark, broken_mark

_LARGEST, _NO_GROUP, _MOST_GROUPS = (1 << 63) - 1, -1, 64


class Host(Protocol):
    """The library whose arrays a program takes and makes."""

    framework: _C.Framework
    cuda_index: int  # -1 for the CPU
    differentiates: bool

    def new_builder(self) -> GuardingBuilder: ...
    def admit(self, trace: Trace, place: Place) -> tuple[type, ...]:
        """Raises unless a program can read the array, and gives the types that will do as well."""

    def constant(self, x: Any) -> Any:
        """A NumPy array or tensor as one of the host's, on the device."""

    def wrap_call(self, function: Callable[..., Any]) -> Callable[..., Any]: ...
    def note_updates(self, arrays: tuple[Any, ...]) -> None: ...


class Dialect(Protocol):
    """The library whose operators the function calls."""

    def wrap_number(self, number: Any) -> Any: ...
    def argument(self, place: Place) -> Any:
        """What stands for an argument that is a number or an array."""

    def stand_in(self, x: Any) -> Any:
        """What the function uses in place of a captured array, a module or a function."""

    def view_of(self, x: Any) -> View | None:
        """None for anything but a traced array."""

    def recipe(self, x: Any) -> Any:
        """How to take a returned view of memory that is shared, or None to leave it to the run."""

    def finisher(self, x: Any) -> Callable[[Any], Any] | None:
        """What to do to the array that a program returns for x."""

    def attributes_of(self, x: Any) -> dict[str, Any]:
        """Those that the function has set on an array."""

    def note_call(self, function: Any, arguments: Sequence[Any]) -> None:
        """Sees each call of a function written in C, and may refuse it. A method's object is the
        first argument."""

    def is_scratch(self, holder: Any, key: Any) -> bool:
        """Whether the library sets this entry before each use, so that a call need not store it."""

    def untraced(self) -> contextlib.AbstractContextManager[None]:
        """Within `tracing`, for code whose results outlive the trace."""

    def tracing(self) -> contextlib.AbstractContextManager[None]: ...
    def apply_ufunc(self, ufunc: Any, method: str, inputs: Any, options: Any) -> Any: ...
    def apply_function(self, function: Any, args: Any, kwargs: Any) -> Any: ...


class Layout(NamedTuple):
    dtype: DType
    cuda_index: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    order: list[int]  # from the outermost axis in
    is_dense: bool


def layout_of(array: Any) -> Layout:
    code, cuda_index, sizes, strides, _ = _C.describe_array(array)

    def is_dense(order: list[int]) -> bool:
        wanted = zip(sizes, strides, strides_in_order(sizes, order), strict=True)
        return 0 in sizes or all(size == 1 or a == b for size, a, b in wanted)

    order = list(range(len(sizes)))
    if not is_dense(order) and 0 not in strides:
        order.sort(key=lambda axis: (-abs(strides[axis]), sizes[axis] == 1))
    return Layout(DTYPES[code], cuda_index, sizes, strides, order, is_dense(order))


def _read_size(slot: int, axis: int, slots: Sequence[Any]) -> int:
    return slots[slot].shape[axis]


def _read_stride(slot: int, axis: int, slots: Sequence[Any]) -> int:
    return _C.describe_array(slots[slot])[3][axis]


def _device_name(cuda_index: int) -> str:
    return "cpu" if cuda_index < 0 else f"cuda:{cuda_index}"


class UntraceableError(_C.ArgumentError):
    """A limit of the tracer, as is the next, and no fault of the function."""


class UnbackedError(_C.ShapeError):
    pass


def untraceable(what: str, remedy: str = "sf.compile, which hands it to PyTorch") -> _C.Error:
    return UntraceableError(f"sf.jit cannot trace {what}. Use {remedy}.")


class Trace:
    def __init__(self, state: State, host: Host, shares_arrays: bool) -> None:
        """With `shares_arrays`, an array that is given twice is one storage."""
        self.pattern, self.state, self.host = state.pattern, state, host
        self.builder = host.new_builder()
        self.env = self.builder.env
        self.dialect: Dialect
        self.is_shipped = False  # whether it will run where there is no Python to call
        self.inputs: list[Storage] = []
        self.size_places: dict[str, Place] = {}  # of the integers that are inputs, by symbol
        self._shares_arrays = shares_arrays
        self._views: dict[int, View] = {}  # by slot
        self._by_identity: dict[int, View] = {}
        self._readers: dict[str, Reader] = {}  # by symbol
        self._names: set[str] = set()
        self._shared: dict[Hashable, Size] = {}  # by shape_id
        self._marked: list[tuple[str, int, int, Mark]] = []
        self._thread: int | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            self._thread = None

    @property
    def is_active(self) -> bool:
        return self._thread == threading.get_ident()

    def require_active(self) -> None:
        if not self.is_active:
            raise _C.ArgumentError(
                "a value from inside an sf.jit function was used outside the call that traced it. "
                "Have the function return it."
            )

    # Numbers

    def number(self, size: Size, kind: type = int) -> Any:
        """A size as the traced function sees it."""
        literal = size if isinstance(size, int) else size.literal
        return Scalar(self, kind, size=size) if literal is None else kind(literal)

    def guard(self, condition: Size) -> bool:
        if hint(condition) is None and self.env.decide(condition) is None:
            with contextlib.suppress(_C.ShapeError):  # its backed part may settle it
                return bool(condition)
            raise UnbackedError(
                f"cannot tell whether {condition}, since it depends on an unbacked size: one that "
                "comes from data or from sf.mark_unbacked. State the answer first with "
                "sf.check(...), give the size bounds, or use where in place of the branch."
            )
        return bool(condition)

    def pin(self, size: Size) -> int:
        """The size's value, which becomes a guard."""
        value = hint(size)
        if value is None:
            with contextlib.suppress(_C.Error):
                value = self.env.evaluate(size, self.builder.actual)
        if value is None or not (hint(size) is not None or self.builder.proves(size == value)):
            raise UnbackedError(
                f"the value of {size} is needed, but it depends on an unbacked size: one that "
                "comes from data or from sf.mark_unbacked. Use it only in arithmetic, shapes and "
                "slices, or fix a marked size with sf.check(n == ...)."
            )
        self.guard(size == value)
        return value

    def expect(self, condition: Size, reason: str) -> bool:
        """For a condition whose failure is an error: guards it if possible, so that the function
        itself raises that error when it is traced again, and otherwise checks it."""
        if hint(condition) is not None or self.env.decide(condition) is not None:
            return bool(condition)
        self.builder.check(condition, reason)
        return True

    def expect_or_raise(self, condition: Size, error: Exception) -> None:
        if not self.expect(condition, f"there must be no {error}"):
            raise error

    def reader(self, size: Size) -> Reader | None:
        if hint(size) is None:
            return None
        words = set(re.findall(r"\w+", str(size)))
        evaluate = self.env.evaluate
        readers = [(name, read) for name, read in self._readers.items() if name in words]
        return lambda slots: evaluate(size, {name: read(slots) for name, read in readers})

    def derived_size(self, read: Reader) -> Size:
        """An integer that Python computes for each call."""
        return self.size_input(self.pattern.derive(lambda *slots: int(read(slots))))

    def item(self, x: Value) -> Any:
        """The one element of an array, as a Python number."""
        if x.dtype.is_float:
            return Scalar(self, float, value=x.reshape([]).to(FLOAT64))
        return self.number(x.item() != 0, bool) if x.dtype is BOOL else self.number(x.item())

    # Inputs

    def _name(self, wanted: str) -> str:
        """An identifier that nothing else has."""
        wanted = re.sub(r"\._(parameters|buffers|modules)\b", "", wanted)
        wanted = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[-48:]
        name = wanted if wanted[:1].isalpha() and wanted != "not" else f"v{wanted}"
        while name in self._names or re.fullmatch(r"[su]\d+", name):
            name += "_"
        self._names.add(name)
        return name

    def _symbol(self, name: str, actual: int, read: Reader, **bounds: Any) -> Size:
        name = self._name(name)
        self.builder.actual[name], self._readers[name] = actual, read
        return self.env.symbol(name, **bounds)

    def size_input(self, place: Place) -> Size:
        value = operator.index(place.value)
        if not -_LARGEST <= value <= _LARGEST:
            place.require(Test.EQUAL, place.value)
            return value
        size = self._symbol(
            place.name, value, operator.itemgetter(place.slot), min=None, hint=value
        )
        self.builder.size_input(parameter(place.slot), str(size), size)
        self.size_places[str(size)] = place
        return size

    def scalar_input(self, place: Place, dtype: DType) -> Value:
        return self.builder.scalar_input(parameter(place.slot), self._name(place.name), dtype)

    def number_argument(self, place: Place) -> Any:
        if isinstance(place.value, float | np.floating):
            return Scalar(self, float, place=place)
        return self.number(self.size_input(place))

    def _axis_size(self, place: Place, axis: int, actual: int, mark: Mark) -> Size:
        if mark.kind == "static" or (mark.min or 0) == mark.max:
            return actual
        if mark.shape_id in self._shared:
            self.env.narrow(self._shared[mark.shape_id], mark.min, mark.max)
            return self._shared[mark.shape_id]
        size = self._symbol(
            f"{place.name}_{axis}",
            actual,
            functools.partial(_read_size, place.slot, axis),
            min=mark.min or 0,
            max=mark.max,
            hint=None if mark.kind == "unbacked" else actual,
        )
        if mark.kind == "unbacked" or mark.hint_override:
            self.env.suggest(size, mark.hint_override or actual)
        if mark.shape_id is not None:
            self._shared[mark.shape_id] = size
        return size

    def _any_strides(self, place: Place, layout: Layout) -> list[Size]:
        strides = []
        for axis, actual in enumerate(layout.strides):
            read = functools.partial(_read_stride, place.slot, axis)
            low = 0 if is_tensor(place.value) else None
            strides.append(
                self._symbol(f"{place.name}_stride{axis}", actual, read, min=low, hint=actual)
            )
        return strides

    def require_array(self, place: Place, is_static: bool) -> tuple[Layout, list[Mark]]:
        """Has the pattern test an array. A captured array keeps its sizes."""
        types, layout = self.host.admit(self, place), layout_of(place.value)
        marks = {} if is_static else dict(MARKED.get(id(place.value), {}))
        plain = Mark("static" if is_static else "dynamic")
        by_axis = [marks.get(axis, plain) for axis in range(len(layout.sizes))]
        self._marked += [(place.name, axis, layout.sizes[axis], m) for axis, m in marks.items()]
        if marks and (fault := broken_mark(self._marked)):
            raise _C.ShapeError(fault)
        groups = list(dict.fromkeys(m.shape_id for *_, m in self._marked if m.shape_id is not None))
        if len(groups) > _MOST_GROUPS:
            raise _C.LimitError(f"a call may have {_MOST_GROUPS} different shape_ids. Drop some.")
        axes = []
        for axis in reversed(layout.order):
            mark, size = by_axis[axis], layout.sizes[axis]
            high = _LARGEST if mark.max is None else mark.max
            bounds = (size, size) if mark.kind == "static" else (mark.min or 0, high)
            group = _NO_GROUP if mark.shape_id is None else groups.index(mark.shape_id)
            axes.append((axis, *bounds, group))
        honoured = dict(MARKED.get(id(place.value), {}))
        test = types, honoured, layout.dtype.code, layout.cuda_index, layout.is_dense, tuple(axes)
        place.require(Test.ARRAY, test)
        return layout, by_axis

    def array_input(self, place: Place, is_static: bool = False, is_pairs: bool = False) -> View:
        """With `is_pairs`, the last axis holds the two parts of complex numbers."""
        if place.slot in self._views:
            return self._views[place.slot]
        twin = self._by_identity.get(id(place.value)) if self._shares_arrays else None
        if twin is not None and twin.storage.place is not None:
            first, second = twin.storage.place.slot, place.slot
            self.pattern.require_answer(lambda *slots: slots[first] is slots[second], place.name)
            return self._views.setdefault(place.slot, twin)
        layout, marks = self.require_array(place, is_static)
        if is_pairs:
            marks[-1] = Mark("static")
        if layout.cuda_index == self.host.cuda_index:
            shape = [self._axis_size(place, i, layout.sizes[i], m) for i, m in enumerate(marks)]
            strides = strides_in_order(shape, layout.order)
            strides = strides if layout.is_dense else self._any_strides(place, layout)
            name = self._name(place.name)
            x = self.builder.input(parameter(place.slot), name, layout.dtype, shape, strides)
        elif layout.cuda_index < 0 and not layout.sizes:  # eager lets these mix with GPU tensors
            x, strides = self.scalar_input(place, layout.dtype), []
        else:
            raise _C.DeviceError(
                f"'{place.name}' is on {_device_name(layout.cuda_index)}, but the call runs on "
                f"{_device_name(self.host.cuda_index)}. Move it there."
            )
        view = self._views[place.slot] = View.fresh(x, layout.order, place, strides)
        view.storage.tracked = getattr(place.value, "requires_grad", False) << len(self.inputs)
        self._by_identity[id(place.value)] = view
        self.inputs.append(view.storage)
        return view

    def captured_place(self, array: Any) -> Place:
        place = self.state.arrays.get(id(array))
        if place is None:
            place = self.state.arrays[id(array)] = self.pattern.root(array, "captured")
            self.state.require_identities()
        return place

    def captured_input(self, array: Any) -> View:
        """An array that the function reached by itself. It is read afresh by every call."""
        return self.array_input(self.captured_place(array), is_static=not self.varies(array))

    def varies(self, array: Any) -> bool:
        """Whether a captured array has run-time sizes: a tensor that is lent, and no parameter."""
        return self.state.is_lent(array) and type(array).__name__ == "Tensor"

    def constant(self, array: Any, may_change: bool = False) -> Value:
        """An array that the function made from Python numbers."""
        layout = layout_of(array)
        if not may_change and set(layout.sizes) <= {1}:
            return self.builder.full(layout.sizes, array.item(), layout.dtype)
        held = self.host.constant(array)
        source, strides = self.builder.capture(held), layout_of(held).strides
        return self.builder.input(
            source, self._name("constant"), layout.dtype, layout.sizes, strides
        )

    def watch_unread_arrays(self) -> None:
        """The function may have asked a captured array for its shape or dtype alone."""
        for place in list(self.state.arrays.values()):
            if place.test is Test.ANY and place.slot not in self._views:
                try:
                    self.require_array(place, is_static=True)
                except RuntimeError:
                    place.require(Test.IDENTICAL, place.value)

    def numbers(self, sizes: Shape) -> Sequence[Any]:
        return [self.dialect.wrap_number(self.number(size)) for size in sizes]
