"""The products of a traced graph, with the strides that PyTorch's kernels were traced with."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.node import map_aggregate

from shapefuse._builder import Value
from shapefuse._operators import Unsupported
from shapefuse._operators.products import PRODUCTS, Request
from shapefuse._torch.calls import is_note_operand, is_note_result
from shapefuse._torch.host import Place
from shapefuse._torch.sizes import SYMBOLIC
from shapefuse._torch.storage import Node, Storage, traced

_FIRST_RANDOM_STATE = 2  # among attention's results; an earlier note is one that a node cannot give


def lower_product(
    node: Node, storage: Storage, place: Place, conform: Callable[[Value, torch.Tensor], Value]
) -> Any:
    name, fake = str(node.target), traced(node)
    is_matmul = "convolution" not in name and "attention" not in name  # those take any strides

    def operand(given: Any) -> Any:
        x = traced(given) if isinstance(given, torch.fx.Node) else given
        if isinstance(x, SYMBOLIC):
            return storage.sizes.operand(x)
        if isinstance(x, torch.Tensor):
            if is_note_operand(node, given) and not x.is_floating_point():
                return None
            if not (place.holds(x) and isinstance(storage.values.get(given), Value)):
                raise Unsupported
            return storage.values[given] if is_matmul else storage.laid_out(given)
        if isinstance(x, complex):
            raise Unsupported
        return x

    is_single = isinstance(fake, torch.Tensor)
    fakes = [fake] if is_single else fake
    used = [0] if is_single else sorted({user.args[1] for user in node.users})
    used = [i for i in used if isinstance(fakes[i], torch.Tensor)]
    notes = [i for i in used if is_note_result(node, i)]
    last = 1 if "attention" in name and "backward" not in name else len(fakes)
    if not used or any(
        i < _FIRST_RANDOM_STATE if i in notes else i > last or not place.holds(fakes[i])
        for i in used
    ):
        raise Unsupported
    args, kwargs = map_aggregate((node.args, node.kwargs), operand)
    strides = {i: storage.strides_of(fakes[i], fakes[i]) for i in used}
    made = PRODUCTS[name](Request(name, strides), *args, **kwargs)
    if is_single:
        return conform(made, fake)
    held: list[Any] = [None] * len(fakes)
    for i in used:
        if i in notes:  # without dropout, nothing reads it
            with unset_fake_temporarily():
                held[i] = torch.empty(fakes[i].shape, dtype=fakes[i].dtype, device=place.device)
        else:
            held[i] = conform(made[i], fakes[i])
    return held
