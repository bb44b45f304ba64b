"""PyTorch's own decompositions, for the operators that the table lacks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from shapefuse._operators import LIBRARY_CALLS, find_lowering
from shapefuse._torch.precision import widened

aten = torch.ops.aten

_BEYOND_THE_CORE = """
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm _batch_norm_with_update
    _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bilinear2d upsample_bicubic2d
    upsample_linear1d upsample_trilinear3d
    grid_sampler_2d bucketize dist log_normal exponential cauchy geometric normal
    narrow_copy permute_copy view_copy unbind_copy as_strided_copy tril_indices triu_indices
    special_ndtr addmv
"""


def _bucketize(x: Any, boundaries: torch.Tensor, **options: Any) -> Any:
    """PyTorch's cannot be traced for a lone value, and with no boundaries gives x's dtype."""
    common = torch.result_type(x, boundaries)
    x = x.to(common) if isinstance(x, torch.Tensor) else boundaries.new_full((), x, dtype=common)
    places = torch._refs.bucketize(x[None], boundaries.to(common), **options)[0]
    return places.to(torch.int32 if options.get("out_int32") else torch.int64)


def _weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> Any:
    """For a vector, that of PyTorch 2.11 takes one norm over all elements, and not one of each."""
    others = [axis for axis in range(v.dim()) if axis != dim % v.dim()]
    wide = widened(v)
    norms = torch.linalg.vector_norm(wide, 2, others, keepdim=True) if others else wide.abs()
    return (wide * (g / norms)).to(v.dtype), norms


def _max_unpool(x: torch.Tensor, places: torch.Tensor, sizes: Any, *_window: Any) -> Any:
    """PyTorch's lets a place that is out of range fall into another plane."""
    lead = x.dim() - len(sizes)
    torch._check(lead in (1, 2), lambda: "max_unpool takes images, and a size for each axis")
    torch._check(x.shape == places.shape, lambda: "max_unpool needs a place for each element")
    planes = x.new_zeros([*x.shape[:lead], math.prod(sizes)])
    planes = planes.scatter(lead, places.flatten(lead), x.flatten(lead))
    return planes.view(*x.shape[:lead], *sizes)


def _pixel_unshuffle(x: torch.Tensor, downscale_factor: int) -> Any:
    """PyTorch's takes any empty tensor, as only the CPU's kernel does."""
    for size in x.shape[-2:] if x.is_cuda else ():
        torch._check(size % downscale_factor == 0, lambda: "the factor must divide the image")
    return torch._refs.nn.functional.pixel_unshuffle(x, downscale_factor)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    packets = [getattr(aten, name) for name in _BEYOND_THE_CORE.split() if hasattr(aten, name)]
    offered = {**_core_aten_decompositions_post_autograd(), **get_decompositions(packets)}
    offered[aten.bucketize.Tensor] = offered[aten.bucketize.Scalar] = _bucketize
    offered[aten.pixel_unshuffle.default] = _pixel_unshuffle
    offered[aten._weight_norm_interface.default] = _weight_norm
    offered[aten.max_unpool2d.default] = offered[aten.max_unpool3d.default] = _max_unpool
    return {
        op: decompose
        for op, decompose in offered.items()
        if not find_lowering(str(op)) and not str(op).startswith(LIBRARY_CALLS)
    }
