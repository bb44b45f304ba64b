"""Running a bundle. None of it imports PyTorch."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._arguments import is_tensor
from shapefuse._bundle.signature import Signature, assemble
from shapefuse._dtypes import DTYPES, NOT_IN_NUMPY
from shapefuse._jit.core import foreign

_CPU, _CUDA = 1, 2  # as DLPack numbers them


class _Result:
    """The library's memory, which NumPy or one importer of DLPack takes over."""

    def __init__(
        self, capsule: Any, address: int, cuda_index: int, code: int, sizes: Any, strides: Any
    ) -> None:
        self._capsule, self._cuda_index, dtype = capsule, cuda_index, DTYPES[code]
        self.suits_numpy = cuda_index < 0 and dtype not in NOT_IN_NUMPY
        if self.suits_numpy:
            self.__array_interface__ = {
                "version": 3,
                "data": (address, False),
                "typestr": np.dtype(dtype.name).str,
                "shape": sizes,
                "strides": tuple(stride * dtype.bytes for stride in strides),
            }

    def __dlpack__(self, **_options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self._cuda_index < 0 else (_CUDA, self._cuda_index)

    def like(self, example: Any) -> Any:
        convert = None if example is None else foreign.exporter(example)
        if is_tensor(example):
            convert = sys.modules["torch"].from_dlpack
        if self.suits_numpy:
            return convert(np.asarray(self)) if convert else np.asarray(self)
        if example is None:
            raise _C.DTypeError(
                "a result is bfloat16 or float8, which NumPy lacks. Pass PyTorch tensors, or "
                "export a function that converts it."
            )
        return convert(self) if convert else self


def _shared(x: Any, name: str) -> Any:
    """A number, a NumPy array, a tensor, or the capsule of another library's array on a GPU."""
    if isinstance(x, np.generic):
        return np.asarray(x)
    if foreign.is_foreign(x):
        return foreign.as_ndarray(x) if foreign.is_on_cpu(x) else x.__dlpack__(stream=1)
    if isinstance(x, np.ndarray | int | float) or is_tensor(x):
        return x
    raise _C.DTypeError(f"'{name}' is a {type(x).__name__}. Pass a NumPy or DLPack array.")


def _row_major(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x if x.flags.c_contiguous and x.flags.aligned else x.copy()
    return x.detach().resolve_neg().contiguous() if is_tensor(x) else x


class Model:
    """A loaded bundle. Call it as the original was called."""

    def __init__(self, bundle: _C.Bundle) -> None:
        notes, self.target, self._cuda_index, has_state = bundle.describe()
        ports, result_count = bundle.ports()
        self.device = "cpu" if self._cuda_index < 0 else f"cuda:{self._cuda_index}"
        self._bundle, self._names = bundle, [name for name, _ in ports]
        self._are_updated = bytes(is_updated for _, is_updated in ports)
        self._updated = [i for i, is_updated in enumerate(self._are_updated) if is_updated]
        self._signature = Signature(notes, self._names, result_count)
        self._turn = threading.Lock() if has_state else contextlib.nullcontext()
        self._stream = 0  # of the last call

    def __repr__(self) -> str:
        return f"<bundle({', '.join(self._signature.parameters)}) on {self.device}>"

    def reset(self) -> None:
        """Gives the state the values that it had at the export."""
        with self._turn:
            self._bundle.reset(self._stream)

    def _refuse_overlaps(self, given: list[Any]) -> None:
        arrays = [i for i, x in enumerate(given) if isinstance(x, np.ndarray) or is_tensor(x)]
        for a, b in _C.overlaps(tuple(given), tuple(arrays)):
            if a in self._updated or b in self._updated:
                raise _C.ArgumentError(
                    f"'{self._names[a]}' and '{self._names[b]}' share memory, and one is updated "
                    "in place. Pass a copy."
                )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        flat = self._signature.flatten(args, kwargs)
        given = list(map(_shared, flat, self._names))
        if self._updated:
            self._refuse_overlaps(given)
        others = [x for x in flat if is_tensor(x) or foreign.is_foreign(x)]
        on_gpu = [x for x in others if (x.is_cuda if is_tensor(x) else not foreign.is_on_cpu(x))]
        if on_gpu and self._cuda_index < 0:
            raise _C.DeviceError(
                "an argument is on a GPU, but the bundle runs on the CPU. Move it."
            )
        example = next(iter(on_gpu or others), None)
        follows_torch = bool(on_gpu) and all(map(is_tensor, on_gpu))
        stream = 0
        if follows_torch:
            stream = sys.modules["torch"].cuda.current_stream(self._cuda_index).cuda_stream
        arguments = list(map(_row_major, given))
        with self._turn:
            self._stream = stream
            waits = bool(on_gpu) and not follows_torch
            made = self._bundle.run(arguments, self._are_updated, stream, not on_gpu, waits)
        for i in self._updated:
            if is_tensor(given[i]):
                given[i].detach().copy_(arguments[i])  # which also counts the write
            elif given[i] is not arguments[i]:
                given[i][...] = arguments[i]
        results = [x if isinstance(x, int) else _Result(*x).like(example) for x in made]
        return assemble(self._signature.result, results)


def load(path: str | os.PathLike[str], device: Any = None) -> Model:
    """Maps a bundle that `sf.export` wrote. It needs neither PyTorch nor a compiler.

    `device` is "cpu", "cuda" or "cuda:N"; by default a GPU, if the bundle has kernels for it.
    A bundle holds machine code, so trust it as you would a shared library.
    """
    if device is None:
        return Model(_C.Bundle(os.fsencode(path)))
    named = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(device))
    if named is None:
        raise _C.DeviceError(f"{device!r} is no device. Pass 'cpu', 'cuda' or 'cuda:N'.")
    return Model(_C.Bundle(os.fsencode(path), -1 if named[0] == "cpu" else int(named[1] or 0)))
