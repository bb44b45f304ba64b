"""Autograd's version check, for the inputs that are tensor subclasses such as DTensor.

A write raises the version of the subclass, but the graph saves the plain tensors inside it.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch


def _version_holder(x: torch.Tensor) -> torch.Tensor:
    """A tensor that shares its version, and keeps none of its memory alive."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return x.detach()


def _backward_nodes(results: Any) -> set[Any]:
    tensors = (x for x in results if isinstance(x, torch.Tensor))
    nodes = ((x if x._base is None else x._base).grad_fn for x in tensors)
    return {node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)}


def checked(run: Callable[..., Any], places: Collection[int]) -> Callable[..., Any]:
    """`places` are those of the inputs whose insides the backward reads."""

    def run_checked(*inputs: Any) -> Any:
        earlier = _backward_nodes(inputs)
        results = run(*inputs)
        saved = [(_version_holder(inputs[place]), inputs[place]._version) for place in places]

        def check(_gradients: Any) -> None:
            for x, version in saved:
                if x._version != version:
                    raise RuntimeError(
                        "one of the variables needed for gradient computation has been modified "
                        f"by an inplace operation: a tensor of size {list(x.shape)} is at version "
                        f"{x._version}; expected version {version} instead."
                    )

        for node in _backward_nodes(results) - earlier:
            node.register_prehook(check)
        return results

    return run_checked if places else run
