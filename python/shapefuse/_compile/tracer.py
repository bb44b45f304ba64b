"""Driving PyTorch's tracer for `sf.compile`: a version for each set of marks."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import eval_frame
from torch._dynamo.exc import BackendCompilerFailed

from shapefuse import _C
from shapefuse._arguments import positional_names
from shapefuse._compile.direct import Direct
from shapefuse._marks import MARKED, Mark, broken_mark
from shapefuse._padding import check_options
from shapefuse._torch.backend import backend
from shapefuse._torch.frames import FrameTracer, is_misled
from shapefuse._torch.rehearsal import rehearsable, rehearsing

Path = tuple[Any, ...]  # a position or keyword, then a key for each container on the way
Marks = tuple[tuple[Path, int, Mark], ...]  # an argument, an axis and its mark


class _Backend:
    """PyTorch reuses traced code only under the same back end object."""

    def __init__(self, options: Mapping[str, Any], programs: list[_C.Program]) -> None:
        self.__name__, self.compiler_fn = "shapefuse", backend  # as on torch.compile's wrapper
        self.kwargs, self._programs = {"options": options}, programs

    def __call__(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if is_misled(module.graph):
            return module.forward
        wrap = rehearsable(module.graph)
        options, note = self.kwargs["options"], self._programs.append
        return wrap(backend(module, inputs, options=options, note_program=note))


def _marks_in(held: Any, path: Path) -> Iterator[tuple[Path, int, Mark]]:
    if id(held) in MARKED:
        for axis, mark in sorted(MARKED[id(held)].items()):
            yield path, axis, mark
    elif isinstance(held, list | tuple | dict):
        for key, item in held.items() if isinstance(held, dict) else enumerate(held):
            yield from _marks_in(item, (*path, key))


def _argument(path: Path, args: Any, kwargs: Any) -> Any:
    held = args if isinstance(path[0], int) else kwargs
    for key in path:
        held = held[key]
    return held


def _with_bounds(model: Callable[..., Any], marks: Marks) -> Callable[..., Any]:
    """The model, after checks from which the tracer learns the bounds."""

    @torch.compiler.assume_constant_result  # or these ints would be symbols themselves
    def bounds() -> tuple[Any, ...]:
        return tuple((path, axis, mark.min, mark.max) for path, axis, mark in marks)

    def bounded(*args: Any, **kwargs: Any) -> Any:
        for path, axis, low, high in bounds():
            size = _argument(path, args, kwargs).shape[axis]
            if low is not None:
                torch._check(size >= low)
            if high is not None:
                torch._check(size <= high)
        return model(*args, **kwargs)

    # Traces are kept, and counted, on the code object. This gives each version its own.
    return types.FunctionType(bounded.__code__.replace(), globals(), closure=bounded.__closure__)


class _Versions:
    """The compiled forms of one model."""

    def __init__(self, model: Any, compile: Callable[[Any], Any]) -> None:
        self._model, self._compile = model, compile
        self._positional_names = positional_names(model)
        self.marked: dict[Marks, Callable[..., Any]] = {}

    def _name(self, path: Path) -> str:
        first, names = path[0], self._positional_names
        if isinstance(first, int):
            first = names[first] if first < len(names) else f"args[{first}]"
        return first + "".join(f"[{key!r}]" for key in path[1:])

    def _fault(self, marks: Marks, args: Any, kwargs: Any) -> str | None:
        return broken_mark(
            (self._name(path), axis, _argument(path, args, kwargs).shape[axis], mark)
            for path, axis, mark in marks
        )

    def choose(self, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """The version for the call's marks. A call with none takes any whose bounds it meets."""
        marks = (*_marks_in(args, ()), *_marks_in(kwargs, ()))
        if marks:
            if fault := self._fault(marks, args, kwargs):
                raise _C.ShapeError(fault)
            marks = tuple((at, axis, mark._replace(hint_override=None)) for at, axis, mark in marks)
            if marks not in self.marked:
                self.marked[marks] = self._compile(_with_bounds(self._model, marks))
            return self.marked[marks]
        for marks, version in reversed(list(self.marked.items())):
            with contextlib.suppress(LookupError, TypeError, AttributeError):  # other arguments
                if not self._fault(marks, args, kwargs):
                    return version
        return None


class _Module(eval_frame.OptimizedModule):
    def __reduce__(self) -> Any:
        """A copy is compiled afresh."""
        return compile_model, (self._orig_mod, *self.forward.settings)  # type: ignore[attr-defined]

    def precompile(self, /, *args: Any, **kwargs: Any) -> None:
        self.forward.precompile(*args, **kwargs)  # type: ignore[attr-defined]


def _only_infers() -> bool:
    """And whether the user has left Dynamo to itself."""
    is_steered = eval_frame._stance.stance != "default" or torch._dynamo.config.disable
    return not (torch.is_grad_enabled() or is_steered)


def compile_model(model: Any, fullgraph: bool, options: Mapping[str, Any]) -> Any:
    check_options(options)

    programs: list[_C.Program] = []

    def compile(function: Any) -> Any:
        compiler = _Backend(options, programs)
        context: Any = torch._dynamo.optimize(compiler, nopython=fullgraph, dynamic=True)
        if hasattr(context, "callback"):  # unless the tracer has been switched off
            context.callback = FrameTracer(context.callback)
        return context(function)

    compiled, versions = compile(model), _Versions(model, compile)
    is_module = isinstance(compiled, torch.nn.Module) and compiled is not model
    unmarked = compiled.forward if is_module else compiled

    def through_dynamo(*args: Any, **kwargs: Any) -> Any:
        version = versions.choose(args, kwargs) if MARKED or versions.marked else None
        try:
            return (version or unmarked)(*args, **kwargs)
        except BackendCompilerFailed as failure:
            if isinstance(failure.inner_exception, _C.Error):
                raise failure.inner_exception from None
            raise

    direct = Direct(model, options, through_dynamo, refuses_effects=True)

    @functools.wraps(model.forward if is_module else model, updated=())
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return model(*args, **kwargs)
        return (direct if is_module and _only_infers() else through_dynamo)(*args, **kwargs)

    def precompile(*args: Any, **kwargs: Any) -> None:
        """Traces for these arguments, and builds every kernel that their marks' bounds allow."""
        if not (is_module and _only_infers() and direct.precompiles(*args, **kwargs)):
            with rehearsing():
                through_dynamo(*args, **kwargs)
            while programs:
                programs.pop().precompile()

    vars(dispatch).update(precompile=precompile, settings=(fullgraph, options))
    if not is_module:
        return dispatch
    compiled.__class__, compiled.forward = _Module, dispatch
    return compiled
