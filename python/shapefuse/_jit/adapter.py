"""Serving calls that have other libraries' arrays, by converting the arrays and the results."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._arguments import is_tensor
from shapefuse._jit.call import Call, Foreignness, SpeaksTorch
from shapefuse._jit.core import foreign
from shapefuse._jit.core.pattern import Place, is_array, parts_of, rebuilder

Slots = tuple[Any, ...]


class Adapter:
    """For calls with arrays of these types. The function is taken to use NumPy's operators until
    it is seen to use PyTorch."""

    def __init__(self, call: Call, function_for: Callable[[Foreignness], Any]) -> None:
        self._call, self._function_for = call, function_for
        places = [place for place in call.leaves if foreign.is_foreign(place.value)]
        self._slots = [place.slot for place in places]
        self._export = foreign.exporter(places[0].value)
        self._on_gpu = {type(at.value): at.slot for at in places if not foreign.is_on_cpu(at.value)}
        self._foreignness = Foreignness(
            as_numpy=not any(is_tensor(place.value) for place in call.leaves),
            rebinds=any(foreign.is_immutable(place.value) for place in places),
        )
        self._arguments = list(map(self._builder, call.arguments))
        self._count, self._keywords = call.pattern.positional_count, call.pattern.keywords
        for slot in self._slots:
            call.pattern.require_answer(
                lambda *slots, at=slot: foreign.is_on_cpu(slots[at]), "the device"
            )

    def _builder(self, place: Place) -> Callable[[dict[int, Any]], Any]:
        slot = place.slot
        if place not in self._call.containers:
            return lambda slots: slots[slot]
        make, inner = rebuilder(place.value), list(map(self._builder, place.children))
        return lambda slots: make([each(slots) for each in inner])

    def pattern(self) -> _C.Pattern:
        call = self._call
        del self._call  # with the arguments
        return call.pattern.compile(self._run)

    def precompile(self) -> None:
        self._invoke(self._call.pattern.slots(), lambda function: function.precompile)

    def _invoke(self, slots: Any, pick: Callable[[Any], Any]) -> tuple[Any, dict[int, Any]]:
        """The result, and the slots as they were converted."""
        is_numpy = self._foreignness.as_numpy and not self._on_gpu
        convert = foreign.as_ndarray if is_numpy else foreign.as_tensor
        converted, made = dict(enumerate(slots)), {}
        for slot in self._slots:  # an array that is given twice stays one
            if id(slots[slot]) not in made:
                made[id(slots[slot])] = convert(slots[slot])
            converted[slot] = made[id(slots[slot])]
        given = [each(converted) for each in self._arguments]
        keywords = dict(zip(self._keywords, given[self._count :], strict=True))
        try:
            function = pick(self._function_for(self._foreignness))
            return function(*given[: self._count], **keywords), converted
        except SpeaksTorch:
            self._foreignness = self._foreignness._replace(as_numpy=False)
        return self._invoke(slots, pick)

    def _run(self, *slots: Any) -> Any:
        result, converted = self._invoke(slots, lambda function: function)
        for slot in self._on_gpu.values():
            foreign.order_after_call(slots[slot], converted[slot])
        known = {id(x): slots[slot] for slot, x in converted.items()}
        lent = [converted[slot] for slot in self._slots if foreign.loan_of(converted[slot])]
        return self._exported(result, known, lent)

    def _exported(self, x: Any, known: dict[int, Any], lent: list[Any]) -> Any:
        """`known` has what to give for an array, by id."""
        if is_array(x) or isinstance(x, np.generic):
            if id(x) not in known:
                known[id(x)] = self._exported_array(x, lent)
            return known[id(x)]
        parts = parts_of(x)
        if parts is None:
            return x
        return rebuilder(x)([self._exported(each, known, lent) for each in parts.values()])

    def _exported_array(self, x: Any, lent: list[Any]) -> Any:
        is_immutable = self._foreignness.rebinds  # JAX takes only dense, writable arrays
        if is_tensor(x):  # which could not say that it is a view of a read-only array
            x = x.clone() if any(_C.overlaps((x, each), (0, 1)) for each in lent) else x
            x = x.contiguous() if is_immutable else x
        elif self._export is not None:
            x = np.require(x, requirements=["C", "W"] if is_immutable else [])
        return x if self._export is None else self._export(x)
