"""Python numbers that are known only at run time."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from shapefuse import _C
from shapefuse._builder import Number, Operand, Size, Value
from shapefuse._dtypes import BOOL, FLOAT64, INT64, DType
from shapefuse._jit.core.builder import GuardingBuilder
from shapefuse._jit.core.pattern import Pattern, Place, Test

Reader = Callable[[Sequence[Any]], Any]  # from a call's slots


class Scope(Protocol):
    """What a number needs of the trace that it belongs to."""

    builder: GuardingBuilder
    pattern: Pattern
    dialect: Any

    def require_active(self) -> None: ...
    def number(self, size: Size, kind: type = int) -> Any: ...
    def guard(self, condition: Size) -> bool: ...
    def pin(self, size: Size) -> int: ...
    def expect(self, condition: Size, reason: str) -> bool: ...
    def expect_or_raise(self, condition: Size, error: Exception) -> None: ...
    def reader(self, size: Size) -> Reader | None: ...
    def derived_size(self, read: Reader) -> Size: ...
    def scalar_input(self, place: Place, dtype: DType) -> Value: ...


MATH_FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
_COMPARISONS = ("lt", "le", "eq", "ne")
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_MOST_EXACT = 1 << 52


def _same_bits(a: float, b: float) -> bool:
    return struct.pack("d", a) == struct.pack("d", b)


# By the name of the primitive, where there is one.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in (*MATH_FUNCTIONS, "floor", "ceil", "trunc")},
    **{name: getattr(operator, name) for name in (*_COMPARISONS, "add", "sub", "mul", "mod")},
    **{"div": operator.truediv, "floor_div": operator.floordiv, "pow": operator.pow},
    **{"neg": operator.neg, "abs": abs, "minimum": min, "maximum": max, "round": round},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.not_},
    **{"shift_left": operator.lshift, "shift_right": operator.rshift},
    **{"float": float, "pos": operator.pos, "same_bits": _same_bits},
}
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{name: _IN_PYTHON[name] for name in (*_COMPARISONS, "add", "sub", "mul", "floor_div", "mod")},
    **{name: _IN_PYTHON[name] for name in ("neg", "abs")},
    **dict.fromkeys(_ROUNDINGS, _IN_PYTHON["pos"]),
    "minimum": _C.sym_min,
    "maximum": _C.sym_max,
    "not": operator.invert,
}


def kind_of(x: Any) -> type:
    if isinstance(x, Scalar):
        return x.kind
    return bool if isinstance(x, bool) else int if isinstance(x, int) else float


def size_of(x: Any) -> Size:
    """An integer, known now or at run time, as a size. None stays None."""
    if isinstance(x, Scalar):
        return x.size()
    return x if x is None or isinstance(x, bool) else operator.index(x)


def operand_of(x: Any) -> Operand:
    return x.operand() if isinstance(x, Scalar) else x


def combine(op: str, *operands: Any) -> Any:
    """An operator of Python's, on numbers of which any may be a Scalar."""
    trace = next((x.trace for x in operands if isinstance(x, Scalar)), None)
    if trace is None:
        return _IN_PYTHON[op](*operands)
    trace.require_active()
    kinds = {kind_of(x) for x in operands}
    last = operands[-1]
    if op in ("floor_div", "mod") and float not in kinds:
        trace.expect_or_raise(size_of(last) != 0, ZeroDivisionError("integer division by zero"))
    is_logic = op in ("and", "or", "xor") and kinds == {bool}
    if op in (*_COMPARISONS, "not", "same_bits") or is_logic:
        kind: type = bool
    elif op in ("div", "float", *MATH_FUNCTIONS) or (float in kinds and op not in _ROUNDINGS):
        kind = float
    else:
        kind = float if op == "pow" and last < 0 else int
    if float not in kinds and kind is not float:
        sizes = [size_of(x) for x in operands]
        if op in _ON_SIZES or (is_logic and op != "xor"):
            return trace.number(_ON_SIZES.get(op, _IN_PYTHON[op])(*sizes), kind)
        if op == "pow" and isinstance(last, int):
            return trace.number(sizes[0] ** last, kind)
    if op in ("floor", "ceil", "trunc") and (whole := _rounded_ratio(op, last)) is not None:
        return trace.number(whole)
    return Scalar(trace, kind, formula=(op, operands))


def _is_exact(holds: Callable[[Size], bool], a: Size, b: Size) -> bool:
    """Whether a float holds their product, by a guard that cannot overflow."""
    constant, other = (a, b) if isinstance(a, int) else (b, a)
    if not isinstance(constant, int) or abs(constant) >= 1 << 31:
        return False
    return holds(abs(other) < _MOST_EXACT // max(abs(constant), 1))


def _as_ratio(x: Scalar) -> tuple[Size, Size] | None:
    """For `n / 2` or `n * 0.75`: its dividend and divisor."""
    op, operands = x._formula or ("", ())
    if op not in ("div", "mul"):
        return None
    parts = []
    for each in operands:
        if isinstance(each, Scalar) and each._formula and each._formula[0] == "float":
            (each,) = each._formula[1]
        if type(each) is float and math.isfinite(each) and abs(each) < _MOST_EXACT:
            parts.append(each.as_integer_ratio())
        elif type(each) is int or (isinstance(each, Scalar) and each._size is not None):
            parts.append((size_of(each), 1))
        else:
            return None
    (a, b), (c, d) = parts[0], parts[1][:: 1 if op == "mul" else -1]
    holds = x.trace.builder.holds
    return (a * c, b * d) if _is_exact(holds, a, c) and _is_exact(holds, b, d) else None


def _rounded_ratio(op: str, x: Scalar) -> Size:
    """Integer division gives the same, while floats are too fine to round to a whole number."""
    a, b = _as_ratio(x) or (0, 0)
    if not x.trace.builder.holds(b > 0):
        return None
    rounds_up = a < 0 if op == "trunc" else op == "ceil"
    return _C.sym_select(rounds_up, _C.ceildiv(a, b), a // b)


def _method(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        if not all(type(x) in (bool, int, float, Scalar) for x in others):
            return NotImplemented
        return combine(op, *((*others, self) if reflected else (self, *others)))

    return method


class Scalar:
    """A bool, int or float. It is a size expression, a float from an argument or from data, or a
    formula over other numbers. Asking for its value adds a guard."""

    __slots__ = ("_formula", "_place", "_size", "_value", "kind", "trace")

    def __init__(
        self,
        trace: Scope,
        kind: type,
        *,
        size: Size = None,
        value: Value | None = None,
        place: Place | None = None,
        formula: tuple[str, tuple[Any, ...]] | None = None,
    ) -> None:
        self.trace, self.kind = trace, kind
        self._size, self._value, self._place, self._formula = size, value, place, formula

    def __repr__(self) -> str:
        return f"<run-time {self.kind.__name__}>" if self._size is None else str(self._size)

    def _reader(self) -> Reader | None:
        """Computes the number from a call's slots, unless it depends on data or has no hint."""
        if self._size is not None:
            return self.trace.reader(self._size)
        if self._place is not None:
            return operator.itemgetter(self._place.slot)
        if self._formula is None:
            return None
        function, parts = _IN_PYTHON[self._formula[0]], []
        for x in self._formula[1]:
            part = x._reader() if isinstance(x, Scalar) else lambda _, constant=x: constant
            if part is None:
                return None
            parts.append(part)
        return lambda slots: function(*[part(slots) for part in parts])

    def current(self) -> Any:
        """Its value in the call being traced, with no guard. None if it comes from data."""
        if self._size is not None:
            value = self.trace.builder.actual_value(self._size)
            return None if value is None else self.kind(value)
        read = self._reader()
        return None if read is None else self.kind(read(self.trace.pattern.slots()))

    def is_zero_divisor(self) -> bool:
        """Guards that a size or a float argument is not 0, or finds that it is. Any other number
        could be tested only in Python, or by waiting for the data."""
        if self._size is not None:
            return not self.trace.expect(self._size != 0, "a divisor must not be 0")
        if self._place is None or type(self._place.value) is not float:
            return False
        if not self._place.value:
            return float(self) == 0
        self.trace.pattern.again(self._place).require(Test.TRUE)
        return False

    def size(self) -> Size:
        if self.kind is float:
            raise TypeError("'float' object cannot be interpreted as an integer")
        if self._size is None:
            read = self._reader()
            size = self.trace.derived_size(read) if read else self._in_graph().item()
            self._size = size != 0 if self.kind is bool else size
        return self._size

    def _in_graph(self) -> Value:
        builder = self.trace.builder
        if self._value is None and self._place is not None:
            self._value = self.trace.scalar_input(self._place, FLOAT64)
        if self._value is not None:
            return self._value
        if self._formula is None:
            return builder.constant(self._size, BOOL if self.kind is bool else INT64)
        op, operands = self._formula
        kinds = {self.kind, *map(kind_of, operands)}
        dtype = FLOAT64 if float in kinds else INT64 if int in kinds else BOOL
        x, *others = (
            builder.constant(x._in_graph() if isinstance(x, Scalar) else x, dtype) for x in operands
        )
        result = x if op == "float" else x.eq(0) if op == "not" else x.apply(op, *others)
        return result.to(INT64) if self.kind is int else result

    def operand(self) -> Operand:
        """The number as the operator table takes it."""
        self.trace.require_active()
        is_size = self.kind is int and (self._size is not None or self._reader() is not None)
        return self.size() if is_size else Number.of(self._in_graph())

    def assume(self, reason: str | None) -> None:
        """What sf.check does."""
        self.trace.builder.check(self.size() != 0, reason or "sf.check must hold")

    def truth(self) -> Size:
        return size_of(self if self.kind is bool else self != 0) != 0

    def __bool__(self) -> bool:
        return self.trace.guard(self.truth())

    def __index__(self) -> int:
        return self.trace.pin(self.size())

    def __int__(self) -> int:
        return operator.index(combine("trunc", self))

    def __float__(self) -> float:
        if self.kind is not float:
            return float(self.__index__())
        if self._place is not None:
            self._place.require(Test.EQUAL, self._place.value)
            return float(self._place.value)
        read = self._reader()
        if read is None:
            raise _C.ShapeError(
                "a float that comes from data or from an unbacked size has no value while the "
                "function is traced. Keep it in array arithmetic, with where in place of a branch."
            )
        value = read(self.trace.pattern.slots())
        bool(combine("same_bits", self, value))
        return value

    def __hash__(self) -> int:
        return hash(self.kind(self))

    def __format__(self, specification: str) -> str:
        return format(self.kind(self), specification)

    def __pos__(self) -> Scalar:
        return self

    def __round__(self, digits: int | None = None) -> Any:
        return combine("round", self) if digits is None else round(self.kind(self), digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self.trace.dialect.apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return self.trace.dialect.apply_function(function, args, kwargs)

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", True)
    __floordiv__, __rfloordiv__ = _method("floor_div"), _method("floor_div", True)
    __mod__, __rmod__ = _method("mod"), _method("mod", True)
    __pow__, __rpow__ = _method("pow"), _method("pow", True)
    __and__, __rand__ = _method("and"), _method("and", True)
    __or__, __ror__ = _method("or"), _method("or", True)
    __xor__, __rxor__ = _method("xor"), _method("xor", True)
    __lshift__, __rlshift__ = _method("shift_left"), _method("shift_left", True)
    __rshift__, __rrshift__ = _method("shift_right"), _method("shift_right", True)
    __lt__, __gt__ = _method("lt"), _method("lt", True)
    __le__, __ge__ = _method("le"), _method("le", True)
    __eq__, __ne__ = _method("eq"), _method("ne")
    __neg__, __abs__ = _method("neg"), _method("abs")
    __floor__, __ceil__, __trunc__ = _method("floor"), _method("ceil"), _method("trunc")


def scalar_in(x: Any) -> Any:
    """The Scalar inside one of PyTorch's symbolic numbers, or else x."""
    is_symbolic = type(x).__name__ in ("SymInt", "SymFloat", "SymBool")
    return getattr(x.node, "number", x) if is_symbolic else x
