"""Splitting a joint graph into its forward and backward."""

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from shapefuse import _C
from shapefuse._operators import find_lowering
from shapefuse._torch.host import OUR_DTYPES
from shapefuse._torch.storage import Node, traced


def new_seed(number: int) -> torch.Tensor:
    """A graph node: a fresh rank-0 int64. The number keeps it from being merged with another."""
    raise _C.Error(
        "a checkpointed region draws random numbers, in a graph that Shapefuse cannot compile. "
        "Move the operators that sf.stats() lists as fallbacks out of the compiled function."
    )


def with_seed(seed: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
    """A graph node: a random operator whose numbers depend on the seed alone."""
    return new_seed(0)


def _can_take_a_seed(node: Node) -> bool:
    x = traced(node)[0] if isinstance(traced(node), list | tuple) else traced(node)
    lowered = find_lowering(str(node.target)) and node.kwargs.get("generator") is None
    return bool(lowered) and x.dtype in OUR_DTYPES and x.dtype.is_floating_point


def _seed_checkpointed_draws(module: GraphModule) -> None:
    """To draw the same numbers again, PyTorch would save and restore its generator. A kernel needs
    only its seed, and so can still fuse. What PyTorch draws itself is saved instead."""
    graph = module.graph
    for number, node in enumerate(list(graph.nodes)):
        tags = getattr(node.target, "tags", ())
        if torch.Tag.nondeterministic_seeded not in tags or not must_recompute(node):
            continue
        several = isinstance(traced(node), list | tuple)
        if not _can_take_a_seed(node):
            for each in (node, *(node.users if several else ())):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            continue
        with graph.inserting_before(node):
            seed = graph.call_function(new_seed, (number,))
        like = traced(node)[0] if several else traced(node)
        seed.meta = {key: node.meta[key] for key in ("partitioner_tag",) if key in node.meta}
        with like.fake_mode:
            seed.meta["val"] = like.new_empty((), dtype=torch.int64)
        seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        node.target, node.args = with_seed, (seed, node.target, *node.args)
    module.recompile()


def partition(module: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    if any(map(must_recompute, module.graph.nodes)):
        _seed_checkpointed_draws(module)
    return min_cut_rematerialization_partition(module, inputs, **options)
