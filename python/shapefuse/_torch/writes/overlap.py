"""Inputs that share memory with one that is written.

A graph is compiled for inputs that are apart. That is right for any overlap too, unless it uses
one input after writing another. Such a graph looks at the addresses on each call, and where they
meet it runs in parts, each of which ends at a write.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch.fx import Graph

from shapefuse._overlap import Times, at_risk, hazard_finder
from shapefuse._torch.host import Place
from shapefuse._torch.storage import Node
from shapefuse._torch.swap import swapped
from shapefuse._torch.writes.aliases import Aliases, Run, example, is_plain
from shapefuse._torch.writes.functional import Writes


def hidden_from_pytorch() -> contextlib.AbstractContextManager[None]:
    """It would merge the inputs that overlap now, and keep their offsets for every later call."""
    usual = runtime_wrappers.compute_overlapping_inputs  # type: ignore[attr-defined]

    def among_subclasses(config: Any, inputs: list[Any], places: list[int]) -> set[int]:
        return set() if all(is_plain(inputs[i]) for i in places) else usual(config, inputs, places)

    return swapped(runtime_wrappers, "compute_overlapping_inputs", among_subclasses)


def _times(graph: Graph, aliases: Aliases, writes: Writes) -> dict[int, Times]:
    first_writes, last_uses = dict[Node, int](), dict[Node, int]()
    for step, node in enumerate(graph.nodes, 1):
        for operand in writes.get(node, ()):
            first_writes.setdefault(aliases.root(operand), step)
        is_view = node in aliases.viewed and not writes.get(node)
        if node.op != "output" and not isinstance(example(node), torch.Size):
            read = (x for x in node.all_input_nodes if not is_view or x is not aliases.viewed[node])
            last_uses.update(dict.fromkeys(map(aliases.root, read), step))
    return {
        place: Times(first_writes.get(node, 0), last_uses.get(node, 0))
        for place, node in enumerate(aliases.inputs)
        if is_plain(example(node)) and example(node).device.type != "meta"
    }


def _is_readable(x: torch.Tensor) -> bool:
    return Place(x.device).holds(x) and not x.is_neg()


def _whole_storage(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def checked(
    run: Run, in_parts: Callable[[], Run], graph: Graph, aliases: Aliases, writes: Writes
) -> Run:
    times = _times(graph, aliases, writes)
    places = at_risk(times)
    if not places:
        return run
    foreign = [i for i in places if not _is_readable(example(aliases.inputs[i]))]
    find_hazard = hazard_finder(times)

    def run_checked(*inputs: Any) -> Any:
        memory: Any = inputs
        if foreign:
            memory = list(inputs)
            for place in foreign:
                memory[place] = _whole_storage(inputs[place])
        return (in_parts() if find_hazard(tuple(memory)) else run)(*inputs)

    return run_checked
