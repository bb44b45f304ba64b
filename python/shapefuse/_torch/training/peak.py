"""Lowering a backward's peak of memory, where that is at a weight's gradient.

A vocabulary's is as large as a layer's activations, and comes first, while all of those are still
held. Nothing in the backward needs it, so it can wait until they have made room.
"""

import itertools
from typing import Any

import torch
from torch._functorch.partitioners import must_recompute
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import size_hint

from shapefuse._torch.storage import Node, root, traced
from shapefuse._torch.training.activations import move_before

aten = torch.ops.aten

LEAST_GAIN = 1 / 32  # of the peak


def is_saved(node: Node) -> bool:
    return node.op == "placeholder" and not node.name.startswith(("primals", "tangents"))


def _bytes(node: Node) -> int:
    x: Any = traced(node)
    return size_hint(x.numel(), 0) * x.itemsize if isinstance(x, torch.Tensor) else 0


def _spans(graph: Graph, matmuls: list[Node]) -> dict[Node, range]:
    """The matmuls during which each tensor is held, for those that no fusion can spare."""
    stored = {*filter(is_saved, graph.nodes), *matmuls}
    stored |= {root(x) for matmul in matmuls for x in matmul.args if root(x).op != "placeholder"}
    spans, done = {}, 0
    for node in graph.nodes:
        if node in stored:
            spans[node] = range(done, done)
        done += node.target is aten.mm.default
        if not isinstance(traced(node), torch.SymInt):
            for x in stored.intersection(map(root, node.all_input_nodes)):
                spans[x] = range(spans[x].start, done)
    return spans


def _leads_to_matmul(node: Node) -> bool:
    reached = set(node.users)
    for later in node.graph.nodes:
        if later in reached:
            reached.update(later.users)
    return any(x.target is aten.mm.default for x in reached)


def delay_gradient_at_peak(backward: Graph) -> None:
    matmuls = list(backward.find_nodes(op="call_function", target=aten.mm.default))
    if any(map(must_recompute, matmuls)):  # such as logits, which are then never whole
        return
    spans, changes = _spans(backward, matmuls), [0] * (len(matmuls) + 1)
    for node, span in spans.items():
        changes[span.start] += _bytes(node)
        changes[span.stop] -= _bytes(node)
    levels = list(itertools.accumulate(changes))
    for place, matmul in enumerate(matmuls[: levels.index(max(levels)) + 1]):
        if _bytes(matmul) > LEAST_GAIN * max(levels) and not _leads_to_matmul(matmul):
            anchor = _best_anchor(matmul, place, spans, levels)
            if anchor < len(matmuls):
                move_before(matmuls[anchor], [matmul])
                return


def _best_anchor(matmul: Node, place: int, spans: dict[Node, range], levels: list[int]) -> int:
    """The first place at which it gives the lowest peak, or one past the last."""
    operands = [(spans[x].stop, _bytes(x)) for x in set(map(root, matmul.args)) if x in spans]
    held = [sum(size for stop, size in operands if stop <= i) for i in range(len(levels))]
    after = list(itertools.accumulate(reversed(levels), max))[::-1]
    best, lowest = len(levels), (1 - LEAST_GAIN) * max(levels)
    meanwhile = max(levels[:place], default=0)
    for i in range(place + 1, len(levels) - 1):
        peak = max(meanwhile, levels[i] + held[i], after[i])
        if peak < lowest:
            best, lowest = i, peak
        meanwhile = max(meanwhile, levels[i] + held[i] - _bytes(matmul))
    return best
