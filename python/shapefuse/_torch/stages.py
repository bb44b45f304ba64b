"""Cutting a captured graph at its calls with effects, and where it changes stream.

PyTorch's functional form leaves every write to the end of a graph, merges equal reads, and drops
the calls on streams. So what lies between two effects is compiled as a graph of its own, and the
effects run between those graphs as they do in eager.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_arg

from shapefuse._torch import streams
from shapefuse._torch.effects import is_custom, is_declared
from shapefuse._torch.handover import count_fallback, operator_name
from shapefuse._torch.sizes import expression
from shapefuse._torch.storage import Node
from shapefuse._torch.writes.aliases import Aliases, Run, changes_a_setting, example, overloads

_PRINTS = (torch.ops.aten._print, torch.ops.aten._print.default)
# Their regions wrap tensors, which cannot pass from one compiled graph to the next.
_TRANSFORMS = ("functorch", "forward_ad")


def _has_an_effect(node: Node, follows_a_write: bool) -> bool:
    """A custom operator may read an input that it was not given, and so must see earlier writes."""
    target = node.target
    if not node.op.startswith("call"):
        return False
    if isinstance(target, torch._ops.HigherOrderOperator):
        return is_declared(target)
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return target in _PRINTS or any(
            follows_a_write or is_declared(op) or not (op._schema.is_mutable or node.users)
            for op in filter(is_custom, overloads(node))
        )
    return streams.acts_on_streams(node)


def _effects(graph: Graph) -> set[Node]:
    operators = torch._ops.OpOverload | torch._ops.OpOverloadPacket
    called = (node for node in graph.nodes if isinstance(node.target, operators))
    written = set[Node]()
    if any(is_custom(op) for node in called for op in overloads(node)):
        aliases = Aliases(graph)
        inputs = set(aliases.inputs)
        written = {node for node in aliases.written if aliases.owners(node) & inputs}
    effects, follows_a_write = set[Node](), False
    for node in graph.nodes:
        if _has_an_effect(node, follows_a_write):
            effects.add(node)
            follows_a_write = False
        elif not written.isdisjoint(node.all_input_nodes):
            follows_a_write = True
    return effects


def _settings(graph: Graph, effects: set[Node]) -> set[Node]:
    """The nodes that enter and leave autocast and the like."""
    settings = set[Node]()
    for node in graph.nodes:
        leaves_one = bool(node.all_input_nodes) and settings.issuperset(node.all_input_nodes)
        if node not in effects and (changes_a_setting(node) or leaves_one):
            settings.add(node)
    return settings


class _Stage(NamedTuple):
    run: Run
    operands: list[Node]
    results: list[Node]
    stream: int | None


def _is_repeated(node: Node) -> bool:
    """Whether each stage that needs it makes it again. A graph cannot take the first two kinds,
    and a float that a graph returns has to be waited for."""
    x = example(node)
    is_known_float = isinstance(x, torch.SymFloat) and x.node.hint is not None
    return (
        node.op == "get_attr"
        or isinstance(x, torch.Size)
        or (is_known_float and node.op != "placeholder")
    )


class _Cutter:
    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self._module = module
        self.given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._binders: dict[Any, Node] = {}
        for node in module.graph.nodes:
            if isinstance(example(node), torch.SymInt) and expression(example(node)).is_Symbol:
                self._binders.setdefault(expression(example(node)), node)

    def _sizes_of(self, node: Node) -> list[Node]:
        """The nodes that give the symbols in an operand's shape their values."""
        x = example(node)
        symbols = free_symbols(x) if isinstance(x, torch.Tensor) else ()
        binders = (self._binders.get(symbol) for symbol in symbols)
        return [each for each in binders if each and (each.op == "placeholder" or each < node)]

    def cut(self, nodes: list[Node]) -> tuple[GraphModule, list[Node], list[Node]]:
        """A graph of these nodes alone, its operands and its results."""
        graph, copies, operands = Graph(), dict[Node, Node](), list[Node]()
        end = graph.output(())

        def copy(node: Node) -> Node:
            if node not in copies and _is_repeated(node):
                copies[node] = graph.node_copy(node, copy)
            elif node not in copies:
                for size in self._sizes_of(node):
                    copy(size)
                with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
                    copies[node] = graph.placeholder(node.name)
                copies[node].meta["example_value"] = example(node)
                operands.append(node)
            return copies[node]

        with graph.inserting_before(end):
            for node in nodes:
                copies[node] = graph.node_copy(node, copy)
                copies[node].meta.pop("custom", None)
        inside, binders = set(nodes), set(self._binders.values())
        output = self._module.graph.output_node()
        results = [
            node
            for node in nodes
            if node in binders
            or any(user not in inside or _is_repeated(user) for user in node.users)
            if not _is_repeated(node) or output in node.users
        ]
        end.args = (tuple(map(copy, results)),)
        return GraphModule(self._module, graph), operands, results

    def example_input(self, node: Node) -> Any:
        x = self.given.get(node, example(node))
        if node in self.given or not isinstance(x, torch.Tensor):
            return x
        return torch._guards.TracingContext.get().fake_mode.from_tensor(x)  # type: ignore[union-attr]


def _uses_a_transform(graph: Graph) -> bool:
    modules = (str(getattr(node.target, "__module__", "")) for node in graph.nodes)
    return any(word in module for module in modules for word in _TRANSFORMS)


def _with_their_items(nodes: set[Node]) -> set[Node]:
    several = (node for node in nodes if isinstance(example(node), list | tuple))
    return nodes | {x for node in several for x in node.users if x.target is operator.getitem}


def lower_in_stages(module: GraphModule, inputs: Sequence[Any], lower: Callable[..., Run]) -> Run:
    graph = module.graph
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    effects = _effects(graph)
    if not effects and all(streams.stream_of(node) is None for node in calls):
        return lower(module, inputs)
    if _uses_a_transform(graph):
        settings, eager, reasons = set[Node](), set(calls), ["an effect beside a transform"]
    else:
        settings = _settings(graph, effects)
        eager = (
            _with_their_items(effects) | settings | set(filter(streams.is_stream_or_event, calls))
        )
        reasons = [operator_name(node.target) for node in calls if node in effects]
    for reason in reasons:
        count_fallback(reason)
    cutter, stages, entered = _Cutter(module, inputs), list[_Stage](), dict[Node, Any]()
    for (is_eager, stream), group in itertools.groupby(
        calls, lambda x: (x in eager, streams.stream_of(x))
    ):
        nodes = list(group)
        for node in nodes if is_eager else ():
            node.target = streams.AS_IN_EAGER.get(node.target, node.target)
        part, operands, results = cutter.cut(nodes)
        for node in filter(settings.__contains__, nodes):  # later stages are traced under it
            entered[node] = node.target(*map_arg(node.args, entered.get), **node.kwargs)
        run = part.forward if is_eager else lower(part, list(map(cutter.example_input, operands)))
        stages.append(_Stage(run, operands, results, stream))
    return _in_turn(stages, list(cutter.given), graph.output_node().args[0])


def _in_turn(stages: list[_Stage], inputs: list[Node], results: Any) -> Run:
    """Values live to the end of the call, as locals do, since another stream may use them."""

    def run(*given: Any) -> Any:
        values = dict(zip(inputs, given, strict=True))
        for stage in stages:
            with streams.made_current(stage.stream):
                made = stage.run(*map(values.__getitem__, stage.operands))
            values.update(zip(stage.results, made, strict=True))
        return map_arg(results, values.__getitem__)

    return run
