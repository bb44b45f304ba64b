"""Stand-ins for the calls whose meaning depends on the dtype of the tensor that they write."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shapefuse._torch.stand_ins.table import stands_in_for

aten = torch.ops.aten


def _spellings(name: str) -> list[Any]:
    packet = getattr(aten, name)
    return [getattr(torch, name), packet, *(getattr(packet, each) for each in packet.overloads())]


def _accumulated_as_out(original: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("out") is None or kwargs.get("dtype") is not None:
        return None
    return original(*args, **{**kwargs, "dtype": kwargs["out"].dtype})


def _converted_to_out(original: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    out = kwargs.get("out")
    if out is None or not (out.is_floating_point() and input.is_floating_point()):
        return None
    return original(input.to(out.dtype), *args, **kwargs)


for _rewrite, _names in (
    (_accumulated_as_out, ("sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod")),
    (_converted_to_out, ("var", "std")),
):
    for _name in _names:
        for _original in _spellings(_name):
            stands_in_for(_original)(functools.partial(_rewrite, _original))


@stands_in_for(Tensor.true_divide_, Tensor.ldexp_, torch.ldexp_, Tensor.logit_, torch.logit_)
def _makes_floats(input: Tensor, *_args: Any, **_kwargs: Any) -> None:
    """PyTorch's trace would truncate them."""
    holds_floats = input.is_floating_point() or input.is_complex()
    torch._check(holds_floats, lambda: f"a float result cannot be written to {input.dtype}")


def _copied_into(out: Sequence[Tensor], made: Sequence[Tensor]) -> Any:
    for target, x in zip(out, made, strict=True):
        (target if target.shape == x.shape else target.resize_as_(x)).copy_(x)
    return tuple(out)


@stands_in_for(torch.native_batch_norm)
def _batch_norm_into(*args: Any, out: Any = None, **kwargs: Any) -> Any:
    """PyTorch's trace leaves the statistics in `out` unwritten."""
    if out is None:
        return None
    return _copied_into(out, torch.native_batch_norm(*args, **kwargs))


@stands_in_for(torch.sort)
def _sort_into(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """PyTorch's trace gives `out` other strides."""
    if out is None or [x.dtype for x in out] != [input.dtype, torch.int64]:
        return None
    return torch.return_types.sort(_copied_into(out, torch.sort(input, *args, **kwargs)))


@stands_in_for(torch.msort)
def _msort_into(input: Tensor, out: Tensor | None = None) -> Any:
    if out is None or out.dtype is not input.dtype:
        return None
    return _copied_into([out], [torch.msort(input)])[0]


@stands_in_for(torch.empty)
def _empty_into(*args: Any, **kwargs: Any) -> Any:
    """PyTorch's trace does not resize `out` to rank 0."""
    is_lone = kwargs.get("out") is not None and args in (((),), ([],))
    return torch.zeros(*args, **kwargs) if is_lone else None


@stands_in_for(torch.multinomial)
def _multinomial(*_args: Any, out: Tensor | None = None, **_options: Any) -> None:
    """The tracer would convert the categories to any dtype."""
    if out is not None and out.dtype is not torch.int64:
        raise RuntimeError(f"multinomial needs an out of torch.int64, not {out.dtype}")


@stands_in_for(Tensor.polygamma_)
def polygamma_(x: Tensor, n: Any) -> Any:
    """PyTorch has no functional form for it."""
    torch._check(x.is_floating_point(), lambda: f"a float result cannot be written to {x.dtype}")
    return x.copy_(torch.polygamma(n, x.clone()))
