"""Interpolation. Some of eager's kernels ignore a scale that leaves a length unchanged, or exactly
doubled, and PyTorch's traces never do."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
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
# The sources of each place along an axis, and what makes a result from their values.
_Taps = tuple[list[Tensor], Callable[..., Tensor]]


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


def _side(phase: Tensor, factor: int) -> Tensor:
    """1 for a place past the middle of its nearest source, and otherwise -1. It negates nothing,
    so that a GPU's compiler may fold it."""
    is_later = (phase & factor // 2).clamp(max=1)
    return is_later + is_later - 1


def _share(phase: Tensor, factor: int) -> Tensor:
    """How far a place is from that middle."""
    return (phase.float() + (1 - factor) / 2).abs() / factor


def _linear_taps(near: Tensor, phase: Tensor, length: Any, factor: int) -> _Taps:
    """Before the first element, the further source is the second with no share, as in eager."""
    far = near + _side(phase, factor)
    share = _share(phase, factor) * (far >= 0)
    places = [place.abs().clamp(max=length - 1) for place in (near, far)]
    return places, lambda a, b: a + (b - a) * share


def _cubic_taps(near: Tensor, phase: Tensor, length: Any, factor: int) -> _Taps:
    """Keys' kernel, with eager's a = -0.75."""
    side, share = _side(phase, factor), _share(phase, factor)
    places = [near + _side(phase + factor // 2, factor), near, near + side, near + (side + side)]
    rest = 1 - share
    inner = [(1.25 * t - 2.25) * t * t + 1 for t in (share, rest)]
    weights = [-0.75 * share * rest * rest, *inner, -0.75 * rest * share * share]

    def blend(*values: Tensor) -> Any:
        return functools.reduce(operator.add, map(operator.mul, values, weights))

    return [place.clamp(min=0).clamp(max=length - 1) for place in places], blend


def _taps(name: str, near: Tensor, phase: Tensor, length: Any, factor: int) -> _Taps:
    if name not in _SMOOTH:
        return [near], lambda value: value
    return (_linear_taps if name in _LINEAR else _cubic_taps)(near, phase, length, factor)


def _enlarge(name: str, x: Tensor, sizes: Sequence[Any], powers: Sequence[Any]) -> Tensor:
    """As PyTorch's decomposition, but so that a kernel can tell which results read the same
    elements: indices are shifted, and rows that share their nearest are an axis of their own."""
    wide, rank = x.to(torch.promote_types(x.dtype, torch.float32)), len(sizes)
    rows = rank - 2 if name in _SMOOTH else -1
    taps = []
    for axis, (length, size, power) in enumerate(zip(x.shape[2:], sizes, powers, strict=True)):
        trailing = [1] * (rank - 1 - axis + (axis <= rows))
        places = torch.arange(length if axis == rows else size, device=x.device).view(-1, *trailing)
        if axis == rows:
            near, phase = places, torch.arange(2**power, device=x.device).view(-1, 1)
        else:
            near, phase = places >> power, places & 2**power - 1
        taps.append(_taps(name, near, phase, length, 2**power))
    sources = itertools.product(*(places for places, _ in taps))
    values = [aten._unsafe_index(wide, [None, None, *at]) for at in sources]
    for each, blend in reversed(taps):
        values = [blend(*values[i : i + len(each)]) for i in range(0, len(values), len(each))]
    result = values[0].reshape(*x.shape[:2], *sizes)
    layout = torch._prims_common.suggest_memory_format(x)
    if (
        x.device.type == "cuda"
        and "cubic" not in name
        and x.shape[1] < (16 if name in _LINEAR else 4)
    ):
        layout = torch.contiguous_format
    is_laid_out = name in _SMOOTH or x.dim() == 4
    return (result.contiguous(memory_format=layout) if is_laid_out else result).to(x.dtype)


def _resample(name: str, x: Tensor, sizes: Sequence[Any], *settings: Any) -> Any:
    """The settings are `align_corners`, where the operator has it, and then the scales."""
    from torch._decomp import decomposition_table  # which is slow to import

    torch._check(x.dim() == len(sizes) + 2, lambda: f"{name} needs a size for each spatial axis")
    for size in (*sizes, *x.shape[2:]):
        torch._check(size > 0, lambda: "the sizes that are resampled must be positive")
    aligns, scales = settings[: name in _SMOOTH], settings[name in _SMOOTH :]
    scales = tuple(_eager_scale(name, x, sizes, *each) for each in enumerate(scales))
    if x.is_floating_point() and not any(aligns):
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
