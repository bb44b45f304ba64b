"""Giving the operators of a trace the layouts and the errors that they have in eager.

PyTorch computes a traced result in one of three ways: by a meta function, by one of our
decompositions, or by a composite that it applies first. Each is corrected here.
"""

import contextvars
import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import get_current_node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from shapefuse._operators import find_lowering
from shapefuse._torch import patches, wrappers
from shapefuse._torch.composites import COMPOSITES
from shapefuse._torch.decompositions import decompositions
from shapefuse._torch.eager_layouts import (
    Layout,
    Order,
    each,
    is_view_of_any,
    refusal,
    refusal_of_out,
    result_orders,
)
from shapefuse._torch.sizes import SYMBOLIC

aten = torch.ops.aten

_TYPICAL = 3  # stands for a number that comes from data
_TURNS_ON_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_is_within_an_operator = contextvars.ContextVar("is_within_an_operator", default=False)


def _concrete(x: Any) -> Any:
    """As in the call that is being traced. It adds no guard."""
    if isinstance(x, Tensor):
        sizes, strides = each(_concrete, (x.shape, x.stride()))
        return Layout(sizes, strides, x.dtype, x.device)
    if not isinstance(x, SYMBOLIC):
        return x
    if x.node.hint is not None:
        return x.node.hint
    e = x.node.expr.xreplace(x.node.shape_env.backed_var_to_val)
    return x.node.pytype(e.subs(dict.fromkeys(getattr(e, "free_symbols", ()), _TYPICAL)))


def _arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return each(_concrete, (args, tuple(kwargs.items())))


def _are_plain(operands: Sequence[Tensor]) -> bool:
    return all(x.layout is torch.strided and not (x.is_nested or x.is_quantized) for x in operands)


def _has_order(x: Tensor, order: Order) -> bool:
    layout = _concrete(x)
    strides = [layout.strides[axis] for axis in order if layout.sizes[axis] > 1]
    return all(outer > inner for outer, inner in itertools.pairwise([*strides, 0]))


def _copied(x: Tensor, order: Order) -> Tensor:
    inverse = [order.index(axis) for axis in range(x.dim())]
    if list(order) == sorted(order):
        return x.clone(memory_format=torch.contiguous_format)
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse)


def _as_in_eager(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], made: Any) -> Any:
    results = [made] if isinstance(made, Tensor) else made
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not (isinstance(results, list | tuple) and _are_plain(operands)):
        return made
    are_views = [is_view_of_any(x, operands) for x in results]
    orders = result_orders(op, _arguments(args, kwargs), even_if_row_major=any(are_views))
    if len(orders) != len(results):
        return made
    corrected = list(results)
    for i, (x, order) in enumerate(zip(results, orders, strict=True)):
        if x is None or order is None or len(order) != x.dim():
            continue
        if are_views[i] or not _has_order(x, order):
            corrected[i] = _copied(x, order)
    if all(map(operator.is_, corrected, results)):
        return made
    if isinstance(made, Tensor):
        return corrected[0]
    return corrected if isinstance(made, list) else tuple(corrected)


@functools.cache
def _makes_fresh_results(op: Any) -> bool:
    """Of the operators that our kernels compute, and Fourier transforms. The kernels of gradients
    may trust sizes that a miniature does not keep."""
    is_ours = find_lowering(str(op)) or op in decompositions() or op in COMPOSITES
    is_ours = is_ours or op.__name__.startswith("_fft_")
    is_gradient = "backward" in op.__name__ and torch.Tag.pointwise not in op.tags
    if not is_ours or op.namespace != "aten" or is_gradient:
        return False
    return all(result.alias_info is None for result in op._schema.returns)


def _corrected(op: Any, compute: Callable[..., Any]) -> Callable[..., Any]:
    if not _makes_fresh_results(op):
        return compute
    return lambda *args, **kwargs: _as_in_eager(op, args, kwargs, compute(*args, **kwargs))


@functools.cache
def corrected_decompositions() -> dict[Any, Callable[..., Any]]:
    return {op: _corrected(op, decompose) for op, decompose in decompositions().items()}


@functools.cache
def _takes_any_values(op: Any) -> bool:
    """Whether zeros or ones will do for each of its tensors."""
    if op.namespace != "aten" or _TURNS_ON_DATA.intersection(op.tags) or not op._schema.returns:
        return False
    if "as_strided" in op.__name__ or "index_put" in op.__name__:
        return False
    is_pointwise = torch.Tag.pointwise in op.tags and not any(
        x.is_out for x in op._schema.arguments
    )
    return is_pointwise or _makes_fresh_results(op)


def _require_accepted(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """For a call that the program makes. Those within a decomposition answer to other rules."""
    if _is_within_an_operator.get() or get_current_node() is None or not _takes_any_values(op):
        return
    given = tree_leaves((args, kwargs))
    tensors = [x for x in given if isinstance(x, Tensor)]
    numbers = [x for x in given if isinstance(x, SYMBOLIC)]
    is_known = tensors and _are_plain(tensors) and not has_free_unbacked_symbols(tensors + numbers)
    if is_known and (message := refusal(op, _arguments(args, kwargs))):
        raise RuntimeError(message)


def _traced_as_eager(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], compute: Callable[[], Any]
) -> Any:
    outside = _is_within_an_operator.set(True)
    try:
        made = compute()
        made = _as_in_eager(op, args, kwargs, made) if _makes_fresh_results(op) else made
    finally:
        _is_within_an_operator.reset(outside)
    _require_accepted(op, args, kwargs)
    return made


def _correcting_meta_functions(usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def dispatch(self: Any, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        compute = functools.partial(usual, self, op, kinds, args, kwargs)
        if _is_within_an_operator.get() or not wrappers.is_tracing_for_us():
            return compute()
        return _traced_as_eager(op, args, kwargs or {}, compute)

    return dispatch


def _replacing_composite(op: Any, usual: Callable[..., Any]) -> Callable[..., Any]:
    def composite(*args: Any, **kwargs: Any) -> Any:
        if not wrappers.is_tracing_for_us():
            return usual(*args, **kwargs)
        compute = functools.partial(COMPOSITES.get(op, usual), *args, **kwargs)
        return _traced_as_eager(op, args, kwargs, compute)

    return composite


def _overlaps(a: Any, b: Any) -> bool:
    """As far as eager looks: between tensors that have no gaps."""
    if not is_view_of_any(a, [b]):
        return False
    layouts, starts = each(_concrete, ((a, b), (a.storage_offset(), b.storage_offset())))
    ends = [start + x.span for start, x in zip(starts, layouts, strict=True)]
    are_dense = all(x.span == math.prod(x.sizes) for x in layouts)
    return a is b or (are_dense and max(starts) < min(ends))


def refusing_out(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[..., Any] | None:
    """A stand-in that raises eager's error, where PyTorch would trace a conversion to the dtype of
    `out`, or a copy of it, that eager does not make."""
    if not (isinstance(function, types.BuiltinFunctionType) or str(function).startswith("aten.")):
        return None
    out, given = kwargs["out"], tree_leaves((args, {**kwargs, "out": ()}))
    place = next((i for i, x in enumerate(given) if _overlaps(x, out)), None)
    dtypes = {x.dtype for x in tree_leaves((given, out)) if isinstance(x, Tensor)}
    if place is None and len(dtypes) < 2:
        return None
    message = refusal_of_out(function, _arguments(args, kwargs), place)

    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise RuntimeError(message)

    return refuse if message else None


def correct_the_tracer() -> None:
    patches.install("torch._subclasses:FakeTensorMode.dispatch", _correcting_meta_functions)
    for op in (*COMPOSITES, aten.cudnn_batch_norm.default):
        patches.install_kernels(op, functools.partial(_replacing_composite, op))
