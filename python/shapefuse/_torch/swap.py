"""Changing PyTorch's private functions for our compilations alone."""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def swapped(module: ModuleType, name: str, stand_in: Any) -> Iterator[None]:
    """For use under PyTorch's compile lock. Does nothing if this release has no such name, which
    costs traces, never answers."""
    usual = vars(module).get(name)
    if usual is not None:
        setattr(module, name, stand_in)
    try:
        yield
    finally:
        if usual is not None:
            setattr(module, name, usual)


def compiles_with(output: Any, backend: Callable[..., Any]) -> bool:
    """Whether the graph that the tracer is recording will go to `backend`."""
    wrapper = getattr(output, "compiler_fn", None)
    while wrapper is not None and wrapper is not backend:
        inner = getattr(wrapper, "_torchdynamo_orig_backend", None)
        wrapper = inner or getattr(wrapper, "compiler_fn", None)
    return wrapper is backend
