"""PyTorch's own batch norm: cuDNN's, MIOpen's or its native one. A fused problem runs as separate operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.core.solver import UNTRUSTED
from solvent.framework.norm_vendors import MAX_CONTIGUOUS_SUM, is_checked, is_trusted, lazy_fallback
from solvent.framework.vendor_solver import Vendor, copy_as
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, INFERENCE, RELU, RUNNING, SAVED, BatchNormProblem
from solvent.ops.batch_norm.solvers import passes
from solvent.runtime.device import Device
from solvent.runtime.launch import INT32_LIMIT

aten = torch.ops.aten
_C: Any = torch._C
_SHORT_SUM, _LONG_SUM = 2**10, 2**16
"""With channels side by side, each thread of the CPU adds its samples one by one in fp32. Over three million, outputs
have been off by a quarter, and one large value among a few thousand costs three digits."""
_MIN_FOLDS, _MAX_DRIFT = 8, 2**-16
_MAX_FROZEN_DEVIATIONS = 2**10


def _needs_short_sums(problem: BatchNormProblem, threads: int) -> bool:
    """Only the statistics of fp32 data are fine enough to show the error of a sum that is not long."""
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
        if problem.stage:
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
        """It scales x before it takes the mean away, and rounds between operators."""
        return 2**-38 if problem.x.dtype == torch.float64 else 2**-10 + 8 * torch.finfo(problem.x.dtype).eps

    def function(self, problem: BatchNormProblem, device: Device) -> Callable[..., Tensors]:
        names, wide = [*problem.named_inputs, *problem.scalars], problem.statistics_type
        # With 16-bit parameters it would return 16-bit statistics, and on the CPU it misreads some views.
        specs = {name: problem.parameter(wide) for name, spec in problem.named_inputs.items() if len(spec.shape) == 1}
        specs |= {name: problem.result for name in problem.named_inputs if name not in specs}
        copied = {name: specs[name] for name, spec in problem.named_inputs.items() if spec != specs[name]}
        if problem.updated and not device.is_gpu:  # they must outlast a first attempt
            copied |= {name: specs[name] for name in RUNNING}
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
    """Without one, it would take the type of its statistics from x."""
    x = given["x"]
    return given["scale"] if "scale" in given else x.new_ones(x.shape[1], dtype=wide)


def _folded(tensor: Tensor, folds: int) -> Tensor:
    return tensor.movedim(1, -1).reshape(-1, folds * tensor.shape[1])


def _is_far_from_zero(given: dict[str, Any]) -> bool:
    """Frozen statistics are exact, so they may be further from 0 than `is_trusted` allows."""
    mean, var = (given[name] for name in RUNNING)
    return not var.addcmul(mean, mean, value=-(_MAX_FROZEN_DEVIATIONS**-2)).min().item() >= -given["eps"]


def _train_folded(given: dict[str, Any], scale: Tensor, folds: int) -> Tensors | None:
    """The output, the mean and invstd, with the running statistics updated. None if one fold outweighs the rest."""
    x, eps = given["x"], given["eps"]
    unused = scale.new_zeros(2, folds * len(scale))  # running statistics, whose type decides that of the results
    means, variances = (
        t.view(folds, -1) for t in torch.batch_norm_update_stats(_folded(x, folds), unused[0], unused[1], 0.0)
    )
    mean = means.mean(0)
    var = variances.add_((means - mean).square_()).mean(0)
    if (variances.amax(0) > (var + eps) * (0.9 * folds)).any():
        return None
    if "momentum" in given:
        samples = x.numel() // len(scale)
        for name, new in zip(RUNNING, (mean, var * (samples / (samples - 1))), strict=True):
            given[name].mul_(1 - given["momentum"]).add_(new, alpha=given["momentum"])
    y = torch.native_batch_norm(x, scale, given.get("bias"), mean, var, False, 0.0, eps)[0]
    return y, mean, (var + eps).rsqrt_()


def _forward(
    given: dict[str, Any], wide: torch.dtype, checks: bool, folds: int, is_frozen: bool, activation: Any, *_: bool
) -> dict[str, Tensor] | None:
    """None if it cannot be trusted."""
    if checks and is_frozen and _is_far_from_zero(given):
        return None
    scale = _scale(given, wide)
    tensors = given["x"], scale, given.get("bias"), *map(given.get, RUNNING)
    arguments = *tensors, not is_frozen, given.get("momentum", 0.0), given["eps"]
    if folds > 1:
        if not (found := _train_folded(given, scale, folds)):
            return None
        y, *saved = found
    elif torch.compiler.is_compiling():
        y, *saved = aten.native_batch_norm(*arguments) if is_frozen else aten._native_batch_norm_legit(*arguments)
    else:
        y, *saved = _C._VariableFunctions._batch_norm_impl_index(*arguments, _C._get_cudnn_enabled())[:3]
    if checks and not is_frozen and not is_trusted(saved[0], saved[1]):
        return None
    if "residual" in given:
        y = y.add_(given["residual"])
    return {"y": activation.value(y) if activation else y, SAVED[0]: saved[0], SAVED[1]: saved[1]}


def _before_activation(given: dict[str, Any], scale: Tensor, is_frozen: bool, activation: Any) -> Tensor:
    """The gradient there. Rounded to 16 bits, the activation's input might cross a kink, except that of a bare ReLU."""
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
    """None if it cannot be trusted."""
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
        vectors = [each if each is None else each.repeat(folds) for each in (scale, *statistics)]
        large = _folded(dz, folds), _folded(x, folds)
        parts = torch.stack(differentiate(*large, *vectors, not is_frozen, eps, [False, True, True])[1:])
        parts, plain = parts.view(2, folds, -1), torch.stack(sums)
        sums = parts.sum(1)
        if wants_dx and not is_frozen and ((plain - sums).abs_() > _MAX_DRIFT * parts.abs_().sum((0, 1))).any():
            return None
    return {"dx": dx, "dscale": sums[0], "dbias": sums[1], "dresidual": dz}


def _goes_to_cudnn(x: Tensor, scale: Tensor, eps: float) -> bool:
    """Where PyTorch would send it there, and cuDNN needs nothing more from the forward pass."""
    if not x.is_contiguous() and x.dim() not in (4, 5):  # PyTorch has channels last for those ranks only
        return False
    backend = _C._select_batch_norm_backend(x, scale, scale, scale, scale, True, eps)
    return backend == _C._BatchNormBackend.Cudnn and not _C._get_cudnn_batch_norm_reserve_space_size(x, True)


SOLVERS = (
    VendorBatchNorm("batch_norm.vendor.fwd", FORWARD),
    VendorBatchNorm("batch_norm.vendor.infer", INFERENCE),
    VendorBatchNorm("batch_norm.vendor.bwd", BACKWARD),
)
