"""Helpers that several test modules use."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

from solvent.core import registry
from solvent.core.solver import Config, Solution, Solver
from solvent.core.verification import Checker
from solvent.runtime.device import Device, describe

ROOT = Path(__file__).parent.parent
CPU = describe("cpu")
DEVICE = describe("cuda") if torch.cuda.is_available() else CPU
"""Where a user's calls would run."""
KERNEL_DEVICE = DEVICE if DEVICE.is_gpu else Device(CPU.torch_device, "interpreter", "sm_90", 4, 227 * 1024, True)
"""Where kernels run. Few processors keep the interpreter quick, and still split sums."""


def solver(solver_id):
    return next(s for s in registry.solvers(solver_id.split(".")[0]) if s.id == solver_id)


def assert_right(solutions, device):
    """Forces solutions of one problem through the checks that Find applies."""
    checker = Checker(solutions[0].problem, device)
    for solution in solutions:
        fault = checker.check(solution.build(device), solution.solver).fault
        assert not fault, f"{solution.solver} ({solution.config}) on '{solution.problem}' on {device.name}: {fault}"


def run_python(*arguments, timeout=600, **variables):
    """A new process, outside the interpreter, that sees this checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), *filter(None, [environment.get("PYTHONPATH")])])
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, check=False)


def listed_problems(path):
    """One problem a line. The direction `all` stands for fwd, bwd and wrw."""
    lines = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
    expanded = [line.replace(" all ", f" {direction} ") for line in lines for direction in ("fwd", "bwd", "wrw")]
    return [registry.parse_problem(line) for line in dict.fromkeys(expanded)]


class Planted(Solver):
    """The heuristic's favourite: a right solver whose run goes through `fault`, if there is one."""

    def __init__(self, fault, direction="fwd"):
        super().__init__(f"conv.planted.{direction}", direction)
        self.fault, self.calls = fault, 0

    def preference(self, problem, device):
        return 1.0

    def plan(self, problem, device, config):
        honest = solver(f"conv.gemm.{self.direction}")
        plan = honest.plan(problem, device, honest.configs(problem, device)[0])
        runs = itertools.count(1)

        def run(*arguments):
            self.calls += 1
            self.fault(plan.run, *arguments, next(runs))

        return replace(plan, run=run) if self.fault else plan

    def solution(self, problem):
        return Solution(problem, self, Config())


def past_the_end(tensor):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel())
