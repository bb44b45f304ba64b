"""Seeded shape queries that are true, or only just false, and z3's verdict on them."""

import random
from dataclasses import dataclass

import z3

import shapefuse as sf

BOUNDS = [(0, None), (1, None), (2, None), (2, None), (None, None), (0, 9), (1, 4096), (-6, 6)]
DIVISORS = [2, 2, 3, 4, 4, 7, 8, 16, 32, -2, -8]
PLAIN = {"ceildiv": lambda a, b: -(-a // b), "select": lambda c, a, b: a if c else b}
SYMBOLIC = {"min": sf.sym_min, "max": sf.sym_max, "ceildiv": sf.ceildiv, "select": sf.sym_select}
Z3_EFFORT = 300_000


@dataclass
class Query:
    symbols: dict
    facts: list
    text: str
    points: list  # values of the symbols at which the facts hold

    def declare(self):
        """A new environment with the symbols and facts, and the names to evaluate text with."""
        env = sf.ShapeEnv()
        names = {name: env.symbol(name, *bounds) for name, bounds in self.symbols.items()}
        names.update(SYMBOLIC)
        for fact in self.facts:
            env.check(eval(fact, names))
        return env, names

    def decide(self):
        env, names = self.declare()
        return env.decide(eval(self.text, names))


def expression(rng, names, depth, nonlinear):
    if depth == 0:
        return rng.choice(names)
    a = expression(rng, names, depth - 1, nonlinear)
    b = expression(rng, names, rng.randrange(depth), nonlinear)
    k, d, name = rng.randint(-3, 9), rng.choice(DIVISORS), rng.choice(names)
    shapes = [
        *(f"{a} + {b}", f"{a} - {b}", f"{a} + {k}", f"{k}*{a}", f"{a} // {d}", f"{a} % {d}"),
        *(f"ceildiv({a}, {d})*{d}", f"({a} + {k}) // {d}", f"min({a}, {b})", f"max({a}, {b})"),
        *(f"min({a}, {k})", f"max({a}, {k})", f"select({name} < {k}, {a}, {b})"),
    ]
    if nonlinear and rng.random() < 0.45:
        shapes = [f"{a}*{b}", f"{a}*{name}", f"{a} // {name}", f"{a} % {name}", f"{a} // {b}"]
        shapes.append(f"ceildiv({a}, {name})*{name}")
    return f"({rng.choice(shapes)})"


def values(text, points):
    """The value at each point, or None where it divides by zero."""
    code = compile(text, "query", "eval")
    results = []
    for point in points:
        try:
            results.append(eval(code, PLAIN, point))
        except ZeroDivisionError:
            results.append(None)
    return results


def draw(rng, low, high):
    value = rng.randrange(rng.choice([2, 5, 12, 70, 300]))
    value = rng.choice([-value, value]) if low is None else low + value
    return value if high is None else min(value, high)


def generate(seed, nonlinear):
    rng = random.Random(seed)
    while True:
        names = ["a", "b", "c"][: rng.randint(1, 3)]
        symbols = {name: rng.choice(BOUNDS) for name in names}
        points = [{name: draw(rng, *symbols[name]) for name in names} for _ in range(120)]
        facts = []
        for _ in range(rng.choice([0, 0, 1, 1, 2, 3])):
            a, b = (expression(rng, names, rng.choice([0, 0, 1, 2]), nonlinear) for _ in "ab")
            d = abs(rng.choice(DIVISORS))
            fact = rng.choice([f"{a} <= {b}", f"{a} < {b}", f"{a} == {b}", f"{a} != {b}"])
            fact = rng.choice([fact, fact, f"{a} % {d} == {rng.choice([0, 0, 1])}"])
            kept = [p for p, holds in zip(points, values(fact, points), strict=True) if holds]
            if len(kept) >= 4:
                facts.append(fact)
                points = kept
        a, b = (expression(rng, names, rng.randint(1, 3), nonlinear) for _ in "ab")
        subject = rng.choice([a, f"{a} - {b}", f"{a} - {rng.choice(names)}"])
        seen = set(values(subject, points)) - {None}
        if not seen:
            continue
        low, high, off = min(seen), max(seen), rng.choice([0, 0, 0, 1])
        claims = [f"{subject} >= {low + off}" if -low < high else f"{subject} > {high - off}"]
        claims += [f"{subject} == {k}" for k in range(low, min(high, low + 4)) if k not in seen][:1]
        return Query(symbols, facts, rng.choice(claims), points)


class Integer:
    """A z3 term with Python's division, and with a // 0 == 0 and a % 0 == a."""

    def __init__(self, term):
        self.term = getattr(term, "term", term)

    def __floordiv__(self, other):
        a, b = self.term, Integer(other).term
        if isinstance(b, int):
            return Integer(a / b if b > 0 else -a / -b)
        return Integer(z3.If(b > 0, a / b, z3.If(b < 0, -a / -b, 0)))

    def __mod__(self, other):
        return self - self // other * other

    def __neg__(self):
        return Integer(-self.term)


def _forward(name, wrap):
    def method(self, other):
        return wrap(getattr(self.term, name)(Integer(other).term))

    setattr(Integer, name, method)


for _name in ["add", "sub", "mul", "rmul"]:
    _forward(f"__{_name}__", Integer)
for _name in ["lt", "le", "gt", "ge", "eq", "ne"]:
    _forward(f"__{_name}__", lambda term: term)


def select(condition, a, b):
    return Integer(z3.If(condition, Integer(a).term, Integer(b).term))


def verdict(query):
    """True or False if z3 proves it, None if it finds both possible, and "open" if it gives up."""
    names = {name: Integer(z3.Int(name)) for name in query.symbols}
    names.update(PLAIN, select=select)
    names.update(min=lambda a, b: select(a < b, a, b), max=lambda a, b: select(a < b, b, a))
    known = [eval(fact, names) for fact in query.facts]
    for name, (low, high) in query.symbols.items():
        known += [] if low is None else [names[name] >= low]
        known += [] if high is None else [names[name] <= high]
    witnessed = set(values(query.text, query.points)) - {None}
    if len(witnessed) == 2:
        return None
    (likely,) = witnessed
    solver = z3.SimpleSolver()
    solver.set(rlimit=Z3_EFFORT, timeout=500)
    solver.add(*known, eval(query.text, names) != likely)
    return {"unsat": likely, "sat": None, "unknown": "open"}[str(solver.check())]
