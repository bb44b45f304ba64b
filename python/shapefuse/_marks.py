"""What a caller declares about sizes: marks on an array's axes, and checks."""

import inspect
import operator
import sys
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from shapefuse import _C
from shapefuse._arguments import is_tensor

Kind = Literal["static", "dynamic", "unbacked"]
_RISING_PRECEDENCE = ("static", "dynamic", "unbacked")


class Mark(NamedTuple):
    kind: Kind
    min: int | None = None
    max: int | None = None
    hint_override: int | None = None
    shape_id: Hashable = None

    def allows(self, size: int) -> bool:
        return (self.min or 0) <= size and (self.max is None or size <= self.max)


# The marks on each axis, by the id of a live array: NumPy's arrays take no attributes.
MARKED: dict[int, dict[int, Mark]] = {}


def broken_mark(sized: Iterable[tuple[str, int, int, Mark]]) -> str | None:
    """Given each marked axis as (input, axis, size, mark), describes the first fault."""
    shared: dict[Hashable, tuple[str, int, int]] = {}
    for name, axis, size, mark in sized:
        fault = None
        if mark.min is not None and size < mark.min:
            fault = f"it was marked with min={mark.min}. Pass a larger one, or lower the bound"
        elif mark.max is not None and size > mark.max:
            fault = f"it was marked with max={mark.max}. Pass a smaller one, or raise the bound"
        elif mark.shape_id is not None:
            other, other_axis, expected = shared.setdefault(mark.shape_id, (name, axis, size))
            if size != expected:
                fault = (
                    f"it shares shape_id={mark.shape_id!r} with axis {other_axis} of '{other}', "
                    f"which has size {expected}. Pass equal sizes, or use different ids"
                )
        if fault:
            return f"input '{name}' has size {size} on axis {axis}, but {fault}."
    return None


def _mark(x: Any, dim: int | Sequence[int] | None, mark: Mark) -> None:
    if not hasattr(x, "ndim"):
        raise _C.DTypeError(
            f"only an array's axes can be marked, but a {type(x).__name__} was given."
        )
    low, high = (None if end is None else operator.index(end) for end in (mark.min, mark.max))
    if (low or 0) < 0 or (high is not None and high < (low or 0)):
        raise _C.ArgumentError(f"no size lies in min={low}, max={high}. Give 0 <= min <= max.")
    axes = range(x.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    for axis in axes:
        if not -x.ndim <= axis < x.ndim:
            raise _C.OutOfRangeError(f"axis {axis} cannot be marked on an array of rank {x.ndim}.")
    if id(x) not in MARKED:
        weakref.finalize(x, MARKED.pop, id(x), None)
    marks = MARKED.setdefault(id(x), {})
    for axis in (axis % x.ndim for axis in axes):
        earlier = marks.get(axis, mark)
        if _RISING_PRECEDENCE.index(mark.kind) >= _RISING_PRECEDENCE.index(earlier.kind):
            marks[axis] = mark._replace(min=low, max=high)
            _tell_pytorch(x, axis, marks[axis])


def _tell_pytorch(x: Any, axis: int, mark: Mark) -> None:
    """Makes the mark count under a plain torch.compile too. The back end adds its bounds."""
    if not is_tensor(x):
        return
    from torch._dynamo import decorators

    if not mark.allows(x.shape[axis]):
        decorators.mark_dynamic(x, axis)  # no trace so far accepts this, so the back end sees x
    elif mark.kind == "static" or (mark.min or 0) == mark.max:
        decorators.mark_static(x, axis)
    elif mark.kind == "dynamic":
        decorators.maybe_mark_dynamic(x, axis)
    else:
        known = inspect.signature(decorators.mark_unbacked).parameters
        given = {name: value for name, value in mark._asdict().items() if name in known}
        decorators.mark_unbacked(x, axis, **given)


def mark_unbacked(
    x: Any,
    dim: int | Sequence[int],
    *,
    min: int | None = None,
    max: int | None = None,
    hint_override: int | None = None,
    shape_id: Hashable = None,
) -> None:
    """Has one trace serve every size of an axis, from `min` to `max` inclusive.

    The trace may not branch on the size, beyond what the bounds and checks decide. Axes with the
    same `shape_id` must be equal. `hint_override` is a typical size, which only steers tuning.
    """
    _mark(x, dim, Mark("unbacked", min, max, hint_override, shape_id))


def mark_dynamic(
    x: Any, dim: int | Sequence[int], *, min: int | None = None, max: int | None = None
) -> None:
    """Makes an axis a run-time size from `min` to `max` inclusive. Branching on it adds a guard."""
    _mark(x, dim, Mark("dynamic", min, max))


def mark_static(x: Any, dim: int | Sequence[int] | None = None) -> None:
    """Makes an axis, or every axis, a constant: another size is traced again."""
    _mark(x, dim, Mark("static"))


def check(condition: Any, reason: str | None = None) -> None:
    """States a fact about sizes. The compiler may use it, and every call tests it."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        torch._check(condition)
    elif isinstance(condition, _C.Expr):
        condition.env.check(condition, reason)
    elif hasattr(traced := getattr(condition, "node", condition), "assume"):  # under sf.jit
        traced.assume(reason)
    elif torch is not None and isinstance(condition, torch.SymBool):
        torch._check(condition, None if reason is None else lambda: reason)
    elif not condition:
        raise _C.ShapeError(reason or "sf.check was given a condition that is false.")
