"""Graphs that turn gradients on, as `enable_grad` does inside `no_grad`.

PyTorch rebuilds the results that are views, and writes back the inputs, in the caller's mode, where
they lose their gradients. So the graph is called with gradients on, and starts by turning them off.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node


def modes_of_nodes(graph: Graph) -> dict[Node, bool]:
    """Whether gradients are on at each node after the graph's first change of mode."""
    modes, mode = dict[Node, bool](), None
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            mode = bool(node.args[0])
        elif mode is not None:
            modes[node] = mode
    return modes


def lower_keeping_gradients(
    lower: Callable[..., Any], module: GraphModule, inputs: Sequence[Any]
) -> Any:
    modes = modes_of_nodes(module.graph)
    if torch.is_grad_enabled() or not any(modes.values()):
        return lower(module, inputs)
    last_mode = modes[module.graph.output_node()]
    first_step = next(node for node in module.graph.nodes if node.op != "placeholder")
    with module.graph.inserting_before(first_step):
        module.graph.call_function(torch._C._set_grad_enabled, (False,))
    module.recompile()
    with torch.enable_grad():
        run = lower(module, inputs)

    def run_enabled(*inputs: Any) -> Any:
        with torch.enable_grad():
            results = run(*inputs)
        torch._C._set_grad_enabled(last_mode)
        return results

    return run_enabled
