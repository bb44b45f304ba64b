"""A backward pass that only some of a graph's results lead to.

PyTorch gives the others a gradient of zeros. Their formulas then turn 0 * inf into NaN, and weights
that eager leaves without a gradient get one. So each set of unused results has a backward graph of
its own, without the steps that eager would not run.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch._functorch._aot_autograd.descriptors import TangentAOTInput
from torch.fx import Graph, GraphModule

from shapefuse._torch import patches
from shapefuse._torch.boundary import Boxed
from shapefuse._torch.storage import Node, leaves, traced
from shapefuse._torch.training import overwriting

aten = torch.ops.aten

Compiler = Callable[..., Boxed]


def _tangents(graph: Graph) -> list[Node]:
    inputs = graph.find_nodes(op="placeholder")
    return [x for x in inputs if isinstance(x.meta.get("desc"), TangentAOTInput)]


def _reads_values(node: Node) -> bool:
    name = str(getattr(node.target, "overloadpacket", ""))
    makes_tensors = any(isinstance(x, torch.Tensor) for x in leaves(traced(node)))
    return makes_tensors and not (name.endswith("_like") or name.startswith("aten.new_"))


def _steps_not_run(graph: Graph, unused: set[Node]) -> set[Node]:
    """Those that the unused tangents reach, and no other. Each is linear in them, and so zero,
    unless it adds something else."""
    zero, live = set(unused), set(_tangents(graph)) - unused
    for node in graph.nodes:
        operands = node.all_input_nodes
        if node.op != "call_function" or not _reads_values(node):
            continue
        if not live.isdisjoint(operands):
            live.add(node)
        elif not zero.isdisjoint(operands):
            adds = node.target in (aten.add.Tensor, aten.sub.Tensor) and not zero >= {*node.args}
            (live if adds or node.target is aten.copy_.default else zero).add(node)
    return zero


def _without(module: GraphModule, unused: set[Node]) -> GraphModule:
    zero = _steps_not_run(module.graph, unused)
    graph, copies = Graph(), dict[Node, Node]()
    graph.graph_copy(module.graph, copies)
    for node in filter(zero.__contains__, module.graph.nodes):
        x, users = (
            traced(node),
            {copies[user] for user in (node.users.keys() - zero) & copies.keys()},
        )
        if users and isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()):
            with graph.inserting_before(min(users)):
                zeros = graph.call_function(aten.zeros_like.default, (copies[node],))
            mode = traced(node).fake_mode
            with mode, mode.shape_env.suppress_guards():
                zeros.meta["val"] = torch.zeros_like(x)
            copies[node].replace_all_uses_with(zeros, users.__contains__)
    gradients: Any = module.graph.output_node().args[0]
    graph.output(tuple(None if x in zero else copies.get(x, x) for x in gradients))
    return GraphModule(module, graph)


def _count_gradients(module: GraphModule) -> int:
    output: Node = module.graph.output_node()
    return sum(x is not None for x in output.args[0])


def _with_zeros_for_hooks(backward: Boxed, arguments: list[Any]) -> list[Any]:
    """Eager would not call the hook of an unused weight. Here autograd does, even with None."""
    ctx: Any = torch._C._current_autograd_node()
    gradients = list(backward(arguments))
    places = itertools.compress(itertools.count(), ctx.needs_input_grad)
    steps = (step for step, _ in ctx.next_functions if step is not None)
    for place, step in zip(places, steps, strict=True):
        if gradients[place] is None and hasattr(step, "variable") and step.variable._backward_hooks:
            gradients[place] = torch.zeros_like(step.variable)
    return gradients


class UnusedResults:
    """For one graph. A call is watched only if several results have gradients."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._results: list[Any] = []  # PyTorch's descriptions
        self._current = threading.local()  # .missing: the places of the results with no gradient

    def compile_forward(self, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        self._results = module.graph.output_node().meta.get("desc", [])
        return self._compiler(module, inputs)

    def compile_backward(self, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        compiler = functools.partial(overwriting.compile_backward, self._compiler)
        whole, tangents = compiler(module, inputs), _tangents(module.graph)
        if len(tangents) < 2:
            return whole

        @functools.cache
        def variant(missing: tuple[int, ...]) -> Boxed:
            results = [self._results[place] for place in missing]
            unused = {x for x in tangents if x.meta["desc"].output in results}
            if not unused:
                return whole
            pruned = _without(module, unused)
            backward = compiler(pruned, inputs, is_variant=True)
            if _count_gradients(pruned) == _count_gradients(module):
                return backward
            return functools.partial(_with_zeros_for_hooks, backward)

        def run(arguments: list[Any]) -> Any:
            return variant(getattr(self._current, "missing", ()))(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _note(self, gradients: Sequence[Any]) -> None:
        self._current.missing = tuple(i for i, x in enumerate(gradients) if x is None)

    def _watch(self, function: Any) -> None:
        """Only a hook sees the gradients before autograd fills in the zeros."""
        traced_as, usual = function.metadata, function.forward
        is_plain = function.maybe_subclass_metadata is None and not traced_as.tokens

        def forward(ctx: Any, *arguments: Any) -> Any:
            ctx.register_prehook(self._note)
            return usual(ctx, *arguments)

        if is_plain and len(traced_as.subclass_tangent_meta) > 1:
            function.forward = staticmethod(forward)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """While PyTorch makes the graph's `autograd.Function`."""

        def wrap(usual: Callable[..., Any]) -> Callable[..., Any]:
            def post_compile(wrapper: Any, apply: Any, *args: Any, **kwargs: Any) -> Any:
                if isinstance(getattr(apply, "__self__", None), type):
                    self._watch(apply.__self__)
                return usual(wrapper, apply, *args, **kwargs)

            return post_compile

        name = "torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile"
        return patches.applied(name, wrap)


skip_code(UnusedResults._note.__code__)  # a compiled function may call `backward`
