"""Starting quickly with torch.compile and sf.compile: saved graphs, saved kernels, precompiling."""

import importlib
import logging
import subprocess
import sys

import pytest
import torch
from against_eager import assert_same, fresh_compiler, with_gradients  # noqa: F401
from torch import nn
from torch._dynamo.utils import counters

import shapefuse as sf

pytestmark = pytest.mark.usefixtures("target")
interpreted = pytest.mark.parametrize("target", ["interpreter"], indirect=True)
built = pytest.mark.parametrize("target", ["cpu"], indirect=True)


def scaled(x, weight, t):
    y = torch.ops.aten.mm.default(x, weight).softmax(-1)
    return y.add_(y[:, :1].half(), alpha=0.1) if not y.requires_grad else y * (-3 // t)


def spectrum(x, weight, t):
    return torch.fft.rfft(x @ weight).abs() * t


@interpreted
@pytest.mark.parametrize(
    ("function", "trains"),
    [(scaled, False), (scaled, True), pytest.param(spectrum, True, marks=pytest.mark.slow)],
)
@torch._dynamo.config.patch(enable_aot_compile=True)
def test_aot_compile_saves_and_loads(function, trains, tmp_path):
    def draw(rows, t, width=4):
        return torch.randn(rows, 3), torch.randn(3, width, requires_grad=trains), t

    example = draw(5, 2)
    torch._dynamo.mark_dynamic(example[0], 0)
    fast = torch.compile(function, backend="shapefuse", fullgraph=True).aot_compile((example, {}))
    fast.save_compiled_function(tmp_path / "saved")
    torch.compiler.reset()
    with (tmp_path / "saved").open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    for run, given in (fast, example), (loaded, draw(7, 2)):
        assert_same(with_gradients(run, given), with_gradients(function, given))
    with pytest.raises(RuntimeError, match="GuardManager check failed"):
        loaded(*draw(7, 2, width=6))


@interpreted
@torch._dynamo.config.patch(enable_aot_compile=True)
def test_a_saved_function_is_refused_once_its_source_has_changed(tmp_path, monkeypatch):
    source = tmp_path / "saved_source.py"
    source.write_text("def function(x):\n    return x + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    function = importlib.import_module(source.stem).function
    fast = torch.compile(function, backend="shapefuse", fullgraph=True)
    fast.aot_compile(((torch.zeros(()),), {})).save_compiled_function(tmp_path / "saved")

    def load():
        with (tmp_path / "saved").open("rb") as file:
            return torch.compiler.load_compiled_function(file)

    assert load()(torch.zeros(())) == 1
    source.write_text("def function(x):\n    return x + 2\n")
    with pytest.raises(sf.ArgumentError, match=r"saved_source\.py has changed"):
        load()


@built
@pytest.mark.slow
def test_cache_artifacts_carry_the_kernels(tmp_path, monkeypatch):
    """Each half runs in a process of its own, since a process keeps the kernels that it has."""
    script = """
import pathlib, sys, torch, shapefuse as sf
saved = pathlib.Path(sys.argv[1])
if saved.exists():
    torch.compiler.load_cache_artifacts(saved.read_bytes())
x = torch.ones(5)
assert torch.allclose(torch.compile(lambda x: x.sin() + 1, backend="shapefuse")(x), x.sin() + 1)
saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
print(sf.stats()["builds"], sf.stats()["cache_hits"])
"""
    counts = []
    for machine in "ab":
        for variable in "SHAPEFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
            monkeypatch.setenv(variable, str(tmp_path / machine / variable))
        command = [sys.executable, "-c", script, tmp_path / "saved"]
        counts.append(subprocess.check_output(command, text=True).split())
    assert counts == [["1", "0"], ["0", "1"]]


class Net(nn.Module):
    def __init__(self, also=lambda self, x: None):
        super().__init__()
        self.linear, self.also, self.calls = nn.Linear(3, 4), also, 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.also(self, x)
        return self.linear(x).relu() + self.total


def dynamo_graphs():
    return counters["stats"]["unique_graphs"]


@interpreted
@torch.no_grad()
def test_a_module_infers_without_dynamo_and_sees_every_change(monkeypatch):
    net, before = Net(), dynamo_graphs()
    fast = sf.compile(net)
    changes = [
        lambda: None,
        lambda: setattr(net, "linear", nn.Linear(3, 7)),
        lambda: monkeypatch.setattr(Net, "forward", lambda self, x: self.linear(x) * 2),
        lambda: monkeypatch.setattr(nn.functional, "linear", lambda x, w, b: x @ w.T - b),
        lambda: monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x.sin()),
        lambda: monkeypatch.setattr(torch.Tensor, "sin", torch.Tensor.cos),
    ]
    for change in changes:
        change()
        for rows in (1, 6):
            assert_same(fast(x := torch.randn(rows, 3)), net(x))
    assert (sf.stats()["traces"], dynamo_graphs()) == (len(changes), before)


LOG = logging.Logger("net")
EFFECTS = {
    "count": lambda self, x: setattr(self, "calls", self.calls + 1),
    "buffer": lambda self, x: self.total.add_(1),
    "print": lambda self, x: print("call"),
    "log": lambda self, x: LOG.warning("call"),
    "branch": lambda self, x: self.total.add_(1) if x.abs().sum() > 0 else None,
}


@interpreted
@pytest.mark.parametrize("effect", EFFECTS)
@torch.no_grad()
def test_a_module_with_effects_has_them_once_in_every_call(effect, capsys, monkeypatch):
    monkeypatch.setattr(LOG, "handlers", [logging.StreamHandler(sys.stdout)])
    net = Net(EFFECTS[effect])
    fast = sf.compile(net)
    for _ in range(3):
        fast(torch.ones(2, 3))
    printed = capsys.readouterr().out.count("call")
    assert net.calls + net.total + printed == 3


@built
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_precompile_builds_everything_and_changes_nothing(trains):
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh()).train(trains)
    fast, x = sf.compile(net), torch.randn(4, 3)
    sf.mark_dynamic(x, 0, min=2, max=6)
    sf.mark_static(x, 1)
    with torch.set_grad_enabled(trains):
        state = torch.get_rng_state()
        fast.precompile(x)
        assert torch.equal(state, torch.get_rng_state())
        assert not (net[0].running_mean.any() or net[0].num_batches_tracked)
        sf.reset_stats()
        with_gradients(lambda *_: fast(torch.randn(6, 3)), list(net.parameters()))
    assert sf.stats()["builds"] == sf.stats()["traces"] == 0
