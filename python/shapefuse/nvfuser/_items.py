"""What a definition's tensors and scalars become while it is lowered to a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shapefuse import _C
from shapefuse._builder import Builder, Shape, Size, Source, Value, parameter
from shapefuse._dtypes import BOOL, FLOAT64, INT64
from shapefuse._operators.promotion import is_literal
from shapefuse._torch.products import LIBRARY
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._types import Category

# Odd, so that distinct counts give distinct keys.
_KEY_STEP = 0x1E3779B97F4A7C15
_STREAMS_PER_OFFSET = 4
_LIBRARY = [torch.no_grad()(function) for function in LIBRARY]


class Window(NamedTuple):
    """Where a tensor's elements lie in the memory of an input."""

    position: int
    strides: Shape


@dataclass(frozen=True, eq=False)
class Item:
    """A tensor or a scalar. A scalar that the host knows is a number or a size expression."""

    dtype: DataType
    parts: tuple[Any, ...]  # the real part, and then the imaginary one if it is complex
    is_tensor: bool = True
    expanded: frozenset[int] = frozenset()  # the axes that repeat one element
    strides: Shape | None = None  # the layout that it must have as an output
    window: Window | None = None  # if it only rearranges an input
    padding: Shape | None = None  # of a pad's result: the width before each axis

    @property
    def real(self) -> Any:
        return self.parts[0]

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.real.shape if self.is_tensor else ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def category(self) -> Category:
        return types.category(self.dtype)

    @property
    def is_on_host(self) -> bool:
        return not isinstance(self.real, Value)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.real, int | float)

    def restrided(self, change: Callable[[Shape], Shape]) -> Window | None:
        return self.window and Window(self.window.position, change(self.window.strides))

    def with_an_axis(self) -> Item:
        """A tensor of rank 0 as one of shape [1]. Anything else stays as it is."""
        return self.map(lambda x: x.reshape([1])) if self.is_tensor and not self.rank else self

    def ranked_like(self, other: Item) -> Item:
        """Undoes `with_an_axis`, if `other` has rank 0."""
        return self if other.rank else self.map(lambda x: x.reshape([]))

    def map(self, move: Callable[[Value], Value], **marks: Any) -> Item:
        """Treats each part of a tensor alike."""
        return Item(self.dtype, tuple(move(part) for part in self.parts), **marks)


def plain(size: Size) -> Size:
    """An expression that is only a number, as that number."""
    literal = size.literal if isinstance(size, _C.Expr) else None
    return size if literal is None else literal


def host_scalar(dtype: DataType, number: Any) -> Item:
    """Converts a number, or a size expression, as a cast would."""
    category = types.category(dtype)
    if isinstance(number := plain(number), _C.Expr):
        return Item(dtype, (number,), is_tensor=False)
    parts: tuple[Any, ...]
    if category is Category.COMPLEX:
        parts = (float(number.real), float(number.imag))
    elif category is Category.FLOAT:
        parts = (float(number.real),)
    elif category is Category.BOOL:
        parts = (bool(number),)
    else:
        half = 1 << (8 * types.storage(dtype).bytes - 1)
        try:
            parts = ((int(number.real) + half) % (2 * half) - half,)
        except (OverflowError, ValueError):
            raise _C.DTypeError(f"{number} cannot become {dtype}. Use a finite number.") from None
    return Item(dtype, parts, is_tensor=False)


def common_type(*operands: Item) -> DataType:
    return types.common_type((x.is_tensor + (x.rank > 0), x.dtype) for x in operands)


class Lowering(Builder):
    """A graph that is being built from a definition.

    Whether a computed axis has size 1, and so broadcasts, is known only from real inputs. With
    `is_dry`, which checks each call as it is made, such questions stay open. Otherwise the inputs
    at hand answer them, and other inputs that would answer differently get a graph of their own.
    Scheduling calls are checked on a dry graph that `assumes_equal_sizes`, as they usually are.
    """

    def __init__(
        self,
        *,
        is_dry: bool,
        on_gpu: bool = False,
        parameters: int = 0,
        assumes_equal_sizes: bool = False,
    ) -> None:
        super().__init__(_C.ShapeEnv(), on_gpu=on_gpu, library=_LIBRARY)
        self.is_dry, self._assumes_equal_sizes = is_dry, assumes_equal_sizes
        self.parameters = parameters  # the definition's inputs, and then the extra ones
        self.inputs: dict[int, Value] = {}  # the tensors as they are passed, by position
        self.example_layouts: dict[int, tuple[Shape, Shape]] = {}  # the sizes and strides at hand
        self.updated_positions: set[int] = set()
        self.rigid_sizes: set[Size] = set()  # of the inputs' axes that never broadcast
        self.input_items: set[Item] = set()
        self.write_backs: dict[Item, Item] = {}  # what operators leave in those
        self.library_calls: list[str] = []
        self.summed_counts: list[Size] = []
        self.reduced_shapes: list[tuple[Shape, Sequence[int]]] = []  # with the reduced axes
        self.draws = 0  # from PyTorch's generator
        self._generator: tuple[Value, Value] | None = None
        self._stream: tuple[Value, Value] | None = None
        self._streams_used = 0

    def extra_parameter(self) -> Source:
        self.parameters += 1
        return parameter(self.parameters - 1)

    def ask(self, condition: Size) -> bool | None:
        if isinstance(condition, int):
            return bool(condition)
        answer = self.env.decide(condition)
        if answer is None and condition.hint is not None:
            return self.env.guard(condition)
        return answer

    def values(self, x: Item, dtype: DataType) -> tuple[Value, ...]:
        """The parts of x in the graph, converted to `dtype`."""
        own, wanted = types.storage(x.dtype), types.storage(dtype)
        parts = [self.constant(part, own) for part in x.parts]
        if x.dtype is DataType.UInt64 and wanted.is_float:
            high = parts[0].apply("shift_right", 32) & 0xFFFFFFFF
            parts = [high.to(FLOAT64) * 2.0**32 + (parts[0] & 0xFFFFFFFF).to(FLOAT64)]
        if dtype is DataType.UInt64 and own.is_float:
            wide = parts[0].to(FLOAT64)
            parts = [(wide < 2.0**63).select(wide, wide - 2.0**64)]
        if wanted is BOOL and len(parts) == 2:
            return (parts[0].to(BOOL) | parts[1].to(BOOL),)
        real = parts[0].to(wanted)
        if not types.is_complex(dtype):
            return (real,)
        return real, parts[1].to(wanted) if len(parts) == 2 else self.full(real.shape, 0, wanted)

    def value(self, x: Item, dtype: DataType) -> Value:
        return self.values(x, dtype)[0]

    def cast(self, x: Item, dtype: DataType) -> Item:
        return Item(dtype, self.values(x, dtype), x.is_tensor, x.expanded)

    def size(self, x: Item) -> Size:
        """A scalar as a size. One that only a kernel can compute is read back from the device."""
        if x.category is Category.COMPLEX:
            raise _C.DTypeError("a size or an index cannot be complex. Pass an integer.")
        if x.is_constant:
            return host_scalar(DataType.Int, x.real).real
        return x.real if x.is_on_host else x.real.to(INT64).item()

    def _may_broadcast(self, size: Size) -> bool:
        return self.may_be_one(size) and not (isinstance(size, int) or self._assumes_equal_sizes)

    def may_be_one(self, size: Size) -> bool:
        """Whether an axis of this size is a broadcast axis, or could turn out to be one."""
        return size == 1 if isinstance(size, int) else size not in self.rigid_sizes

    def _common_size(self, a: Size, b: Size) -> Size:
        if isinstance(a, int) and a == 1:
            return b
        if isinstance(b, int) and b == 1:
            return a
        if not self._may_broadcast(a):
            return a
        if not self._may_broadcast(b):
            return b
        if self.ask(a == b):
            return a
        is_one = self.ask(a == 1)
        if is_one is not None:
            return b if is_one else a
        return self.env.symbol() if self.is_dry else _C.sym_select(a == 1, b, a)

    def common_shape(self, shapes: Sequence[Shape]) -> list[Size]:
        common: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(common) - len(shape)):
                common[axis] = self._common_size(common[axis], size)
        return common

    def fit(self, x: Value, shape: Shape) -> Value:
        """Prepares x to broadcast to a shape. The graph does the rest, and checks the sizes."""
        for axis, (own, size) in enumerate(zip(x.shape, shape[len(shape) - x.rank :], strict=True)):
            if not self._may_broadcast(own) or self.ask(own == size):
                continue
            if self.ask(own == 1) is not None:
                continue
            if self.is_dry:
                x = x.narrow(axis, 0, size, 0)
            else:
                self.check((own == size) | (own == 1), "only an axis of size 1 can broadcast")
                x = x.narrow(axis, 0, size, _C.sym_select(own == 1, 0, 1))
        return x

    def stretch(self, x: Value, shape: Shape) -> Value:
        return self.fit(x, shape).expand(shape)

    def align_reductions_with(self, shape: Shape) -> None:
        """Nothing says that a reduced axis is as long as the one that its result is broadcast
        along. Where the inputs show that it is, assuming so lets one kernel compute both."""
        for reduced, axes in self.reduced_shapes:
            for axis in axes if len(reduced) == len(shape) else ():
                if not is_literal(shape[axis], 1):
                    self.ask(reduced[axis] == shape[axis])

    def start_stream(self, seed: Value | None = None, offset: Value | None = None) -> None:
        """Says where the next operator's random numbers come from: by default, from PyTorch."""
        if seed is None or offset is None:
            seed, offset = self._generator = self._generator or (
                self.scalar_input(self.extra_parameter(), "generator_seed", INT64)
                + self.input(self.extra_parameter(), "replay_seed", INT64, [], []),
                self.scalar_input(self.extra_parameter(), "generator_offset", INT64),
            )
            offset, self.draws = offset + self.draws, self.draws + 1
        self._stream, self._streams_used = (seed, offset), 0

    def next_seed(self) -> Value:
        assert self._stream is not None and self._streams_used < _STREAMS_PER_OFFSET
        seed, offset = self._stream
        self._streams_used += 1
        return seed + (offset * _STREAMS_PER_OFFSET + self._streams_used) * _KEY_STEP
