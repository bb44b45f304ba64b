"""What an sf.jit function reads besides its arguments. None of it needs PyTorch."""

import abc
import argparse
import array
import collections
import concurrent.futures
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import datetime
import decimal
import dis
import enum
import fractions
import functools
import io
import itertools
import json
import logging
import math
import operator
import os
import pathlib
import queue
import random
import re
import secrets
import sys
import threading
import time
import types
import typing
import uuid
import warnings
import weakref

import numpy as np
import pytest

import shapefuse as sf
from shapefuse._jit.capture.bytecode import stack_depths

pytestmark = [
    pytest.mark.usefixtures("target"),
    pytest.mark.parametrize("target", ["interpreter"], indirect=True),
]
X = np.arange(1.0, 4.0)
SCALE = 1.0
TABLE = np.arange(3.0)


@pytest.fixture(autouse=True)
def _fresh():
    sf.reset_stats()
    with warnings.catch_warnings(action="error"):
        yield


def traces():
    return sf.stats()["traces"]


class Plain:
    scale = 1.0

    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("scale",)


class Computed(Plain):
    @property
    def double(self):
        return self.inner["scale"] * 2

    def __array__(self, dtype=None, copy=None):
        return self.inner

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self.inner[name.removeprefix("get_")]

    def __getitem__(self, key):
        return self.inner[key]


class Intercepted(Plain):
    def __getattribute__(self, name):
        return super().__getattribute__(name.lower())


def made(kind, **attributes):
    x = kind()
    for name, value in attributes.items():
        setattr(x, name, value)
    return x


def item(key, value=2.0):
    return lambda s: operator.setitem(s, key, value)


def attribute(name="scale", value=2.0):
    return lambda s: setattr(s, name, value)


def matched(s):
    match s:
        case {"scale": scale} | Plain(scale=scale) | [scale, *_]:
            return scale


def subclass():
    return type("Sub", (type("Base", (), {"scale": 1.0}),), {})


def proxied():
    inner = {"scale": 1.0}
    return types.MappingProxyType(inner), inner


def referred(refer):
    return lambda: (refer(target := Plain(scale=1.0)), target)


def inherited():
    class Base:
        def scale(self):
            return 1.0

    class Derived(Base):
        def scale(self):
            return super().scale() + 1

    return Derived()


@typing.runtime_checkable
class HasOther(typing.Protocol):
    other: float


def enclosed():
    scale = 1.0
    return lambda: (lambda: scale)()


def second(change):
    return lambda s: change(s[1])


# How to make the state, read a number from it, and change that number.
CHANGES = {
    "UserDict": (lambda: collections.UserDict(a=1.0), lambda s: s["a"], item("a")),
    "UserList": (lambda: collections.UserList([1.0]), sum, lambda s: s.append(2.0)),
    "ChainMap": (lambda: collections.ChainMap({}, {"a": 1.0}), lambda s: s["a"], item("a")),
    "mappingproxy": (proxied, lambda s: s[0]["scale"], second(item("scale"))),
    "mappingproxy.get": (proxied, lambda s: s[0].get("new", 0), second(item("new"))),
    "defaultdict": (lambda: collections.defaultdict(int, a=1), lambda s: s["a"], item("a")),
    "Counter": (collections.Counter, lambda s: s["a"], item("a")),
    "absent key": (dict, lambda s: s.get("a", 1.0), item("a")),
    "in": (dict, lambda s: "a" in s, item("a")),
    "truth": (list, lambda s: 2 if s else 1, lambda s: s.append(0)),
    "order": (
        lambda: collections.OrderedDict(a=1, b=2),
        lambda s: next(iter(s.values())),
        lambda s: s.move_to_end("a"),
    ),
    "view": (lambda: ((d := {"a": 1.0}).values(), d), lambda s: sum(s[0]), second(item("a"))),
    "keywords": (lambda: {"a": 1.0}, lambda s: (lambda a: a)(**s), item("a")),
    "set": (set, lambda s: 3 in s, lambda s: s.add(3)),
    "deque": (lambda: collections.deque([1.0], 1), lambda s: s[-1], lambda s: s.append(2.0)),
    "slice": (lambda: [1.0, 1.0], lambda s: sum(s[1:]), item(1)),
    "sign of zero": (lambda: [0.0] * 20, lambda s: math.copysign(1, s[9]), item(9, -0.0)),
    "nested": (
        lambda: [[1.0]],
        lambda s: np.array(s).item(),
        lambda s: s[0].insert(0, s[0].pop() + 1),
    ),
    "text": (lambda: {"a": [1]}, lambda s: len(f"{s}"), lambda s: s["a"].append(1)),
    "json": (lambda: {"a": [1]}, lambda s: len(json.dumps(s)), lambda s: s["a"].append(1)),
    "deepcopy": (lambda: Plain(scale=1.0), lambda s: copy.deepcopy(s).scale, attribute()),
    "equality": (lambda: [1], lambda s: s == [1], item(0)),
    "match mapping": (lambda: {"scale": 1.0}, matched, item("scale")),
    "match class": (Plain, matched, attribute()),
    "match sequence": (lambda: [1.0], matched, item(0)),
    "bytearray": (lambda: bytearray(1), lambda s: s[0], item(0, 2)),
    "array": (lambda: array.array("d", [1]), sum, item(0)),
    "ctypes": (lambda: ctypes.c_double(1), lambda s: s.value, attribute("value")),
    "masked": (lambda: np.ma.array([1.0, 2.0]), lambda s: s.sum(), item(0, np.ma.masked)),
    "names": (lambda: np.array(["a"]), lambda s: s[0] == "a", item(0, "b")),
    "arrays in a view": (
        lambda: {"a": np.ones(3)},
        lambda s: sum(s.values()),
        lambda s: s["a"].fill(2),
    ),
    "arrays mapped": (lambda: [np.ones(3)], lambda s: next(map(np.exp, s)), lambda s: s[0].fill(2)),
    "__array__": (
        lambda: Computed(inner=np.ones(3)),
        lambda s: X * s + np.asarray(s),
        lambda s: s.inner.fill(2),
    ),
    "shadowed": (Plain, lambda s: s.scale, attribute()),
    "slots": (lambda: made(Slotted, scale=1.0), lambda s: s.scale, attribute()),
    "empty slot": (Slotted, lambda s: hasattr(s, "scale"), attribute()),
    "namespace": (lambda: argparse.Namespace(scale=1.0), lambda s: s.scale, attribute()),
    "computed name": (Plain, lambda s: getattr(s, "SCALE".lower()), attribute()),
    "absent name": (Plain, lambda s: getattr(s, "other", 1.0), attribute("other")),
    "vars": (lambda: Plain(scale=1.0), lambda s: sum(vars(s).values()), attribute("other")),
    "attrgetter": (Plain, operator.attrgetter("scale"), attribute()),
    "sort key": (
        lambda: [Plain(scale=1.0, n=1), Plain(scale=1.5, n=2)],
        lambda s: max(s, key=operator.attrgetter("scale")).n,
        lambda s: attribute()(s[0]),
    ),
    "property": (
        lambda: Computed(inner={"scale": 1.0}),
        lambda s: s.double,
        lambda s: s.inner.update(scale=2.0),
    ),
    "__getattr__": (
        lambda: Computed(inner={"scale": 1.0}),
        lambda s: s.get_scale + s["scale"],
        lambda s: s.inner.update(scale=2.0),
    ),
    "__getattribute__": (Intercepted, lambda s: s.SCALE, attribute()),
    "class": (subclass, lambda s: s.scale, attribute()),
    "base class": (subclass, lambda s: s().scale, lambda s: attribute()(s.__base__)),
    "type()": (lambda: subclass()(), lambda s: type(s).scale, lambda s: attribute()(type(s))),
    "method": (inherited, lambda s: s.scale(), lambda s: attribute(value=lambda _: 5)(type(s))),
    "super": (
        inherited,
        lambda s: s.scale(),
        lambda s: attribute(value=lambda _: 5)(type(s).__base__),
    ),
    "special method": (
        lambda: type("Sized", (), {"__len__": lambda _: 1})(),
        len,
        lambda s: attribute("__len__", lambda _: 5)(type(s)),
    ),
    "function's attribute": (lambda: made(enclosed, scale=1.0), lambda s: s.scale, attribute()),
    "function's code": (
        lambda: lambda: 1,
        lambda s: s(),
        attribute("__code__", (lambda: 2).__code__),
    ),
    "defaults": (lambda: lambda a=1: a, lambda s: s(), attribute("__defaults__", (2,))),
    "cell": (enclosed, lambda s: s(), lambda s: attribute("cell_contents")(s.__closure__[0])),
    "function in a dict": (
        lambda: collections.UserDict(f=enclosed()),
        lambda s: s["f"](),
        lambda s: attribute("cell_contents")(s["f"].__closure__[0]),
    ),
    "partial": (
        lambda: functools.partial(lambda a: a, a=1),
        lambda s: s(),
        lambda s: s.keywords.update(a=2),
    ),
    "module": (
        lambda: made(lambda: types.ModuleType("m"), scale=1.0),
        lambda s: s.scale,
        attribute(),
    ),
    "cache": (lambda: functools.cache(Plain), lambda s: s().scale, lambda s: attribute()(s())),
    "cache cleared": (
        lambda: functools.cache(functools.partial(next, itertools.count())),
        lambda s: s(),
        lambda s: s.cache_clear(),
    ),
    "thread-local": (lambda: made(threading.local, scale=1.0), lambda s: s.scale, attribute()),
    "context": (lambda: contextvars.ContextVar("v"), lambda s: s.get(1.0), lambda s: s.set(2.0)),
    "weakref": (referred(weakref.ref), lambda s: s[0]().scale, second(attribute())),
    "weak proxy": (referred(weakref.proxy), lambda s: s[0].scale, second(attribute())),
    "enum's value": (
        lambda: enum.Enum("Sizes", {"SMALL": [1.0]}),
        lambda s: s.SMALL.value[0],
        lambda s: item(0)(s.SMALL.value),
    ),
    "enum's attribute": (
        lambda: made(lambda: enum.Enum("Sizes", "SMALL").SMALL, scale=1.0),
        lambda s: s.scale,
        attribute(),
    ),
    "number's attribute": (
        lambda: made(type("Count", (int,), {}), scale=1.0),
        lambda s: s + s.scale,
        attribute(),
    ),
    "registered class": (
        lambda: abc.ABCMeta("Kind", (), {"__module__": __name__}),
        lambda s: 1 + isinstance(Plain(), s),
        lambda s: s.register(Plain),
    ),
    "protocol": (Plain, lambda s: 1 + isinstance(s, HasOther), attribute("other")),
    "level of a logger": (
        lambda: logging.Logger("any", logging.INFO),
        lambda s: 1 + s.isEnabledFor(logging.INFO),
        attribute("disabled", True),
    ),
    "identity": (
        lambda: [Plain(), Plain()],
        lambda s: s[0] is s[1],
        lambda s: item(1, s[0])(s),
    ),
    "object as key": (
        lambda: [key := Plain(), {key: 1, Plain(): 2}],
        lambda s: s[1][s[0]],
        lambda s: item(0, list(s[1])[1])(s),
    ),
}


def assert_follows(function, change):
    fast, before = sf.jit(function), function(X)
    for _ in range(2):
        np.testing.assert_allclose(fast(X), before)
    assert traces() == 1
    change()
    assert not np.array_equal(function(X), before)
    np.testing.assert_allclose(fast(X), function(X))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name):
    make, read, change = CHANGES[name]
    state = make()
    assert_follows(lambda x: x * read(state), lambda: change(state))


def test_the_decimal_context_is_followed():
    third = decimal.Decimal(1), decimal.Decimal(3)
    with decimal.localcontext() as context:
        assert_follows(
            lambda x: x * float(third[0] / third[1]), lambda: setattr(context, "prec", 1)
        )


def imports(x):
    from test_jit_state import SCALE as scale

    return (lambda: x * scale)()


@pytest.mark.parametrize(
    "function",
    [
        imports,
        lambda x: x * globals()["scale".upper()],
        lambda x: x * eval("SCALE"),
        lambda x: x * sys.modules[__name__].SCALE,
        lambda x: x * np.fromiter((SCALE for _ in range(3)), float),
        lambda x: x * np.fromfunction(lambda i: i * SCALE, (3,)),
    ],
)
def test_a_global_is_followed_however_it_is_reached(function, monkeypatch):
    assert_follows(function, lambda: monkeypatch.setitem(globals(), "SCALE", 2.0))


def test_a_captured_container_that_is_returned_is_followed():
    settings = {"sizes": [1]}
    fast = sf.jit(lambda x: (x + 1, settings))
    fast(X)
    settings["sizes"].append(2)
    assert fast(X)[1] == settings


def test_each_call_returns_objects_of_its_own():
    fast = sf.jit(lambda x: (x + 1, {1}, Plain(sizes=[1])))
    _, numbers, made = fast(X)
    numbers.add(2), made.sizes.append(2)
    assert (fast(X)[1], fast(X)[2].sizes) == ({1}, [1])
    fast = sf.jit(lambda x: Plain(table=TABLE, inner=[types.SimpleNamespace(y=x + 1)]))
    first, second = fast(X), fast(X * 2)
    assert first.table is second.table is TABLE
    assert (first.inner[0].y == X + 1).all() and (second.inner[0].y == X * 2 + 1).all()


def test_a_built_in_may_be_shadowed_later(monkeypatch):
    assert_follows(lambda x: x * abs(-2), lambda: monkeypatch.setitem(globals(), "abs", float))


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.getenv("JIT_SCALE", "1"),
        lambda: os.environ.get("JIT_SCALE") or "1",
        lambda: "JIT_SCALE" in os.environ,
        lambda: len(dict(os.environ)),
    ],
)
def test_the_environment_is_followed(read, monkeypatch):
    assert_follows(lambda x: x * float(read()), lambda: monkeypatch.setenv("JIT_SCALE", "2"))


def test_a_setting_of_the_process_is_followed(monkeypatch, tmp_path):
    assert_follows(
        lambda x: x * (os.getcwd() == str(tmp_path)), lambda: monkeypatch.chdir(tmp_path)
    )


def test_what_was_not_read_may_change():
    state = Plain(table={"a": 1.0, "b": 1.0}, other=1, flag=False)
    fast = sf.jit(lambda x: x * (state.other if state.flag else state.table["a"]))
    fast(X)
    state.other, state.new = 2, 3
    state.table.update(b=2.0, c=3.0)
    fast(X)
    assert traces() == 1


def test_each_thread_has_its_own_locals():
    local = threading.local()
    fast = sf.jit(lambda x: x * local.scale)

    def call(scale):
        local.scale = scale
        return fast(X)[0]

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert [call(1), pool.submit(call, 2).result(), fast(X)[0]] == [1, 2, 1]


def swallowed():
    with contextlib.suppress(Exception):
        return random.random()
    return 0.0


NUMBERS, STREAM = (n for n in itertools.count()), io.StringIO("1\n2\n")
COUNTER, GENERATORS = itertools.count(), collections.UserDict(a=np.random.default_rng(0))
QUEUE = queue.SimpleQueue()


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: next(NUMBERS), "generator 'NUMBERS'"),
        (lambda: next(n for n in COUNTER), "count 'COUNTER'"),
        (lambda: COUNTER.__next__(), "count 'COUNTER'"),
        (lambda: next(map(next, [COUNTER])), "count 'COUNTER'"),
        (lambda: QUEUE.qsize(), "SimpleQueue 'QUEUE'"),
        (lambda: GENERATORS["a"].random(), "random generator"),
        (lambda: np.random.default_rng().random(), "random generator"),
        (lambda: np.random.RandomState().rand(), "random generator"),
        (lambda: np.random.shuffle(order := [1, 2]) or order[0], "random generator"),
        (lambda: random.Random().random(), "random generator"),
        (lambda: random.choice([1, 2]), "random generator"),
        (lambda: secrets.randbelow(9), "random generator"),
        (lambda: uuid.uuid4().int % 9, "random generator"),
        (swallowed, "random generator"),
        (lambda: time.time(), "clock time.time"),
        (lambda: math.sin(time.monotonic() / 2), "clock time.monotonic"),
        (lambda: 1 if time.time_ns() % 2 else 2, "clock"),
        (lambda: [1, 2][int(time.time()) % 2], "clock"),
        (lambda: np.array([time.time()]), "clock"),
        (lambda: 1 + (time.time() > 0), "clock"),
        (lambda: datetime.datetime.now().second, "clock"),
        (lambda: float(f"{time.time()}"), "clock"),
        (lambda: np.datetime64("now").astype(int), "clock"),
        (lambda: next(iter(time.time, 0)), "time.time"),
        (lambda: float(STREAM.readline()), "StringIO 'STREAM'"),
        (lambda: len(pathlib.Path(__file__).read_text()), "open"),
        (lambda: np.fromfile(__file__, np.uint8)[0], "fromfile"),
        (lambda: np.load(__file__), "open"),
        (lambda: os.path.exists(__file__), "os.stat"),
    ],
)
def test_what_cannot_be_tested_again_is_refused(read, message):
    with pytest.raises(sf.ArgumentError, match=message):
        sf.jit(lambda x: x * read())(X)


@pytest.mark.slow
def test_a_library_s_own_generator_is_refused():
    stats = pytest.importorskip("scipy.stats")
    with pytest.raises(sf.ArgumentError, match="random generator"):
        sf.jit(lambda x: x * stats.norm.rvs())(X)


def test_a_time_is_not_returned():
    with pytest.raises(sf.ArgumentError, match="clock"):
        sf.jit(lambda x: (x + 1, {"at": time.time()}))(X)


@dataclasses.dataclass
class Settings:
    scale: float = 2.0


Mode = enum.Enum("Mode", "FAST EXACT")
Pair = typing.NamedTuple("Pair", [("low", int), ("high", int)])  # noqa: UP014
PATTERN, LOCK, LOGGER = re.compile(r"\d"), threading.Lock(), logging.getLogger("test_jit_state")
VARIABLE = contextvars.ContextVar("variable", default=1)


@contextlib.contextmanager
def timer():
    start, day = time.perf_counter(), datetime.datetime.now()
    yield
    took = time.perf_counter() - start
    print(f"{day:%H:%M} {took:.3f} s, {int(took * 1000)} ms", round(took, 2), file=sys.stderr)
    LOGGER.warning("took %f since %s", max(took, 0.0), day.isoformat())
    sys.stderr.write("%s %f\n" % ("took", took))  # noqa: UP031


def inside(manager):
    def read():
        with manager():
            return 2

    return read


def in_a_context():
    token = VARIABLE.set(2)
    try:
        return VARIABLE.get()
    finally:
        VARIABLE.reset(token)


@pytest.mark.parametrize(
    "read",
    [
        inside(timer),
        inside(lambda: LOCK),
        inside(lambda: np.errstate(all="ignore")),
        inside(lambda: warnings.catch_warnings(action="ignore")),
        in_a_context,
        lambda: np.random.default_rng(0).normal(size=3),
        lambda: random.Random(0).gauss(0, 1),
        lambda: dataclasses.replace(Settings(), scale=3.0).scale,
        lambda: dataclasses.asdict(Settings())["scale"],
        lambda: Mode["FAST"].value + Mode(2).value + Pair(1, 2).high,
        lambda: int(PATTERN.search("a2")[0]) + len(re.sub("unseen+", "", "abc")),
        lambda: float(fractions.Fraction(1, 2)) + float(decimal.Decimal("0.5")),
        lambda: len(pathlib.PurePath("a/b.txt").suffix + os.path.join("a", "b")),
        lambda: np.finfo(np.float32).eps + np.iinfo(np.int8).max + np.hanning(3),
        lambda: isinstance({}, collections.abc.Mapping) + json.loads("[1]")[0],
    ],
)
def test_harmless_code_is_traced_once(read):
    fast = sf.jit(lambda x: x * read())
    for _ in range(2):
        np.testing.assert_allclose(fast(X), X * read())
    assert traces() == 1


def test_a_cache_is_never_given_a_traced_value():
    ramp = functools.cache(lambda n: np.zeros(n) + np.arange(n))
    fast = sf.jit(lambda x: x * ramp(x.shape[0]))
    for n in (3, 4, 3):
        assert fast(np.ones(n)).tolist() == list(range(n))
    assert (type(ramp(3)), traces()) == (np.ndarray, 2)


def test_state_that_is_set_up_lazily_settles():
    class Lazy(Plain):
        @functools.cached_property
        def double(self):
            return self.scale * 2

    state = Lazy()
    fast = sf.jit(lambda x: x * state.double)
    assert [fast(X)[0] for _ in range(3)] == [2, 2, 2]
    assert traces() == 2
    del state.double
    state.scale = 4.0
    assert (fast(X)[0], state.double) == (8, 8)


def test_a_counter_that_is_read_counts_every_call():
    state = Plain(step=0)

    def function(x):
        state.step += 1
        return x * state.step

    fast = sf.jit(function)
    with pytest.warns(UserWarning, match="reads and changes 'state.step'"):
        assert [fast(X)[0] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("name", ["class", "masked array", "buffer", "list"])
def test_other_ways_of_counting_calls(name):
    holder, masked, buffer, calls = subclass()(), np.ma.zeros(1), bytearray(), []

    def count():
        if name == "class":
            type(holder).scale += 1
            return holder.scale - 1
        if name == "masked array":
            masked[0] += 1
            return masked[0]
        (buffer if name == "buffer" else calls).append(0)
        return len(buffer) + len(calls)

    fast = sf.jit(lambda x: x * count())
    with pytest.warns(UserWarning, match="traced again for each call"):
        assert [fast(X)[0] for _ in range(3)] == [1, 2, 3]


def test_a_counter_that_is_not_read_counts_traces():
    state, counts, total = Plain(step=0), [0], 0

    def function(x):
        nonlocal total
        state.step += 1
        counts[0] += 1
        total += 1
        return x + 1

    fast = sf.jit(function)
    with pytest.warns(UserWarning, match="the function changed"):
        fast(X)
    fast(X)
    assert (state.step, counts, total, traces()) == (1, [1], 1, 1)


def test_captured_arrays_are_inputs_wherever_they_are():
    arrays = [np.ones(3) for _ in range(3)]
    state = collections.UserDict(a=Plain(total=np.zeros(3)), b=arrays[0])

    def function(x, first=arrays[0]):
        state["a"].total += x
        stacked = np.stack(arrays).sum(0) + np.concatenate([first, state["b"]])[:3]
        return stacked + sum(each for each in arrays) + sum(arrays) + np.exp(*arrays[:1])

    fast = sf.jit(function)
    for value in (1, 2):
        arrays[0].fill(value)
        np.testing.assert_allclose(fast(X), function(X))
    assert (traces(), state["a"].total.tolist()) == (1, (X * 4).tolist())


def test_stand_ins_pass_for_what_they_stand_for():
    def function(x, n):
        kinds = isinstance(x, np.ndarray), isinstance(x.sum(), np.floating), type(x) is np.ndarray
        return x, kinds, type(n) is int, isinstance(n, int | float), TABLE is globals()["TABLE"]

    assert sf.jit(function)(X, 3)[1:] == function(X, 3)[1:]


def test_two_threads_trace_at_once_and_a_third_sees_nothing():
    barrier, seen = threading.Barrier(3, timeout=20), []

    @functools.cache  # so that the tracer does not look inside
    def wait(_thread, _step):
        barrier.wait()

    def function(x, thread):
        y = np.zeros(x.shape) + TABLE * math.sqrt(x.shape[0])
        if thread:
            wait(thread, 0)
            wait(thread, 1)
        return y + TABLE.sum() * x

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = [pool.submit(sf.jit(function), X, name) for name in "ab"]
        barrier.wait()
        seen += np, math, type(TABLE), "isinstance" in globals()
        eager = function(X, "")
        barrier.wait()
    assert seen == [sys.modules["numpy"], sys.modules["math"], np.ndarray, False]
    assert type(eager) is np.ndarray
    for result in results:
        np.testing.assert_allclose(result.result(), eager)


def test_another_tracing_function_is_put_back():
    def tracer(*_):
        return tracer

    before, state = sys.gettrace(), Plain()
    sys.settrace(tracer)
    try:
        assert_follows(lambda x: x * state.scale, lambda: attribute()(state))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("leaves", [False, True])
def test_a_debugger_that_takes_over_leaves_nothing_stale(leaves):
    state, before = Plain(), sys.gettrace()

    def function(x):
        sys.settrace(lambda *_: None)
        scale = state.scale
        if leaves:
            sys.settrace(None)
        return x * scale

    function.__code__ = function.__code__.replace()  # which no tool has seen
    fast = sf.jit(function)
    try:
        with warnings.catch_warnings(action="ignore"):
            fast(X)
            state.scale = 2.0
            assert fast(X)[0] == 2
    finally:
        sys.settrace(before)


def test_code_with_many_names():
    namespace = {f"n{i}": 1.0 for i in range(300)}
    function = eval(f"lambda x: x * sum([{', '.join(namespace)}])", namespace)
    assert_follows(function, lambda: namespace.update(n299=2.0))


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def test_stack_depths_are_the_compiler_s():
    """The observer reads a frame's stack by them."""
    source = pathlib.Path(contextlib.__file__).read_text() + pathlib.Path(__file__).read_text()
    for code in codes_in(compile(source, "", "exec")):
        listed = list(dis.get_instructions(code))
        depths = stack_depths(code, listed)
        assert 0 <= min(depths.values()) <= max(depths.values()) <= code.co_stacksize
        returns = [each.offset for each in listed if each.opname == "RETURN_VALUE"]
        assert {depths.get(offset, 1) for offset in returns} <= {1}
