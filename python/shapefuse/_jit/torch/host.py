"""PyTorch as the library whose tensors a traced program takes and makes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.autograd import forward_ad

from shapefuse import _C
from shapefuse._jit.core.builder import GuardingBuilder
from shapefuse._jit.core.pattern import Fetch, Pattern, Place, Test
from shapefuse._jit.core.results import Compiled, Results
from shapefuse._jit.core.trace import Trace, untraceable
from shapefuse._jit.function import Function
from shapefuse._jit.torch import gradients as torch_gradients
from shapefuse._torch.host import framework, new_builder

_TYPES = (torch.Tensor, torch.nn.Parameter)
_MOST_BATCHED = 8  # the room in sf_py_read_tensors


def _autocast_settings() -> list[Any]:
    kinds = ("cpu", "cuda")
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds]


def _flag_checker(pattern: Pattern) -> Callable[..., bool] | None:
    """One call of PyTorch's that compares a few tensors' dispatch keys and requires_grad with those
    that they have now, for less than asking each tensor costs."""
    tensors = [place.value for place in pattern.places if place.test is Test.ARRAY]
    checker = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    are_few = 1 < len(set(map(id, tensors))) == len(tensors) <= _MOST_BATCHED
    if checker is None or not are_few or any(x.is_neg() for x in tensors):
        return None
    any_sizes = [[None] * x.dim() for x in tensors]
    return checker(*tensors, dynamic_dims_sizes=any_sizes, dynamic_dims_strides=any_sizes).check


class TorchHost:
    def __init__(self, pattern: Pattern, tensors: Sequence[torch.Tensor]) -> None:
        """Also has the pattern test the settings that change what PyTorch's operators do."""
        self._device = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
        self.cuda_index = self._device.index if self._device.type == "cuda" else -1
        self.framework = framework(self._device)
        self.differentiates = torch.is_grad_enabled()
        self._autocasts = torch._C._is_any_autocast_enabled()
        self._reads_tracked = False
        pattern.setting(torch.is_grad_enabled, "torch.is_grad_enabled()")
        pattern.setting(torch.get_default_dtype, "torch.get_default_dtype()")
        pattern.setting(torch._C._is_any_autocast_enabled, "torch.autocast")
        if self._autocasts:
            pattern.setting(_autocast_settings, "torch.autocast")
        if forward_ad._current_level >= 0:
            raise untraceable("forward-mode differentiation", "the function without sf.jit")
        module = pattern.root(vars(forward_ad), "")
        pattern.add(-1, "", Fetch.ITEM, module, "_current_level").require(Test.EQUAL, -1)

    def new_builder(self) -> GuardingBuilder:
        return cast(GuardingBuilder, new_builder(self._device, GuardingBuilder))

    def admit(self, trace: Trace, place: Place) -> tuple[type, ...]:
        x = place.value
        if not isinstance(x, torch.Tensor):
            raise _C.DTypeError(
                f"'{place.name}' is a NumPy array, but the call has PyTorch tensors. Convert it "
                "with torch.from_numpy."
            )
        if x.device.type not in ("cpu", "cuda"):
            raise _C.DeviceError(f"'{place.name}' is on {x.device}. Move it to the CPU or a GPU.")
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
        if type(x) not in _TYPES or x.layout is not torch.strided or x.is_nested or is_wrapped:
            raise untraceable(f"'{place.name}', which is not a plain dense tensor")
        if self.differentiates and x.is_floating_point():
            flag = trace.pattern.attribute(place, "requires_grad")
            flag.require(Test.IDENTICAL, flag.value)
            trace.pattern.batched.append(flag)
            self._reads_tracked |= flag.value
        return _TYPES

    def constant(self, x: Any) -> torch.Tensor:
        is_known = isinstance(x, torch.Tensor | np.ndarray)
        return (torch.as_tensor(x) if is_known else torch.from_dlpack(x)).to(self._device)

    def wrap_call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The trace has done what autograd and autocast would, so a call must do it no more."""
        if not (self._autocasts or self._reads_tracked):
            return function

        def plain(*operands: Any) -> Any:
            casts = torch._C._DisableAutocast() if autocasts else contextlib.nullcontext()
            with torch.no_grad(), casts:
                return function(*operands)

        autocasts = self._autocasts
        return plain

    note_updates = staticmethod(torch._C._increment_version)

    def compile(self, trace: Trace, results: Results, options: Mapping[str, Any]) -> Compiled:
        trace.pattern.batch_test = _flag_checker(trace.pattern)
        compiled = torch_gradients.compile(trace, results, options) if self._reads_tracked else None
        return compiled or results.compile(options)


class JitModule(torch.nn.Module):
    """A module under `sf.jit`. It shares the parameters, buffers and children of the original,
    under the same names, and passes other attributes on to it."""

    def __init__(self, module: torch.nn.Module, options: Mapping[str, Any]) -> None:
        super().__init__()
        own = vars(self)
        for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            own[name] = vars(module)[name]
        del own["training"]
        own.update(original=module, forward=Function(module, options))

    def __getattr__(self, name: str) -> Any:
        if "original" not in vars(self):
            raise AttributeError(name)
        return getattr(self.forward if name in ("precompile", "explain") else self.original, name)

    def train(self, mode: bool = True) -> JitModule:
        self.original.train(mode)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)
