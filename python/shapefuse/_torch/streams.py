"""Streams and events in a captured graph, which names each by an index into a table of the call."""

import contextlib
from typing import Any

import torch
import torch._dynamo.variables.streams  # defines torch.ops.streams
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

from shapefuse._torch.handover import operator_name
from shapefuse._torch.storage import Node
from shapefuse._torch.writes.aliases import example

_FUNCTIONS = ("synchronize", "synchronizeDevice", "_sleep", "set_stream", "_stream_by_id")


def stream_of(node: Node) -> int | None:
    """That whose `with` block holds the node."""
    return node.meta.get("custom", {}).get("stream")


def is_stream_or_event(node: Node) -> bool:
    return isinstance(example(node), torch.Stream | torch.Event)


def acts_on_streams(node: Node) -> bool:
    is_named = operator_name(node.target).endswith(_FUNCTIONS)
    return is_named or any(map(is_stream_or_event, node.all_input_nodes))


def _find(index: int) -> Any:
    """The tracer turns CUDA streams into plain ones, which silently ignore a `torch.cuda.Event`."""
    held = get_external_object_by_index(index)
    if type(held) is not torch.Stream or held.device.type != "cuda":
        return held
    return torch.cuda.Stream(  # type: ignore[no-untyped-call]
        stream_id=held.stream_id, device_index=held.device_index, device_type=held.device_type
    )


def _wait_event(event: int, stream: int) -> None:
    _find(stream).wait_event(_find(event))


def _record_event(event: int, stream: int) -> None:
    _find(stream).record_event(_find(event))


# What to call in place of the tracer's own functions.
AS_IN_EAGER: dict[Any, Any] = {
    get_external_object_by_index: _find,
    torch.ops.streams.wait_event: _wait_event,
    torch.ops.streams.record_event: _record_event,
}


def made_current(index: int | None) -> Any:
    return contextlib.nullcontext() if index is None else get_external_object_by_index(index)
