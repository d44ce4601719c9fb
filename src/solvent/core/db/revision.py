"""The revision of a solution: a hash of what it runs, by which a stored result is known to be current."""

from __future__ import annotations

import functools
from typing import Any

from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.solver import Config, Solution, Solver
from solvent.runtime import cuda_driver
from solvent.runtime.code_digest import StandIns, code_digest
from solvent.runtime.device import Device
from solvent.runtime.launch import Launch
from solvent.runtime.override import Override
from solvent.runtime.precision import StrictFp32
from solvent.runtime.tensor_map import Im2colAxis, TensorMap

UNPLANNED = "unplanned"
"""The revision of a solution whose planning fails."""
_BESIDE_LAUNCHER = ("solvent.runtime.compiler", "solvent.runtime.torch_internals")
"""The compiler's input counts through a launch's specialization, and PyTorch's internals differ between its builds."""


@functools.cache
def _launcher() -> str:
    """Hashes the code that loads a kernel, lays out its parameters and TMA descriptors, and starts it."""
    classes = Launch, TensorMap, Im2colAxis, cuda_driver.Grid  # of which the members count that the functions name
    functions = Launch.prepare, cuda_driver.load, cuda_driver.is_plain
    return code_digest((classes, functions), opaque=_BESIDE_LAUNCHER)


_STAND_INS: StandIns = {
    Launch: lambda launch: (launch.specialization.digest, launch.parameters(), _launcher()),
    Device: lambda device: device.arch,  # a record is shared by all devices of one identity
    Options: lambda _: "settings",  # they only steer the selection of other solutions
    # The command and a user's program hold the libraries to one precision by different means.
    **dict.fromkeys((Override, StrictFp32), lambda _: "precision"),
}
_SELECTION = ("solvent.core.dispatch",)
"""A plan may select solutions for other problems, which have revisions of their own."""


def revision(solution: Solution, device: Device) -> str:
    """Hashes the plan: its kernels, grids, arguments and workspace, and the host code and values that `run` uses.

    Planning code counts only by its effect, so an edit that changes other problems' plans keeps this revision.
    """
    return _revision(solution.problem, solution.solver, solution.config, device)


@functools.lru_cache(8192)
def _revision(problem: Problem, solver: Solver[Any], config: Config, device: Device) -> str:
    try:
        plan = Solution(problem, solver, config).plan(device)  # a new one, as a plan that has run may hold state
    except Exception:  # reported when the solution is built
        return UNPLANNED
    return code_digest((plan.run, plan.workspace_bytes, list(plan.launches)), _STAND_INS, _SELECTION)
