"""Tracing a call into a graph that needs nothing of Python."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shapefuse import _C
from shapefuse._arguments import is_tensor
from shapefuse._builder import Source, dense_strides, parameter
from shapefuse._bundle import signature
from shapefuse._bundle.signature import Tree
from shapefuse._dtypes import FLOAT64
from shapefuse._jit.call import Call, trace_call
from shapefuse._jit.core.kinds import is_code, is_value
from shapefuse._jit.core.numbers import Scalar, scalar_in
from shapefuse._jit.core.pattern import Place, Test, is_array, is_record, parts_of
from shapefuse._jit.core.results import Compiled, Recipe, is_traced
from shapefuse._jit.core.trace import Trace
from shapefuse._marks import MARKED, Mark


class FreeSize(NamedTuple):
    """An axis of an argument, or an integer that is one."""

    symbol: str
    leaf: int
    axis: int | None
    value: int
    mark: Mark


class Refusal(_C.ArgumentError):
    """The function is sound, but cannot be shipped."""


def _refuse(what: str, remedy: str) -> NoReturn:
    raise Refusal(f"a bundle cannot hold {what}. {remedy}.")


def _refuse_call(name: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    if name == "seeds":
        _refuse("random numbers", "Call eval() on the model, or pass the numbers in")
    _refuse(f"{name}, which runs only in Python", "Compute it outside the exported function")


def _refuse_derived(_read: Any) -> NoReturn:
    _refuse(
        "a size or branch that Python works out from a float",
        "Use integer arithmetic or where, or make the number a constant of the function",
    )


def _storable(array: Any) -> Any:
    if is_tensor(array):
        return array.detach().resolve_neg()
    return array.copy() if min(array.strides, default=0) < 0 else array


def _constant(x: Any) -> Tree:
    return ["is", x] if x is None or type(x) in (bool, int, float, str) else ["repr", repr(x)]


def _container(x: Any, trees: dict[Any, Tree]) -> Tree:
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return ["namedtuple", list(zip(x._fields, trees.values(), strict=True))]
    if isinstance(x, tuple | list):
        return ["tuple" if isinstance(x, tuple) else "list", list(trees.values())]
    if odd := [key for key in trees if _constant(key)[0] != "is"]:
        _refuse(f"the key {odd[0]!r}", "Use strings or integers")
    return ["dict" if isinstance(x, dict) and not is_record(x) else "record", list(trees.items())]


class ExportedCall(Call):
    """A call whose trace ends as a graph that needs nothing of Python."""

    def begin(self, trace: Trace) -> None:
        self.trace, trace.is_shipped = trace, True
        vars(trace.builder).update(call=_refuse_call)
        vars(trace).update(derived_size=_refuse_derived, varies=lambda _array: False)

    def finish(self, trace: Trace, returned: Any, stores: Sequence[Recipe]) -> Any:
        for store in stores:
            self._refuse_store(store)
        self._outputs: dict[Any, int] = {}  # by view
        self._result = self._describe_result(returned, ())
        for position, name in signature.leaf_names(self._result):
            _C.name_output(trace.builder.whole, position, name or "output")
        return self

    def _refuse_store(self, store: Recipe) -> None:
        """Unless it puts back what was there, as `self.total += x` does."""
        holder, *entry = store.arguments
        if isinstance(holder, dict | list) and store.function is type(holder).__setitem__:
            key, now = entry
            with contextlib.suppress(LookupError):
                view, before = self.trace.dialect.view_of(now), holder[key]
                if view and view is view.storage.root and view.storage.place:
                    now = view.storage.place.value
                if now is before or (type(now) is type(before) and is_value(now) and now == before):
                    return
        name = repr(entry[0]) if entry and isinstance(entry[0], str) else "an entry"
        _refuse(
            f"an assignment to {name} of an object that is an argument",
            "Keep state in tensors that exist beforehand and are updated in place, as in a "
            "StaticCache that has been initialised",
        )

    def _describe_result(self, x: Any, holders: tuple[int, ...]) -> Tree:
        trace, builder = self.trace, self.trace.builder
        if view := trace.dialect.view_of(x):
            if view not in self._outputs:
                self._outputs[view] = builder.output(view.value, dense_strides(view.shape)).place
            is_scalar = not is_tensor(x) and getattr(x, "is_scalar", False)
            return ["scalar" if is_scalar else "array", self._outputs[view]]
        if isinstance(number := scalar_in(x), Scalar):
            if number.kind is float:
                return ["float", builder.output(builder.constant(number.operand(), FLOAT64)).place]
            return [number.kind.__name__, builder.output_size(number.size()).place]
        if is_array(x):
            is_captured = trace.state.place_of(x) is not None
            value = trace.captured_input(x).value if is_captured else trace.constant(x)
            return ["array", builder.output(value, dense_strides(value.shape)).place]
        if id(x) in holders:
            _refuse(f"a {type(x).__name__} that holds itself", "Return its arrays")
        holders, parts = (*holders, id(x)), parts_of(x)
        if parts is None and trace.state.place_of(x) is not None and not is_value(x):
            return ["is", None]  # such as a cache, which stays in the program
        if parts is None and self._holds_traced(x, ()):
            parts = {key: each for key, each in vars(x).items() if self._holds_traced(each, ())}
        if parts is None:
            return _constant(x.item() if isinstance(x, np.generic) else x)
        return _container(x, {k: self._describe_result(v, holders) for k, v in parts.items()})

    def _holds_traced(self, x: Any, holders: tuple[int, ...]) -> bool:
        if is_traced(self.trace, x):
            return True
        if id(x) in holders or is_code(x) or self.state.place_of(x) is not None:
            return False
        parts = parts_of(x) or getattr(x, "__dict__", {})
        return any(self._holds_traced(each, (*holders, id(x))) for each in parts.values())

    def _describe_argument(self, place: Place, positions: Mapping[Place, int]) -> Tree:
        x = place.value
        if place in self.containers:
            inner = [self._describe_argument(each, positions) for each in place.children]
            return _container(x, dict(zip(parts_of(x) or {}, inner, strict=False)))
        if place not in self.leaves:
            return _constant(x) if is_value(x) else ["is", None]
        if is_array(x):
            return ["array", positions.get(place)]
        if place.test is Test.EQUAL:
            if place in positions:
                _refuse(
                    f"'{place.name}' both as a constant and as an argument",
                    "Make it a constant of the function",
                )
            return _constant(x.item() if isinstance(x, np.generic) else x)
        kind = "float" if isinstance(x, float | np.floating) else "int"
        if any(each.test is Test.TRUE and each.name == place.name for each in self.pattern.places):
            kind = "divisor"
        return [kind, positions.get(place)]

    def compile(self, _options: Mapping[str, Any]) -> Compiled:
        """Sorts the graph's inputs into arguments and weights, while the places hold them."""
        builder, places = self.trace.builder, self.pattern.places
        state = [storage for storage in self.trace.inputs if storage.first_write]
        for storage in state:
            builder.update(storage.first_value, storage.value)
            place = storage.place
            if place and min(_C.describe_array(place.value)[3], default=0) < 0:
                _refuse(f"'{place.name}', which is updated and has a negative stride", "Copy it")
        positions: dict[Place, int] = {}
        self.weights: list[tuple[int, Any]] = []
        for position, (pool, index, _) in enumerate(builder.sources):
            source = Source(pool, index)
            place = places[index] if source == parameter(index) else None
            if place in self.leaves and place not in positions:
                positions[place] = len(positions)
            elif place is None or (place.test is Test.ARRAY and self._is_input(place)):
                array = place.value if place else builder.captured(source)
                self.weights.append((position, _storable(array)))
            else:
                _refuse(
                    f"'{place.name}', a number that Python supplies to each call",
                    "Keep it in a tensor on the model's device, or pass it as an argument",
                )
        self._refuse_shared([storage.place for storage in state])
        self.text = _C.graph_text(builder.whole)
        self.sizes = self._find_sizes(positions)
        parameters = [
            (place.name, self._describe_argument(place, positions))
            for place in self.arguments
            if place not in self.others or is_value(place.value)  # an object stays in the program
        ]
        self.notes = json.dumps(
            {"python": signature.VERSION, "parameters": parameters, "result": self._result}
        )
        return Compiled(_refuse_call, [])

    def _find_sizes(self, positions: Mapping[Place, int]) -> list[FreeSize]:
        found = []
        for storage in self.trace.inputs:
            if storage.place and storage.place in positions:
                x, leaf = storage.place.value, self.leaves.index(storage.place)
                for axis, size in enumerate(storage.first_value.shape):
                    mark = MARKED.get(id(x), {}).get(axis, Mark("dynamic"))
                    if str(size).isidentifier():
                        found.append(FreeSize(str(size), leaf, axis, x.shape[axis], mark))
        for symbol, place in self.trace.size_places.items():
            found.append(
                FreeSize(symbol, self.leaves.index(place), None, place.value, Mark("dynamic"))
            )
        return found

    def _is_input(self, place: Place) -> bool:
        return _C.describe_array(place.value)[1] == self.trace.host.cuda_index

    def _refuse_shared(self, written: list[Place | None]) -> None:
        """A bundle gives each input memory of its own."""
        places = [storage.place for storage in self.trace.inputs if storage.place]
        arrays = tuple(place.value for place in places)
        for pair in _C.overlaps(arrays, tuple(range(len(arrays)))) if written else ():
            a, b = (places[i] for i in pair)
            if a in written or b in written:
                _refuse(
                    f"'{a.name}' and '{b.name}', which share memory that is updated",
                    "Keep their base, and take the views inside the function",
                )


def trace_for_export(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedCall:
    calls: list[ExportedCall] = []

    def make_call() -> Call:
        calls.append(ExportedCall(function, args, kwargs))
        return calls[-1]

    torch = sys.modules.get("torch")
    with torch.no_grad() if torch else contextlib.nullcontext():
        for _ in range(2):  # the first call may set something up
            if not (unsettled := trace_call(make_call, {}, None).unsettled):
                return calls[-1]
    _refuse(f"the function, since {unsettled}", "Keep state in a tensor that is updated in place")
