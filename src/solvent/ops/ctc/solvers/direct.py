"""The solvers that launch CTC's kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from solvent.core.solver import Config
from solvent.core.tensor_spec import FULL_ALIGNMENT, TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.ops.ctc.problem import BACKWARD, FORWARD, CtcProblem
from solvent.ops.ctc.solvers.frames import ctc_gradient, ctc_normalizers
from solvent.ops.ctc.solvers.recurrence import Sizes, Strides, Wave, ctc_meet, ctc_recur, ctc_reduce
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div, is_wide, power_of_two_above
from solvent.runtime.launch import Fixed, Integer, Multiple

_MIN_LANES, _MAX_LANES, _BLOCK = 32, 1024, 256
_SEGMENTS, _SIDE_BY_SIDE_LANES = (2, 4, 8, 16), (128, 256)
_STEP_US, _LANE_US, _LAUNCH_US = 0.09, 0.00038, 6
"""On an H100: a step's latency, what each lane on an SM adds to that, and the start of a launch."""
_GRADIENT_ROWS, _GRADIENT_LABELS, _MIN_SPAN = 16, 32, 1024


@dataclass(frozen=True)
class Recurrence(Config):
    lanes: int
    """The labels of one pass."""
    warps: int
    ahead: int
    """How many frames ahead the scores are read."""
    segments: int
    """With more than one, the passes run side by side, each a segment of the frames behind the one before."""


def _promised(value: int, spec: TensorSpec) -> Integer:
    """A size or stride, with the promise that permits 16-byte accesses if it holds."""
    vector = FULL_ALIGNMENT // spec.dtype.itemsize
    return value if value % vector else Multiple(value, vector)


def _strides(spec: TensorSpec) -> Strides:
    frame, sample, label = spec.strides
    if label == 1:
        is_even = type(_promised(spec.shape[2], spec)) is Multiple
        frame, sample = (_promised(each, spec) if is_even else each for each in (frame, sample))
        return Strides(frame, sample, Fixed(1))
    return Strides(Fixed(1) if frame == 1 else frame, sample, label)


def _columns(problem: CtcProblem, most: int) -> int:
    """The classes in a tile. There are few choices, so that another alphabet seldom compiles."""
    if problem.x.strides[2] != 1:
        return 64
    return 32 if problem.classes <= 32 else 128 if problem.classes <= 512 else most


def _recurrence(lanes: int, segments: int = 1) -> Recurrence:
    return Recurrence(lanes, min(lanes // 32, 16), 8 if lanes <= 256 else 4, segments)


def _is_bounded(problem: CtcProblem) -> bool:
    """Whether the problem's width is near its longest target."""
    return problem.is_padded or problem.longest > 0 or problem.batch <= 2


def _edge_rows(problem: CtcProblem, config: Recurrence) -> int:
    """Only the leanest solutions may exceed the default workspace limit, so a gradient's configs all take as much."""
    if config.segments == 1 and (problem.direction == FORWARD or not _is_bounded(problem)):
        return 2
    return problem.width // min(config.lanes if config.segments > 1 else _MAX_LANES, *_SIDE_BY_SIDE_LANES) + 2


def _microseconds(problem: CtcProblem, device: Device, labels: int, config: Recurrence) -> float:
    """About the time of one half, for targets of this length."""
    passes, steps = labels // config.lanes + 1, problem.frames / 2 / config.segments
    in_turn, side_by_side = (passes, 1) if config.segments == 1 else (1, passes)
    lanes = config.lanes * ceil_div(2 * problem.batch * side_by_side, device.num_sms)
    return (config.segments + side_by_side - 1) * (_LAUNCH_US + in_turn * steps * (_STEP_US + lanes * _LANE_US))


class DirectCtc(Direct[CtcProblem]):
    def configs(self, problem: CtcProblem, device: Device) -> list[Recurrence]:
        """Without a bound on concatenated targets, the lanes suit twice their mean length."""
        is_bounded = _is_bounded(problem)
        labels = problem.width if is_bounded else min(problem.width, 2 * problem.targets[0] // problem.batch)
        lanes = min(max(power_of_two_above(labels + 1), _MIN_LANES), _MAX_LANES)
        configs = [_recurrence(lanes)]
        for fewer in (each for each in _SIDE_BY_SIDE_LANES if each < lanes and is_bounded):
            configs += [_recurrence(fewer, segments) for segments in (1, *_SEGMENTS)]
        return sorted(configs, key=lambda config: _microseconds(problem, device, labels, config))[:4]

    def launch(self, problem: CtcProblem, config: Recurrence, launches: Launches) -> None:
        batch, acc, is_forward = problem.batch, acc_dtype(problem.dtype), problem.direction == FORWARD
        row = problem.targets[1] if problem.is_padded else 0
        columns = batch * problem.width if row else problem.targets[0]
        classes = _promised(problem.classes, problem.x)
        sizes = Sizes(problem.frames, batch, classes, problem.blank, problem.length_limit, problem.width, row, columns)
        cells = (problem.frames + config.ahead) * (columns + 4 * batch)
        wide = is_wide(problem.x.span, problem.x.numel, batch * row, 8 * cells)
        shared = {"sizes": sizes, "strides": _strides(problem.x), "INDEX_64": wide, "BLOCK": _BLOCK, "batch": batch}
        shared |= {"ZERO_INFINITY": problem.zero_infinity, "LANES": config.lanes, "AHEAD": config.ahead}

        launches.scratch("samples", torch.int64 if wide else torch.int32, 3 * batch)
        launches.scratch("middles", acc, 8 * (columns + batch))
        launches.scratch("edges", acc, 4 * batch * _edge_rows(problem, config) * (problem.frames // 2 + 1))
        if not is_forward:
            launches.scratch("posteriors", acc, 2 * problem.frames * columns)
            launches.scratch("likelihoods", acc, 2 * batch)
        if problem.reduction == "none":
            launches.substitutes["losses"] = "loss"
        elif problem.direction != BACKWARD:
            launches.scratch("losses", acc, batch)
        if problem.logits:
            launches.scratch("normalizers", acc, 2 * problem.frames * batch)
            tile = {"COLUMNS": (width := _columns(problem, 1024)), "ROWS": (rows := 2048 // width)}
            tensors = ["x", "input_lengths", "normalizers"]
            launches.launch(ctc_normalizers, batch * ceil_div(problem.frames, rows), tensors, shared | tile, wide=wide)

        self._launch_half(problem, config, launches, shared, None)
        launches.launch(ctc_meet, batch, ["targets", "samples", "middles", "likelihoods", "losses"], shared, wide=wide)
        if not is_forward:
            self._launch_half(problem, config, launches, shared, "likelihoods")
            self._launch_gradient(problem, launches, shared)
        if problem.direction != BACKWARD and problem.reduction != "none":
            arguments = shared | {"MEAN": problem.reduction == "mean"}
            launches.launch(ctc_reduce, 1, ["losses", "target_lengths", "loss"], arguments, wide=wide)

    def _launch_half(
        self,
        problem: CtcProblem,
        config: Recurrence,
        launches: Launches,
        shared: dict[str, Any],
        likelihoods: str | None,
    ) -> None:
        passes, steps = problem.width // config.lanes + 1, ceil_div(problem.frames, 2 * config.segments * config.ahead)
        in_turn, side_by_side = (passes, 1) if config.segments == 1 else (1, passes)
        tensors = ["x", "normalizers", "targets", "input_lengths", "target_lengths", "samples", "middles"]
        given = [*tensors, "edges" if passes > 1 else None, "posteriors", likelihoods]
        for number in range(config.segments + side_by_side - 1):
            wave = Wave(number, config.segments, steps * config.ahead, _edge_rows(problem, config), in_turn)
            programs, arguments = 2 * problem.batch * min(number + 1, side_by_side), shared | {"wave": wave}
            launches.launch(ctc_recur, programs, given, arguments, wide=shared["INDEX_64"], warps=config.warps)

    def _launch_gradient(self, problem: CtcProblem, launches: Launches, shared: dict[str, Any]) -> None:
        """Programs share out a large alphabet if the frames alone would leave the chip idle."""
        tiles, columns = problem.batch * ceil_div(problem.frames, _GRADIENT_ROWS), _columns(problem, 256)
        spans = ceil_div(4 * launches.device.num_sms, tiles)
        span = _MIN_SPAN * ceil_div(problem.classes, spans * _MIN_SPAN)
        arguments = shared | {"dx_strides": _strides(problem.dx), "span": Multiple(span, _MIN_SPAN)}
        arguments |= {"REDUCTION": problem.reduction, "ROWS": _GRADIENT_ROWS, "COLUMNS": columns}
        arguments |= {"LABELS": _GRADIENT_LABELS}
        inputs = ["x", "normalizers", "targets", "target_lengths", "samples", "posteriors", "likelihoods", "dloss"]
        programs = tiles * ceil_div(problem.classes, span)
        launches.launch(ctc_gradient, programs, [*inputs, "dx"], arguments, wide=shared["INDEX_64"])


SOLVERS = tuple(DirectCtc(f"ctc.direct.{each}", each) for each in CtcProblem.directions)
