"""PyTorch's own samples of its operators, under both front ends. See the `opinfo` package.

The whole comparison is slow; every run takes a seeded few of each aspect.
"""

import functools
import random

import pytest
import torch
from against_eager import assert_same, with_gradients
from opinfo.aspects import ASPECTS
from opinfo.comparison import FRONTS, cases, run
from opinfo.samples import operators

from shapefuse._torch.stand_ins import STAND_INS

SHARES = 64


@pytest.mark.parametrize("aspect", [aspect.__name__ for aspect in ASPECTS])
@pytest.mark.parametrize("front", FRONTS)
def test_a_few_operators(front, aspect, target, device):
    chosen = [case for case in cases(front) if case.aspect == aspect]
    random.Random(target).shuffle(chosen)
    compared = 0
    while compared < (4 if aspect == "values" else 1):
        count, failures = run(chosen.pop(), device, most=1)
        assert not failures, failures[0]
        compared += count


def test_stand_ins_equal_what_they_replace():
    compared = set()
    for op in operators().values():
        for dtype in (torch.float32, torch.int64):
            if op.op not in STAND_INS or op.name == "empty" or dtype not in op.dtypes:
                continue
            differentiates = op.supports_autograd and dtype.is_floating_point
            for sample in op.sample_inputs_func(op, "cpu", dtype, differentiates):
                given = [sample.input, *sample.args]
                got, want = (
                    with_gradients(functools.partial(fn, **sample.kwargs), given)
                    for fn in (STAND_INS[op.op], op.op)
                )
                assert_same(got, want, strides=False)
                compared.add(op.name)
    assert len(compared) >= 8


@pytest.mark.slow
@pytest.mark.parametrize("target", ["interpreter", "cuda"], indirect=True)
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("front", FRONTS)
def test_every_operator(front, share, target, device):
    names = list(operators())[share::SHARES]
    outcomes = [run(case, device) for case in cases(front) if case.operator in names]
    failures = [failure for _, failed in outcomes for failure in failed]
    assert not failures, "\n".join(failures)
    assert sum(count for count, _ in outcomes) > 20
