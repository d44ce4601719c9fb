"""Helpers that several test modules use."""

import itertools
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F

import solvent
from solvent.core import registry
from solvent.core.dispatch.selection import select
from solvent.core.heuristics.record_trials import remember
from solvent.core.measure.find import Outcome, Trial
from solvent.core.measure.verification import Checker
from solvent.core.options import CURRENT
from solvent.core.solver import Config, Solution, Solver
from solvent.miopen.logs.lines import problems_in
from solvent.runtime import language
from solvent.runtime.device import Device, describe

ROOT = Path(__file__).parents[2]
THOROUGH = bool(os.environ.get("THOROUGH_TESTS"))
"""Whether the slowest tests take all their cases, as with `--thorough` or a GPU, and not a fixed share."""
CPU = describe("cpu")
DEVICE = describe("cuda") if torch.cuda.is_available() else CPU
"""Where a user's calls would run."""
KERNEL_DEVICE = DEVICE if DEVICE.is_gpu else Device(CPU.torch_device, "interpreter", "sm_90", 4, 227 * 1024)
"""Where kernels run. Few SMs keep the interpreter quick, and still lead to split-K."""
INTERPRETED = not DEVICE.is_gpu
KERNEL_FAMILIES = ("igemm", "hopper", "direct", "wave", "depthwise", "grouped", "persistent")
MAIN_CHIPS = ("sm_90", "gfx942")
"""The chips for which every run compiles every kernel."""
# Tests of compiled code read the assembly before NVIDIA's assembler sees it.
QUICK_COMPILING = {"TRITON_DISABLE_LINE_INFO": "1", "DISABLE_PTXAS_OPT": "1"}
OP_PRIMITIVES = (
    "activation",
    "dropout",
    "lrn",
    "norm",
    "pool",
    "reduce",
    "resample",
    "small_linear",
    "softmax",
    "squeeze_excite",
    "tap_sum",
    "tensor_op",
)
_ALL = {"fold": ("unfold", "fold"), "conv": ("fwd", "bwd", "wrw")}
PROBLEM = registry.parse_problem("conv fwd fp32 x=2x3x6x6 w=4x3x3x3")


class _Absent(Device):
    """A GPU that is not here. It serves only planning and selection, which the interpreter does not hinder."""

    def why_no_kernels(self):
        return language.UNAVAILABLE


H100 = _Absent(torch.device("cuda", 0), "NVIDIA H100 80GB HBM3", "sm_90", 132, 227 * 1024)


def is_interpreted(device):
    return device.name == "interpreter"


def solver(solver_id):
    return next(s for s in registry.solvers(solver_id.split(".")[0]) if s.id == solver_id)


def assert_right(solutions, device):
    """Forces solutions of one problem through the checks that Find applies."""
    checker = Checker(solutions[0].problem, device)
    for solution in solutions:
        fault = checker.check(solution.build(device), solution.solver).fault
        assert not fault, f"{solution.solver} ({solution.config}) on '{solution.problem}' on {device.name}: {fault}"


def python_command(*arguments, **variables):
    """The command and environment of a new process, outside the interpreter, that sees this checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    folders = str(ROOT / "src"), environment.get("PYTHONPATH"), str(ROOT / "tests")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return [sys.executable, *map(str, arguments)], environment


def run_python(*arguments, timeout=600, **variables):
    command, environment = python_command(*arguments, **variables)
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, check=False)


def run_with_assembly(script, *arguments, **variables):
    """Runs a script of this folder that reads kernels' assembly, which the usual cache may hold only as binaries."""
    own_cache = Path(os.environ["SOLVENT_CACHE_DIR"], "kernels").resolve().with_name("assembly")
    variables |= {"TRITON_STORE_BINARY_ONLY": "0", "SOLVENT_CACHE_DIR": str(own_cache)}
    return run_python(Path(__file__).with_name(script), *arguments, **variables)


def listed_lines(path):
    """The lines of a file, and of those in the folder with its name, each of which lists one feature's cases."""
    files = [path, *sorted(path.with_suffix("").glob("*.txt"))]
    return [line for file in files for line in file.read_text().splitlines() if line and not line.startswith("#")]


def listed_problems(path):
    """The problems in a file of problem or driver lines. The direction `all` stands for the usual ones."""
    expanded = [
        line.replace(" all ", f" {direction} ")
        for line in listed_lines(path)
        for direction in _ALL.get(line.split()[0], ("fwd", "bwd"))
    ]
    return [problem for line in dict.fromkeys(expanded) for problem in problems_in(line)]


def listed_solutions(path, device):
    """The solutions in a file, each of whose lines has a solver's id, a config's id and a problem."""
    words = (line.split(maxsplit=2) for line in listed_lines(path))
    return [registry.solution(registry.parse_problem(line), device, name, config) for name, config, line in words]


def random(*shape, dtype=torch.float64, grad=False, seed=0):
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    return torch.randn(shape, generator=generator).to(DEVICE.torch_device, dtype).requires_grad_(grad)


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


@dataclass(frozen=True)
class Size(Config):
    size: int


class Sized(Planted):
    """A right solver with a config for each of `sizes`, with more workspace the larger it is."""

    def __init__(self, sizes):
        super().__init__(lambda run, *arguments: run(*arguments[:3]))
        self.sizes = sizes

    def configs(self, problem, device):
        return [Size(size) for size in self.sizes]

    def plan(self, problem, device, config):
        plan = super().plan(problem, device, config)
        return replace(plan, workspace_bytes=plan.workspace_bytes + 256 * config.size)


def store(solver, results, problem=PROBLEM):
    """Records, for each config's id, microseconds or a bad outcome."""
    trials = [
        Trial(solution, result) if isinstance(result, Outcome) else Trial(solution, Outcome.VERIFIED, 0, result / 1e6)
        for config, result in results.items()
        for solution in [registry.solution(problem, DEVICE, solver.id, config)]
    ]
    remember(trials, DEVICE, as_search=True)


def chosen():
    """The solver, config and source that a call of PROBLEM would get now."""
    ranked = select(PROBLEM, DEVICE, CURRENT.get()).chosen
    return ranked.solution.solver.id, str(ranked.solution.config), ranked.source


def tensors():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-3, 4, s.shape, generator=generator).float().to(DEVICE.torch_device) for s in PROBLEM.inputs]


def assert_conv2d_is_right():
    x, w = tensors()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so that the call is PROBLEM
        assert torch.equal(solvent.functional.conv2d(x, w).double(), F.conv2d(x.double(), w.double()))


def past_the_end(tensor):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel())
