"""Attention's scores and masks, which a generated backward computes again in its tiles."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true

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
_WITH_A_BIAS = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
)
_SCALINGS = (aten.native_dropout.default, aten.mul.Tensor, aten.div.Tensor)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.clone.default)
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
            if not isinstance(x, torch.Tensor) or x.dim() < 2:
                continue
            has_columns = each.target is _PAD or statically_known_true(x.shape[-1] == columns)
            if has_columns and statically_known_true(x.shape[-2] == rows):
                yield each

    for user in users:
        yield from _walk(user, matrices)


def _is_generated(x: torch.Tensor) -> bool:
    cuda_index = x.device.index if x.is_cuda else -1
    dtype = OUR_DTYPES.get(x.dtype)
    return x.dim() > 1 and dtype is not None and _C.generates_attention(cuda_index, dtype.code)


def _changes_weights(softmax: Node) -> bool:
    """As dropout does, which a GPU's kernels lack."""
    after = filter(_stays_in_a_tile, list(_walk(softmax, _forward_users))[1:])
    return any(node.target in _SCALINGS for node in after)


def _repeats(x: Node) -> list[Node]:
    """The nodes that repeat keys or values for each head of a group, if x comes of that."""
    found = [x]
    while found[-1].target in _RESHAPES and not _is_repeat(found[-1]):
        found.append(found[-1].args[0])
    return found if _is_repeat(found[-1]) else []


def _is_repeat(node: Node) -> bool:
    return node.target is aten.expand.default and traced(node).dim() == 5


def _of_softmax(node: Node) -> Iterator[Node]:
    scores = _scores(node)
    if not scores or not _is_generated(products := traced(scores[0])):
        return
    if products.dtype is torch.float32 or not _changes_weights(node):
        yield scores[0]
        yield from _masks(scores[1:], *traced(node).shape[-2:])


def _of_kernel(node: Node, mask: Node | None) -> Iterator[Node]:
    query, key = map(traced, node.args[:2])
    if mask is not None and _is_generated(query) and _stays_in_a_tile(mask):
        yield from _masks([mask], query.shape[-2], key.shape[-2])
        yield from (each for x in node.args[1:3] for each in _repeats(x))


def worth_recomputing(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.target in _SOFTMAXES:
            yield from _of_softmax(node)
        elif node.target is aten._scaled_dot_product_flash_attention_for_cpu.default:
            yield from _of_kernel(node, node.kwargs.get("attn_mask"))
        elif node.target in _WITH_A_BIAS and not any(node.args[5:6]):  # its dropout
            yield from _of_kernel(node, node.args[3])
