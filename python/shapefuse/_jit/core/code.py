"""Whose code a file holds, which decides how closely a trace follows it."""

import enum
import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable
from types import TracebackType
from typing import Any


class Owner(enum.IntEnum):
    USER = 0  # which takes in every package that is not named here
    LIBRARY = 1  # its functions and classes are taken as fixed
    OPAQUE = 2  # not followed: like a function in C, it may read all of its arguments
    SILENT = 3  # not followed: no result depends on what it does


_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGES = ("shapefuse", "torch", "numpy", "scipy", "cupy", "jax", "jaxlib", "tqdm")
# Once Dynamo has run, it keeps a list of the modules that are made, for its own traces alone.
_MODULE_TAGGER = "torch._dynamo.mutation_guard"
# By module or package. The opaque ones fill caches, show progress, or lead to the tracer.
_OWNERS = {
    **dict.fromkeys(_PACKAGES, Owner.LIBRARY),
    **dict.fromkeys(
        ("shapefuse", "tqdm", "re", "enum", "typing", "numpy._core.getlimits"), Owner.OPAQUE
    ),
    **dict.fromkeys(("torch.overrides", "torch.nn.functional", "torch._ops"), Owner.OPAQUE),
    **dict.fromkeys(("torch._tensor", "torch._jit_internal", "torch.functional"), Owner.OPAQUE),
    **dict.fromkeys(("logging", "warnings", "_py_warnings", "traceback", "pdb"), Owner.SILENT),
    **dict.fromkeys(("importlib", "zipimport", "abc", "inspect", "linecache"), Owner.SILENT),
    "torch.fx.experimental.sym_node": Owner.OPAQUE,
    _MODULE_TAGGER: Owner.SILENT,
    "importlib.resources": Owner.LIBRARY,
    "torch.nn.modules.transformer": Owner.USER,  # it branches on data unless it gets stand-ins
}
_WITH_EFFECTS = (
    *("logging", "warnings", "_py_warnings", "traceback", "pdb", "tqdm"),
    *("torch._dynamo", "torch.distributed.", "torch.nn.parallel", "torch.autograd.profiler"),
)


def _library_module(path: str) -> str | None:
    if path.startswith("<frozen "):
        return path[len("<frozen ") : -1]
    roots = [_STANDARD] if "-packages" not in path[len(_STANDARD) :] else []
    tops = dict.fromkeys(roots, "")
    for name in _PACKAGES:
        for folder in getattr(sys.modules.get(name), "__path__", ()):
            tops[os.path.join(folder, "")] = f"{name}."
    for folder, prefix in tops.items():
        if path.startswith(folder):
            return prefix + os.path.splitext(path[len(folder) :])[0].replace(os.sep, ".")
    return None


@functools.cache
def owner_of(path: str) -> Owner:
    name = _library_module(path)
    if name is None:
        return Owner.USER
    while name and name not in _OWNERS:
        name = name.rpartition(".")[0]
    return _OWNERS.get(name, Owner.LIBRARY)


@functools.cache
def has_effects(path: str) -> bool:
    """Whether it is code that reports, speaks to Dynamo, or works with other processes."""
    name = _library_module(path) or ""
    return name.startswith(_WITH_EFFECTS) and name != _MODULE_TAGGER


def is_users_namespace(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that is no library's."""
    path, name = namespace.get("__file__"), namespace.get("__name__")
    if isinstance(path, str):
        return owner_of(path) is Owner.USER
    top = str(name).partition(".")[0]
    return top not in _PACKAGES and top not in sys.stdlib_module_names


def is_immutable_class(kind: type) -> bool:
    return bool(kind.__flags__ & (1 << 8))


def is_users_class(kind: type) -> bool:
    name = vars(kind).get("__module__")
    if is_immutable_class(kind) or not isinstance(name, str):
        return False
    module = sys.modules.get(name)
    return is_users_namespace({"__name__": name} if module is None else vars(module))


def followed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the user's code from the tracer's, which is not followed, so that it is."""
    return function(*args, **kwargs)


def users_line(traceback: TracebackType | None) -> str:
    """The innermost line of a traceback that is not a library's, to follow a message."""
    said = ""
    while traceback is not None:
        path, number = traceback.tb_frame.f_code.co_filename, traceback.tb_lineno
        if owner_of(path) is Owner.USER:
            said = (
                f'\n  File "{path}", line {number}\n    {linecache.getline(path, number).strip()}'
            )
        traceback = traceback.tb_next
    return said.rstrip()
