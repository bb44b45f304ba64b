"""The logits of a loss, which the backward computes again where they are large."""

import torch
from torch.fx.experimental.symbolic_shapes import size_hint, statically_known_true

from shapefuse import _C
from shapefuse._torch.storage import Node, traced

aten = torch.ops.aten

_MATMULS = (aten.mm.default, aten.addmm.default)
_KEEPING_COLUMNS = (
    aten.view.default,
    aten._unsafe_view.default,
    aten._to_copy.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.clone.default,
    aten.detach.default,
    aten.alias.default,
)


def keeps_columns(node: Node, of: Node) -> bool:
    x, y = traced(of), traced(node)
    if node.target not in _KEEPING_COLUMNS and torch.Tag.pointwise not in getattr(
        node.target, "tags", ()
    ):
        return False
    return bool(x.dim() and y.dim()) and statically_known_true(x.shape[-1] == y.shape[-1])


def _is_large(matmul: Node) -> bool:
    rows, columns = traced(matmul).shape
    depth = traced(matmul.args[-1]).shape[0]
    fewest = _C.fewest_recomputed_rows(size_hint(columns, 0), size_hint(depth, 0))
    return fewest < 2**63 - 1 and not statically_known_true(rows < fewest)


def _is_needed_elsewhere(node: Node, chain: list[Node]) -> bool:
    """By the forward, or by the caller."""
    return any(
        user not in chain
        and user.target is not aten.sym_size.int
        and user.meta.get("partitioner_tag") != "is_backward"
        and (user.target not in _KEEPING_COLUMNS or _is_needed_elsewhere(user, chain))
        for user in node.users
    )


def worth_recomputing(log_softmax: Node) -> list[Node]:
    """The nodes from a matmul up to this one, or none if the logits had better be saved."""
    if log_softmax.args[1] not in (-1, traced(log_softmax).dim() - 1):
        return []
    chain = [log_softmax, log_softmax.args[0]]
    while chain[-1].target not in _MATMULS:
        tensors = (x for x in chain[-1].all_input_nodes if isinstance(traced(x), torch.Tensor))
        source = next(tensors, None)
        if source is None or not keeps_columns(chain[-1], source):
            return []
        chain.append(source)
    if not _is_large(chain[-1]) or any(_is_needed_elsewhere(node, chain) for node in chain[1:]):
        return []
    return chain[1:]
