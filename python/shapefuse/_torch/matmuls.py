"""Rounding up the sizes of a matmul.

cuBLAS takes its quick kernels only if every operand's rows are whole multiples of 16 bytes, in
length as well as in stride. So an odd size is extended with zeros, and the result is cut back.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shapefuse import _C
from shapefuse._builder import Builder, Size, Value, dense_strides

_ROW_BYTES = 16
_LEAST_REUSE = 256  # in a thinner matmul, copying an operand costs more than it saves
_LEAST_INTERLEAVED_ROWS = 512  # with fewer, the extra launches cost more than they save
_ROWS, _DEPTH, _COLUMNS = range(3)


def is_row_major(x: torch.Tensor) -> bool:
    return isinstance(x.stride(-1), int) and x.stride(-1) == 1


def extensions(
    a: Value, b: Value, row_major: Sequence[bool], options: Mapping[str, Any]
) -> list[Size] | None:
    """What to add to the rows, depth and columns of a @ b, or None if that is always nothing."""
    builder, itemsize = a.builder, a.dtype.bytes
    if not options and not (builder.on_gpu and itemsize == 2):
        return None
    sizes: list[Size] = [*a.shape[-2:], b.shape[-1]]
    extra: list[Size] = [0, 0, 0]
    innermost = _DEPTH if row_major[0] else _ROWS, _COLUMNS if row_major[1] else _DEPTH, _COLUMNS
    for which in sorted(set(innermost)):
        size, others = sizes[which], (sizes[which - 1], sizes[which - 2])
        is_odd = size * itemsize % _ROW_BYTES != 0
        pays = is_odd & (_C.sym_min(*others) >= _LEAST_REUSE)
        pitch = _C.padded_strides((2, size), (size, 1), itemsize, dict(options), builder.on_gpu)[0]
        if not builder.proves(pitch == size) and not builder.proves(pays == 0):
            extra[which] = _C.sym_select(pays, pitch - size, 0)
    return extra if not all(isinstance(each, int) and each == 0 for each in extra) else None


def _extended(x: Value, rows: Size, columns: Size, row_major: bool) -> Value:
    """Pads a transposed value before it is transposed, so that both of its uses share one copy."""
    lead = list(range(x.rank - 2))
    if row_major:
        return x.pad([0] * x.rank, [*[0] * len(lead), rows, columns], 0)
    swap = [*lead, x.rank - 1, x.rank - 2]
    return _extended(x.permute(swap), columns, rows, True).permute(swap)


def _extended_tensor(x: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if x.shape[-2:] == (rows, columns):
        return x
    if x.stride(-1) != 1 and x.stride(-2) == 1:
        return _extended_tensor(x.mT, columns, rows).mT
    return torch.constant_pad_nd(x, (0, columns - x.shape[-1], 0, rows - x.shape[-2]))


def _multiply(matmul: Callable[..., torch.Tensor], *given: Any) -> torch.Tensor:
    *bias, a, b, rows, depth, columns = given
    return matmul(*bias, _extended_tensor(a, rows, depth), _extended_tensor(b, depth, columns))


def interleaved_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b into dense rows of an odd length, with no copy. `b` is column-major.

    Every eighth row of 16-bit numbers is misaligned by the same amount. So each such set of rows,
    without a few columns at either end, is an aligned matmul.
    """
    rows, columns, period = a.shape[0], b.shape[1], _ROW_BYTES // a.itemsize
    if rows < _LEAST_INTERLEAVED_ROWS or columns % period == 0 or columns < 4 * period:
        return torch.mm(a, b)
    made, length = a.new_empty((rows, columns)), (columns // period - 1) * period
    torch.mm(a, b[:, :period], out=made[:, :period])
    torch.mm(a, b[:, length:], out=made[:, length:])
    for first in range(period):
        start = -first * columns % period
        window = slice(start, start + length)
        torch.mm(a[first::period], b[:, window], out=made[first::period, window])
    return made


def _extended_bias(builder: Builder, bias: Value, extra: Sequence[Size]) -> Value:
    widths = [extra[_ROWS], extra[_COLUMNS]][2 - bias.rank :]
    after = [0 if builder.proves(n == 1) else w for n, w in zip(bias.shape, widths, strict=True)]
    return bias.pad([0] * bias.rank, after, 0)


def extended_matmul(
    name: str,
    matmul: Callable[..., torch.Tensor],
    operands: Sequence[Value],
    row_major: Sequence[bool],
    in_memory: Sequence[bool],
    extra: Sequence[Size],
) -> Value:
    """An operand that a kernel computes is extended there, at no cost. One that is in memory is
    copied by the callback, and so only on the calls that need it."""
    *bias, a, b = operands
    builder, sizes = a.builder, [*a.shape[-2:], b.shape[-1]]
    whole = [size + more for size, more in zip(sizes, extra, strict=True)]
    given = [_extended_bias(builder, each, extra) for each in bias]
    for i, x in enumerate((a, b)):
        given.append(x if in_memory[i] else _extended(x, extra[i], extra[i + 1], row_major[i]))
    shape = [*a.shape[:-2], whole[_ROWS], whole[_COLUMNS]]
    kind = a.dtype, shape, dense_strides(shape)
    (made,) = builder.call(name, functools.partial(_multiply, matmul), given, whole, [kind])
    return made.narrow(a.rank - 2, 0, sizes[_ROWS]).narrow(a.rank - 1, 0, sizes[_COLUMNS])
