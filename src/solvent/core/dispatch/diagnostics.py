"""Watches calls: logs a command that replays each, and finds the first NaN or infinity."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

import torch

from solvent.core.invoker import Tensors
from solvent.core.log import call_logger
from solvent.core.options import Options
from solvent.core.solver import Solution
from solvent.errors import SolventError
from solvent.runtime.device import Device

Run = Callable[[Tensors], Tensors]


def command(solution: Solution, device: Device) -> str:
    return f"solvent {solution.problem} -S {solution.solver}:{solution.config} --device {device.torch_device}"


def is_watching(settings: Options) -> bool:
    return bool(settings.log_calls) or settings.check_numerics in ("warn", "raise")


def watched(run: Run, solution: Callable[[], Solution], device: Device, settings: Options) -> Run:
    """`run` with the logging and checks that the settings ask for. Keep it, as it warns of each finding only once."""
    checks = settings.check_numerics in ("warn", "raise")
    calls = call_logger() if settings.log_calls else None
    reported: set[str] = set()

    def watching(inputs: Tensors) -> Tensors:
        if calls:  # first, so that a call which kills the process is the last line
            calls.info("%s", command(solution(), device))
        if not checks or device.is_capturing():
            return run(inputs)
        before = {position: _abnormal(inputs[position]) for position in solution().problem.updated}
        outputs = run(inputs)
        if finding := _finding(inputs, outputs, before):
            message = f"{finding}: {command(solution(), device)}"
            if settings.check_numerics == "raise":
                raise SolventError(message)
            if message not in reported:
                reported.add(message)
                logging.getLogger("solvent").warning("%s", message)
        return outputs

    return watching


def _finding(inputs: Tensors, outputs: Tensors, before: Mapping[int, str | None]) -> str | None:
    """`before` has what `_abnormal` said, before the call, of each input that it updates in place."""
    made = next(filter(None, map(_abnormal, [*outputs, *(inputs[position] for position in before)])), None)
    if made is None:
        return None
    for position, value in enumerate(inputs):
        if given := before[position] if position in before else _abnormal(value):
            return f"this call was given {given} in input {position + 1}, and passed it on"
    return f"this call produced {made} from finite inputs"


def _abnormal(value: object) -> str | None:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return None
    tensor = value.detach().float() if value.itemsize == 1 else value.detach()  # PyTorch cannot reduce fp8
    extremes = torch.stack((tensor.amin(), tensor.amax()))
    return None if extremes.isfinite().all() else "NaN" if extremes.isnan().any() else "infinity"
