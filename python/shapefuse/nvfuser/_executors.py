"""The programs that a definition has been compiled to."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from shapefuse import _C
from shapefuse.nvfuser._executable import Device, Executable, choose_device, flattened
from shapefuse.nvfuser._fusion import Fusion
from shapefuse.nvfuser._inspection import automatic_calls, compiled, kernel_source, report
from shapefuse.nvfuser._loops import Call
from shapefuse.nvfuser._scheduler import as_function


class FusionExecutorCache:
    """A program for each device, and for each way in which the inputs broadcast."""

    def __init__(self, fusion: Fusion, calls: Sequence[Call] | None = None) -> None:
        self._fusion, self.calls = fusion, calls
        self._executables: dict[tuple[torch.device, str | None], list[Executable]] = {}

    def fusion(self) -> Fusion:
        return self._fusion

    def execute(self, inputs: Sequence[Any], device: Device = None) -> list[torch.Tensor]:
        flat = flattened(inputs)
        return self.run(flat, choose_device(flat, device))

    def run(
        self, inputs: list[Any], device: torch.device, seed: tuple[int, int] | None = None
    ) -> list[torch.Tensor]:
        key = (device, os.environ.get("SHAPEFUSE_TARGET"))
        for executable in self._executables.get(key, ()):
            try:
                return executable.run(inputs, seed)
            except (_C.GuardError, _C.ShapeError):
                continue  # these inputs broadcast otherwise, or fail below as they would have first
        executable = Executable(self._fusion, device, inputs, self.calls)
        outputs = executable.run(inputs, seed)
        executable.count()
        self._executables.setdefault(key, []).append(executable)
        self._fusion.last_device = device
        return outputs

    def is_compiled(self, inputs: Sequence[Any] | None = None, device: Device = None) -> bool:
        """Whether a program that accepts these inputs, or any at all, has run."""
        if inputs is None:
            return bool(self._executables)
        flat = flattened(inputs)
        key = (choose_device(flat, device), os.environ.get("SHAPEFUSE_TARGET"))
        for executable in self._executables.get(key, ()):
            try:
                return report(executable, flat) is not None
            except (_C.GuardError, _C.ShapeError):
                continue
        return False

    def get_cuda_kernel(self, inputs: Sequence[Any], device: Device = None) -> str:
        """The source of the kernels that these inputs run: C, if they run on the CPU."""
        return kernel_source(*compiled(self._fusion, inputs, self.calls, device))

    def get_scheduled_ir(self, inputs: Sequence[Any], device: Device = None) -> str:
        """The automatic schedule of each kernel, as the calls that record it."""
        return as_function(automatic_calls(self._fusion, inputs, device))
