"""Graphs that write in place.

PyTorch makes a graph functional before we lower it. That step can change a tensor's strides, clear
the elements that a view skips, and fix how the inputs overlap without a guard. So this package
works on the graph as it was captured, where tensors still share memory as they do in eager.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch._guards import TracingContext
from torch.fx import GraphModule

from shapefuse._torch.writes import (
    as_strided,
    functional,
    lists,
    overlap,
    returned_views,
    visible_copies,
)
from shapefuse._torch.writes.aliases import Aliases
from shapefuse._torch.writes.captured import Captured


def lower_with_writes(
    module: GraphModule,
    inputs: Sequence[Any],
    lower: Callable[..., Any],
    retrace: Callable[[Any], Any],
) -> Any:
    """`lower` compiles a graph now. `retrace` compiles a function when it is first called."""
    aliases = Aliases(module.graph)
    if not (aliases.written or aliases.retyped or aliases.untracked):
        return lower(module, inputs)
    aliases = lists.separate(module.graph, aliases)
    visible_copies.refuse_unguarded_writes(module.graph)
    members = {node: lists.members(node) for node in module.graph.nodes}
    captured, strided = Captured(module), as_strided.find(aliases)
    with_views = returned_views.split_off(module, aliases)
    writes = functional.watch(module.graph, aliases)
    module.recompile()
    with overlap.hidden_from_pytorch():
        run = lower(module, inputs)
    in_parts = functools.cache(lambda: captured.in_parts(writes, aliases, retrace))
    in_pytorch = functools.cache(lambda: captured.in_pytorch("aten.as_strided.default"))
    times = overlap.times_of_inputs(module.graph, aliases, writes, members)
    run = with_views(overlap.seen_by_autograd(run, times))
    checked = as_strided.checked(overlap.checked(run, in_parts, times), strided, in_pytorch)
    if not getattr(TracingContext.try_get(), "fakify_first_call", False):
        return checked
    # DistributedDataParallel first makes a call on fake tensors, which have no addresses.
    runs = itertools.chain([run], itertools.repeat(checked))
    return lambda *given: next(runs)(*given)
