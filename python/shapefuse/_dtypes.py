"""The element types."""

from shapefuse import _C


class DType:
    """One element type. There is one object for each, so `is` compares them."""

    __slots__ = ("bytes", "code", "is_float", "name")

    def __init__(self, code: int, name: str, bytes: int) -> None:
        self.code, self.name, self.bytes = code, name, bytes
        self.is_float = "float" in name

    def __repr__(self) -> str:
        return self.name


DTYPES = tuple(DType(code, *row) for code, row in enumerate(_C.DTYPES))
BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = DTYPES[:10]
FLOAT8_E4M3FN, FLOAT8_E5M2 = FLOAT8 = DTYPES[10:]
NOT_IN_NUMPY = BFLOAT16, *FLOAT8


def promote_types(a: DType, b: DType) -> DType:
    """The narrowest type that PyTorch finds for two tensors of these types."""
    low, high = (a, b) if a.code < b.code else (b, a)
    if high in FLOAT8 and low is not high:
        raise _C.DTypeError(f"{high} does not promote with {low}. Convert one of them.")
    if low is UINT8 and high is INT8:
        return INT16
    if low is FLOAT16 and high is BFLOAT16:
        return FLOAT32
    return high


def math_type(dtype: DType) -> DType:
    """The type in which a composite operator computes before it rounds."""
    return FLOAT32 if dtype.is_float and dtype.bytes < 4 else dtype


def extreme(dtype: DType, highest: bool) -> float:
    """The highest or lowest value of a type."""
    if dtype.is_float:
        return float("inf" if highest else "-inf")
    if dtype is BOOL or dtype is UINT8:
        return highest * (1 if dtype is BOOL else 255)
    bound = 1 << (8 * dtype.bytes - 1)
    return bound - 1 if highest else -bound
