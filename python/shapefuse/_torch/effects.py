"""Calls that do more than compute their results: what they are, and keeping them in the graph."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch.partitioners import must_recompute
from torch._higher_order_ops.effects import has_effects
from torch._library.utils import is_builtin
from torch.fx import Graph

from shapefuse._torch import patches, wrappers

# PyTorch orders these by their operands, or they only describe the program.
_WELL_KNOWN = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "profiler")
_CHECKS = (torch.ops.aten._assert_async.default, torch.ops.aten._linalg_check_errors.default)


def is_custom(op: Any) -> bool:
    """Whether it is an operator that may do anything."""
    is_operator = isinstance(op, torch._ops.OpOverload)
    return is_operator and not is_builtin(op) and op.namespace not in _WELL_KNOWN


def is_declared(op: Any) -> bool:
    """Whether PyTorch has been told, in either of its ways, that the operator has an effect."""
    return op in torch.fx.node._side_effectful_functions or has_effects(op)


class _WithCustomEffects(set[Any]):
    """PyTorch's set of the functions that are never dead code. An operator that neither returns
    nor writes anything can only be there for its effect, or to raise an error."""

    def __contains__(self, op: Any) -> bool:
        is_bare = op in _CHECKS or (
            is_custom(op) and not (op._schema.returns or op._schema.is_mutable)
        )
        return super().__contains__(op) or (is_bare and wrappers.is_tracing_for_us())


def keep_alive() -> None:
    patches.install("torch.fx.node:_side_effectful_functions", _WithCustomEffects)


@contextlib.contextmanager
def kept_in_place(joint: Graph) -> Iterator[None]:
    """Has the partitioner run each custom operator once, in the pass and the order of eager. What
    follows an effect in the backward stays behind it."""
    calls = {node for node in joint.nodes if is_custom(node.target) and not must_recompute(node)}
    if not calls:
        yield
        return
    follows_an_effect = False
    for node in joint.nodes:
        tag = node.meta.get("partitioner_tag")
        if tag == "is_forward" and node in calls:
            node.meta["partitioner_tag"] = "must_be_in_forward"
        elif tag == "is_backward" and (follows_an_effect or node in calls):
            node.meta["partitioner_tag"] = "must_be_in_backward"
            follows_an_effect = follows_an_effect or node.is_impure()
    reordering = "torch._functorch.partitioners:reordering_to_mimic_autograd_engine"
    with (
        torch._functorch.config.patch(cse=False),
        patches.applied(reordering, lambda usual: (lambda x: x) if follows_an_effect else usual),
    ):
        yield
