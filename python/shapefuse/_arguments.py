"""What every front end asks about a call's arguments. None of it imports PyTorch."""

import inspect
import sys
from typing import Any


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def positional_names(function: Any) -> list[str]:
    """Of a function or a module, as far as they can be found."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
