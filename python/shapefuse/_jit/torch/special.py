"""Operators that are neither views nor kernels: they ask about a tensor, or make one in a layout.

Each takes the trace's `Tensors` and then the operator's arguments.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapefuse._builder import Value
from shapefuse._dtypes import BOOL
from shapefuse._jit.core.numbers import Scalar, scalar_in
from shapefuse._jit.core.trace import layout_of, untraceable
from shapefuse._jit.core.views import View
from shapefuse._jit.torch import numbers
from shapefuse._jit.torch.tensors import Tensors, TracedTensor, each, plain
from shapefuse._operators import Unsupported
from shapefuse._overlap import share_an_element


def _item(tensors: Tensors, x: Tensor) -> Any:
    view = tensors.view(x)
    value = view.builder.without_gradient(view.value) if view.tracked else view.value
    return numbers.wrap(tensors.trace.item(value))


def _is_nonzero(tensors: Tensors, x: Tensor) -> bool:
    return tensors.trace.guard(tensors.view(x).value.to(BOOL).item() != 0)


def _detach_in_place(tensors: Tensors, x: Tensor) -> Tensor:
    if tensors.view(x).tracked:
        raise Unsupported
    return x


def _lift_fresh(tensors: Tensors, x: Tensor) -> Tensor:
    if isinstance(x, TracedTensor):
        return x
    is_borrowed = not x.untyped_storage().resizable()  # as from_numpy does
    view = View.fresh(tensors.trace.constant(x, is_borrowed), layout_of(x).order)
    captured = (place.value for place in tensors.trace.state.arrays.values())
    if is_borrowed and any(isinstance(y, np.ndarray) and share_an_element(x, y) for y in captured):
        tensors.borrowed.add(view.storage)
    return tensors.wrap(view, x.device)


def _unset(tensors: Tensors, shape: Any, dtype: Any = None, **options: Any) -> Value:
    plain(options.get("layout"))  # which refuses a sparse one
    return tensors.trace.builder.full(
        each(plain, shape), 0, plain(dtype or torch.get_default_dtype())
    )


def _empty_permuted(tensors: Tensors, shape: Any, order: Sequence[int], **options: Any) -> Tensor:
    view = View.fresh(_unset(tensors, shape, **options), order)
    return tensors.wrap(view, tensors.device_of([], options))


def _empty_strided(tensors: Tensors, shape: Any, strides: Any, **options: Any) -> Tensor:
    view = View.fresh(_unset(tensors, shape, **options), strides=each(plain, strides))
    if not tensors.trace.expect(view.has_distinct_elements(), "strides must not overlap"):
        raise untraceable("a new tensor whose strides may overlap")
    return tensors.wrap(view, tensors.device_of([], options))


def _new_empty_strided(tensors: Tensors, x: Tensor, *layout: Any, **options: Any) -> Tensor:
    given = {key: value for key, value in options.items() if value is not None}
    return _empty_strided(tensors, *layout, **{"dtype": x.dtype, "device": x.device} | given)


def _assert_metadata(
    _: Tensors, x: Tensor, size: Any = None, stride: Any = None, dtype: Any = None, **options: Any
) -> None:
    """`torch.export` puts one before each cast. If it fails, PyTorch is left to say so."""
    device = options.get("device") or x.device
    if size or stride or dtype not in (None, x.dtype) or device.type != x.device.type:
        raise Unsupported


def _assert_scalar(tensors: Tensors, condition: Any, reason: str) -> None:
    number = scalar_in(condition)
    tensors.trace.builder.check(number.truth() if type(number) is Scalar else bool(number), reason)


def _constrain(tensors: Tensors, size: Any, *, min: Any = None, max: Any = None) -> None:
    if min is not None:
        _assert_scalar(tensors, size >= min, f"a size must be at least {min}")
    if max is not None:
        _assert_scalar(tensors, size <= max, f"a size must be at most {max}")


SPECIAL: dict[str, Callable[..., Any]] = {
    "_assert_scalar": _assert_scalar,
    "_assert_tensor_metadata": _assert_metadata,
    "_local_scalar_dense": _item,
    "detach_": _detach_in_place,
    "empty_permuted.default": _empty_permuted,
    "empty_strided.default": _empty_strided,
    "is_nonzero": _is_nonzero,
    "item": _item,
    "lift_fresh": _lift_fresh,
    "new_empty_strided.default": _new_empty_strided,
    "sym_constrain_range": _constrain,
    "sym_constrain_range_for_size": functools.partial(_constrain, min=0),
    # An operator that PyTorch wrote for fixed sizes asks for these.
    "numel.default": lambda tensors, x: tensors.trace.pin(math.prod(tensors.view(x).shape)),
    "size.default": lambda tensors, x: list(map(tensors.trace.pin, tensors.view(x).shape)),
    "stride.default": lambda _, x: [int(stride) for stride in x.stride()],
}
