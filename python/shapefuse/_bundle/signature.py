"""How a Python call maps to a program's flat arguments and results.

A bundle keeps this as JSON in its notes, so it is part of the stored format:
`{"python": 1, "parameters": [[name, tree], ...], "result": tree}`. A tree is one of

    ["array", position]                     the position is null for an argument that is not read
    ["int" | "float" | "bool", position]    a number; "scalar" for a result that is NumPy's
    ["divisor", position]                   a float argument that must not be 0
    ["is", value]                           a constant
    ["repr", text]                          a constant that JSON cannot hold
    ["tuple" | "list", [tree, ...]]
    ["dict" | "record" | "namedtuple", [[key, tree], ...]]
"""

import collections
import functools
import json
import numbers
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shapefuse import _C
from shapefuse._jit.core.pattern import parts_of

Tree = Sequence[Any]
VERSION = 1
_NUMBERS: dict[str, Any] = {"int": int, "float": float, "bool": bool}
_ABSENT = object()


class Record(dict[str, Any]):
    """Stands for a result whose class a bundle lacks. Its fields go by key, attribute or place."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        is_place = isinstance(key, int | slice)
        return tuple(self.values())[key] if is_place else super().__getitem__(key)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)


def assemble(tree: Tree, results: Sequence[Any]) -> Any:
    kind, content = tree
    if kind in ("is", "repr"):
        return content
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(assemble(each, results) for each in content)
    if kind in ("dict", "record", "namedtuple"):
        parts = {key: assemble(each, results) for key, each in content}
        if kind == "namedtuple":
            return _named_tuple(tuple(parts))(*parts.values())
        return parts if kind == "dict" else Record(parts)
    x = results[content]
    if kind == "array" or (kind == "scalar" and not hasattr(x, "__getitem__")):
        return x
    return x[()] if kind == "scalar" else _NUMBERS[kind](x)


def leaf_names(tree: Tree, name: str = "") -> Iterator[tuple[int, str]]:
    """Each array's or number's position, and the keys that lead to it."""
    kind, content = tree
    if isinstance(content, list):
        for key, each in enumerate(content) if kind in ("tuple", "list") else content:
            is_bare = not name and isinstance(key, str)
            yield from leaf_names(each, str(key) if is_bare else f"{name or 'output'}_{key}")
    elif kind not in ("is", "repr"):
        yield content, name


def _is_constant(tree: Tree) -> bool:
    kind, content = tree
    if kind in ("tuple", "list"):
        return all(map(_is_constant, content))
    return kind in ("is", "repr")


def _number(kind: str, x: Any, name: str) -> Any:
    if isinstance(x, numbers.Integral if kind == "int" else numbers.Real):
        number = operator.index(x) if kind == "int" else float(x)  # type: ignore[arg-type]
        if kind == "divisor" and not number:
            raise ZeroDivisionError(f"the function divides by '{name}', which is 0")
        if kind != "int" or abs(number) < 1 << 63:
            return number
    raise _C.DTypeError(
        f"'{name}' takes a 64-bit {'int' if kind == 'int' else 'float'}, but was given {x!r}."
    )


def _flatten(tree: Tree, x: Any, name: str, flat: list[Any]) -> None:
    kind, content = tree
    if x is _ABSENT:
        if not _is_constant(tree):
            raise _C.ArgumentError(f"the argument '{name}' is missing. Pass it.")
    elif kind in ("is", "repr"):
        is_alike = isinstance(x, type(content) | numbers.Real) and x == content
        if not (is_alike if kind == "is" else repr(x) == content):
            raise _C.ArgumentError(
                f"'{name}' was fixed at {content} by the export, but is {x!r}. Pass that value, "
                "or export again."
            )
    elif kind in ("array", "int", "float", "divisor"):
        if content is not None:
            flat[content] = x if kind == "array" else _number(kind, x, name)
    else:
        wanted = dict(enumerate(content) if kind in ("tuple", "list") else content)
        given = dict(x) if isinstance(x, Mapping) else parts_of(x)
        if given is not None and kind == "namedtuple" and isinstance(x, tuple | list):
            given = dict(zip([*wanted, *given], x, strict=False))
        if given is None or given.keys() != wanted.keys():
            raise _C.ArgumentError(f"'{name}' must be a {kind} with the entries {list(wanted)}.")
        for key, each in wanted.items():
            _flatten(each, given[key], f"{name}[{key!r}]", flat)


class Signature:
    def __init__(self, notes: str, names: list[str], result_count: int) -> None:
        """A bundle from C has no such notes, and takes its inputs as they are."""
        stored = json.loads(notes) if notes.startswith('{"python"') else None
        if stored and stored["python"] > VERSION:
            raise _C.ArgumentError(
                "the bundle's signature is a newer release's. Upgrade Shapefuse."
            )
        plain = [["array", position] for position in range(max(len(names), result_count))]
        results = plain[0] if result_count == 1 else ["tuple", plain[:result_count]]
        self.parameters = dict(stored["parameters"] if stored else zip(names, plain, strict=False))
        self.result: Tree = stored["result"] if stored else results
        self._count = len(names)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self.parameters, args, strict=False))
        if len(args) > len(given) or kwargs.keys() - (self.parameters.keys() - given.keys()):
            raise _C.ArgumentError(
                f"the bundle takes ({', '.join(self.parameters)}), but was given {len(args)} by "
                f"position and {list(kwargs) or 'none'} by name."
            )
        given.update(kwargs)
        flat = [None] * self._count
        for name, tree in self.parameters.items():
            _flatten(tree, given.get(name, _ABSENT), name, flat)
        return flat
