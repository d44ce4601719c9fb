"""Batch norm over a batch that several processes share: each pass is a problem, and a collective joins them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from solvent.activations.spec import Activation
from solvent.core.calls import eager, is_differentiating, is_traced
from solvent.core.dispatch.selection import DRY_RUN
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.errors import UsageError
from solvent.framework.arguments import check_tensors
from solvent.framework.autocast import activated
from solvent.framework.autograd import Gradients
from solvent.framework.binding import bind, picker
from solvent.framework.dispatch import call, dispatch, runner, writes
from solvent.framework.named_problem import Given
from solvent.ops.batch_norm.arguments import (
    SCALARS,
    check,
    check_running,
    is_plain,
    number,
    on_plain_copies,
    problem_of,
)
from solvent.ops.batch_norm.autograd import BatchNormStep, zero_gradients
from solvent.ops.batch_norm.functional import STATISTICS, batch_norm_activation
from solvent.ops.batch_norm.problem import APPLY, BACKWARD, FORWARD, GATHER, MOMENTS, SAVED, TERMS
from solvent.runtime.dtypes import acc_dtype

_STATISTICS = (*SAVED, "saved_count")
_BACKWARD_TENSORS = ("dy", "x", "y", "residual", "scale", "bias", *_STATISTICS)


def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    group: dist.ProcessGroup | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(...) + residual)` in training, with the statistics of the inputs of all ranks of `group`.

    Every rank must call it, and later its backward pass, even with an empty batch. The gradients of weight and
    bias are those of this rank's samples, as in `torch.nn.SyncBatchNorm`.
    """
    tensors = input, residual, weight, bias, running_mean, running_var
    if is_dynamo_compiling():
        return eager(_normalize, tensors, activation, eps, momentum, group)  # type: ignore[no-any-return]
    return _normalize(tensors, activation, eps, momentum, group)


def _normalize(tensors: tuple[Any, ...], activation: str | None, eps: Any, momentum: Any, group: Any) -> Tensor:
    if is_traced() and not DRY_RUN.get():
        raise UsageError("torch.export and make_fx cannot record sync_batch_norm")
    if not (dist.is_available() and dist.is_initialized()):
        raise UsageError("sync_batch_norm needs a process group; call torch.distributed.init_process_group first")
    if (ranks := dist.get_world_size(group)) < 1:
        raise UsageError("this process is not a member of the group given to sync_batch_norm")
    # The group stays out of the call's key, or the cache would keep it alive after it is destroyed.
    numbers = number(eps, "eps"), number(momentum, "momentum")
    return call(_resolve, tensors, (activation, ranks), *numbers, group)  # type: ignore[no-any-return]


class _SyncStep(BatchNormStep, node="SolventSyncBatchNorm"):
    """The forward pass. Its last scalar is the process group."""

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        if is_differentiating(*given.values()):
            raise UsageError("sync_batch_norm has no second derivative, so its backward pass refuses create_graph")
        (eps, _, group), tensors = scalars, tuple(map(given.get, _BACKWARD_TENSORS))
        found = dispatch(_resolve_backward, tensors, (self.activation, "x" in wanted), self.settings, eps, group)
        return {"dresidual": given["dy"], **found}

    def tangent(self, given: Given, scalars: Sequence[Any]) -> Tensor:
        raise UsageError("sync_batch_norm has no forward-mode derivative")


def _of_all_ranks(mine: Tensor, ranks: int, group: Any) -> Tensor:
    if DRY_RUN.get():  # the other ranks take no part in a dry run
        return mine.repeat(ranks, 1)
    moments = mine.new_empty(ranks * len(MOMENTS), mine.shape[1])
    # PyTorch 2.13 warns about the older name.
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(moments, mine, group)
    return moments


def _add_over_ranks(terms: Tensor, group: Any) -> None:
    if not DRY_RUN.get():
        dist.all_reduce(terms[TERMS.index("level") :], group=group)


def _dummy_sample(empty: Tensor) -> Tensor:
    """One sample, to which a rank without any applies the moments for its running statistics. No problem is empty."""
    return empty.new_zeros(1, empty.shape[1])


@writes(lambda *_: STATISTICS)
def _resolve(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    (x, residual, weight, bias, mean, var), (name, ranks) = tensors, arguments
    check({"input": x, "weight": weight, "bias": bias, "running_mean": mean, "running_var": var})
    check_running(mean, var, are_needed=False)
    if residual is not None:
        check_tensors({"input": x, "residual": residual})
    activation = None if name is None else Activation.parse(name)

    def alone(x: Tensor, residual: Any, weight: Any, bias: Any, mean: Any, var: Any, *scalars: Any) -> Tensor:
        eps, momentum, _ = scalars
        return batch_norm_activation(
            x, mean, var, weight, bias, True, momentum, eps, activation=name, residual=residual
        )

    def unfused(x: Tensor, residual: Any, weight: Any, bias: Any, mean: Any, var: Any, *scalars: Any) -> Tensor:
        z: Tensor = dispatch(_resolve, (x, None, weight, bias, mean, var), (None, ranks), settings, *scalars)
        return activated(activation, z if residual is None else z + residual)

    if x.is_meta or not x.shape[1]:  # there is nothing to exchange
        return alone, True
    is_alike = residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype)
    if not is_alike or (activation and not activation.can_fuse):
        return unfused, True
    if not all(map(is_plain, (weight, bias, mean, var))):
        return on_plain_copies(_resolve, arguments, settings, True), True
    gather, cacheable = None, True
    large = 1 if residual is None else 2
    if x.numel():
        gather, cacheable = runner(problem_of(FORWARD, x, stage=GATHER), x.device, settings)
    else:
        x, residual = _dummy_sample(x), None
    fields = {"residual": residual, "scale": weight, "bias": bias, "running": mean, "activation": activation}
    problem = problem_of(FORWARD, x, saved=True, stage=APPLY, ranks=ranks, **fields)
    (apply, may_cache), scalar_count = runner(problem, x.device, settings), len(problem.scalars)

    def run(inputs: Sequence[Any]) -> Tensors:
        """Gathers this rank's moments, of which an empty batch has none, and applies those of all ranks."""
        present, (eps, *momentum, group) = inputs[: -scalar_count - 1], inputs[-scalar_count - 1 :]
        x = present[0]
        mine = gather([x, eps])[0] if gather else x.new_zeros(len(MOMENTS), x.shape[1], dtype=torch.float64)
        moments = _of_all_ranks(mine, ranks, group)
        y, *saved = apply([*(present if gather else (_dummy_sample(x), *present[large:])), moments, eps, *momentum])
        return y if gather else torch.empty_like(x), *saved

    scalars = (*SCALARS, "group")
    step = _SyncStep(
        run, cacheable and may_cache, tensors, activation, settings, statistics=_STATISTICS, scalars=scalars
    )
    return step.resolved()


def _resolve_backward(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Gradients], bool]:
    given, (activation, wants_dx) = dict(zip(_BACKWARD_TENSORS, tensors, strict=True)), arguments
    x, names = given["x"], (*_BACKWARD_TENSORS, "eps", "group")
    check({"input": x, "grad_out": given["dy"]})

    def without_samples(*items: Any) -> Gradients:
        given = dict(zip(names, items, strict=True))
        if wants_dx:
            terms = given["x"].new_zeros(len(TERMS), given["x"].shape[1], dtype=acc_dtype(given["x"].dtype))
            _add_over_ranks(terms, given["group"])
        return zero_gradients(given)

    if not x.numel():
        return without_samples, True
    fields = {name: given[name] for name in ("dy", "y", "residual")} | {"activation": activation}
    first = problem_of(BACKWARD, x, saved=True, stage=GATHER, scale=given["scale"], bias=given["bias"], **fields)
    gather, cacheable = bind(first, [given[name] for name in first.named_inputs], settings)
    first_inputs, outputs = picker(names, (*first.named_inputs, "eps")), tuple(first.named_outputs)
    # ReLU's gradient is exact in any type, so the second pass can read it in place of two tensors.
    rereads = given["y"] is not None
    if wants_dx:
        second = problem_of(BACKWARD, x, stage=APPLY, **({"dy": first.result} if rereads else fields))
        apply, may_cache = runner(second, x.device, settings)
        sources = ["dresidual" if rereads and name == "dy" else name for name in second.named_inputs]
        second_inputs, cacheable = picker((*names, *outputs), (*sources, "eps")), cacheable and may_cache

    def run(*items: Any) -> Gradients:
        gathered, (*_, group) = gather(first_inputs(items)), items
        found = dict(zip(outputs, gathered, strict=True))
        if wants_dx:
            _add_over_ranks(found["terms"], group)
            (found["dx"],) = apply(second_inputs((*items, *gathered)))
        return found

    return run, cacheable
