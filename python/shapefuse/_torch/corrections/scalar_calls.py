"""The calls with a scalar, such as `add_(y, alpha=a)`, that PyTorch's tracer spells out itself.

It multiplies in the operand's dtype, so a float16 gradient overflows on its way into a float32
sum. Its `lerp` misses the end point, and in 2.11 its `full` makes floats of integers. For this back
end the call is recorded as written. Only a scalar that is a tensor is spelt out, so that it stays
on its device.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.variables import (
    NumpyNdarrayVariable,
    TorchInGraphFunctionVariable,
    VariableTracker,
)

from shapefuse._torch import patches, wrappers


def _working_dtype(*operands: Any) -> torch.dtype:
    dtype: torch.dtype = operands[0].dtype
    for x in operands:
        if isinstance(x, Tensor):
            dtype = torch.promote_types(dtype, x.dtype)
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def _fits(scalar: torch.dtype, dtype: torch.dtype) -> bool:
    """As `torch.can_cast`, which breaks the graph."""
    return _category(scalar) <= _category(dtype)


def _add_in_place(x: Tensor, other: Any, alpha: Tensor) -> Tensor:
    dtype = _working_dtype(x, other)
    if not _fits(alpha.dtype, dtype):
        return x.add_(other * alpha)  # an error, as in eager
    return x.add_((other.to(dtype) if isinstance(other, Tensor) else other) * alpha.to(dtype))


def _addcmul_in_place(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: Tensor) -> Tensor:
    dtype = _working_dtype(x, tensor1, tensor2)
    return x.add_(value.to(dtype) * tensor1.to(dtype) * tensor2.to(dtype))


def _scaled_quotient(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: Tensor) -> Tensor:
    dtype = _working_dtype(x, tensor1, tensor2)
    return value.to(dtype) * tensor1.to(dtype) / tensor2.to(dtype)


def _addcdiv_in_place(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: Tensor) -> Tensor:
    return x.add_(_scaled_quotient(x, tensor1, tensor2, value))


def _addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, value: Tensor) -> Tensor:
    quotient = _scaled_quotient(x, tensor1, tensor2, value)
    total = x.to(quotient.dtype) + quotient
    return total.to(torch.addcdiv(x, tensor1, tensor2).dtype)


def _lerp_each(starts: Sequence[Tensor], ends: Sequence[Tensor], weight: Tensor) -> Any:
    for start, end in zip(starts, ends, strict=True):
        dtype = _working_dtype(start)
        start.copy_(start.to(dtype).lerp(end.to(dtype), weight.to(dtype)))
    return starts


def _dtype_as_a_number(x: Tensor) -> torch.dtype:
    if x.is_complex():
        return torch.promote_types(torch.get_default_dtype(), torch.complex64)
    if x.is_floating_point():
        return torch.get_default_dtype()
    return torch.bool if x.dtype is torch.bool else torch.int64


def _powers(base: Tensor, exponents: Sequence[Tensor]) -> Any:
    powers = []
    for x in exponents:
        dtype = x.dtype if _fits(base.dtype, x.dtype) else _dtype_as_a_number(base)
        working = _working_dtype(x.to(dtype))
        powers.append(base.to(working).pow(x.to(working)).to(dtype))
    return tuple(powers)


def _full(size: Any, fill_value: Tensor, *, dtype: Any = None, **settings: Any) -> Tensor:
    if dtype is None and settings.get("out") is None:
        dtype = _dtype_as_a_number(fill_value)
    return torch.empty(size, dtype=dtype, **settings).fill_(fill_value)


class _Spelling(NamedTuple):
    function: Callable[..., Any]
    keyword: str  # of the scalar
    place: int | None = None  # of the scalar, if it can be given without its keyword


_METHODS = {
    "add_": _Spelling(_add_in_place, "alpha"),
    "addcmul_": _Spelling(_addcmul_in_place, "value"),
    "addcdiv_": _Spelling(_addcdiv_in_place, "value"),
}
_FUNCTIONS = {
    id(torch.addcdiv): _Spelling(_addcdiv, "value"),
    id(torch.full): _Spelling(_full, "fill_value", 1),
    id(torch._foreach_lerp_): _Spelling(_lerp_each, "weight", 2),
    id(torch._foreach_pow): _Spelling(_powers, "base", 0),
}


def _spelt_out(tracer: Any, spelling: _Spelling, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Records the call if its scalar is a tensor or NumPy's. Otherwise returns None."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    key = spelling.keyword if spelling.keyword in kwargs else spelling.place
    scalar = given[key].realize() if key in given else None
    if isinstance(scalar, NumpyNdarrayVariable):
        given[key] = TorchInGraphFunctionVariable(torch.as_tensor).call_function(
            tracer, [scalar], {}
        )
    elif scalar is None or not scalar.is_tensor():
        return None
    args = [given.pop(place) for place in range(len(args))]
    function = VariableTracker.build(tracer, spelling.function)
    return tracer.inline_user_function_return(function, args, given)


def _left_whole() -> Any:
    return torch._dynamo.config.patch(enable_dynamo_decompositions=False)


def _recording_methods(call_method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call_method)
    def method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in _METHODS or not wrappers.is_tracing_for_us():
            return call_method(self, tx, name, args, kwargs)
        if (made := _spelt_out(tx, _METHODS[name], [self, *args], kwargs)) is not None:
            return made
        with _left_whole():
            return call_method(self, tx, name, args, kwargs)

    return method


def _recording_functions(call_function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call_function)
    def function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if id(self.value) not in _FUNCTIONS or not wrappers.is_tracing_for_us():
            return call_function(self, tx, args, kwargs)
        if (made := _spelt_out(tx, _FUNCTIONS[id(self.value)], args, kwargs)) is not None:
            return made
        if self.value is torch.addcdiv and len(args) == 3 and list(kwargs) == ["value"]:
            # The one form that PyTorch spells out whatever its settings.
            args, kwargs = args[:2], {"tensor2": args[2], **kwargs}
        with _left_whole():
            return call_function(self, tx, args, kwargs)

    return function


def record_scalar_calls() -> None:
    patches.install("torch._dynamo.variables:TensorVariable.call_method", _recording_methods)
    patches.install(
        "torch._dynamo.variables:TorchInGraphFunctionVariable.call_function", _recording_functions
    )
