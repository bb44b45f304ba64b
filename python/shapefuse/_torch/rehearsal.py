"""A call that is made only to trace a model. Dynamo has to run each graph to reach the next, so
what the graphs write is put back afterwards."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shapefuse._torch.storage import leaves
from shapefuse._torch.writes.aliases import memory, overloads, written_memory

_kept = contextvars.ContextVar[list[tuple[torch.Tensor, torch.Tensor]] | None]("kept", default=None)


def rehearsable(graph: torch.fx.Graph) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """What wraps the compiled form of a graph, which compiling will change."""
    written = written_memory(graph)
    for node in graph.nodes:  # these update their statistics, and leave the versions alone
        if any(op.name().endswith(("batch_norm", "instance_norm")) for op in overloads(node)):
            written.update(*map(memory, node.all_input_nodes[1:]))
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    positions = [position for position, node in inputs if memory(node) & written]

    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        def keeping(*given: Any) -> Any:
            if (kept := _kept.get()) is not None:
                tensors = filter(torch.is_tensor, leaves([given[i] for i in positions]))
                kept += [(x.detach(), x.detach().clone()) for x in tensors]
            return run(*given)

        return keeping if positions else run

    return wrap


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    kept: list[tuple[torch.Tensor, torch.Tensor]] = []
    token = _kept.set(kept)
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with (
            torch.random.fork_rng(gpus),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            yield
    finally:
        _kept.reset(token)
        for x, before in reversed(kept):
            if not torch.equal(x, before):
                x.copy_(before)
