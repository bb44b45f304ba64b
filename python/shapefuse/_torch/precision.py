"""The precision that PyTorch's kernels compute in."""

import torch


def widened(x: torch.Tensor) -> torch.Tensor:
    """To float32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def under_autocast(x: torch.Tensor) -> torch.Tensor:
    """As autocast would hand it to a loss."""
    return widened(x) if torch.is_autocast_enabled(x.device.type) else x
