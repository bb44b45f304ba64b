"""What results depend on, and PyTorch's guards leave untested."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import ObservedKeyError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch.autograd import forward_ad
from torch.utils.weak import WeakIdKeyDictionary

from shapefuse._torch import patches, wrappers

_ALWAYS_OFF = ("skip_nnmodule_hook_guards", "assume_dunder_attributes_remain_unchanged")
# By these, a module's tensors are taken as unchanged for as long as its dicts are. A program tests
# their layouts itself, but cannot tell that one has come to need a gradient.
_OFF_IF_FROZEN = (
    "skip_tensor_guards_with_matching_dict_tags",
    "use_recursive_dict_tags_for_guards",
)
_with_frozen_weights: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


def note_frozen_weights(inputs: Sequence[Any]) -> None:
    """Only their graphs pay for testing each tensor."""
    is_frozen = (isinstance(x, torch.nn.Parameter) and not x.requires_grad for x in inputs)
    if torch.is_grad_enabled() and any(is_frozen) and (output := wrappers.current_output()):
        _with_frozen_weights[output] = True


def _without_short_cuts(build: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(build)
    def build_guards(self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        is_ours = wrappers.leads_to_us(getattr(output, "compiler_fn", None))
        names = [*_ALWAYS_OFF, *(_OFF_IF_FROZEN if output in _with_frozen_weights else ())]
        with torch._dynamo.config.patch(dict.fromkeys(names if is_ours else (), False)):
            build(self, code, output, *args, **kwargs)

    return build_guards


def _guarding_absent_keys(look_up: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(look_up)
    def item(self: Any, tracer: Any, key: Any) -> Any:
        try:
            return look_up(self, tracer, key)
        except ObservedKeyError:
            if not wrappers.is_tracing_for_us():
                raise
            if key.is_python_constant():  # other keys may then come and go, as in `os.environ`
                self.install_dict_contains_guard(tracer, [key])
            else:
                self.install_dict_keys_match_guard()
            raise

    return item


def _guarding_defaults(bind: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(bind)
    def bind_args(*args: Any, **kwargs: Any) -> Any:
        if not wrappers.is_tracing_for_us():
            return bind(*args, **kwargs)
        with torch._dynamo.config.patch(skip_guards_on_constant_func_defaults=False):
            return bind(*args, **kwargs)

    return bind_args


def notice_changed_state() -> None:
    patches.install("torch._dynamo.guards:CheckFunctionManager.__init__", _without_short_cuts)
    if torch.__version__ < "2.16":
        patches.install(patches.DICT_ITEM, _guarding_absent_keys)
        patches.install("torch._dynamo.variables.functions:bind_args_cached", _guarding_defaults)


def is_in_forward_mode() -> bool:
    """Whether the inputs may have tangents. The answer becomes a guard."""
    if wrappers.current_output() is not None:
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return forward_ad._current_level >= 0
