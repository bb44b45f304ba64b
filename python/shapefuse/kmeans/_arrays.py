"""NumPy arrays and PyTorch tensors behind one small interface. PyTorch is imported on demand."""

import operator
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapefuse._arguments import is_tensor
from shapefuse._C import ArgumentError, DeviceError, DTypeError

Array = Any  # a NumPy array or a PyTorch tensor

FLOATS = ("float16", "bfloat16", "float32", "float64")


def dtype_name(dtype: Any) -> str:
    text = str(dtype)
    return (
        text.removeprefix("torch.") if text.startswith(("torch.", "bf")) else np.dtype(dtype).name
    )


def as_array(value: Any) -> Array:
    """The same values in a form that the library can read, copied only where they must be."""
    if is_tensor(value):
        if value.layout != sys.modules["torch"].strided:
            raise DTypeError("k-means takes dense tensors. Call to_dense() on a sparse one.")
        return value.detach().resolve_neg()
    array = np.asarray(value)
    if array.dtype.isnative and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="))


def as_floats(value: Any, name: str, *ranks: int) -> Array:
    array = as_array(value)
    if array.ndim not in ranks:
        shapes = " or ".join({2: "(N, D)", 3: "(B, N, D)"}[rank] for rank in ranks)
        raise ArgumentError(f"{name} has shape {tuple(array.shape)}. Pass {shapes}.")
    if dtype_name(array.dtype) not in FLOATS:
        raise DTypeError(f"{name} is {array.dtype}. Convert it to a float type.")
    if 0 in (*array.shape[:-2], array.shape[-1]):
        raise ArgumentError(f"{name} is empty, with shape {tuple(array.shape)}.")
    return array


def as_count(value: Any, name: str, least: int) -> int:
    if not hasattr(value, "__index__") or not least <= operator.index(value) < 1 << 63:
        raise ArgumentError(f"{name} is {value!r}. Pass an integer from {least} up.")
    return operator.index(value)


def to_numpy(array: Array) -> np.ndarray:
    if not is_tensor(array):
        return np.asarray(array)
    return (array.float() if dtype_name(array.dtype) == "bfloat16" else array).cpu().numpy()


def like(result: Array, given: Array) -> Array:
    """NumPy in gives NumPy out."""
    return result if is_tensor(given) else to_numpy(result)


def _torch_device(device: Any) -> Any:
    try:
        import torch
    except ImportError:
        raise DeviceError(f"device={device!r} needs PyTorch. Install it, or use the CPU.") from None
    found = torch.device(device)
    if found.type != "cpu" and not (found.type == "cuda" and torch.cuda.is_available()):
        raise DeviceError(f"there is no device {device!r} to run on. Use 'cpu' or a CUDA GPU.")
    if found.type == "cuda" and found.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return found


def best_device(device: Any, points: Array) -> Any:
    """`device`, or else the points' GPU, or else PyTorch's current GPU if it has one."""
    if device is not None or (is_tensor(points) and points.is_cuda):
        return device
    try:
        import torch
    except ImportError:
        return None
    return "cuda" if torch.cuda.is_available() else None


@dataclass(frozen=True)
class Place:
    """Where the work is done, and in which float type."""

    device: Any  # a torch.device, or None for NumPy
    dtype: str

    @staticmethod
    def of(points: Array, device: Any = None, dtype: Any = None) -> "Place":
        name = dtype_name(points.dtype if dtype is None else dtype)
        if name not in FLOATS:
            raise DTypeError(f"dtype is {name}. Pass one of {', '.join(FLOATS)}.")
        if is_tensor(points):
            return Place(points.device if device is None else _torch_device(device), name)
        if str(device) in ("None", "cpu") and name != "bfloat16":
            return Place(None, name)
        return Place(_torch_device("cpu" if device is None else device), name)

    @property
    def on_gpu(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def empty(self, shape: tuple[int, ...], dtype: str | None = None) -> Array:
        if self.device is None:
            return np.empty(shape, dtype or self.dtype)
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype or self.dtype), device=self.device)

    def move(self, array: Array, dtype: str | None = None) -> Array:
        """The array here, with whatever strides it has."""
        if self.device is None:
            with np.errstate(over="ignore"):  # the library reports what became infinite
                return to_numpy(array).astype(dtype or self.dtype, copy=False)
        torch = sys.modules["torch"]
        if not is_tensor(array):
            shareable = array.flags.writeable and min(array.strides, default=0) >= 0
            array = torch.from_numpy(array if shareable else array.copy())
        return array.to(self.device, getattr(torch, dtype or self.dtype))

    def pack(self, array: Array, dtype: str | None = None) -> Array:
        """The array here, and contiguous."""
        moved = self.move(array, dtype)
        return moved.contiguous() if is_tensor(moved) else np.ascontiguousarray(moved)

    def spare_bytes(self) -> int:
        """How much of a GPU's memory may hold points from the host."""
        if not self.on_gpu:
            return 0
        cuda = sys.modules["torch"].cuda
        cached = cuda.memory_reserved(self.device) - cuda.memory_allocated(self.device)
        return int(max(cuda.mem_get_info(self.device)[0], cached) // 2)
