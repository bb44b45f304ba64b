"""What a function's code can read, and whose code it is."""

import dis
import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import CodeType, TracebackType
from typing import NamedTuple

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_FOUNDATIONS = ("shapefuse", "numpy", "scipy", "cupy", "jax", "jaxlib")


def _is_within(path: str, packages: Iterable[str]) -> bool:
    folders = (getattr(sys.modules.get(name), "__path__", ()) for name in packages)
    return any(path.startswith(os.path.join(each, "")) for listed in folders for each in listed)


def is_foundation(path: str) -> bool:
    """Whether a file belongs to Python, Shapefuse or a library like NumPy."""
    standard = path.startswith(_STANDARD) and "-packages" not in path[len(_STANDARD) :]
    return standard or path.startswith("<frozen") or _is_within(path, _FOUNDATIONS)


def is_library(path: str) -> bool:
    """Whether it belongs to one of those or to PyTorch. Their globals are not the user's state."""
    return _is_within(path, ["torch"]) or is_foundation(path)


def file_of(module_name: str) -> str:
    """Modules that are built in count as standard."""
    module = sys.modules.get(module_name)
    is_built_in = module_name in sys.builtin_module_names
    return _STANDARD if is_built_in else getattr(module, "__dict__", {}).get("__file__") or ""


class Reads(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType, with_globals: bool) -> Reads:
    """The names in some code and in the functions within it. A string may name an attribute."""
    listed = dis.get_instructions(code) if with_globals else ()
    found = [each.argval for each in listed if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    attributes = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = reads(constant, with_globals)
            found += inner.globals
            attributes |= inner.attributes
        elif isinstance(constant, str) and constant.isidentifier():
            attributes.add(constant)
    return Reads(tuple(dict.fromkeys(found)), frozenset(attributes))


def users_line(traceback: TracebackType | None) -> str:
    """The innermost line of a traceback that is not a library's, to follow a message."""
    said = ""
    while traceback is not None:
        path, number = traceback.tb_frame.f_code.co_filename, traceback.tb_lineno
        if not is_library(path):
            said = (
                f'\n  File "{path}", line {number}\n    {linecache.getline(path, number).strip()}'
            )
        traceback = traceback.tb_next
    return said.rstrip()
