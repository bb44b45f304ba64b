"""Scripts that run a definition again, on random inputs."""

from collections.abc import Sequence
from typing import Any

import torch

from shapefuse.nvfuser._fusion import spelled
from shapefuse.nvfuser._version import version


def _like(x: Any) -> str:
    """Source for an input with the same type, layout and device. Integers stay in the same range,
    since they may be indices."""
    if not isinstance(x, torch.Tensor):
        return spelled(list(x) if isinstance(x, tuple) else x)
    options = f"dtype={x.dtype}, device='{x.device}'"
    if x.dtype in (torch.int32, torch.int64) and x.numel():
        options += f", low={int(x.min())}, high={int(x.max()) + 1}"
    if x.dtype is torch.uint64:
        return f"torch.zeros({tuple(x.shape)}, {options})"
    if x.is_contiguous():
        return f"torch.testing.make_tensor({tuple(x.shape)}, {options})"
    span = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) + 1
    return (
        f"torch.testing.make_tensor({span}, {options}).as_strided({tuple(x.shape)}, {x.stride()})"
    )


def repro_script(definition: str, name: str, inputs: Sequence[Any] | None) -> str:
    lines = [
        f"# GPU {index}: {torch.cuda.get_device_name(index)}"
        for index in range(torch.cuda.device_count())
    ]
    lines += [
        f"# PyTorch {torch.__version__}, CUDA {torch.version.cuda}, nvFuser's API {version()}",
        "import torch",
        "from shapefuse.nvfuser import FusionDefinition, DataType",
        definition.rstrip(),
        "with FusionDefinition() as fd:",
        f"    {name}(fd)",
    ]
    if inputs is not None:
        lines += [
            "",
            "inputs = [",
            *(f"    {_like(x)}," for x in inputs),
            "]",
            "fd.execute(inputs)",
        ]
    return "\n".join(lines) + "\n"
