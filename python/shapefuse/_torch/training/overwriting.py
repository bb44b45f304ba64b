"""A backward that writes the gradient of the logits over the logits, if nothing else holds them.

While that gradient is held, those of activations take the place of what was saved too.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from shapefuse._torch.boundary import Boxed
from shapefuse._torch.storage import Node, root, traced
from shapefuse._torch.training.activations import is_cheap, readers
from shapefuse._torch.training.logits import keeps_columns
from shapefuse._torch.training.peak import is_saved

aten = torch.ops.aten

FEWEST_COLUMNS = 1 << 14
ALIGNED_BYTES = 16  # a matmul would take other rows from a copy
_OF_THE_LOSS = (aten.nll_loss_backward.default, aten._log_softmax_backward_data.default)


def _is_dense(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.dim() < 2 or not is_contiguous_or_false(x):
        return False
    return bool(statically_known_true(x.shape[-1] * x.itemsize % ALIGNED_BYTES == 0))


def _matmuls(node: Node) -> list[Node]:
    """Those that take it, or a view of it."""
    return [x for x in readers(node) if x.target is aten.mm.default]


def _successors(saved: Node) -> list[Node]:
    """The tensors that its elements lead to, if all are like it and a matmul takes each."""
    reached, ends = [saved], set()
    for node in reached:
        for user in node.users:
            if keeps_columns(user, node) or user.target in _OF_THE_LOSS:
                reached += [] if user in reached else [user]
            elif not isinstance(traced(user), torch.SymInt):
                ends.add(root(node))
    x = traced(saved)
    are_alike = all(
        x.dtype == y.dtype and statically_known_true(x.numel() == y.numel()) and _is_dense(y)
        for y in map(traced, ends)
    )
    return sorted(ends) if are_alike and saved not in ends and all(map(_matmuls, ends)) else []


def _come_together(nodes: list[Node]) -> bool:
    """Whether one kernel can make them all, as none waits for more than the first does."""
    steps = list(nodes)
    for step in steps:
        steps += [x for x in step.all_input_nodes if nodes[0] < x and x not in steps]
    return all(is_cheap(x) or isinstance(traced(x), torch.SymInt) for x in steps)


def _find_replacements(graph: Graph) -> dict[Node, Node]:
    """For each saved tensor that is written over, what takes its place. The logits come first."""
    candidates = [
        x for x in graph.find_nodes(op="placeholder") if is_saved(x) and _is_dense(traced(x))
    ]
    wide = (x for x in candidates if statically_known_true(traced(x).shape[-1] >= FEWEST_COLUMNS))
    logits = next((x for x in wide if len(_successors(x)) == 1), None)
    if logits is None:
        return {}
    found = {logits: _successors(logits)[0]}
    last = max(_matmuls(found[logits]))
    for saved in (x for x in candidates if x is not logits and max(x.users, default=last) < last):
        successors = _successors(saved)
        free = [x for x in successors if x not in found.values()]
        if free and successors[-1] < last and _come_together(successors):
            found[saved] = free[-1]
    return found


def _with_updates(module: GraphModule, replacements: list[tuple[Node, Node]]) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    results = graph.graph_copy(module.graph, copies)

    def call(op: Any, value: Any, *args: Any) -> Node:
        made = graph.call_function(op, args)
        made.meta["val"] = value
        return made

    for saved, new in replacements:
        x, target = traced(saved), copies[saved]
        sizes = [call(aten.sym_size.int, size, target, axis) for axis, size in enumerate(x.shape)]
        call(aten.copy_.default, x, target, call(aten.view.default, x, copies[new], sizes))
    graph.output(results)
    return GraphModule(module, graph)


def _holders(arguments: list[Any], place: int) -> tuple[int, ...]:
    """Of a tensor, of its storage and of their objects. A storage that cannot be resized shares its
    memory with another library."""
    x = arguments[place]
    storage = x.untyped_storage()
    return (
        sys.getrefcount(x),
        x._use_count(),
        sys.getrefcount(storage),
        torch._C._storage_Use_Count(storage._cdata),
        not storage.resizable(),
    )


def compile_backward(
    compiler: Callable[..., Boxed], module: GraphModule, inputs: Sequence[Any], **options: Any
) -> Boxed:
    replacements = list(_find_replacements(module.graph).items())
    if not replacements:
        return compiler(module, inputs, **options)
    placeholders = module.graph.find_nodes(op="placeholder")
    places = [placeholders.index(saved) for saved, _ in replacements]
    overwriting = compiler(_with_updates(module, replacements), inputs, **options)
    with unset_fake_temporarily():
        unshared = _holders([torch.empty(1)], 0)

    @functools.cache
    def keeping(overwrites_logits: bool) -> Boxed:
        variant = _with_updates(module, replacements[:1]) if overwrites_logits else module
        return compiler(variant, inputs, is_variant=True)

    def run(arguments: list[Any]) -> Any:
        are_free = [_holders(arguments, place) == unshared for place in places]
        return (overwriting if all(are_free) else keeping(are_free[0]))(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
