"""Programs modelled on public reports of compilers that silently differ from eager."""

import pytest
import torch
from reported_faults import CHECKS, FRONTS

import shapefuse as sf


def parameters():
    for function, fronts, may_refuse, needs_gpu in CHECKS:
        for front in fronts:
            target = "cuda" if needs_gpu else "cpu"
            name = f"{function.__name__}-{front}-{target}"
            yield pytest.param(function, front, may_refuse, target, id=name)


@pytest.mark.parametrize(
    ("function", "front", "may_refuse", "target"), list(parameters()), indirect=["target"]
)
def test_reported_fault(function, front, may_refuse, target):
    torch.compiler.reset()
    try:
        function(FRONTS[front])
    except Exception as error:
        if not (may_refuse and isinstance(getattr(error, "inner_exception", error), sf.Error)):
            raise
