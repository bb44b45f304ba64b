"""What a forward graph saves in memory that its caller can write.

The partitioner may save an input or a result and compute the rest again, where eager saves a value
of its own. A write before the backward would then fail, or go unseen. So such a tensor is saved as
a copy. One that eager saves too is kept as it is, for autograd to check its version.
"""

from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import (
    PlainAOTInput,
    SubclassGetAttrAOTInput,
    SubclassGetAttrAOTOutput,
)
from torch._functorch.partitioners import must_recompute
from torch.fx import Graph, GraphModule
from torch.utils._pytree import tree_leaves

from shapefuse._torch.storage import Node, leaves, root, traced

aten = torch.ops.aten


def private_copy(x: torch.Tensor) -> torch.Tensor:
    """A graph node: a copy with the very same strides, which the backward was traced with."""
    if x.layout is not torch.strided:
        return x.clone()
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (
        x.as_strided([reach + 1 if x.numel() else 0], [1]).clone().as_strided(x.shape, x.stride())
    )


def _is_in_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _has_a_tensor(node: Node) -> bool:
    return any(isinstance(x, torch.Tensor) for x in leaves(traced(node)))


def _logits(node: Node) -> Node:
    """What a log-softmax takes, from before any change of dtype."""
    x = root(node.args[0])
    while x.target is aten._to_copy.default and traced(x).dtype != traced(x.args[0]).dtype:
        x = root(x.args[0])
    return x


def checked_by_autograd(joint: Graph, returned: set[Node], gradients: list[Node]) -> set[str]:
    """The names of the memory that eager's backward reads or returns, or a checkpoint's. Also the
    logits of a loss, which are too large to copy."""
    readers = (node for node in joint.nodes if _is_in_backward(node) or must_recompute(node))
    read = [x for node in filter(_has_a_tensor, readers) for x in node.all_input_nodes]
    names = {root(node).name for node in read + gradients}
    softmaxes = joint.find_nodes(op="call_function", target=aten._log_softmax.default)
    return names | {_logits(node).name for node in softmaxes if node not in returned}


def _subclass_around(description: Any) -> Any:
    """PyTorch's description of the input or result that holds this one, or None."""
    around = None
    while isinstance(description, SubclassGetAttrAOTInput | SubclassGetAttrAOTOutput):
        around = description = description.base
    return around


def saved_subclasses(forward: GraphModule, first_saved: int) -> set[int]:
    """The places of the inputs that have a saved tensor inside."""
    output: Node = forward.graph.output_node()
    saved = map(root, output.args[0][first_saved:])
    around = (_subclass_around(node.meta.get("desc")) for node in saved)
    return {each.idx for each in around if isinstance(each, PlainAOTInput)}


def copy_the_unchecked(forward: GraphModule, first_saved: int, checked: set[str]) -> None:
    graph, output = forward.graph, forward.graph.output_node()
    returned: list[Node] = tree_leaves(output.args)
    described = zip(returned[:first_saved], output.meta["desc"], strict=False)
    results = {x: each for x, each in described if isinstance(x, torch.fx.Node)}
    inputs = set(graph.find_nodes(op="placeholder"))
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    exposed = inputs | set(map(root, results))
    # PyTorch gives a version of its own to a result that is a lone view, or a subclass.
    plain = {x for x, description in results.items() if not _subclass_around(description)}
    safe = {x for x in inputs | plain if x.name in checked} - {root(x.args[0]) for x in updates}
    for place, node in enumerate(returned[first_saved:], first_saved):
        x = traced(node)
        if isinstance(x, torch.Tensor) and root(node) in exposed and root(node) not in safe:
            with graph.inserting_before(next(iter(updates), output)):
                returned[place] = graph.call_function(private_copy, (node,))
            returned[place].meta["val"] = x
    output.args = (tuple(returned),)
    forward.recompile()
