"""Squeeze-and-excite's stages in PyTorch's operators."""

from __future__ import annotations

import torch
from torch import Tensor

from solvent.activations.spec import Activation
from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.framework.standardizing import standardized
from solvent.ops.squeeze_excite.problem import SQUEEZE, SqueezeExciteProblem


def _activated(activation: Activation | None, z: Tensor) -> Tensor:
    return activation.value(z) if activation else z


def _times_slope(activation: Activation | None, z: Tensor, change: Tensor) -> Tensor:
    return activation.gradient(z, change) if activation else change


def _normalized(problem: SqueezeExciteProblem, given: Given) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised x, the activation's input, and invstd. A recorded formula is also given `eps`."""
    x, invstd = given["x"], given["invstd"]
    if given["is_recorded"]:  # the statistics must depend on x again
        standard, _, invstd = standardized(x, (0, *problem.image_dims), given["eps"])
    else:
        standard = (x / 2 - given["mean"] / 2) * (2 * invstd)
    return standard, standard * given.get("scale", 1) + given.get("bias", 0), invstd


class Forward(Composition[SqueezeExciteProblem]):
    def formula(self, problem: SqueezeExciteProblem, given: Given) -> Results:
        a = _activated(problem.activation, _normalized(problem, given)[1]) if problem.normalizes else given["x"]
        if problem.stage == SQUEEZE:
            return {"pooled": a.mean(problem.image_dims, keepdim=True)}
        return {"y": _activated(problem.output_activation, a * given["gate"] + given.get("residual", 0))}


class Backward(Composition[SqueezeExciteProblem]):
    def formula(self, problem: SqueezeExciteProblem, given: Given) -> Results:
        return (_squeeze_gradients if problem.stage == SQUEEZE else _excite_gradients)(problem, given)


def _excite_gradients(problem: SqueezeExciteProblem, given: Given) -> Results:
    a, dy, dims, blocks = given["x"], given["dy"], problem.image_dims, [given["gate"]]
    if problem.output_activation:
        dy = problem.output_activation.gradient(given["y"], dy).to(problem.dtype).to(dy.dtype)
    if problem.normalizes:
        standard, z, _ = _normalized(problem, given)
        a = _activated(problem.activation, z)
        for change in dy * given["gate"], torch.ones_like(z):
            dz = _times_slope(problem.activation, z, change)
            blocks += [dz.sum(dims, keepdim=True), (dz * standard).sum(dims, keepdim=True)]
    return {"dgate": (dy * a).sum(dims, keepdim=True), "sums": torch.cat(blocks), "dresidual": dy}


def _squeeze_gradients(problem: SqueezeExciteProblem, given: Given) -> Results:
    gate, *sums = given["sums"].unflatten(0, (problem.blocks, -1))
    share = given["dpooled"] / problem.pixels
    da = given["dy"] * gate + share
    if not problem.normalizes:
        return {"dx": da}
    standard, z, invstd = _normalized(problem, given)
    plain, weighted = ((sums[i] + share * sums[i + 2]).sum(0, keepdim=True) for i in (0, 1))
    count = problem.x.shape[0] * problem.pixels
    dz = _times_slope(problem.activation, z, da) - plain / count - standard * (weighted / count)
    return {"dx": dz * (invstd * given.get("scale", 1)), "dscale": weighted, "dbias": plain}


SOLVERS = (Forward("squeeze_excite.composed.fwd", FORWARD), Backward("squeeze_excite.composed.bwd", BACKWARD))
