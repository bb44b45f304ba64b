"""`as_strided` on an input that the graph writes.

The input's new value is a tensor of its own. A window on it cannot count from the start of the
input's storage, or write to the gaps between the input's elements. PyTorch runs the calls that
would need either.
"""

from collections.abc import Callable
from typing import Any

from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from shapefuse._torch.handover import operator_name
from shapefuse._torch.writes.aliases import Aliases, Run


def find(aliases: Aliases) -> list[tuple[int, bool]]:
    """For each window on a written input: the input's place, and whether an offset is given."""
    return [
        (aliases.inputs.index(root), len(node.args) > 3 or "storage_offset" in node.kwargs)
        for node in aliases.viewed
        if "as_strided" in operator_name(node.target) and node in aliases.written
        if (root := aliases.root(node)).op == "placeholder"
    ]


def checked(run: Run, windows: list[tuple[int, bool]], in_pytorch: Callable[[], Run]) -> Run:
    def run_checked(*inputs: Any) -> Any:
        for place, has_offset in windows:
            if not is_dense(inputs[place]) or (has_offset and inputs[place].storage_offset()):
                return in_pytorch()(*inputs)
        return run(*inputs)

    return run_checked if windows else run
