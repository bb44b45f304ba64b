"""Arithmetic on scalars that the host knows, so that sizes made from them cost no kernel."""

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from shapefuse import _C
from shapefuse._builder import Size
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._items import Item, Lowering, host_scalar
from shapefuse.nvfuser._types import Category


def _quotient(lowering: Lowering, a: Size, b: Size) -> Size:
    """Rounds towards zero."""
    if lowering.proves(a >= 0) and lowering.proves(b >= 0):
        return a // b
    return abs(a) // abs(b) * _C.sym_select((a < 0) == (b < 0), 1, -1)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "minimum": _C.sym_min,
    "maximum": _C.sym_max,
    "signbit": lambda x: x < 0,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
_ON_BOOLS: dict[str, Callable[..., Any]] = {
    **{f"{kind}_and": _C.sym_min for kind in ("logical", "bitwise")},
    **{f"{kind}_or": _C.sym_max for kind in ("logical", "bitwise")},
    **{f"{kind}_not": lambda x: x == 0 for kind in ("logical", "bitwise")},
    "bitwise_xor": operator.ne,
    "eq": operator.eq,
    "ne": operator.ne,
}
_DIVISIONS: dict[str, Callable[[Lowering, Size, Size], Size]] = {
    "div": _quotient,
    "mod": lambda lowering, a, b: a - _quotient(lowering, a, b) * b,
    "fmod": lambda lowering, a, b: a - _quotient(lowering, a, b) * b,
    "remainder": lambda _, a, b: a % b,
}
_ON_FLOATS = {name: _ON_INTEGERS[name] for name in ("add", "sub", "mul", "neg")}
_FLOAT32_RANGE = 3e38


def _as_float(x: Item, dtype: DataType) -> float:
    """Rounded as a kernel would round it, or NaN if that is left to the kernel."""
    if x.dtype in types.NARROW_FLOATS or not abs(x.real) < _FLOAT32_RANGE:
        return math.nan
    is_single = DataType.Float in (x.dtype, dtype)
    return struct.unpack("f", struct.pack("f", x.real))[0] if is_single else float(x.real)


def fold(lowering: Lowering, name: str, dtype: DataType, *operands: Item) -> Any:
    """The result of an operator that computes in `dtype`, or None if a kernel must compute it."""
    if dtype is DataType.UInt64 or not all(x.is_on_host for x in operands):
        return None
    numbers, category = [x.real for x in operands], types.category(dtype)
    if any(x.category > category for x in operands):
        return None
    if category is Category.BOOL and name in _ON_BOOLS:
        return _ON_BOOLS[name](*numbers)
    if category is Category.INTEGER and name in _ON_INTEGERS:
        return _ON_INTEGERS[name](*numbers)
    if category is Category.INTEGER and name in _DIVISIONS:
        a, b = numbers
        if isinstance(b, int):
            return _DIVISIONS[name](lowering, a, b) if b else 0
        result = _DIVISIONS[name](lowering, a, _C.sym_select(b == 0, 1, b))
        return _C.sym_select(b == 0, 0, result)
    if category is Category.FLOAT and name in _ON_FLOATS and all(x.is_constant for x in operands):
        result = _ON_FLOATS[name](*(_as_float(x, dtype) for x in operands))
        return result if math.isfinite(result) else None
    return None


def fold_cast(x: Item, dtype: DataType) -> Item | None:
    if not x.is_on_host or DataType.UInt64 in (x.dtype, dtype):
        return None
    if x.category <= Category.INTEGER and types.category(dtype) <= Category.INTEGER:
        return host_scalar(dtype, x.real != 0 if dtype is DataType.Bool else x.real)
    if x.is_constant and x.category <= Category.FLOAT:
        number = _as_float(x, dtype)
        return host_scalar(dtype, number) if math.isfinite(number) else None
    return None
