"""PyTorch as the library that a program's tensors come from."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shapefuse import _C
from shapefuse._builder import Builder
from shapefuse._dtypes import DTYPES, DType
from shapefuse._torch.products import LIBRARY

Sizes = tuple[int, ...]

TORCH_DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, dtype.name) for dtype in DTYPES)
OUR_DTYPES: dict[torch.dtype, DType] = dict(zip(TORCH_DTYPES, DTYPES, strict=True))


@dataclass(frozen=True)
class Place:
    """The one device on which a graph's kernels run."""

    device: torch.device

    def holds(self, x: Any) -> bool:
        """Whether x is a tensor that those kernels can read."""
        return isinstance(x, torch.Tensor) and x.device == self.device and _is_plain(x)

    def is_host_scalar(self, x: Any) -> bool:
        """A rank-0 CPU tensor in a GPU graph: eager lets those mix with GPU tensors."""
        elsewhere = isinstance(x, torch.Tensor) and x.device.type == "cpu" != self.device.type
        return elsewhere and x.dim() == 0 and _is_plain(x)


def _is_plain(x: torch.Tensor) -> bool:
    usual = x.layout is torch.strided and not x.is_nested
    return usual and x.dtype in OUR_DTYPES and x.dim() <= _C.MAX_RANK


def _shortcut(name: str) -> Any:
    """One of PyTorch's own ways round the dispatcher, or None."""
    return getattr(torch._C._dynamo.guards, name, None)


def _allocator(device: torch.device) -> Callable[[Sizes, Sizes, torch.dtype], torch.Tensor]:
    def anywhere(sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    on_current = _shortcut(f"_empty_strided_{device.type}")
    if on_current is None or device.type == "cpu" or torch.cuda.device_count() == 1:
        return on_current or anywhere
    current_index, index = torch._C._cuda_getDevice, device.index

    def allocate(sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        return (on_current if current_index() == index else anywhere)(sizes, strides, dtype)

    return allocate


def _view_as(
    base: torch.Tensor, sizes: Sizes, strides: Sizes, byte_offset: int, dtype: torch.dtype
) -> torch.Tensor:
    offset = (base.storage_offset() * base.itemsize + byte_offset) // dtype.itemsize
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, sizes, strides)


def _view(base: torch.Tensor, sizes: Sizes, strides: Sizes, offset: int) -> torch.Tensor:
    return _view_as(base, sizes, strides, offset * base.itemsize, base.dtype)


_window: Callable[..., torch.Tensor] = _shortcut("_reinterpret_tensor") or _view


def _quick_view_as(
    base: torch.Tensor, sizes: Sizes, strides: Sizes, byte_offset: int, dtype: torch.dtype
) -> torch.Tensor:
    """Serves the operands that lie in a workspace in a third of the time."""
    try:
        typed = base.view(dtype)
    except RuntimeError:
        return _view_as(base, sizes, strides, byte_offset, dtype)
    return _window(typed, sizes, strides, byte_offset // dtype.itemsize)


@functools.cache
def framework(device: torch.device) -> _C.Framework:
    """For the CPU, or a CUDA device with its index."""
    return _C.Framework(
        cuda_index=device.index if device.type == "cuda" else -1,
        tensor_type=torch.Tensor,
        dtypes=TORCH_DTYPES,
        allocate=_allocator(device),
        view=_window,
        view_as=_quick_view_as,
        copy=torch.Tensor.copy_,
        address=torch.Tensor.data_ptr,
    )


def new_builder(device: torch.device, kind: type[Builder] = Builder) -> Builder:
    """An empty graph that follows PyTorch's default dtype and draws from its generator."""

    def draw_seeds(count: int) -> torch.Tensor:
        return torch.randint(-(1 << 63), (1 << 63) - 1, (count,), device=device)

    return kind(
        _C.ShapeEnv(),
        on_gpu=device.type == "cuda",
        default_float=OUR_DTYPES[torch.get_default_dtype()],
        draw_seeds=draw_seeds,
        library=LIBRARY,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
