"""PyTorch's own batch norm: cuDNN's, MIOpen's or its native one. A fused problem runs as separate operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import below_autograd, is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.solver import UNTRUSTED
from solvent.framework.norm_vendors import MAX_CONTIGUOUS_SUM, is_checked, is_trusted, lazy_fallback
from solvent.framework.vendor_solver import Vendor, copy_as
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, INFERENCE, RELU, RUNNING, SAVED, BatchNormProblem
from solvent.ops.batch_norm.solvers import passes
from solvent.runtime.device import Device
from solvent.runtime.launch import INT32_LIMIT
from solvent.runtime.torch_internals import (
    batch_norm_with_statistics,
    cudnn_takes_batch_norm,
    is_cudnn_enabled,
    traceable_batch_norm,
)

aten = torch.ops.aten
_SHORT_SUM, _LONG_SUM = 2**10, 2**16
"""In channels last, each thread of the CPU adds its samples one by one in fp32. Over three million, outputs
have been off by a quarter, and one large value among a few thousand costs three digits."""
_MIN_FOLDS, _MAX_DRIFT = 8, 2**-16
_MAX_FOLDED_CHANNELS, _MIN_CHUNK = 2**11, 2**19
"""A call on more channels is slower. One on fewer elements costs more Python than it saves."""
_MAX_FROZEN_DEVIATIONS = 2**10


def _needs_short_sums(problem: BatchNormProblem, threads: int) -> bool:
    """Whether PyTorch's sums would drift. Only the statistics of fp32 data show the error of a moderate one."""
    if not problem.has_adjacent_channels or problem.x.dtype == torch.float64 or problem.direction == INFERENCE:
        return False
    is_fine = problem.direction == FORWARD and problem.x.dtype == torch.float32
    return problem.samples > (_SHORT_SUM if is_fine else _LONG_SUM * threads)


def _folds(problem: BatchNormProblem) -> int:
    """How many neighbouring samples to view as one with more channels, to keep sums short. 0 if no number fits."""
    least = max(_MIN_FOLDS, problem.samples // _SHORT_SUM)
    return next((folds for folds in range(least, 16 * least) if problem.samples % folds == 0), 0)


class VendorBatchNorm(Vendor[BatchNormProblem]):
    def refusal(self, problem: BatchNormProblem, device: Device) -> str | None:
        if problem.stage or problem.skip == "y":
            return "does not run one pass alone"
        if problem.per_activation:
            return "has no per-activation mode"
        if problem.direction == INFERENCE and problem.saved:
            return "takes no inverse deviation"
        if problem.samples == 1 and not problem.is_frozen:
            return "needs more than one sample a channel"
        if problem.x.numel > problem.x.span:
            return "would copy an expanded view"
        if not device.is_gpu and _needs_short_sums(problem, 1) and not _folds(problem):
            return "loses such long sums in channels last on the CPU"
        run = 1 if problem.has_adjacent_channels else problem.samples // problem.x.shape[0]
        if problem.direction == BACKWARD and not device.is_gpu and run > MAX_CONTIGUOUS_SUM:
            return f"loses sums of more than {MAX_CONTIGUOUS_SUM} neighbours on the CPU"
        if problem.direction == BACKWARD and not (problem.saved or problem.running):
            return "needs saved or running statistics"
        return None

    def preference(self, problem: BatchNormProblem, device: Device) -> float:
        if not device.is_gpu or device.why_no_kernels():
            return 0.9
        if problem.x.numel >= INT32_LIMIT // 2:  # cuDNN has refused such problems
            return UNTRUSTED
        if not problem.is_frozen:  # nothing checks its statistics on a GPU, so even the composition comes first
            return 0.15
        return 0.3 if problem.activation or problem.residual else 0.9  # fusion saves passes over memory

    def error_allowance(self, problem: BatchNormProblem) -> float:
        """PyTorch scales x before it takes the mean away, and rounds between operators."""
        return 2**-38 if problem.x.dtype == torch.float64 else 2**-10 + 8 * torch.finfo(problem.x.dtype).eps

    def function(self, problem: BatchNormProblem, device: Device) -> Callable[..., Tensors]:
        names, wide = [*problem.named_inputs, *problem.scalars], problem.statistics_type
        # With 16-bit parameters it would return 16-bit statistics, and on the CPU it misreads some views.
        specs = {name: problem.parameter(wide) for name, spec in problem.named_inputs.items() if len(spec.shape) == 1}
        specs |= {name: problem.result for name in problem.named_inputs if name not in specs}
        copied = {name: specs[name] for name, spec in problem.named_inputs.items() if spec != specs[name]}
        compute, outputs = _backward if problem.direction == BACKWARD else _forward, list(problem.named_outputs)
        written_back = [(i, names[i]) for i in problem.updated if names[i] in copied]
        own = next(solver for solver in passes.SOLVERS if solver.direction == problem.direction)
        redo, folds = lazy_fallback(own, problem, device), _folds(problem)
        facts = problem.is_frozen, problem.activation, "dx" in outputs, "dscale" in outputs

        def function(*inputs: Any) -> Tensors:
            given, checks = dict(zip(names, inputs, strict=True)), is_checked(device)
            for name, spec in copied.items():
                is_vector = len(spec.shape) == 1
                given[name] = given[name].to(wide, copy=True) if is_vector else copy_as(given[name], spec)
            is_long = checks and _needs_short_sums(problem, torch.get_num_threads())
            if not (results := compute(given, wide, checks, folds if is_long else 1, *facts)):
                return redo(inputs)
            for position, name in written_back:
                inputs[position].copy_(given[name])
            return [results[name] for name in outputs]

        return function


def _scale(given: dict[str, Any], wide: torch.dtype) -> Any:
    """The scale, or ones. Without one, PyTorch would take the type of its statistics from x."""
    x = given["x"]
    return given["scale"] if "scale" in given else x.new_ones(x.shape[1], dtype=wide)


@functools.lru_cache(256)
def _chunks(folds: int, channels: int, elements: int) -> int:
    """Into how many calls to divide the folds, so that one call's running sums stay in the L1 cache."""
    counts = [count for count in range(1, min(folds, max(1, elements // _MIN_CHUNK)) + 1) if folds % count == 0]
    return next((count for count in counts if folds // count * channels <= _MAX_FOLDED_CHANNELS), counts[-1])


def _folded(tensor: Tensor, folds: int) -> Tensors:
    """Matrices that together have `folds` columns for each channel, and each sample in one of them."""
    chunks = _chunks(folds, tensor.shape[1], tensor.numel())
    return tensor.movedim(1, -1).reshape(chunks, -1, folds // chunks * tensor.shape[1]).unbind()


def _by_fold(results: Sequence[Tensors], folds: int) -> list[Tensor]:
    """Joins the calls' results on `_folded` matrices, so that each has a row for every fold."""
    return [(torch.cat(each) if len(each) > 1 else each[0]).view(folds, -1) for each in zip(*results, strict=True)]


def _is_far_from_zero(mean: Tensor, var: Tensor, eps: float) -> bool:
    """Whether a frozen mean would cost digits. It is exact, so it may be further from 0 than `is_trusted` allows."""
    return not var.addcmul(mean, mean, value=-(_MAX_FROZEN_DEVIATIONS**-2)).min().item() >= -eps


def _train_checked(
    x: Tensor, scale: Tensor, bias: Any, running_mean: Any, running_var: Any, momentum: float, eps: float
) -> Tensors | None:
    """The output, the mean and invstd. None, with the running statistics as they were, if it cannot be trusted."""
    before = None if running_mean is None else torch.cat((running_mean, running_var))
    _, mean, invstd = found = torch.native_batch_norm(x, scale, bias, running_mean, running_var, True, momentum, eps)
    if is_trusted(mean, invstd):
        return found
    if before is not None:
        _write_back((running_mean, running_var), before.chunk(2))
    return None


def _write_back(tensors: Tensors, values: Tensors) -> None:
    with below_autograd():
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value)


def _train_folded(
    x: Tensor, scale: Tensor, bias: Any, running_mean: Any, running_var: Any, momentum: float, eps: float, folds: int
) -> Tensors | None:
    """As `_train_checked`, with each sum taken in `folds` parts. Also None if one part outweighs the rest."""
    chunks = _folded(x, folds)
    # For 16-bit data, the type of the running statistics decides that of the results.
    unused: Any = (None, None) if x.dtype == scale.dtype else scale.new_zeros(2, chunks[0].shape[1]).unbind()
    means, variances = _by_fold(
        [torch.batch_norm_update_stats(chunk, unused[0], unused[1], 0.0) for chunk in chunks], folds
    )
    mean = means.mean(0)
    var = variances.addcmul_(means.sub_(mean), means).mean(0)
    invstd = var.add(eps).rsqrt_()
    if not is_trusted(mean, invstd) or variances.mul_(invstd.square()).max().item() > 0.9 * folds:
        return None
    if running_mean is not None:
        samples = x.numel() // len(scale)
        running_mean.mul_(1 - momentum).add_(mean, alpha=momentum)
        running_var.mul_(1 - momentum).add_(var, alpha=momentum * samples / (samples - 1))
    return torch.native_batch_norm(x, scale, bias, mean, var, False, 0.0, eps)[0], mean, invstd


def with_autograd(problem: BatchNormProblem, device: Device, own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns a forward call that PyTorch runs and differentiates, which spares both passes most of their Python.

    It takes the arguments of `own`, the call through the solvers. That serves whatever PyTorch would get wrong, and is
    itself returned if PyTorch could serve no call.
    """
    is_frozen, wide = problem.is_frozen, problem.statistics_type
    is_plain = problem.x == problem.result and (len(problem.x.shape) in (4, 5) or not problem.channels_last)
    if device.is_gpu or problem.activation or problem.residual or not (problem.scale and is_plain):
        return own
    if 1 in problem.x.shape or _needs_short_sums(problem, 1):  # it misreads some strides of sizes of 1
        return own
    running = problem.running if is_frozen else None
    backward = replace(problem, direction=BACKWARD, dy=problem.result, bias=None, running=running)
    can_differentiate = not (_BACKWARD.why_not(backward, device) or _needs_short_sums(backward, 1))
    widens = problem.scale != wide, problem.running not in (None, wide)

    def run(x: Tensor, _: None, scale: Any, bias: Any, mean: Any, var: Any, eps: float, momentum: float) -> Tensor:
        is_recorded, (widens_parameters, widens_running) = is_differentiating(x, scale, bias, mean, var), widens
        if is_recorded and (not can_differentiate or is_differentiating(mean, var)):  # the latter covers forward mode
            return own(x, None, scale, bias, mean, var, eps, momentum)
        parameters = (scale.float(), bias if bias is None else bias.float()) if widens_parameters else (scale, bias)
        running = (mean.float(), var.float()) if widens_running else (mean, var)
        if not is_frozen and (found := _train_checked(x, *parameters, *running, momentum, eps)):
            if widens_running:
                _write_back((mean, var), running)
            return found[0]
        if is_frozen and not _is_far_from_zero(*running, eps):
            if is_recorded and not widens_running:  # a call in training may update them before the backward pass
                running = mean.clone(), var.clone()
            return torch.native_batch_norm(x, *parameters, *running, False, 0.0, eps)[0]
        return own(x, None, scale, bias, mean, var, eps, momentum)

    return run


def _forward(
    given: dict[str, Any], wide: torch.dtype, checks: bool, folds: int, is_frozen: bool, activation: Any, *_: bool
) -> dict[str, Tensor] | None:
    """The forward problem's outputs, or None if they cannot be trusted."""
    momentum, eps = given.get("momentum", 0.0), given["eps"]
    if checks and is_frozen and _is_far_from_zero(given["running_mean"], given["running_var"], eps):
        return None
    tensors = given["x"], _scale(given, wide), given.get("bias"), given.get("running_mean"), given.get("running_var")
    arguments = *tensors, not is_frozen, momentum, eps
    if checks and not is_frozen:
        found = _train_folded(*tensors, momentum, eps, folds) if folds > 1 else _train_checked(*tensors, momentum, eps)
    elif torch.compiler.is_compiling():
        found = aten.native_batch_norm(*arguments) if is_frozen else traceable_batch_norm(*arguments)
    else:
        found = batch_norm_with_statistics(*arguments, is_cudnn_enabled())
    if not found:
        return None
    y, mean, invstd = found[:3]
    if "residual" in given:
        y = y.add_(given["residual"])
    return {"y": activation.value(y) if activation else y, "saved_mean": mean, "saved_invstd": invstd}


def _before_activation(given: dict[str, Any], scale: Tensor, is_frozen: bool, activation: Any) -> Tensor:
    """The gradient of the activation's input. In 16 bits that input might cross a kink, except a bare ReLU's."""
    x, dy = given["x"], given["dy"]
    if not activation:
        return dy  # type: ignore[no-any-return]
    if (z := given.get("y")) is None:
        x = x if activation == RELU and "residual" not in given else x.to(scale.dtype)
        if is_frozen:
            mean, var, eps = given["running_mean"], given["running_var"], given["eps"]
        else:
            scale, mean, var, eps = scale * given["saved_invstd"], given["saved_mean"], torch.ones_like(scale), 0.0
        z = torch.native_batch_norm(x, scale, given.get("bias"), mean, var, False, 0.0, eps)[0]
        z = z.add_(given["residual"]) if "residual" in given else z
    return activation.gradient(z, dy.to(z.dtype)).to(dy.dtype)  # type: ignore[no-any-return]


def _backward(
    given: dict[str, Any],
    wide: torch.dtype,
    checks: bool,
    folds: int,
    is_frozen: bool,
    activation: Any,
    wants_dx: bool,
    wants_parameters: bool,
) -> dict[str, Tensor] | None:
    """The backward problem's outputs, or None if they cannot be trusted."""
    if checks and not is_frozen and not is_trusted(given["saved_mean"], given["saved_invstd"]):
        return None
    x, scale, eps = given["x"], _scale(given, wide), given["eps"]
    dz = _before_activation(given, scale, is_frozen, activation)
    nothing = scale[:0] if is_frozen else None
    statistics = [given.get(name) for name in RUNNING] + [given.get(name, nothing) for name in SAVED]
    differentiate, wants_sums = aten.native_batch_norm_backward.default, wants_parameters or folds > 1
    if x.is_cuda and not is_frozen and not torch.compiler.is_compiling() and _goes_to_cudnn(x, scale, eps):
        dx, *sums = aten.cudnn_batch_norm_backward(x, dz, scale, *statistics, eps, x.new_empty(0, dtype=torch.uint8))
    else:
        dx, *sums = differentiate(dz, x, scale, *statistics, not is_frozen, eps, [wants_dx, wants_sums, wants_sums])
    if folds > 1:  # the sums again, in short parts, tell whether dx rests on ones that have drifted
        chunks = list(zip(_folded(dz, folds), _folded(x, folds), strict=True))
        vectors = [each if each is None else each.repeat(folds // len(chunks)) for each in (scale, *statistics)]
        found = [differentiate(*large, *vectors, not is_frozen, eps, [False, True, True])[1:] for large in chunks]
        parts, plain = torch.stack(_by_fold(found, folds)), torch.stack(sums)
        sums = parts.sum(1)
        if wants_dx and not is_frozen and ((plain - sums).abs_() > _MAX_DRIFT * parts.abs_().sum((0, 1))).any():
            return None
    return {"dx": dx, "dscale": sums[0], "dbias": sums[1], "dresidual": dz}


def _goes_to_cudnn(x: Tensor, scale: Tensor, eps: float) -> bool:
    """Whether PyTorch would send the call to cuDNN, and that needs nothing more from the forward pass."""
    if not x.is_contiguous() and x.dim() not in (4, 5):  # PyTorch has channels last for those ranks only
        return False
    return cudnn_takes_batch_norm(x, scale, eps)


_BACKWARD = VendorBatchNorm("batch_norm.vendor.bwd", BACKWARD)
SOLVERS = (
    VendorBatchNorm("batch_norm.vendor.fwd", FORWARD),
    VendorBatchNorm("batch_norm.vendor.infer", INFERENCE),
    _BACKWARD,
)
