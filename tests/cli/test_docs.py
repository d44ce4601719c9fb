"""The documentation's examples run."""

import importlib.util
import re
import shlex
import sys

import pytest
from support.helpers import KERNEL_DEVICE, ROOT

import solvent
from solvent.cli.main import main
from solvent.core.db.records import Record
from solvent.core.heuristics.candidates import candidates
from solvent.core.measure.find import Outcome, find
from solvent.core.options import Options
from solvent.core.registry import all_solvers, parse_problem
from solvent.core.workarounds import workarounds
from solvent.miopen.logs.lines import problems_in


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def load(source, directory, monkeypatch):
    """From a real file, because Triton reads a kernel's source."""
    path = directory / "example.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("example", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "example", module)
    spec.loader.exec_module(module)
    return module


def test_the_example_solver_is_found_verified_and_preferred(tmp_path, monkeypatch, plant):
    page = "docs/writing-a-solver.md"
    (example,) = load(blocks(page, "python")[0], tmp_path, monkeypatch).SOLVERS
    plant(example)
    problem = parse_problem(shlex.split(blocks(page, "sh")[0])[-1])
    solutions = candidates(problem, KERNEL_DEVICE, Options())[:2]
    assert [(s.solver, str(s.config)) for s in solutions] == [(example, "elements=1024"), (example, "elements=256")]
    assert {trial.outcome for trial in find(solutions, KERNEL_DEVICE, thorough=True, repeats=1)} == {Outcome.VERIFIED}


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("library", "batch-norm", "convolution", "primitives"))]
)
def test_python_examples(page, tmp_path, monkeypatch):
    with solvent.options(vendor=True):  # as a reader has it
        example = load("\n".join(blocks(page, "python")), tmp_path, monkeypatch)
    assert example.weight.grad.shape == example.weight.shape


def test_the_example_of_accelerate(tmp_path, monkeypatch, capsys):
    load(blocks("docs/accelerate.md", "python")[0], tmp_path, monkeypatch)
    assert "conv2d + batch_norm + relu" in capsys.readouterr().out


def test_the_example_of_fold(tmp_path, monkeypatch):
    assert load(blocks("docs/fold.md", "python")[0], tmp_path, monkeypatch).columns.shape == (2, 128, 64)


@pytest.mark.parametrize("page", ["convolution", "batch-norm", "fold", "attention"])
def test_the_example_problem_lines_parse(page):
    line = re.search(r"## Problem lines\s+`(.*?)`", (ROOT / "docs" / f"{page}.md").read_text())[1]
    assert parse_problem(line).primitive[:4] == page[:4]


def test_the_table_of_primitives_names_every_family_of_solvers():
    rows = dict(re.findall(r"^\| \[`(\w+)`\](.*)", (ROOT / "docs" / "primitives.md").read_text(), re.M))
    for solver in all_solvers():
        assert solver.family == "vendor" or f"`{solver.family}`" in rows[solver.id.partition(".")[0]], solver


def test_the_example_of_immediate_mode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load(blocks("docs/selection.md", "python")[0], tmp_path, monkeypatch).y.shape == (8, 32, 30, 30)


def test_the_example_for_people_from_miopen(tmp_path, monkeypatch):
    assert load(blocks("docs/from-miopen.md", "python")[0], tmp_path, monkeypatch).best.source == "user-db"


def test_the_example_inputs_are_one_problem():
    (block,) = blocks("docs/inputs.md", "text")
    assert len({problem for (problem,) in map(problems_in, block.splitlines())}) == 1


def test_the_example_workaround_and_record_are_valid(tmp_path, monkeypatch):
    (tmp_path / "settings.toml").write_text(blocks("docs/settings.md", "toml")[0])
    monkeypatch.setenv("SOLVENT_SETTINGS", str(tmp_path / "settings.toml"))
    assert workarounds()[0].devices == ("gfx1030",)
    assert Record.parse(blocks("docs/records.md", "json")[0]).best.solver == "conv.gemm.fwd"


def test_driver_examples():
    lines = [
        line for page in ("README.md", "docs/driver.md") for block in blocks(page, "sh") for line in block.split("\n")
    ]
    commands = [
        shlex.split(line, comments=True)[1:]
        for line in lines
        if re.match("solvent (conv|bnorm|unfold|solvers|find)", line)
    ]
    assert commands
    for command in commands:
        assert main(command) == 0, command
