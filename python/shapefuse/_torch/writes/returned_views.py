"""Results that PyTorch would rebuild wrongly are taken as views again, after the run.

It places a view of a written input by the strides of the input's new value, which is a dense copy.
It counts a view as another dtype in the input's elements. It passes gradients through a view that
was taken with them off, and none through a detached alias that a write has given some.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from shapefuse._torch.sizes import SYMBOLIC
from shapefuse._torch.storage import Node
from shapefuse._torch.writes.aliases import (
    Aliases,
    Run,
    example,
    is_plain,
    is_reattached,
    overloads,
)


def _reshapes_in_place(node: Node) -> bool:
    """As `t_` and `squeeze_` do."""
    return any(torch.Tag.inplace_view in op.tags for op in overloads(node))


def _with_gradients_of(alias: torch.Tensor, final: torch.Tensor) -> torch.Tensor:
    """The two hold the same values already."""
    with torch.enable_grad():
        return alias.copy_(final)


class _Replay:
    """A graph of views alone. It takes the inputs, and the results of the main graph."""

    def __init__(self, main: Graph, aliases: Aliases) -> None:
        self.main, self.aliases, self.graph = main, aliases, Graph()
        self.kept: list[Any] = []  # what the main graph must return
        self._inputs, self._made = map(self.graph.placeholder, ("inputs", "made"))
        self._copies: dict[Node, Node] = {}

    def from_main(self, node: Any) -> Node:
        self.kept.append(node)
        return self.graph.call_method("__getitem__", (self._made, len(self.kept) - 1))

    def _setting(self, node: Node, user: Node) -> Node:
        """A size, an index or other tensor, as it was when `user` ran."""
        if isinstance(example(node), torch.Tensor):
            with self.main.inserting_before(user):
                return self.from_main(self.main.call_method("clone", (node,)))
        if isinstance(example(node), (*SYMBOLIC, int)):
            return self.from_main(node)
        return self.graph.node_copy(node, lambda each: self._setting(each, node))

    def _step(self, node: Node) -> Node:
        if node.op == "placeholder":
            place = self.aliases.inputs.index(node)
            return self.graph.call_method("__getitem__", (self._inputs, place))
        viewed = self.aliases.viewed.get(node)
        if viewed is None:
            return self.from_main(node)
        if example(node) is example(viewed) and not _reshapes_in_place(node):
            return self._copies[viewed]
        view = self.graph.node_copy(
            node, lambda each: self._copies[each] if each is viewed else self._setting(each, node)
        )
        if not is_reattached(node, viewed):
            return view
        final = self._setting(node, self.main.output_node())
        return self.graph.call_function(_with_gradients_of, (view, final))

    def views(self, wanted: list[Node]) -> dict[Node, Node]:
        roots = set(map(self.aliases.root, wanted))
        related = [node for node in self.main.nodes if self.aliases.root(node) in roots]
        needed = {*wanted, *filter(_reshapes_in_place, related)}
        for node in reversed(related):
            if node in needed:
                needed.add(self.aliases.viewed.get(node, node))
        modes, at_first = self.aliases.modes, torch.is_grad_enabled()
        at_last = modes.get(self.main.output_node(), at_first)
        for node in filter(needed.__contains__, related):
            if modes:
                self.graph.call_function(torch._C._set_grad_enabled, (modes.get(node, at_first),))
            self._copies[node] = self._step(node)
        if modes:
            self.graph.call_function(torch._C._set_grad_enabled, (at_last,))
        return {node: self._copies[node] for node in wanted}


def split_off(module: GraphModule, aliases: Aliases) -> Callable[[Run], Run]:
    """Takes those results out of the graph. Returns what puts them back, around its run."""

    turned = {aliases.root(node) for node in aliases.viewed if _reshapes_in_place(node)}

    def is_such_a_view(node: Any) -> bool:
        root = aliases.root(node)
        if root is node or not is_plain(example(root)) or example(node) is example(root):
            return False
        is_lost = any(
            node in kind for kind in (aliases.retyped, aliases.untracked, aliases.reattached)
        )
        if root.op != "placeholder":
            return is_lost and root not in turned
        return is_lost or root in aliases.written

    output = module.graph.output_node()
    results: Any = output.args[0]
    wanted = list(filter(is_such_a_view, results))
    if not wanted:
        return lambda run: run
    replay = _Replay(module.graph, aliases)
    views = replay.views(wanted)
    replay.graph.output([views.get(each) or replay.from_main(each) for each in results])
    output.args = (tuple(replay.kept),)
    finish = GraphModule(module, replay.graph).forward
    return lambda run: lambda *inputs: finish(inputs, run(*inputs))
