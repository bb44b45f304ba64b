"""Standing in for one of PyTorch's private functions, while its compile lock is held."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def swapped(module: ModuleType, name: str, stand_in: Any) -> Iterator[None]:
    """Does nothing if this release has no such name. That costs traces, never answers."""
    usual = vars(module).get(name)
    if usual is not None:
        setattr(module, name, stand_in)
    try:
        yield
    finally:
        if usual is not None:
            setattr(module, name, usual)
