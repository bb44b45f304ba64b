"""What a compiled graph does in Python around its call into C. Most graphs need none of it."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shapefuse import _C

Boxed = Callable[[list[Any]], Any]


@dataclass(frozen=True, eq=False)
class Foreign:
    """Something that kernels cannot hold, such as a complex tensor or one on another device. It
    passes from one library call to the next in a slot that belongs to the run."""

    slot: int


@dataclass
class Boundary:
    parameters: int
    slots: int = 0
    current: threading.local = field(default_factory=threading.local)  # .slots, during a run
    # A slot, and the argument that fills it.
    loads: dict[int, int] = field(default_factory=dict)
    # Numbers that are read from the arguments and passed after them.
    derived: list[Callable[[list[Any]], int]] = field(default_factory=list)
    # A position among the results, and its final value given what C returned and the slots.
    finishes: dict[int, Callable[[Any, list[Any]], Any]] = field(default_factory=dict)
    # A position among the results, and the slot or earlier position of what it shares memory with.
    aliases: dict[int, Foreign | int] = field(default_factory=dict)

    def new_foreign(self) -> Foreign:
        self.slots += 1
        return Foreign(self.slots - 1)

    def load(self, position: int) -> Foreign:
        """A slot that holds the argument at this position."""
        held = self.new_foreign()
        self.loads[held.slot] = position
        return held

    def derive(self, read: Callable[[list[Any]], int]) -> int:
        """Returns the position at which the number is passed."""
        self.derived.append(read)
        return self.parameters + len(self.derived) - 1

    def wrap(self, program: _C.Program) -> Boxed:
        """A function that takes its arguments in a list, and empties it."""
        current, slot_count, derived = self.current, self.slots, self.derived
        loads, finishes, aliases = self.loads.items(), self.finishes.items(), self.aliases.items()

        def run(arguments: list[Any]) -> list[Any]:
            slots: list[Any] = [None] * slot_count
            for slot, position in loads:
                slots[slot] = arguments[position]
            arguments.extend([read(arguments) for read in derived])
            outer, current.slots = getattr(current, "slots", None), slots
            try:
                results = list(program.consume(arguments))
            finally:
                current.slots = outer
            for position, finish in finishes:
                results[position] = finish(results[position], slots)
            for position, other in aliases:
                # Autograd sees a write to one through the other only if they share a version.
                alias = (
                    slots[other.slot] if isinstance(other, Foreign) else results[other]
                ).detach()
                alias.data, results[position] = results[position], alias
            return results

        needed = slot_count or derived or self.finishes or self.aliases
        boxed: Any = run if needed else functools.partial(program.consume)
        boxed._boxed_call, boxed.program = True, program
        return boxed
