"""`local_response_norm`, with PyTorch's signature."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework import custom_ops
from solvent.framework.arguments import check_floats, has_no_work, integer, real
from solvent.framework.autocast import in_fp32
from solvent.framework.autograd import Operation
from solvent.framework.dispatch import call, goes_to_pytorch
from solvent.framework.problem import FORWARD
from solvent.ops.lrn.problem import LrnProblem
from solvent.ops.lrn.solvers.vendor import as_in_pytorch
from solvent.runtime.device import describe


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, within_channel: bool = False
) -> Tensor:
    """As `torch.nn.functional.local_response_norm`. `within_channel` lays the window over the spatial dimensions."""
    scalars = real(alpha, "alpha"), real(beta, "beta"), real(k, "k")
    tensors = in_fp32("pow.Tensor_Scalar", input)
    if getattr(input, "ndim", 0) > 3:  # PyTorch's is made of these two
        tensors = in_fp32("avg_pool3d", *tensors)
    return call(_resolve, tensors, (size, within_channel), *scalars)  # type: ignore[no-any-return]


def _resolve(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    (x,), (size, within) = tensors, arguments
    check_floats({"input": x})
    if x.dim() < 3:
        raise UsageError(f"Expected 3D or higher dimensionality input (got {x.dim()} dimensions)")
    if has_no_work(x):
        return lambda x, *_: x.clone(), True
    problem = LrnProblem(FORWARD, TensorSpec.of(x), integer(size, "size"), bool(within))
    if describe(x.device).is_gpu and goes_to_pytorch(problem, x.device, settings):
        return functools.partial(as_in_pytorch, problem), True
    return Operation(problem, {"x": x}, settings).resolved()


custom_ops.define("lrn", Operation.replay, LrnProblem)
