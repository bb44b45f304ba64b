"""Spelling each write so that PyTorch's functional form of it is right."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from shapefuse._torch.storage import Node, leaves
from shapefuse._torch.writes.aliases import (
    Aliases,
    example,
    function_of,
    is_plain,
    may_write_unseen,
    memory_of,
)
from shapefuse._torch.writes.copies import Copies
from shapefuse._torch.writes.unfolded import Unfolded, WritesUnfolded

aten = torch.ops.aten

Writes = dict[Node, set[Node]]  # the operands that each node writes

# PyTorch takes the pieces for copies.
_AS_VIEWS = {
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


def _is_dense_by_rows(x: Tensor) -> bool:
    is_contiguous = torch._prims_common.is_contiguous_or_false(x)
    return is_contiguous and statically_known_true(x.storage_offset() == 0)


def _layout(x: Any) -> tuple[Any, ...]:
    """That of the value which the graph holds for it now."""
    value = x.from_functional() if isinstance(x, FunctionalTensor) else x
    return *value.stride(), value.storage_offset()


def _written(op: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    if not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    formal = op._schema.arguments
    given = {**{each.name: x for each, x in zip(formal, args, strict=False)}, **kwargs}
    names = [each.name for each in formal if each.alias_info and each.alias_info.is_write]
    return [x for name in names for x in leaves(given.get(name)) if isinstance(x, Tensor)]


class _ExactWrites(TorchDispatchMode):
    """In functional form, only `copy_` is sure to keep its target's strides."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.unfolded = Unfolded()

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = _AS_VIEWS.get(op, op), kwargs or {}
        targets = _written(op, args, kwargs)
        if any(x in self.unfolded for x in targets):
            raise WritesUnfolded
        self.unfolded.targets += targets
        may_move = op.namespace == "aten" and op is not aten.copy_.default
        if may_move and not all(map(_is_dense_by_rows, targets)):
            return _keeping_layouts(op, args, kwargs, targets)
        made = op(*args, **kwargs)
        if op.is_view:
            self.unfolded.note_view(op, args, kwargs, made)
        return made


def _keeping_layouts(op: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
    copies = Copies(targets)
    made = op(*copies.put_in(args), **copies.put_in(kwargs))
    if torch.Tag.nondeterministic_seeded not in op.tags and all(
        statically_known_true(sym_eq(_layout(x), _layout(copy))) for x, copy in copies.pairs
    ):
        return op(*args, **kwargs)  # the trial is dead code, and the graph stays as it was
    for x, copy in copies.pairs:
        x.copy_(copy)
    return copies.take_out(made)


def _versions(values: Sequence[Any]) -> list[list[int]]:
    """A tensor that the graph makes in inference mode has none, and is no input."""
    tensors = ([x for x in leaves(each) if isinstance(x, Tensor)] for each in values)
    return [[x._version for x in each if not x.is_inference()] for each in tensors]


def _unshared(made: Tensor, operands: Sequence[Any]) -> Tensor:
    """To train, PyTorch writes to a dense clone of an input, which `contiguous` would not copy."""
    shares = any(memory_of(x) == memory_of(made) for x in operands if isinstance(x, Tensor))
    return made.clone() if shares else made


def _watched(
    node: Node, mode: _ExactWrites, written: set[Node], is_view: bool
) -> Callable[..., Any]:
    """Runs the node, given the values of its operands. Adds those that it writes to `written`."""
    function, operands, arguments = (
        function_of(node),
        node.all_input_nodes,
        (node.args, node.kwargs),
    )
    has_own_rules = isinstance(function, torch._ops.HigherOrderOperator) or any(
        isinstance(x, Tensor) and not is_plain(x)
        for each in operands
        for x in leaves(example(each))
    )

    is_fresh = is_plain(example(node)) and not (is_view or has_own_rules)

    def run(*values: Any) -> Any:
        args, kwargs = map_arg(arguments, dict(zip(operands, values, strict=True)).__getitem__)
        with contextlib.nullcontext() if has_own_rules else mode:
            return function(*args, **kwargs)

    def watched(*values: Any) -> Any:
        before = _versions(values)
        try:
            made = run(*values)
        except WritesUnfolded:
            made = mode.unfolded.write(run, values)
        changes = zip(operands, before, _versions(values), strict=True)
        written.update(operand for operand, old, new in changes if old != new)
        return _unshared(made, values) if is_fresh else made

    return watched


def watch(graph: Graph, aliases: Aliases) -> Writes:
    """Changes each node that touches written memory. The result fills as PyTorch traces them."""
    mode, writes = _ExactWrites(), Writes()
    for node in graph.nodes:
        is_call = node.op in ("call_function", "call_method")
        is_size = isinstance(example(node), torch.SymInt | torch.Size)
        if is_call and not is_size and not aliases.written.isdisjoint(node.all_input_nodes):
            operands = tuple(node.all_input_nodes)
            writes[node] = set(operands if may_write_unseen(node) else ())
            node.target = _watched(node, mode, writes[node], node in aliases.viewed)
            node.op, node.args, node.kwargs = "call_function", operands, {}
    return writes
