import collections
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from query_generator import PLAIN, Query, generate, values, verdict

import shapefuse as sf

CASES = (Path(__file__).parents[1] / "cases" / "shape_queries.jsonl").read_text().splitlines()
TRUTH = {"true": True, "false": False, "unknown": None}


@pytest.fixture
def env():
    return sf.ShapeEnv()


def test_recorded_queries():
    provable = decided = 0
    for case in map(json.loads, CASES):
        answer = Query(case["symbols"], case["assume"], case["query"], []).decide()
        assert answer in (None, TRUTH[case["truth"]]), case
        provable += case["truth"] != "unknown"
        decided += answer is not None
    assert decided >= 0.97 * provable


def buildable(seeds, nonlinear):
    """Generated queries, but for the few in which a divisor cancels to 0."""
    for seed in seeds:
        query = generate(seed, nonlinear)
        try:
            env, names = query.declare()
            yield query, env, names, eval(query.text, names)
        except sf.ArgumentError as error:
            if "divides by zero" not in str(error):
                raise


@pytest.mark.parametrize("count", [500, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("nonlinear", "share"), [(False, 0.99), (True, 0.95)])
def test_generated_queries_agree_with_z3(count, nonlinear, share):
    tally = collections.Counter()
    for query, env, _, condition in buildable(range(count), nonlinear):
        answer, truth = env.decide(condition), verdict(query)
        assert answer is None or truth in (answer, "open"), query
        assert answer is None or (not answer) not in values(query.text, query.points), query
        tally["provable"] += isinstance(truth, bool)
        tally["decided"] += isinstance(truth, bool) and answer is not None
    assert tally["provable"] > count / 3
    assert tally["decided"] >= share * tally["provable"]


def test_normal_forms_and_their_text_keep_the_value():
    compared = 0
    for query, env, names, _ in buildable(range(1000, 1600), nonlinear=True):
        text = query.text.rsplit(" ", 2)[0]
        form, points = eval(text, names), query.points[:12]
        for point, expected, printed in zip(
            points, values(text, points), values(str(form), points), strict=True
        ):
            if expected is not None:
                assert env.evaluate(form, point) == printed == expected, (text, form, point)
                compared += 1
    assert compared > 5000


def test_a_hard_query_ends_unproved(env):
    a, b, c = (env.symbol(name, min=1) for name in "abc")
    assert env.decide(a**3 + b**3 == c**3) is None


def test_bounds_and_facts_fold(env):
    n, a = env.symbol("n", min=1, max=64), env.symbol("a")
    assert (n >= 1).literal == 1
    assert sf.sym_min(n, 64).is_same(n)
    assert str(sf.sym_min(a, n)) == "min(n, a)"
    env.check(a <= n)
    assert sf.sym_min(a, n).is_same(a)
    assert sf.sym_select(a > n, 1, 2).literal == 2


def test_a_backed_symbol_guards(env):
    n = env.symbol("n", hint=48)
    assert env.decide(n % 16 == 0) is None
    assert n % 16 == 0
    assert env.decide(n % 8 == 0) is True
    assert not env.guard(n > 100)
    assert env.decide(n <= 96) is True
    assert int(n + 1) == 49
    assert env.decide(n == 48) is True


def test_an_unbacked_symbol_never_guards(env):
    n, u = env.symbol("n", hint=4), env.symbol("u")
    env.suggest(u, 10)
    assert (n + u).hint is None
    with pytest.raises(sf.ShapeError, match="cannot tell whether u >= 5"):
        bool(u > 4)
    with pytest.raises(sf.ShapeError, match="unbacked"):
        int(u)
    assert (n > 2) | (u > 4)
    assert env.decide(n > 2) is True


def test_narrowing(env):
    n = env.symbol("n", hint=8)
    small = n * n <= 4096
    assert env.decide(small) is None
    env.narrow(n, max=64)
    assert env.decide(small) is True
    with pytest.raises(sf.ShapeError, match="given its hint"):
        env.narrow(n, min=9)


def test_a_false_check_is_refused_and_leaves_no_fact(env):
    n = env.symbol("n")
    env.check(n % 16 == 0)
    with pytest.raises(sf.ShapeError, match="odd rows: n % 2 == 1 is false"):
        env.check(n % 2 == 1, "odd rows")
    assert env.decide(n == 16) is None


def test_evaluate(env):
    n, d = env.symbol("n"), env.symbol("d", min=None)
    assert env.evaluate(sf.ceildiv(n, 8), {"n": 48}) == 6
    assert env.evaluate(sf.ceildiv(n, 8), {n: sys.maxsize}) == 2**60
    assert env.evaluate(n // d, {"n": np.int64(5), "d": -2}) == -3
    assert env.evaluate(n > 3, {"n": 5}) is True
    for expression, given, message in [
        (n + d, {"n": 1}, "symbol 'd' has no value"),
        (n // d, {"n": 1, "d": 0}, "divides by zero"),
        (n * n, {"n": 2**40}, "overflows"),
        (n, {"n": -1}, "'n' is -1, below its min 0"),
        (n, {"m": 1}, "no symbol named 'm'"),
    ]:
        with pytest.raises(sf.Error, match=message):
            env.evaluate(expression, given)


def test_a_negative_divisor_is_not_merged(env):
    n = env.symbol("n")
    assert env.evaluate(n // -2 // -3, {"n": 5}) == 1


def test_plain_ints():
    assert (sf.ceildiv(7, 2), sf.ceildiv(-7, 2), sf.ceildiv(7, -2)) == (4, -3, -3)
    assert (sf.sym_min(3, 1, 2), sf.sym_max(3, 5), sf.sym_select(False, 1, 2)) == (1, 5, 2)


def test_large_expressions(env):
    sizes = [env.symbol() for _ in range(600)]
    point = {size: i % 5 for i, size in enumerate(sizes)}
    assert env.evaluate(sum(sizes), point) == sum(point.values())
    product = 1
    for size in sizes[:15]:
        product *= size + 1
    assert env.evaluate(product, point) == 120**3
    assert env.decide(product >= 1) is True
    assert eval(str(product), PLAIN, {str(s): value for s, value in point.items()}) == 120**3


def test_nesting_has_a_limit(env):
    def nest(size, step):
        for _ in range(2000):
            size = size // step + step

    with pytest.raises(sf.LimitError, match="nests deeper"):
        nest(env.symbol("n"), env.symbol("d"))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda env, n: env.symbol("n"), sf.ArgumentError, "exists already"),
        (lambda env, n: env.symbol("a b"), sf.ArgumentError, "cannot name a symbol"),
        (lambda env, n: env.symbol("m", 5, 4), sf.ArgumentError, "min 5 above max 4"),
        (lambda env, n: env.symbol("m", max=4, hint=5), sf.ShapeError, "above its max 4"),
        (lambda env, n: n + sf.ShapeEnv().symbol(), sf.ArgumentError, "another ShapeEnv"),
        (lambda env, n: n % 0, sf.ArgumentError, "divides by zero"),
        (lambda env, n: n * 2**62 * 2, sf.LimitError, "overflows"),
        (lambda env, n: n + 2**63, sf.LimitError, "64 bits"),
        (lambda env, n: n + 0.5, TypeError, "unsupported operand"),
        (lambda env, n: n & 7, TypeError, "combine conditions"),
        (lambda env, n: env.decide("n > 0"), TypeError, "expected an int"),
    ],
)
def test_bad_input(env, action, error, message):
    n = env.symbol("n")
    with pytest.raises(error, match=message):
        action(env, n)
    assert str(n + 1) == "n + 1"
