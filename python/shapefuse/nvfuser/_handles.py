"""The objects that stand for a definition's scalars and tensors."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shapefuse.nvfuser._enums import DataType

if TYPE_CHECKING:
    from shapefuse.nvfuser._fusion import Fusion


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Val, *others: Any) -> Any:
        if not all(isinstance(x, Val | numbers.Number) for x in others):
            return NotImplemented
        return self._fusion.call(name, (*others, self) if reflected else (self, *others), {})

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


class Val:
    """A scalar or a tensor. Python's operators on it are calls of `fd.ops`."""

    def __init__(self, fusion: Fusion, name: str, dtype: DataType) -> None:
        self._fusion, self._name, self._dtype = fusion, name, dtype
        self._truth = True

    def __repr__(self) -> str:
        return self._name

    def dtype(self) -> DataType:
        return self._dtype

    def is_tensor(self) -> bool:
        return isinstance(self, TensorView)

    def is_scalar(self) -> bool:
        return not self.is_tensor()

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __abs__, __neg__, __invert__ = map(_operator, ("abs", "neg", "bitwise_not"))

    def _equality(self, name: str, other: Any, truth: bool) -> Any:
        """An operator while the definition is open. As a truth value it tells identity, so that
        `in` and `index` work on lists of tensors."""
        if not self._fusion.is_open or not isinstance(other, Val | numbers.Number):
            return truth
        result = self._fusion.call(name, (self, other), {})
        result._truth = truth
        return result

    def __eq__(self, other: object) -> Any:
        return self._equality("eq", other, self is other)

    def __ne__(self, other: object) -> Any:
        return self._equality("ne", other, self is not other)

    def __bool__(self) -> bool:
        return self._truth

    def __hash__(self) -> int:
        return id(self)


class Scalar(Val):
    """A constant, a number passed at run time, or one computed from those and from sizes."""


class Vector(list[Scalar]):
    """A list of scalars."""

    @property
    def size(self) -> int:
        return len(self)


class TensorView(Val):
    """A tensor of a definition."""

    def __init__(self, fusion: Fusion, name: str, dtype: DataType, rank: int) -> None:
        super().__init__(fusion, name, dtype)
        self._rank = rank

    @property
    def ndim(self) -> int:
        return self._rank

    def size(self, dim: int) -> Scalar:
        return self._fusion.call("size", (self, dim), {})

    def shape(self) -> Vector:
        return self._fusion.call("shape", (self,), {})
