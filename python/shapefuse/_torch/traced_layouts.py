"""Giving the tensors of a trace the layouts that eager gives them.

PyTorch computes a traced result in one of three ways: by a meta function, by one of our
decompositions, or by a composite that it applies first. Each is corrected here.
"""

import functools
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from shapefuse._operators import find_lowering
from shapefuse._torch import patches, wrappers
from shapefuse._torch.composites import COMPOSITES
from shapefuse._torch.decompositions import decompositions
from shapefuse._torch.eager_layouts import Layout, Order, refusal_of_out, result_orders
from shapefuse._torch.sizes import SYMBOLIC

_TYPICAL = 3  # stands for a number that comes from data


def _concrete(x: Any) -> Any:
    """As in the call that is being traced. It adds no guard."""
    if isinstance(x, Tensor):
        return Layout(*(tuple(map(_concrete, n)) for n in (x.shape, x.stride())), x.dtype, x.device)
    if not isinstance(x, SYMBOLIC):
        return x
    if x.node.hint is not None:
        return x.node.hint
    e = x.node.expr.xreplace(x.node.shape_env.backed_var_to_val)
    return x.node.pytype(e.subs(dict.fromkeys(getattr(e, "free_symbols", ()), _TYPICAL)))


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
    if not isinstance(results, list | tuple) or any(
        x.layout is not torch.strided or x.is_nested for x in operands
    ):
        return made
    are_views = [
        isinstance(x, Tensor) and any(torch._C._is_alias_of(x, each) for each in operands)
        for x in results
    ]
    orders = result_orders(op, args, kwargs, _concrete, even_if_row_major=any(are_views))
    if orders is None:
        return made
    results = [
        x
        if x is None
        or order is None
        or len(order) != x.dim()
        or (not is_view and _has_order(x, order))
        else _copied(x, order)
        for x, order, is_view in zip(results, orders, are_views, strict=True)
    ]
    return results[0] if isinstance(made, Tensor) else type(made)(results)


@functools.cache
def _makes_fresh_results(op: Any) -> bool:
    """Of the operators that our kernels compute. The layout of a gradient is nobody's concern."""
    is_ours = find_lowering(str(op)) or op in decompositions() or op in COMPOSITES
    if not is_ours or op.namespace != "aten" or "backward" in op.__name__:
        return False
    return all(each.alias_info is None for each in op._schema.returns)


def _corrected(op: Any, compute: Callable[..., Any]) -> Callable[..., Any]:
    if not _makes_fresh_results(op):
        return compute
    return lambda *args, **kwargs: _as_in_eager(op, args, kwargs, compute(*args, **kwargs))


@functools.cache
def corrected_decompositions() -> dict[Any, Callable[..., Any]]:
    return {op: _corrected(op, decompose) for op, decompose in decompositions().items()}


def _correcting_meta_functions(usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def dispatch(self: Any, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = usual(self, op, kinds, args, kwargs)
        if wrappers.current_output() and _makes_fresh_results(op) and wrappers.is_tracing_for_us():
            return _as_in_eager(op, args, kwargs or {}, made)
        return made

    return dispatch


def _replacing_composite(op: Any, usual: Callable[..., Any]) -> Callable[..., Any]:
    def compute(*args: Any, **kwargs: Any) -> Any:
        if not wrappers.is_tracing_for_us():
            return usual(*args, **kwargs)
        return _corrected(op, COMPOSITES.get(op, usual))(*args, **kwargs)

    return compute


def refusing_out(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[..., Any] | None:
    """A stand-in that raises eager's error, where PyTorch would trace a conversion to the dtype of
    `out` that eager does not make."""
    dtypes = {x.dtype for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
    is_aten = isinstance(function, types.BuiltinFunctionType) or str(function).startswith("aten.")
    if not (is_aten and len(dtypes) > 1):
        return None
    refusal = refusal_of_out(function, args, kwargs, _concrete)

    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise RuntimeError(str(refusal))

    return refuse if refusal else None


def correct_the_tracer() -> None:
    patches.install("torch._subclasses:FakeTensorMode.dispatch", _correcting_meta_functions)
    for op in (*COMPOSITES, torch.ops.aten.cudnn_batch_norm.default):
        patches.install_kernels(op, functools.partial(_replacing_composite, op))
