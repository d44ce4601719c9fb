"""A batch's statistics alone, for a later kernel that normalises as it reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from solvent.core.options import CURRENT, Options
from solvent.errors import UsageError
from solvent.framework.dispatch import dispatch, runner
from solvent.ops.batch_norm.arguments import check, check_running, is_plain, number, problem_of
from solvent.ops.batch_norm.problem import FORWARD


def batch_statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float, eps: float
) -> Sequence[Tensor]:
    """Each channel's mean and invstd, outside autograd. Running statistics are updated as in training."""
    scalars = number(eps, "eps"), number(momentum, "momentum")
    return dispatch(_resolve, (x.detach(), running_mean, running_var), (), CURRENT.get(), *scalars)  # type: ignore[no-any-return]


def _resolve(tensors: Sequence[Any], arguments: tuple[()], settings: Options) -> tuple[Callable[..., Any], bool]:
    x, mean, var = tensors
    check({"input": x, "running_mean": mean, "running_var": var})
    check_running(mean, var, are_needed=False)
    if x.numel() <= x.shape[1] or not (is_plain(mean) and is_plain(var)) or (mean is not None and mean.requires_grad):
        raise UsageError("the statistics alone need several values a channel, and plain running vectors")
    run, cacheable = runner(problem_of(FORWARD, x, saved=True, running=mean, skip="y"), x.device, settings)
    if mean is None:
        return lambda x, mean, var, eps, momentum: run((x, eps)), cacheable
    return lambda *inputs: run(inputs), cacheable
