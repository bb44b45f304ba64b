import itertools
import json
import math
from pathlib import Path

import pytest

import shapefuse as sf

CASES = (Path(__file__).parents[1] / "cases" / "padding.jsonl").read_text().splitlines()


def dense_strides(sizes, order):
    """Strides that lay the axes out in `order`, innermost first."""
    strides = [None] * len(sizes)
    for position, axis in enumerate(order):
        strides[axis] = math.prod(sizes[inner] for inner in order[:position])
    return strides


@pytest.mark.parametrize("backed", [True, False])
def test_gives_inductors_answers(backed):
    for case in map(json.loads, CASES):
        env = sf.ShapeEnv()
        sizes, strides = list(case["size"]), case["stride"]
        symbols = {}
        for axis in case["dynamic_dims"]:
            name = f"d{axis}"
            sizes[axis] = symbols[name] = env.symbol(name, hint=sizes[axis] if backed else None)
        if symbols:
            order = sorted(range(len(sizes)), key=lambda i: (strides[i], case["size"][i]))
            strides = dense_strides(sizes, order)
        padded = sf.padded_strides(
            sizes,
            strides,
            case["itemsize"],
            padding_alignment_bytes=case["alignment_bytes"],
            padding_stride_threshold=case["threshold"],
            pad_dynamic_shapes=case["pad_dynamic_shapes"],
            pad_channels_last=case["pad_channels_last"],
        )
        values = {f"d{axis}": case["size"][axis] for axis in case["dynamic_dims"]}
        assert [env.evaluate(stride, values) for stride in padded] == case["expected_stride"], case
        for stride, text in zip(padded, case.get("symbolic_stride", []), strict=False):
            assert env.decide(stride == eval(text, dict(symbols))), case


def test_outer_strides_reuse_one_ceildiv():
    env = sf.ShapeEnv()
    a, b, c = (env.symbol(name) for name in "abc")
    options = {"pad_dynamic_shapes": True, "padding_alignment_bytes": 32}
    padded = sf.padded_strides((a, b, c), (b * c, c, 1), 4, **options)
    assert str(padded) == "(8*b*ceildiv(c, 8), 8*ceildiv(c, 8), 1)"


def test_auto_gives_each_call_its_static_answer():
    env = sf.ShapeEnv()
    a, b, c = (env.symbol(name, min=1) for name in "abc")
    padded = sf.padded_strides((a, b, c), (b * c, c, 1), 2, pad_dynamic_shapes="auto")
    for rows, width in itertools.product([1, 3, 341, 342, 5000], [1, 3, 1023, 1024, 1025, 4097]):
        static = sf.padded_strides((2, rows, width), (rows * width, width, 1), 2)
        assert tuple(env.evaluate(s, {"b": rows, "c": width}) for s in padded) == static


@pytest.mark.parametrize("hint", [0, 1])
def test_a_small_hint_keeps_the_order_of_the_axes(hint):
    env = sf.ShapeEnv()
    a, b = env.symbol("a", hint=hint), env.symbol("b", hint=hint)
    assert str(sf.padded_strides((a, b), (1, a), 4, pad_dynamic_shapes=True)) == (
        "(1, 32*ceildiv(a, 32))"
    )


@pytest.mark.parametrize(
    ("sizes", "strides", "options", "expected"),
    [
        ((100, 3), (3, 1), {"pad_dynamic_shapes": True}, (3, 1)),
        ((4, 3, 1025), (1025, 0, 1), {}, (1056, 0, 1)),
        ((4, 0, 1025), (1025, 1025, 1), {}, (1025, 1025, 1)),
        ((4, 1025), (1025, 1), {"padding_alignment_bytes": 2}, (1025, 1)),
        ((4, 1025), (1025, 1), {"comprehensive_padding": False}, (1025, 1)),
        ((), (), {}, ()),
    ],
)
def test_edge_layouts(sizes, strides, options, expected):
    assert sf.padded_strides(sizes, strides, 4, **options) == expected


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (((2, 3), (1,), 4), {}, "differ in length"),
        (((2, -3), (3, 1), 4), {}, "axis 1 has size -3"),
        (((2, 3), (3, 1), 0), {}, "itemsize is 0"),
        (((1,) * 17, (1,) * 17, 4), {}, "rank 17"),
        (((2, 2**62 + 1, 5), (4, 2, 1), 4), {}, "overflows"),
        (((2, 3), (3, 1), 4), {"pad_dynamic": True}, "unknown option 'pad_dynamic'"),
        (((2, 3), (3, 1), 4), {"pad_dynamic_shapes": "yes"}, "True, False or 'auto'"),
        (((2, 3), (3, 1), 4), {"padding_alignment_bytes": 0}, "an int above 0"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(sf.Error, match=message):
        sf.padded_strides(*arguments, **options)
