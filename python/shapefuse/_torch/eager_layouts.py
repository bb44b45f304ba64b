"""Asking PyTorch's own kernels about a call, by running them on miniatures.

Its meta functions and decompositions often give other strides, or take what a kernel refuses, and
the kernels' rules differ between devices and releases. `arguments` are a call's positional ones and
its keyword pairs, in tuples, with a `Layout` for each tensor.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Order = tuple[int, ...]  # a tensor's axes, from the outermost in memory
Orders = list[Order | None]

_CPU = torch.device("cpu")
_LARGEST_AXIS = 8  # an integer up to this may name an axis, and is never shrunk


@dataclass(frozen=True)
class Layout:
    """A tensor without its values."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def order(self) -> Order:
        axes = range(len(self.sizes))
        return tuple(sorted(axes, key=lambda axis: (-self.strides[axis], self.sizes[axis] == 1)))

    @property
    def is_row_major(self) -> bool:
        return all(a >= b for a, b in itertools.pairwise(filter(None, self.strides)))

    @property
    def span(self) -> int:
        steps = zip(self.sizes, self.strides, strict=True)
        return 0 if 0 in self.sizes else 1 + sum((size - 1) * stride for size, stride in steps)

    def resized(self, sizes: Sequence[int]) -> "Layout":
        """With the same order, broadcasts and gaps."""
        strides, old_span, span = [0] * len(sizes), 1, 1
        for axis in reversed(self.order):
            if (stride := self.strides[axis]) and sizes[axis] == 1:
                strides[axis] = span
            elif stride:
                strides[axis] = span if stride == old_span else 2 * span
                old_span, span = stride * self.sizes[axis], strides[axis] * sizes[axis]
        return replace(self, sizes=tuple(sizes), strides=tuple(strides))

    def tensor(self, fill: int = 0) -> torch.Tensor:
        flat = torch.full([self.span], fill, dtype=self.dtype, device=self.device)
        return flat.as_strided(self.sizes, self.strides)


def each(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, list | tuple):
        return tuple(each(function, item) for item in x)
    return function(x)


def miniature(arguments: Any) -> Any:
    """Shrinks sizes and integers alike, keeping their order and which of them are equal."""
    numbers = (
        n for x in tree_leaves(arguments) for n in (x.sizes if isinstance(x, Layout) else [x])
    )
    large = sorted({n for n in numbers if type(n) is int and n > _LARGEST_AXIS})
    small = dict(zip(large, itertools.count(_LARGEST_AXIS + 1)))

    def shrunk(x: Any) -> Any:
        if isinstance(x, Layout):
            return x.resized(each(shrunk, x.sizes))
        return small.get(x, x) if type(x) is int else x

    return each(shrunk, arguments)


def is_view_of_any(x: Any, others: Sequence[Any]) -> bool:
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    return torch.is_tensor(x) and any(is_alias(x, y) for y in others if torch.is_tensor(y))


def _layouts(arguments: Any) -> list[Layout]:
    return [x for x in tree_leaves(arguments) if isinstance(x, Layout)]


def _on_the_cpu(arguments: Any) -> Any:
    return each(lambda x: replace(x, device=_CPU) if isinstance(x, Layout) else x, arguments)


def _run(function: Any, arguments: Any, fill: int) -> Orders:
    def real(x: Any) -> Any:
        return x.tensor(fill) if isinstance(x, Layout) else x

    args, kwargs = each(real, arguments)
    operands = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
    may_draw = not hasattr(function, "tags") or torch.Tag.nondeterministic_seeded in function.tags
    with torch.random.fork_rng({x.device for x in operands if x.is_cuda}, enabled=may_draw):
        results = tree_leaves(function(*args, **dict(kwargs)))
    return [
        Layout(x.shape, x.stride(), x.dtype, x.device).order
        if torch.is_tensor(x) and x.numel() and not is_view_of_any(x, operands)
        else None
        for x in results
    ]


@functools.lru_cache(maxsize=4096)
def _ask(function: Any, arguments: Any, fill: int = 0) -> Orders | str:
    """The orders of the results, or the message with which PyTorch refuses the call."""
    with ThreadPoolExecutor(1) as outside_the_trace:  # PyTorch's modes belong to a thread
        try:
            return outside_the_trace.submit(_run, function, arguments, fill).result()
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            return [] if re.search("allocate memory|out of memory", str(error)) else str(error)


def result_orders(op: Any, arguments: Any, even_if_row_major: bool) -> Orders:
    """The order of each result of an ATen operator, or None for a view or an empty one. There is no
    answer for operands that are empty, or all row-major, or that eager refuses."""
    layouts = _layouts(arguments)
    if any(0 in x.sizes for x in layouts):
        return []
    if even_if_row_major or not all(x.is_row_major for x in layouts):
        # Where one size must divide another, only the real ones will do.
        for attempt in (miniature(arguments), arguments):
            if isinstance(orders := _ask(op, attempt), list):
                return orders
    return []


def refusal(op: Any, arguments: Any) -> str | None:
    """Eager's message, if it refuses the call whatever values its tensors hold."""
    layouts, small = _layouts(arguments), miniature(arguments)
    # Ones are for divisors, whose zeros only a CPU refuses. A bad index would stop a GPU for good.
    attempts = [(_on_the_cpu(small), 0), (_on_the_cpu(small), 1), (small, 0), (arguments, 0)]
    if all(x.device == _CPU for x in layouts):
        attempts.append((arguments, 1))
    elif any(0 in x.sizes or x.device.type not in ("cpu", "cuda") for x in layouts):
        return None
    elif not all(x.is_row_major for x in layouts):  # which only this device's kernel may refuse
        attempts = attempts[2:]
    for attempt in attempts:
        if not isinstance(answer := _ask(op, *attempt), str):
            return None
    return str(answer)


@functools.cache
def _into_operand(function: Any, place: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs, out=tree_leaves((args, kwargs))[place])

    return call


def refusal_of_out(function: Any, arguments: Any, place: int | None) -> str | None:
    """Eager's message, if it takes a call but for the dtype of its `out`, or because that overlaps
    the operand at this place."""
    for args, kwargs in map(_on_the_cpu, (miniature(arguments), arguments)):
        others = tuple(pair for pair in kwargs if pair[0] != "out")
        if isinstance(_ask(function, (args, others)), str):
            continue
        if place is None:
            answer = _ask(function, (args, kwargs))
        else:
            answer = _ask(_into_operand(function, place), (args, others))
        is_about_out = isinstance(answer, str) and re.search("type|cast|bool|memory", answer)
        return str(answer) if is_about_out else None
    return None
