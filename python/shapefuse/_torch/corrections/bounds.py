"""The bounds of marked axes, which PyTorch's own marks cannot carry."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch.fx import GraphModule

from shapefuse import _C
from shapefuse._marks import MARKED, Mark, broken_mark
from shapefuse._torch import patches, wrappers


def _guard_real_size(source: Any, axis: int, mark: Mark) -> None:
    """An unbacked size takes no guards, yet a call beyond these bounds may have wider ones."""

    def within_bounds(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda x: mark.allows(x.shape[axis]),
            [f"axis {axis} of {source.name} is within min={mark.min}, max={mark.max}"],
            guard.user_stack,
        )

    install_guard(source.make_guard(within_bounds))


def _with_bounds(wrap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wrap)
    def wrap_to_fake(real: Any, *args: Any, **kwargs: Any) -> Any:
        fake = wrap(real, *args, **kwargs)
        marks = MARKED.get(id(real), {})
        for axis, mark in marks.items() if marks and wrappers.is_tracing_for_us() else ():
            size = fake.shape[axis]
            if isinstance(size, int) or not mark.allows(real.shape[axis]):
                continue
            if mark.min is not None:
                torch._check(size >= mark.min)
            if mark.max is not None:
                torch._check(size <= mark.max)
            if size.node.hint is None and (mark.min or mark.max is not None):
                _guard_real_size(kwargs["source"], axis, mark)
        return fake

    return wrap_to_fake


def tell_the_tracer() -> None:
    patches.install("torch._dynamo.variables.builder:wrap_to_fake_tensor_and_record", _with_bounds)


def _traced_marks(fake: torch.Tensor) -> Iterator[tuple[int, Mark]]:
    """What the program's own checks allow of each unbacked axis."""
    for axis, size in enumerate(fake.shape):
        if isinstance(size, torch.SymInt) and size.node.hint is None:
            bounds = size.node.shape_env.bound_sympy(size.node._expr)
            ends = (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
            yield axis, Mark("unbacked", *ends)


def check_traced_call(module: GraphModule, inputs: Sequence[Any]) -> None:
    """The tracer never looks at the real size of an unbacked axis, and fails with an internal
    error if the very call that it traced breaks a bound."""
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        fake = node.meta.get("example_value")
        if not isinstance(fake, torch.Tensor) or not isinstance(given, torch.Tensor):
            continue
        name = re.sub(r"^[Ll]_|_$", "", node.name)
        marks = MARKED.get(id(given), {}).items()
        if fault := broken_mark((name, axis, given.shape[axis], mark) for axis, mark in marks):
            raise _C.ShapeError(fault)
        for axis, mark in _traced_marks(fake):
            size = given.shape[axis]
            if isinstance(size, int) and not mark.allows(size):
                side = f"least {mark.min}" if size < (mark.min or 0) else f"most {mark.max}"
                raise _C.ShapeError(
                    f"input '{name}' has size {size} on axis {axis}, but its marks and checks "
                    f"allow at {side}. Pass a size within the bound, or change the bound."
                )
