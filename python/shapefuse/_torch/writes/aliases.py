"""Which nodes of a captured graph share memory, read from the tensors that they were traced as."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from shapefuse._torch.storage import Node, leaves
from shapefuse._torch.training.grad_mode import modes_of_nodes

Run = Callable[..., Any]  # from the inputs of a graph to its results


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def _call_method(name: str, receiver: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def function_of(node: Node) -> Callable[..., Any]:
    is_method = node.op == "call_method"
    return functools.partial(_call_method, node.target) if is_method else node.target


def changes_a_setting(node: Node) -> bool:
    """As entering autocast does."""
    return node.op == "call_function" and not node.all_input_nodes and example(node) is None


def is_plain(x: Any) -> bool:
    """Whether it is a strided tensor of no subclass."""
    return type(x) is torch._subclasses.FakeTensor and x.layout is torch.strided and not x.is_nested


def plain_parts(x: Any) -> dict[tuple[str, ...], torch.Tensor]:
    """A plain tensor itself, or those inside a subclass such as DTensor, by their attributes."""
    if not is_traceable_wrapper_subclass(x):
        return {(): x} if is_plain(x) else {}
    return {
        (name, *path): part
        for name in x.__tensor_flatten__()[0]
        for path, part in plain_parts(getattr(x, name)).items()
    }


def _tensors(node: Node) -> list[torch.Tensor]:
    return list(filter(plain_parts, leaves(example(node))))


def _is_wrapped(node: Node) -> bool:
    return any(map(is_traceable_wrapper_subclass, leaves(example(node))))


def memory_of(x: torch.Tensor) -> int:
    """Under vmap and the like, a tensor shows no storage."""
    return int(x.untyped_storage()._cdata) if torch._C._has_storage(x) else id(x)


def memory(node: Node) -> set[int]:
    return {memory_of(x) for each in leaves(example(node)) for x in plain_parts(each).values()}


def overloads(node: Node) -> list[torch._ops.OpOverload]:
    """Those of the operator that it calls, or that its function or method is named after."""
    op = node.target
    if isinstance(op, torch._ops.OpOverload):
        return [op]
    if node.op.startswith("call") and not isinstance(op, torch._ops.OpOverloadPacket):
        op = getattr(torch.ops.aten, str(getattr(op, "__name__", op)), None)
    is_packet = isinstance(op, torch._ops.OpOverloadPacket)
    return [getattr(op, name) for name in op.overloads()] if is_packet else []


def may_write_unseen(node: Node) -> bool:
    """Custom kernels, and operators that update lists, need not raise a traced tensor's version."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name().endswith("_mutation")
    return any(
        op.namespace != "aten" or (each.type == torch.ListType.ofTensors() and not each.is_out)
        for op in overloads(node)
        if op is not torch.ops.aten.sort.Tensor  # TorchScript's list.sort
        for each in op._schema.arguments
        if each.alias_info and each.alias_info.is_write
    )


def written_memory(graph: Graph) -> set[int]:
    """All that may be written at some time."""
    written = set[int]()
    for node in graph.nodes:
        if any(x.is_inference() or x._version for x in _tensors(node)):
            written |= memory(node)
        if may_write_unseen(node):
            written.update(*map(memory, node.all_input_nodes))
    return written


def is_reattached(node: Node, viewed: Node) -> bool:
    """Whether an alias was detached, and has gradients of its own since."""
    x = example(node)
    return is_plain(x) and x is not example(viewed) and x._base is None and x.grad_fn is not None


def _views_as_a_dtype(node: Node) -> bool:
    has_dtype = any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))
    return has_dtype and torch.ops.aten.view.dtype in overloads(node)


def _operands(node: Node) -> list[Node]:
    """An item of a call's results may be one of its operands, as with `out=(a, b)`."""
    call: Node = node.args[0] if node.target is operator.getitem else None
    has_items = isinstance(call, torch.fx.Node) and isinstance(example(call), list | tuple)
    given = [x for x in call.all_input_nodes if example(x) is example(node)] if has_items else []
    return given or node.all_input_nodes


class Aliases:
    def __init__(self, graph: Graph) -> None:
        self.inputs: list[Node] = list(graph.find_nodes(op="placeholder"))
        self.viewed: dict[Node, Node] = {}  # the operand whose memory a node returns
        self.written: set[Node] = set()  # the nodes whose memory may be written at some time
        self.modes = modes_of_nodes(graph)
        self.retyped = set(filter(_views_as_a_dtype, graph.nodes))  # and the views of those
        self.untracked: set[Node] = set()  # views taken with gradients off, and the views of those
        self.reattached: set[Node] = set()  # detached, then given gradients by a write; and views
        changed = written_memory(graph)
        self._roots: dict[Node, Node] = {}
        self._owners: dict[Node, set[Node]] = {}
        for node in graph.nodes if changed or self.retyped or self.modes else ():
            own = memory(node)
            if own & changed:
                self.written.add(node)
            sharing = [each for each in _operands(node) if memory(each) & own]
            if any(map(_is_wrapped, [node, *sharing])):
                # A shared part, such as the offsets of a nested tensor, does not make a view.
                self._owners[node] = {node}.union(*map(self.owners, sharing))
            elif sharing:
                same = (each for each in sharing if example(each) is example(node))
                self.viewed[node] = next(same, sharing[0])
                self._roots[node] = self.root(self.viewed[node])
                self._note_kind_of_view(node)

    def _note_kind_of_view(self, node: Node) -> None:
        viewed, x = self.viewed[node], example(node)
        if viewed in self.retyped:
            self.retyped.add(node)
        if viewed in self.reattached or is_reattached(node, viewed):
            self.reattached.add(node)
        is_off = bool(self.modes) and not self.modes.get(node, torch.is_grad_enabled())
        cuts = is_off and x is not example(viewed) and any(t.requires_grad for t in _tensors(node))
        if cuts or viewed in self.untracked:
            self.untracked.add(node)

    def root(self, node: Node) -> Node:
        """The input or fresh result that it is a view of, or else itself."""
        return self._roots.get(node, node)

    def owners(self, node: Node) -> set[Node]:
        """Its root, and whatever that may share memory with through a subclass."""
        root = self.root(node)
        return self._owners.get(root) or {root}
