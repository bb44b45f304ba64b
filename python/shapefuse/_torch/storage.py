"""Where PyTorch expects each tensor of a graph to lie in memory.

Values have no layout. It matters only where someone else looks: in outputs, in the operands of
library calls, and in as_strided.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import Max

from shapefuse import _C
from shapefuse._builder import Builder, Shape, Size, Source, Value
from shapefuse._dtypes import INT64
from shapefuse._torch.sizes import Sizes, Untranslatable, expression

aten = torch.ops.aten

Node: TypeAlias = Any  # torch.fx.Node, whose arguments' declared type is too wide to be of use


def traced(node: Node) -> Any:
    """The fake tensor, or symbolic number, that tracing gave a node."""
    return node.meta.get("val")


def leaves(value: Any) -> list[Any]:
    return tree_leaves(value) if isinstance(value, list | tuple) else [value]


def _viewed(node: Node) -> Node | None:
    if node.target is operator.getitem:
        return _viewed(node.args[0])
    is_view = isinstance(node.target, torch._ops.OpOverload) and node.target.is_view
    is_view = is_view or node.target in (aten._unsafe_view.default, aten.copy_.default)
    return node.args[0] if is_view and isinstance(node.args[0], torch.fx.Node) else None


def root(node: Node) -> Node:
    """The input or the fresh result in whose memory a node lies."""
    while (viewed := _viewed(node)) is not None:
        node = viewed
    return node


class Storage:
    def __init__(self, builder: Builder, sizes: Sizes, values: dict[Node, Any]) -> None:
        self.builder, self.sizes, self.values = builder, sizes, values
        self._bases: dict[Node, Node] = {}
        # For a view, the nearest node above it whose offset from the base is known, and the offset.
        self._anchors: dict[Node, tuple[Node, Size]] = {}
        self._inputs: dict[Node, Callable[[], Size]] = {}
        self._in_memory: set[Node] = set()
        self._layouts: dict[Node, Value] = {}
        self._outputs: dict[Node, Source] = {}

    def add_input(self, node: Node, storage_offset: Callable[[], Size]) -> None:
        self._inputs[node] = storage_offset
        self._in_memory.add(node)

    def add_call_result(self, node: Node) -> None:
        self._in_memory.add(node)

    def is_in_memory(self, node: Node) -> bool:
        return node in self._in_memory

    def add_view(self, node: Node, of: Node) -> None:
        self._bases[node] = self.base(of)
        self._anchors[node] = self._anchor(of)

    def base(self, node: Node) -> Node:
        return self._bases.get(node, node)

    def _anchor(self, node: Node) -> tuple[Node, Size]:
        return self._anchors.get(node, (node, 0))

    def strides(self, node: Node) -> list[Size]:
        return self.strides_of(traced(node), traced(self.base(node)))

    def strides_of(self, tensor: torch.Tensor, base: torch.Tensor) -> list[Size]:
        """PyTorch multiplies up strides from max(1, size). That differs from the size only in an
        empty tensor, and would hide from the compiler that the axes are contiguous."""

        def without_floors(stride: Any) -> Size:
            floors = () if isinstance(stride, int) else expression(stride).atoms(Max)
            if not floors:
                return self.sizes.of(stride)
            lengths = {expression(size) for size in (*tensor.shape, *base.shape)}
            bare = {m: m.args[1] for m in floors if m.args[0] == 1 and len(m.args) == 2}
            bare = {floor: size for floor, size in bare.items() if size in lengths}
            return self.sizes.translate(expression(stride).xreplace(bare))

        return [without_floors(stride) for stride in tensor.stride()]

    def _offset(self, node: Node) -> Size:
        """From the first element of the base."""
        anchor, offset = self._anchor(node)
        ours, theirs = traced(node).storage_offset(), traced(anchor).storage_offset()
        if isinstance(ours, int) and isinstance(theirs, int):
            return offset + ours - theirs
        return offset + self.sizes.translate((expression(ours) - expression(theirs)).expand())

    def _place(self, of: Node, storage_offset: Size | None) -> Size:
        """as_strided's offset, which counts from the start of the storage, from the base."""
        if storage_offset is None:
            return self._offset(of)
        base = self.base(of)
        if base in self._inputs:  # PyTorch does not guard on where an input starts
            return storage_offset - self._inputs[base]()
        return storage_offset - self.sizes.of(traced(base).storage_offset())

    def _stored(self, base: Node) -> Value:
        if base in self._in_memory:
            return self.values[base]
        if base not in self._layouts:
            self._layouts[base] = self.values[base].layout(self.strides(base))
        return self._layouts[base]

    def laid_out(self, node: Node) -> Value:
        """The node's value, with the strides that it was traced with."""
        x, base = self.values[node], self.base(node)
        if base is node:
            return self._stored(node)
        try:
            return self._stored(base).strided(x.shape, self.strides(node), self._offset(node))
        except Untranslatable:  # a slice at a place that comes from data
            return x

    def as_strided(
        self, node: Node, of: Node, shape: Shape, strides: Shape, storage_offset: Size = None
    ) -> Value:
        offset = self._place(of, storage_offset)
        self._bases[node], self._anchors[node] = self.base(of), (node, offset)
        return self._stored(self.base(of)).strided(shape, strides, offset)

    def _span(self, node: Node) -> Value:
        """The memory from its first element to its last."""
        shape = self.values[node].shape
        last = sum((n - 1) * stride for n, stride in zip(shape, self.strides(node), strict=True))
        length = _C.sym_select(math.prod(shape) == 0, 0, last + 1)
        return self._stored(self.base(node)).strided([length], [1], self._offset(node))

    def as_strided_scatter(
        self, of: Node, source: Value, shape: Shape, strides: Shape, storage_offset: Size = None
    ) -> Value:
        x, own_strides, start = self.values[of], self.strides(of), self._offset(of)
        flat = self._span(of)
        places = self.builder.constant(self._place(of, storage_offset) - start, INT64)
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            places = places + self.builder.iota(size, len(shape) - 1 - axis) * stride
        written = flat.scatter("copy", [places], source.to(x.dtype).expand(shape))
        return written.layout([1]).strided(x.shape, own_strides, 0)

    def output(self, node: Node, keeps_strides: bool) -> Source:
        """A view comes back as a view, so that it shares memory as it would in eager. So does what
        must keep its strides, since `pad_outputs` leaves alone whatever is viewed."""
        x, base = self.values[node], self.base(node)
        exact = self.sizes.of_each(traced(node).stride())
        try:
            offset = self._offset(node)
        except Untranslatable:
            return self.builder.output(x, exact)
        if base in self._inputs:
            return self.builder.output_view(self.values[base], x.shape, exact, offset)
        strides = self.strides(base)
        if base not in self._outputs:
            stored = self._layouts.get(base, self.values[base])  # one copy serves a call too
            self._outputs[base] = self.builder.output(stored, strides)
        if base is node and not keeps_strides and self.builder.same_shape(strides, exact):
            return self._outputs[base]
        return self.builder.output_view(self._outputs[base], x.shape, exact, offset)

    def output_copy(self, node: Node) -> Source:
        """In memory of its own, with the same strides, though they skip or repeat elements."""
        x, exact = self.values[node], self.sizes.of_each(traced(node).stride())
        if is_non_overlapping_and_dense_or_false(traced(node)):
            copy = self.builder.output(x, self.strides(node))
        else:
            copy = self.builder.output(self._span(node), [1])
        return self.builder.output_view(copy, x.shape, exact, 0)
