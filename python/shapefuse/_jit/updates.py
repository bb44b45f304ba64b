"""What a call that writes to its inputs must see to: arrays that share memory, and versions."""

import collections
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._dtypes import DTYPES
from shapefuse._jit.results import Run
from shapefuse._jit.trace import Trace
from shapefuse._jit.views import Storage


def _is_hazard(a: tuple[int, int], b: tuple[int, int]) -> bool:
    """Given when each was first written and last used: whether one is used after the other is
    written, so that it matters if they share memory."""
    return 0 < a[0] < b[1] or 0 < b[0] < a[1]


def _times(storage: Storage) -> tuple[int, int]:
    return storage.first_write, storage.last_use


def needs_shared_arrays(trace: Trace) -> bool:
    """Whether an array was given twice, and the function would notice."""
    twins = collections.defaultdict(list)
    for storage in trace.inputs:
        twins[id(storage.place and storage.place.value)].append(_times(storage))
    return any(
        _is_hazard(a, b) for same in twins.values() for i, a in enumerate(same) for b in same[:i]
    )


class _Addresses:
    """Shows NumPy where an array's elements lie. Nothing reads them."""

    def __init__(self, array: Any) -> None:
        code, _, sizes, strides, address = _C.describe_array(array)
        width = DTYPES[code].bytes
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "typestr": f"|V{width}",
            "shape": sizes,
            "strides": tuple(stride * width for stride in strides),
        }


def with_updates(trace: Trace, run: Run) -> Run:
    """Adds what a call that writes to its inputs must do before and after."""
    placed = {storage.place.slot: storage for storage in trace.inputs if storage.place}
    written = [slot for slot, storage in placed.items() if storage.first_write]
    if not written:
        return run
    times = {slot: _times(storage) for slot, storage in placed.items()}
    names = {place.slot: place.name for place in trace.pattern.places if place.slot in placed}
    first_write = min(times[slot][0] for slot in written)
    at_risk = tuple(slot for slot, (_, last_use) in times.items() if last_use >= first_write)
    note_updates = trace.host.note_updates

    def refuse_overlap(slots: tuple[Any, ...], a: int, b: int) -> None:
        if slots[a] is slots[b]:
            raise _C.GuardError("the trace assumed different arrays")
        if np.shares_memory(np.asarray(_Addresses(slots[a])), np.asarray(_Addresses(slots[b]))):
            raise _C.ArgumentError(
                f"'{names[a]}' and '{names[b]}' share memory, and the function uses one after it "
                "writes to the other. Pass their base and take the views inside, or pass a copy."
            )

    def updating(*slots: Any) -> Any:
        for a, b in _C.overlaps(slots, at_risk) if len(at_risk) > 1 else ():
            if _is_hazard(times[a], times[b]):
                refuse_overlap(slots, a, b)
        result = run(*slots)
        note_updates([slots[slot] for slot in written])
        return result

    return updating
