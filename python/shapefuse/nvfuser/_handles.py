"""The objects that stand for a definition's scalars and tensors."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from shapefuse import _C
from shapefuse.nvfuser import _loops
from shapefuse.nvfuser._enums import CacheOp, DataType, LoadStoreOpType, MemoryType, ParallelType


class Owner(Protocol):
    """What a value needs of the `Fusion` that it belongs to."""

    is_open: bool
    user_schedule: _loops.UserSchedule | None

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    def outputs(self) -> list[TensorView]: ...
    def schedule(self) -> _loops.UserSchedule: ...
    def named(self, tensor: Any) -> _loops.Named: ...


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Val, *others: Any) -> Any:
        if not all(isinstance(x, Val | numbers.Number) for x in others):
            return NotImplemented
        return self._fusion.call(name, (*others, self) if reflected else (self, *others), {})

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


class Val:
    """A scalar or a tensor. Python's operators on it are calls of `fd.ops`."""

    def __init__(self, fusion: Owner, name: str, dtype: DataType) -> None:
        self._fusion, self._name, self._dtype = fusion, name, dtype
        self._truth = True

    def __repr__(self) -> str:
        return self._name

    def dtype(self) -> DataType:
        return self._dtype

    def is_tensor(self) -> bool:
        return isinstance(self, TensorView)

    def is_scalar(self) -> bool:
        return not self.is_tensor()

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __abs__, __neg__, __invert__ = map(_operator, ("abs", "neg", "bitwise_not"))

    def _equality(self, name: str, other: Any, truth: bool) -> Any:
        """An operator while the definition is open. As a truth value it tells identity, so that
        `in` and `index` work on lists of tensors."""
        if not self._fusion.is_open or not isinstance(other, Val | numbers.Number):
            return truth
        result = self._fusion.call(name, (self, other), {})
        result._truth = truth
        return result

    def __eq__(self, other: object) -> Any:
        return self._equality("eq", other, self is other)

    def __ne__(self, other: object) -> Any:
        return self._equality("ne", other, self is not other)

    def __bool__(self) -> bool:
        return self._truth

    def __hash__(self) -> int:
        return id(self)


class Scalar(Val):
    """A constant, a number passed at run time, or one computed from those and from sizes."""


class Vector(list[Scalar]):
    """A list of scalars."""

    @property
    def size(self) -> int:
        return len(self)


class IterDomain:
    """One of a tensor's loops. It stays that loop when the tensor is reordered."""

    def __init__(self, tensor: TensorView, described: Sequence[Any]) -> None:
        self._tensor = tensor
        self._id, self._extent, self._type, self._is_reduction, self._is_broadcast = described

    def __repr__(self) -> str:
        kind = "r" if self._is_reduction else "b" if self._is_broadcast else "i"
        binding = f" {_loops.LOOP_TYPES[self._type].name}" if self._type else ""
        return f"{kind}{{{self._extent}}}{binding}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IterDomain) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[int, str, int]:
        return id(self._tensor._fusion), repr(self._tensor), self._id

    def _now(self) -> tuple[int, IterDomain]:
        for place, loop in enumerate(self._tensor.get_loop_domain()):
            if loop == self:
                return place, loop
        raise _C.ScheduleError(
            f"the axis {self} of {self._tensor!r} has been split or merged. Ask for the new one."
        )

    def parallelize(self, parallel_type: ParallelType) -> None:
        self._tensor._record("parallelize", self._now()[0], _loops.loop_type_code(parallel_type))
        self._type = _loops.loop_type_code(parallel_type)

    def get_parallel_type(self) -> ParallelType:
        """As it was set on this tensor, not as it is inherited."""
        return _loops.LOOP_TYPES[self._now()[1]._type]

    def extent(self) -> Any:
        """An int, or an expression in the sizes of the inputs."""
        return self._extent

    def is_reduction(self) -> bool:
        return bool(self._is_reduction)

    def is_broadcast(self) -> bool:
        return bool(self._is_broadcast)


class TensorView(Val):
    """A tensor of a definition, and its loops. docs/scheduling.md explains those."""

    def __init__(self, fusion: Owner, name: str, dtype: DataType, rank: int) -> None:
        super().__init__(fusion, name, dtype)
        self._rank = rank

    @property
    def ndim(self) -> int:
        return self._rank

    def size(self, dim: int) -> Scalar:
        return self._fusion.call("size", (self, dim), {})

    def shape(self) -> Vector:
        return self._fusion.call("shape", (self,), {})

    def _record(self, method: str, *arguments: Any) -> TensorView:
        self._fusion.schedule().record(method, self._fusion.named(self), *arguments)
        return self

    def _derive(self, method: str, suffix: str, *arguments: Any) -> TensorView:
        name = self._fusion.schedule().new_name(f"{self._name}_{suffix}")
        self._record(method, *arguments, name)
        made = TensorView(self._fusion, name, self._dtype, 0)
        made._rank = sum(not axis.is_reduction() for axis in made.get_logical_domain())
        return made

    def _described(self) -> tuple[str, int, int, list[Any], list[Any]]:
        return self._fusion.schedule().describe(self._name)

    def get_loop_domain(self) -> list[IterDomain]:
        return [IterDomain(self, loop) for loop in self._described()[4]]

    def get_logical_domain(self) -> list[IterDomain]:
        """The axes before any split or merge, with those that it reduces."""
        return [IterDomain(self, axis) for axis in self._described()[3]]

    get_root_domain = get_logical_domain
    domain = get_loop_domain

    def axis(self, index: int) -> IterDomain:
        loops = self.get_loop_domain()
        if not -len(loops) <= index < len(loops):
            raise _C.ScheduleError(f"{self!r} has no axis {index}: it has {len(loops)} loops.")
        return loops[index]

    def get_memory_type(self) -> MemoryType:
        is_output = any(self is output for output in self._fusion.outputs())
        return MemoryType.global_ if is_output else _loops.MEMORY_TYPES[self._described()[1]]

    def get_compute_at_position(self) -> int:
        return self._described()[2]

    def to_string(self) -> str:
        at = self.get_compute_at_position()
        return f"{self!r}{self.get_loop_domain()}{f' at {at}' if at else ''}"

    def __str__(self) -> str:
        schedule = self._fusion.user_schedule
        return self.to_string() if schedule and self._name in schedule.draft.names() else repr(self)

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        """n becomes [ceil(n / factor), factor] or, if not `inner_split`, the other way round."""
        return self._record("split", axis, factor, inner_split)

    def inner_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor)

    def outer_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> TensorView:
        """The product takes the lower place. `axis_i` is by default the next one."""
        return self._record("merge", axis_o, axis_o + 1 if axis_i is None else axis_i)

    def reorder(self, old2new: Mapping[int, int] | Sequence[int]) -> TensorView:
        """The loops that are not named keep their order."""
        moves = old2new if isinstance(old2new, Mapping) else dict(enumerate(old2new))
        return self._record("reorder", *map(_loops.packed_ints, (moves, moves.values())))

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        """Returns a new producer that reduces these loops, and leaves this tensor the others."""
        return self._derive("rfactor", "partial", _loops.packed_ints(axes))

    def cache_after(
        self,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
    ) -> TensorView:
        """Returns a copy that this tensor's consumers now read."""
        _loops.check_copy_type(op_type)
        return self._derive("cache_after", "cache")

    def cache_before(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> TensorView:
        """Returns a producer that takes over the computation."""
        _loops.check_copy_type(op_type)
        return self._derive("cache_before", "local")

    def set_memory_type(self, memory_type: MemoryType) -> None:
        code = _loops.memory_type_code(memory_type)
        if memory_type is not MemoryType.global_ and any(self is x for x in self._fusion.outputs()):
            raise _C.ScheduleError(
                f"{self!r} is an output, and so in global memory. Set the memory of its "
                "cache_before instead."
            )
        self._record("set_memory", code)

    def compute_at(self, consumer: TensorView, position: int) -> TensorView:
        """Computes this tensor, and all on the way to the consumer, inside the consumer's first
        `position` loops, or as many of them as is legal. -1 is all."""
        return self._record("compute_at", self._fusion.named(consumer), position)

    computeAt = compute_at
