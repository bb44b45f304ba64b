"""A backward that writes the gradient of the logits over the logits, if nothing else holds them."""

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
from shapefuse._torch.training.logits import keeps_columns

aten = torch.ops.aten

FEWEST_COLUMNS = 1 << 14
ALIGNED_BYTES = 16  # a matmul would take other rows from a copy
_OF_THE_LOSS = (aten.nll_loss_backward.default, aten._log_softmax_backward_data.default)


def _is_wide(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.dim() < 2 or not is_contiguous_or_false(x):
        return False
    is_aligned = statically_known_true(x.shape[-1] * x.itemsize % ALIGNED_BYTES == 0)
    return is_aligned and statically_known_true(x.shape[-1] >= FEWEST_COLUMNS)


def _gradient_of(saved: Node) -> Node | None:
    """The one tensor like it that its elements lead to, which a matmul takes."""
    reached, ends, is_multiplied = [saved], set(), False
    for node in reached:
        for user in node.users:
            if not (keeps_columns(user, node) or user.target in _OF_THE_LOSS):
                ends |= set() if isinstance(traced(user), torch.SymInt) else {root(node)}
                is_multiplied |= user.target is aten.mm.default
            elif user not in reached:
                reached.append(user)
    if len(ends) != 1 or saved in ends or not is_multiplied:
        return None
    x, y = traced(saved), traced(end := ends.pop())
    is_alike = x.dtype == y.dtype and statically_known_true(x.numel() == y.numel())
    return end if is_alike and _is_wide(y) else None


def _with_update(module: GraphModule, saved: Node, gradient: Node) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    results = graph.graph_copy(module.graph, copies)

    def call(op: Any, value: Any, *args: Any) -> Node:
        made = graph.call_function(op, args)
        made.meta["val"] = value
        return made

    x, target = traced(saved), copies[saved]
    sizes = [call(aten.sym_size.int, size, target, axis) for axis, size in enumerate(x.shape)]
    call(aten.copy_.default, x, target, call(aten.view.default, x, copies[gradient], sizes))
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
    wide = (
        (place, saved, _gradient_of(saved))
        for place, saved in enumerate(module.graph.find_nodes(op="placeholder"))
        if _is_wide(traced(saved)) and not saved.name.startswith(("primals", "tangents"))
    )
    place, saved, gradient = next((each for each in wide if each[-1]), (0, None, None))
    if gradient is None:
        return compiler(module, inputs, **options)
    overwriting = compiler(_with_update(module, saved, gradient), inputs, **options)
    keeping = functools.cache(lambda: compiler(module, inputs, is_variant=True))
    with unset_fake_temporarily():
        unshared = _holders([torch.empty(1)], 0)

    def run(arguments: list[Any]) -> Any:
        return (overwriting if _holders(arguments, place) == unshared else keeping())(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
