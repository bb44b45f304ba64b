"""The traces that together serve every size.

A trace that branched on a size has a guard, and a bundle cannot trace again. So the export does it
beforehand, at sizes on the other side of each guard.
"""

import contextlib
import functools
import re
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._arguments import is_tensor
from shapefuse._bundle.tracing import ExportedCall, Refusal, trace_for_export
from shapefuse._jit.call import Call
from shapefuse._jit.core.trace import UnbackedError, UntraceableError
from shapefuse._marks import MARKED

Example = tuple[tuple[Any, ...], dict[str, Any]]
Point = dict[tuple[int, int | None], int]  # sizes, by leaf and axis

_MOST_CASES = 12
_SCANNED = (*range(1, 1 << 10), *(1 << power for power in range(10, 21)))  # for odd guards
_FUNCTIONS = {"min": min, "max": max, "ceildiv": _C.ceildiv, "select": _C.sym_select}
_EQUALITY = re.compile(r"^(?:guard|check) \(?(\w+) == (\w+)\b(?! [-+*/%])", re.M)
_compiled = functools.cache(lambda guard: compile(guard, "<guard>", "eval"))


class _Case:
    def __init__(self, call: ExportedCall) -> None:
        self.call = call
        self.point: Point = {(size.leaf, size.axis): size.value for size in call.sizes}
        self.guards = [each.strip() for each in re.findall(r'^guard ([^"\n]+)', call.text, re.M)]

    def broken_guard(self, point: Point) -> str | None:
        """A size expression is also one of Python's. One that divides by 0 breaks no guard, since
        the function has no meaning there, as with `x.view(0, -1)`."""
        values = {size.symbol: point[size.leaf, size.axis] for size in self.call.sizes}
        with contextlib.suppress(ZeroDivisionError):
            for guard in self.guards:
                if not eval(_compiled(guard), {**_FUNCTIONS}, values):
                    return guard
        return None

    def _groups(self) -> list[frozenset[str]]:
        """The symbols that vary together: those that are equal, and those that must be."""
        groups = {size.symbol: {size.symbol} for size in self.call.sizes}
        for a, b in _EQUALITY.findall(self.call.text):
            if a in groups and b in groups:
                joined = groups[a] | groups[b]
                groups.update(dict.fromkeys(joined, joined))
        sizes = self.call.sizes
        alike = [{other.symbol for other in sizes if other.value == size.value} for size in sizes]
        return list(dict.fromkeys(map(frozenset, [*alike, *groups.values()])))

    def _values_to_try(self, group: frozenset[str], value: int) -> list[int]:
        about = [guard for guard in self.guards if group & set(re.findall(r"\w+", guard))]
        if any(re.fullmatch(r"\(?\w+ == \d+(\) != 0)?", guard) for guard in about):
            if value == 1:  # it may have been broadcast
                return sorted({2, *self.point.values()})
            return [value + 1, value - 1] if value != 2 else [3]  # 1 would only broadcast
        limits = {*self.point.values(), *map(int, re.findall(r"\b\d+", " ".join(about)))}
        near = {limit + step for limit in limits for step in (-1, 0, 1) if limit < 1 << 32}
        return sorted(near | {1, 2, 2 * value, 1 << 12}, key=lambda n: (n <= 0, n)) if about else []

    def neighbours(self) -> Iterator[tuple[Point, str, bool]]:
        """Sizes within the marks that differ in one way, the guard that they break, and whether
        the marks bound that way."""
        for group in self._groups():
            sizes = [size for size in self.call.sizes if size.symbol in group]
            ends = [
                end for size in sizes for end in (size.mark.min, size.mark.max) if end is not None
            ]
            likely, broken = self._values_to_try(group, sizes[0].value), set()
            is_marked = any(size.mark.max is not None for size in sizes)
            for position, value in enumerate([*likely, *ends, *(_SCANNED if likely else ())]):
                if all(
                    size.axis is None or (value >= 0 and size.mark.allows(value)) for size in sizes
                ):
                    point = self.point | {(size.leaf, size.axis): value for size in sizes}
                    guard = self.broken_guard(point)
                    if guard and (position < len(likely) + len(ends) or guard not in broken):
                        broken.add(guard)
                        yield point, guard, is_marked


def _resized(function: Any, example: Example, point: Point) -> Example:
    """A trace reads no array's values, so the new ones are left unset."""
    call = Call(function, *example)

    def resized(leaf: int, x: Any) -> Any:
        if not (is_tensor(x) or isinstance(x, np.ndarray)):
            return type(x)(point.get((leaf, None), x))
        shape = [point.get((leaf, axis), size) for axis, size in enumerate(x.shape)]
        made = x.new_empty(shape) if is_tensor(x) else np.empty(shape, x.dtype)
        copy_marks(x, made)
        return made

    leaves = {place: resized(leaf, place.value) for leaf, place in enumerate(call.leaves)}
    return call.invoke(lambda *args, **kwargs: (args, kwargs), leaves)


def copy_marks(x: Any, made: Any) -> None:
    if id(x) in MARKED:
        MARKED[id(made)] = dict(MARKED[id(x)])
        weakref.finalize(made, MARKED.pop, id(made), None)


def _give_up(guard: str, reason: str, is_marked: bool) -> None:
    if is_marked:
        raise _C.ShapeError(
            f"the trace holds only where {guard}, but the marks allow more, and {reason}. Narrow "
            "the marks, or do not branch or loop on that size."
        )
    warnings.warn(
        f"the bundle may refuse calls unless {guard}, since {reason}. Mark that size as static "
        "or give it bounds, or do not branch or loop on it.",
        stacklevel=4,
    )


def find(function: Any, example: Example) -> list[ExportedCall]:
    cases = [_Case(trace_for_export(function, *example))]
    dead_ends: set[Any] = set()  # guards, and changes of size, beyond which there is no trace
    for case in cases:  # which grows
        for point, guard, is_marked in case.neighbours():
            change = guard, frozenset(point.items() - case.point.items())
            if {guard, change} & dead_ends or not all(each.broken_guard(point) for each in cases):
                continue
            try:
                call = trace_for_export(function, *_resized(function, example, point))
            except Refusal:
                raise
            except (UntraceableError, UnbackedError) as error:
                _give_up(guard, f"other sizes cannot be traced ({error})", is_marked)
                dead_ends.add(guard)
                continue
            except Exception:  # the function itself does not take these sizes
                dead_ends.add(change)
                continue
            if call.notes != cases[0].call.notes:
                _give_up(guard, "other sizes give other kinds of result", is_marked)
                dead_ends.add(guard)
            elif len(cases) < _MOST_CASES:
                cases.append(_Case(call))
            else:
                _give_up(guard, f"other sizes need over {_MOST_CASES} traces", is_marked)
                return [case.call for case in cases]
    return [case.call for case in cases]
