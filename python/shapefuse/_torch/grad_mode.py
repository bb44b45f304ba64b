"""Graphs that turn gradients on, as `enable_grad` does inside `no_grad`.

PyTorch rebuilds the results that are views in the caller's mode, where they lose their gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule


def lower_keeping_gradients(
    lower: Callable[..., Any], module: GraphModule, inputs: Sequence[Any]
) -> Any:
    changes = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    modes = [node.args[0] for node in changes]
    if torch.is_grad_enabled() or not any(modes):
        return lower(module, inputs)
    run = lower(module, inputs)

    def run_enabled(*inputs: Any) -> Any:
        with torch.enable_grad():
            results = run(*inputs)
        torch._C._set_grad_enabled(modes[-1])
        return results

    return run_enabled
