"""Writes the kernels that the workloads get, so that two commits can be compared with `diff -r`.

    python sources.py FOLDER [--only softmax] [--targets gpu cpu]

Each cell has a file with the class, the launch sizes and the source of its kernels, without the
prelude. The GPU is an emulated H100. No kernel is built, and the inputs' memory is never touched.
"""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from kernels import CPU_ROW_DIVISOR
from workloads import WORKLOADS, Shape, Workload

import shapefuse as sf
from shapefuse._explain import Report

TARGETS = {"gpu": "cuda-emulated", "cpu": "auto"}


def empty_inputs(workload: Workload, shape: Shape, target: str) -> tuple[Any, ...]:
    if target == "cpu":
        shape = (max(2, shape[0] // CPU_ROW_DIVISOR), *shape[1:])
    dtype = torch.float32 if target == "cpu" else torch.bfloat16
    return workload.inputs(lambda *size: torch.empty(size, dtype=dtype), *shape)


def report_without_running(fn: Callable[..., Any], args: tuple[Any, ...]) -> Report:
    """A program reports before it runs, and its run then ends at the compiler that always fails."""
    programs: list[object] = []
    previous = sf._C.record_reports(programs)
    with contextlib.suppress(sf.Error):
        fn(*args)
    sf._C.record_reports(previous)
    if not programs:
        fn(*args)  # raises whatever came before the report
    return Report("", programs, [])


def text_of(report: Report) -> str:
    launches = [
        f"// {k.name}: {k.variant}; {k.grid} blocks of {k.threads} threads\n"
        for k in report.kernels
    ]
    return "".join([*launches, *dict.fromkeys(kernel.source for kernel in report.kernels)])


def write_cells(folder: Path, name: str, target: str) -> None:
    workload = WORKLOADS[name]
    os.environ["SHAPEFUSE_TARGET"] = TARGETS[target]
    torch.compiler.reset()
    fn = torch.compile(workload.fn, backend="shapefuse", dynamic=True, fullgraph=True)
    (folder / target).mkdir(parents=True, exist_ok=True)
    for shape in workload.shapes:
        report = report_without_running(fn, empty_inputs(workload, shape, target))
        (folder / target / f"{name}-{'x'.join(map(str, shape))}.c").write_text(text_of(report))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(
            SHAPEFUSE_CACHE_DIR=cache, SHAPEFUSE_CC="false", SHAPEFUSE_EMULATED_PROCESSORS="132"
        )
        for target in options.targets:
            for name in options.only:
                write_cells(options.folder, name, target)


if __name__ == "__main__":
    main()
