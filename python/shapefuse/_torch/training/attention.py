"""Attention's scores and masks, which a generated backward computes again in its tiles."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true

from shapefuse._torch.storage import Node, traced

aten = torch.ops.aten

_MATMULS = (aten.mm.default, aten.bmm.default, aten.baddbmm.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_ELEMENT_BY_ELEMENT = (
    operator.getitem,
    aten._to_copy.default,
    aten._unsafe_view.default,
    aten.native_dropout.default,
    aten.tril.default,
    aten.triu.default,
    aten.full.default,
    aten.ones.default,
    *_SOFTMAXES,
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
    """The nodes from the first matmul up to the second, or none if the forward needs them."""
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
    return [first, *inside] if is_attention else []


def _masks(users: list[Node], rows: Any, columns: Any) -> Iterator[Node]:
    """What these nodes read, directly or not, that is cheap and has whole matrices."""

    def matrices(node: Node) -> Iterator[Node]:
        for each in filter(_stays_in_a_tile, node.all_input_nodes):
            x = traced(each)
            is_stack = isinstance(x, torch.Tensor) and x.dim() > 1
            if is_stack and statically_known_true((x.shape[-2] == rows) & (x.shape[-1] == columns)):
                yield each

    for user in users:
        yield from _walk(user, matrices)


def _is_generated(node: Node) -> bool:
    x = traced(node.args[0])
    return bool(x.is_cpu) and x.dtype is torch.float32 and x.dim() > 1


def worth_recomputing(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.target in _SOFTMAXES and _is_generated(node) and (scores := _scores(node)):
            yield scores[0]
            yield from _masks(scores[1:], *traced(node).shape[-2:])
        elif node.target is aten._scaled_dot_product_flash_attention_for_cpu.default:
            mask = node.kwargs.get("attn_mask")
            if mask is not None and _is_generated(node) and _stays_in_a_tile(mask):
                yield from _masks([mask], *(traced(x).shape[-2] for x in node.args[:2]))
