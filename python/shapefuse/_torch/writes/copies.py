"""Sending a write to copies of its targets."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only


def _exchanged(values: Any, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
    others = {id(x): other for x, other in pairs}
    return tree_map_only(Tensor, lambda x: others.get(id(x), x), values)


class Copies:
    def __init__(self, targets: Iterable[Tensor]) -> None:
        self.pairs = [(x, x.clone()) for x in {id(x): x for x in targets}.values()]

    def put_in(self, arguments: Any) -> Any:
        return _exchanged(arguments, self.pairs)

    def take_out(self, results: Any) -> Any:
        """A write returns its target, which must be the original."""
        return _exchanged(results, ((copy, x) for x, copy in self.pairs))
