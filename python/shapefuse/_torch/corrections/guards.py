"""What autograd depends on, and PyTorch's guards leave untested."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch.autograd import forward_ad

from shapefuse._torch import patches, wrappers

# By these, a module's tensors are taken as unchanged for as long as its dicts are.
_SHORT_CUTS = ("skip_tensor_guards_with_matching_dict_tags", "use_recursive_dict_tags_for_guards")


def _without_short_cuts(build: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(build)
    def build_guards(self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        is_ours = wrappers.leads_to_us(getattr(output, "compiler_fn", None))
        names = _SHORT_CUTS if is_ours and torch.is_grad_enabled() else ()
        with torch._dynamo.config.patch(dict.fromkeys(names, False)):
            build(self, code, output, *args, **kwargs)

    return build_guards


def notice_unfrozen_weights() -> None:
    patches.install("torch._dynamo.guards:CheckFunctionManager.__init__", _without_short_cuts)


def is_in_forward_mode() -> bool:
    """Whether the inputs may have tangents. The answer becomes a guard."""
    if wrappers.current_output() is not None:
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return forward_ad._current_level >= 0
