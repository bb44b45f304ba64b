"""Runs the code in the README and the manual, a page at a time and in order.

A `python` block is run, in one namespace for the page. A `c` block is compiled, and run if it has a
`main`. A block that starts with `shapefuse 1` is a program that must compile. One marked
`file=NAME` is saved under that name. In a `console` block each line after `$ ` is run, and if lines
follow it they must be its standard output, where `...` stands for anything.
"""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)(?: file=(\S+))?\n(.*?)^```$", re.M | re.S)


def run(line):
    done = subprocess.run(line, shell=isinstance(line, str), capture_output=True, text=True)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def run_console(code):
    for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", code, re.M):
        printed = run(line)
        assert not shown or doctest.OutputChecker().check_output(
            shown, printed, doctest.ELLIPSIS
        ), printed


def run_c(code, build_folder):
    Path("block.c").write_text(code)
    line = ["cc", "-Wall", "-Werror", "-I", ROOT / "include", "block.c"]
    if "int main(" not in code:
        run([*line, "-fsyntax-only"])
        return
    run([*line, "-L", build_folder, f"-Wl,-rpath,{build_folder}", "-lshapefuse", "-lm"])
    run(["./a.out"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(page, shapefuse, build_folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{build_folder}:{Path(sys.executable).parent}", prepend=os.pathsep)
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, file, code = block.groups()
        if file:
            Path(file).write_text(code)
        if language == "python":
            lines_before = "\n" * text.count("\n", 0, block.start(3))
            exec(compile(lines_before + code, page, "exec"), names)
        elif language == "c":
            run_c(code, build_folder)
        elif language == "console":
            run_console(code)
        elif code.startswith("shapefuse 1\n"):
            Path("block.sf").write_text(code)
            shapefuse("explain", "block.sf")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def unmentioned(names):
    manual = "\n".join(page.read_text() for page in PAGES)
    assert names
    return {name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", manual)}


@pytest.mark.parametrize(
    "module",
    ["shapefuse", "shapefuse.kmeans", "shapefuse.nvfuser", "shapefuse.nvfuser.pytorch_utils"],
)
def test_every_public_name_is_documented(module):
    assert not unmentioned(importlib.import_module(module).__all__)


def test_every_variable_and_option_is_documented(shapefuse):
    sources = [
        path for folder in ("src", "cli", "python") for path in ROOT.glob(f"{folder}/**/*.c")
    ]
    code = "".join(path.read_text() for path in [*sources, *ROOT.glob("python/**/*.py")])
    assert not unmentioned(re.findall(r'"(SHAPEFUSE_\w+)"', code))
    commands = re.findall(r"^  (\w+) ", shapefuse("--help").stdout, re.M)
    helps = "".join(shapefuse(command, "--help").stdout for command in commands)
    assert not unmentioned(re.findall(r"--[\w-]+", helps))
