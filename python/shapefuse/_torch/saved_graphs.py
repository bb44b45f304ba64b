"""`aot_compile`, whose result can be saved, and loaded in another process.

PyTorch saves the guards and the bytecode. What we add is the graph as Dynamo captured it, which the
loader compiles with its own release, settings and device; and digests of the source files that were
traced, which PyTorch does not test.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import io
import operator
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.aot_compile_types import SerializableCallable
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from shapefuse import _C, _hooks
from shapefuse._padding import check_options
from shapefuse._torch import patches, wrappers

FixedSizes = list[list[int]]  # for each input, the axes whose sizes the guards fix
Sources = dict[str, tuple[str, str]]  # by module, its file and that file's digest


class _Reference(int):
    """To a node, by its position."""


class _Pickler(pickle.Pickler):
    """An operator is saved as its name, and a graph as its steps."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, torch._ops.HigherOrderOperator):
            return _operator, (f"higher_order.{x.name()}",)
        if isinstance(x, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operator, (str(x),)
        if not isinstance(x, GraphModule):
            return NotImplemented
        positions = {node: _Reference(position) for position, node in enumerate(x.graph.nodes)}
        steps = [
            (node.op, node.target, *torch.fx.map_arg((node.args, node.kwargs), positions.get))
            for node in positions
        ]
        held = [node.target for node in positions if node.op in ("get_attr", "call_module")]
        return _graph, (steps, {name: operator.attrgetter(name)(x) for name in held})


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _graph(steps: list[Any], attributes: dict[str, Any]) -> GraphModule:
    graph, nodes = Graph(), list[Node]()
    for kind, target, *arguments in steps:
        args, kwargs = map_aggregate(arguments, lambda x: nodes[x] if type(x) is _Reference else x)
        nodes.append(graph.create_node(kind, target, args, kwargs))
    return GraphModule(attributes, graph)


def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _refuse_changed(sources: Sources) -> None:
    """A module may be installed elsewhere now, or not at all. A script is where it was."""
    for name, (path, digest) in sources.items():
        with contextlib.suppress(ImportError, ValueError):
            spec = None if name == "__main__" else importlib.util.find_spec(name)
            path = (spec and spec.origin) or path
        if Path(path).is_file() and _digest(path) != digest:
            raise _C.ArgumentError(
                f"{path} has changed since this function was saved. Call aot_compile again."
            )


class SavedGraph(SerializableCallable):
    def __init__(
        self, module: GraphModule, fixed: FixedSizes, options: Mapping[str, Any], sources: Sources
    ) -> None:
        def with_fixed_sizes(*inputs: Any) -> Any:
            for x, axes in zip(inputs, fixed, strict=True):
                for axis in axes:
                    int(x.shape[axis])  # a guard, which makes it a constant of the kernels
            return module.forward(*inputs)

        _refuse_changed(sources)
        self._parts = module, fixed, options, sources
        self._run = _hooks.compile_captured(module.forward, with_fixed_sizes, options)

    def __call__(self, *inputs: Any) -> Any:
        return self._run(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: SavedGraph) -> bytes:
        _Pickler(written := io.BytesIO()).dump(fn._parts)
        return written.getvalue()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavedGraph:
        return cls(*pickle.loads(data))


def _saving(
    options: Mapping[str, Any], sources: Sources, module: GraphModule, _inputs: Any
) -> SavedGraph:
    shapes = (
        getattr(node.meta.get("example_value"), "shape", ())
        for node in module.graph.find_nodes(op="placeholder")
    )
    fixed = [[axis for axis, size in enumerate(shape) if type(size) is int] for shape in shapes]
    return SavedGraph(module, fixed, options, sources)


def _for_us_too(aot_compile: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(aot_compile)
    def compile(model: Any, example_inputs: Any, hooks: Any, backend: Any, **rest: Any) -> Any:
        if not wrappers.leads_to_us(backend):
            return aot_compile(model, example_inputs, hooks, backend, **rest)
        options = getattr(backend, "kwargs", {}).get("options") or {}
        check_options(options)
        sources: Sources = {}  # which are known only afterwards
        with wrappers.capturing_for_us():
            saving = functools.partial(_saving, options, sources)
            compiled = aot_compile(model, example_inputs, hooks, saving, **rest)
        for name in {each.module for each in compiled.source_info().inlined_sources}:
            with contextlib.suppress(AttributeError, KeyError, OSError):  # it has no file
                path = str(sys.modules[name].__file__)
                sources[name] = path, _digest(path)
        return compiled

    return compile


def take_part_in_aot_compile() -> None:
    patches.install("torch._dynamo.aot_compile:aot_compile_fullgraph", _for_us_too)
