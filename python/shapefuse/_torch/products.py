"""PyTorch as the library that computes products.

There is one function for each kind. It takes the operands by slot, the attributes, and a bit for
each result that is wanted, as in shapefuse/products.h, and returns those results.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shapefuse._dtypes import DTYPES
from shapefuse._operators.products import Kernel
from shapefuse._torch import attention as by_definition

aten = torch.ops.aten

_DTYPES = [getattr(torch, dtype.name) for dtype in DTYPES]
_ROW_BYTES = 16
_LEAST_INTERLEAVED_ROWS = 512  # with fewer, the extra launches cost more than they save
_HIDDEN_FROM_CUDNN = -65504.0  # as in scaled_dot_product_attention
_NO_DROPOUT = -0.0  # as 0.0, but for the bytes of a key: see _for_cudnn


def _picked(results: Sequence[Any], wanted: int) -> list[Tensor]:
    return [each for slot, each in enumerate(results) if wanted >> slot & 1]


def _interleaved_mm(a: Tensor, b: Tensor) -> Tensor:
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


def _addmv(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmv(bias.reshape(-1).expand(len(a)), a, b[:, 0], **factors)[:, None]


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    alpha: float | None,
    beta: float | None,
    is_vector: int,
    has_odd_rows: bool,
    _wanted: int,
) -> Tensor:
    rank = a.ndim
    if bias is None:
        if is_vector:
            return torch.mv(a, b[:, 0])[:, None]
        if has_odd_rows:
            return _interleaved_mm(a, b)
        return torch.mm(a, b) if rank == 2 else torch.bmm(a, b) if rank == 3 else a @ b
    add_product = _addmv if is_vector else torch.addmm if rank == 2 else torch.baddbmm
    if alpha is None and beta is None:
        return add_product(bias, a, b)
    alpha, beta = (1 if each is None else each for each in (alpha, beta))
    return add_product(bias, a, b, beta=beta, alpha=alpha)


def _has_whole_rows(x: Tensor) -> bool:
    *outer, inner = x.stride()
    starts = (each * x.itemsize for each in (x.storage_offset(), *outer))
    return inner == 1 and outer[-1] >= x.shape[-1] and not any(n % _ROW_BYTES for n in starts)


def _with_whole_rows(x: Tensor) -> Tensor:
    """The graph's values have no layout, and these kernels insist on rows of whole vectors."""
    if _has_whole_rows(x):
        return x
    length = x.shape[-1]
    padded = x.new_empty(*x.shape[:-1], length + -length % (_ROW_BYTES // x.itemsize))
    return padded[..., :length].copy_(x)


def scaled_matmul(a: Tensor, b: Tensor, bias: Tensor | None, *given: Any) -> Tensor:
    a_scale, b_scale, dtype, has_fast_sums, _ = given
    if a_scale is None:
        return torch._int_mm(a, b)
    operands = _with_whole_rows(a), _with_whole_rows(b.T).T
    scales = a_scale.contiguous(), b_scale.contiguous()
    bias = bias if bias is None else bias.contiguous()
    return torch._scaled_mm(*operands, *scales, bias, None, _DTYPES[dtype], has_fast_sums)


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor, _wanted: int) -> Tensor:
    """A copy is contiguous across the groups' axis, which lets them start anywhere."""

    def readable(x: Tensor, by_columns: bool) -> Tensor:
        if _has_whole_rows(x) or _has_whole_rows(x.mT):
            return x
        return _with_whole_rows(x.mT).mT if by_columns else _with_whole_rows(x)

    a, b = readable(a, a.ndim == b.ndim), readable(b, a.ndim != b.ndim)
    return torch._grouped_mm(a, b, offsets.contiguous()).contiguous()


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return torch.convolution(x, weight, bias, *settings[:-1])


def convolution_backward(
    x: Tensor, weight: Tensor, gradient: Tensor, *settings: Any
) -> list[Tensor]:
    wanted, bias_sizes = settings[-1], gradient.shape[1:2]
    flags = wanted & 1 != 0, wanted & 2 != 0, wanted & 4 != 0
    backward = aten.convolution_backward.default
    return _picked(backward(gradient, x, weight, bias_sizes, *settings[:-1], flags), wanted)


def _shares_heads(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.ndim > 2 and not query.shape[-3] == key.shape[-3] == value.shape[-3]


def _as_bias_for_cudnn(mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return torch.where(mask, 0.0, query.new_full((), _HIDDEN_FROM_CUDNN))


def _any_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any
) -> Tensor:
    dropout, is_causal, scale = settings
    shares = _shares_heads(query, key, value)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=shares
    )


def attention(*given: Any) -> Any:
    query, key, value, mask, scale, is_causal, dropout, _, kernel, wanted = given
    operands, settings, sums = (query, key, value), (dropout, is_causal), wanted > 1
    made: Any
    if kernel == Kernel.FLASH_FOR_CPU:
        made = torch._scaled_dot_product_flash_attention_for_cpu(
            *operands, *settings, attn_mask=mask, scale=scale
        )
    elif kernel == Kernel.FLASH:
        made = torch._scaled_dot_product_flash_attention(*operands, *settings, scale=scale)
    elif kernel == Kernel.EFFICIENT:
        made = torch._scaled_dot_product_efficient_attention(
            *operands, mask, sums, *settings, scale=scale
        )
    elif kernel == Kernel.CUDNN:
        made = torch._scaled_dot_product_cudnn_attention(
            *operands, _as_bias_for_cudnn(mask, query), sums, *settings, scale=scale
        )
        made = made[0], made[1].view(query.shape[:-1]) if sums else None
    elif sums:
        if _shares_heads(*operands):
            key, value = (
                x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in given[1:3]
            )
        made = by_definition.forward(query, key, value, mask, *settings, scale)
    else:
        return _any_attention(*operands, mask, *settings, scale)
    return made[0] if wanted == 1 else _picked(made[:2], wanted)


@functools.cache
def _idle_state(kernel: int, device: torch.device) -> tuple[Tensor, ...]:
    """The random state that a backward kernel takes, and without dropout does not read."""
    if kernel in (Kernel.FLASH, Kernel.ANY):
        return tuple(torch.empty(shape, dtype=torch.uint64, device=device) for shape in (2, ()))
    number = torch.empty((), dtype=torch.int64, device=device if kernel == Kernel.CUDNN else "cpu")
    return number, number


def _for_cudnn(gradient: Tensor, output: Tensor) -> Tensor:
    """PyTorch keeps cuDNN's backward plans by a key that lacks the gradient's strides, so a second
    layout is read as the first. Ours always has the output's, and `_NO_DROPOUT` keeps its plans
    apart from eager's."""
    is_alike = gradient.stride() == output.stride()
    return gradient if is_alike else torch.empty_like(output).copy_(gradient)


def _by_autograd(
    operands: Sequence[Tensor | None], gradient: Tensor, wanted: int, *settings: Any
) -> Any:
    """Runs the forward again, since only PyTorch knows what the kernel that it picks saves."""
    with torch.enable_grad():
        leaves: list[Any] = [
            x if x is None else x.detach().requires_grad_(wanted >> slot & 1 != 0)
            for slot, x in enumerate(operands)
        ]
        output = _any_attention(*leaves, *settings)
        if output.grad_fn and "Cudnn" in output.grad_fn.name():
            gradient = _for_cudnn(gradient, output.detach())
        return torch.autograd.grad(output, _picked(leaves, wanted), gradient)


def attention_backward(*given: Any) -> Any:
    query, key, value, mask, gradient, output, sums, scale, is_causal, _, _, kernel, wanted = given
    is_plain = mask is None and not _shares_heads(query, key, value)
    if sums is None or (kernel == Kernel.ANY and not is_plain):
        return _by_autograd(given[:4], gradient, wanted, _NO_DROPOUT, is_causal, scale)
    operands, state = (gradient, query, key, value), _idle_state(kernel, query.device)
    lengths = None, None, query.shape[-2], key.shape[-2]
    if kernel == Kernel.FLASH_FOR_CPU:
        made = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *operands, output, sums, 0.0, is_causal, attn_mask=mask, scale=scale
        )
    elif kernel == Kernel.FLASH:
        made = aten._scaled_dot_product_flash_attention_backward.default(
            *operands, output, sums, *lengths, 0.0, is_causal, *state, scale=scale
        )
    elif kernel == Kernel.EFFICIENT:
        flags = [wanted >> slot & 1 != 0 for slot in range(4)]
        made = aten._scaled_dot_product_efficient_attention_backward.default(
            *operands, mask, output, sums, *state, 0.0, flags, is_causal, scale=scale
        )
    elif kernel == Kernel.CUDNN:
        operands, sums = (_for_cudnn(gradient, output), query, key, value), sums.unsqueeze(-1)
        mask = _as_bias_for_cudnn(mask, query)
        made = aten._scaled_dot_product_cudnn_attention_backward.default(
            *operands, output, sums, *state, mask, *lengths, _NO_DROPOUT, is_causal, scale=scale
        )
    else:
        made = by_definition.backward(*operands, output, sums, 0.0, is_causal, scale, *state)
    return _picked(made, wanted)


def sort(x: Tensor, _: None, descending: bool, count: int, wanted: int) -> Any:
    is_whole = count == x.shape[1]
    made = x.sort(descending=descending, stable=True) if is_whole else x.topk(count, 1, descending)
    picked = [each.contiguous() for each in _picked(made, wanted)]
    return picked if len(picked) > 1 else picked[0]


# In the order of shapefuse/ops.h.
LIBRARY: tuple[Callable[..., Any], ...] = (
    matmul,
    attention,
    attention_backward,
    convolution,
    convolution_backward,
    scaled_matmul,
    grouped_matmul,
    sort,
)
