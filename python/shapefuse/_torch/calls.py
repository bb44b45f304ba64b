"""Operators that PyTorch computes: writing the small function that a run calls back."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from shapefuse._builder import Size, Value
from shapefuse._torch.storage import traced

aten = torch.ops.aten

# Notes that a forward operator leaves for its backward. Their real device, dtype or size is often
# not the traced one, so they are passed along unread.
_NOTES = {"philox_seed", "philox_offset", "rng_state", "unused"}
_BAG_NOTES = {"offset2bag", "bag_size", "maximum_indices"}


def _notes_of(node: Any) -> set[str]:
    """The CPU's attention is traced with a float32 logsumexp, even where that is float64."""
    is_attention = "flash_attention_for_cpu" in node.target._schema.name
    is_wide = is_attention and traced(node.args[0]).dtype is torch.float64
    return _NOTES | {"logsumexp"} if is_wide else _NOTES


def is_note_result(node: torch.fx.Node, position: int) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    if op.overloadpacket in (aten._embedding_bag, aten._embedding_bag_forward_only):
        return position > 0
    results = op._schema.returns
    return position < len(results) and results[position].name in _notes_of(node)


def is_note_operand(user: torch.fx.Node, operand: torch.fx.Node) -> bool:
    op = user.target
    if not isinstance(op, torch._ops.OpOverload) or "_backward" not in op._schema.name:
        return False
    named, notes = zip(op._schema.arguments, user.args, strict=False), _notes_of(user) | _BAG_NOTES
    return any(given is operand and each.name in notes for each, given in named)


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<shapefuse library call>", "exec")


class Callback:
    """Collects the pieces of `def call(*operands, *sizes)`. Its source holds only names that are
    made up here: every object from the graph is reached through `constant`."""

    def __init__(self) -> None:
        self.operands: list[Value] = []
        self.sizes: list[Size] = []
        self.has_effects = False
        self._names: dict[str, Any] = {}

    def constant(self, held: Any) -> str:
        name = f"c{len(self._names)}"
        self._names[name] = held
        return name

    def operand(self, x: Value) -> str:
        self.operands.append(x)
        return f"x{len(self.operands) - 1}"

    def size(self, size: Size) -> str:
        self.sizes.append(size)
        return f"n{len(self.sizes) - 1}"

    def function(self, name: str, statements: list[str], returned: list[str]) -> Callable[..., Any]:
        parameters = [f"x{i}" for i in range(len(self.operands))]
        parameters += [f"n{i}" for i in range(len(self.sizes))]
        result = returned[0] if len(returned) == 1 else f"[{', '.join(returned)}]"
        lines = [f"def call({', '.join(parameters)}):", *statements, f"return {result}"]
        exec(_compiled("\n    ".join(lines)), self._names)
        self._names["call"].__qualname__ = name  # for errors
        return self._names.pop("call")
