"""`fd.sched.kernel(n)`: the primitives that every schedule is a list of."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shapefuse.nvfuser._enums import MemoryType, ParallelType
from shapefuse.nvfuser._loops import (
    LOOP_TYPES,
    UserSchedule,
    loop_type_code,
    memory_type_code,
)

# An integer, or an expression over the extents n0, n1, ... and the CPU's `workers`.
Size = int | str


@dataclass(frozen=True)
class Loop:
    """A loop, which any number of stages may run in."""

    variable: str


@dataclass(frozen=True)
class Stage:
    """A store, a reduction or a cache: what has a nest of loops of its own."""

    variable: str


def _spelled(x: Any) -> str:
    if isinstance(x, Loop | Stage):
        return x.variable
    if isinstance(x, ParallelType):
        return f"ParallelType.{LOOP_TYPES[loop_type_code(x)].name}"
    if isinstance(x, MemoryType):
        return f"MemoryType.{('local', 'shared', 'global_')[memory_type_code(x)]}"
    if isinstance(x, str):
        return json.dumps(x)
    if isinstance(x, Iterable):
        return f"[{', '.join(map(_spelled, x))}]"
    return str(x if isinstance(x, bool) else operator.index(x))


class KernelSchedule:
    """One fused kernel's primitives. docs/scheduling.md describes each in full."""

    def __init__(self, schedule: UserSchedule, number: int) -> None:
        self._schedule, self._number = schedule, number

    def _record(self, name: str, *arguments: Any, results: int = 0) -> list[str]:
        made = [f"v{len(self._schedule.calls)}_{i}" for i in range(results)]
        call = f"k.{name}({', '.join(map(_spelled, arguments))})"
        line = f"{', '.join(made)} = {call}" if made else call
        self._schedule.record("read", f"k = fd.sched.kernel({_spelled(self._number)})\n{line}")
        return made

    def _loop(self, name: str, *arguments: Any) -> Loop:
        return Loop(*self._record(name, *arguments, results=1))

    def _stage(self, name: str, *arguments: Any) -> Stage:
        return Stage(*self._record(name, *arguments, results=1))

    def _halves(self, name: str, *arguments: Any) -> tuple[Loop, Loop]:
        outer, inner = self._record(name, *arguments, results=2)
        return Loop(outer), Loop(inner)

    def assume_machine(self, is_gpu: bool, index_bits: int = 64) -> None:
        self._record("assume_machine", is_gpu, index_bits)

    def assume_dimensions(self, outer: int, inner: int, reduces_inner: bool = False) -> None:
        """How many dimensions the axes join into, once they are in the order of memory."""
        self._record("assume_dimensions", outer, inner, reduces_inner)

    def assume_levels(self, kept: int, reduced: int, nested: int, inner: int) -> None:
        """The same for a kernel with a nested level. Level `inner`, from 0 to 2, comes last."""
        self._record("assume_levels", kept, reduced, nested, inner)

    def assume_vectors(
        self, lanes: int, divisible: Iterable[int] = (), is_long: bool = False
    ) -> None:
        """The width of vectors, the dimensions that it divides, and whether the last holds one."""
        self._record("assume_vectors", lanes, divisible, is_long)

    def assume_access(
        self,
        form: int,
        moves: Iterable[int],
        chained: Iterable[int] = (),
        contiguous: Iterable[int] = (),
        is_aligned: bool = False,
    ) -> None:
        """The dimensions whose stride may be other than 0, continues the next one's, and is 1."""
        self._record("assume_access", form, moves, chained, contiguous, is_aligned)

    def assume_bounded(self) -> None:
        """On a GPU, every index that is computed from positions fits 32 bits and is in range."""
        self._record("assume_bounded")

    def assume_neighbour(
        self, form: int, leader: int, is_before: bool, distance: int, window: int = 0
    ) -> None:
        """A load lies `distance` elements from another, which has that kind of window, or none."""
        self._record("assume_neighbour", form, leader, is_before, distance, window)

    def assume_repeat(self, form: int, donor: int, dimension: int) -> None:
        """A form is where another was one step earlier along a dimension."""
        self._record("assume_repeat", form, donor, dimension)

    def require(self, condition: str) -> None:
        """Assumes a condition on the extents."""
        self._record("require", condition)

    def specialize(self, dimension: int, extent: int) -> None:
        """Assumes an extent, and makes it a constant of the code."""
        self._record("specialize", dimension, str(operator.index(extent)))

    def refuse_other_calls(self) -> None:
        """A call that breaks an assumption raises, instead of being scheduled automatically."""
        self._record("refuse_other_calls")

    def dimension(self, number: int) -> Loop:
        return self._loop("dimension", number)

    def reduction(self, term: int) -> Stage:
        return self._stage("reduction", term)

    def store(self, number: int) -> Stage:
        return self._stage("store", number)

    def split(self, loop: Loop, factor: Size) -> tuple[Loop, Loop]:
        """n becomes ceil(n / factor) and factor."""
        return self._halves("split", loop, str(factor))

    def divide(self, loop: Loop, parts: Size) -> tuple[Loop, Loop]:
        """n becomes at most `parts`, and ceil(n / parts)."""
        return self._halves("divide", loop, str(parts))

    def fit(self, loop: Loop, least: int, most: int) -> Loop:
        """Assumes an extent from `least` to `most`, and gives a loop of the constant `most`."""
        return self._loop("fit", loop, least, most)

    def alias(self, loop: Loop) -> Loop:
        """A loop over the same range, which can have another parallel type."""
        return self._loop("alias", loop)

    def merge(self, loops: Iterable[Loop]) -> Loop:
        return self._loop("merge", loops)

    def flatten(self, half: Loop, inner: Loop) -> Loop:
        """Joins the inner half of a split with another loop, as a piece of their flat index."""
        return self._loop("flatten", half, inner)

    def peel(self, loop: Loop, anchor: int, phase: Iterable[Loop] = ()) -> Loop:
        """Shifts each row so that the vectors of form `anchor` are aligned."""
        return self._loop("peel", loop, anchor, phase)

    def parallelize(self, loop: Loop, parallel_type: ParallelType) -> None:
        self._record("parallelize", loop, parallel_type)

    def cluster(self, loop: Loop) -> None:
        """Binds a loop to the blocks of a cluster."""
        self._record("cluster", loop)

    def trim(self, loop: Loop) -> None:
        """Lets each of a GPU's threads leave a serial loop at the end of its data."""
        self._record("trim", loop)

    def batch(self, loop: Loop) -> None:
        """Makes a GPU's thread issue the plain loads of an unrolled loop before its other work."""
        self._record("batch", loop)

    def reverse(self, loop: Loop) -> None:
        """Makes a loop over blocks count down."""
        self._record("reverse", loop)

    def overlap(self, loop: Loop) -> None:
        """Keeps an unrolled run, or a block's threads, from passing the end of their split."""
        self._record("overlap", loop)

    def set_loops(self, stage: Stage, loops: Iterable[Loop]) -> None:
        self._record("set_loops", stage, loops)

    def transform_like(self, stage: Stage, reference: Stage) -> None:
        """Gives a stage those of the reference's loops that run over its own dimensions."""
        self._record("transform_like", stage, reference)

    def cache(self, term: int, memory: MemoryType, dimensions: Iterable[int]) -> Stage:
        """A stage from which every user of the term now reads it."""
        return self._stage("cache", term, memory, dimensions)

    def cache_store(self, store: Stage) -> Stage:
        """A stage that computes the store's values into shared memory."""
        return self._stage("cache_store", store)

    def compute_at(self, cache: Stage, position: int) -> None:
        """The cache holds one iteration of its first `position` loops."""
        self._record("compute_at", cache, position)

    def set_layout(self, cache: Stage, flattened: Loop) -> None:
        """Indexes a shared cache by a loop from `flatten`."""
        self._record("set_layout", cache, flattened)

    def pipeline(self, cache: Stage) -> None:
        """Fills a local cache of a load one iteration early."""
        self._record("pipeline", cache)

    def prefetch(
        self, stage: Stage, dimension: int, distance: Size, loads: bool = True, stores: bool = True
    ) -> None:
        """Asks for the memory that lies further along a dimension; on a GPU, of a cached load."""
        self._record("prefetch", stage, dimension, str(distance), loads, stores)

    def rfactor(self, reduction: Stage, left: Iterable[Loop], memory: MemoryType) -> Stage:
        """Leaves some reduced loops to a new stage; through global memory, in a later launch."""
        return self._stage("rfactor", reduction, left, memory)

    def keep_global(self, reduction: Stage) -> None:
        """Leaves a reduction's results where later launches can read them."""
        self._record("keep_global", reduction)

    def fold_softmax(self) -> None:
        """Finds each sum(exp(x - max(x))) in one pass with its maximum."""
        self._record("fold_softmax")

    def fold_variance(self) -> None:
        """Finds each sum((x - mean(x))^2) in one pass with its mean."""
        self._record("fold_variance")

    def launch_bounds(self, most_threads: int = 0, resident_threads: int = 0) -> None:
        """The most threads of a block, and how many a multiprocessor should hold."""
        self._record("launch_bounds", most_threads, resident_threads)

    def arrange(self) -> None:
        """Runs each stage just before its reader, and recomputes what a reader cannot reach."""
        self._record("arrange")

    def set_name(self, name: str) -> None:
        """What the kernel's name starts with."""
        self._record("set_name", name)

    def comment(self, line: str) -> None:
        """Heads the generated source with a comment."""
        self._record("comment", line)
