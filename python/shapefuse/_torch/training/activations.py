"""Activations that only a weight's gradient needs, which the backward makes again.

The backward of a gate or a norm reads all that its result was made from. So that kernel can write
the result too, if the matmul that wants it waits until then.
"""

from collections.abc import Iterable, Iterator

import torch
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from shapefuse._operators import find_lowering
from shapefuse._torch.storage import Node, root, traced

aten = torch.ops.aten

MOST_STEPS = 32


def _is_view(node: Node) -> bool:
    return root(node) is not node


def is_cheap(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return (
        (is_pointwise or node.target is aten._to_copy.default or _is_view(node))
        and find_lowering(str(node.target)) is not None
        and node.meta.get("recompute") is not CheckpointPolicy.MUST_SAVE
    )


def _tensors(nodes: Iterable[Node]) -> list[Node]:
    return [x for x in nodes if isinstance(traced(x), torch.Tensor)]


def readers(node: Node) -> Iterator[Node]:
    """Of its elements, through any views."""
    for user in node.users:
        if _is_view(user) and user.args[0] is node:
            yield from readers(user)
        elif not isinstance(traced(user), torch.SymInt):
            yield user


def _steps_to(node: Node, saved: Iterable[Node]) -> list[Node]:
    """The few cheap ones that make it from saved tensors, or none."""
    steps = [node]
    for step in steps:
        if len(steps) > MOST_STEPS or not is_cheap(step):
            return []
        steps += [x for x in _tensors(step.all_input_nodes) if x not in saved and x not in steps]
    return steps


def _sizes_read_from(node: Node) -> Iterator[Node]:
    for user in node.users:
        if isinstance(traced(user), torch.SymInt):
            yield user
        elif _is_view(user):
            yield from _sizes_read_from(user)


class Remade:
    """For one joint graph."""

    def __init__(self, returned: set[str]) -> None:
        self._returned = returned  # the names of the memory that the caller gets
        self._sources: dict[str, set[str]] = {}  # by name, for each matmul that is to wait

    def drop_from(self, chosen: list[Node], in_forward: Iterable[Node]) -> list[Node]:
        saved = dict.fromkeys(chosen)
        for node in _tensors(chosen):
            matmuls = [x for x in readers(root(node)) if x not in in_forward]
            is_returned = root(node).name in self._returned
            if is_returned or {x.target for x in matmuls} != {aten.mm.default}:
                continue
            steps = _steps_to(node, saved)
            sources = {x for step in steps for x in _tensors(step.all_input_nodes)} - set(steps)
            activations = {x.name for x in sources if x.op != "placeholder"}
            if activations and root(node) not in map(root, sources):
                del saved[node]
                # Asking a step for its size would keep it from waiting.
                sizes = (size for step in steps for size in _sizes_read_from(step))
                saved |= dict.fromkeys(sizes)
                self._sources |= {matmul.name: activations for matmul in matmuls}
        return list(saved)

    def delay_matmuls(self, backward: Graph) -> None:
        named, waiting = {node.name: node for node in backward.nodes}, dict[Node, list[Node]]()
        for matmul in (node for node in backward.nodes if node.name in self._sources):
            sources = {named[name] for name in self._sources[matmul.name] if name in named}
            later = [x for x in self._next_matmuls(sources) if matmul < x]
            waiting.setdefault(min(later, default=backward.output_node()), []).append(matmul)
        for anchor, matmuls in waiting.items():
            move_before(anchor, matmuls)

    def _next_matmuls(self, sources: set[Node]) -> list[Node]:
        """The nearest that they lead to, of those that stay where they are."""
        found, reached = [], list(sources)
        seen = set(reached)
        for node in reached:
            for user in node.users.keys() - seen:
                seen.add(user)
                if user.target is not aten.mm.default:
                    reached += [user] if user.op == "call_function" else []
                elif user.name not in self._sources:
                    found.append(user)
        return found


def move_before(anchor: Node, matmuls: list[Node]) -> None:
    """With what needs them, and the cheap steps that nothing else needs sooner."""
    moved = [matmul for matmul in matmuls if matmul < anchor]
    for node in moved:
        if anchor in node.users and anchor.op != "output":
            return
        moved += [user for user in node.users if user < anchor and user not in moved]
    for node in moved:
        for operand in node.all_input_nodes:
            is_free = all(user in moved or not user < anchor for user in operand.users)
            if is_free and operand not in moved and is_cheap(operand):
                moved.append(operand)
    for node in sorted(moved):
        anchor.prepend(node)
