"""PyTorch's own batch norm: cuDNN's, MIOpen's or its native one. A fused problem runs as separate operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, INFERENCE, RUNNING, SAVED, BatchNormProblem
from solvent.ops.common.vendor import Vendor, copy_as
from solvent.runtime.device import Device
from solvent.runtime.launch import INT32_LIMIT

aten = torch.ops.aten
_C: Any = torch._C
_LONGEST_PLAIN_SUM = 2**16


def _drifts(problem: BatchNormProblem) -> bool:
    """It adds these one by one in fp32. With three million samples, outputs have been off by a quarter."""
    return problem.has_adjacent_channels and problem.x.dtype != torch.float64 and problem.samples > _LONGEST_PLAIN_SUM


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
        if problem.direction == FORWARD and not device.is_gpu and _drifts(problem):
            return f"loses the mean of more than {_LONGEST_PLAIN_SUM} samples in channels last on the CPU"
        if problem.direction == BACKWARD and not (problem.saved or problem.running):
            return "needs saved or running statistics"
        if problem.direction == BACKWARD and problem.activation and not problem.y:
            return "needs the activation's output"
        return None

    def preference(self, problem: BatchNormProblem, device: Device) -> float:
        if problem.direction == FORWARD:  # its statistics lose their digits on data far from 0
            return 0.1
        # On a GPU, fusion saves passes over memory; and near 32-bit limits, cuDNN has refused problems.
        is_fused = bool(problem.activation or problem.residual)
        return 0.3 if device.is_gpu and (is_fused or problem.x.numel >= INT32_LIMIT // 2) else 0.9

    def error_allowance(self, problem: BatchNormProblem) -> float:
        """It scales x before it takes the mean away, and rounds between operators."""
        return 2**-38 if problem.x.dtype == torch.float64 else 2**-10 + 8 * torch.finfo(problem.x.dtype).eps

    def function(self, problem: BatchNormProblem, device: Device) -> Callable[..., Tensors]:
        names, wide = [*problem.named_inputs, *problem.scalars], problem.statistics_type
        # With 16-bit parameters it would return 16-bit statistics, and on the CPU it misreads some views.
        specs = {name: problem.parameter(wide) for name, spec in problem.named_inputs.items() if len(spec.shape) == 1}
        specs |= {name: problem.result for name in problem.named_inputs if name not in specs}
        copied = {name: specs[name] for name, spec in problem.named_inputs.items() if spec != specs[name]}
        compute, outputs = _backward if problem.direction == BACKWARD else _forward, list(problem.named_outputs)
        written_back = [(i, names[i]) for i in problem.updated if names[i] in copied]
        facts = problem.is_frozen, problem.activation, "dx" in outputs, "dscale" in outputs

        def function(*inputs: Any) -> Tensors:
            given = dict(zip(names, inputs, strict=True))
            for name, spec in copied.items():
                given[name] = copy_as(given[name], spec)
            results = compute(given, wide, *facts)
            for position, name in written_back:
                inputs[position].copy_(given[name])
            return [results[name] for name in outputs]

        return function


def _scale(given: dict[str, Any], wide: torch.dtype) -> Any:
    """Without one, it would take the type of its statistics from x."""
    x = given["x"]
    return given["scale"] if "scale" in given else x.new_ones(x.shape[1], dtype=wide)


def _forward(given: dict[str, Any], wide: torch.dtype, is_frozen: bool, activation: Any, *_: bool) -> dict[str, Tensor]:
    tensors = given["x"], _scale(given, wide), given.get("bias"), *map(given.get, RUNNING)
    arguments = *tensors, not is_frozen, given.get("momentum", 0.0), given["eps"]
    if torch.compiler.is_compiling():
        y, *saved = aten.native_batch_norm(*arguments) if is_frozen else aten._native_batch_norm_legit(*arguments)
    else:
        y, *saved = _C._VariableFunctions._batch_norm_impl_index(*arguments, _C._get_cudnn_enabled())[:3]
    if "residual" in given:
        y = y.add_(given["residual"])
    return {"y": activation.value(y) if activation else y, SAVED[0]: saved[0], SAVED[1]: saved[1]}


def _backward(
    given: dict[str, Any], wide: torch.dtype, is_frozen: bool, activation: Any, wants_dx: bool, wants_parameters: bool
) -> dict[str, Tensor]:
    x, scale, eps = given["x"], _scale(given, wide), given["eps"]
    dz = aten.threshold_backward(given["dy"], given["y"], 0) if activation else given["dy"]
    nothing = scale[:0] if is_frozen else None
    statistics = [given.get(name) for name in RUNNING] + [given.get(name, nothing) for name in SAVED]
    if x.is_cuda and not is_frozen and not torch.compiler.is_compiling() and _goes_to_cudnn(x, scale, eps):
        results = aten.cudnn_batch_norm_backward(x, dz, scale, *statistics, eps, x.new_empty(0, dtype=torch.uint8))
    else:
        mask = [wants_dx, wants_parameters, wants_parameters]
        results = aten.native_batch_norm_backward(dz, x, scale, *statistics, not is_frozen, eps, mask)
    return dict(zip(("dx", "dscale", "dbias", "dresidual"), (*results, dz), strict=True))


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
