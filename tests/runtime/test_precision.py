"""Solvers keep fp32 whatever PyTorch's switches allow, and leave those switches alone."""

import pytest
from support.helpers import run_python

# A new process, because PyTorch cannot put a switch back as it was.
PROGRAM = """
import sys, torch
from torch.utils._python_dispatch import TorchDispatchMode
from support.helpers import DEVICE, assert_right
from solvent.core import registry
from solvent.core.solver import Solution

backends = torch.backends


def switches():
    leaves = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    return [leaf.fp32_precision for leaf in leaves]


class Watcher(TorchDispatchMode):
    "Sees what another thread would, at each operator."

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert switches() == before, (operator, switches())
        return operator(*arguments, **keywords or {})


exec(sys.argv[1])
before = switches()
for direction in ("fwd", "bwd", "wrw"):
    problem = registry.parse_problem(f"conv {direction} fp32 x=2x32x12x12 w=32x32x3x3")
    for solver in registry.solvers_for(problem):
        is_library = solver.family in ("vendor", "gemm", "fft") or (solver.family == "winograd" and not DEVICE.is_gpu)
        if is_library and not solver.why_not(problem, DEVICE):
            with Watcher():
                assert_right([Solution(problem, solver, solver.configs(problem, DEVICE)[0])], DEVICE)
backends.fp32_precision = "ieee"
print(switches())
"""
CONTROL = PROGRAM.replace('("fwd", "bwd", "wrw")', "()")


@pytest.mark.parametrize(
    "setting", ["pass", "torch.set_float32_matmul_precision('medium')", "backends.mkldnn.conv.fp32_precision = 'bf16'"]
)
def test_strict_problems_leave_no_trace_in_the_switches(setting):
    used, untouched = (run_python("-c", program, setting) for program in (PROGRAM, CONTROL))
    assert not used.returncode, used.stderr
    assert used.stdout == untouched.stdout
