"""How nvFuser's data types are stored, and how they promote."""

from collections.abc import Iterable
from enum import IntEnum

from shapefuse import _C
from shapefuse._dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8_E4M3FN,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
)
from shapefuse.nvfuser._enums import DataType


class Category(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


# In the order in which they promote. A complex number is stored as two real ones.
_SUPPORTED = {
    DataType.Bool: (Category.BOOL, BOOL),
    DataType.Int32: (Category.INTEGER, INT32),
    DataType.Index: (Category.INTEGER, INT64),
    DataType.Int: (Category.INTEGER, INT64),
    DataType.UInt64: (Category.INTEGER, INT64),
    DataType.Float8_e4m3fn: (Category.FLOAT, FLOAT8_E4M3FN),
    DataType.Float8_e5m2: (Category.FLOAT, FLOAT8_E5M2),
    DataType.Half: (Category.FLOAT, FLOAT16),
    DataType.BFloat16: (Category.FLOAT, BFLOAT16),
    DataType.Float: (Category.FLOAT, FLOAT32),
    DataType.Double: (Category.FLOAT, FLOAT64),
    DataType.ComplexFloat: (Category.COMPLEX, FLOAT32),
    DataType.ComplexDouble: (Category.COMPLEX, FLOAT64),
}
_ORDER = {dtype: place for place, dtype in enumerate(_SUPPORTED)}
NARROW_FLOATS = (DataType.Float8_e4m3fn, DataType.Float8_e5m2, DataType.Half, DataType.BFloat16)


def out_of_scope(what: str, remedy: str) -> _C.Error:
    return _C.Error(f"{what} is out of Shapefuse's scope. {remedy}")


def supported(dtype: DataType) -> DataType:
    if not isinstance(dtype, DataType):
        raise TypeError(f"a DataType was expected, but {dtype!r} was given.")
    if dtype is DataType.Null:
        raise _C.DTypeError("DataType.Null names no type, and one is needed here. Name one.")
    if dtype not in _SUPPORTED:
        raise out_of_scope(
            f"{dtype}, like every block-scaled format,",
            "Convert to Half or BFloat16 first.",
        )
    return dtype


def category(dtype: DataType) -> Category:
    return _SUPPORTED[dtype][0]


def storage(dtype: DataType) -> DType:
    return _SUPPORTED[dtype][1]


def is_complex(dtype: DataType) -> bool:
    return category(dtype) is Category.COMPLEX


def real_type(dtype: DataType) -> DataType:
    if not is_complex(dtype):
        return dtype
    return DataType.Double if dtype is DataType.ComplexDouble else DataType.Float


def complex_type(dtype: DataType) -> DataType:
    return DataType.ComplexDouble if storage(dtype) is FLOAT64 else DataType.ComplexFloat


def widened(dtype: DataType) -> DataType:
    return DataType.Float if dtype in NARROW_FLOATS else dtype


def floating(dtype: DataType) -> DataType:
    return widened(dtype) if category(dtype) >= Category.FLOAT else DataType.Float


def number_type(number: object) -> DataType:
    for kind, dtype in (
        (bool, DataType.Bool),
        (int, DataType.Int),
        (float, DataType.Double),
        (complex, DataType.ComplexDouble),
    ):
        if isinstance(number, kind):
            return dtype
    raise TypeError(f"a bool, int, float or complex was expected, but {number!r} was given.")


def _join(a: DataType, b: DataType) -> DataType:
    low, high = sorted((a, b), key=_ORDER.__getitem__)
    if low is not high and low in NARROW_FLOATS and high in NARROW_FLOATS:
        return DataType.Float
    return DataType.ComplexDouble if low is DataType.Double and is_complex(high) else high


def common_type(operands: Iterable[tuple[int, DataType]]) -> DataType:
    """Each operand comes with its tier. A lower tier counts only if its category is higher."""
    tiers: dict[int, DataType] = {}
    for tier, dtype in operands:
        tiers[tier] = _join(tiers.get(tier, dtype), dtype)
    result, *higher = (tiers[tier] for tier in sorted(tiers))
    for dtype in higher:
        if category(result) <= category(dtype):
            result = dtype
        elif category(dtype) is Category.FLOAT:
            result = complex_type(dtype)
    return result
