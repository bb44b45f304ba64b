"""Our run-time numbers inside torch.SymInt, SymFloat and SymBool.

PyTorch asks these for nothing but the methods of a node, so its own SymPy layer is never loaded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shapefuse._jit.core.builder import hint
from shapefuse._jit.core.numbers import MATH_FUNCTIONS, Scalar, combine, kind_of, scalar_in, size_of
from shapefuse._jit.core.views import strides_in_order
from shapefuse._torch import patches

CHANNELS_LAST = {4: [0, 2, 3, 1], 5: [0, 2, 3, 4, 1]}


class SymInt(torch.SymInt):
    """An argument, which unlike a size may be the key of a dict."""

    def __hash__(self) -> int:
        return hash(int(self))


def wrap(number: Any) -> Any:
    if not isinstance(number, Scalar):
        return number
    kind = {int: SymInt, float: torch.SymFloat, bool: torch.SymBool}[number.kind]
    return kind(Node(number))


def _operator(op: str, reflected: bool = False) -> Callable[..., Node]:
    def method(*nodes: Node) -> Node:
        return Node(combine(op, *(node.number for node in (nodes[::-1] if reflected else nodes))))

    return method


def _is_dense(order: Sequence[int], sizes: Sequence[Node], strides: Sequence[Node]) -> bool:
    if len(order) != len(sizes):
        return False
    shape = [size_of(size.number) for size in sizes]
    wanted = zip(shape, strides, strides_in_order(shape, order), strict=True)
    conditions = ((size == 1) | (size_of(given.number) == stride) for size, given, stride in wanted)
    return all(each if isinstance(each, int) else each.env.decide(each) for each in conditions)


def _is_channels_last(rank: int) -> Callable[..., Node]:
    def method(_self: Node, sizes: Sequence[Node], strides: Sequence[Node]) -> Node:
        return Node(_is_dense(CHANNELS_LAST[rank], sizes, strides))

    return method


def _prefers_channels_last(rank: int) -> Callable[..., Node]:
    def method(_self: Node, sizes: Sequence[Node], strides: Sequence[Node]) -> Node:
        is_row_major = _is_dense(range(len(sizes)), sizes, strides)
        return Node(not is_row_major and _is_dense(CHANNELS_LAST[rank], sizes, strides))

    return method


class Node:
    """Holds a Scalar or a plain number."""

    __slots__ = ("number",)
    constant = None

    def __init__(self, number: Any) -> None:
        self.number = number

    def str(self) -> Any:
        return repr(self.number)

    _graph_repr = __repr__ = str

    def is_int(self) -> bool:
        return kind_of(self.number) is int

    def is_float(self) -> bool:
        return kind_of(self.number) is float

    def is_bool(self) -> bool:
        return kind_of(self.number) is bool

    def is_symbolic(self) -> bool:
        return isinstance(self.number, Scalar)

    def is_constant(self) -> bool:
        return not self.is_symbolic() and not self.is_float()

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        """Given a hint, PyTorch would guard on it where a general answer will do."""
        return not self.is_symbolic()

    def maybe_as_int(self) -> int | None:
        return None if self.is_symbolic() else self.number

    maybe_as_float = maybe_as_bool = maybe_as_int

    def clone(self) -> Node:
        return self

    def wrap_int(self, number: Any) -> Node:
        return Node(number)

    wrap_float = wrap_bool = wrap_int

    def guard_int(self, *_where: Any) -> int:
        return int(self.number)

    def guard_float(self, *_where: Any) -> float:
        return float(self.number)

    def guard_bool(self, *_where: Any) -> bool:
        return bool(self.number)

    int_, bool_ = guard_int, guard_bool

    def expect_true(self, *_where: Any) -> bool:
        x = self.number
        return (
            x.trace.expect(x.size() != 0, "a PyTorch check must hold") if self.is_symbolic() else x
        )

    def assume(self, reason: Any) -> None:
        self.number.assume(reason)

    def _decide(self) -> bool | None:
        x = self.number
        return x.trace.builder.env.decide(x.size() != 0) if self.is_symbolic() else bool(x)

    def _guard_or(self, default: bool) -> bool:
        """PyTorch's default holds for every size, or else leads to a check."""
        x, answer = self.number, self._decide()
        if answer is None and x.trace.builder.follows_hints and hint(x.size()) is not None:
            return bool(x)
        return default if answer is None else answer

    def guard_or_false(self, *_where: Any) -> bool:
        return self._guard_or(False)

    def guard_or_true(self, *_where: Any) -> bool:
        return self._guard_or(True)

    def statically_known_true(self, *_where: Any) -> bool:
        return self._decide() is True

    guard_size_oblivious = guard_bool

    # PyTorch's Python helpers put the same questions to a node's environment and expression.

    @property
    def shape_env(self) -> Node:
        return self

    expr = _expr = shape_env

    def evaluate_sym_node(self, node: Node, fallback_value: Any = None, **_: Any) -> bool:
        return node.guard_bool() if fallback_value is None else node._guard_or(fallback_value)

    def _maybe_evaluate_static(self, node: Node) -> bool | None:
        return node._decide()

    add, sub, mul, mod = map(_operator, ("add", "sub", "mul", "mod"))
    truediv = float_truediv = int_truediv = _operator("div")
    floordiv = int_floordiv = _operator("floor_div")
    pow = float_pow = pow_by_natural = _operator("pow")
    eq, ne, lt, le = map(_operator, ("eq", "ne", "lt", "le"))
    gt, ge = _operator("lt", reflected=True), _operator("le", reflected=True)
    sym_min, sym_max, sym_not = map(_operator, ("minimum", "maximum", "not"))
    sym_and = and_ = bitwise_and = _operator("and")
    sym_or = or_ = bitwise_or = _operator("or")
    bitwise_xor, lshift, rshift = map(_operator, ("xor", "shift_left", "shift_right"))
    neg, abs, floor, ceil, trunc = map(_operator, ("neg", "abs", "floor", "ceil", "trunc"))
    sym_float, sym_int, pos = _operator("float"), _operator("trunc"), clone

    def round(self, digits: int | None = None) -> Node:
        return Node(round(self.number, digits))

    def is_integer(self) -> Node:
        return Node(self.number % 1 == 0)

    def sym_ite(self, if_true: Node, if_false: Node) -> Node:
        x = self.number
        if not self.is_symbolic() or not if_true.is_int():
            return if_true if x else if_false
        return Node(x * if_true.number + (1 - x) * if_false.number)

    def sym_sum(self, nodes: Sequence[Node]) -> Node:
        return Node(sum(node.number for node in nodes))

    def is_contiguous(self, sizes: Sequence[Node], strides: Sequence[Node]) -> Node:
        return Node(_is_dense(range(len(sizes)), sizes, strides))

    def is_non_overlapping_and_dense(self, sizes: Sequence[Node], strides: Sequence[Node]) -> Node:
        orders = (range(len(sizes)), range(len(sizes))[::-1], *CHANNELS_LAST.values())
        return Node(any(_is_dense(order, sizes, strides) for order in orders))

    is_channels_last_contiguous_2d, is_channels_last_contiguous_3d = map(_is_channels_last, (4, 5))
    is_channels_last_strides_2d, is_channels_last_strides_3d = map(_prefers_channels_last, (4, 5))


for _name in MATH_FUNCTIONS:
    setattr(Node, f"sym_{_name}", _operator(_name))


def _as_in_python(name: str, usual: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's own numbers keep its methods."""

    @functools.wraps(usual)
    def method(self: Any, *others: Any) -> Any:
        number = getattr(self.node, "number", None)
        if not isinstance(number, Scalar):
            return usual(self, *others)
        made = getattr(number, name)(*map(scalar_in, others))
        return usual(self, *others) if made is NotImplemented else wrap(made)

    return method


for _name in "__floordiv__", "__rfloordiv__", "__pow__", "__rpow__", "__round__":
    for _kind in "SymInt", "SymFloat":
        patches.install(f"torch:{_kind}.{_name}", functools.partial(_as_in_python, _name))
