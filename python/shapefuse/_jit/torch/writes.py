"""In-place and out= operators. The result is computed afresh, by the operator's functional twin,
and then written."""

from typing import Any

import torch

from shapefuse import _C
from shapefuse._dtypes import BOOL, DType
from shapefuse._jit.core.trace import untraceable
from shapefuse._jit.core.views import View
from shapefuse._jit.torch.tensors import Tensors, out_names, tensors_in

_TWIN_NAMES = {"normal_.default": "normal_functional"}
_OF_FACTORIES = ("dtype", "layout", "device", "pin_memory")


def writes_its_result(op: Any) -> bool:
    is_named_so = op.overloadpacket.__name__.endswith("_") or bool(out_names(op))
    return is_named_so and op._schema.is_mutable and op.namespace == "aten"


def updates_several(op: Any, args: Any) -> bool:
    name = op.overloadpacket.__name__
    return name.startswith("_foreach_") and name.endswith("_") and len(args[0]) > 1


def update_in_turn(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A later member of a list sees an earlier write, and has a gradient of its own."""
    count = len(args[0])
    has_scalars = "addc" in op.__name__ and torch.is_tensor(args[-1])  # one for each member
    lists = [isinstance(x, list | tuple) or (has_scalars and torch.is_tensor(x)) for x in args]
    if any(is_list and len(x) != count for x, is_list in zip(args, lists, strict=True)):
        raise _C.ArgumentError(f"the lists of {op} must have one length.")
    for i in range(count):
        op(*(x[i : i + 1] if cut else x for x, cut in zip(args, lists, strict=True)), **kwargs)


def _twin_of(op: Any) -> Any:
    name, is_in_place = op.overloadpacket.__name__, not out_names(op)
    if is_in_place:
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    twin = getattr(torch.ops.aten, _TWIN_NAMES.get(op.__name__, name), None)
    changes_shape = torch.Tag.inplace_view in op.tags
    if twin is None or changes_shape or (twin is op.overloadpacket and is_in_place):
        raise untraceable(f"the operator {op}")
    return twin


def _signature(schema: Any) -> dict[str, str]:
    return {each.name: str(each.type) for each in schema.arguments if not each.is_out}


def _leaves_dtype_open(op: Any, twin: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Such a call computes in the dtype of its `out`. A factory has the argument only without."""
    names = list(_signature(op._schema))
    if "dtype" in names:
        return names.index("dtype") >= len(args) and kwargs.get("dtype") is None
    return any(set(_signature(each)) == {*names, *_OF_FACTORIES} for each in twin._schemas.values())


def call_twin(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    twin, outs, wanted = _twin_of(op), out_names(op), _signature(op._schema)
    options = {key: x for key, x in kwargs.items() if key not in outs}
    if len(outs) == 1 and _leaves_dtype_open(op, twin, args, options):
        options["dtype"] = kwargs[outs[0]].dtype
    if outs and op.overloadpacket.__name__ in ("var", "std") and args[0].is_floating_point():
        args = args[0].to(kwargs[outs[0]].dtype), *args[1:]  # these have no dtype to say so with
    for name, schema in twin._schemas.items():
        if _signature(schema) == wanted and not schema.is_mutable and set(options) <= set(wanted):
            named = dict(zip(wanted, args, strict=False))  # since their order may differ
            required = {each.name for each in schema.arguments if not each.has_default_value()}
            defaults = {x.name: x.default_value for x in op._schema.arguments if x.name in required}
            return getattr(twin, name or "default")(**defaults | named | options)
    return twin(*args, **options)


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_float else dtype is not BOOL


def _require_shape(tensors: Tensors, out: View, result: View) -> None:
    reason = "out must have the result's shape"
    sizes = zip(out.shape, result.shape, strict=True)
    if out.rank != result.rank or not all(tensors.trace.expect(a == b, reason) for a, b in sizes):
        raise untraceable("an out= tensor that must be resized", "one of the result's shape")


def _write(tensors: Tensors, target: torch.Tensor, x: torch.Tensor, is_uniform: bool) -> None:
    view, source = tensors.view(target), tensors.view(x)
    if view.storage in tensors.borrowed:
        raise untraceable("a write to a captured NumPy array", "a tensor made of it outside")
    if _kind(source.dtype) > _kind(view.dtype):
        raise _C.DTypeError(f"a {source.dtype} result cannot be written to a {view.dtype} tensor.")
    if source.rank > view.rank:
        raise _C.ShapeError(
            f"a result of rank {source.rank} cannot be written to rank {view.rank}."
        )
    if (tracks := tensors.tracks([target, x])) and view.dtype.is_float:
        if view.history.is_closed:
            raise untraceable("the gradient of a write to a view that was taken without any")
        view.history.tracked, view.history.has_tracked_write = tracks, True
    elif view.tracked and tensors.differentiates:
        view = view.detached()
    view.write(source.value, is_uniform)


def write_results(tensors: Tensors, op: Any, args: Any, kwargs: dict[str, Any], made: Any) -> Any:
    """Gives what the operator returns."""
    outs, operands = [kwargs[name] for name in out_names(op)], tensors_in(args, kwargs)
    if outs and tensors.tracks(operands):
        raise _C.ArgumentError(f"{op} has no gradient, as out= is given. Use copy_.")
    targets = outs or [args[0]]
    is_uniform = op.overloadpacket.__name__ in ("fill_", "zero_") and len(operands) == 1
    for target, x in zip(tensors_in(targets), tensors_in(made), strict=True):
        if outs:
            _require_shape(tensors, tensors.view(target), tensors.view(x))
        _write(tensors, target, x, is_uniform)
    if outs and torch.Tag.pointwise not in op.tags:  # it reads its operands while it writes
        for x in tensors_in(args):
            tensors.operand(x)
    if len(op._schema.returns) == 1:
        return targets[0]
    return tuple(targets) if op._schema.returns else None
