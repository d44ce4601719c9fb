"""Helpers that several test modules use."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from solvent.core import registry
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
