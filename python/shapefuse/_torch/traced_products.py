"""The products of a traced graph, with the strides that PyTorch's kernels were traced with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.node import map_aggregate

from shapefuse._builder import Value
from shapefuse._operators import Unsupported
from shapefuse._operators.products import MATMULS, PRODUCTS, Request
from shapefuse._torch.calls import is_note_operand, is_note_result
from shapefuse._torch.host import OUR_DTYPES, Place
from shapefuse._torch.sizes import SYMBOLIC
from shapefuse._torch.storage import Node, Storage, traced

aten = torch.ops.aten

_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_PLACES_OF_BIAS = {
    aten._scaled_dot_product_cudnn_attention.default: 3,
    aten._scaled_dot_product_cudnn_attention_backward.default: 8,
}


def _operand(node: Node, storage: Storage, place: Place, given: Any) -> Any:
    """A matmul takes any strides, and its factors must be known for it to round only once."""
    x = traced(given) if isinstance(given, torch.fx.Node) else given
    is_matmul = str(node.target) in MATMULS
    if isinstance(x, (*SYMBOLIC, complex)):
        x = x if isinstance(x, complex) else storage.sizes.operand(x)
        if is_matmul and not isinstance(x, int | float):
            raise Unsupported
    if isinstance(x, torch.dtype):
        if x not in OUR_DTYPES:
            raise Unsupported
        return OUR_DTYPES[x]
    if not isinstance(x, torch.Tensor):
        return x
    if is_note_operand(node, given) and not x.is_floating_point():
        return None
    if not (place.holds(x) and isinstance(storage.values.get(given), Value)):
        raise Unsupported
    return storage.values[given] if is_matmul else storage.laid_out(given)


def _idle_state(node: Node, position: int, place: Place) -> torch.Tensor:
    """What stands for a result that the node lacks, if that is random state: without dropout,
    nothing reads it."""
    fake = traced(node)[position]
    if not is_note_result(node, position) or fake.is_floating_point():
        raise Unsupported
    with unset_fake_temporarily():
        return torch.empty(fake.shape, dtype=fake.dtype, device=place.device)


def _with_the_callers_mask(node: Node) -> tuple[Any, ...]:
    """The arguments. For cuDNN, `scaled_dot_product_attention` turns a boolean mask into a finite
    bias, under which no tile could be skipped."""
    place = _PLACES_OF_BIAS.get(node.target)
    bias = node.args[place] if place else None
    if bias is None or bias.target is not aten.where.self:
        return tuple(node.args)
    if [function for _, function in bias.meta.get("source_fn_stack", [])[-1:]] != [_ATTENTION]:
        return tuple(node.args)
    return tuple(bias.args[0] if each is bias else each for each in node.args)


def lower_product(
    node: Node, storage: Storage, place: Place, conform: Callable[[Value, torch.Tensor], Value]
) -> Any:
    name, is_single = str(node.target), isinstance(traced(node), torch.Tensor)
    fakes = [traced(node)] if is_single else traced(node)
    used = {0} if is_single else {user.args[1] for user in node.users}
    strides = {
        i: storage.strides_of(x, x)
        for i, x in enumerate(fakes)
        if i in used and isinstance(x, torch.Tensor)
    }
    if not strides:
        raise Unsupported
    given = _with_the_callers_mask(node), node.kwargs
    args, kwargs = map_aggregate(given, partial(_operand, node, storage, place))
    made = PRODUCTS[name](Request(name, strides), *args, **kwargs)
    if is_single:
        return conform(made, fakes[0])
    held: list[Any] = [None] * len(fakes)
    for i in strides:
        is_made = i < len(made) and made[i] is not None and not is_note_result(node, i)
        held[i] = conform(made[i], fakes[i]) if is_made else _idle_state(node, i, place)
    return held
