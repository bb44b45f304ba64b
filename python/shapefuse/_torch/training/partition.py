"""Splitting a joint graph into its forward and backward."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from shapefuse import _C
from shapefuse._operators import find_lowering
from shapefuse._torch import effects, patches
from shapefuse._torch.host import OUR_DTYPES
from shapefuse._torch.storage import Node, root, traced
from shapefuse._torch.training import attention, logits, peak, saved
from shapefuse._torch.training.activations import Remade

aten = torch.ops.aten

# In a forward graph's `meta`: where its outputs end, and the tensors for its backward begin.
FIRST_SAVED = "shapefuse_first_saved"
_INHERITED = ("partitioner_tag", "recompute", "ac_graph_id")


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


def _is_a_draw(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _draws_kept_apart(graph: Graph) -> contextlib.AbstractContextManager[None]:
    """PyTorch merges equal calls, unless they are in a short list of random operators."""
    draws = [node.target.overloadpacket for node in filter(_is_a_draw, graph.nodes)]
    return patches.applied("torch._functorch.compile_utils:rand_ops", lambda usual: usual + draws)


def _zeros_kept_apart(graph: Graph) -> contextlib.AbstractContextManager[None]:
    """It also takes calls for equal that differ in the sign of a zero."""
    numbers = (x for node in graph.nodes for x in tree_leaves((node.args, node.kwargs)))
    if any(type(x) is float and x == 0 and math.copysign(1, x) < 0 for x in numbers):
        return torch._functorch.config.patch(cse=False)
    return contextlib.nullcontext()


def _choose_saved(
    choose: Any, remade: Remade, joint: Graph, places: Any, memory_budget: float = 1
) -> list[Node]:
    chosen = choose(joint, places, memory_budget=memory_budget)
    for node in places.required_fw_nodes if memory_budget < 1 else ():
        if _is_a_draw(node) or node.target is new_seed:
            chosen = [*chosen, *(node.users if isinstance(traced(node), list | tuple) else [node])]
    return remade.drop_from(chosen, set(places.required_fw_nodes))


def _seed_checkpointed_draws(module: GraphModule) -> None:
    """To draw the same numbers again, PyTorch would save and restore its generator. A kernel needs
    only its seed, and so can still fuse. What PyTorch draws itself is saved instead."""
    graph = module.graph
    for number, node in enumerate(list(graph.nodes)):
        if not (_is_a_draw(node) and must_recompute(node)):
            continue
        several = isinstance(traced(node), list | tuple)
        if not _can_take_a_seed(node):
            for each in (node, *(node.users if several else ())):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            continue
        with graph.inserting_before(node):
            seed = graph.call_function(new_seed, (number,))
        like = traced(node)[0] if several else traced(node)
        seed.meta = {key: node.meta[key] for key in _INHERITED if key in node.meta}
        with like.fake_mode:
            seed.meta["val"] = like.new_empty((), dtype=torch.int64)
        seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        node.target, node.args = with_seed, (seed, node.target, *node.args)
    module.recompile()


def _save_only_row_totals(node: Node, recomputed: list[Node]) -> None:
    """Log-probabilities are often a model's largest tensor. Written out in its steps, log-softmax
    lets the backward make them again from the logits and two numbers a row. The nodes that make
    the logits may be `recomputed` too."""
    (x, axis, _), graph = node.args, node.graph
    scores = traced(x)
    is_widened = bool(recomputed) and scores.dtype in (torch.float16, torch.bfloat16)
    if not (scores.dtype is torch.float32 or is_widened) or not scores.dim() or not node.users:
        return
    if not statically_known_true(scores.shape[axis] > 0):  # an empty row has no maximum
        return
    if not is_contiguous_or_false(scores):  # the steps would keep its strides
        return

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        made = graph.call_function(op, args, kwargs)
        made.meta = {key: node.meta[key] for key in _INHERITED if key in node.meta}
        with scores.fake_mode:
            made.meta["val"] = op(*map_arg(args, traced), **kwargs)
        if recomputed and op not in (aten.amax.default, aten.sum.dim_IntList, aten.log.default):
            recomputed.append(made)
        return made

    with graph.inserting_before(node):
        if is_widened:
            x = call(aten._to_copy.default, x, dtype=torch.float32)
        shifted = call(aten.sub.Tensor, x, call(aten.amax.default, x, [axis], True))
        total = call(aten.sum.dim_IntList, call(aten.exp.default, shifted), [axis], True)
        result = call(aten.sub.Tensor, shifted, call(aten.log.default, total))
        if traced(node).dtype is not torch.float32:
            result = call(aten._to_copy.default, result, dtype=traced(node).dtype)
    for each in (result, *recomputed):
        each.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.replace_all_uses_with(result)
    graph.erase_node(node)


def _tag_the_whole_backward(graph: Graph, results: list[Node]) -> None:
    """PyTorch leaves out the nodes that come from the backward of an `autograd.Function`."""
    in_forward = set(results)
    for node in reversed(graph.nodes):
        if node in in_forward:
            in_forward.update(node.all_input_nodes)
        elif node.op == "call_function":
            node.meta.setdefault("partitioner_tag", "is_backward")


def partition(
    module: GraphModule, inputs: Any, *, subclasses: set[int], **options: Any
) -> tuple[GraphModule, GraphModule]:
    """Adds to `subclasses` the places of the inputs that have a saved tensor inside."""
    graph, first_saved = module.graph, options["num_fwd_outputs"]
    outputs = tree_leaves(graph.output_node().args)
    results, gradients = (
        [x for x in part if isinstance(x, torch.fx.Node)]
        for part in (outputs[:first_saved], outputs[first_saved:])
    )
    _tag_the_whole_backward(graph, results)
    returned = set(map(root, results))
    checked = saved.checked_by_autograd(graph, returned, gradients)
    for node in list(attention.worth_recomputing(graph)):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    if any(map(must_recompute, graph.nodes)):
        _seed_checkpointed_draws(module)
    for node in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        if node not in returned:
            _save_only_row_totals(node, logits.worth_recomputing(node))
    choice = "torch._functorch.partitioners:choose_saved_values_set"
    remade = Remade({x.name for x in returned})
    with (
        effects.kept_in_place(graph),
        _draws_kept_apart(graph),
        _zeros_kept_apart(graph),
        patches.applied(choice, lambda usual: functools.partial(_choose_saved, usual, remade)),
    ):
        forward, backward = min_cut_rematerialization_partition(module, inputs, **options)
    remade.delay_matmuls(backward.graph)
    peak.delay_gradient_at_peak(backward.graph)
    backward.recompile()
    saved.copy_the_unchecked(forward, first_saved, checked)
    subclasses |= saved.saved_subclasses(forward, first_saved)
    forward.meta[FIRST_SAVED] = first_saved
    return forward, backward
