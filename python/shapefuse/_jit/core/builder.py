"""A builder for a front end that can trace again: it guards where another would need a proof."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shapefuse import _C, _log, _stats
from shapefuse._builder import Builder, Shape, Size, Source, Value
from shapefuse._dtypes import DType

# From the gradient of each result, and whether each operand wants one, to those of the operands.
GradientRule = Callable[[list[Any], list[bool]], Sequence[Value | None]]


def _no_gradients(_given: list[Any], wanted: list[bool]) -> list[None]:
    return [None] * len(wanted)


def hint(size: Size) -> int | None:
    return size if isinstance(size, int) else size.hint


class _GuardingGraph:
    """Settles by guards which axes broadcast, before the graph asks for proofs."""

    def __init__(self, builder: GuardingBuilder) -> None:
        self.inner, self._builder = builder.graph, builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def apply(self, op: int, *operands: int) -> int:
        if len(operands) > 1:
            self._builder.broadcast_shape([self.inner.sizes(x) for x in operands])
        return self.inner.apply(op, *operands)

    def expand(self, x: int, shape: Shape) -> int:
        self._builder.broadcast_shape([self.inner.sizes(x), shape], into_last=True)
        return self.inner.expand(x, shape)


class GuardingBuilder(Builder):
    def __init__(self, env: _C.ShapeEnv, **settings: Any) -> None:
        super().__init__(env, **settings)
        self.whole = self.graph
        self.graph = _GuardingGraph(self)  # type: ignore[assignment]
        self.actual: dict[str, int] = {}  # the arguments' symbols in the call being traced
        self.follows_hints = False  # whether the library's own code is answered by guards
        self.fallbacks: list[str] = []  # the names of the calls that stand for a lowering
        self._rules: dict[int, GradientRule] = {}

    def holds(self, condition: Size) -> bool:
        return bool(condition) if hint(condition) is not None else self.proves(condition)

    def detach(self, x: Value) -> Value:
        return self.without_gradient(x) if self.differentiates else x

    @property
    def output_count(self) -> int:
        return self.whole.output_count()

    def without_gradient(self, x: Value) -> Value:
        return type(x)(self, _C.detach(self.whole, x.id, 0), x.dtype)

    def with_gradient_of(self, path: Value, x: Value) -> Value:
        return Value(self, _C.detach(self.whole, x.id, path.id), x.dtype)

    def actual_value(self, size: Size) -> int | None:
        """In the call being traced."""
        if isinstance(size, int):
            return size
        try:
            return self.env.evaluate(size, self.actual)
        except _C.Error:  # it comes from data
            return None

    def broadcast_shape(self, shapes: Sequence[Shape], into_last: bool = False) -> list[Size]:
        """Sizes that are equal in this call are assumed equal, even if both are 1."""
        common: list[Size] = [1] * max(map(len, shapes))
        for position, shape in enumerate(shapes):
            may_stretch = not (into_last and position)
            for axis, size in enumerate(shape, len(common) - len(shape)):
                common[axis] = self._meet(common[axis], size, may_stretch)
                if common[axis] is None:
                    listed = " and ".join(str([hint(n) or n for n in each]) for each in shapes)
                    raise _C.ShapeError(
                        f"shapes {listed} cannot be broadcast "
                        f"{'the first to the second' if into_last else 'together'}. From the last "
                        "axis back, sizes must be equal or 1."
                    )
        return common

    def _meet(self, a: Size, b: Size, b_may_stretch: bool) -> Size | None:
        if self.proves(a == 1):
            return b
        if self.proves(a == b) or (b_may_stretch and self.proves(b == 1)):
            return a
        known = hint(a) is not None and hint(b) is not None
        if self.actual_value(a) != self.actual_value(b) or not (
            known or self.actual_value(a) is not None
        ):
            if hint(a) == 1 and a == 1:
                return b
            if b_may_stretch and hint(b) == 1 and b == 1:
                return a
        if known:
            return (b if isinstance(b, int) else a) if a == b else None
        self.check(a == b, "sizes that meet in a broadcast must be equal where one is unbacked")
        return a

    def fallback(
        self,
        name: str,
        function: Callable[..., Any],
        operands: Sequence[Value],
        results: Sequence[tuple[DType, Shape, Any]],
        rule: GradientRule = _no_gradients,
        sizes: Shape = (),
        **flags: bool,
    ) -> list[Value]:
        """A call of what has no lowering."""
        self._rules[len(self._calls)] = rule
        self.fallbacks.append(name)
        _log.fell_back(name)
        return self.call(name, function, operands, sizes, results, **flags)

    def gradient_path(
        self,
        name: str,
        operands: Sequence[Value],
        results: Sequence[tuple[DType, Shape, Any]],
        rule: GradientRule,
    ) -> list[Value]:
        """Values for `with_gradient_of`, which are never computed."""
        self._rules[len(self._calls)] = rule
        return self.call(name, _no_gradients, operands, [], results)

    def seed(self, source: Source, name: str, y: Value) -> Value:
        """An input for the gradient of y. No input may have a size that comes from data, so those
        axes get symbols of their own, which broadcasting checks."""
        shape = [self.env.symbol() if self.actual_value(size) is None else size for size in y.shape]
        return self.input(source, name, y.dtype, shape, None)

    def gradients(
        self,
        ys: Sequence[Value],
        seeds: Sequence[Value],
        xs: Sequence[Value],
        are_given: Sequence[Value] = (),
    ) -> list[Value | None]:
        def values(ids: list[int]) -> list[Value | None]:
            return [Value(self, id) if id else None for id in ids]

        def through_call(token: int, wanted: list[int], given: list[int]) -> list[int]:
            found = self._rules[token](values(given), list(map(bool, wanted)))
            return [0 if x is None else x.id for x in found]

        ids = [[x.id for x in listed] for listed in (ys, seeds, are_given, xs)]
        return values(_C.gradients(self.whole, ids[0], ids[1], ids[2], ids[3], through_call))

    @property
    def sources(self) -> list[tuple[int, int, int]]:
        """Where each input of the graph comes from, and how it is used."""
        return self._inputs

    def compile_part(
        self,
        graph: _C.Graph,
        sources: list[tuple[int, int, int]],
        framework: _C.Framework,
        parameters: int,
        returns: Source | list[Source],
        options: Mapping[str, Any],
    ) -> _C.Program:
        """Compiles the whole graph, or one pass of it."""
        part = copy.copy(self)
        part.graph, part._inputs = graph, sources
        program = part.compile(framework, parameters, returns, options)
        _stats.fallbacks.update(self.fallbacks)
        self.fallbacks.clear()
        return program

    def captured(self, source: Source) -> Any:
        return self._captured[source.place]
