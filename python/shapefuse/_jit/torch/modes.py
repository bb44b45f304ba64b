"""PyTorch's settings: those around a call select its trace, and those that the function sets are
followed or refused."""

from __future__ import annotations

import contextlib
import functools
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from shapefuse._builder import Builder
from shapefuse._jit.core.pattern import Fetch, Pattern, Test
from shapefuse._jit.core.trace import untraceable
from shapefuse._torch.host import OUR_DTYPES

Settings = dict[str, Callable[[], Any]]  # what reads each, by the name that users know

_C: Any = torch._C
_AROUND_THE_CALL = "it around the call"


def _autocast() -> list[Any]:
    kinds = ("cpu", "cuda")
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds]


def _float32_precisions() -> list[str]:
    read = _C._get_fp32_precision_getter
    return [read(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv")]


_SELECTING: Settings = {
    "torch.is_grad_enabled()": torch.is_grad_enabled,
    "torch.get_default_dtype()": torch.get_default_dtype,
    "torch.use_deterministic_algorithms": _C._get_deterministic_algorithms,
}
# A library reads these when it runs, which is after the function has returned.
_OF_LIBRARIES: Settings = {
    "torch.use_deterministic_algorithms": _C._get_deterministic_algorithms,
    "the precision of float32 products (allow_tf32, fp32_precision)": _float32_precisions,
    "allow_fp16_reduced_precision_reduction": _C._get_cublas_allow_fp16_reduced_precision_reduction,
    "allow_bf16_reduced_precision_reduction": _C._get_cublas_allow_bf16_reduced_precision_reduction,
    "allow_fp16_accumulation": _C._get_cublas_allow_fp16_accumulation,
    "torch.backends.cudnn.enabled": _C._get_cudnn_enabled,
    "torch.backends.cudnn.deterministic": _C._get_cudnn_deterministic,
}
_ATTENTION_FLAGS = {
    _C._get_flash_sdp_enabled: _C._set_sdp_use_flash,
    _C._get_mem_efficient_sdp_enabled: _C._set_sdp_use_mem_efficient,
    _C._get_math_sdp_enabled: _C._set_sdp_use_math,
    _C._get_cudnn_sdp_enabled: _C._set_sdp_use_cudnn,
    _C._get_sdp_priority_order: _C._set_sdp_priority_order,
}


def _attention_kernels() -> list[Any]:
    return [read() for read in _ATTENTION_FLAGS]


@functools.cache
def _settle_attention_order() -> None:
    """PyTorch reorders its kernels when it first chooses one on a GPU, in whatever thread."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        x = torch.empty(1, 1, 1, 8, dtype=torch.float32, device="cuda")
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            torch._fused_sdp_choice(x, x, x)  # which fails if no kernel that is enabled suits


def _choose_attention_kernels(flags: Sequence[Any]) -> None:
    for write, flag in zip(_ATTENTION_FLAGS.values(), flags, strict=True):
        write(flag)


_SDPA = "sdpa_kernel"
_ALL: Settings = {
    **_SELECTING,
    **_OF_LIBRARIES,
    _SDPA: _attention_kernels,
    "torch.autocast": _autocast,
    "the default device": torch.get_default_device,
}


def is_watched() -> bool:
    """Whether one of PyTorch's tracers, or a dispatch mode, is to see every operator."""
    modes = _get_current_dispatch_mode_stack()
    return _C._is_tracing() or any(
        x.is_infra_mode() or not x.ignore_compile_internals() for x in modes
    )


def guard_settings(pattern: Pattern) -> None:
    """Has the pattern test the settings that change what PyTorch's operators do. Those that are
    slow to read are tested only while something quicker says that they are in use."""
    for name, read in _SELECTING.items():
        pattern.setting(read, name)
    for name, is_in_use in (
        ("torch.autocast", _C._is_any_autocast_enabled),
        ("the default device", _C._len_torch_function_stack),
        ("a dispatch mode", _C._len_torch_dispatch_stack),
    ):
        pattern.setting(is_in_use, name)
        if is_in_use():
            pattern.setting(_ALL.get(name, is_watched), name)
    pattern.setting(_C._is_tracing, "torch.jit.trace")
    if torch.is_inference_mode_enabled() and torch.is_grad_enabled():
        pattern.setting(torch.is_inference_mode_enabled, "torch.inference_mode")
    if forward_ad._current_level >= 0:
        raise untraceable("forward-mode differentiation", "the function without sf.jit")
    module = pattern.root(vars(forward_ad), "")
    pattern.add(-1, "", Fetch.ITEM, module, "_current_level").require(Test.EQUAL, -1)


def _is_in_checkpoint() -> bool:
    """It saves the generators' states for a second run, which a trace never makes."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    ours = ("shapefuse", "torch.random", "torch.cuda")
    return next(name for name in modules if not name.startswith(ours)) == "torch.utils.checkpoint"


class Modes:
    """The settings during one trace."""

    def __init__(self, pattern: Pattern) -> None:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            _settle_attention_order()
        self._pattern = pattern
        self._around = {name: read() for name, read in _ALL.items()}
        self._attention: list[Any] | None = None  # the kernels that its attention may use
        self._sets_flags = self._calls_libraries = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # it would keep traced tensors
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
        for name, read in _ALL.items():
            if read() != self._around[name]:
                raise untraceable(f"a change of {name} that outlasts the call", _AROUND_THE_CALL)
        if self._sets_flags and self._calls_libraries:  # maybe to the values that they had anyway
            for name in (*_OF_LIBRARIES, _SDPA):
                self._pattern.setting(_ALL[name], name)

    def note_call(self, function: Any, arguments: Sequence[Any]) -> None:
        name, owner = getattr(function, "__name__", ""), next(iter(arguments), None)
        owner = getattr(function, "__self__", owner)
        if isinstance(owner, torch.Generator) and not _is_in_checkpoint():
            raise untraceable(f"the random generator's {name}", _AROUND_THE_CALL)
        if isinstance(owner, torch.Stream | torch.Event | _C._CudaEventBase):
            raise untraceable(f"{type(owner).__name__}.{name}", _AROUND_THE_CALL)
        if name.endswith("_setStream"):
            raise untraceable("a change of stream", _AROUND_THE_CALL)
        self._sets_flags |= name.startswith("_set_") and getattr(_C, name, None) is function

    def require_no_autograd(self) -> None:
        if not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality):
            raise untraceable("torch.inference_mode(False)", _AROUND_THE_CALL)

    def apply_to(self, builder: Builder) -> None:
        builder.default_float = OUR_DTYPES[torch.get_default_dtype()]
        builder.deterministic |= torch.are_deterministic_algorithms_enabled()

    def note_library_call(self, op: Any) -> None:
        self._calls_libraries = True
        for name, read in _OF_LIBRARIES.items():
            if read() != self._around[name]:
                raise untraceable(f"a change of {name} inside the function", _AROUND_THE_CALL)
        if "attention" in op.__name__:
            if self._attention not in (None, _attention_kernels()):
                raise untraceable(f"attention under two settings of {_SDPA}", "two functions")
            self._attention = _attention_kernels()

    def around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Gives a run the settings that its library calls were traced under."""
        chosen = self._attention
        if chosen is None or chosen == self._around[_SDPA]:
            return run

        def with_kernels(*slots: Any) -> Any:
            before = _attention_kernels()
            _choose_attention_kernels(chosen)
            try:
                return run(*slots)
            finally:
                _choose_attention_kernels(before)

        return with_kernels
