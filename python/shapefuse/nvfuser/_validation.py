"""Comparing a run with the reference interpreter, or with the caller's own results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shapefuse import _C
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._executable import CPU, Executable, draw_seed
from shapefuse.nvfuser._fusion import Fusion

# Relative errors, by the name of the type that holds a value.
_TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_TOLERANCES |= {"float8_e4m3fn": 0.125, "float8_e5m2": 0.25}

Run = Callable[[list[Any], torch.device, tuple[int, int] | None], list[torch.Tensor]]


def copy_to_cpu(x: Any) -> Any:
    """Keeps the strides, which the definition has declared."""
    if not isinstance(x, torch.Tensor):
        return x
    x = x.detach().resolve_conj().resolve_neg()
    span = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) + 1
    memory = x.as_strided([span if x.numel() else 0], [1]).to(CPU, copy=True)
    return memory.as_strided(x.shape, x.stride())


def _compare(name: str, got: torch.Tensor, wanted: torch.Tensor, rtol: float, noise: float) -> None:
    got, wanted = got.detach().cpu(), wanted.detach().cpu().to(got.dtype)
    atol = 0.0
    if got.is_floating_point() or got.is_complex():
        sizes = wanted[wanted.isfinite()].abs().double()
        atol = max(rtol * float(sizes.mean()) if sizes.numel() else 0, noise)
    else:
        rtol = 0
    try:
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        raise _C.Error(f"validation failed: {name} differs from the reference. {error}") from None


def validated(
    fusion: Fusion,
    inputs: list[Any],
    device: torch.device,
    run: Run,
    references: Sequence[torch.Tensor] | None,
) -> list[torch.Tensor]:
    """The tolerance is that of the coarsest float in the definition, and grows with its sums."""
    fusion.require_outputs()
    interpreter = Executable(fusion, CPU, inputs, on_interpreter=True)
    seed = draw_seed(device, interpreter.draws) if interpreter.draws else None
    before = [] if references else [copy_to_cpu(x) for x in inputs]
    outputs = run(inputs, device, seed)
    pairs = [(f"input {at}", inputs[at], before[at]) for at in interpreter.updated if before]
    references = references or interpreter.run(before, seed)
    if len(references) != len(outputs):
        raise _C.ArgumentError(
            f"{len(references)} references were given for {len(outputs)} outputs. Give one each."
        )
    pairs += [(f"output {at}", x, references[at]) for at, x in enumerate(outputs)]
    stored = (types.storage(val.dtype()).name for val in fusion.vals() if val.is_tensor())
    rtol = max((_TOLERANCES.get(name, 0) for name in stored), default=0)
    noise = min(rtol, _TOLERANCES["float32"]) * math.sqrt(interpreter.longest_sum) / 4
    for name, got, wanted in pairs:
        _compare(name, got, wanted, rtol, noise)
    return outputs
