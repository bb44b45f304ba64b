"""Other ways to run a graph, for the calls that its compiled form would get wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from shapefuse._torch.corrections.exact_numbers import ORIGINALS
from shapefuse._torch.handover import count_fallback
from shapefuse._torch.stand_ins import STAND_INS
from shapefuse._torch.storage import Node
from shapefuse._torch.writes import lists
from shapefuse._torch.writes.aliases import Aliases, Run, changes_a_setting
from shapefuse._torch.writes.functional import Writes


def _breaks_with_the_graph(node: Node) -> bool:
    """The tracer carries no setting but the gradient mode over a break."""
    return changes_a_setting(node) and node.target is not torch._C._set_grad_enabled


class Captured:
    """A copy of a graph, from before it is changed for lowering."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self._graph, self._copies = module, Graph(), dict[Node, Node]()
        self._graph.output(self._graph.graph_copy(module.graph, self._copies))

    def in_pytorch(self, reason: str) -> Run:
        count_fallback(reason)
        return GraphModule(self._module, self._graph).forward

    def in_parts(self, writes: Writes, aliases: Aliases, retrace: Callable[[Any], Any]) -> Any:
        """With a graph break after each write to an input. An update of a list is cut in halves,
        which are checked and cut in their turn, until the members that overlap are apart."""
        if any(map(_breaks_with_the_graph, self._graph.nodes)):
            return self.in_pytorch("a write to overlapping inputs")
        for node, copy in self._copies.items():
            copy.target = ORIGINALS.get(copy.target, copy.target)
            if copy.target in STAND_INS.values():
                torch._dynamo.allow_in_graph(copy.target)  # type: ignore[no-untyped-call]
            owners = (owner for each in writes.get(node, ()) for owner in aliases.owners(each))
            if any(owner.op == "placeholder" for owner in owners):
                half = len(lists.members(copy)) // 2
                for write in lists.split(copy, [half]) if half else [copy]:
                    with self._graph.inserting_after(write):
                        self._graph.call_function(torch._dynamo.graph_break)
        return retrace(GraphModule(self._module, self._graph).forward)
