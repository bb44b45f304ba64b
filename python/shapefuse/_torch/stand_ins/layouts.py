"""Stand-ins for the functions that take another path, to another layout, when they are traced."""

from typing import Any

import torch
import torch.nn.functional as F

from shapefuse._torch.stand_ins.table import stands_in_for


def _max_pool1d(original: Any) -> Any:
    def pool(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Without gradients or indices, the CPU has a kernel of its own."""
        if input.device.type != "cpu" or (torch.is_grad_enabled() and input.requires_grad):
            return None
        made = original(input, *args, **kwargs)
        return made.contiguous() if isinstance(made, torch.Tensor) else made

    return pool


for _original in (torch.max_pool1d, F.max_pool1d):
    stands_in_for(_original)(_max_pool1d(_original))
