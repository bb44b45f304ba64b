"""Entering stand-ins in the table.

A stand-in returns None for arguments that it leaves to PyTorch, the wrong ones among them.
"""

import inspect
from collections.abc import Callable
from typing import Any

REDUCTIONS = ("none", "mean", "sum")  # in the order of PyTorch's codes

STAND_INS: dict[Any, Callable[..., Any]] = {}


def stands_in_for(
    *originals: Any, table: dict[Any, Callable[..., Any]] = STAND_INS
) -> Callable[[Callable[..., Any]], None]:
    def register(rewritten: Callable[..., Any]) -> None:
        for original in originals:
            table[original] = _before(original, rewritten)

    return register


def _before(original: Any, rewritten: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(rewritten)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)
        made = rewritten(*args, **kwargs)
        return original(*args, **kwargs) if made is None else made

    stand_in.__name__ = original.__name__.partition(".")[0]  # which names it in a graph
    return stand_in
