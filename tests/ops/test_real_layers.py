"""Full-size layers, which the interpreter cannot run. On the CPU they check the compositions, some on fewer images."""

import math

import pytest
import torch
from support.helpers import DEVICE, ROOT, THOROUGH, assert_right, listed_problems
from torch.testing import assert_close

from solvent import functional
from solvent.core.heuristics.candidates import candidates
from solvent.core.measure.verification import Checker
from solvent.core.options import CURRENT
from solvent.core.solver import first_of_each_solver

DATA = ROOT / "tests" / "data"


def check_every_own_solver(problem, spare_bytes=math.inf):
    solutions = candidates(problem, DEVICE, CURRENT.get())
    assert solutions[0].plan(DEVICE).workspace_bytes <= 2 * problem.memory_bytes + 2**27
    solutions[1:] = [s for s in solutions[1:] if s.plan(DEVICE).workspace_bytes <= spare_bytes]
    assert_right(first_of_each_solver(solutions), DEVICE)


@pytest.mark.parametrize("problem", listed_problems(DATA / "reported.txt"), ids=str)
def test_reported(problem):
    most = 2e10 if THOROUGH else 4e9  # or it takes most of a minute
    while not DEVICE.is_gpu and problem.flops > most and (half := problem.halved()):
        problem = half
    if problem.flops > 2e10 and not THOROUGH:
        pytest.skip("needs --thorough")
    check_every_own_solver(problem)


@pytest.mark.gpu
@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("batch", [128, 100], ids=["recorded", "guessed"])
def test_a_layer_is_right_by_default(batch, monkeypatch):
    monkeypatch.delenv("SOLVENT_VENDOR")
    x, w, gradient = (
        torch.randint(-1, 2, shape, device="cuda").half().requires_grad_()
        for shape in ((batch, 128, 28, 28), (128, 128, 3, 3), (batch, 128, 28, 28))
    )

    def step(conv2d, x, w):
        y = conv2d(x, w, padding=1)
        return [result.round().half() for result in (y, *torch.autograd.grad(y, (x, w), gradient.to(y.dtype)))]

    assert_close(
        step(functional.conv2d, x, w), step(torch.nn.functional.conv2d, x.double(), w.double()), rtol=0, atol=0
    )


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
