"""Inputs that share memory with one that is written.

A graph is compiled for inputs that are apart. That is right for any overlap too, unless it uses
one input after writing another. Such a graph looks at the addresses on each call, and where they
meet it runs in parts, each of which ends at a write.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph

from shapefuse import _C
from shapefuse._overlap import Times, at_risk, hazard_finder
from shapefuse._torch import patches
from shapefuse._torch.host import Place
from shapefuse._torch.storage import Node
from shapefuse._torch.writes.aliases import Aliases, Run, example, plain_parts
from shapefuse._torch.writes.functional import Writes
from shapefuse._torch.writes.lists import Member

Members = Mapping[Node, Sequence[Member]]


def _among_unchecked(usual: Any, config: Any, inputs: list[Any], places: list[int]) -> set[int]:
    is_checked = all(plain_parts(inputs[i]) for i in places)
    return set() if is_checked else usual(config, inputs, places)


def hidden_from_pytorch() -> contextlib.AbstractContextManager[None]:
    """It would merge the inputs that overlap now, and keep their offsets for every later call."""
    name = "torch._functorch._aot_autograd.runtime_wrappers:compute_overlapping_inputs"
    return patches.applied(name, lambda usual: functools.partial(_among_unchecked, usual))


def _steps(
    graph: Graph, aliases: Aliases, writes: Writes, members: Members
) -> Iterator[tuple[Iterable[Node], Iterable[Node]]]:
    """What each step writes and what it uses. Each member of an updated list is a step."""
    for node in graph.nodes:
        if members.get(node):
            yield from (([member.target], member.operands) for member in members[node])
        elif node.op != "output" and not isinstance(example(node), torch.Size):
            viewed = None if writes.get(node) else aliases.viewed.get(node)
            yield writes.get(node, ()), [x for x in node.all_input_nodes if x is not viewed]


def times_of_inputs(
    graph: Graph, aliases: Aliases, writes: Writes, members: Members
) -> dict[Node, Times]:
    first_writes, last_uses = dict[Node, int](), dict[Node, int]()
    for step, (written, used) in enumerate(_steps(graph, aliases, writes, members), 1):
        for owner in set().union(*map(aliases.owners, written)):
            first_writes.setdefault(owner, step)
        last_uses.update(dict.fromkeys(set().union(*map(aliases.owners, used)), step))
    return {x: Times(first_writes.get(x, 0), last_uses.get(x, 0)) for x in aliases.inputs}


def seen_by_autograd(run: Run, inputs: Mapping[Node, Times]) -> Run:
    """PyTorch raises the versions of written inputs before the run. That hides the write from a
    backward that has saved the same memory as another input."""
    needs_gradients = any(getattr(example(node), "requires_grad", False) for node in inputs)
    places = [place for place, times in enumerate(inputs.values()) if times.first_write > 1]
    if not (places and needs_gradients and torch.is_grad_enabled()):
        return run

    def run_and_count(*given: Any) -> Any:
        results = run(*given)
        torch.autograd.graph.increment_version([given[place] for place in places])
        return results

    return run_and_count


def _is_readable(x: torch.Tensor) -> bool:
    return Place(x.device).holds(x) and not x.is_neg()


def _memory(x: Any, path: Sequence[str], is_readable: bool) -> Any:
    """A part of an input, as an array whose addresses the library can compare."""
    for name in path:
        x = getattr(x, name, x)  # a collective's result arrives bare if it was waited for
    return x if is_readable else x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def checked(run: Run, in_parts: Callable[[], Run], inputs: Mapping[Node, Times]) -> Run:
    times, indirect = dict[int, Times](), dict[int, tuple[int, tuple[str, ...], bool]]()
    for place, (node, its_times) in enumerate(inputs.items()):
        for path, part in plain_parts(example(node)).items():
            if part.device.type == "meta":
                continue
            slot = place
            if path or not _is_readable(part):
                slot = len(inputs) + len(indirect)
                indirect[slot] = place, path, _is_readable(part)
            times[slot] = its_times
    places = set(at_risk(times))
    if not places:
        return run
    wanted = [source if slot in places else None for slot, source in indirect.items()]
    find_hazard = hazard_finder(times)

    def run_checked(*given: Any) -> Any:
        memory = given
        if wanted:
            memory += tuple(each and _memory(given[each[0]], *each[1:]) for each in wanted)
        return (in_parts() if find_hazard(memory) else run)(*given)

    if wanted:
        return run_checked
    written = [place for place in places if times[place].first_write]
    return _C.Updater(run, run_checked, written, list(places.difference(written)))
