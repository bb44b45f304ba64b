"""Tensors made from lists of tensors, whose values PyTorch would read with no operator."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shapefuse._jit.core.trace import untraceable
from shapefuse._jit.torch.tensors import leaves_in, tensors_in


def lists_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return any(isinstance(x, list | tuple) and tensors_in(x) for x in (*args, *kwargs.values()))


def _element(x: Any, dtype: Any = None, device: Any = "cpu") -> Tensor:
    if isinstance(x, Tensor):
        return x.detach().reshape(()).to(device, dtype)
    return torch.full((), x, dtype=dtype, device=device)


def _tensor(data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    if options.get("requires_grad") or options.get("pin_memory"):
        raise untraceable("requires_grad or pin_memory for a list of tensors")
    device = device or torch.get_default_device()
    dtypes = ((x if isinstance(x, Tensor) else _element(x)).dtype for x in leaves_in(data))
    dtype = dtype or functools.reduce(torch.promote_types, dtypes)
    if isinstance(data, list | tuple):
        return torch.stack([_tensor(x, dtype, device) for x in data])
    return _element(data, dtype, device)


def _new_tensor(x: Tensor, data: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
    return _tensor(data, dtype or x.dtype, device or x.device, **rest)


CONSTRUCTORS: dict[Any, Callable[..., Tensor]] = {
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
    torch.asarray: lambda obj, **options: _tensor(obj, **options),
    Tensor.new_tensor: _new_tensor,
    Tensor.new: _new_tensor,
}


def refuse_tensor_class(function: Any, arguments: Sequence[Any]) -> None:
    """Such as `torch.FloatTensor`, whose calls no mode sees."""
    is_class = function is Tensor or any(function is each for each in torch._tensor_classes)
    if is_class and lists_tensors(arguments, {}):
        raise untraceable("a tensor class called on a list of tensors", "torch.tensor")
