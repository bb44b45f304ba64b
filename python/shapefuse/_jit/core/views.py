"""Mutable arrays that may share memory, on top of the graph's immutable values.

A view reads through a chain of steps from its storage's present value, and writes back through
their inverses. Strides decide only what is a view and how results are laid out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import cast

from shapefuse import _C
from shapefuse._builder import Shape, Size, Value
from shapefuse._dtypes import DType
from shapefuse._jit.core.builder import GuardingBuilder, hint
from shapefuse._jit.core.pattern import Place
from shapefuse._operators import views
from shapefuse._operators.axes import replaced, wrap_axis, wrap_index
from shapefuse._operators.pointwise import copy
from shapefuse._operators.promotion import is_literal

Step = Callable[[Value], Value]
Inverse = Callable[[Value, Value], Value]  # from the parent's old value and the view's new one

_clock = itertools.count(1)


def strides_in_order(shape: Shape, order: Sequence[int]) -> list[Size]:
    """Dense strides, given the axes from the outermost in."""
    strides: list[Size] = [0] * len(shape)
    for depth, axis in enumerate(order):
        strides[axis] = math.prod(shape[inner] for inner in order[depth + 1 :])
    return strides


class Storage:
    def __init__(self, value: Value, place: Place | None) -> None:
        self.value = self.first_value = value
        self.place = place  # where an input comes from
        self.root: View
        self.tracked = 0  # a bit for each input that autograd would give a gradient from here
        self.has_tracked_write = False  # one that autograd must hear of
        self.first_write = self.last_write = self.last_use = 0  # times; 0 is never


class View:
    __slots__ = (
        *("_inverse", "_parent", "_read_at", "_step", "_value", "is_detached", "offset", "order"),
        *("storage", "strides"),
    )

    def __init__(
        self, storage: Storage, value: Value, strides: Shape | None, order: Sequence[int]
    ) -> None:
        self.storage, self._value, self._read_at = storage, value, storage.last_write
        self.strides = strides  # None if no strides over the storage give this view
        self.order = list(order)  # the axes, from the outermost in
        self.offset: Size = 0
        self.is_detached = False
        self._parent: View | None = None
        self._step: Step
        self._inverse: Inverse

    @staticmethod
    def fresh(
        x: Value,
        order: Sequence[int] | None = None,
        place: Place | None = None,
        strides: Shape | None = None,
    ) -> View:
        """The whole of a new storage."""
        order = range(x.rank) if order is None else order
        x = x.to(x.dtype)  # a number becomes an array
        strides = strides_in_order(x.shape, order) if strides is None else strides
        view = View(Storage(x, place), x, strides, order)
        view.storage.root = view
        return view

    @property
    def builder(self) -> GuardingBuilder:
        return cast(GuardingBuilder, self._value.builder)

    @property
    def shape(self) -> tuple[Size, ...]:
        return self._value.shape

    @property
    def rank(self) -> int:
        return self._value.rank

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def tracked(self) -> int:
        return self.storage.tracked if self.dtype.is_float and not self.is_detached else 0

    @property
    def value(self) -> Value:
        storage = self.storage
        storage.last_use = next(_clock)
        if self._parent is None:
            return storage.value
        if self._read_at != storage.last_write:
            self._value, self._read_at = self._step(self._parent.value), storage.last_write
        return self._value

    def write(self, x: Value) -> None:
        """Converts and broadcasts x into the view."""
        x, storage = copy(self._value, x), self.storage
        if self._parent is not None:
            old = self._parent.value
            if storage.place is not None:
                self.builder.updated.add(old.id)
            self._parent.write(self._inverse(old, x))
            return
        storage.value = x
        storage.last_write = storage.last_use = next(_clock)
        storage.first_write = storage.first_write or storage.last_write

    def _derive(
        self,
        step: Step,
        inverse: Inverse | None,
        strides: Callable[[Shape], Shape | None],
        order: Sequence[int] | None = None,
        offset: Callable[[Shape], Size] = lambda _: 0,
    ) -> View:
        """`strides` and `offset` work from this view's strides."""
        last_use = self.storage.last_use
        x = step(self.value)
        self.storage.last_use = last_use  # no element has been read
        known = self.strides is not None
        own = self.strides or ()
        view = View(self.storage, x, strides(own) if known else None, order or range(x.rank))
        view.offset, view.is_detached = self.offset + offset(own) if known else 0, self.is_detached
        view._parent, view._step = self, step
        view._inverse = inverse or (lambda old, new: _scatter_through(step, old, new))
        return view

    def _order_without(self, axis: int) -> list[int]:
        return [each - (each > axis) for each in self.order if each != axis]

    def is_dense(self, order: Sequence[int]) -> bool:
        """Whether it provably has no gaps, with its axes in this order."""
        proves = self.builder.proves
        wanted = zip(
            self.shape, self.strides or (), strides_in_order(self.shape, order), strict=False
        )
        return self.strides is not None and all(
            proves(n == 1) or proves(a == b) for n, a, b in wanted
        )

    def alias(self) -> View:
        return self._derive(lambda x: x, lambda _, new: new, list, self.order)

    def detached(self) -> View:
        """No gradient flows through it, and a write through it leaves the gradient's path alone."""
        storage, without = self.storage, self.builder.without_gradient

        def inverse(old: Value, new: Value) -> Value:
            if not (storage.tracked and old.dtype.is_float):
                return new
            nothing = without(old) - old
            return without(new) - nothing.eq(0).select(nothing, 0)

        view = self._derive(
            lambda x: without(x) if storage.tracked else x, inverse, list, self.order
        )
        view.is_detached = True
        return view

    def permute(self, axes: Sequence[int]) -> View:
        axes = [wrap_axis(axis, self.rank) for axis in axes]
        back = sorted(range(len(axes)), key=axes.__getitem__)
        self._value.permute(axes)  # which rejects a bad list
        return self._derive(
            lambda x: x.permute(axes),
            lambda _, new: new.permute(back),
            lambda strides: [strides[axis] for axis in axes],
            [back[axis] for axis in self.order],
        )

    def transpose(self, a: int, b: int) -> View:
        a, b = wrap_axis(a, self.rank), wrap_axis(b, self.rank)
        return self.permute([b if i == a else a if i == b else i for i in range(self.rank)])

    def unsqueeze(self, axis: int) -> View:
        axis = wrap_axis(axis, self.rank + 1)
        order = [each + (each >= axis) for each in self.order]
        order.insert(order.index(axis + 1) if axis < self.rank else len(order), axis)

        def strides(own: Shape) -> Shape:
            inner = own[axis] * self.shape[axis] if axis < self.rank else 1
            return [*own[:axis], inner, *own[axis:]]

        return self._derive(
            lambda x: views.unsqueeze(x, axis),
            lambda old, new: new.reshape(old.shape),
            strides,
            order,
        )

    def squeeze(self, axes: Sequence[int]) -> View:
        """Drops those of the axes that have size 1."""
        view = self.alias()
        for axis in sorted(axes, reverse=True):
            if self.builder.holds(self.shape[axis] == 1):
                view = view._without_unit(axis)
        return view

    def _without_unit(self, axis: int) -> View:
        return self._derive(
            lambda x: x.reshape(replaced(x.shape, axis)),
            lambda old, new: new.reshape(old.shape),
            lambda strides: replaced(strides, axis),
            self._order_without(axis),
        )

    def _reshaped_strides(self, shape: Shape, own: Shape) -> Shape | None:
        """Matches runs of axes that are contiguous with one another to runs of the new axes."""
        proves = self.builder.proves
        if self.is_dense(range(self.rank)):
            return strides_in_order(shape, range(len(shape)))
        runs: list[list[Size]] = []  # elements and stride, from the innermost out
        for size, stride in zip(self.shape[::-1], own[::-1], strict=True):
            if runs and proves(stride == runs[-1][0] * runs[-1][1]):
                runs[-1][0] *= size
            elif not proves(size == 1):
                runs.append([size, stride])
        strides, taken = [], 1
        for size in shape[::-1]:
            strides.append(runs[0][1] * taken if runs else 1)
            taken *= size
            if len(runs) > 1 and proves(taken == runs[0][0]):
                runs, taken = runs[1:], 1
        return strides[::-1] if len(runs) <= 1 else None

    def reshape(self, shape: Shape, always_view: bool = False) -> View:
        """A view where strides provably allow one, and otherwise a copy."""
        shape = self._resolved(shape)
        strides = None if self.strides is None else self._reshaped_strides(shape, self.strides)
        if strides is None and not always_view:
            copied = View.fresh(self.value.reshape(shape))
            copied.storage.tracked = self.tracked
            return copied
        return self._derive(
            lambda x: x.reshape(shape),
            lambda old, new: new.reshape(old.shape),
            lambda _: strides,
            self.order if self.builder.same_shape(shape, self.shape) else None,
        )

    def _resolved(self, shape: Shape) -> Shape:
        """A run-time size may turn out to be the -1 that asks for the rest."""
        holds = self.builder.holds
        shape = [-1 if holds(size == -1) else size for size in shape]
        if sum(is_literal(size, -1) for size in shape) > 1:
            raise _C.ShapeError("only one size of a new shape may be -1.")
        return views.reshape(self._value, shape).shape

    def expand(self, shape: Shape) -> View:
        if len(shape) < self.rank:
            raise _C.ShapeError(f"an array of rank {self.rank} cannot expand to rank {len(shape)}.")
        holds, proves = self.builder.holds, self.builder.proves
        added = len(shape) - self.rank
        shape = [-1 if holds(n == -1) else n for n in shape]
        if any(is_literal(n, -1) for n in shape[:added]):
            raise _C.ShapeError("a new axis has no size for -1 to keep. Give its size.")
        shape = views.expand(self._value, shape).shape
        kept = [i >= added and proves(n == self.shape[i - added]) for i, n in enumerate(shape)]

        def inverse(old: Value, new: Value) -> Value:
            if not all(keeps or holds(size == 1) for keeps, size in zip(kept, shape, strict=True)):
                raise _C.ArgumentError(
                    "a broadcast view cannot be written to, since its elements share memory. "
                    "Copy it first."
                )
            return new.reshape(old.shape)

        return self._derive(
            lambda x: x.expand(shape),
            inverse,
            lambda own: [own[i - added] if keeps else 0 for i, keeps in enumerate(kept)],
            [*range(added), *(axis + added for axis in self.order)],
        )

    def _run(self, axis: int, read: Step, start: Size, step: Size) -> View:
        def inverse(old: Value, new: Value) -> Value:
            if old.builder.proves(step > 0):
                return views.overwrite(old, new, axis, start, step)
            places = old.builder.iota(new.shape[axis], old.rank - 1 - axis) * step + start
            return old.scatter("copy", replaced(range(old.rank), axis, places), new)

        return self._derive(
            read,
            inverse,
            lambda own: replaced(own, axis, own[axis] * step),
            self.order,
            lambda own: own[axis] * start,
        )

    def slice(self, axis: int, start: Size, stop: Size, step: Size = 1) -> View:
        """As Python slices."""
        axis = wrap_axis(axis, self.rank)
        size = self.shape[axis]
        if step >= 0:
            first = views.slice_start(start, size)
        elif start is None:
            first = size - 1
        else:
            first = _C.sym_min(_C.sym_max(wrap_index(start, size), -1), size - 1)
        return self._run(axis, lambda x: x.slice(axis, start, stop, step), first, step)

    def narrow(self, axis: int, start: Size, length: Size) -> View:
        axis = wrap_axis(axis, self.rank)
        return self._run(axis, lambda x: x.narrow(axis, start, length), start, 1)

    def select(self, axis: int, index: Size) -> View:
        axis = wrap_axis(axis, self.rank)
        size = self.shape[axis]
        inside = (index >= -size) & (index < size)
        if hint(inside) == 0 and not inside:
            raise _C.OutOfRangeError(
                f"index {hint(index)} is out of range for axis {axis}, of size {hint(size)}."
            )
        return self.narrow(axis, wrap_index(index, size), 1)._without_unit(axis)

    def rearranged(self, step: Step, strides: Callable[[Shape], Shape | None]) -> View:
        """Any other view that only picks elements."""
        return self._derive(step, None, strides)

    def reinterpreted(self, step: Step, inverse: Step) -> View:
        return self._derive(step, lambda _, new: inverse(new), lambda _: None, self.order)

    def strided(self, shape: Shape, strides: Shape, offset: Size) -> View:
        """A window on the storage, with `offset` from its first element."""
        root = self.storage.root
        own = list(root.strides or ())
        view = (root.detached() if self.is_detached else root)._derive(
            lambda x: x.layout(own).strided(shape, strides, offset), None, lambda _: strides
        )
        view.offset = offset
        return view


def _scatter_through(step: Step, old: Value, new: Value) -> Value:
    """Writes through a view by taking the same view of the elements' positions."""
    count = math.prod(old.shape)
    places = step(old.builder.iota(count).reshape(old.shape))
    return old.reshape([count]).scatter("copy", [places], new).reshape(old.shape)


def order_like(shape: Shape, operands: Sequence[View]) -> Sequence[int]:
    """An elementwise result is laid out like its first operand that is not broadcast."""
    for x in operands:
        if x.rank == len(shape) and not any(
            not is_literal(wanted, 1) and (is_literal(stride, 0) or x.builder.proves(size == 1))
            for wanted, size, stride in zip(shape, x.shape, x.strides or x.shape, strict=True)
        ):
            return x.order
    return range(len(shape))
