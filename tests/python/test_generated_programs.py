"""PyTorch eager, held to the bounds that tests/differential holds every target to."""

import json
import re
import subprocess
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import eager_programs  # noqa: E402

BUILDS = Path(__file__).parents[2] / "build"


def exported_trials(seed, count):
    programs = sorted(
        BUILDS.glob("*/tests/differential/differential"), key=lambda p: p.stat().st_mtime
    )
    if not programs:
        pytest.skip("needs the differential fuzzer, which `make build` builds")
    command = [programs[-1], "--export", f"--seed={seed}", f"--count={count}", "--trials=8"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as fuzzer:
        yield from map(json.loads, fuzzer.stdout)
    assert fuzzer.returncode == 0


def argument_from(described):
    if not isinstance(described, dict):
        return described
    dtype, sizes, strides = (
        getattr(torch, described["dtype"]),
        described["sizes"],
        described["strides"],
    )
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    memory = torch.frombuffer(bytearray.fromhex(described["memory"]), dtype=dtype)
    backward = [axis for axis, stride in enumerate(strides) if stride < 0]
    offset = described["offset"] + sum(strides[axis] * (sizes[axis] - 1) for axis in backward)
    forward = memory.as_strided(sizes, [abs(stride) for stride in strides], offset)
    return forward.flip(backward) if backward else forward


def misses(results, expected):
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.dtype == getattr(torch, wanted["dtype"])
        assert list(result.shape) == wanted["sizes"]
        pairs = zip(result.flatten().tolist(), wanted["spans"], strict=True)
        for value, (low, high, has_numbers, has_nan) in pairs:
            if not (has_nan if value != value else has_numbers and low <= value <= high):
                yield f"result {position} has {value}, not {low} to {high} (NaN: {has_nan})"


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 300), pytest.param(300, 2000, marks=pytest.mark.slow)]
)
def test_eager_is_within_the_bounds(seed, count):
    checked, failures = 0, []
    for trial in exported_trials(seed, count):
        if "random_bits" in trial["text"]:  # PyTorch has no such operator
            continue
        symbols = {name: int(value) for name, value in re.findall(r"(\w+)=(-?\d+)", trial["trial"])}
        arguments = map(argument_from, trial["arguments"])
        results = eager_programs.run(trial["text"], symbols, arguments, trial["updated"])
        checked += 1
        if miss := next(misses(results, trial["results"]), None):
            failures.append(f"{miss}\n{trial['text'].split('#')[0]}{trial['trial']}")
    assert not failures, f"{len(failures)} failed, such as:\n" + "\n\n".join(
        sorted(failures, key=len)[:8]
    )
    assert checked > 2 * count
