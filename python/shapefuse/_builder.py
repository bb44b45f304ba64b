"""Building a graph of primitives from Python. Every front end goes through this."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from shapefuse import _C
from shapefuse._dtypes import BOOL, DTYPES, FLOAT32, INT64, DType

Size: TypeAlias = Any  # an int or a _C.Expr; a condition is a bool or a _C.Expr
Shape: TypeAlias = Sequence[Size]
Operand: TypeAlias = Any  # a Value, a Python number or a Size

_OPS = {name: code for code, name in enumerate(_C.OPS)}
# These two are in step with python/ext/program.c.
_FROM_CALLER, _FROM_CAPTURED, _FROM_RESULTS = range(3)
AS_TENSOR, _AS_UPDATED_TENSOR, AS_NUMBER, _AS_PLAIN_TENSOR = range(4)
_SEEDS_PER_DRAW = 64
# What `sf.stats` calls a product that has no name of its own.


class Source(NamedTuple):
    """Where a program finds an argument, or something that it returns."""

    pool: int
    place: int


def parameter(position: int) -> Source:
    """What the caller passes at this position."""
    return Source(_FROM_CALLER, position)


def result(position: int) -> Source:
    """The graph's output at this position."""
    return Source(_FROM_RESULTS, position)


def dense_strides(shape: Shape) -> list[Size]:
    """Row-major strides."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _binary(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        if reflected:
            return self.builder.constant(other, self.dtype).apply(op, self)
        return self.apply(op, other)

    return method


class Value:
    """A tensor in a graph. Its methods and operators are single primitives: they do not promote,
    and a number among the operands takes the value's dtype."""

    __slots__ = ("_shape", "builder", "dtype", "id")

    def __init__(self, builder: Builder, id: int, dtype: DType | None = None) -> None:
        self.builder, self.id = builder, id
        self.dtype = dtype or DTYPES[builder.graph.dtype(id)]
        self._shape: tuple[Size, ...] | None = None

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def shape(self) -> tuple[Size, ...]:
        if self._shape is None:
            self._shape = self.builder.graph.sizes(self.id)
        return self._shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def _derive(self, build: Callable[..., int], *arguments: Any) -> Value:
        return Value(self.builder, build(self.id, *arguments), self.dtype)

    def apply(self, op: str, *others: Operand) -> Value:
        builder = self.builder
        ids = [(x if isinstance(x, Value) else builder.constant(x, self.dtype)).id for x in others]
        return Value(builder, builder.graph.apply(_OPS[op], self.id, *ids))

    __add__, __radd__ = _binary("add"), _binary("add")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul")
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", reflected=True)
    __le__, __ge__ = _binary("le"), _binary("le", reflected=True)
    __and__, __or__ = _binary("and"), _binary("or")
    eq, ne = _binary("eq"), _binary("ne")
    maximum, minimum = _binary("maximum"), _binary("minimum")

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __invert__(self) -> Value:
        return self.apply("not")

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Chooses by this condition. At least one choice is a Value."""
        dtype = (if_true if isinstance(if_true, Value) else if_false).dtype
        constant = self.builder.constant
        return self.apply("select", constant(if_true, dtype), constant(if_false, dtype))

    def to(self, dtype: DType) -> Value:
        if dtype is self.dtype and type(self) is Value:
            return self
        return Value(self.builder, self.builder.graph.cast(self.id, dtype.code), dtype)

    def bitcast(self, dtype: DType) -> Value:
        return Value(self.builder, self.builder.graph.bitcast(self.id, dtype.code), dtype)

    def checked(self, condition: Value, reason: str) -> Value:
        """This value. A run fails with `reason` if the condition is false at a needed element."""
        return type(self)(
            self.builder, self.builder.graph.checked(self.id, condition.id, reason), self.dtype
        )

    def _reduced(self, id: int, axes: Sequence[int], keep: bool) -> Value:
        result = Value(self.builder, id)
        if not keep:
            return result
        return result.reshape([1 if i in axes else size for i, size in enumerate(self.shape)])

    def reduce(self, op: str, axes: Sequence[int], keep: bool = False) -> Value:
        """With `keep`, the axes stay with size 1. They are counted from the front."""
        return self._reduced(self.builder.graph.reduce(_OPS[op], self.id, axes), axes, keep)

    def arg_reduce(self, op: str, axes: Sequence[int], keep: bool = False) -> Value:
        return self._reduced(self.builder.graph.arg_reduce(_OPS[op], self.id, axes), axes, keep)

    def scan(self, op: str, axis: int) -> Value:
        return Value(self.builder, self.builder.graph.scan(_OPS[op], self.id, axis), self.dtype)

    def reshape(self, shape: Shape) -> Value:
        return self._derive(self.builder.graph.reshape, shape)

    def permute(self, order: Sequence[int]) -> Value:
        return self._derive(self.builder.graph.permute, order)

    def expand(self, shape: Shape) -> Value:
        return self._derive(self.builder.graph.expand, shape)

    def slice(self, axis: int, start: Size, stop: Size, step: Size = 1) -> Value:
        return self._derive(self.builder.graph.slice, axis, start, stop, step)

    def narrow(self, axis: int, start: Size, length: Size, step: Size = 1) -> Value:
        return self._derive(self.builder.graph.narrow, axis, start, length, step)

    def pad(self, before: Shape, after: Shape, fill: Operand) -> Value:
        fill = self.builder.constant(fill, self.dtype)
        return self._derive(self.builder.graph.pad, before, after, fill.id)

    def layout(self, strides: Shape) -> Value:
        return self._derive(self.builder.graph.layout, strides)

    def strided(self, shape: Shape, strides: Shape, offset: Size) -> Value:
        return self._derive(self.builder.graph.strided, shape, strides, offset)

    def gather(self, subscripts: Sequence[Value | int], shape: Shape, wrap: bool = False) -> Value:
        """A subscript is a tensor of indices, or an axis of `shape`."""
        return self._derive(self.builder.graph.gather, _encode(subscripts), shape, wrap)

    def scatter(
        self, op: str, subscripts: Sequence[Value | int], updates: Value, wrap: bool = False
    ) -> Value:
        id = self.builder.graph.scatter(_OPS[op], self.id, _encode(subscripts), updates.id, wrap)
        return Value(self.builder, id, self.dtype)

    def item(self) -> Size:
        return self.builder.graph.item(self.id)

    def nonzero(self) -> Value:
        """The same tensor gives the same count, so that uses of one mask agree in size."""
        known = self.builder.nonzeros
        if self.id not in known:
            known[self.id] = self.builder.graph.nonzero(self.id)
        return Value(self.builder, known[self.id])


class Number(Value):
    """A rank-0 value that stands for a Python number, and so promotes like one."""

    __slots__ = ()

    @staticmethod
    def of(x: Value) -> Number:
        return Number(x.builder, x.id, x.dtype)


def _encode(subscripts: Sequence[Value | int]) -> list[int]:
    return [each.id if isinstance(each, Value) else ~each for each in subscripts]


class Builder:
    """A graph, and what a Python call of it needs: its sources, callbacks and captured objects."""

    def __init__(
        self,
        env: _C.ShapeEnv,
        *,
        on_gpu: bool = False,
        default_float: DType = FLOAT32,
        draw_seeds: Callable[[int], Any] | None = None,
        deterministic: bool = False,
        library: Sequence[Callable[..., Any]] = (),
    ) -> None:
        """`draw_seeds(n)` returns n random int64 on the device, from the host's generator.
        `library` has the host's function for each kind of product."""
        self.env, self.graph = env, _C.Graph(env)
        self.on_gpu, self.default_float = on_gpu, default_float
        self.deterministic, self.library = deterministic, library
        self.allows_tf32 = False  # only for a front end that guards the setting
        self.differentiates = False  # whether the operator being lowered needs a gradient
        self.nonzeros: dict[int, int] = {}
        self.sums: dict[tuple[int, int], Value] = {}  # known by id and axis, with the axis kept
        self.updated: set[int] = set()  # ids of the inputs that the graph will write to
        self._draw_seeds = draw_seeds
        self._seeds: list[Value] = []
        self._given_seeds: Iterator[Value] | None = None
        self._inputs: list[tuple[int, int, int]] = []
        self._input_positions: dict[int, int] = {}
        self._calls: list[Callable[..., Any]] = []
        self._captured: list[Any] = []

    def proves(self, condition: Size) -> bool:
        if isinstance(condition, int):
            return bool(condition)
        return self.env.decide(condition) is True

    def holds(self, condition: Size) -> bool:
        """Answers a question on which an operator's meaning turns, such as whether a size is 1.
        A front end that can trace again overrides this to guard."""
        return self.proves(condition)

    def broadcast_shape(self, shapes: Sequence[Shape]) -> list[Size]:
        rank = max(map(len, shapes))
        columns = (
            [each[axis] for each in shapes if len(each) >= -axis] for axis in range(-rank, 0)
        )
        return [next((size for size in sizes if not self.holds(size == 1)), 1) for sizes in columns]

    def detach(self, x: Value) -> Value:
        """Says that a result does not depend on x, for a front end that differentiates."""
        return x

    def same_shape(self, a: Shape, b: Shape) -> bool:
        return len(a) == len(b) and all(self.proves(x == y) for x, y in zip(a, b, strict=True))

    def check(self, condition: Size, reason: str) -> None:
        if not isinstance(condition, int):
            self.env.check(condition, reason)
        elif not condition:
            raise _C.ShapeError(reason)

    def capture(self, held: Any) -> Source:
        """Keeps an object in the program, to be an input or to be returned."""
        self._captured.append(held)
        return Source(_FROM_CAPTURED, len(self._captured) - 1)

    def input(
        self, source: Source, name: str, dtype: DType, shape: Shape, strides: Shape | None
    ) -> Value:
        x = Value(self, self.graph.input(name, dtype.code, shape, strides), dtype)
        self._input_positions[x.id] = len(self._inputs)
        self._inputs.append((*source, AS_TENSOR))
        return x

    def assume_not_negated(self, input: Value) -> None:
        """Spares each call asking, which takes longer than reading the tensor does."""
        position = self._input_positions[input.id]
        self._inputs[position] = (*self._inputs[position][:2], _AS_PLAIN_TENSOR)

    def scalar_input(self, source: Source, name: str, dtype: DType) -> Value:
        """Takes a number, or a tensor that holds one."""
        self._inputs.append((*source, AS_NUMBER))
        return Value(self, self.graph.scalar_input(name, dtype.code), dtype)

    def size_input(self, source: Source, name: str, size: Size) -> None:
        self._inputs.append((*source, AS_NUMBER))
        self.graph.size_input(name, size)

    def constant(self, x: Operand, dtype: DType) -> Value:
        """A number, size or value, converted to `dtype`."""
        if isinstance(x, Value):
            return x.to(dtype)
        if isinstance(x, int) and -(1 << 63) <= x < 1 << 63:
            return Value(self, self.graph.integer(dtype.code, x), dtype)
        if isinstance(x, int | float):
            return Value(self, self.graph.real(dtype.code, x), dtype)
        return Value(self, self.graph.size_value(x)).to(dtype)

    def full(self, shape: Shape, fill: Operand, dtype: DType) -> Value:
        return self.constant(fill, dtype).expand(shape)

    def iota(self, length: Size, trailing: int = 0) -> Value:
        """0, 1, ..., followed by `trailing` axes of size 1."""
        x = Value(self, self.graph.iota(length))
        return x.reshape([length, *[1] * trailing]) if trailing else x

    def cat(self, parts: Sequence[Value], axis: int) -> Value:
        return Value(self, self.graph.cat([part.id for part in parts], axis))

    def assert_true(self, x: Value, reason: str) -> None:
        """Makes a run fail unless the one element of x is true."""
        self.check(x.to(BOOL).item() == 1, reason)

    def next_seed(self) -> Value:
        """A rank-0 int64 that differs for every use and every run."""
        if self._given_seeds is not None:
            return next(self._given_seeds)
        if not self._seeds:
            draw = self._draw_seeds
            if draw is None:
                raise _C.ArgumentError("this front end has no generator. Pass random numbers in.")
            kind = (INT64, [_SEEDS_PER_DRAW], [1])
            (drawn,) = self.call("seeds", draw, [], [_SEEDS_PER_DRAW], [kind], has_effects=True)
            self._seeds = [drawn] * _SEEDS_PER_DRAW
        return self._seeds.pop().narrow(0, len(self._seeds), 1).reshape([])

    @contextlib.contextmanager
    def seeds_from(self, first: Value) -> Iterator[None]:
        """Makes the random numbers drawn inside a function of one seed, so that they can repeat."""
        self._given_seeds = (first + step for step in itertools.count())
        try:
            yield
        finally:
            self._given_seeds = None

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        operands: Sequence[Value],
        sizes: Shape,
        results: Sequence[tuple[DType, Shape, Shape]],
        has_effects: bool = False,
        is_barrier: bool = False,
    ) -> list[Value]:
        """Has each run call `function(*operands, *sizes)`, which returns fresh tensors of the given
        dtypes, shapes and strides: one alone, or a tuple."""
        self._calls.append(function)
        types = [(dtype.code, shape, strides) for dtype, shape, strides in results]
        ids = [x.id for x in operands]
        token = len(self._calls) - 1
        made = self.graph.call(name, token, ids, list(sizes), types, has_effects, is_barrier)
        return [Value(self, id) for id in made]

    def product(
        self,
        op: str,
        name: str | None,
        operands: Sequence[Value | None],
        attributes: dict[str, Any],
        results: Mapping[int, Shape | None],
    ) -> list[Value | None]:
        """By slot, as in shapefuse/products.h. A result that is given no strides gets those that
        the library likes, which for a matmul are row-major."""
        ids = [0 if x is None else x.id for x in operands]
        is_open = not op.endswith("matmul") and any(strides is None for strides in results.values())
        made = self.graph.product(_OPS[op], name, ids, attributes, dict(results), is_open)
        return [Value(self, id) if id else None for id in made]

    def output(self, x: Value, strides: Shape | None = None) -> Source:
        return Source(_FROM_RESULTS, self.graph.output(x.id, strides))

    def output_size(self, size: Size) -> Source:
        return Source(_FROM_RESULTS, self.graph.output_size(size))

    def output_view(
        self, base: Value | Source, shape: Shape, strides: Shape, offset: Size
    ) -> Source:
        """A window on an input, or on an earlier output."""
        of_input = isinstance(base, Value)
        place = self._input_positions[base.id] if isinstance(base, Value) else base.place
        return Source(
            _FROM_RESULTS, self.graph.output_view(of_input, place, shape, strides, offset)
        )

    def update(self, input: Value, x: Value) -> None:
        position = self._input_positions[input.id]
        self._inputs[position] = (*self._inputs[position][:2], _AS_UPDATED_TENSOR)
        self.graph.update(input.id, x.id)

    def compile(
        self,
        framework: _C.Framework,
        parameters: int,
        returns: Source | list[Source],
        options: Mapping[str, Any],
    ) -> _C.Program:
        """A program that takes `parameters` arguments, and returns one object or a tuple."""
        options = dict(options)
        products = tuple(self.library) if options.pop("use_libraries", True) else None
        return _C.Program(
            graph=self.graph,
            framework=framework,
            options=options,
            products=products,
            calls=tuple(self._calls),
            captured=tuple(self._captured),
            parameters=parameters,
            inputs=self._inputs,
            returns=[(*each, 0) for each in (returns if isinstance(returns, list) else [returns])],
            returns_one=not isinstance(returns, list),
            deterministic=self.deterministic,
            allows_tf32=self.allows_tf32,
        )
