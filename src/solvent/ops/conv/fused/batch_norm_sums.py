"""Lets the dgrad kernel of a convolution gather the backward sums of the norm that gave it its input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.cost_model import BYTES_PER_SECOND, LAUNCH_SECONDS
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.solver import Solution
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.autograd import Gradients
from solvent.framework.binding import picker
from solvent.framework.dispatch import runner
from solvent.framework.named_problem import Given
from solvent.kernels import sm90_wgmma
from solvent.ops.batch_norm.arguments import problem_of
from solvent.ops.batch_norm.problem import APPLY, BACKWARD
from solvent.ops.conv.fused.batch_norm_links import LINKED, SHORTCUT, NormKind
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.prologue import PIECEWISE_LINEAR
from solvent.ops.conv.selection import is_available, loses_at_most, runner_if
from solvent.ops.conv.solvers.sm90.sums import PLAIN, SOLVER, can_gather
from solvent.ops.conv.sums_problem import SumsProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div

_MIN_BYTES = 2**20
"""The gradient's size below which gathering takes longer than the pass that it saves."""
_POINTWISE_WORK, _FILTER_WORK, _SMOOTH_SLOPE = 0.6, 1.5, 1.45
"""The epilogue's instructions, in the time of passes over the gradient, as estimated from an H100. A larger filter's
MMAs compete with them for shared memory. The last is the factor for a slope that needs an exponential."""
_GROUP_FILTER_WORK, _GROUP_SECONDS = 0.8, 5e-6
"""That work before a larger filter, and the cost of one more launch, as measured for group norms on an H100."""
_EPILOGUE_ALONE = 2.5
"""The passes that the kernel takes however short its GEMM is, as before a layer with few filters."""


def pays(problem: SumsProblem, device: Device, settings: Options) -> bool:
    """Whether the pass that gathering saves takes longer than the epilogue and any loss of the plain problem's best."""
    conv, activation, is_group = problem.conv, problem.activation, bool(problem.norm_groups)
    size, channels = conv.x.numel * conv.dtype.itemsize, conv.w.shape[1]
    is_smooth = activation is not None and activation.name not in PIECEWISE_LINEAR
    if is_smooth and not (is_group and conv.taps > 1):  # it measured slower in a whole network with batch norm and SiLU
        return False
    if size < _MIN_BYTES or not is_available(SOLVER, problem, device, settings):
        return False
    one_pass, padding = size / BYTES_PER_SECOND, ceil_div(channels, sm90_wgmma.ROWS) * sm90_wgmma.ROWS / channels
    work = _POINTWISE_WORK if conv.taps == 1 else _GROUP_FILTER_WORK if is_group else _FILTER_WORK
    gemm = PLAIN.seconds(conv, device, SOLVER.configs(problem, device)[0]) / one_pass
    added = max(
        work * padding * (_SMOOTH_SLOPE if is_smooth else 1),
        _EPILOGUE_ALONE * padding - gemm,
        (problem.bytes - conv.bytes) / size,
    )
    saved = 2 * (1 + problem.after_residual + problem.shortcut) - added
    if (margin := saved * one_pass + (-_GROUP_SECONDS if is_group else LAUNCH_SECONDS)) < 0:
        return False
    return loses_at_most(margin, conv, functools.partial(can_gather, problem, device), device, settings)


def _plain(solution: Solution) -> Solution | None:
    problem: Any = solution.problem
    return Solution(problem.conv, PLAIN, solution.config) if solution.solver is SOLVER else None


def bind_gathering(
    conv: ConvProblem, kind: NormKind, y: Tensor, linked: Sequence[Any], settings: Options
) -> tuple[Callable[..., Tensors], bool] | None:
    """What runs dgrad with the sums, and whether it may be cached. None if that does not pay.

    It takes the convolution's gradient, weight and residual, the norm's output `y`, and the `LINKED` tensors.
    """
    (x, mask, scale, shift, mean, *_), (name, after_residual) = linked, kind
    if not conv.x == TensorSpec.of(x) == TensorSpec.of(y):
        return None
    scale, shift = (None if vector is None else vector.dtype for vector in (scale, shift))
    activation = Activation.parse(name) if name else None
    groups = int(mean.shape[1]) if mean.dim() > 1 else None  # only a group norm has a mean for each sample
    problem = SumsProblem(
        conv, activation, scale, shift, after_residual, mask is not None, linked[-1] is not None, groups
    )
    if not (found := runner_if(pays, _plain, problem, x.device, settings)):
        return None
    (run, cacheable), inputs = found, picker(("y", "w", "residual", "norm_output", *LINKED), problem.named_inputs)
    return lambda *given: run(inputs(given)), cacheable


def bind_applying(kind: NormKind, given: Given, settings: Options) -> tuple[Callable[..., Gradients], bool]:
    """Like `bind_gradients`, for a call that gets the gathered sums after eps.

    If those of a shortcut's norm are among them, the entry `shortcut` has that norm's dx, dscale and dbias.
    """
    (name, after_residual), dy, x = kind, given["dy"], given["x"]
    activation, other = Activation.parse(name) if name and not after_residual else None, given.get(SHORTCUT[0])
    fields = {"dy": dy, "activation": activation, "residual": other, "residual_norm": other is not None}
    run, cacheable = runner(problem_of(BACKWARD, x, stage=APPLY, **fields), x.device, settings)
    inputs = picker((*given, "eps", "sums"), ("dy", "x", *SHORTCUT[: other is not None], "eps", "sums"))

    def gradients(*items: Any) -> Gradients:
        *tensors, eps, (terms, dscale, dbias, *of_shortcut) = inputs(items)
        dx, *more = run((*tensors, terms, *of_shortcut[:1], eps))
        return {"dx": dx, "dscale": dscale, "dbias": dbias, "shortcut": (*more, *of_shortcut[1:])}

    return gradients, cacheable
