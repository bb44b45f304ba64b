"""The tensors that a traced function sees, and what lies behind them."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shapefuse import _C
from shapefuse._jit.core.code import Owner, owner_of
from shapefuse._jit.core.numbers import operand_of, scalar_in
from shapefuse._jit.core.pattern import MISSING, Place, Test
from shapefuse._jit.core.results import Recipe
from shapefuse._jit.core.trace import Trace, untraceable
from shapefuse._jit.core.views import Storage, View, strides_in_order
from shapefuse._jit.torch.numbers import CHANNELS_LAST
from shapefuse._operators import Unsupported
from shapefuse._torch.host import OUR_DTYPES, TORCH_DTYPES

FORMAT_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}
_NESTS = (tuple, list, dict)


class TracedTensor(torch.Tensor):
    """Stands for a tensor while a function is traced."""

    traced: View
    owner: Trace
    recipe: Recipe | None = None  # how PyTorch takes this view
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _C.ArgumentError(
            "a tensor from inside an sf.jit function was used outside the call that traced it. "
            "Have the function return it."
        )

    def _input_place(self) -> Place | None:
        storage = self.traced.storage
        return storage.place if self.traced is storage.root and self.owner.is_active else None

    def eager_type(self) -> type:
        if (place := self._input_place()) is None:
            return torch.Tensor
        if self.owner.state.is_first_read(place, type):
            self.owner.pattern.again(place).require(Test.TYPE, type(place.value))
        return type(place.value)

    def __getattr__(self, name: str) -> Any:
        """PyTorch looks for many private names, which no call should have to test."""
        is_wanted = is_users_attribute(name) and (name[:1] != "_" or is_called_by_user())
        place = self._input_place() if is_wanted else None
        if place is None or (x := self.owner.state.input_attribute(place, name)) is MISSING:
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        return x

    def __hash__(self) -> int:
        if is_called_by_user() and (place := self._input_place()):
            self.owner.state.use_as_key(place)
        return id(self)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"traced {self.traced.dtype}{list(self.traced.shape)}"


def is_called_by_user() -> bool:
    """Whether the function that asks is."""
    return owner_of(sys._getframe(2).f_code.co_filename) is Owner.USER


def is_users_attribute(name: str) -> bool:
    return not name.startswith("__") and name not in TracedTensor.__annotations__


def each(function: Callable[[Any], Any], x: Any) -> Any:
    """Maps over the lists, tuples and dicts of an operator's arguments or results."""
    if not isinstance(x, _NESTS):
        return function(x)
    if isinstance(x, dict):
        return {key: each(function, item) for key, item in x.items()}
    items = [each(function, item) if isinstance(item, _NESTS) else function(item) for item in x]
    return items if isinstance(x, list) else tuple(items)


def leaves_in(*arguments: Any) -> list[Any]:
    found: list[Any] = []
    for x in arguments:
        if isinstance(x, _NESTS):
            found += leaves_in(*(x.values() if isinstance(x, dict) else x))
        else:
            found.append(x)
    return found


def tensors_in(*arguments: Any) -> list[torch.Tensor]:
    return [x for x in leaves_in(*arguments) if isinstance(x, torch.Tensor)]


@functools.cache
def out_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def order_of(memory_format: Any, rank: int) -> Sequence[int]:
    if memory_format not in FORMAT_RANKS:
        return range(rank)
    if FORMAT_RANKS[memory_format] != rank:
        raise _C.ShapeError(f"{memory_format} is not a layout of rank {rank}.")
    return CHANNELS_LAST[rank]


def plain(x: Any) -> Any:
    """An argument other than a tensor, as the operator table takes it."""
    if isinstance(x, torch.dtype):
        if x not in OUR_DTYPES:
            raise Unsupported
        return OUR_DTYPES[x]
    if isinstance(x, complex) or (isinstance(x, torch.layout) and x is not torch.strided):
        raise Unsupported
    return operand_of(scalar_in(x))


class Tensors:
    """Goes between the tensors of one trace and their views."""

    def __init__(self, trace: Trace, guard_requires_grad: Callable[[], None]) -> None:
        self.trace, self.guard_requires_grad = trace, guard_requires_grad
        index = trace.host.cuda_index
        self.device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
        self.differentiates = trace.host.differentiates
        self.complex_inputs: dict[Place, Any] = {}
        self.borrowed: set[Storage] = set()  # the memory of captured NumPy arrays
        self.answers: dict[Any, Any] = {}  # eager's, by question

    def wrap(self, view: View, device: Any = None) -> TracedTensor:
        numbers, builder = self.trace.numbers, self.trace.builder
        strides = (
            view.strides if view.strides is not None else strides_in_order(view.shape, view.order)
        )
        follows_hints, builder.follows_hints = builder.follows_hints, False
        x = torch.Tensor._make_wrapper_subclass(
            TracedTensor,
            numbers(view.shape),
            numbers(strides),
            dtype=TORCH_DTYPES[view.dtype.code],
            device=device or self.device,
            requires_grad=bool(view.tracked),
            storage_size=0,  # which is slow to work out
        )
        builder.follows_hints = follows_hints
        x.traced, x.owner = view, self.trace
        return x

    def view(self, x: torch.Tensor) -> View:
        if not isinstance(x, TracedTensor):
            return self.trace.captured_input(x)
        x.owner.require_active()
        return x.traced

    def operand(self, x: Any) -> Any:
        return self.view(x).value if isinstance(x, torch.Tensor) else plain(x)

    def tracks(self, tensors: Sequence[torch.Tensor]) -> int:
        """The inputs for which autograd would record an operator on these."""
        tracked = functools.reduce(operator.or_, (self.view(x).tracked for x in tensors), 0)
        if not self.differentiates:
            if torch.is_grad_enabled():
                self.guard_requires_grad()
                if tracked:
                    raise untraceable(
                        "torch.enable_grad in a call that is made without gradients",
                        "a call with gradients, and torch.no_grad inside it",
                    )
            return 0
        if tracked and not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            raise untraceable("the gradient of a torch.autograd.Function")
        return tracked if torch.is_grad_enabled() and not torch.is_inference_mode_enabled() else 0

    def device_of(self, tensors: Sequence[torch.Tensor], kwargs: dict[str, Any]) -> torch.device:
        devices = [kwargs["device"]] if kwargs.get("device") else [x.device for x in tensors]
        device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        if device.type == "cpu":
            return device
        if device.type != self.device.type or device.index not in (None, self.device.index):
            raise untraceable(f"work on {device} in a call that runs on {self.device}")
        return self.device
