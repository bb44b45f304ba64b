"""Attention's scores and masks, which a generated backward computes again in its tiles."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import size_hint, statically_known_true

from shapefuse import _C
from shapefuse._torch.host import OUR_DTYPES
from shapefuse._torch.storage import Node, traced

aten = torch.ops.aten

_MATMULS = (aten.mm.default, aten.bmm.default, aten.baddbmm.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_PAD = aten.constant_pad_nd.default  # which aligns the rows of a bias
_ELEMENT_BY_ELEMENT = (
    operator.getitem,
    aten._to_copy.default,
    aten._unsafe_view.default,
    aten.native_dropout.default,
    aten.tril.default,
    aten.triu.default,
    _PAD,
    aten.full.default,
    aten.ones.default,
    *_SOFTMAXES,
)
# Where each has its dropout. Any bias comes fourth, and `is_causal` next after the dropout.
_KERNELS = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: 3,
    aten._scaled_dot_product_flash_attention.default: 3,
    aten._scaled_dot_product_cudnn_attention.default: 5,
    aten._scaled_dot_product_efficient_attention.default: 5,
}
_SCALINGS = (aten.native_dropout.default, aten.mul.Tensor, aten.div.Tensor)
_REARRANGEMENTS = (
    aten._unsafe_view.default,
    aten.clone.default,
    aten.expand.default,
    aten.transpose.int,
    aten.view.default,
)
_FARTHEST_LOOK = 32


def _stays_in_a_tile(node: Node) -> bool:
    op: Any = node.target
    if op is operator.getitem:
        return _stays_in_a_tile(node.args[0]) and not getattr(node.args[0].target, "is_view", True)
    is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ())
    return is_pointwise or op in _ELEMENT_BY_ELEMENT or getattr(op, "is_view", False)


def _walk(first: Node, neighbours: Callable[[Node], Any]) -> Iterator[Node]:
    """Breadth first. It goes on only from the nodes that stay in a tile."""
    found = [first]
    for node in found:
        yield node
        if node is first or _stays_in_a_tile(node):
            found += [each for each in neighbours(node) if each not in found]


def _forward_users(node: Node) -> list[Node]:
    return [
        user
        for user in node.users
        if user.meta.get("partitioner_tag") != "is_backward"
        and user.target is not aten.sym_size.int
    ]


def _scores(softmax: Node) -> list[Node]:
    """The nodes from the first matmul to the second, or none if the forward needs them."""
    if softmax.args[1] not in (-1, traced(softmax).dim() - 1):
        return []
    behind = _walk(softmax, lambda node: node.all_input_nodes)
    near = (node for node, _ in zip(behind, range(_FARTHEST_LOOK), strict=False))
    first = next((node for node in near if node.target in _MATMULS), None)
    if first is None:
        return []
    after = list(_walk(first, _forward_users))[1:]
    inside = list(filter(_stays_in_a_tile, after))
    ends = [node for node in after if node not in inside]
    is_attention = len(ends) == 1 and ends[0].target in _MATMULS and ends[0].args[0] in inside
    return [first, *inside, *ends] if is_attention else []


def _masks(users: list[Node], rows: Any, columns: Any) -> Iterator[Node]:
    """What these nodes read, directly or not, that is cheap and has whole matrices."""

    def matrices(node: Node) -> Iterator[Node]:
        for each in filter(_stays_in_a_tile, node.all_input_nodes):
            x = traced(each)
            if not isinstance(x, torch.Tensor) or x.dim() < 2:
                continue
            has_columns = each.target is _PAD or statically_known_true(x.shape[-1] == columns)
            if has_columns and statically_known_true(x.shape[-2] == rows):
                yield each

    for user in users:
        yield from _walk(user, matrices)


def _is_generated(query: Node, value: Node) -> bool:
    x, dtype = traced(value), OUR_DTYPES.get(traced(value).dtype)
    if x.dim() < 2 or dtype is None:
        return False
    width = max(size_hint(traced(each).shape[-1], 0) for each in (query, value))
    return _C.generates_attention(x.device.index if x.is_cuda else -1, dtype.code, width)


def _changes_weights(softmax: Node) -> bool:
    """As dropout does, which a GPU's kernels lack."""
    after = filter(_stays_in_a_tile, list(_walk(softmax, _forward_users))[1:])
    return any(node.target in _SCALINGS for node in after)


def _enlarges(node: Node) -> bool:
    if node.target is aten._to_copy.default:
        return bool(traced(node).itemsize > traced(node.args[0]).itemsize)
    return node.target is aten.expand.default and traced(node).dim() == 5


def _enlargements(operands: Iterable[Node]) -> Iterator[Node]:
    """The nodes that widen operands, or repeat them for each head of a group, and what follows."""
    for x in operands:
        chain = [x]
        while chain[-1].target in _REARRANGEMENTS or _enlarges(chain[-1]):
            chain.append(chain[-1].args[0])
        while chain and not _enlarges(chain[-1]):
            chain.pop()
        yield from chain


def _is_from_flex(node: Node) -> bool:
    return any(function is flex_attention for _, function in node.meta.get("source_fn_stack", []))


def _of_softmax(node: Node) -> Iterator[Node]:
    scores = _scores(node)
    if not scores:
        return
    (query, key), value = scores[0].args[-2:], scores[-1].args[-1]
    dtype = traced(value).dtype
    # Only flex_attention widens its operands and yet multiplies 16 bits going back.
    if traced(query).dtype is not dtype and not _is_from_flex(node):
        return
    if _is_generated(query, value) and (dtype is torch.float32 or not _changes_weights(node)):
        yield scores[0]
        yield from _masks(scores[1:-1], *traced(node).shape[-2:])
        yield from _enlargements([query, key, value])


def _of_kernel(node: Node, place: int) -> Iterator[Node]:
    query, key, value = node.args[:3]
    mask = node.args[3] if place > 3 else node.kwargs.get("attn_mask")
    dropout, is_causal = [*node.args[place:], None, None][:2]
    is_made = mask is not None and _stays_in_a_tile(mask)
    if not dropout and (is_made or is_causal) and _is_generated(query, value):
        yield from _masks([mask] * is_made, traced(query).shape[-2], traced(key).shape[-2])
        yield from _enlargements([key, value])


def worth_recomputing(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.target in _SOFTMAXES:
            yield from _of_softmax(node)
        elif node.target in _KERNELS:
            yield from _of_kernel(node, _KERNELS[node.target])
