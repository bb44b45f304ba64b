"""Asking PyTorch's own kernels how they lay out a result, by running them on miniatures.

Its meta functions and decompositions often give other strides, and the kernels' rules differ
between devices and releases.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Order = tuple[int, ...]  # a tensor's axes, from the outermost in memory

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

    def zeros(self) -> torch.Tensor:
        span = 1 + sum((n - 1) * stride for n, stride in zip(self.sizes, self.strides, strict=True))
        flat = torch.zeros(span, dtype=self.dtype, device=self.device)
        return flat.as_strided(self.sizes, self.strides)


def _each(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, list | tuple):
        return tuple(_each(function, item) for item in x)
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
            return x.resized(_each(shrunk, x.sizes))
        return small.get(x, x) if type(x) is int else x

    return _each(shrunk, arguments)


def _run(op: Any, arguments: Any) -> list[Order | None]:
    args, kwargs = _each(lambda x: x.zeros() if isinstance(x, Layout) else x, arguments)
    operands = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with torch.random.fork_rng({x.device for x in operands if x.is_cuda}, enabled=is_random):
        results = tree_leaves(op(*args, **dict(kwargs)))
    return [
        Layout(x.shape, x.stride(), x.dtype, x.device).order
        if torch.is_tensor(x) and not any(torch._C._is_alias_of(x, each) for each in operands)
        else None
        for x in results
    ]


def _outside_the_trace(function: Callable[..., Any], *arguments: Any) -> Any:
    """PyTorch's modes belong to a thread. None if PyTorch refuses the arguments."""
    refusals = RuntimeError, ValueError, IndexError, TypeError
    with contextlib.suppress(*refusals), ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()
    return None


@functools.lru_cache(maxsize=4096)
def _ask(op: Any, arguments: Any) -> list[Order | None] | None:
    return _outside_the_trace(_run, op, arguments)


def result_orders(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    concrete: Callable[[Any], Any],
    even_if_row_major: bool = False,
) -> list[Order | None] | None:
    """The order of each result of a pure ATen operator, or None for one that is a view.

    `concrete` turns a traced tensor into a `Layout`, and a traced number into a number. There is no
    answer for operands that are empty, or all row-major, or that eager refuses.
    """
    arguments = _each(concrete, (args, tuple(kwargs.items())))
    layouts = [x for x in tree_leaves(arguments) if isinstance(x, Layout)]
    if any(0 in x.sizes for x in layouts):
        return None
    if all(x.is_row_major for x in layouts) and not even_if_row_major:
        return None
    # Where one size must divide another, only the real ones will do.
    return _ask(op, miniature(arguments)) or _ask(op, arguments)


def refusal_of_out(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], concrete: Callable[[Any], Any]
) -> Exception | None:
    """Eager's error, if it takes a call but for the dtype of its `out`."""

    def call(args: Any, kwargs: Any) -> Exception | None:
        def real(x: Any) -> Any:
            return replace(x, device=_CPU).zeros() if isinstance(x, Layout) else x

        options = dict(_each(real, kwargs))
        out = _each(lambda x: x.new_empty(0), options.pop("out"))
        with torch.random.fork_rng([]):
            function(*_each(real, args), **options)
            try:
                function(*_each(real, args), **options, out=out)
            except RuntimeError as refusal:
                return refusal if re.search("type|cast", str(refusal)) else None
        return None

    return _outside_the_trace(call, *miniature(_each(concrete, (args, tuple(kwargs.items())))))
