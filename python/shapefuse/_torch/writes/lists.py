"""The `_foreach` operators that update a list in place.

Eager updates one member after another, so a later member sees an earlier write. The functional
form computes every member from the old values. The two agree only while the members are apart.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Graph
from torch.fx.node import map_arg

from shapefuse._torch.storage import Node
from shapefuse._torch.writes.aliases import Aliases, example, overloads


class Member(NamedTuple):
    target: Node
    operands: list[Node]  # with the target


def _targets(node: Node) -> Sequence[Node]:
    """Empty for any other kind of node."""
    names = (op._schema.name for op in overloads(node))
    if not any(name.startswith("aten::_foreach_") and name.endswith("_") for name in names):
        return ()
    return list(node.args[0] if node.args else node.kwargs["self"])


def _cut(node: Node, part: slice, cut_tensor: Any) -> Any:
    """The arguments and keywords of a call on that part of the lists."""

    def cut(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return x[part]
        has_a_scalar_each = hasattr(x, "meta") and getattr(example(x), "ndim", 0) == 1
        return cut_tensor(x) if has_a_scalar_each and "addc" in str(node.target) else x

    return tuple(map(cut, node.args)), {name: cut(x) for name, x in node.kwargs.items()}


def members(node: Node) -> list[Member]:
    found = [Member(target, []) for target in _targets(node)]
    for place, member in enumerate(found):
        map_arg(_cut(node, slice(place, place + 1), lambda x: x), member.operands.append)
    return found


def split(node: Node, cuts: Sequence[int]) -> list[Node]:
    """Replaces the call with one for each run of members. `cuts` are where later runs start."""
    graph, calls = node.graph, []
    for start, stop in itertools.pairwise([0, *cuts, len(_targets(node))]):

        def narrow(x: Node, start: int = start, count: int = stop - start) -> Node:
            part = graph.call_method("narrow", (x, 0, start, count))
            part.meta["example_value"] = example(x).narrow(0, start, count)
            return part

        with graph.inserting_before(node):
            calls.append(graph.call_function(node.target, *_cut(node, slice(start, stop), narrow)))
    graph.erase_node(node)
    return calls


def _cuts_between_aliases(node: Node, aliases: Aliases) -> list[int]:
    cuts, written = [], set[Node]()
    for place, member in enumerate(members(node)):
        if any(written & aliases.owners(each) for each in member.operands):
            cuts.append(place)
            written.clear()
        written |= aliases.owners(member.target)
    return cuts


def separate(graph: Graph, aliases: Aliases) -> Aliases:
    """Leaves no call whose members the graph shows to share memory. Returns the new aliases."""
    updates = list(filter(_targets, graph.nodes))
    if not updates:
        return aliases
    for node in updates:
        node.meta.pop("example_value", None)
        for item in list(node.users):  # the result is the list itself
            item.replace_all_uses_with(_targets(node)[item.args[1]])
            graph.erase_node(item)
    aliases = Aliases(graph)
    cuts = {node: found for node in updates if (found := _cuts_between_aliases(node, aliases))}
    for node, found in cuts.items():
        split(node, found)
    return Aliases(graph) if cuts else aliases
