"""Entering operators in the table.

An operator is a function of a `Lowering` and nvFuser's own arguments. Its annotations are the
types below, which say what a caller may pass: anything else is a TypeError before it runs.
"""

import inspect
import numbers
import operator as python
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from shapefuse import _C
from shapefuse._builder import Size
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._items import Item, Lowering, host_scalar
from shapefuse.nvfuser._types import Category

Function = TypeVar("Function", bound=Callable[..., Any])


def _expect(holds: bool, what: str, given: Any) -> Any:
    if not holds:
        if isinstance(given, Item):
            raise TypeError(f"must be {what}, not a {'tensor' if given.is_tensor else 'scalar'}")
        raise TypeError(f"must be {what}, not {given!r}")
    return given


def _operand(_: Lowering, x: Any) -> Item:
    if isinstance(x, numbers.Number):
        return host_scalar(types.number_type(x), x)
    return _expect(isinstance(x, Item), "a tensor, a scalar or a number", x)


def _tensor(_: Lowering, x: Any) -> Item:
    return _expect(isinstance(x, Item) and x.is_tensor, "a tensor", x)


def _scalar(lowering: Lowering, x: Any) -> Item:
    item = _operand(lowering, x)
    return _expect(not item.is_tensor, "a scalar or a number", item)


def _integer(_: Lowering, x: Any) -> int:
    fits = isinstance(x, int) and -(1 << 63) <= x < 1 << 63
    return python.index(_expect(fits, "an int within 64 bits", x))


def _size(lowering: Lowering, x: Any) -> Size:
    return lowering.size(_scalar(lowering, x)) if isinstance(x, Item) else _integer(lowering, x)


def _flag(_: Lowering, x: Any) -> bool:
    return bool(_expect(isinstance(x, int), "a bool", x))


def _data_type(_: Lowering, x: Any) -> DataType:
    _expect(isinstance(x, DataType), "a DataType", x)
    return x if x is DataType.Null else types.supported(x)


def _each(convert: Callable[[Lowering, Any], Any]) -> Callable[[Lowering, Any], list[Any]]:
    return lambda lowering, given: [
        convert(lowering, x) for x in _expect(isinstance(given, list), "a list or tuple", given)
    ]


def _or_none(convert: Callable[[Lowering, Any], Any]) -> Callable[[Lowering, Any], Any]:
    return lambda lowering, x: None if x is None else convert(lowering, x)


def _axes(lowering: Lowering, x: Any) -> list[int]:
    return _each(_integer)(lowering, [x] if isinstance(x, int) else x)


Operand = Annotated[Item, _operand]
Tensor = Annotated[Item, _tensor]
Tensors = Annotated[list[Item], _each(_tensor)]
Scalar = Annotated[Item, _scalar]
MaybeTensor = Annotated[Item | None, _or_none(_tensor)]
MaybeScalar = Annotated[Item | None, _or_none(_scalar)]
Extent = Annotated[Size, _size]
Extents = Annotated[list[Size], _each(_size)]
MaybeExtents = Annotated[list[Size] | None, _or_none(_each(_size))]
Int = Annotated[int, _integer]
Ints = Annotated[list[int], _each(_integer)]
Axes = Annotated[list[int], _axes]
MaybeAxes = Annotated[list[int] | None, _or_none(_axes)]
Flag = Annotated[bool, _flag]
Flags = Annotated[list[bool], _each(_flag)]
Type = Annotated[DataType, _data_type]

Arguments = tuple[Sequence[Any], dict[str, Any]]


class Operator:
    """`aliases` gives other spellings of keywords. `adapt` maps other overloads to this one."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        aliases: Mapping[str, str],
        adapt: Callable[[Sequence[Any], dict[str, Any]], Arguments] | None,
    ) -> None:
        self.name, self.function, self._aliases, self._adapt = name, function, aliases, adapt
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self.signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        self._converters = {p.name: p.annotation.__metadata__[0] for p in parameters}
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        # The leading operands are printed by position.
        by_position = (_operand, _tensor, _scalar)
        self.positional = 1 if self._converters[parameters[0].name] not in by_position else 0
        for parameter in parameters:
            if (
                parameter.name in self.defaults
                or self._converters[parameter.name] not in by_position
            ):
                break
            self.positional += 1

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, without those that equal their default."""
        keywords = {self._aliases.get(name, name): x for name, x in kwargs.items()}
        try:
            if len(keywords) != len(kwargs):
                raise TypeError("an argument is given under two names")
            if self._adapt:
                args, keywords = self._adapt(args, keywords)
            bound = self.signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise TypeError(f"{self.name}{self.signature}: {error}.") from None
        return {
            name: x
            for name, x in bound.items()
            if name not in self.defaults or x is not self.defaults[name]
        }

    def lower(self, lowering: Lowering, arguments: Mapping[str, Any]) -> Any:
        converted = {}
        for name, x in {**self.defaults, **arguments}.items():
            try:
                converted[name] = self._converters[name](lowering, x)
            except _C.Error:
                raise
            except TypeError as error:
                raise TypeError(f"{self.name}: '{name}' {error}.") from None
        try:
            return self.function(lowering, **converted)
        except _C.Error as error:
            if str(error).startswith(f"{self.name}:"):
                raise
            raise type(error)(f"{self.name}: {error}") from None


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str | None = None,
    *,
    adapt: Callable[[Sequence[Any], dict[str, Any]], Arguments] | None = None,
    **aliases: str,
) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        entry = Operator(name or function.__name__, function, aliases, adapt)
        OPERATORS[entry.name] = entry
        return function

    return enter


def wrap(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        choice = f"Use one from {-rank} to {rank - 1}." if rank else "It has no axis."
        raise _C.OutOfRangeError(
            f"axis {axis} is out of range for a tensor of rank {rank}. {choice}"
        )
    return axis % rank


def wrap_along(axis: int, rank: int) -> int:
    """For an operator that works along an axis, to which rank 0 is one axis of size 1."""
    return wrap(axis, max(rank, 1))


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    wrapped = [wrap(axis, rank) for axis in axes]
    if len(set(wrapped)) != len(wrapped):
        raise _C.ShapeError(f"{list(axes)} names an axis twice. Name each once.")
    return wrapped


def require_category(dtype: DataType, *allowed: Category) -> None:
    if types.category(dtype) not in allowed:
        kinds = " or ".join(category.name.lower() for category in allowed)
        raise _C.DTypeError(f"{dtype} is not allowed here. Cast to a {kinds} type.")


def require_ordered(dtype: DataType) -> None:
    """For the operators that would read a complex number or a UInt64 wrongly."""
    if types.is_complex(dtype) or dtype is DataType.UInt64:
        raise _C.DTypeError(f"{dtype} is not allowed here. Cast to a real, signed type.")
