"""Batch norm's kernel solvers. A program is a block of warps, or one wave, which needs no shared memory.

Training makes two passes: one gathers sums over each channel, and one applies them. A program that has whole
channels does both. Where programs share channels, the first launch stores their partial sums. Then either the
same kernel is launched again, and each program adds them up for itself; or a small launch adds them up once,
and a third applies them. Where ranks share the batch, each stage runs its pass and a small launch of `ranks`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from solvent.activations.kernels import kind
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.ops.batch_norm.problem import (
    APPLY,
    BACKWARD,
    FEATURES,
    FORWARD,
    GATHER,
    INFERENCE,
    RELU,
    RUNNING,
    SAVED,
    BatchNormProblem,
)
from solvent.ops.batch_norm.solvers import tilings
from solvent.ops.batch_norm.solvers.backward import BackwardTensors, differentiate, propagate
from solvent.ops.batch_norm.solvers.forward import ForwardTensors, normalize, transform
from solvent.ops.batch_norm.solvers.layout import MAX_TERMS, BatchNormLayout, BatchNormTiling
from solvent.ops.batch_norm.solvers.ranks import export_moments, export_terms, merge_moments
from solvent.runtime.device import Device
from solvent.runtime.overlap import supports_pdl

_LARGE = ("x", "dy", "y", "residual", "other", "dx", "dresidual")
_SCALARS = ("eps", "momentum")


@dataclass(frozen=True)
class _KernelCall:
    """A kernel and its arguments. A parameter gets the tensor of its own name, or None if the problem has none."""

    kernel: Any
    viewed: tuple[TensorSpec | None, ...]
    """The tensors whose strides the kernel takes as `views`."""
    constants: Mapping[str, Any]
    aliases: Mapping[str, str | None] = field(default_factory=dict)
    """The parameters that get a tensor of another name, or none."""

    def without(self, *names: str) -> _KernelCall:
        return replace(self, aliases={**self.aliases, **dict.fromkeys(names)})


class _PassLaunches:
    """Adds a problem's passes to the launch list, in as many launches as its tiling needs."""

    def __init__(self, problem: BatchNormProblem, tiling: BatchNormTiling, launches: Launches) -> None:
        self._problem, self._tiling, self._launches = problem, tiling, launches
        self.layout = BatchNormLayout(problem, launches.device, tiling)

    def reserve(self, name: str, per_channel: int) -> None:
        self._launches.scratch(name, self._problem.statistics_type, per_channel * self._problem.channels)

    def add(self, call: _KernelCall, layout: BatchNormLayout, **phases: int) -> None:
        varying = list(itertools.takewhile("iterator".__ne__, call.kernel.arg_names))
        self._launches.launch(
            call.kernel,
            layout.programs,
            [call.aliases.get(name, name) for name in varying if name not in _SCALARS],
            {"iterator": layout.iterator, "views": layout.views(call.viewed), **call.constants, **phases},
            [name for name in varying if name in _SCALARS],
            wide=layout.wide,
            warps=layout.warps,
            overlaps=supports_pdl(self._launches.device),
        )

    def add_both(self, first: _KernelCall, second: _KernelCall | None) -> None:
        """`first` can make both passes. `second` makes only the second pass, and is None if there is none."""
        both = first.without("terms")
        if self.layout.splits == 1:
            self.add(both, self.layout, gathers=1, applies=1)
            return
        self.add(both, self.layout, gathers=1, applies=0)
        if second and self._tiling.launches == 2:
            self.add(both, self.layout, gathers=0, applies=1)
            return
        if second:
            self.reserve("terms", MAX_TERMS)
        self.add(replace(first, viewed=()).without(*_LARGE), self.layout.for_partials(), gathers=0, applies=1)
        if second:
            self.add(second, BatchNormLayout(self._problem, self._launches.device, tilings.streaming(self._problem)))

    def add_gathering(self, first: _KernelCall, export: Any) -> None:
        """Adds the first pass alone, and then the kernel that turns its partial sums into a rank's."""
        self.add(first.without("terms", "dscale", "dbias"), self.layout, gathers=1, applies=0)
        self.add(_KernelCall(export, (), {}), self.layout.for_partials())


def _forward(problem: BatchNormProblem, passes: _PassLaunches) -> None:
    viewed = ForwardTensors(problem.x, problem.residual, problem.result)
    residual = "last" if problem.residual_last else "first" if problem.residual else ""
    constants = {"activation": kind(problem.activation), "RESIDUAL": residual}
    if problem.is_frozen:
        statistics = dict(zip(("mean", "var_or_invstd"), SAVED if problem.saved else RUNNING, strict=True))
        passes.add(
            _KernelCall(transform, viewed, constants | {"IS_VARIANCE": not problem.saved}, statistics), passes.layout
        )
        return
    first = _KernelCall(normalize, viewed, constants)
    second = _KernelCall(transform, viewed, constants | {"IS_VARIANCE": False}).without("scale", "bias")
    if problem.stage == GATHER:
        passes.add_gathering(first, export_moments)
    elif problem.stage == APPLY:
        passes.reserve("terms", MAX_TERMS)
        passes.add(replace(first, kernel=merge_moments), passes.layout.for_ranks(problem.ranks))
        passes.add(second, passes.layout)
    else:
        passes.add_both(first, None if problem.skip else second)


def _backward(problem: BatchNormProblem, passes: _PassLaunches) -> None:
    if not (problem.saved or problem.running or problem.stage):
        for name in SAVED:
            passes.reserve(name, 1)
        measuring = _KernelCall(
            normalize, ForwardTensors(problem.x, None, None), {"activation": kind(None), "RESIDUAL": ""}
        )
        passes.add_both(measuring.without("residual", "scale", "bias", "y"), None)
    other = "y" if problem.y else "residual" if problem.residual else ""
    aliases = dict(
        zip(("other", "mean", "var_or_invstd"), (other, *(RUNNING if problem.running else SAVED)), strict=True)
    )
    constants = {
        "activation": kind(problem.activation),
        "OTHER": other,
        # ReLU's gradient is exact in any type, so the second pass can read it back in place of two tensors.
        "REREADS": "dresidual" in problem.named_outputs and problem.activation == RELU,
        "IS_FROZEN": problem.is_frozen,
        "MEAN_ROUNDING": problem.mean_rounding,
    }
    viewed = BackwardTensors(problem.dy, problem.x, problem.y or problem.residual, problem.result)
    first = _KernelCall(differentiate, viewed, constants, aliases)
    if problem.stage == GATHER:
        passes.add_gathering(first, export_terms)
    elif problem.stage == APPLY:
        passes.add(replace(first, kernel=propagate), passes.layout)
    elif _needs_sums(problem):
        has_second = not problem.is_frozen and problem.skip != "dx"
        passes.add_both(first, replace(first, kernel=propagate) if has_second else None)
    else:
        passes.add(first, passes.layout, gathers=1, applies=1)


def add_terms(
    launches: Launches, problem: BatchNormProblem, names: Mapping[str, str], splits: int, max_splits: int
) -> None:
    """Ends a backward `gather` stage whose partial sums another kernel has gathered, over the whole batch.

    `names` says what the launch list calls the `partials` and the stage's vectors.
    """
    passes = _PassLaunches(problem, tilings.streaming(problem), launches)
    call = _KernelCall(export_terms, (), {}, names)
    passes.add(call, passes.layout.for_partials_of_others(splits, max_splits))


def _needs_sums(problem: BatchNormProblem) -> bool:
    return not problem.only_streams and not (problem.is_frozen and problem.skip == "parameters")


class DirectBatchNorm(Direct[BatchNormProblem]):
    features = FEATURES

    def configs(self, problem: BatchNormProblem, device: Device) -> list[BatchNormTiling]:
        return tilings.likely(problem, device)

    def search_space(self, problem: BatchNormProblem, device: Device) -> Iterable[BatchNormTiling]:
        return tilings.further(problem, device)

    def launch(self, problem: BatchNormProblem, config: BatchNormTiling, launches: Launches) -> None:
        passes = _PassLaunches(problem, config, launches)
        splits = passes.layout.splits
        passes.reserve("partials", 3 * splits if (splits > 1 or problem.stage) and _needs_sums(problem) else 0)
        (_backward if problem.direction == BACKWARD else _forward)(problem, passes)


class Wave(DirectBatchNorm):
    """One wave (warp) a program, so that sums cross lanes only, however wide the wave is."""

    def preference(self, problem: BatchNormProblem, device: Device) -> float:
        return 0.4

    def configs(self, problem: BatchNormProblem, device: Device) -> list[BatchNormTiling]:
        if problem.only_streams:
            return [BatchNormTiling(1, 4, warps=1, ctas_per_sm=0, stages=1, launches=1)]
        return [BatchNormTiling(1, 4, warps=1, ctas_per_sm=16, stages=1, launches=2)]

    def search_space(self, problem: BatchNormProblem, device: Device) -> Iterable[BatchNormTiling]:
        return ()


SOLVERS = (
    DirectBatchNorm("batch_norm.direct.fwd", FORWARD),
    DirectBatchNorm("batch_norm.direct.infer", INFERENCE),
    DirectBatchNorm("batch_norm.direct.bwd", BACKWARD),
    Wave("batch_norm.wave.fwd", FORWARD),
    Wave("batch_norm.wave.bwd", BACKWARD),
)
