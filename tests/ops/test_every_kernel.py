"""With the others marked `every_kernel`, these run each kernel on a GPU in a few minutes."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest
from support.helpers import H100, KERNEL_DEVICE, ROOT, assert_right, listed_problems, listed_solutions

import solvent.ops
from solvent.core import registry
from solvent.core.solver import Solution
from solvent.runtime import language

pytestmark = [pytest.mark.every_kernel, pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))]

DATA = ROOT / "tests" / "data"
PROBLEMS = [problem for problem in listed_problems(DATA / "compile.txt") if problem.memory_bytes < 2**30]


def solutions(problem, device):
    """The default of each solver that has kernels."""
    solvers = (solver for solver in registry.solvers_for(problem) if not solver.why_not(problem, device))
    defaults = (Solution(problem, solver, solver.configs(problem, device)[0]) for solver in solvers)
    return [solution for solution in defaults if solution.specializations(device)]


@pytest.mark.gpu
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_each_solvers_default(problem):
    assert_right(solutions(problem, KERNEL_DEVICE), KERNEL_DEVICE)


def test_the_selection_misses_no_kernel():
    """A kernel is a compiled function that no other one calls."""
    modules = [
        importlib.import_module(each.name) for each in pkgutil.walk_packages(solvent.ops.__path__, "solvent.ops.")
    ]
    sources = [Path(module.__file__).read_text() for module in modules]
    bodies = [
        found for text in sources for found in re.findall(r"^@\w*jit\ndef (\w+)(.*?)(?=^[^\s)]|\Z)", text, re.M | re.S)
    ]
    called = {word for name, body in bodies for word in re.findall(r"\w+", re.sub(r'(?s)""".*?"""|#[^\n]*', "", body))}
    selected = [solution for problem in PROBLEMS for solution in solutions(problem, H100)]
    selected += listed_solutions(DATA / "instances.txt", H100)
    run = {
        specialization.kernel.fn.__name__ for solution in selected for specialization in solution.specializations(H100)
    }
    assert len(run) > 40
    assert {name for name, _ in bodies} - called - run == set()
