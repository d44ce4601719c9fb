"""A convolution, its batch norm in training, an activation and a max pool, without the tensor between the last two.

The norm and the activation keep the order of a channel's values, or reverse it where the scale is negative. So the
convolution's output is pooled first, and only the pooled values are normalised. They alone have a gradient, so they
also give the backward sums. The pool's backward pass then applies the norm's to what it writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.autograd import Gradients, by_formula
from solvent.framework.binding import bind, picker
from solvent.framework.dispatch import runner
from solvent.framework.named_problem import Given
from solvent.ops.batch_norm.arguments import problem_of, stage_statistics
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, GATHER, SAVED, BatchNormProblem
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.fused.batch_norm_autograd import Training
from solvent.ops.conv.fused.batch_norm_stats import Measuring, applying
from solvent.ops.pool.functional import sliding_window
from solvent.ops.pool.problem import PoolProblem


def pool_of(norm: BatchNormProblem, *window: Any) -> PoolProblem | None:
    """The max pool of the norm's input, if that can take the place of one after its activation."""
    if not (_keeps_order(norm.activation) and norm.channels_last and norm.channels % 4 == 0):
        return None
    pool = PoolProblem(FORWARD, norm.x, "max", **sliding_window(len(norm.x.shape) - 2, *window, False, None))
    # The pooled values are saved too, which is worth its memory only if they are few.
    is_worth = pool.cheapest_indices == "window" and math.prod(axis.stride for axis in pool.axes) >= 4
    return replace(pool, indices="window") if is_worth else None


def _keeps_order(activation: Activation | None) -> bool:
    """Whether the activation never falls, so that it commutes with a maximum."""
    if activation and activation.name in ("leaky_relu", "elu"):
        return activation.alpha >= 0
    return activation is None or activation.name in ("relu", "clamp")


def pooled(
    layer: ConvLayer, measure: Measuring, norm: BatchNormProblem, pool: PoolProblem, device: torch.device
) -> tuple[Training, bool]:
    """The node's forward pass, and whether its own passes may be cached. `pool` is that of the convolution's output."""
    select, cacheable = runner(replace(pool, signs=norm.scale), device, layer.settings)
    normalize, may_cache = applying(replace(norm, x=pool.y), device, layer.settings)

    def passes(x: Tensor, w: Tensor, bias: Any, residual: None, scale: Any, shift: Any, *rest: Any) -> Sequence[Any]:
        z, mean, invstd = measure(x, w, bias, *rest[:-1])
        chosen, indices = select((z,) if scale is None else (z, scale))
        (y,) = normalize(chosen, None, scale, shift, mean, invstd)
        return z, y, mean, invstd, None, chosen, indices

    return _PooledTraining(layer, passes, norm, pool), cacheable and may_cache


class _PooledTraining(Training):
    more = ("pooled", "indices")
    summed = "pooled"

    def __init__(self, layer: ConvLayer, passes: Any, norm: BatchNormProblem, pool: PoolProblem) -> None:
        super().__init__(layer, passes, norm)
        self._pool = pool

    def bind_norm(
        self, given: Given, needs: Sequence[bool], has_sums: bool, settings: Options
    ) -> tuple[Callable[..., Gradients], bool]:
        dy, names = given["dy"], (*given, "eps", "sums")
        problem = replace(self._backward(dy), normalized=True, activation=self.activation)
        unpool, cacheable = runner(problem, dy.device, settings)
        gather, may_cache = (None, True) if has_sums else self._bind_gathering(given, settings)
        operands, rest = picker(names, ("dy", "indices", "x")), picker(names, ("eps", "sums"))

        def run(*items: Any) -> Gradients:
            eps, sums = rest(items)
            terms, dscale, dbias = gather(dict(zip(given, items, strict=False)), eps) if gather else sums
            return {"dx": unpool((*operands(items), *terms.unbind()))[0], "dscale": dscale, "dbias": dbias}

        return run, cacheable and may_cache

    def at_activation(self, given: Given) -> Tensor:
        problem, tensors = self._backward(given["dy"]), {name: given[name] for name in ("dy", "indices")}
        if torch.is_grad_enabled():
            return by_formula(problem, tensors)["dx"]
        return bind(problem, [*tensors.values()], self.layer.settings)[0]([*tensors.values()])[0]

    def _backward(self, dy: Tensor) -> PoolProblem:
        return replace(self._pool, direction=BACKWARD, dy=TensorSpec.of(dy))

    def _bind_gathering(self, given: Given, settings: Options) -> tuple[Callable[..., Tensors], bool]:
        fields = {name: given.get(name) for name in ("dy", "scale", "bias")}
        problem = problem_of(BACKWARD, given["pooled"], activation=self.activation, saved=True, stage=GATHER, **fields)
        run, cacheable = runner(problem, given["dy"].device, settings)

        def gather(given: dict[str, Any], eps: float) -> Tensors:
            given |= {"x": given["pooled"], **stage_statistics(given[SAVED[0]], problem.samples)}
            return run([*(given[name] for name in problem.named_inputs), eps])

        return gather, cacheable
