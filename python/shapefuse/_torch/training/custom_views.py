"""Results that are views through a `torch.autograd.Function`, such as a reversal of the gradient.

PyTorch rebuilds a view from its base after the run, which skips the custom backward. So the graph
returns the view detached, and a copy to carry its gradient.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.autograd_function import autograd_function_apply
from torch.fx import Graph, GraphModule

from shapefuse._torch.storage import Node
from shapefuse._torch.writes.aliases import Run, example, is_plain, memory


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, view: torch.Tensor, _copy: torch.Tensor) -> torch.Tensor:
        return view

    @staticmethod
    def backward(_ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


def _views_through_functions(graph: Graph) -> set[Node]:
    calls = set(graph.find_nodes(op="call_function", target=autograd_function_apply))
    views = set[Node]()
    for node in graph.nodes if calls else ():
        operands = [x for x in node.all_input_nodes if x in views]
        if node.target is operator.getitem and node.args[0] in calls:
            operands = node.args[0].all_input_nodes
        if any(memory(x) & memory(node) for x in operands):
            views.add(node)
    return {node for node in views if is_plain(example(node)) and example(node).requires_grad}


def _call_after(node: Node, method: str) -> Node:
    with node.graph.inserting_after(node):
        made = node.graph.call_method(method, (node,))
    made.meta["example_value"] = getattr(example(node), method)()
    return made


def lower_keeping_custom_views(
    lower: Callable[..., Run], module: GraphModule, inputs: Sequence[Any]
) -> Run:
    output: Node = module.graph.output_node()
    views, results = _views_through_functions(module.graph), list(output.args[0])
    places = [place for place, node in enumerate(results) if node in views]
    if not places:
        return lower(module, inputs)
    count = len(results)
    for place in places:
        results.append(_call_after(results[place], "clone"))
        results[place] = _call_after(results[place], "detach")
    output.args = (tuple(results),)
    module.recompile()
    run = lower(module, inputs)

    def run_and_attach(*given: Any) -> Any:
        made = list(run(*given))
        for place, copy in zip(places, made[count:], strict=True):
            made[place] = _WithGradientOf.apply(made[place], copy)  # type: ignore[no-untyped-call]
        return made[:count]

    return run_and_attach
