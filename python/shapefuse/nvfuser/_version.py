"""The release of nvFuser whose API this is."""

import re
from collections.abc import Callable
from typing import Any


def _numbers(version: object) -> tuple[int, ...]:
    numbers = [int(part) for part in re.findall(r"\d+", str(version).partition("+")[0])]
    return (*numbers, *[0] * (3 - len(numbers)))


def _comparison(name: str) -> Callable[[Any, object], bool]:
    return lambda self, other: getattr(_numbers(self), name)(_numbers(other))


class Version(str):
    """Compares by its numbers, with other versions and with strings."""

    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("__lt__", "__le__", "__gt__", "__ge__"))  # type: ignore[assignment]


def version() -> Version:
    """Programs test this to learn which calls exist, so it is nvFuser's number, not Shapefuse's."""
    return Version("0.2.36")
