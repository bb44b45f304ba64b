"""Finding, on each call, the inputs that share memory where the function would notice."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shapefuse import _C
from shapefuse._dtypes import DTYPES


class Times(NamedTuple):
    """Steps of a function, counted from 1. An input that is never written has 0 for that."""

    first_write: int
    last_use: int


def is_hazard(a: Times, b: Times) -> bool:
    """Whether one is used after the other is written, so that it matters if they share memory."""
    return 0 < a.first_write < b.last_use or 0 < b.first_write < a.last_use


class _Addresses:
    """Shows NumPy where an array's elements lie. Nothing reads them."""

    def __init__(self, array: Any) -> None:
        code, _, sizes, strides, address = _C.describe_array(array)
        width = DTYPES[code].bytes
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "typestr": f"|V{width}",
            "shape": sizes,
            "strides": tuple(stride * width for stride in strides),
        }


def share_an_element(a: Any, b: Any) -> bool:
    return a is b or np.shares_memory(np.asarray(_Addresses(a)), np.asarray(_Addresses(b)))


def at_risk(times: Mapping[int, Times]) -> tuple[int, ...]:
    """The places of the inputs that could be part of a hazard."""
    start = min((each.first_write for each in times.values() if each.first_write), default=0)
    places = tuple(i for i, each in times.items() if each.first_write or 0 < start < each.last_use)
    return places if len(places) > 1 and max(times[i].last_use for i in places) > start else ()


def hazard_finder(times: Mapping[int, Times]) -> Callable[[Any], tuple[int, int] | None]:
    """A function from a call's tuple of inputs to the places of two that are a hazard."""
    places = at_risk(times)

    def find(arrays: tuple[Any, ...]) -> tuple[int, int] | None:
        for a, b in _C.overlaps(arrays, places) if places else ():
            if is_hazard(times[a], times[b]) and share_an_element(arrays[a], arrays[b]):
                return a, b
        return None

    return find
