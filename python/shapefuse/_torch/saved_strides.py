"""Hooks on saved tensors, such as `save_on_cpu`, may give them back in another layout."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Held = tuple[Any, torch.Size | None, tuple[int, ...]]  # with its shape and strides, if it has any


def _pack(pack: Callable[[Tensor], Any], x: Tensor) -> Held:
    is_plain = x.layout is torch.strided and not x.is_nested
    return (pack(x), x.shape, x.stride()) if is_plain else (pack(x), None, ())


def _unpack(unpack: Callable[[Any], Tensor], held: Held) -> Tensor:
    x, (shape, strides) = unpack(held[0]), held[1:]
    if shape is None or x.shape != shape or x.stride() == strides:
        return x
    once = x[tuple(slice(None if stride else 1) for stride in strides)]
    return x.new_empty_strided(once.shape, strides).copy_(once).expand(x.shape)


def keeping_saved_strides(run: Callable[..., Any]) -> Callable[..., Any]:
    """For a forward whose backward counts on the strides of what it saves."""
    current_hooks = torch._C._autograd._top_saved_tensors_default_hooks

    def run_under_hooks(*arguments: Any) -> Any:
        if (hooks := current_hooks(False)) is None:
            return run(*arguments)
        pack, unpack = functools.partial(_pack, hooks[0]), functools.partial(_unpack, hooks[1])
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return run(*arguments)

    return run_under_hooks
