"""The processes that each hold a shard of the points."""

import sys
from typing import Any

from shapefuse._C import ArgumentError
from shapefuse.kmeans._arrays import Array


class Ranks:
    """A group of torch.distributed, or with None this process alone."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.count = group, 0, 1
        if group is None:
            return
        self._distributed: Any = sys.modules.get("torch.distributed")
        if self._distributed is None or not isinstance(group, self._distributed.ProcessGroup):
            raise ArgumentError(
                f"process_group is {group!r}. Pass a group of torch.distributed that this process "
                "belongs to, such as torch.distributed.group.WORLD."
            )
        self.rank, self.count = group.rank(), group.size()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, in order."""
        values = [value] * self.count
        if self.group is not None:
            self._distributed.all_gather_object(values, value, self.group)
        return values

    def require_equal(self, **values: Any) -> None:
        everyone = self.gather(values)
        for name in values:
            found = [theirs.get(name) for theirs in everyone]
            if len(set(map(repr, found))) > 1:
                raise ArgumentError(
                    f"the ranks differ in {name}: {found}. Make the same call on all."
                )

    def all_reduce(self, block: Array, offset: int, count: int, maximum: bool) -> None:
        """Combines `count` int64 that start `offset` bytes into a block of scratch."""
        torch, distributed = sys.modules["torch"], self._distributed
        words = torch.as_tensor(block)[offset : offset + 8 * count].view(torch.int64)
        sent = (
            words.cuda()
            if distributed.get_backend(self.group) == "nccl" and words.is_cpu
            else words
        )
        operation = distributed.ReduceOp.MAX if maximum else distributed.ReduceOp.SUM
        distributed.all_reduce(sent, operation, self.group)
        if sent is not words:
            words.copy_(sent)
