"""PyTorch as the library whose tensors a traced program takes and makes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from shapefuse import _C
from shapefuse._jit.core.builder import GuardingBuilder
from shapefuse._jit.core.pattern import Pattern, Place, Test
from shapefuse._jit.core.results import Compiled, Results
from shapefuse._jit.core.trace import Trace, untraceable
from shapefuse._jit.torch import gradients as torch_gradients
from shapefuse._jit.torch.modes import Modes, guard_settings
from shapefuse._torch.host import framework, new_builder

_TYPES = (torch.Tensor, torch.nn.Parameter)


def _flag_checker(pattern: Pattern) -> Callable[..., bool] | None:
    """One call of PyTorch's that compares the tensors' dispatch keys and requires_grad with those
    that they have now, for less than asking each tensor costs."""
    tensors = [place.value for place in pattern.places if place.test is Test.ARRAY]
    checker = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    are_distinct = 1 < len(set(map(id, tensors))) == len(tensors)
    if checker is None or not are_distinct or any(x.is_neg() for x in tensors):
        return None
    any_sizes = [[None] * x.dim() for x in tensors]
    return checker(*tensors, dynamic_dims_sizes=any_sizes, dynamic_dims_strides=any_sizes).check


class TorchHost:
    def __init__(self, pattern: Pattern, tensors: Sequence[torch.Tensor]) -> None:
        """Also has the pattern test the settings that change what PyTorch's operators do."""
        devices = [x.device for x in tensors] + [torch.get_default_device()] * (not tensors)
        self._device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
        self.cuda_index = self._device.index if self._device.type == "cuda" else -1
        self.framework = framework(self._device)
        self.differentiates = torch.is_grad_enabled()
        self._autocasts = torch._C._is_any_autocast_enabled()
        self._reads_tracked = False
        self._pattern, self._tests_requires_grad = pattern, self.differentiates
        self._floats: list[Place] = []  # whose requires_grad the pattern does not test yet
        guard_settings(pattern)
        self.modes = Modes(pattern)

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
        self._floats += [place] if x.is_floating_point() else []
        if self._tests_requires_grad:
            self.guard_requires_grad()
        return _TYPES

    def guard_requires_grad(self) -> None:
        """Of every input. A call without gradients needs this only if the function looks."""
        self._tests_requires_grad = True
        while self._floats:
            flag = self._pattern.attribute(self._floats.pop(), "requires_grad")
            flag.require(Test.IDENTICAL, flag.value)
            self._pattern.batched.append(flag)
            self._reads_tracked |= flag.value and self.differentiates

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
        trace.builder.library = [self.wrap_call(each) for each in trace.builder.library]
        compiled = torch_gradients.compile(trace, results, options) if self._reads_tracked else None
        compiled = compiled or results.compile(options)
        return compiled._replace(run=self.modes.around(compiled.run))
