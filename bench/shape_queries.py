"""How many shape queries `ShapeEnv.decide` settles, and how fast, beside PyTorch's answers.

python bench/shape_queries.py [queries.jsonl]
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import shapefuse as sf

REPEATS = 5
ANSWERS = {True: "true", False: "false", None: "unknown"}


def ask(case: dict[str, Any]) -> tuple[str, float, float]:
    """The answer, and the CPU microseconds for the query alone and with its symbols and facts."""
    facts = [compile(text, "fact", "eval") for text in case["assume"]]
    query = compile(case["query"], "query", "eval")
    alone, whole = [], []
    for _ in range(REPEATS):  # each in a new environment, so that no answer is remembered
        start = time.thread_time()
        env = sf.ShapeEnv()
        names: dict[str, Any] = {"min": sf.sym_min, "max": sf.sym_max}
        for name, (low, high) in case["symbols"].items():
            names[name] = env.symbol(name, low, high)
        for fact in facts:
            env.check(eval(fact, names))
        ready = time.thread_time()
        answer = env.decide(eval(query, names))
        end = time.thread_time()
        alone.append(1e6 * (end - ready))
        whole.append(1e6 * (end - start))
    return ANSWERS[answer], statistics.median(alone), statistics.median(whole)


def main() -> None:
    default = Path(__file__).parents[1] / "tests" / "cases" / "shape_queries.jsonl"
    lines = Path(sys.argv[1] if len(sys.argv) > 1 else default).read_text().splitlines()
    cases = [json.loads(line) for line in lines]
    answers, alone, whole = zip(*map(ask, cases), strict=True)
    provable = sum(case["truth"] != "unknown" for case in cases)
    print(f"{len(cases)} queries, {provable} provable")
    for name, given in [("shapefuse", answers), ("pytorch", [case["torch"] for case in cases])]:
        pairs = zip(given, cases, strict=True)
        verdicts = [answer == case["truth"] for answer, case in pairs if answer != "unknown"]
        right = sum(verdicts)
        print(f"{name}: decided {right} ({right / provable:.1%}), wrong {len(verdicts) - right}")
    for name, times in [("query", alone), ("query, symbols and facts", whole)]:
        print(f"{name}: median {statistics.median(times):.1f} us, slowest {max(times):.0f} us")


if __name__ == "__main__":
    main()
