"""Mutable arrays that may share memory, on top of the graph's immutable values.

A view reads through a chain of steps from its storage's present value, and writes back through
their inverses. Strides decide only what is a view and how results are laid out.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import cast

from shapefuse import _C
from shapefuse._builder import Shape, Size, Value
from shapefuse._dtypes import DType
from shapefuse._jit.core.aliasing import Guess, all_of, needs_copy, negated, reshaped
from shapefuse._jit.core.builder import GuardingBuilder, hint
from shapefuse._jit.core.pattern import Place
from shapefuse._operators import views
from shapefuse._operators.axes import replaced, wrap_axis, wrap_index
from shapefuse._operators.bits import reinterpret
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


class History:
    """What autograd knows of an array and its views. A detached view has a history of its own."""

    def __init__(self, is_closed: bool = False) -> None:
        self.tracked = 0  # a bit for each input that autograd would give a gradient from here
        self.has_tracked_write = False  # one that autograd must hear of
        self.is_closed = is_closed  # to such writes


class Storage(History):
    def __init__(self, value: Value, place: Place | None) -> None:
        super().__init__()
        self.value = self.first_value = value
        self.place = place  # where an input comes from
        self.root: View
        self.first_write = self.last_write = self.last_use = 0  # times; 0 is never
        self.guesses: list[Guess] = []  # one list for all that may turn out to be one memory
        self.is_saved = False  # whether eager would keep it for the backward pass
        self.logits: Storage | None = None  # what it is a cast or a log-softmax of


class View:
    __slots__ = (
        *("_guesses", "_inverse", "_parent", "_read_at", "_step", "_value", "history", "offset"),
        *("order", "repeats", "storage", "strides"),
    )

    def __init__(
        self, storage: Storage, value: Value, strides: Shape | None, order: Sequence[int]
    ) -> None:
        self.storage, self._value, self._read_at = storage, value, storage.last_write
        self.history: History = storage
        self.strides = strides  # None if no strides over the storage give this view
        self.order = list(order)  # the axes, from the outermost in
        self.offset: Size = 0
        self.repeats = False  # whether it may hold an element of the storage more than once
        self._guesses: tuple[Guess, ...] = ()  # those whose result it is, or is a view of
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
        view = View(Storage(x, place), x, strides or strides_in_order(x.shape, order), order)
        view.storage.root = view
        if strides and not view.is_dense(order):
            view.order = guarded_order(x.shape, strides)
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
        return self.history.tracked if self.dtype.is_float else 0

    @property
    def starts_history(self) -> bool:
        return self._parent is not None and self.history is not self._parent.history

    def _current(self) -> Value:
        storage = self.storage
        if self._parent is None:
            return storage.value
        if self._read_at != storage.last_write:
            self._value, self._read_at = self._step(self._parent._current()), storage.last_write
        return self._value

    def note_use(self, writes: bool = False, returns: bool = False) -> None:
        """With `returns`, the caller will hold it, and may do anything with it."""
        for guess in self.storage.guesses:
            guess.note_use(guess in self._guesses, writes, returns)

    @property
    def value(self) -> Value:
        self.note_use()
        self.storage.last_use = next(_clock)
        return self._current()

    def has_distinct_elements(self) -> Size:
        """The condition that each axis steps past all that lies inside it."""
        apart, span = [], 1
        for axis in reversed(self.order) if self.strides is not None else ():
            size, stride = self.shape[axis], abs(cast(Shape, self.strides)[axis])
            apart.append((size <= 1) | (stride >= span))
            span += (size - 1) * stride
        return all_of(apart) | (math.prod(self.shape) == 0)

    def _require_distinct_elements(self) -> None:
        self.builder.check(
            self.has_distinct_elements(),
            "a broadcast view, or another whose elements share memory, cannot be written to: "
            "copy it first",
        )

    def _way_back(self) -> tuple[View, Inverse]:
        """The view that a write goes to next. It passes over any that repeats elements, whose other
        places would still hold the old values."""
        parent, steps = cast(View, self._parent), [self._step]
        if not parent.repeats or self.starts_history:
            return parent, self._inverse
        while parent.repeats and parent._parent is not None:
            if parent.starts_history:
                raise _C.ArgumentError(
                    "a part of a broadcast or overlapping view cannot be written to after that was "
                    "detached. Detach its base instead."
                )
            steps, parent = [parent._step, *steps], parent._parent
        return parent, functools.partial(_scatter_through, steps)

    def write(self, x: Value, is_uniform: bool = False) -> None:
        """Converts and broadcasts x into the view."""
        self.note_use(writes=True)
        view, storage, now = self, self.storage, next(_clock)
        if self.repeats and not is_uniform:
            self._require_distinct_elements()
        if not storage.root.is_dense(storage.root.order):
            storage.root._require_distinct_elements()
        x = copy(view._value, x)
        while view._parent is not None:
            parent, inverse = view._way_back()
            old = parent._current()
            if storage.place is not None:
                self.builder.updated.add(old.id)
            view, x = parent, copy(old, inverse(old, x))
        storage.value = x
        storage.last_write = storage.last_use = now
        storage.first_write = storage.first_write or now

    @property
    def is_guessed(self) -> bool:
        return not all(guess.is_settled for guess in self._guesses)

    def guard_strides(self) -> None:
        for guess in self._guesses:
            guess.guard()

    def guard_order(self) -> None:
        for guess in self._guesses:
            if guess.reorders:
                guess.guard()

    def _guess(self, made: View, condition: Callable[[], Size]) -> View:
        guess = Guess(self.builder, condition, self._guesses)
        made._guesses, made.storage.guesses = (*self._guesses, guess), self.storage.guesses
        self.storage.guesses.append(guess)
        return made

    def copied(self, shape: Shape | None = None, order: Sequence[int] | None = None) -> View:
        made = View.fresh(self.value if shape is None else self.value.reshape(shape), order)
        made.storage.tracked = self.tracked
        return made

    def _derive(
        self,
        step: Step,
        inverse: Inverse | None,
        strides: Callable[[Shape], Shape | None],
        order: Sequence[int] | None = None,
        offset: Callable[[Shape], Size] = lambda _: 0,
        repeats: bool = False,
    ) -> View:
        """`strides` and `offset` work from this view's strides."""
        x = step(self._current())
        known = self.strides is not None
        own = self.strides or ()
        view = View(self.storage, x, strides(own) if known else None, order or range(x.rank))
        view.offset, view.repeats = (
            self.offset + offset(own) if known else 0,
            self.repeats or repeats,
        )
        view._parent, view._step, view._guesses = self, step, self._guesses
        view.history = self.history
        view._inverse = inverse or functools.partial(_scatter_through, [step])
        return view

    def _order_without(self, axis: int) -> list[int]:
        return [each - (each > axis) for each in self.order if each != axis]

    def density(self, order: Sequence[int]) -> list[Size]:
        """The conditions for it to have no gaps, with its axes in this order."""
        if self.strides is None:
            return [False]
        wanted = zip(self.shape, self.strides, strides_in_order(self.shape, order), strict=True)
        proves = self.builder.proves
        return [(n == 1) | (a == b) for n, a, b in wanted if not (proves(a == b) or proves(n == 1))]

    def is_dense(self, order: Sequence[int]) -> bool:
        """Whether it provably has no gaps, with its axes in this order."""
        return not self.density(order)

    def contiguous(self, order: Sequence[int]) -> View:
        """Its own memory where that is dense in this order, and otherwise a copy."""
        if self.is_dense(order):
            return self
        is_dense, is_empty = all_of(self.density(order)), math.prod(self.shape) == 0
        if not hint(is_dense):
            return self._guess(self.copied(order=order), lambda: negated(is_dense) | is_empty)
        strides = strides_in_order(self.shape, order)
        view = self._derive(lambda x: x, lambda _, new: new, lambda _: strides, order)
        return self._guess(view, lambda: is_dense | is_empty)

    def alias(self) -> View:
        return self._derive(lambda x: x, lambda _, new: new, list, self.order)

    def detached(self, is_closed: bool = False) -> View:
        """No gradient flows through it, and a write through it leaves the gradient's path alone."""
        history, without = History(is_closed), self.builder.without_gradient
        written: list[Value] = []  # what was last written to it with a gradient

        def step(x: Value) -> Value:
            if written:
                return self.builder.with_gradient_of(written[0], x)
            return without(x) if self.tracked else x

        def inverse(old: Value, new: Value) -> Value:
            if history.tracked:
                written[:] = [new]
            if self.tracked:
                return self.builder.with_gradient_of(old, new)
            return without(new) if written else new

        view = self._derive(step, inverse, list, self.order)
        view.history = history
        return view

    def with_gradient_of(self, path: Value, tracked: int) -> View:
        """The same memory, whose gradient goes to `path`. A write with a gradient is refused."""
        view = self.detached(is_closed=True)
        step = view._step
        view._step = lambda x: self.builder.with_gradient_of(path, step(x))
        view._value, view.history.tracked = view._step(self._current()), tracked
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
            elif hint(self.shape[axis]) is None:
                self.builder.check(
                    self.shape[axis] != 1,
                    "squeeze keeps an axis whose size is unbacked, so that size must not be 1. "
                    "Name only the axes to drop, or use flatten",
                )
        return view

    def _without_unit(self, axis: int) -> View:
        return self._derive(
            lambda x: x.reshape(replaced(x.shape, axis)),
            lambda old, new: new.reshape(old.shape),
            lambda strides: replaced(strides, axis),
            self._order_without(axis),
        )

    def reshape(self, shape: Shape, always_view: bool = False) -> View:
        """A view where strides allow one, and otherwise a copy."""
        old, own, shape = self.shape, self.strides, self._resolved(shape)

        def view(strides: Shape | None, order: Sequence[int] | None) -> View:
            return self._derive(
                lambda x: x.reshape(shape),
                lambda old, new: new.reshape(old.shape),
                lambda _: strides,
                order,
            )

        if self.builder.same_shape(shape, old):
            return self.alias()
        if self.is_dense(range(self.rank)):
            return view(strides_in_order(shape, range(len(shape))), None)
        found = None if own is None else reshaped(self.builder, old, own, self.order, shape)
        if found is None and always_view:
            return view(None, None)
        if found is None:
            made = self.copied(shape)
            return made if own is None else self._guess(made, lambda: needs_copy(old, own, shape))
        if not found.assumed:
            return view(found.strides, found.order)
        longer = [axis for axis in found.order if hint(shape[axis]) != 1]
        reorders = longer != sorted(longer)
        made = self._guess(
            view(found.strides, found.order if reorders else None),
            lambda: all_of(found.assumed) | (math.prod(old) == 0),
        )
        made._guesses[-1].reorders = reorders
        return made

    def _resolved(self, shape: Shape) -> Shape:
        """A run-time size may turn out to be the -1 that asks for the rest."""
        holds = self.builder.holds
        shape = [-1 if holds(size == -1) else size for size in shape]
        given = [size for size in shape if not is_literal(size, -1)]
        if len(given) < len(shape) - 1:
            raise _C.ShapeError("only one size of a new shape may be -1.")
        if len(given) < len(shape) and 0 in map(self.builder.actual_value, given):
            raise _C.ShapeError("a size of -1 could be anything beside one of 0. Give the size.")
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
        repeats = not all(keeps or proves(n == 1) for keeps, n in zip(kept, shape, strict=True))
        return self._derive(
            lambda x: x.expand(shape),
            None if repeats else lambda old, new: new.reshape(old.shape),
            lambda own: [own[i - added] if keeps else 0 for i, keeps in enumerate(kept)],
            [*range(added), *(axis + added for axis in self.order)],
            repeats=repeats,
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

    def diagonal(self, offset: Size, first: int, second: int) -> View:
        a, b = wrap_axis(first, self.rank), wrap_axis(second, self.rank)
        others = [axis for axis in range(self.rank) if axis not in (a, b)]
        places = [others.index(axis) if axis in others else len(others) for axis in self.order]
        return self._derive(
            lambda x: views.diagonal(x, offset, a, b),
            lambda old, new: views.diagonal_scatter(old, new, offset, a, b),
            lambda own: [*(own[axis] for axis in others), own[a] + own[b]],
            list(dict.fromkeys(places)),
            lambda own: own[a] * _C.sym_max(-offset, 0) + own[b] * _C.sym_max(offset, 0),
        )

    def windows(self, axis: int, size: Size, step: Size) -> View:
        """Sliding windows along an axis, whose elements make a new last axis."""
        axis = wrap_axis(axis, self.rank)
        order = list(self.order)
        order.insert(order.index(axis) + 1 if order else 0, self.rank)
        return self._derive(
            lambda x: views.unfold(x, axis, size, step),
            None,
            lambda own: [*replaced(own, axis, own[axis] * step), own[axis]] if own else [1],
            order,
            repeats=not self.builder.proves(step >= size),
        )

    def reinterpreted(self, dtype: DType) -> View:
        """The same bytes as another dtype. No gradient passes either way."""
        own, last = self.dtype, self.rank - 1
        step = functools.partial(reinterpret, dtype=dtype)
        view = self.detached()._derive(step, lambda _, new: reinterpret(new, own), list, self.order)
        if dtype.bytes != own.bytes:
            view.order = [*self._order_without(last), last]
        if dtype.bytes != own.bytes and self.strides is not None:
            self.guard_strides()
            in_bytes = [n * own.bytes for n in (self.offset, *self.strides[:last])]
            fits = [(self.strides[last] == 1) | (self.shape[last] <= 1)]
            self.builder.check(
                all_of(fits + [n % dtype.bytes == 0 for n in in_bytes]),
                f"to be viewed as {dtype}, rows must be contiguous and start at whole elements",
            )
            view.offset, *view.strides = *(n // dtype.bytes for n in in_bytes), 1
        return view.detached()

    def strided(self, shape: Shape, strides: Shape, offset: Size) -> View:
        """A window on the storage, with `offset` from its first element."""
        self.guard_strides()
        root = self.storage.root
        own = list(root.strides or ())
        view = (root if self.history is root.history else root.detached(is_closed=True))._derive(
            lambda x: x.layout(own).strided(shape, strides, offset),
            None,
            lambda _: strides,
            sorted(range(len(shape)), key=lambda axis: -(hint(strides[axis]) or 0)),
            repeats=True,
        )
        view.offset, view._guesses = offset, self._guesses
        return view


def guarded_order(shape: Shape, strides: Shape) -> list[int]:
    """The axes by their strides in this call. Those that are broadcast keep their places."""

    def guard(condition: Size, *axes: int) -> None:
        for axis in axes:
            if hint(shape[axis]) is not None:
                condition |= shape[axis] <= 1
        if hint(condition):
            bool(condition)

    moving = [axis for axis, stride in enumerate(strides) if hint(stride) != 0]
    ordered = sorted(moving, key=lambda i: (-abs(hint(strides[i]) or 0), hint(shape[i]) == 1))
    for outer, inner in itertools.combinations(ordered, 2):  # an axis between may have size 1
        guard(abs(strides[outer]) >= abs(strides[inner]), outer, inner)
    for axis, stride in enumerate(strides):
        guard(stride != 0 if axis in moving else stride == 0, axis)
    return [ordered.pop(0) if axis in moving else axis for axis in range(len(shape))]


def _scatter_through(steps: Sequence[Step], old: Value, new: Value) -> Value:
    """Writes through a view by taking the same view of the elements' positions."""
    count = math.prod(old.shape)
    places = old.builder.iota(count).reshape(old.shape)
    for step in steps:
        places = step(places)
    return old.reshape([count]).scatter("copy", [places], new).reshape(old.shape)


def order_like(shape: Shape, operands: Sequence[View]) -> Sequence[int]:
    """An elementwise result is laid out like its first operand that is not broadcast."""
    for x in operands:
        if x.rank == len(shape) and not any(
            not is_literal(wanted, 1) and (is_literal(stride, 0) or x.builder.proves(size == 1))
            for wanted, size, stride in zip(shape, x.shape, x.strides or x.shape, strict=True)
        ):
            x.guard_order()
            return x.order
    return range(len(shape))
