"""Runs part of the comparison, and prints a line for each failure.

PYTHONPATH=tests/python python -m opinfo jit --aspects out layouts --operators '^index' > failures
PYTHONPATH=tests/python python -m opinfo jit --again failures
"""

import argparse
import re
import sys
from pathlib import Path

from opinfo.aspects import ASPECTS
from opinfo.comparison import FRONTS, cases, run

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("front", choices=FRONTS)
parser.add_argument("--aspects", nargs="+", choices=[aspect.__name__ for aspect in ASPECTS])
parser.add_argument("--dtypes", nargs="+")
parser.add_argument("--operators", default="", help="a regular expression")
parser.add_argument("--again", type=Path, help="only the cases that failed in this earlier output")
parser.add_argument("--device", default="cpu")
options = parser.parse_args()

earlier = options.again and {line.split(":")[0] for line in options.again.read_text().splitlines()}
compared = failed = 0
for case in cases(options.front):
    if (
        case.aspect in (options.aspects or [case.aspect])
        and case.dtype in (options.dtypes or [case.dtype])
        and re.search(options.operators, case.operator)
        and (earlier is None or str(case) in earlier)
    ):
        count, failures = run(case, options.device)
        compared, failed = compared + count, failed + len(failures)
        for failure in failures:
            print(failure, flush=True)
print(f"{compared} agree, {failed} differ", file=sys.stderr)
sys.exit(failed > 0)
