"""The faults that users of fusion compilers have met, under sf.compile."""

import pytest
from against_eager import assert_same, fresh_compiler  # noqa: F401
from field_cases import ATOL, CASES, RTOL

import shapefuse as sf


def parameters():
    for kind, build in CASES:
        marks = [pytest.mark.slow] if kind == "index-width" else []
        yield pytest.param(kind, build, id=kind, marks=marks)


@pytest.mark.parametrize(("kind", "build"), list(parameters()))
def test_field_case(kind, build, target, device):
    (fn, calls), (_, our_calls) = build(device), build(device)
    fast = sf.compile(fn, fullgraph=True)
    for args, our_args in zip(calls, our_calls, strict=True):
        assert_same(fast(*our_args), fn(*args), (RTOL, ATOL))
        assert_same(our_args, args, (RTOL, ATOL))
    assert sf.stats()["fallbacks"] == {}
    if kind == "recompile":
        assert sf.stats()["traces"] <= 2
