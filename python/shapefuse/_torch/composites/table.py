"""Entering composites in the table."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

COMPOSITES: dict[Any, Callable[..., Any]] = {}


def composes(op: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        COMPOSITES[op] = function
        return function

    return register
