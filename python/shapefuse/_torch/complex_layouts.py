"""Operators that move or add up complex elements, as the same operators on their pairs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten

# Their axes are counted from the front, and a shape gains the axis of 2.
_ON_PAIRS = frozenset(
    """
    _unsafe_view.default alias.default cat.default chunk.default clone.default contiguous.default
    copy.default copy_.default cumsum.default detach.default expand.default flatten.using_ints
    flip.default index.Tensor index_select.default mean.dim narrow.default permute.default
    reshape.default select.int select_backward.default select_scatter.default slice.Tensor
    slice_backward.default slice_scatter.default
    split.Tensor split_with_sizes.default squeeze.dim squeeze.dims stack.default sum.dim_IntList
    transpose.int unbind.int unflatten.int unsqueeze.default view.default
    """.split()  # noqa: SIM905
)
_WITH_AXES = {
    aten.mean.default: (aten.mean.dim, None),
    aten.sum.default: (aten.sum.dim_IntList, None),
    aten.t.default: (aten.transpose.int, 0, -1),
}
_ADD_AN_AXIS = ("select_backward.default", "stack.default", "unsqueeze.default")
_AXES = ("dim", "dim0", "dim1", "dims", "start_dim", "end_dim")
_DATA = ("self", "grad_output", "src", "tensors")
_ANY_RANK = (None, torch.contiguous_format, torch.preserve_format)


def call_on_pairs(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], example: Callable[[Any], Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The operator and arguments that do the same work once each complex tensor among them is
    replaced by its pairs, or None. `example` gives an argument's tensor."""
    if op is aten.zeros.default and kwargs.get("dtype") in (torch.cfloat, torch.cdouble):
        return op, ([*args[0], 2],), {**kwargs, "dtype": kwargs["dtype"].to_real()}
    if op in _WITH_AXES:
        op, *axes = _WITH_AXES[op]
        args = [*args, *axes]
    if op.namespace != "aten" or op.__name__ not in _ON_PAIRS:
        return None
    formals = op._schema.arguments
    named = {x.name: x.default_value for x in formals if not x.kwarg_only}
    named |= dict(zip(named, args, strict=False)) | kwargs
    data = [named[name] for name in _DATA if name in named]
    tensors = [example(x) for each in data for x in (each if isinstance(each, list) else [each])]
    if {getattr(x, "dtype", None) for x in tensors} not in ({torch.cfloat}, {torch.cdouble}):
        return None
    if named.get("dtype") or named.get("memory_format") not in _ANY_RANK:
        return None
    rank = tensors[0].dim() + (op.__name__ in _ADD_AN_AXIS)
    if "tensors" in named and len({x.dim() for x in tensors}) > 1:
        return None
    if (
        sum(example(x).dim() if _is_mask(example(x)) else 1 for x in named.get("indices", ()))
        > rank
    ):
        return None
    if "keepdim" in named and named["dim"] in (None, [], ()):
        named["dim"] = list(range(rank))
    for name in filter(named.__contains__, _AXES):
        is_list = isinstance(named[name], list | tuple)
        axes = named[name] if is_list else [named[name]]
        if not rank or not all(type(axis) is int and -rank <= axis < rank for axis in axes):
            return None
        axes = [axis % rank for axis in axes]
        named[name] = axes if is_list else axes[0]
    if op.__name__ == "permute.default":
        named["dims"] = [*named["dims"], rank]
    for name in filter(named.__contains__, ("size", "shape", "input_sizes")):
        named[name] = [*named[name], 2]
    return op, tuple(named.pop(x.name) for x in formals if not x.kwarg_only), named


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
