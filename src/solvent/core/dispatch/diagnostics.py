"""Watches calls: logs a command that replays each, and finds the first NaN or infinity."""

from __future__ import annotations

import logging
from collections.abc import Callable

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
        outputs = run(inputs)
        if checks and not device.is_capturing() and (finding := _finding(inputs, outputs)):
            message = f"{finding}: {command(solution(), device)}"
            if settings.check_numerics == "raise":
                raise SolventError(message)
            if message not in reported:
                reported.add(message)
                logging.getLogger("solvent").warning("%s", message)
        return outputs

    return watching


def _finding(inputs: Tensors, outputs: Tensors) -> str | None:
    made = next(filter(None, map(_abnormal, outputs)), None)
    if made is None:
        return None
    for number, tensor in enumerate(inputs, 1):
        if isinstance(tensor, torch.Tensor) and (given := _abnormal(tensor)):
            return f"this call was given {given} in input {number}, and passed it on"
    return f"this call produced {made} from finite inputs"


def _abnormal(tensor: torch.Tensor) -> str | None:
    extremes = torch.stack((tensor.detach().amin(), tensor.detach().amax()))
    return None if extremes.isfinite().all() else "NaN" if extremes.isnan().any() else "infinity"
