"""Rewriting a functional ATen graph so that it holds each complex tensor as its pairs.

Those of a conjugate view are the memory that it views, and whatever reads them conjugates.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate, map_arg

from shapefuse._builder import Builder, Value
from shapefuse._operators import Unsupported
from shapefuse._operators.complex_pointwise import (
    conjugate,
    from_pairs,
    is_pointwise,
    lower_pointwise,
)
from shapefuse._torch.boundary import Boxed
from shapefuse._torch.complex_layouts import call_on_pairs
from shapefuse._torch.host import OUR_DTYPES
from shapefuse._torch.sizes import SYMBOLIC
from shapefuse._torch.storage import Node, leaves, traced
from shapefuse._torch.training.saved import private_copy

aten = torch.ops.aten
_SAME_MEMORY = (aten.view_as_real.default, aten.view_as_complex.default, aten._conj.default)


def _is_complex(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_complex()


def _has_complex(node: Node) -> bool:
    return isinstance(node, torch.fx.Node) and any(map(_is_complex, leaves(traced(node))))


def _is_conjugate(node: Node) -> bool:
    return _is_complex(traced(node)) and traced(node).is_conj()


def _as_pairs(z: torch.Tensor, is_conjugate: bool = False) -> torch.Tensor:
    return torch.view_as_real((z.conj() if is_conjugate else z).resolve_conj())


def _as_tensor(pairs: torch.Tensor, is_conjugate: bool) -> torch.Tensor:
    z = torch.view_as_complex(pairs)
    return z.conj() if is_conjugate else z


def _as_parts(pairs: Value, is_conjugate: bool) -> Any:
    return conjugate(from_pairs(pairs)) if is_conjugate else from_pairs(pairs)


def _complex_places(nodes: Any) -> dict[int, bool]:
    """With whether each is a conjugate view."""
    return {i: _is_conjugate(node) for i, node in enumerate(nodes) if _has_complex(node)}


def _with_pairs(made: Any) -> Any:
    if isinstance(made, list | tuple):
        return list(map(_with_pairs, made))
    return _as_pairs(made) if _is_complex(made) else made


class OnPairs:
    """An operator that makes fresh results. It takes the values of its node's inputs, in order."""

    is_view = False

    def __init__(self, node: Node) -> None:
        inputs = node.all_input_nodes
        self._op, self.__name__ = node.target, str(node.target)
        self._pairs, self._gives_pairs = _complex_places(inputs), _has_complex(node)
        self._template = map_arg((node.args, node.kwargs), lambda x: _Input(inputs.index(x)))
        self._dtype = getattr(traced(node), "dtype", None)

    def _arguments(self, given: Any, convert: Callable[[Any, bool], Any]) -> Any:
        given = [convert(x, self._pairs[i]) if i in self._pairs else x for i, x in enumerate(given)]
        return map_aggregate(self._template, lambda x: given[x] if type(x) is _Input else x)

    def __call__(self, *given: Any) -> Any:
        args, kwargs = self._arguments(given, _as_tensor)
        return _with_pairs(self._op(*args, **kwargs))

    def lower(self, builder: Builder, *given: Any) -> Value:
        name = self._op.overloadpacket.__name__
        if not is_pointwise(name) or self._dtype is None:
            raise Unsupported
        dtype = OUR_DTYPES[self._dtype.to_real()]
        args, kwargs = self._arguments(given, _as_parts)
        return lower_pointwise(builder, name, args, kwargs, dtype, self._gives_pairs)


class _Input(int):
    """A position among a node's inputs."""


def _example(x: Any) -> Any:
    return traced(x) if isinstance(x, torch.fx.Node) else x


def _rewritten_call(node: Node) -> tuple[Any, Any, Any]:
    op, x = node.target, traced(node)
    if op is aten._conj.default and not node.all_input_nodes and not x.is_conj():  # of a number
        return OnPairs(node), (), {}
    if op in _SAME_MEMORY and node.all_input_nodes:
        return aten.alias.default, node.args, {}
    is_number = isinstance(x, SYMBOLIC) and op.__name__.startswith(("sym_size", "sym_numel"))
    if is_number or op in (operator.getitem, private_copy, aten._assert_tensor_metadata.default):
        return op, node.args, node.kwargs
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        raise Unsupported
    found = call_on_pairs(op, node.args, node.kwargs, _example)
    if found and (op.is_view or not any(map(_is_conjugate, node.all_input_nodes))):
        return found
    is_fresh = all(each.alias_info is None for each in (*op._schema.arguments, *op._schema.returns))
    gives_tensors = all(isinstance(each, torch.Tensor) and not each.is_conj() for each in leaves(x))
    if not (is_fresh and gives_tensors):
        raise Unsupported
    return OnPairs(node), tuple(node.all_input_nodes), {}


def _example_pairs(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return list(map(_example_pairs, x))
    if not _is_complex(x):
        return x
    if x.layout is not torch.strided or x.dtype is torch.complex32:
        raise Unsupported
    with x.fake_mode:
        return torch.view_as_real(x.conj() if x.is_conj() else x)


def _rewritten(module: GraphModule) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        if node.op == "get_attr" and _has_complex(node):
            raise Unsupported
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "call_function" and any(map(_has_complex, (node, *node.all_input_nodes))):
            if node.meta.get("unbacked_bindings"):
                raise Unsupported
            copy.target, *arguments = _rewritten_call(node)
            copy.args, copy.kwargs = map_arg(arguments, copies.__getitem__)
        if _has_complex(node):
            copy.meta["val"] = _example_pairs(traced(node))
    made = GraphModule(module, graph)
    made.meta = module.meta
    return made


def lower_with_pairs(module: GraphModule, lower: Callable[[GraphModule], Boxed]) -> Boxed:
    """A graph that shares complex memory in a way that pairs cannot follow is lowered as it is, and
    PyTorch then computes all that is complex in it."""
    nodes = list(module.graph.nodes)
    if not any(map(_has_complex, nodes)):
        return lower(module)
    try:
        rewritten = _rewritten(module)
    except Unsupported:
        return lower(module)
    inputs = _complex_places(module.graph.find_nodes(op="placeholder")).items()
    outputs = _complex_places(nodes[-1].args[0]).items()
    real: Any = lower(rewritten)

    def run(arguments: list[Any]) -> list[Any]:
        for position, is_conjugate in inputs:
            arguments[position] = _as_pairs(arguments[position], is_conjugate)
        results = list(real(arguments))
        for position, is_conjugate in outputs:  # autograd allows no write to a view made here
            results[position] = _as_tensor(results[position], is_conjugate).detach()
        return results

    vars(run).update(_boxed_call=True, program=real.program)
    return run
