"""`sf.explain`, which picks a front end for a function that is not compiled yet."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shapefuse import _C
from shapefuse._compile import compile
from shapefuse._explain import Report, name_of, report_on
from shapefuse._jit import jit


def _is_compiled(function: Any) -> bool:
    entry = getattr(function, "forward", function)
    code = getattr(entry, "__code__", None)
    return (
        hasattr(entry, "_torchdynamo_orig_callable")
        or getattr(function, "_compiled_call_impl", None) is not None
        or type(function).__module__.startswith("shapefuse.")
        or (code is not None and Path(code.co_filename).is_relative_to(Path(__file__).parent))
    )


def _holds_torch(held: Any) -> bool:
    if isinstance(held, list | tuple | dict):
        return any(map(_holds_torch, held.values() if isinstance(held, dict) else held))
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(held, torch.Tensor | torch.nn.Module)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls a function or module once, and reports on every compiled program that the call runs.

    One that is not compiled yet goes through `sf.compile` if it is given PyTorch tensors, and
    through `sf.jit` otherwise.
    """
    if not callable(function):
        raise _C.ArgumentError(
            f"sf.explain takes a function and its arguments, not a {type(function).__name__}."
        )
    name = name_of(function)
    if not _is_compiled(function):
        function = compile(function) if _holds_torch((function, args, kwargs)) else jit(function)
    return report_on(function, name, args, kwargs)
