"""Reshapes that are views for some sizes and strides, and copies for others.

Each is traced as it is in the call at hand. Few functions could tell the difference, so that is
only a guess, which becomes a guard when it starts to matter.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shapefuse import _C
from shapefuse._builder import Builder, Shape, Size, dense_strides
from shapefuse._jit.core.builder import hint


def all_of(conditions: Iterable[Size]) -> Size:
    return functools.reduce(operator.and_, conditions, True)


def any_of(conditions: Iterable[Size]) -> Size:
    return functools.reduce(operator.or_, conditions, False)


def negated(condition: Size) -> Size:
    return not condition if isinstance(condition, int) else ~condition


class Guess:
    """The memory has two sides: the reshape's result with its views, and everything else."""

    def __init__(
        self, builder: Builder, condition: Callable[[], Size], earlier: Sequence[Guess]
    ) -> None:
        """The guess is right wherever the condition holds, and the earlier guesses are right."""
        self._builder, self._condition, self._earlier = builder, condition, earlier
        self._written: set[bool] = set()
        self._returned: set[bool] = set()
        self.is_settled = False
        self.reorders = False  # whether the result would otherwise be laid out differently

    def note_use(self, side: bool, writes: bool, returns: bool) -> None:
        if (not side) in self._written:
            self.settle()
        elif returns and (not side) in self._returned:
            self.guard()
        if writes:
            self._written.add(side)
        if returns:
            self._returned.add(side)

    def guard(self) -> None:
        """Leaves it open if it turns on an unbacked size."""
        for each in self._earlier:
            each.guard()
        with contextlib.suppress(_C.ShapeError):
            self.is_settled = self.is_settled or bool(self._condition())

    def settle(self) -> None:
        self.guard()
        for each in (*self._earlier, self):
            if not each.is_settled:
                self._builder.check(
                    each._condition(),
                    "a reshape that is written to, or whose source is, must not be a view for "
                    "only some values of an unbacked size: clone it, or use view",
                )
                each.is_settled = True


class Reshaped(NamedTuple):
    strides: list[Size]
    order: list[int]  # the axes, from the outermost in
    assumed: list[Size]  # the conditions under which these are right


def reshaped(
    builder: Builder, old: Shape, strides: Shape, order: Sequence[int], new: Shape
) -> Reshaped | None:
    """The strides of a view of a new shape, if there is one in this call. It assumes as little as
    it can: nothing, or else that strides fit, or else that sizes are 1 as well."""
    assumed: list[Size] = []

    def assume(condition: Size) -> bool:
        if builder.proves(condition):
            return True
        if hint(condition):
            assumed.append(condition)
        return bool(hint(condition))

    for fits, is_unit in ((builder.proves,) * 2, (assume, builder.proves), (assume,) * 2):
        assumed.clear()
        runs: list[list[Size]] = []  # elements, stride and depth, from the innermost out
        for axis in reversed(range(len(old))):
            if runs and fits(strides[axis] == runs[-1][0] * runs[-1][1]):
                runs[-1][0] *= old[axis]
            elif not is_unit(old[axis] == 1):
                runs.append([old[axis], strides[axis], order.index(axis)])
        found: list[Size] = []
        depths: list[int] = []
        taken = 1
        for size in reversed(new):
            found.insert(0, runs[0][1] * taken if runs else 1)
            depths.insert(0, runs[0][2] if runs else 0)
            taken *= size
            if len(runs) > 1 and fits(taken == runs[0][0]):
                runs, taken = runs[1:], 1
        if len(runs) <= 1:
            return Reshaped(found, sorted(range(len(new)), key=depths.__getitem__), assumed)
    return None


def needs_copy(old: Shape, strides: Shape, new: Shape) -> Size:
    """Whether some step between neighbouring axes is uneven, and lies inside a new axis. An empty
    array may as well be copied."""
    borders, uneven = dense_strides(new), [math.prod(old) == 0]
    even_stride: Size = 0
    for size, stride, inner in reversed(list(zip(old, strides, dense_strides(old), strict=True))):
        is_inside = all_of(inner != border for border in borders)
        uneven.append((size != 1) & (inner != 1) & (stride != even_stride) & is_inside)
        even_stride = _C.sym_select(size == 1, even_stride, size * stride)
    return any_of(uneven)
