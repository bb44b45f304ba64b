"""PyTorch as the library whose operators a traced function calls."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._python_dispatch import _disable_current_modes

from shapefuse._jit.core.pattern import Place
from shapefuse._jit.core.results import Recipe
from shapefuse._jit.core.stand_ins import number_functions
from shapefuse._jit.core.trace import Trace
from shapefuse._jit.core.views import View
from shapefuse._jit.torch import compiling, complexes, custom_gradients, listed, scans
from shapefuse._jit.torch import numbers as torch_numbers
from shapefuse._jit.torch.dispatch import Dispatch
from shapefuse._jit.torch.functions import FunctionMode
from shapefuse._jit.torch.host import TorchHost
from shapefuse._jit.torch.tensors import Tensors, TracedTensor, is_users_attribute

_FOR_NUMPY = number_functions(np)
_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
_BY_NAME: dict[str, Any] = {  # since their modules may not have been imported
    "torch.compiler.is_compiling": compiling.is_compiling,
    "torch._utils.is_compiling": compiling.is_compiling,
    "torch._dynamo.external_utils.is_compiling": compiling.is_compiling,
    "torch.nn.modules.transformer._detect_is_causal_mask": compiling.is_said_to_be_causal,
    "torch._higher_order_ops.associative_scan.associative_scan": scans.associative_scan,
}


class TorchDialect:
    def __init__(self, trace: Trace) -> None:
        host = cast(TorchHost, trace.host)
        self._trace, self._modes = trace, host.modes
        self._tensors = Tensors(trace, host.guard_requires_grad)

    wrap_number = staticmethod(torch_numbers.wrap)

    def argument(self, place: Place) -> Any:
        if isinstance(place.value, torch.Tensor) and place.value.is_complex():
            return complexes.complex_input(self._tensors, place)
        if isinstance(place.value, torch.Tensor | np.ndarray):
            view = self._trace.array_input(place)
            return self._tensors.wrap(view, place.value.device)
        return self.wrap_number(self._trace.number_argument(place))

    def stand_in(self, x: Any) -> Any:
        if x is custom_gradients.APPLY:
            return functools.partial(custom_gradients.apply, self._tensors)
        if type(x) is types.FunctionType:
            return _BY_NAME.get(f"{x.__module__}.{x.__name__}", x)
        return _FOR_NUMPY.get(id(x), x)

    def view_of(self, x: Any) -> View | None:
        x = x.pairs if isinstance(x, complexes.TracedComplex) else x
        return self._tensors.view(x) if isinstance(x, TracedTensor) else None

    def recipe(self, x: TracedTensor) -> Recipe | None:
        """PyTorch takes its own views, so that autograd knows them and counts writes to them."""
        if isinstance(x, complexes.TracedComplex):
            return Recipe(x.finisher(), [x.pairs])
        view = x.traced
        if x.recipe is None or not (view.starts_history and view.tracked):
            return x.recipe
        value = self._tensors.wrap(view.copied(), x.device)
        return Recipe(torch.Tensor.copy_, [x.recipe, value])

    def finisher(self, x: Any) -> Callable[[Any], Any] | None:
        """Every tensor is computed on the call's device, and moved if it belongs on another."""
        if isinstance(x, complexes.TracedComplex):
            return x.finisher()
        if not isinstance(x, TracedTensor) or x.device == self._tensors.device:
            return None
        return functools.partial(torch.Tensor.to, device=x.device)

    def attributes_of(self, x: Any) -> dict[str, Any]:
        own = vars(x) if isinstance(x, TracedTensor) else {}
        return {name: value for name, value in own.items() if is_users_attribute(name)}

    def apply_ufunc(self, ufunc: Any, method: str, inputs: Any, options: Any) -> Any:
        return NotImplemented

    def apply_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        return NotImplemented

    def note_call(self, function: Any, arguments: Sequence[Any]) -> None:
        self._modes.note_call(function, arguments)
        listed.refuse_tensor_class(function, arguments)

    def is_scratch(self, holder: Any, key: Any) -> bool:
        """The weight that the hook of `weight_norm`, `spectral_norm` or `prune` works out."""
        hooks = holder.get("_forward_pre_hooks", {}) if type(holder) is dict else {}
        return any(
            isinstance(hook, _WEIGHT_HOOKS) and key in map(vars(hook).get, ("name", "_tensor_name"))
            for hook in hooks.values()
        )

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        tensors, modes = self._tensors, self._modes
        with (
            modes.watching(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            Dispatch(tensors, modes),
            FunctionMode(tensors, modes),
        ):
            yield
