"""What must be caught among PyTorch's Python functions, before it becomes operators."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shapefuse._jit.core.aliasing import all_of
from shapefuse._jit.core.numbers import Scalar, scalar_in
from shapefuse._jit.core.trace import untraceable
from shapefuse._jit.core.views import View
from shapefuse._jit.torch import listed
from shapefuse._jit.torch.complexes import as_traced
from shapefuse._jit.torch.modes import Modes
from shapefuse._jit.torch.tensors import (
    FORMAT_RANKS,
    Tensors,
    TracedTensor,
    each,
    is_called_by_user,
    order_of,
    tensors_in,
)
from shapefuse._torch.stand_ins import STAND_INS

_OF_AUTOGRAD = {"requires_grad": False, "is_leaf": True, "grad_fn": None}  # without a gradient
_OF_THE_OBJECT = ("_base", "_is_view", "is_inference", "is_shared", "retains_grad")


class FunctionMode(TorchFunctionMode):
    """Catches what would read a tensor's memory, or use autograd, without any operator."""

    _REFUSED = (
        *("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage_offset"),
        *("backward", "grad", "register_hook", "retain_grad", "requires_grad_"),
    )

    def __init__(self, tensors: Tensors, modes: Modes) -> None:
        super().__init__()
        self._tensors, self._modes = tensors, modes

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._modes.require_no_autograd()
        if self._tensors.trace.state.lent:
            args, kwargs = self._with_run_time_sizes(args, kwargs)
        name = getattr(function, "__name__", "")
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else ""
        if (attribute or name) in _OF_THE_OBJECT and is_called_by_user():
            raise untraceable(f"Tensor.{attribute or name}", "an argument, or sf.compile")
        if attribute:
            if attribute == "data" and name == "__get__":
                return args[0].detach()
            if attribute in ("grad", "_version") or name == "__set__":
                raise untraceable(f"this use of Tensor.{attribute}", "an argument, or sf.compile")
            if attribute in _OF_AUTOGRAD and isinstance(args[0], TracedTensor):
                return self._ask_autograd(args[0].traced, attribute)
        if name == "is_contiguous":
            return self._is_contiguous(*args, **(kwargs or {}))
        if name == "stride":
            self._tensors.view(args[0]).guard_strides()
        if name == "__setitem__" and _is_lone_flag(args[1]):
            args = args[0][None], args[1][None], *args[2:]
        if name in ("__getitem__", "__setitem__"):
            args = (*_after_selects(args[0], _as_index(args[1])), *args[2:])
        if name == "tolist":
            return _as_list(args[0])
        if name == "requires_grad_" and self._has_flag(*args, **(kwargs or {})):
            return args[0]
        if name in self._REFUSED:
            raise untraceable(f"Tensor.{name}")
        if name in ("tensor", "as_tensor") and isinstance(scalar_in(args[0]), Scalar):
            return torch.full((), *args, **(kwargs or {}))
        if function in listed.CONSTRUCTORS and listed.lists_tensors(args, kwargs or {}):
            return listed.CONSTRUCTORS[function](*args, **(kwargs or {}))
        if kwargs and kwargs.get("out") is not None:  # eager is asked about the very operator
            return function(*args, **kwargs)
        return STAND_INS.get(function, function)(*args, **(kwargs or {}))

    def _with_run_time_sizes(self, *arguments: Any) -> Any:
        tensors = self._tensors

        def traced(x: Any) -> Any:
            if not tensors.trace.varies(x):
                return x
            return (
                as_traced(tensors, x) if x.is_complex() else tensors.wrap(tensors.view(x), x.device)
            )

        is_needed = any(map(tensors.trace.varies, tensors_in(arguments)))
        return each(traced, arguments) if is_needed else arguments

    def _ask_autograd(self, view: View, attribute: str) -> bool | None:
        self._tensors.guard_requires_grad()
        if view.tracked and attribute != "requires_grad":
            raise untraceable(f"Tensor.{attribute} of a tensor that needs a gradient")
        return bool(view.tracked) or _OF_AUTOGRAD[attribute]

    def _has_flag(self, x: torch.Tensor, requires_grad: bool = True) -> bool:
        return self._ask_autograd(self._tensors.view(x), "requires_grad") == requires_grad

    def _is_contiguous(self, x: torch.Tensor, memory_format: Any = None) -> bool:
        view = self._tensors.view(x)
        if memory_format is not None and FORMAT_RANKS.get(memory_format, view.rank) != view.rank:
            return False
        view.guard_strides()
        is_dense = all_of(view.density(order_of(memory_format, view.rank)))
        if memory_format not in FORMAT_RANKS:
            is_dense |= math.prod(view.shape) == 0
        return self._tensors.trace.builder.holds(is_dense)


def _is_lone_flag(key: Any) -> bool:
    """PyTorch would branch on a mask of rank 0."""
    return isinstance(key, torch.Tensor) and key.dtype is torch.bool and not key.dim()


def _as_index(x: Any) -> Any:
    """PyTorch would ask for the value of an integer tensor of rank 0."""
    if isinstance(x, tuple):
        return tuple(map(_as_index, x))
    if isinstance(x, slice):
        return slice(*map(_as_index, (x.start, x.stop, x.step)))
    is_number = (
        isinstance(x, torch.Tensor) and not x.dim() and x.dtype in (torch.int32, torch.int64)
    )
    return x.item() if is_number else x


def _axes_taken(part: Any) -> int:
    if isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return not (part is None or part is ... or isinstance(part, bool))


def _after_selects(x: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """Applies a key's run-time integers, whose values PyTorch would ask for."""
    parts = list(key) if isinstance(key, tuple) else [key]
    for i in reversed([i for i, part in enumerate(parts) if isinstance(part, torch.SymInt)]):
        is_from_end = any(part is ... for part in parts[:i])
        axis = (
            -sum(map(_axes_taken, parts[i:])) if is_from_end else sum(map(_axes_taken, parts[:i]))
        )
        x = x.select(axis, parts.pop(i))
        key = tuple(parts)
    return x, key


def _as_list(x: torch.Tensor) -> Any:
    return [_as_list(row) for row in x.unbind()] if x.dim() else x.item()
