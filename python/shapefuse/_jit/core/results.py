"""From what a traced function returned, to the callable that serves later calls."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from shapefuse import _C
from shapefuse._builder import Source, parameter
from shapefuse._dtypes import FLOAT64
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


class Results:
    """Makes the graph's outputs. `sources` has one entry for each leaf of what was returned."""

    def __init__(self, trace: Trace, returned: Any) -> None:
        self._trace, self._builder = trace, trace.builder
        self._leaves: list[Any] = []
        self._is_finished = True
        self.assemble = self._flatten(returned)
        self.views = [trace.dialect.view_of(leaf) for leaf in self._leaves]
        self.is_leaf = parts_of(returned) is None
        is_flat_tuple = type(returned) is tuple and all(parts_of(x) is None for x in returned)
        self.is_flat = self._is_finished and (self.is_leaf or is_flat_tuple)
        self._sharers = collections.Counter(view.storage for view in set(self.views) if view)
        self._made: dict[View, Source] = {}
        self.sources = [
            self._array(view) if view else self._other(scalar_in(leaf))
            for leaf, view in zip(self._leaves, self.views, strict=True)
        ]

    def _flatten(self, x: Any) -> Assemble:
        parts = parts_of(x)
        if parts is not None:
            make, inner = rebuilder(x), [self._flatten(part) for part in parts.values()]
            return lambda leaves: make([each(leaves) for each in inner])
        pick = operator.itemgetter(len(self._leaves))
        self._leaves.append(x)
        number = scalar_in(x)
        is_converted = isinstance(number, Scalar) and number.kind is not int
        finish = number.kind if is_converted else self._trace.dialect.finisher(x)
        if finish is None:
            return pick
        self._is_finished = False
        return lambda leaves: finish(pick(leaves))

    def _array(self, view: View) -> Source:
        if view not in self._made:
            self._made[view] = self._output(view)
        return self._made[view]

    def _output(self, view: View) -> Source:
        """Results share memory with inputs and with one another as they would in eager."""
        storage, builder = view.storage, self._builder
        if view is storage.root and storage.place is not None:
            return parameter(storage.place.slot)
        # Autograd would not know a result for a view, so one that has a gradient is a copy.
        is_tracked = view.tracked and self._trace.host.differentiates
        if view is not storage.root and view.strides is not None and not is_tracked:
            window = view.shape, view.strides, view.offset
            if storage.place is not None and storage.root.rank:
                return builder.output_view(storage.first_value, *window)
            if storage.place is None and self._sharers[storage] > 1 and not storage.tracked:
                return builder.output_view(self._array(storage.root), *window)
        return builder.output(view.value, strides_in_order(view.shape, view.order))

    def _other(self, x: Any) -> Source:
        trace, builder = self._trace, self._builder
        if isinstance(x, Scalar):
            if x.kind is float:
                return builder.output(builder.constant(x.operand(), FLOAT64))
            return builder.output_size(x.size())
        place = trace.state.arrays.get(id(x)) or trace.state.objects.get(id(x))
        if place is not None:
            return parameter(place.slot)
        if is_array(x):  # each call returns its own copy
            return builder.output(trace.constant(x))
        inside = [*getattr(x, "__dict__", {}).values(), *(x if isinstance(x, set) else ())]
        if isinstance(x, collections.abc.Iterator) or any(map(self._holds_traced, inside)):
            raise _C.DTypeError(
                f"an sf.jit function cannot return traced values in a {type(x).__name__}. Use "
                "tuples, lists, dicts and dataclasses."
            )
        return builder.capture(x)

    def _holds_traced(self, x: Any) -> bool:
        return is_traced(self._trace, x) or any(
            map(self._holds_traced, (parts_of(x) or {}).values())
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
