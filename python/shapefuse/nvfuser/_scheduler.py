"""`fd.sched`: the calls that schedule many tensors, and the older spelling of the others."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from shapefuse import _C
from shapefuse.nvfuser._enums import DataType, ParallelType, SchedulerType
from shapefuse.nvfuser._fusion import Fusion
from shapefuse.nvfuser._handles import TensorView
from shapefuse.nvfuser._inspection import automatic_calls, schedule_text, scheduler_type
from shapefuse.nvfuser._loops import Named, loop_type_code
from shapefuse.nvfuser._primitives import KernelSchedule


@dataclass(frozen=True)
class HeuristicParams:
    """What an automatic scheduler chose."""

    scheduler_type: SchedulerType
    calls: str

    def __str__(self) -> str:
        return self.calls


def _method(name: str, **renamed: str) -> Callable[..., Any]:
    """The older module's `fd.sched.f(tensor, ...)`."""

    def call(self: Scheduler, arg: TensorView, *args: Any, **kwargs: Any) -> Any:
        self._named(arg)
        return getattr(arg, name)(*args, **{renamed.get(key, key): x for key, x in kwargs.items()})

    call.__doc__ = getattr(TensorView, name).__doc__
    return call


class Scheduler:
    """A selection of tensors that is empty stands for all. A `pos` of -1 is all of the loops."""

    def __init__(self, fusion: Callable[[], Fusion]) -> None:
        self._fusion = fusion

    def _named(self, tensor: Any) -> Named:
        return self._fusion().named(tensor)

    def _selection(self, tensors: Iterable[TensorView]) -> frozenset[Named]:
        return frozenset(map(self._named, tensors))

    def _record(self, method: str, *arguments: Any) -> None:
        self._fusion().schedule().record(method, *arguments)

    def kernel(self, number: int = 0) -> KernelSchedule:
        """The primitives of one fused kernel. They are numbered in the order in which they run."""
        return KernelSchedule(self._fusion().schedule(), number)

    def transform_like(
        self, reference_tv: TensorView, selected_tensors: Iterable[TensorView] = ()
    ) -> None:
        """Replays the reference's splits, merges and order on the axes that the others share."""
        self._record("transform_like", self._named(reference_tv), self._selection(selected_tensors))

    def parallelize_like(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        selected_tensors: Iterable[TensorView] = (),
        selected_parallel_types: Iterable[ParallelType] = (),
        propagate_padding: bool = True,
    ) -> None:
        """Copies the parallel types of the reference's first `pos` loops."""
        types = sum({1 << loop_type_code(each) for each in selected_parallel_types})
        selection = self._selection(selected_tensors)
        self._record("parallelize_like", self._named(reference_tv), pos, selection, types)

    def inline_most(self, selected_tensors: Iterable[TensorView] = ()) -> None:
        """Shares as many loops as is legal, but no vector and no unrolled loop."""
        self._record("inline_most", self._selection(selected_tensors))

    def inline_at(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        best_effort: bool = False,
        selected_tensors: Iterable[TensorView] = (),
    ) -> None:
        """Shares the reference's first `pos` loops."""
        selection = self._selection(selected_tensors)
        self._record("inline_at", self._named(reference_tv), pos, best_effort, selection)

    split = _method("split", dim="axis")
    reorder = _method("reorder")
    rfactor = reduction_factor = _method("rfactor", dims="axes")
    cache_after = _method("cache_after")
    cache_before = _method("cache_before")
    set_memory_type = _method("set_memory_type")
    compute_at = _method("compute_at")
    to_string = _method("to_string")

    def merge(self, arg: TensorView, dim: int) -> None:
        """Merges loops `dim` and `dim + 1`."""
        self._named(arg)
        arg.merge(dim, len(arg.get_loop_domain()) if dim == -1 else dim + 1)

    def parallelize(self, arg: TensorView, axis: int, parallel_type: ParallelType) -> None:
        self._record("parallelize", self._named(arg), axis, loop_type_code(parallel_type))

    def is_reduction(self, arg: TensorView) -> bool:
        return any(axis.is_reduction() for axis in arg.get_loop_domain())

    def tensor(self, name: str) -> TensorView:
        """The tensor that `repr` and errors call by this name."""
        fusion = self._fusion()
        known = (val for val in fusion.vals() if isinstance(val, TensorView) and repr(val) == name)
        axes = fusion.schedule().describe(name)[3]
        rank = sum(not is_reduction for _, _, _, is_reduction, _ in axes)
        return next(known, TensorView(fusion, name, DataType.Null, rank))

    def tensors(self) -> list[TensorView]:
        """All but the inputs, with the caches and the reductions inside operators."""
        inputs = set(map(repr, self._fusion().inputs()))
        names = self._fusion().schedule().draft.names()
        return [self.tensor(name) for name in names if name not in inputs]

    def user_schedule_ir(self) -> str:
        """Validates the schedule, and returns its primitives or every tensor's resolved loops."""
        return schedule_text(self._fusion())

    def automatic(self, inputs: Sequence[Any]) -> str:
        """The source of `nvfuser_schedule(fd)`, which records the primitives of the automatic
        schedule for these inputs. It needs the names ParallelType and MemoryType."""
        return as_function(automatic_calls(self._fusion(), inputs))

    def _problem(self, arguments: Sequence[Any], count: int) -> Sequence[Any]:
        """The older module passes neither the fusion nor the inputs."""
        fusion = self._fusion() if len(arguments) == count else arguments[0]
        full = arguments if len(arguments) != count else [fusion, *arguments, fusion.examples]
        if len(full) != count + 2 or not isinstance(fusion, Fusion) or full[-1] is None:
            raise TypeError("pass the fusion first and the inputs last.")
        return full

    def find_compatible_schedulers(self, *arguments: Any) -> list[SchedulerType]:
        """`(fusion, inputs)`. There is one, or none if the fusion is more than one kernel."""
        found = scheduler_type(*self._problem(arguments, 0))[0]
        return [] if found is SchedulerType.none else [found]

    def can_schedule(self, *arguments: Any) -> tuple[bool, str]:
        """`(fusion, scheduler_type, inputs)`. Returns the answer, and the reason for a no."""
        fusion, wanted, inputs = self._problem(arguments, 1)
        found, reason = scheduler_type(fusion, inputs)
        if found is wanted and found is not SchedulerType.none:
            return True, ""
        return False, reason or f"these inputs call for {found}, not {wanted}."

    def compute_heuristics(self, *arguments: Any) -> HeuristicParams:
        """`(fusion, scheduler_type, inputs)`."""
        fusion, wanted, inputs = self._problem(arguments, 1)
        can, reason = self.can_schedule(fusion, wanted, inputs)
        if not can:
            raise _C.ScheduleError(f"{wanted} cannot schedule this fusion: {reason}")
        return HeuristicParams(wanted, as_function(automatic_calls(fusion, inputs)))

    def schedule(self, *arguments: Any) -> HeuristicParams:
        """`(fusion, scheduler_type, inputs)`. Makes the automatic schedule's calls."""
        fusion, _, inputs = self._problem(arguments, 1)
        chosen = self.compute_heuristics(*arguments)
        fusion.schedule().record("read", automatic_calls(fusion, inputs))
        return chosen


def as_function(calls: str) -> str:
    return "def nvfuser_schedule(fd):\n" + textwrap.indent(calls or "pass\n", "    ")
