"""Full-size layers, which the interpreter cannot run: on the CPU they check the compositions."""

import math

import pytest
import torch
from support import DEVICE, ROOT, assert_right, listed_problems

from solvent.core.candidates import candidates
from solvent.core.options import CURRENT
from solvent.core.solver import first_of_each_solver
from solvent.core.verification import Checker

DATA = ROOT / "tests" / "data"


def check_every_own_solver(problem, spare_bytes=math.inf):
    solutions = candidates(problem, DEVICE, CURRENT.get())
    assert solutions[0].plan(DEVICE).workspace_bytes <= 2 * problem.memory_bytes + 2**27
    solutions[1:] = [s for s in solutions[1:] if s.plan(DEVICE).workspace_bytes <= spare_bytes]
    assert_right(first_of_each_solver(solutions), DEVICE)


@pytest.mark.parametrize("problem", listed_problems(DATA / "reported.txt"), ids=str)
def test_reported(problem):
    check_every_own_solver(problem)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("problem", listed_problems(DATA / "large.txt"), ids=str)
def test_large(problem):
    if Checker.memory_bytes(problem) > DEVICE.memory_bytes():
        pytest.skip("the GPU is too small")
    try:
        # Other workers hold memory too, and one packed copy here takes 33 GiB.
        check_every_own_solver(problem, torch.cuda.mem_get_info()[0] - Checker.memory_bytes(problem) - 2**31)
    finally:
        torch.cuda.empty_cache()
