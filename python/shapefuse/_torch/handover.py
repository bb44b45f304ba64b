"""Operators that PyTorch computes, as calls back from a run."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch._library.utils import is_builtin

from shapefuse import _log, _stats
from shapefuse._builder import Size, Value
from shapefuse._dtypes import FLOAT64, INT64
from shapefuse._torch.boundary import Boundary, Foreign
from shapefuse._torch.calls import Callback, is_note_result
from shapefuse._torch.complex_graphs import OnPairs
from shapefuse._torch.host import OUR_DTYPES, Place
from shapefuse._torch.sizes import SYMBOLIC, Untranslatable
from shapefuse._torch.storage import Node, Storage, leaves, traced

aten = torch.ops.aten


def operator_name(op: Any) -> str:
    """Such as "aten.add.Tensor"."""
    return str(op) if isinstance(op, torch._ops.OpOverload) else getattr(op, "__name__", str(op))


def count_fallback(reason: str) -> None:
    _stats.fallbacks[reason] += 1
    _log.fell_back(reason)


class Handover:
    def __init__(
        self,
        storage: Storage,
        boundary: Boundary,
        place: Place,
        parameters: Mapping[Node, int],
    ) -> None:
        self.builder, self.sizes, self.values = storage.builder, storage.sizes, storage.values
        self.storage, self.boundary, self.place = storage, boundary, place
        self.parameters = parameters
        self.names: list[str] = []  # of the operators, one for each call

    def upload(self, node: Node) -> Value:
        """A rank-0 CPU tensor that PyTorch computed, as a value on the GPU."""
        callback, dtype = Callback(), traced(node).dtype
        made = self._as_tensor(callback, f"{self._text(callback, node)}.item()", dtype)
        kind: Any = (OUR_DTYPES[dtype], [], [])
        function = callback.function("upload", [], [made])
        return self.builder.call("upload", function, [], [], [kind], has_effects=True)[0]

    def _foreign(self, node: Node) -> Any:
        """What stands for a node that is not in a kernel's reach: a Foreign, or a constant."""
        if node not in self.values:
            self.values[node] = self.boundary.load(self.parameters[node])
        return self.values[node]

    def _text(self, callback: Callback, given: Any) -> str:
        """An argument of a call, as an expression in the callback."""
        if isinstance(given, list | tuple):
            items = "".join(f"{self._text(callback, each)}, " for each in given)
            return f"[{items}]" if isinstance(given, list) else f"({items})"
        x = traced(given) if isinstance(given, torch.fx.Node) else given
        if isinstance(x, torch.SymInt):
            return callback.size(self.sizes.of(x))
        if isinstance(x, torch.SymBool):
            return f"({callback.size(self.sizes.of(x))} != 0)"
        if isinstance(x, torch.SymFloat):
            real = self.builder.constant(self.sizes.operand(x), FLOAT64)
            return f"{callback.operand(real)}.item()"
        held = self._foreign(given) if isinstance(given, torch.fx.Node) else given
        if isinstance(held, Foreign):
            return self._slot(callback, held)
        if not isinstance(held, Value):
            return callback.constant(held)
        if self.place.is_host_scalar(x):
            return f"{callback.operand(held)}.cpu()"
        return callback.operand(self.storage.laid_out(given))

    def _slot(self, callback: Callback, held: Foreign) -> str:
        callback.has_effects = True
        return f"{callback.constant(self.boundary.current)}.slots[{held.slot}]"

    def _as_tensor(self, callback: Callback, number: str, dtype: torch.dtype) -> str:
        make = functools.partial(torch.full, (), dtype=dtype, device=self.place.device)
        return f"{callback.constant(make)}({number})"

    def call(self, node: Node) -> Any:
        op, fake, callback = node.target, traced(node), Callback()
        schema = op._schema if isinstance(op, torch._ops.OpOverload) else None
        for each, given in zip(schema.arguments, node.args, strict=False) if schema else ():
            written = each.alias_info is not None and each.alias_info.is_write
            if written and any(isinstance(self.values.get(x), Value) for x in leaves(given)):
                raise Untranslatable(f"{op} changes its operand")
        function = op._op if schema else op
        arguments = [self._text(callback, each) for each in node.args]
        for name, each in node.kwargs.items():
            arguments.append(f"**{{{callback.constant(name)}: {self._text(callback, each)}}}")
        statements = [f"made = {callback.constant(function)}({', '.join(arguments)})"]

        several = isinstance(fake, list | tuple) and all(
            user.target is operator.getitem for user in node.users
        )
        used = sorted({user.args[1] for user in node.users}) if several else [0]
        held: list[Any] = [None] * (len(fake) if several else 1)
        returned: dict[str, tuple[int | None, Any]] = {}  # what each stands for, and where it goes
        fresh = schema is not None and all(each.alias_info is None for each in schema.returns)
        fresh |= isinstance(op, OnPairs)
        for position in used:
            x, text = (fake[position], f"made[{position}]") if several else (fake, "made")
            if self.place.holds(x) and not is_note_result(node, position):
                returned[text if fresh else f"{text}.clone()"] = position, x
            elif isinstance(x, SYMBOLIC):
                dtype = torch.float64 if isinstance(x, torch.SymFloat) else torch.int64
                returned[self._as_tensor(callback, text, dtype)] = None, x
            elif x is not None:
                held[position] = self.boundary.new_foreign()
                statements.append(f"{self._slot(callback, held[position])} = {text}")
                for axis, size in enumerate(x.shape if isinstance(x, torch.Tensor) else ()):
                    if self.sizes.is_open(size):
                        number = self._as_tensor(callback, f"{text}.shape[{axis}]", torch.int64)
                        returned[number] = None, size

        name = operator_name(op)
        pure = (
            schema and op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
        )
        results = self.builder.call(
            name,
            callback.function(name, statements, list(returned)),
            callback.operands,
            callback.sizes,
            [self._result_type(x) for _, x in returned.values()],
            has_effects=callback.has_effects or not pure or not returned,
            is_barrier=isinstance(op, torch._ops.HigherOrderOperator)
            or bool(schema and not is_builtin(op)),
        )
        for result, (place, x) in zip(results, returned.values(), strict=True):
            if place is not None:
                held[place] = result
            else:
                self.sizes.equate(x, result if isinstance(x, torch.SymFloat) else result.item())
        self.storage.add_call_result(node)
        self.names.append(name)
        return held if several else held[0]

    def _result_type(self, x: Any) -> tuple[Any, list[Size], list[Size]]:
        if not isinstance(x, torch.Tensor):
            return FLOAT64 if isinstance(x, torch.SymFloat) else INT64, [], []
        for number in (*x.shape, *x.stride()):
            self.sizes.declare(number)
        return OUR_DTYPES[x.dtype], self.sizes.of_each(x.shape), self.storage.strides_of(x, x)
