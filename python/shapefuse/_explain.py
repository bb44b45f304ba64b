"""The report that `sf.explain` returns."""

import contextlib
import html
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shapefuse import _C, _log

_STEP_KINDS = ("kernels", "call", "fallback", "read")


@dataclass(frozen=True)
class Kernel:
    """One launch. A figure that depends on the arguments' elements is None."""

    sizes: Mapping[str, int | None] = field(repr=False, hash=False)  # for grid_expression
    name: str
    variant: str
    source: str = field(repr=False)
    grid: int | None
    grid_expression: str
    threads: int
    bytes_read: int | None
    bytes_written: int | None
    schedule: str = field(repr=False)  # the primitives of its step


@dataclass(frozen=True)
class Step:
    """A fused group ("kernels"), a library "call", a "fallback", or the "read" of a value."""

    kind: str
    operators: tuple[str, ...]
    unfused: str | None
    kernels: tuple[Kernel, ...]
    choice: str | None  # of a matmul: whether it is generated, and why


def _steps_of(program: object) -> Iterator[Step]:
    pairs, steps = _C.report_steps(program, _log.fallback_names)
    sizes = dict(pairs)
    for kind, names, unfused, launches, choice in steps:
        kernels = tuple(Kernel(sizes, *launch) for launch in launches)
        yield Step(_STEP_KINDS[kind], tuple(names), unfused, kernels, choice)


class Report:
    """What one call ran. Print it, `save` it as a page, or leave it last in a notebook's cell."""

    def __init__(self, title: str, programs: Sequence[object], notes: Sequence[str]) -> None:
        self._title, self._programs = title, tuple(programs)
        self.notes = tuple(notes)
        self.steps = [step for program in programs for step in _steps_of(program)]
        self.kernels = [kernel for step in self.steps for kernel in step.kernels]

    def text(self, sources: bool = False) -> str:
        return _C.render_reports(self._title, self._programs, self.notes, False, sources)

    def html(self) -> str:
        """A whole page that needs no other file."""
        return _C.render_reports(self._title, self._programs, self.notes, True, True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the HTML page."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def __repr__(self) -> str:
        return self.text().rstrip("\n")

    def _repr_html_(self) -> str:
        # The frame keeps the two styles apart. Its links would otherwise lead to the notebook.
        page = html.escape(self.html().replace("<head>", "<head><base href=about:srcdoc>", 1))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:640px;border:0"></iframe>'


def name_of(function: Any) -> str:
    function = getattr(function, "_orig_mod", function)
    return getattr(function, "__name__", type(function).__name__)


def report_on(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Report:
    """Calls a compiled function once."""
    programs: list[object] = []
    start = _log.next_serial()
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):  # so that a backward pass runs on this thread
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(_C.record_reports, _C.record_reports(programs))
        function(*args, **kwargs)
    traces = list(_log.recent_traces)
    return Report(
        name, programs, [t.line for t in traces if t.serial > start or t.function == name]
    )
