"""What a call that writes to its inputs must see to: arrays that share memory, and versions."""

import collections
from typing import Any

from shapefuse import _C
from shapefuse._jit.core.results import Compiled, Run
from shapefuse._jit.core.trace import Trace
from shapefuse._jit.core.views import Storage
from shapefuse._overlap import Times, at_risk, hazard_finder, is_hazard


def _times(storage: Storage) -> Times:
    return Times(storage.first_write, storage.last_use)


def needs_shared_arrays(trace: Trace) -> bool:
    """Whether an array was given twice, and the function would notice."""
    twins = collections.defaultdict(list)
    for storage in trace.inputs:
        twins[id(storage.place and storage.place.value)].append(_times(storage))
    return any(
        is_hazard(a, b) for same in twins.values() for i, a in enumerate(same) for b in same[:i]
    )


def whole_call(trace: Trace, compiled: Compiled) -> Run:
    """Results are assembled last, since autograd refuses a view that is older than a write."""
    run, assemble = compiled.run, compiled.assemble
    placed = {storage.place.slot: storage for storage in trace.inputs if storage.place}
    written = [slot for slot, storage in placed.items() if storage.first_write]
    if not written:
        return run if assemble is None else lambda *slots: assemble(run(*slots))
    times = {slot: _times(storage) for slot, storage in placed.items()}
    find_hazard = hazard_finder(times)
    names = {place.slot: place.name for place in trace.pattern.places if place.slot in placed}

    def refuse(slots: tuple[Any, ...], a: int, b: int) -> None:
        if slots[a] is slots[b]:
            raise _C.GuardError("the trace assumed different arrays")
        raise _C.ArgumentError(
            f"'{names[a]}' and '{names[b]}' share memory, and the function uses one after it "
            "writes to the other. Pass their base and take the views inside, or pass a copy."
        )

    def run_carefully(*slots: Any) -> Any:
        if pair := find_hazard(slots):
            refuse(slots, *pair)
        return run(*slots)

    read = [slot for slot in at_risk(times) if not times[slot].first_write]
    return _C.Updater(run, run_carefully, written, read, trace.host.note_updates, assemble)
