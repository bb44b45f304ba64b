"""Looking at a definition's kernels and schedules without running it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from shapefuse import _C
from shapefuse._explain import Report, Step
from shapefuse.nvfuser._enums import SchedulerType
from shapefuse.nvfuser._executable import Device, Executable, add_outputs, choose_device, flattened
from shapefuse.nvfuser._fusion import Fusion
from shapefuse.nvfuser._items import Lowering
from shapefuse.nvfuser._loops import Call, Replay

# Small enough for two or three axes of threads, and a multiple of the usual vectors.
_MADE_UP_SIZES = (16, 8)
_NO_SEED = (0, 0)


def report(executable: Executable, inputs: list[Any]) -> Report:
    reports: list[object] = []
    before = _C.record_reports(reports)
    try:
        _C.report_without_running(executable.program, executable.arguments(inputs, _NO_SEED))
    finally:
        _C.record_reports(before)
    return Report("nvfuser_fusion", reports, [])


def kernel_source(executable: Executable, inputs: list[Any]) -> str:
    """The launches of one variant share a source."""
    return "\n".join(dict.fromkeys(kernel.source for kernel in report(executable, inputs).kernels))


def compiled(
    fusion: Fusion, inputs: Sequence[Any], calls: Sequence[Call] | None, device: Device = None
) -> tuple[Executable, list[Any]]:
    fusion.require_outputs()
    flat = flattened(inputs)
    return Executable(fusion, choose_device(flat, device), flat, calls), flat


def _made_up_inputs(fusion: Fusion) -> Iterator[list[Any]]:
    """Guesses: every size that is left open gets one value."""
    device = fusion.last_device or choose_device([], None)
    shapes = (getattr(described, "shape", ()) for _, described in fusion.declared)
    for size in (*_MADE_UP_SIZES, *{size for shape in shapes for size in shape if size > 1}):
        yield [described.made_up(size, device) for _, described in fusion.declared]


class InspectableFusion(Fusion):
    """The `Fusion` that users get, which can also compile itself to show its kernels."""

    def print_kernel(self, inputs: Sequence[Any] | None = None) -> str:
        """Returns the source of the kernels that `manual_execute` would run. Without inputs, it is
        that for small, aligned ones on the device of the last run."""
        calls = self.schedule().calls
        if inputs is not None:
            return kernel_source(*compiled(self, inputs, calls))
        errors = []
        for guess in _made_up_inputs(self):
            try:
                return kernel_source(*compiled(self, guess, calls))
            except (_C.ShapeError, _C.ScheduleError) as error:
                errors.append(error)
        first = errors[0]
        raise type(first)(f"{first} Any sizes here were made up: pass print_kernel the inputs.")


def schedule_text(fusion: Fusion) -> str:
    lowering = Lowering(is_dry=True, assumes_equal_sizes=True)
    replay = Replay(fusion, lowering, None)
    replay.complete(fusion.schedule().calls)
    add_outputs(fusion, lowering, replay.items)
    return replay.schedule.text()


def _automatic_steps(fusion: Fusion, inputs: Sequence[Any], device: Device = None) -> list[Step]:
    return report(*compiled(fusion, inputs, (), device)).steps


def automatic_calls(fusion: Fusion, inputs: Sequence[Any], device: Device = None) -> str:
    """The primitives of each kernel that `manual_execute` would run if it had no schedule."""
    steps = _automatic_steps(fusion, inputs, device)
    return "".join(step.kernels[0].schedule for step in steps if step.kernels)


def scheduler_type(fusion: Fusion, inputs: Sequence[Any]) -> tuple[SchedulerType, str]:
    """The one that takes the whole fusion, or else `none` and the reason."""
    steps = _automatic_steps(fusion, inputs)
    # A matmul has no primitives, whether it is called or generated.
    if not any(kernel.schedule for step in steps for kernel in step.kernels):
        has_work = any(step.kind == "call" or step.kernels for step in steps)
        return SchedulerType.expr_eval if has_work else SchedulerType.no_op, ""
    if len(steps) > 1:
        return SchedulerType.none, f"the program has {len(steps)} steps, and not one kernel."
    return SchedulerType[steps[0].kernels[0].schedule.split()[1]], ""
