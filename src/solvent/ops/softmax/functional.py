"""`softmax` and `log_softmax`, with PyTorch's signatures."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework import custom_ops
from solvent.framework.arguments import check_floats, dimensions, has_no_work
from solvent.framework.autocast import in_type
from solvent.framework.autograd import Operation
from solvent.framework.dispatch import call, dispatch
from solvent.framework.problem import FORWARD
from solvent.framework.vendor_solver import is_left_to_pytorch
from solvent.ops.softmax.problem import SoftmaxProblem

Dims = int | Sequence[int] | None


def softmax(input: Tensor, dim: Dims = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.nn.functional.softmax`. Several dimensions are taken together: MIOpen's instance mode is (1, 2, 3)."""
    return call(_resolve, in_type(dtype, "softmax.int", input), (dim, False))  # type: ignore[no-any-return]


def log_softmax(input: Tensor, dim: Dims = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.nn.functional.log_softmax`, and like `softmax` over several dimensions too."""
    return call(_resolve, in_type(dtype, "log_softmax.int", input), (dim, True))  # type: ignore[no-any-return]


def _resolve(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    (x,), (dim, log) = tensors, arguments
    check_floats({"input": x})
    if isinstance(dim, list | tuple) and not dim:
        raise UsageError("dim must name at least one dimension")
    dims = dimensions(int(x.dim() not in (0, 1, 3)) if dim is None else dim, x.dim())
    if has_no_work(x):
        return lambda x: x.softmax(dims[0]), True
    if not x.dim():
        return lambda x: dispatch(_resolve, (x[None],), (0, log), settings).squeeze(0), True
    problem = SoftmaxProblem(FORWARD, TensorSpec.of(x), dims, log)
    if is_left_to_pytorch(problem, x.device, settings):
        return functools.partial(torch.log_softmax if log else torch.softmax, dim=dims[0]), True
    return Operation(problem, {"x": x}, settings).resolved()


custom_ops.define("softmax", Operation.replay, SoftmaxProblem)
