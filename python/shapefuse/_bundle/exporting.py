"""From a function and an example of its arguments to a bundle."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shapefuse import _C
from shapefuse._arguments import is_tensor
from shapefuse._bundle import cases
from shapefuse._jit.core import foreign
from shapefuse._jit.core.pattern import is_array, parts_of, rebuilder
from shapefuse._jit.function import Function


def _plain_example(x: Any) -> Any:
    """With each array a row-major copy that has its marks, so that the trace assumes no layout and
    no identity."""
    if (parts := parts_of(x)) is not None:
        return rebuilder(x)(list(map(_plain_example, parts.values())))
    if is_tensor(x):
        made = x.detach().resolve_neg().clone(memory_format=sys.modules["torch"].contiguous_format)
    elif isinstance(x, np.ndarray) or foreign.is_foreign(x):
        made = (x if is_array(x) else foreign.as_ndarray(x)).copy()
    else:
        return x
    cases.copy_marks(x, made)
    return made


def _original(model: Any) -> Callable[..., Any]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if not callable(model):
        raise _C.ArgumentError(
            f"sf.export takes a module, function or exported program, not a {type(model).__name__}."
        )
    own = getattr(model, "__dict__", {})
    model = own.get("jitted") or own.get("_modules", {}).get("_orig_mod", model)
    return model._function if isinstance(model, Function) else model


def export(
    model_or_function: Any,
    args: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    targets: Sequence[str] | None = None,
) -> None:
    """Writes a bundle for `sf.load`: the program, its kernels and its weights, in one file.

    It serves all sizes that the marks on the example arguments allow; unmarked sizes are free.
    `targets` is such as ["x86-64-v3", "x86-64-v4", "sm_90"], and none of them need be present. By
    default it is this machine's processor, or the GPU that the model is on.
    """
    names = [targets] if isinstance(targets, str) else list(dict.fromkeys(targets or ()))
    if (targets is not None and not names) or not all(isinstance(name, str) for name in names):
        raise _C.ArgumentError(f"targets is {targets!r}. Name some, such as 'x86-64-v3'.")
    given = tuple(args) if isinstance(args, tuple | list) else (args,)
    function = _original(model_or_function)
    example = _plain_example((given, dict(kwargs or {})))
    calls = cases.find(function, example)
    first = calls[0].trace
    _C.export_bundle(
        os.fsencode(path),
        [(call.trace.builder.whole, call.weights) for call in calls],
        names,
        first.host.cuda_index,
        first.builder.deterministic,
        first.builder.allows_tf32,
        calls[0].notes,
    )
