"""Reading a tensor's bytes as another dtype. Every target keeps the lowest byte first."""

from shapefuse import _C
from shapefuse._builder import Value
from shapefuse._dtypes import BOOL, INT8, INT16, INT32, INT64, DType
from shapefuse._operators.table import lowers

_SIGNED = {dtype.bytes: dtype for dtype in (INT8, INT16, INT32, INT64)}


def as_bits(x: Value) -> Value:
    """As the signed integer of its width."""
    return x.to(INT8) if x.dtype is BOOL else x.bitcast(_SIGNED[x.dtype.bytes])


def _split(bits: Value, narrow: DType) -> Value:
    *outer, length = bits.shape
    parts = bits.dtype.bytes // narrow.bytes
    shifts = (bits.builder.iota(parts) * (8 * narrow.bytes)).to(bits.dtype)
    pieces = bits.reshape([*outer, length, 1]).apply("shift_right", shifts)
    return pieces.to(narrow).reshape([*outer, length * parts])


def _joined(bits: Value, wide: DType) -> Value:
    parts, width = wide.bytes // bits.dtype.bytes, 8 * bits.dtype.bytes
    reason = f"to be viewed as a wider dtype, the last size must be a multiple of {parts}"
    bits.builder.check(bits.shape[-1] % parts == 0, reason)
    low, *others = (
        bits.narrow(bits.rank - 1, part, bits.shape[-1] // parts, parts).to(wide) & (1 << width) - 1
        for part in range(parts)
    )
    for part, piece in enumerate(others, 1):
        low |= piece.apply("shift_left", part * width)
    return low


@lowers("view.dtype")
def reinterpret(x: Value, dtype: DType) -> Value:
    if dtype is x.dtype:
        return x
    bits, signed = as_bits(x), _SIGNED[dtype.bytes]
    if signed is not bits.dtype:
        if not x.rank:
            raise _C.ShapeError(
                f"a tensor of rank 0 cannot be viewed as {dtype}, whose width differs. "
                "Give it an axis."
            )
        bits = (_split if signed.bytes < bits.dtype.bytes else _joined)(bits, signed)
    return bits.to(BOOL) if dtype is BOOL else bits.bitcast(dtype)
