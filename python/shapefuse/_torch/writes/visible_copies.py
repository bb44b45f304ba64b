"""Calls such as `reshape` that were traced as a copy, but give a view at other sizes.

One trace serves both, unless a write or a returned alias would show the difference.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.node import map_arg

from shapefuse._torch.handover import operator_name
from shapefuse._torch.sizes import SYMBOLIC, expression
from shapefuse._torch.storage import Node
from shapefuse._torch.writes.aliases import (
    example,
    function_of,
    is_plain,
    memory,
    memory_of,
    written_memory,
)

_COPY_IF_THEY_MUST = ("reshape", "reshape_as", "flatten", "ravel", "contiguous", "rearrange")


def _is_such_a_copy(node: Node) -> bool:
    name = operator_name(node.target).removeprefix("aten.").partition(".")[0]
    if name not in _COPY_IF_THEY_MUST and (name != "to" or "memory_format" not in node.kwargs):
        return False
    operands = node.all_input_nodes[:1] if node.op.startswith("call") else []
    return any(is_plain(example(x)) and memory(x) != memory(node) for x in operands)


def find(graph: Graph) -> Iterator[tuple[Node, bool]]:
    """Each copy that can be told from a view, and whether a write in the graph tells it."""
    copies = list(filter(_is_such_a_copy, graph.nodes))
    if not copies:
        return
    returned = set[int]().union(*map(memory, graph.output_node().all_input_nodes))
    lasting = returned.union(*map(memory, graph.find_nodes(op="placeholder")))
    written, last_uses = written_memory(graph), dict[int, Node]()
    for node in graph.nodes:
        if not isinstance(example(node), (*SYMBOLIC, torch.Size)):
            last_uses.update({each: node for x in node.all_input_nodes for each in memory(x)})
    for node in copies:
        (original,), (copy,) = memory(node.all_input_nodes[0]), memory(node)
        is_used_later = last_uses[original] is not node
        if copy in written or (original in written and is_used_later):
            if is_used_later or original in lasting:
                yield node, True
        elif copy in returned and original in lasting:
            yield node, False


def is_a_view(node: Node, value_of: Any = example) -> bool:
    """Makes the call again."""
    values = {each: value_of(each) for each in node.all_input_nodes}
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    made = function_of(node)(*args, **kwargs)
    return memory_of(made) == memory_of(values[node.all_input_nodes[0]])


def _at_size_1(x: Any, size: torch.SymInt) -> Any:
    """A traced value, where the symbols of that size are 1 and other sizes from data are not."""
    if isinstance(x, torch.Tensor):
        shape, strides = _at_size_1(x.shape, size), _at_size_1(x.stride(), size)
        return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")
    if isinstance(x, tuple):
        return [_at_size_1(each, size) for each in x]
    if not isinstance(x, torch.SymInt):
        return x
    ones = dict.fromkeys(expression(size).free_symbols, 1)
    e = expression(x).subs(ones).subs(size.node.shape_env.backed_var_to_val)
    return int(e.subs(dict.fromkeys(e.free_symbols, 3)))


def _refuse_size_1(x: torch.Tensor, axis: int, name: str) -> None:
    torch.ops.aten._assert_scalar(
        x.shape[axis] != 1,
        f"at an unbacked size of 1, {name} gives a view and not a copy, which a write would show. "
        "Unless the result is cloned, the size must differ from 1",
    )


def refuse_unguarded_writes(graph: Graph) -> None:
    """An unbacked size takes no guard, so a call fails if it would lose a write."""
    for node in [node for node, is_written in find(graph) if is_written]:
        operand = node.all_input_nodes[0]
        for axis, size in enumerate(example(operand).shape):
            if isinstance(size, int) or size.node.hint is not None:
                continue
            if is_a_view(node, lambda each, size=size: _at_size_1(example(each), size)):
                with graph.inserting_before(node):
                    graph.call_function(_refuse_size_1, (operand, axis, operator_name(node.target)))
