"""Stand-ins for interpolation, which is traced in a way that passes by autocast's rule for it."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from shapefuse._torch.composites import COMPOSITES
from shapefuse._torch.precision import under_autocast
from shapefuse._torch.stand_ins.table import stands_in_for


def _resampled(original: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    key = f"Autocast{input.device.type.upper()}"
    is_pooling = any(isinstance(x, str) and x == "area" for x in (*args, *kwargs.values()))
    if is_pooling or not (
        input.is_floating_point() and torch.is_autocast_enabled(input.device.type)
    ):
        return None
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::upsample_bilinear2d", key):
        return None
    return original(under_autocast(input), *args, **kwargs)


_BY_SCALE = [op for op in COMPOSITES if op._overloadname == "vec"]
for _original in (
    *(F.interpolate, F.upsample, F.upsample_nearest, F.upsample_bilinear),
    *_BY_SCALE,
    *(op.overloadpacket for op in _BY_SCALE),
    *(getattr(torch._C._nn, op.overloadpacket.__name__) for op in _BY_SCALE),
):
    stands_in_for(_original)(functools.partial(_resampled, _original))
