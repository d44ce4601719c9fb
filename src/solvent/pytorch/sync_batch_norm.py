"""Batch norm over a batch that several processes share: each pass is a problem, and a collective joins them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from solvent.framework.dispatch import call, dispatch, runner, writes
from solvent.ops.batch_norm.arguments import check, check_running, is_plain, number, on_plain_copies, plain, problem_of
from solvent.ops.batch_norm.autograd import Forward, Gradients, of_nothing
from solvent.ops.batch_norm.functional import STATISTICS, batch_norm_activation
from solvent.ops.batch_norm.problem import APPLY, BACKWARD, FORWARD, GATHER, MOMENTS, TERMS
from solvent.runtime.dtypes import acc_dtype

_Run = Callable[[Any], Tensors]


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


@dataclass(frozen=True)
class _Synchronized(Forward):
    """`run` applies the moments of all ranks, and `gather` takes this one's. An empty batch has none."""

    gather: _Run | None
    ranks: int
    group: Any

    def compute(self, arguments: Sequence[Any]) -> Tensors:
        x, residual, *vectors, eps, momentum = arguments[:8]
        mine = self.gather([x, eps])[0] if self.gather else x.new_zeros(len(MOMENTS), x.shape[1], dtype=torch.float64)
        moments = _of_all_ranks(mine, self.ranks, self.group)
        large = (x, residual) if self.gather else (_stand_in(x),)
        inputs = [tensor for tensor in (*large, *vectors) if tensor is not None]
        y, *saved = self.run([*inputs, moments, eps, *[momentum] * (vectors[-1] is not None)])
        return y if self.gather else torch.empty_like(x), *saved

    def backward(self, dy: Tensor, saved: tuple[Any, ...], wanted: tuple[bool, bool], eps: float) -> Gradients:
        if is_differentiating(dy, *saved):
            raise UsageError("sync_batch_norm has no second derivative, so its backward pass refuses create_graph")
        # A saved-tensor hook may hand back any strides.
        tensors, arguments = (dy, *saved[:3], *map(plain, saved[3:])), (self.activation, wanted[0])
        return dispatch(_resolve_backward, tensors, arguments, self.settings, eps, self.group)  # type: ignore[no-any-return]

    def tangent(self, saved: tuple[Any, ...], tangents: Sequence[Any], eps: float) -> Tensor:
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


def _stand_in(empty: Tensor) -> Tensor:
    """A problem is never empty. A rank without samples applies the moments to this, for its running statistics."""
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

    def alone(x: Tensor, residual: Any, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Tensor:
        given = x, mean, var, weight, bias, True, rest[1], rest[0]
        return batch_norm_activation(*given, activation=name, residual=residual)

    def unfused(x: Tensor, residual: Any, *rest: Any) -> Tensor:
        z: Tensor = dispatch(_resolve, (x, None, *rest[:4]), (None, ranks), settings, *rest[4:])
        z = z if residual is None else z + residual
        return activation.value(z) if activation else z

    if x.is_meta or not x.shape[1]:  # there is nothing to exchange
        return alone, True
    is_alike = residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype)
    if not is_alike or (activation and not activation.can_fuse):
        return unfused, True
    if not all(map(is_plain, tensors[2:])):
        return on_plain_copies(_resolve, arguments, settings, True), True
    gather, cacheable = None, True
    if x.numel():
        gather, cacheable = runner(problem_of(FORWARD, x, stage=GATHER), x.device, settings)
    else:
        x, residual = _stand_in(x), None
    fields = {"residual": residual, "scale": weight, "bias": bias, "running": mean, "activation": activation}
    apply, is_too = runner(problem_of(FORWARD, x, saved=True, stage=APPLY, ranks=ranks, **fields), x.device, settings)

    def run(*given: Any) -> Tensor:
        return _Synchronized(apply, True, activation, settings, gather, ranks, given[8])(*given[:8])[0]

    return run, cacheable and is_too


def _resolve_backward(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Gradients], bool]:
    """`tensors` are dy, x, y, residual, weight, bias and the three saved vectors."""
    (dy, x, y, residual, weight, bias, *_), (activation, wants_dx) = tensors, arguments
    check({"input": x, "grad_out": dy})

    def without_samples(*given: Any) -> Gradients:
        x, group = given[1], given[-1]
        if wants_dx:
            _add_over_ranks(x.new_zeros(len(TERMS), x.shape[1], dtype=acc_dtype(x.dtype)), group)
        return of_nothing(*given)

    if not x.numel():
        return without_samples, True
    fields = {"dy": dy, "y": y, "residual": residual, "activation": activation}
    first = problem_of(BACKWARD, x, saved=True, stage=GATHER, scale=weight, bias=bias, **fields)
    # ReLU's gradient is exact in any type, so the second pass can read it in place of two tensors.
    rereads, names = y is not None, list(first.named_outputs)
    gather, cacheable = runner(first, x.device, settings)
    if wants_dx:
        second = problem_of(BACKWARD, x, stage=APPLY, **({"dy": first.result} if rereads else fields))
        apply, is_too = runner(second, x.device, settings)
        cacheable &= is_too

    def run(*given: Any) -> Gradients:
        dy, x, _, residual, *_, eps, group = given
        found = dict(zip(names, gather([item for item in given[:-1] if item is not None]), strict=True))
        if wants_dx:
            _add_over_ranks(found["terms"], group)
            inputs = found["dresidual"] if rereads else dy, x, residual, found["terms"], eps
            (found["dx"],) = apply([item for item in inputs if item is not None])
        return found

    return run, cacheable
