"""SHAPEFUSE_LOG=ir."""

import re

import numpy as np

import shapefuse as sf


def logged(monkeypatch, capfd, topics):
    monkeypatch.delenv("SHAPEFUSE_TARGET", raising=False)
    monkeypatch.setenv("SHAPEFUSE_LOG", topics)
    sf.jit(lambda x: np.exp(x - x.max(-1, keepdims=True)).sum(-1))(np.ones((3, 40), np.float32))
    return capfd.readouterr().err


def test_each_stage_is_printed_in_turn(monkeypatch, capfd):
    _, graph, plan, schedule, loops = logged(monkeypatch, capfd, "ir").split("shapefuse ir: ")
    assert graph.startswith("graph\nshapefuse ")
    assert "= max(x, [1])" in graph
    assert "kept [i0], reduced [i1]" in plan
    assert re.search(r"t2: f32\[i0\] = reduce maximum\(t1\) over reduced by r1", plan)
    assert "one-pass softmax tuple(f32 identity(maximum), f32 identity(add)) of (t1)" in plan
    assert schedule.startswith("schedule of max_sub_exp_sum, by the scheduler rows")
    assert re.search(r"\n  block a0\n    serial a\d\n      vector a\d\n +stage 0: reduce", schedule)
    assert loops.startswith("loop IR of max_sub_exp_sum")
    assert re.search(r"\n    v\d+: f32x\d+ = exp\(v\d+\)", loops)


def test_all_leaves_the_ir_out(monkeypatch, capfd):
    text = logged(monkeypatch, capfd, "all")
    assert "shapefuse build: " in text
    assert "shapefuse ir: " not in text
