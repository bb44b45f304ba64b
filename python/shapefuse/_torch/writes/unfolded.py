"""Writes through `unfold`, whose functional form clears every element that is in no window.

The write goes to a copy of the view, which is then scattered to the tensor that was unfolded.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shapefuse import _C
from shapefuse._torch.storage import leaves
from shapefuse._torch.writes.copies import Copies

aten = torch.ops.aten


class WritesUnfolded(_C.ArgumentError):
    """Stops a write before it is made, to make it in the other way."""

    def __init__(self) -> None:
        super().__init__("cannot trace this write through unfold. Write to a slice instead.")


class _Origin(NamedTuple):
    whole: Tensor
    steps: tuple[Callable[[Tensor], Tensor], ...]  # the views that lead from it


def _step(op: Any, args: Any, kwargs: Mapping[str, Any], place: int) -> Callable[[Tensor], Tensor]:
    if op is aten.view.dtype:
        return lambda places: places
    function = aten.reshape.default if op is aten.view.default else op
    return lambda places: leaves(function(places, *args, **kwargs))[place]


class Unfolded:
    def __init__(self) -> None:
        self._origins: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
        self.targets: list[Tensor] = []  # of the writes made, since not all raise a version

    def __contains__(self, x: Tensor) -> bool:
        return x in self._origins

    def note_view(self, op: Any, args: Any, kwargs: Mapping[str, Any], made: Any) -> None:
        """PyTorch itself refuses a write to windows that overlap, or through as_strided."""
        origin = self._origins.get(args[0])
        if op is aten.unfold.default:
            origin = (origin or _Origin(args[0], ())) if args[2] <= args[3] else None
        if origin is not None and op is not aten.as_strided.default:
            for place, view in enumerate(leaves(made)):
                steps = (*origin.steps, _step(op, args[1:], kwargs, place))
                self._origins[view] = _Origin(origin.whole, steps)

    def write(self, run: Callable[..., Any], values: Sequence[Any]) -> Any:
        """This is seen by autograd, whose backward pass would write through the view again."""
        copies = Copies(x for x in leaves(values) if isinstance(x, Tensor) and x in self)
        versions = [copy._version for _, copy in copies.pairs]
        self.targets.clear()
        made = run(*copies.put_in(values))
        written = set(map(id, self.targets))
        for (x, copy), version in zip(copies.pairs, versions, strict=True):
            if copy._version != version or id(copy) in written:
                self._scatter(x, copy)
        return copies.take_out(made)

    def _scatter(self, view: Tensor, new: Tensor) -> None:
        whole, steps = self._origins[view]
        places = torch.arange(whole.numel(), device=whole.device).view(whole.shape)
        for step in steps:
            places = step(places)
        if new.dtype is not whole.dtype:
            new = new.view(whole.dtype)
        if whole.requires_grad and not view.requires_grad:
            whole = whole.detach()
        whole.copy_(whole.flatten().index_put((places,), new).view(whole.shape))
