"""Python's `min` and `max`, which return one of their operands as it is.

PyTorch's tracer promotes the two, passes NaN on, and shares a tie's gradient. Where that could
show, the comparison is traced as a branch: a guard on numbers, and a graph break on data.
Where no break is allowed, it is a choice between two values of one type.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import SymNodeVariable, VariableTracker

from shapefuse._torch import patches, wrappers
from shapefuse._torch.sizes import SYMBOLIC


def _branch(a: Any, b: Any, is_max: bool) -> Any:
    return b if (b > a if is_max else b < a) else a


def _select(a: Any, b: Any, is_max: bool) -> Any:
    return torch.where(b > a if is_max else b < a, b, a)


def _holds(x: Any, other: Any) -> bool:
    """Whether a tensor like x can stand for either."""
    if not x.is_tensor() or x.python_type() not in (torch.Tensor, torch.nn.Parameter):
        return False
    tensor = x.as_proxy().node.meta["example_value"]
    if other.is_tensor():
        alike = x.dtype is other.dtype and x.ndim == other.ndim
    else:
        alike = x.dtype in (torch.float32, torch.float64) or other.python_type() is int
    return bool(alike and tensor.numel() == 1)


def _is_symbolic(x: Any) -> bool:
    return isinstance(x, SymNodeVariable) and isinstance(x.sym_num, SYMBOLIC)


def _spelling(tracer: Any, a: Any, b: Any) -> Callable[..., Any] | None:
    if any(hasattr(x, "raw_value") for x in (a, b)):  # a number that is traced as a tensor
        return None
    may_break = wrappers.may_break(tracer)
    if hasattr(a, "dtype") or hasattr(b, "dtype"):
        return _select if not may_break and (_holds(a, b) or _holds(b, a)) else _branch
    hints = [x.sym_num.node.hint for x in (a, b) if _is_symbolic(x)]
    is_mixed = hints and a.python_type() is not b.python_type()
    return _branch if is_mixed and (may_break or None not in hints) else None


def _as_in_python(usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def extreme(self: Any, tx: Any, a: Any, b: Any) -> Any:
        is_ours = a is not None and b is not None and wrappers.is_tracing_for_us()
        spelling = _spelling(tx, a.realize(), b.realize()) if is_ours else None
        if spelling is None:
            return usual(self, tx, a, b)
        function, is_max = (VariableTracker.build(tx, x) for x in (spelling, self.fn is max))
        return tx.inline_user_function_return(function, [a, b, is_max], {})

    return extreme


def record_extremes() -> None:
    patches.install("torch._dynamo.variables:BuiltinVariable._call_min_max_binary", _as_in_python)
