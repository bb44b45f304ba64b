"""A definition's scheduling calls: checked as they are made, and made again for each graph."""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from shapefuse import _C
from shapefuse._builder import Value
from shapefuse.nvfuser._enums import LoadStoreOpType, MemoryType, ParallelType
from shapefuse.nvfuser._items import Item, Lowering
from shapefuse.nvfuser._types import out_of_scope

# In the order of sf_loop_type and sf_memory_type.
LOOP_TYPES = tuple(
    ParallelType[name]
    for name in "serial grid_x grid_y grid_z block_x block_y block_z vectorize unroll".split()  # noqa: SIM905
)
MEMORY_TYPES = (MemoryType.local, MemoryType.shared, MemoryType.global_)


def _code(given: Any, known: Sequence[Any]) -> int:
    kind = type(known[0])
    if not isinstance(given, kind):
        raise TypeError(f"a {kind.__name__} was expected, but {given!r} was given.")
    if given not in known:
        raise out_of_scope(f"Scheduling with {given}", f"Choose from {list(known)}.")
    return known.index(given)


def loop_type_code(given: ParallelType) -> int:
    return _code(ParallelType.unroll if given is ParallelType.unswitch else given, LOOP_TYPES)


def memory_type_code(given: MemoryType) -> int:
    return _code(given, MEMORY_TYPES)


def check_copy_type(given: LoadStoreOpType) -> None:
    """A copy to shared memory is asynchronous wherever it can be."""
    _code(given, (LoadStoreOpType.set, LoadStoreOpType.cp_async))


def packed_ints(numbers: Iterable[int]) -> bytes:
    return array("i", numbers).tobytes()


class Named(NamedTuple):
    """Stands for a tensor, whose number differs from graph to graph."""

    name: str


class Call(NamedTuple):
    statements: int  # how much of the definition there was
    method: str  # of _C.Schedule
    arguments: tuple[Any, ...]  # a frozenset of Named is a selection


def schedules_tensors(calls: Iterable[Call]) -> bool:
    return any(call.method != "read" for call in calls)


def kernel_schedule(lowering: Lowering, calls: Iterable[Call]) -> _C.Schedule:
    """For calls that name no tensor, so that the kernels are those of an unscheduled definition."""
    schedule = _C.Schedule(lowering.graph)
    for call in calls:
        schedule.read(*call.arguments)
    return schedule


class Lowerable(Protocol):
    """What a replay needs of a `Fusion`. Its values are keys here, and their reprs names."""

    statements: list[Any]

    def lower_inputs(
        self, lowering: Lowering, examples: Sequence[Any] | None, items: dict[Any, Item]
    ) -> list[Any]: ...


class Replay:
    """Lowers a definition statement by statement, and makes each tensor one of a schedule's."""

    def __init__(
        self, fusion: Lowerable, lowering: Lowering, examples: Sequence[Any] | None
    ) -> None:
        self._fusion, self._lowering, self._examples = fusion, lowering, examples
        self.schedule = _C.Schedule(lowering.graph)
        self.items: dict[Any, Item] = {}
        self._ids: dict[str, int] = {}
        self._lowered = 0

    def _add(self, val: object, is_input: bool) -> None:
        item = self.items[val]
        if not item.is_tensor or len(item.parts) > 1:
            return
        self._ids[repr(val)], marked = self.schedule.add(repr(val), item.real.id)
        if not is_input:
            self.items[val] = dataclasses.replace(
                item, parts=(Value(self._lowering, marked),), window=None
            )

    def advance(self, statements: int) -> None:
        for val in self._fusion.lower_inputs(self._lowering, self._examples, self.items):
            self._add(val, is_input=True)
        for statement in self._fusion.statements[self._lowered : statements]:
            for val in statement.lower(self._lowering, self.items):
                self._add(val, is_input=False)
            self._lowered += 1

    def names(self) -> list[str]:
        """With the reductions inside operators, which have no handle until they are asked for."""
        ids = range(1, self.schedule.tensor_count() + 1)
        self._ids = {self.schedule.describe(id)[0]: id for id in ids}
        return list(self._ids)

    def id_of(self, name: str) -> int:
        if name not in self._ids and name not in self.names():
            raise _C.ScheduleError(
                f"{name} has no axes to schedule: it is complex, or no tensor of this schedule. "
                "Schedule the real tensors around it."
            )
        return self._ids[name]

    def apply(self, call: Call) -> None:
        def resolved(x: Any) -> Any:
            if isinstance(x, frozenset):
                return packed_ints(map(resolved, x))
            return self.id_of(x.name) if isinstance(x, Named) else x

        self.advance(call.statements)
        getattr(self.schedule, call.method)(*map(resolved, call.arguments))

    def complete(self, calls: Iterable[Call]) -> None:
        """Makes the calls, and lowers what is left of the definition."""
        for call in calls:
            self.apply(call)
        self.advance(len(self._fusion.statements))


class UserSchedule:
    """The calls so far, and a graph of symbolic sizes on which they have been made."""

    def __init__(self, fusion: Lowerable) -> None:
        self._fusion = fusion
        self.calls: tuple[Call, ...] = ()
        self._replay = Replay(fusion, Lowering(is_dry=True, assumes_equal_sizes=True), None)

    @property
    def draft(self) -> Replay:
        self._replay.advance(len(self._fusion.statements))
        return self._replay

    def record(self, method: str, *arguments: Any) -> None:
        call = Call(len(self._fusion.statements), method, arguments)
        try:
            self._replay.apply(call)
        except OverflowError:
            raise TypeError(f"{method}: a number among {arguments} is too large.") from None
        self.calls += (call,)

    def new_name(self, stem: str) -> str:
        taken, stem = set(self.draft.names()), stem[:40]
        names = (f"{stem}{count + 1 if count else ''}" for count in range(len(taken) + 1))
        return next(name for name in names if name not in taken)

    def describe(self, name: str) -> tuple[str, int, int, list[Any], list[Any]]:
        return self.draft.schedule.describe(self.draft.id_of(name))
