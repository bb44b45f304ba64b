"""From what a traced function returned, to the callable that serves later calls."""

from __future__ import annotations

import collections
import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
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
    assemble: Assemble | None = None  # makes what the function returns from what the run does


class CompilingHost(Host, Protocol):
    def compile(self, trace: Trace, results: Results, options: Mapping[str, Any]) -> Compiled: ...


class Recipe(NamedTuple):
    """A result that is made after the run, as `function(*arguments)`. The arguments are traced
    values, constants and other recipes."""

    function: Callable[..., Any]
    arguments: Sequence[Any]


def attribute_stores(trace: Trace, arrays: Iterable[Any]) -> list[Recipe]:
    return [
        Recipe(setattr, [x, *attribute])
        for x in arrays
        for attribute in trace.dialect.attributes_of(x).items()
    ]


def _new_object(kind: type, names: Sequence[str], *values: Any) -> Any:
    base: Any = SimpleNamespace if issubclass(kind, SimpleNamespace) else object
    made = base.__new__(kind)
    vars(made).update(zip(names, values, strict=True))
    return made


def _has_slots(kind: type) -> bool:
    return any(vars(base).get("__slots__") for base in kind.__mro__)


class Results:
    """Makes the graph's outputs. `sources` has one entry for each leaf that the program returns."""

    def __init__(self, trace: Trace, returned: Any, stores: Sequence[Recipe] = ()) -> None:
        """`stores` are made after each run, for their effects."""
        self._trace, self._builder = trace, trace.builder
        self._object_recipes: dict[int, Recipe | None] = {}  # by id
        stores = [*stores, *attribute_stores(trace, self._leaves_of([returned, *stores]))]
        leaves = self._leaves_of([returned, *stores])
        views = list(dict.fromkeys(filter(None, map(trace.dialect.view_of, leaves))))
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
        for store in stores:
            self._flatten(store)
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

    def _parts(self, x: Any, is_held: bool) -> dict[Any, Any] | None:
        """A captured container that an object or a recipe holds stays the one that it is."""
        return None if is_held and self._trace.state.place_of(x) else parts_of(x)

    def _object_recipe(self, x: Any) -> Recipe | None:
        """For an object that the function made, and that holds traced or captured values."""
        if parts_of(x) is not None or not self._is_new_object(x) or not hasattr(x, "__dict__"):
            return None
        if id(x) not in self._object_recipes:
            self._object_recipes[id(x)] = None  # in case it holds itself
            held = vars(x)
            if not _has_slots(type(x)) and any(map(self._holds_traced, held.values())):
                make = functools.partial(_new_object, type(x), tuple(held))
                self._object_recipes[id(x)] = Recipe(make, list(held.values()))
        return self._object_recipes[id(x)]

    def _leaves_of(self, x: Any, holders: tuple[int, ...] = ()) -> list[Any]:
        if id(x) in holders:
            raise _C.DTypeError(
                f"an sf.jit function cannot return a {type(x).__name__} that holds both traced "
                "values and itself. Use tuples, lists, dicts and dataclasses."
            )
        if recipe := x if isinstance(x, Recipe) else self._object_recipe(x):
            inner, holders = recipe.arguments, (*holders, id(x))
        elif (parts := self._parts(x, bool(holders))) is not None:
            inner = list(parts.values())
        else:
            return [x]
        return [leaf for each in inner for leaf in self._leaves_of(each, holders)]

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

    def _flatten(self, x: Any, is_held: bool = False) -> Assemble:
        dialect = self._trace.dialect
        if id(x) in self._known:
            return self._known[id(x)][1]
        view = dialect.view_of(x)
        recipe = dialect.recipe(x) if view and view.storage in self._shared else x
        if isinstance(recipe := self._object_recipe(x) or recipe, Recipe):
            arguments = [self._flatten(each, is_held=True) for each in recipe.arguments]
            return self._step(x, recipe.function, arguments)
        parts = self._parts(x, is_held)
        if parts is not None:
            make, inner = rebuilder(x), [self._flatten(part, is_held) for part in parts.values()]
            if is_held:  # so that what is both stored and returned is one container
                return self._step(x, lambda *items: make(list(items)), inner)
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
            or self._object_recipe(x) is not None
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
        return Compiled(program, [program], None if self.is_flat else self.assemble)


def is_traced(trace: Trace, x: Any) -> bool:
    return isinstance(scalar_in(x), Scalar) or trace.dialect.view_of(x) is not None
