"""A definition as a list of statements. Each is checked as it is made, by a dry lowering."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shapefuse import _C
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._handles import Scalar, TensorView, Val, Vector
from shapefuse.nvfuser._inputs import Input, ScalarInput, TensorInput
from shapefuse.nvfuser._items import Item, Lowering, host_scalar
from shapefuse.nvfuser._loops import Named, UserSchedule
from shapefuse.nvfuser._ops import OPERATORS, Operator


class Constant(NamedTuple):
    number: complex
    dtype: DataType


class Call(NamedTuple):
    operator: Operator
    arguments: dict[str, Any]
    gives_several: bool

    @property
    def may_write(self) -> bool:
        return self.operator.name == "batch_norm" or "max_norm" in self.arguments


class Statement(NamedTuple):
    action: Input | Constant | Call
    results: tuple[Val, ...]

    def lower(self, lowering: Lowering, items: dict[Val, Item]) -> tuple[Val, ...]:
        """Adds what it computes to `items`, and returns that. Inputs are there already."""
        if isinstance(self.action, Constant):
            made = [host_scalar(self.action.dtype, self.action.number)]
        elif isinstance(self.action, Call):
            result = lower_call(self.action, lowering, items)
            made = result if self.action.gives_several else [result]
        else:
            return ()
        items.update(zip(self.results, made, strict=True))
        return self.results


class Output(NamedTuple):
    tensor: TensorView
    alias: TensorView | None  # the input that it is written into


def spelled(x: Any) -> str:
    """Source that gives x back exactly."""
    if isinstance(x, list):
        return f"[{', '.join(map(spelled, x))}]"
    if isinstance(x, complex):
        return f"complex({spelled(x.real)}, {spelled(x.imag)})"
    return f'float("{x}")' if isinstance(x, float) and not math.isfinite(x) else repr(x)


def _source(statement: Statement) -> str:
    action, names = statement.action, ", ".join(map(repr, statement.results))
    if isinstance(action, Constant):
        return f"{names} = fd.define_scalar({spelled(action.number)}, dtype={action.dtype})"
    if not isinstance(action, Call):
        return f"{names} = {action.source()}"
    arguments = ", ".join(
        spelled(x) if place < action.operator.positional else f"{name}={spelled(x)}"
        for place, (name, x) in enumerate(action.arguments.items())
    )
    target = f"[{names}]" if action.gives_several else names
    return f"{target} = fd.ops.{action.operator.name}({arguments})"


def _vals_in(x: Any) -> Iterator[Val]:
    if isinstance(x, list):
        for each in x:
            yield from _vals_in(each)
    elif isinstance(x, Val):
        yield x


def _resolved(x: Any, items: Mapping[Val, Item]) -> Any:
    if isinstance(x, list):
        return [_resolved(each, items) for each in x]
    return items[x] if isinstance(x, Val) else x


def lower_call(call: Call, lowering: Lowering, items: Mapping[Val, Item]) -> Any:
    arguments = {name: _resolved(x, items) for name, x in call.arguments.items()}
    return call.operator.lower(lowering, arguments)


class Fusion:
    """The graph of a `FusionDefinition`. Two are equal if they were defined alike."""

    def __init__(self) -> None:
        self.is_open = True
        self.statements: list[Statement] = []
        self.declared: list[tuple[Val, Input]] = []
        self.returned: list[Output] = []
        self._lowering = Lowering(is_dry=True)
        self._items: dict[Val, Item] = {}
        self._counts = {"tv": 0, "c": 0}
        self._closed_text: str | None = None
        self.user_schedule: UserSchedule | None = None
        self.refuses_scheduling = False
        self.examples: Sequence[Any] | None = None  # while a subclass schedules for them
        self.last_device: Any = None

    def inputs(self) -> list[Val]:
        return [val for val, _ in self.declared]

    def outputs(self) -> list[TensorView]:
        return [output.tensor for output in self.returned]

    def vals(self) -> list[Val]:
        return [val for statement in self.statements for val in statement.results]

    def print_math(self) -> str:
        """Returns the statements that the outputs depend on, and any loops that they were given."""
        lines = list(self._lines(self.live_statements()))
        if self.user_schedule and self.user_schedule.calls:
            names = self.user_schedule.draft.names()
            lines += (f"# {TensorView(self, name, DataType.Null, 0).to_string()}" for name in names)
        return "".join(f"{line}\n" for line in lines)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fusion) and self.text() == other.text()

    def __hash__(self) -> int:
        return hash(self.text())

    def _lines(self, statements: Sequence[Statement]) -> Iterator[str]:
        yield from map(_source, statements)
        for tensor, alias in self.returned:
            yield f"fd.add_output({tensor!r}{'' if alias is None else f', {alias!r}'})"

    def text(self) -> str:
        """The calls that define it, one a line."""
        text = self._closed_text or "\n".join(self._lines(self.statements))
        self._closed_text = None if self.is_open else text
        return text

    def close(self) -> None:
        """Lets go of the dry graph, since a cache may keep this for long."""
        self.is_open = False
        self._items.clear()
        vars(self).pop("_lowering", None)

    def live_statements(self) -> list[Statement]:
        """The inputs, and all that an output or an update is computed from."""
        needed: set[Val] = set(self.outputs())
        live = []
        for statement in reversed(self.statements):
            action = statement.action
            is_root = isinstance(action, Input) or (isinstance(action, Call) and action.may_write)
            if is_root or not needed.isdisjoint(statement.results):
                live.append(statement)
                if isinstance(action, Call):
                    needed.update(_vals_in(list(action.arguments.values())))
        return live[::-1]

    def require_outputs(self) -> None:
        if not self.returned:
            raise NotImplementedError("the definition has no output. Add one with add_output.")

    def _require_open(self) -> None:
        if not self.is_open:
            raise _C.Error("the definition is finished. Add to it inside its `with` block.")

    def own(self, x: Any) -> Any:
        """An argument as it is recorded: sequences become lists, and numbers Python's own."""
        if isinstance(x, Val):
            if x._fusion is not self:
                raise _C.ArgumentError(
                    f"{x!r} belongs to another definition. Define it in this one."
                )
            if x not in self._items:
                raise _C.ArgumentError(f"{x!r} was made by a schedule. Compute with its original.")
            return x
        if isinstance(x, list | tuple | range):
            return [self.own(each) for each in x]
        if isinstance(x, bool) or not isinstance(x, numbers.Complex):
            return x
        if isinstance(x, numbers.Integral):
            return int(x)
        return float(x) if isinstance(x, numbers.Real) else complex(x)

    def _next_name(self, is_tensor: bool) -> str:
        prefix = "tv" if is_tensor else "c"
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def _record(self, action: Input | Constant | Call, items: Sequence[Item]) -> list[Any]:
        results = [
            TensorView(self, self._next_name(True), item.dtype, item.rank)
            if item.is_tensor
            else Scalar(self, self._next_name(False), item.dtype)
            for item in items
        ]
        self._items.update(zip(results, items, strict=True))
        self.statements.append(Statement(action, tuple(results)))
        return results

    def add_input(self, described: Input) -> Any:
        self._require_open()
        prefix = "tv" if isinstance(described, TensorInput) else "c"
        name = f"{prefix}{self._counts[prefix]}"
        item = described.declare(self._lowering, len(self.declared), name, None)
        (val,) = self._record(described, [item])
        self.declared.append((val, described))
        return val

    def add_scalar(self, number: Any, dtype: DataType | None) -> Scalar:
        self._require_open()
        if number is None:
            return self.add_input(ScalarInput(types.supported(dtype or DataType.Double)))
        number = self.own(number)
        own_type = types.number_type(number)
        if own_type is DataType.Int and not -(1 << 63) <= number < 1 << 64:
            raise TypeError(f"define_scalar: {number} does not fit in 64 bits. Pass a float.")
        dtype = own_type if dtype in (None, DataType.Null) else types.supported(dtype)
        return self._record(Constant(number, dtype), [host_scalar(dtype, number)])[0]

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._require_open()
        operator = OPERATORS[name]
        arguments = operator.bind(self.own(args), {key: self.own(x) for key, x in kwargs.items()})
        made = lower_call(Call(operator, arguments, False), self._lowering, self._items)
        if isinstance(made, Item):
            return self._record(Call(operator, arguments, False), [made])[0]
        results = self._record(Call(operator, arguments, True), made)
        return Vector(results) if isinstance(made, list) else tuple(results)

    def add_output(self, tensor: Any, alias: Any) -> None:
        self._require_open()
        for x in (tensor, *([] if alias is None else [alias])):
            if not isinstance(self.own(x), Val):
                raise TypeError(f"add_output takes tensors, but {x!r} was given.")
            if not isinstance(x, TensorView):
                raise _C.DTypeError(f"add_output: {x!r} is a scalar. Make it a tensor with `full`.")
        if alias is not None:
            self._check_alias(tensor, alias)
        self.returned.append(Output(tensor, alias))

    def _check_alias(self, tensor: TensorView, alias: TensorView) -> None:
        if not any(alias is val for val in self.inputs()):
            raise _C.ArgumentError(f"add_output: {alias!r} is not an input. Write into an input.")
        if any(alias is output.alias for output in self.returned):
            raise _C.ArgumentError(f"add_output: {alias!r} is written twice. Keep the last write.")
        if tensor.ndim != alias.ndim:
            raise _C.ShapeError(
                f"add_output: {tensor!r} has rank {tensor.ndim}, but {alias!r} has rank "
                f"{alias.ndim}. Reshape it first."
            )

    def lower_inputs(
        self, lowering: Lowering, examples: Sequence[Any] | None, items: dict[Val, Item]
    ) -> list[Val]:
        """Declares those that `items` lacks. They come first, so that extra parameters follow."""
        added = []
        for position, (val, described) in enumerate(self.declared):
            if val not in items:
                example = None if examples is None else examples[position]
                items[val] = described.declare(lowering, position, repr(val), example)
                lowering.input_items.add(items[val])
                added.append(val)
        return added

    def lower(self, lowering: Lowering, examples: Sequence[Any]) -> dict[Val, Item]:
        items: dict[Val, Item] = {}
        self.lower_inputs(lowering, examples, items)
        for statement in self.live_statements():
            statement.lower(lowering, items)
        return items

    def schedule(self) -> UserSchedule:
        if self.refuses_scheduling:
            raise _C.ScheduleError("`definition` cannot schedule. Do that in a `schedule` method.")
        self.user_schedule = self.user_schedule or UserSchedule(self)
        return self.user_schedule

    def named(self, tensor: Any) -> Named:
        if not isinstance(tensor, TensorView):
            raise TypeError(f"only a tensor can be scheduled, but {tensor!r} was given.")
        if tensor._fusion is not self:
            raise _C.ArgumentError(f"{tensor!r} belongs to another definition.")
        return Named(repr(tensor))
