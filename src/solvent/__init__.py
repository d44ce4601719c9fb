"""Deep-learning primitives with Triton kernels, on PyTorch tensors."""

from solvent import _old_pickles, functional, optim
from solvent._immediate import Solution, solutions
from solvent._tune import tune
from solvent.core import log as _log
from solvent.core.options import options
from solvent.errors import SolventError
from solvent.miopen import variables as _miopen_variables
from solvent.ops.fusion_plan.plan import FusionPlan
from solvent.pytorch import backend as _backend
from solvent.pytorch.accelerate import accelerate, restore
from solvent.pytorch.report import report
from solvent.runtime import environment as _environment

__version__ = "0.1.0"
__all__ = [
    "FusionPlan",
    "Solution",
    "SolventError",
    "accelerate",
    "functional",
    "optim",
    "options",
    "report",
    "restore",
    "solutions",
    "tune",
]

_environment.add_aliases(_miopen_variables.translate)
_log.configure()
_backend.register()
_old_pickles.register()
