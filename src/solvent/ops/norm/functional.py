"""Layer, RMS, group and instance norm, with PyTorch's signatures, and their fused forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.dlpack import imported, is_array
from solvent.core.options import Options, applied
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_floats, has_no_work, integer, real, size
from solvent.framework.autocast import in_fp32
from solvent.framework.dispatch import call, dispatch, has_kernels, runner, writes
from solvent.framework.memory_format import hides_channels_last
from solvent.framework.named_problem import Given
from solvent.framework.problem import FORWARD
from solvent.ops.activation.functional import resolve_activation
from solvent.ops.batch_norm.functional import STATISTICS, batch_norm
from solvent.ops.norm.autograd import normalizing
from solvent.ops.norm.problem import NormProblem
from solvent.ops.tensor_op.functional import add
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.precision import wants_determinism
from solvent.runtime.torch_internals import is_any_autocast_enabled

Sizes = int | Sequence[int]


def layer_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    tensors = in_fp32("layer_norm", input, None, weight, bias)
    return call(_resolve_layer, tensors, (normalized_shape, False), real(eps, "eps"))  # type: ignore[no-any-return]


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(input + residual, ...)` and that sum, in one pass if the two have one shape and type."""
    if not isinstance(residual, Tensor) and not is_array(residual):
        raise TypeError(f"residual must be a tensor, not {type(residual).__name__}")
    if is_any_autocast_enabled():  # the sum and the norm may then have different types
        total = add(input, residual)
        return layer_norm(total, normalized_shape, weight, bias, eps), total
    return call(_resolve_layer, (input, residual, weight, bias), (normalized_shape, False), real(eps, "eps"))  # type: ignore[no-any-return]


def rms_norm(input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """As `torch.nn.functional.rms_norm`, which is MIOpen's T5 layer norm."""
    tensors = in_fp32("rms_norm", input, None, weight, None)
    if eps is None:
        dtype = input.dtype if isinstance(input, Tensor) else getattr(imported(input), "dtype", None)
        eps = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    return call(_resolve_layer, tensors, (normalized_shape, True), real(eps, "eps"))  # type: ignore[no-any-return]


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """As `torch.nn.functional.group_norm`. It keeps channels last on a GPU too."""
    return group_norm_activation(input, num_groups, weight, bias, eps, activation=None)


def group_norm_activation(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = "silu",
) -> Tensor:
    """`activation(group_norm(...))`, in the passes over memory that group norm alone takes."""
    tensors = in_fp32("group_norm", input, None, weight, bias)
    return call(_resolve_group, tensors, (num_groups, activation, False, False, False), real(eps, "eps"))  # type: ignore[no-any-return]


def group_statistics(input: Tensor, num_groups: int, eps: float) -> Sequence[Tensor]:
    """A group norm's mean and invstd, each of the shape [samples, groups]. They are not differentiable."""
    return call(_resolve_statistics, (input.detach(),), (num_groups,), real(eps, "eps"))  # type: ignore[no-any-return]


def fused_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    activation: str | None,
    statistics: Sequence[Tensor] = (),
    shortcut: Tensor | None = None,
    per_sample: bool = False,
    link: Any = None,
    defers: bool = False,
) -> Tensor:
    """`group_norm_activation` with the further fields of `NormProblem`.

    `statistics` may have the input's `group_statistics`. The gradient is that of the whole norm all the same. With a
    `shortcut`, the activation's slope must follow from its result. A `NormLink` joins a norm with neither that nor
    `per_sample` to the convolution that reads its result. If it `defers` to that, given its `statistics`, it returns
    the input in place of the result.
    """
    tensors = in_fp32("group_norm", input, None, weight, bias)
    if statistics or shortcut is not None:
        tensors = *tensors, shortcut, *(each.view(*each.shape, *(1,) * (input.dim() - 1)) for each in statistics)
    arguments, links = (num_groups, activation, per_sample, bool(link), defers), [link] * bool(link)
    return call(_resolve_group, tensors, arguments, *links, real(eps, "eps"))  # type: ignore[no-any-return]


def channel_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    rms: bool,
    clamped: bool,
    activation: str | None,
    channels_last: bool,
    shortcut: Tensor | None = None,
) -> Tensor:
    """Layer or RMS norm over each pixel's channels, and an activation. See `NormProblem` for the other arguments."""
    tensors: tuple[Any, ...] = input.movedim(1, -1), None, weight, bias
    if shortcut is not None:
        tensors += (shortcut.movedim(1, -1),)
    arguments = rms, clamped, activation, channels_last
    return call(_resolve_channel, tensors, arguments, real(eps, "eps")).movedim(-1, 1)  # type: ignore[no-any-return]


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.instance_norm`."""
    if not use_input_stats:
        if running_mean is None or running_var is None:
            raise UsageError("Expected running_mean and running_var to be defined when use_input_stats is false")
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps).contiguous()
    tensors = input, None, weight, bias, running_mean, running_var
    return call(_resolve_instance, tensors, (), real(eps, "eps"), real(momentum, "momentum"))  # type: ignore[no-any-return]


def _resolve_layer(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Any], bool]:
    (x, residual, weight, bias), (sizes, rms) = tensors, arguments
    check_floats({"input": x, "residual": residual, "weight": weight, "bias": bias})

    def unfused(x: Tensor, residual: Tensor, weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor]:
        with applied(settings):
            total = add(x, residual)
        return dispatch(_resolve_layer, (total, None, weight, bias), arguments, settings, eps), total

    if residual is not None and ((residual.shape, residual.dtype) != (x.shape, x.dtype) or has_no_work(x)):
        return unfused, True
    shape = [size(each, "normalized_shape") for each in (sizes if isinstance(sizes, list | tuple) else [sizes])]
    if not shape:
        raise UsageError("Expected normalized_shape to be at least 1-dimensional, but got normalized_shape = []")
    for name, tensor in {"weight": weight, "bias": bias}.items():
        if tensor is not None and list(tensor.shape) != shape:
            raise UsageError(
                f"Expected {name} to be of same shape as normalized_shape, "
                f"but got {name} of shape {list(tensor.shape)} and normalized_shape = {shape}"
            )
    if list(x.shape[-len(shape) :]) != shape:
        raise UsageError(
            f"Given normalized_shape={shape}, expected input with shape [*, {str(shape)[1:]}, "
            f"but got input of size{list(x.shape)}"
        )
    return normalizing(tensors, settings, last=len(shape), rms=rms)


def _check_channels(x: Tensor, vectors: Given) -> None:
    check_floats({"input": x, **vectors})
    if x.dim() < 2:
        raise UsageError(f"Expected at least 2 dimensions for input tensor but received {x.dim()}")
    for name, tensor in vectors.items():
        if tensor is not None and tensor.shape != x.shape[1:2]:
            raise UsageError(
                f"Expected {name} to be a vector of size equal to the number of channels in input, "
                f"but got {name} of shape {list(tensor.shape)} and input of shape {list(x.shape)}"
            )


def _resolve_channel(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    """x has its channels at the end."""
    (x, _, weight, bias, *_), (rms, clamped, name, channels_last) = tensors, arguments
    _check_channels(x.movedim(-1, 1), {"weight": weight, "bias": bias})
    order = None if channels_last else (0, x.dim() - 1, *range(1, x.dim() - 1))
    activation = None if name is None else Activation.parse(name)
    return normalizing(tensors, settings, last=1, rms=rms, clamped=clamped, order=order, activation=activation)


def _resolve_statistics(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Sequence[Tensor]], bool]:
    (x,), (groups,) = tensors, arguments
    _check_channels(x, {})
    problem = NormProblem(FORWARD, TensorSpec.of(x), groups=integer(groups, "num_groups"), statistics_only=True)
    run, cacheable = runner(replace(problem, deterministic=wants_determinism()), x.device, settings)
    return lambda *given: [each.flatten(1) for each in run(given)], cacheable


def _resolve_group(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    (x, _, weight, bias, *_), (groups, name, per_sample, linked, defers) = tensors, arguments
    _check_channels(x, {} if per_sample else {"weight": weight, "bias": bias})
    groups, activation = integer(groups, "num_groups"), None if name is None else Activation.parse(name)
    if groups < 1 or x.shape[1] % groups:
        raise UsageError(
            "Expected number of channels in input to be divisible by num_groups, "
            f"but got input of shape {list(x.shape)} and num_groups={groups}"
        )

    fields: dict[str, Any] = {"groups": groups, "contiguous": hides_channels_last(x), "per_sample": per_sample}
    # Without kernels, fusing saves no pass, and the backward pass would pay for normalising again.
    if (activation is None or activation.can_fuse) and has_kernels(x.device):
        return normalizing(tensors, settings, linked, defers, activation=activation, **fields)
    plain, cacheable = normalizing(tensors[:4], settings, **fields)

    def unfused(*given: Any) -> Any:
        y = plain(*given[:4], given[-1])
        y = y + given[4] if isinstance(given[4], Tensor) else y
        return dispatch(resolve_activation, (y,), (name, False), settings) if activation else y

    return unfused if activation or linked or len(tensors) > 4 else plain, cacheable


@writes(lambda: STATISTICS)
def _resolve_instance(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    x, _, weight, bias, mean, var = tensors
    _check_channels(x, {"weight": weight, "bias": bias, "running_mean": mean, "running_var": var})
    if (mean is None) != (var is None):
        raise UsageError("running_mean and running_var must either both be None or neither be None")
    if (length := math.prod(x.shape[2:])) == 1:
        raise UsageError(f"Expected more than 1 spatial element when training, got input size {x.shape}")
    if mean is None or has_no_work(x):
        run, cacheable = normalizing((x, None, weight, bias), settings, groups=x.shape[1], contiguous=True)
        return lambda x, _, weight, bias, mean, var, eps, momentum: run(x, None, weight, bias, eps), cacheable

    def tracking(x: Tensor, _: None, weight: Any, bias: Any, mean: Any, var: Any, eps: float, momentum: float) -> Any:
        """Runs a batch norm with a channel for each instance, as PyTorch does. Invstd hides a variance below eps."""
        vectors: list[Any] = [weight, bias, mean.detach(), var.detach()]
        vectors = [t if t is None else t.to(acc_dtype(x.dtype)).repeat(x.shape[0]) for t in vectors]
        weight, bias, means, variances = vectors
        with applied(settings):
            y = batch_norm(x.contiguous().view(1, -1, length), means, variances, weight, bias, True, momentum, eps)
        with torch.no_grad():
            for running, each in zip((mean, var), (means, variances), strict=True):
                running.copy_((each.view(x.shape[:2]) / x.shape[0]).sum(0))
        return y.view(x.shape)

    return tracking, True
