"""A module under `sf.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


class JitModule(torch.nn.Module):
    """It shares the parameters, buffers and children of the original,
    under the same names, and passes other attributes on to it."""

    def __init__(self, module: torch.nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        own = vars(self)
        for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            own[name] = vars(module)[name]
        del own["training"]
        # Dynamo would take the function itself for a method.
        own.update(original=module, jitted=forward, forward=functools.partial(forward))

    def __getattr__(self, name: str) -> Any:
        if "original" not in vars(self):
            raise AttributeError(name)
        return getattr(self.jitted if name in ("precompile", "explain") else self.original, name)

    def train(self, mode: bool = True) -> JitModule:
        self.original.train(mode)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)
