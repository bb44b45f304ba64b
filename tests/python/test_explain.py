"""`sf.explain`, its page, and SHAPEFUSE_LOG."""

import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import shapefuse as sf

torch = pytest.importorskip("torch")


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attributes[name] for _, attributes in self.tags if name in attributes]


def layer(x, weight):
    return torch.searchsorted(y := torch.softmax(x * 2, -1) @ weight, y, out_int32=True) + 1


def test_reports_the_steps_that_ran(device):
    x, weight = torch.randn(12, 40, device=device), torch.randn(40, 8, device=device)
    sf.reset_stats()
    report = sf.explain(layer, x, weight)
    assert [step.kind for step in report.steps] == ["kernels", "call", "fallback", "kernels"]
    assert {"mul", "max", "exp", "sum"} <= set(report.steps[0].operators)
    assert report.steps[3].unfused
    assert len(report.kernels) == sf.stats()["launches"] == 2
    assert [(k.bytes_read, k.bytes_written) for k in report.kernels] == [(1920, 1920), (384, 384)]
    assert all(kernel.name in kernel.source for kernel in report.kernels)
    assert "aten.searchsorted.Tensor, in step 3" in str(report)
    assert report.kernels[0].source not in str(report)
    assert report.kernels[0].source in report.text(sources=True)


@pytest.mark.parametrize("target", ["cpu", "cuda-emulated"], indirect=True)
def test_a_grid_expression_has_the_grids_value_in_python_and_in_c(target, tmp_path):
    sliced = sf.compile(lambda x: (x[1::3].exp(), x.t().contiguous(), x.sum(0), x.softmax(-1)))
    kernels = [
        k for s in [(700, 301), (7, 70001)] for k in sf.explain(sliced, torch.ones(s)).kernels
    ]
    assert any(not kernel.grid_expression.isdigit() for kernel in kernels)
    source = """
    static long ceildiv(long a, long b) { return a / b + (a % b > 0); }
    static long min(long a, long b) { return a < b ? a : b; }
    static long max(long a, long b) { return a > b ? a : b; }
    int main(void) {"""
    for kernel in kernels:
        names = {"ceildiv": lambda a, b: -(-a // b), **kernel.sizes}
        assert eval(kernel.grid_expression, names) == kernel.grid
        sizes = "".join(f"long {name} = {value};" for name, value in kernel.sizes.items())
        source += f"{{ {sizes} if (({kernel.grid_expression}) != {kernel.grid}) return 1; }}"
    program = tmp_path / "grids"
    subprocess.run(["cc", "-xc", "-", "-o", program], input=source + "}", text=True, check=True)
    subprocess.run([program], check=True)


def test_counts_the_bytes_that_a_gather_or_a_stencil_touches():
    table, ids = torch.ones(1000, 16), torch.tensor([3, 1, 4])
    (lookup,) = sf.explain(lambda table, ids: table[ids], table, ids).kernels
    assert (lookup.bytes_read, lookup.bytes_written) == (3 * 16 * 4 + 3 * 8, 3 * 16 * 4)
    (difference,) = sf.explain(lambda x: x[1:] - x[:-1], table).kernels
    assert difference.bytes_read == table.nbytes


def test_a_figure_that_depends_on_data_is_none():
    report = sf.explain(lambda x: x[x > 0].exp(), torch.tensor([1.0, -1.0, 2.0]))
    assert "read" in [step.kind for step in report.steps]
    assert report.kernels[-1].bytes_written is None
    assert "comes from the data" in str(report)


def test_shows_padding_and_bounds():
    x = torch.randn(3, 1025)
    sf.mark_unbacked(x, 0, min=1, max=64)
    compiled = sf.compile(lambda x: x + 1, pad_outputs=True, pad_dynamic_shapes=True)
    text = str(sf.explain(compiled, x))
    assert "= 3, from 1 to 64" in text
    assert "= [1056, 1]" in text.partition("Padded strides")[2]


def test_says_why_a_function_was_traced_again(monkeypatch, capfd):
    def doubled(x):
        return x * 2

    compiled = sf.compile(doubled)
    compiled(torch.ones(3))
    assert capfd.readouterr().err == ""
    monkeypatch.setenv("SHAPEFUSE_LOG", "trace,build")
    compiled(torch.ones(3, dtype=torch.float64))
    trace, build = capfd.readouterr().err.splitlines()
    assert trace.startswith("shapefuse trace: doubled was traced again: tensor 'x' dtype mismatch")
    report = sf.explain(compiled, torch.ones(3, dtype=torch.float64))
    assert build.startswith("shapefuse build: mul needs a new ")
    assert report.notes == ("doubled was traced", trace.removeprefix("shapefuse trace: "))


def test_stops_recording_when_the_function_fails():
    compiled = sf.jit(lambda x, y: x + y)
    with pytest.raises(sf.Error):
        sf.explain(compiled, np.ones(3), np.ones(4))
    assert sf._C.record_reports(None) is None
    assert len(sf.explain(compiled, np.ones(3), np.ones(3)).kernels) == 1


def test_the_page_draws_every_step_and_needs_no_other_file(tmp_path):
    report = sf.explain(layer, torch.randn(12, 40), torch.randn(40, 8))
    report.save(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert page.values("href") == [f"#{id}" for id in page.values("id")]
    assert len(page.values("id")) == len(report.steps)
    assert page.values("class").count("operator") >= sum(len(s.operators) for s in report.steps)
    assert page.values("src") == []
    assert report.kernels[0].source in page.text
    (frame,) = Page(report._repr_html_()).values("srcdoc")
    assert Page(frame).text == page.text


def test_names_stay_text(shapefuse):
    name = "<script>'&amp;\\\"</svg>"
    Path("<b>.sf").write_text(
        f'shapefuse 1\ninput x "{name}": f32[n]\ncheck n > 1 "{name}"\n'
        f'call "{name}"(-x) -> y: f32[n]\noutput "{name}" = y + 1\n'
    )
    shapefuse("explain", "<b>.sf", "-o", "hostile.html")
    Path("tame.sf").write_text(Path("<b>.sf").read_text().replace(name, "a name"))
    shapefuse("explain", "tame.sf", "-o", "tame.html")
    hostile, tame = (Page(Path(f"{each}.html").read_text()) for each in ("hostile", "tame"))
    assert hostile.tags == tame.tags
    assert "library call <script>'&amp;\"</svg>" in hostile.text
