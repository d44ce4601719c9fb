"""Deep-learning primitives with Triton kernels, on PyTorch tensors."""

from solvent import functional
from solvent.core import log as _log
from solvent.core.options import options
from solvent.errors import SolventError

__version__ = "0.1.0"
__all__ = ["SolventError", "functional", "options"]

_log.configure()
