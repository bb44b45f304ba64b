"""Interpolation. Some of eager's kernels ignore a scale that leaves a length unchanged, or exactly
doubled, and PyTorch's traces never do."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shapefuse._torch.composites.table import composes

aten = torch.ops.aten

_LINEAR = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"
_SMOOTH = *_LINEAR, "upsample_bicubic2d"
_NEAREST = [
    f"{kind}{rank}d"
    for kind in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
]


def _greatest(numbers: Sequence[Any]) -> Any:
    return functools.reduce(torch.sym_max, numbers)


def _misses_short_cut(name: str, x: Tensor, sizes: Sequence[Any], axis: int, whole: int) -> Any:
    """An integer that is positive unless eager takes this axis's scale to be `whole`."""
    excess = sizes[axis] - whole * x.shape[2 + axis]
    if x.device.type == "cuda" and whole == 1 and name in _SMOOTH:  # only by copying everything
        return _greatest([abs(new - old) for new, old in zip(sizes, x.shape[2:], strict=True)])
    if x.device.type == "cuda":
        return excess if whole == 1 and name.endswith("2d") else 1
    if name in _LINEAR:
        return excess if whole == 1 else 1
    if name not in ("upsample_nearest2d", "upsample_nearest3d"):
        return 1
    # Only the CPU's vector kernel, which takes small images and those with several channels last.
    is_channels_last = torch._prims_common.suggest_memory_format(x) != torch.contiguous_format
    few_channels = 4 - x.shape[1] if is_channels_last else 1
    large = sum(sizes) - 128 if len(sizes) == 2 else 1
    return torch.sym_max(excess, torch.sym_min(few_channels, large))


def _eager_scale(name: str, x: Tensor, sizes: Sequence[Any], axis: int, scale: Any) -> Any:
    """Computed from the sizes, so that it needs no guard."""
    if scale is None or not 1 < scale < 3 or scale == 2:
        return scale
    whole = int(scale)
    misses = torch.sym_min(torch.sym_max(_misses_short_cut(name, x, sizes, axis, whole), 0), 1)
    return whole + (scale - whole) * misses


def _power_of_two(length: Any, size: Any, scale: Any) -> int | None:
    """The power of two that an axis grows by in every call, if there is one."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    for power in (1, 2, 3):
        is_given = scale is None or (isinstance(scale, float) and scale == 2**power)
        if is_given and statically_known_true(size == 2**power * length):
            return power
    return None


def _linear_taps(near: Tensor, phase: Tensor, length: Any, factor: int) -> tuple[Any, Tensor]:
    """The nearer and the further source of each place, and the share of the further. Before the
    first element, that is the second with no share, as in eager."""
    is_later = (phase & factor // 2).clamp(max=1)
    far = near + (is_later + is_later - 1)
    share = (phase.float() + (1 - factor) / 2).abs() / factor
    return [place.abs().clamp(max=length - 1) for place in (near, far)], share * (far >= 0)


def _enlarge(name: str, x: Tensor, sizes: Sequence[Any], powers: Sequence[Any]) -> Tensor:
    """As PyTorch's decomposition, but so that a kernel can tell which results read the same
    elements: indices are shifted, and rows that share their nearest are an axis of their own."""
    wide, rank = x.to(torch.promote_types(x.dtype, torch.float32)), len(sizes)
    rows = rank - 2 if name in _LINEAR else -1
    sources, shares = [], []
    for axis, (length, size, power) in enumerate(zip(x.shape[2:], sizes, powers, strict=True)):
        trailing = [1] * (rank - 1 - axis + (axis <= rows))
        places = torch.arange(length if axis == rows else size, device=x.device).view(-1, *trailing)
        if axis == rows:
            near, phase = places, torch.arange(2**power, device=x.device).view(-1, 1)
        else:
            near, phase = places >> power, places & 2**power - 1
        both, share = _linear_taps(near, phase, length, 2**power)
        sources.append(both if name in _LINEAR else [near])
        shares += [share] * (name in _LINEAR)
    values = [aten._unsafe_index(wide, [None, None, *at]) for at in itertools.product(*sources)]
    for share in reversed(shares):
        values = [a + (b - a) * share for a, b in zip(values[::2], values[1::2], strict=True)]
    result = values[0].reshape(*x.shape[:2], *sizes)
    layout = torch._prims_common.suggest_memory_format(x)
    if x.device.type == "cuda" and x.shape[1] < (16 if name in _LINEAR else 4):
        layout = torch.contiguous_format
    is_laid_out = name in _LINEAR or x.dim() == 4
    return (result.contiguous(memory_format=layout) if is_laid_out else result).to(x.dtype)


def _resample(name: str, x: Tensor, sizes: Sequence[Any], *settings: Any) -> Any:
    """The settings are `align_corners`, where the operator has it, and then the scales."""
    from torch._decomp import decomposition_table  # which is slow to import

    torch._check(x.dim() == len(sizes) + 2, lambda: f"{name} needs a size for each spatial axis")
    for size in (*sizes, *x.shape[2:]):
        torch._check(size > 0, lambda: "the sizes that are resampled must be positive")
    aligns, scales = settings[: name in _SMOOTH], settings[name in _SMOOTH :]
    scales = tuple(_eager_scale(name, x, sizes, *each) for each in enumerate(scales))
    if x.is_floating_point() and name != "upsample_bicubic2d" and not any(aligns):
        axes = itertools.zip_longest(x.shape[2:], sizes, scales)
        if all(powers := [_power_of_two(*axis) for axis in axes]):
            return _enlarge(name, x, sizes, powers)
    return decomposition_table[getattr(aten, name).default](x, sizes, *aligns, *scales)


def _resample_by_size_or_scale(name: str, x: Tensor, sizes: Any, *settings: Any) -> Any:
    from torch._decomp.decompositions import upsample_compute_output_size

    *aligns, scales = settings
    sizes = upsample_compute_output_size(x.shape, sizes, scales)  # type: ignore[no-untyped-call]
    return _resample(name, x, sizes, *aligns, *(scales or ()))


for _name in (*_SMOOTH, *_NEAREST):
    composes(getattr(aten, _name).default)(functools.partial(_resample, _name))
    composes(getattr(aten, _name).vec)(functools.partial(_resample_by_size_or_scale, _name))
