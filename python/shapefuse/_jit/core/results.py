"""From what a traced function returned, to the callable that serves later calls."""

from __future__ import annotations

import collections
import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from shapefuse import _C
from shapefuse._builder import Source, parameter
from shapefuse._dtypes import FLOAT64
from shapefuse._jit.core.kinds import is_code, is_plain_class, is_value
from shapefuse._jit.core.numbers import Scalar, scalar_in
from shapefuse._jit.core.pattern import is_array, parts_of, rebuilder
from shapefuse._jit.core.trace import Host, Trace
from shapefuse._jit.core.views import View, strides_in_order

Run = Callable[..., Any]  # takes a call's slots
Assemble = Callable[[Sequence[Any]], Any]


class Compiled(NamedTuple):
    run: Run
    programs: list[_C.Program]


class CompilingHost(Host, Protocol):
    def compile(self, trace: Trace, results: Results, options: Mapping[str, Any]) -> Compiled: ...


class Recipe(NamedTuple):
    """A result that is made after the run, as `function(*arguments)`. The arguments are traced
    values, constants and other recipes."""

    function: Callable[..., Any]
    arguments: Sequence[Any]


def _leaves_of(x: Any) -> list[Any]:
    parts = parts_of(x)
    return [x] if parts is None else [leaf for part in parts.values() for leaf in _leaves_of(part)]


class Results:
    """Makes the graph's outputs. `sources` has one entry for each leaf that the program returns."""

    def __init__(self, trace: Trace, returned: Any) -> None:
        self._trace, self._builder = trace, trace.builder
        views = list(dict.fromkeys(filter(None, map(trace.dialect.view_of, _leaves_of(returned)))))
        for view in (*views, *(storage.root for storage in trace.inputs)):
            view.note_use(returns=True)
        sharers = collections.Counter(view.storage for view in views)
        self._shared = {
            view.storage
            for view in views
            if view.storage.place is not None or sharers[view.storage] > 1 or view.repeats
        }
        self._leaves: list[Any] = []
        self._steps: list[tuple[Callable[..., Any], list[Assemble]]] = []
        self._known: dict[int, tuple[Any, Assemble]] = {}  # by id, which the entry keeps unique
        self.assemble = self._with_steps(self._flatten(returned))
        self.views = [trace.dialect.view_of(leaf) for leaf in self._leaves]
        self.is_leaf = parts_of(returned) is None
        is_flat_tuple = type(returned) is tuple and all(parts_of(x) is None for x in returned)
        self.is_flat = not self._steps and (self.is_leaf or is_flat_tuple)
        self._made: dict[View, Source] = {}
        self.sources = [
            self._array(view) if view else self._other(scalar_in(leaf))
            for leaf, view in zip(self._leaves, self.views, strict=True)
        ]

    def _with_steps(self, assemble: Assemble) -> Assemble:
        """What the steps make is kept after the leaves, from the end backwards."""
        steps = [(~i, *step) for i, step in enumerate(self._steps)]

        def run(leaves: Sequence[Any]) -> Any:
            pool = [*leaves, *steps]
            for place, function, arguments in steps:
                pool[place] = function(*[each(pool) for each in arguments])
            return assemble(pool)

        return run if steps else assemble

    def _step(self, x: Any, function: Callable[..., Any], arguments: list[Assemble]) -> Assemble:
        self._known[id(x)] = x, operator.itemgetter(~len(self._steps))
        self._steps.append((function, arguments))
        return self._known[id(x)][1]

    def _flatten(self, x: Any) -> Assemble:
        dialect = self._trace.dialect
        if id(x) in self._known:
            return self._known[id(x)][1]
        view = dialect.view_of(x)
        recipe = dialect.recipe(x) if view and view.storage in self._shared else x
        if isinstance(recipe, Recipe):
            return self._step(x, recipe.function, list(map(self._flatten, recipe.arguments)))
        parts = parts_of(x)
        if parts is not None:
            make, inner = rebuilder(x), [self._flatten(part) for part in parts.values()]
            return lambda leaves: make([each(leaves) for each in inner])
        pick = operator.itemgetter(len(self._leaves))
        self._leaves.append(x)
        number = scalar_in(x)
        is_converted = isinstance(number, Scalar) and number.kind is not int
        finish = number.kind if is_converted else dialect.finisher(x)
        if finish is None and self._is_new_object(x):
            finish = copy.deepcopy  # the caller may change it
        return pick if finish is None else self._step(x, finish, [pick])

    def _is_new_object(self, x: Any) -> bool:
        kind = type(x)
        is_mutable = kind in (set, bytearray, collections.deque) or is_plain_class(kind)
        is_old = is_value(x) or is_code(x) or self._trace.state.place_of(x) is not None
        return is_mutable and not (is_old or is_traced(self._trace, x))

    def _array(self, view: View) -> Source:
        if view not in self._made:
            self._made[view] = self._output(view)
        return self._made[view]

    def _output(self, view: View) -> Source:
        """Results have eager's strides, and share memory as they would there."""
        storage, builder, strides = view.storage, self._builder, view.strides
        if view is storage.root and storage.place is not None:
            return parameter(storage.place.slot)
        view.guard_order()
        if view is not storage.root and storage in self._shared and strides is not None:
            view.guard_strides()
            base = self._array(storage.root) if storage.place is None else storage.first_value
            return builder.output_view(base, view.shape, strides, view.offset)
        if strides is None or view.is_guessed or not all(builder.holds(n >= 0) for n in strides):
            strides = strides_in_order(view.shape, view.order)
        return builder.output(view.value, strides)

    def _other(self, x: Any) -> Source:
        trace, builder = self._trace, self._builder
        if isinstance(x, Scalar):
            if x.kind is float:
                return builder.output(builder.constant(x.operand(), FLOAT64))
            return builder.output_size(x.size())
        place = trace.state.place_of(x)
        if place is not None:
            return parameter(place.slot)
        if is_array(x):  # each call returns its own copy
            return builder.output(trace.constant(x))
        inside = [
            *getattr(x, "__dict__", {}).values(),
            *(x if isinstance(x, set | collections.deque) else ()),
        ]
        if isinstance(x, collections.abc.Iterator) or any(map(self._holds_traced, inside)):
            raise _C.DTypeError(
                f"an sf.jit function cannot return traced or captured values in a "
                f"{type(x).__name__}. Use tuples, lists, dicts and dataclasses."
            )
        return builder.capture(x)

    def _holds_traced(self, x: Any) -> bool:
        is_captured = self._trace.state.place_of(x) is not None and not is_code(x)
        return (
            is_captured
            or is_traced(self._trace, x)
            or any(map(self._holds_traced, (parts_of(x) or {}).values()))
        )

    def compile(self, options: Mapping[str, Any]) -> Compiled:
        """For a call that needs no gradients."""
        builder, trace = self._builder, self._trace
        for storage in trace.inputs:
            if storage.first_write:
                builder.update(storage.first_value, storage.value)
        returns = self.sources[0] if self.is_flat and self.is_leaf else self.sources
        slot_count, framework = len(trace.pattern.places), trace.host.framework
        program = builder.compile_part(
            builder.whole, builder.sources, framework, slot_count, returns, options
        )
        assemble = self.assemble
        run = program if self.is_flat else lambda *slots: assemble(program(*slots))
        return Compiled(run, [program])


def is_traced(trace: Trace, x: Any) -> bool:
    return isinstance(scalar_in(x), Scalar) or trace.dialect.view_of(x) is not None
