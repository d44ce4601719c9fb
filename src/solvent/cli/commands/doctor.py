"""`solvent doctor`: the facts that tell two machines apart, and a quick self-test."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import solvent
from solvent.cli import unseen_gpus
from solvent.cli.common import Parser, chosen_device, print_json
from solvent.core import registry, switches, workarounds
from solvent.core.db import staleness
from solvent.core.heuristics.candidates import candidates
from solvent.core.measure.find import find, precompile
from solvent.core.options import CURRENT, resolved, unknown_variables
from solvent.core.solver import first_of_each_solver
from solvent.core.text_files import printable
from solvent.errors import NotApplicableError, UsageError
from solvent.runtime import language, storage
from solvent.runtime.device import Device

_VARIABLES = re.compile(r"(SOLVENT|MIOPEN|TRITON)_.*|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|HSA_OVERRIDE_GFX_VERSION")


def run(words: Sequence[str]) -> int:
    parser = Parser("doctor", "Describes the device, the libraries and the settings, and tests each solver.")
    arguments = parser.parse_args(words)
    device = chosen_device(arguments.device)
    facts: dict[str, Any] = {
        "device": _device(device),
        "versions": _versions(device),
        "container": _container(),
        "paths": _paths(),
        "records": _records(device, arguments.json),
        "variables": {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)},
    }
    mistakes, status = list(unknown_variables()), 0
    try:
        facts |= _settings(device)
        facts["self_test"] = results = dict(_self_test(device))
        status = int(any(result != "verified" for result in results.values()))
    except UsageError as error:
        mistakes.append(str(error))
        status = 2
    facts["mistakes"] = mistakes
    if arguments.json:
        print_json(facts)
    else:
        for title, section in facts.items():
            items = [f"{key}: {value}" for key, value in section.items()] if isinstance(section, dict) else section
            print(
                title.replace("_", " ").capitalize(), *(f"  {printable(item)}" for item in items or ["none"]), sep="\n"
            )
    return status


def _device(device: Device) -> dict[str, Any]:
    return {
        "identity": device.identity,
        "memory_bytes": device.memory_bytes(),
        "gpus": torch.cuda.device_count(),
        "kernels": unseen_gpus.explanation() or device.why_no_kernels() or "available",
    }


def _versions(device: Device) -> dict[str, Any]:
    return {
        "solvent": solvent.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": str(torch.__version__),
        "triton": language.VERSION,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cudnn_or_miopen": torch.backends.cudnn.version() if device.is_gpu else None,
        "driver": _driver(),
    }


def _text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(encoding="utf-8", errors="replace")
    return ""


def _driver() -> str | None:
    text = _text("/proc/driver/nvidia/version") or _text("/sys/module/amdgpu/version")
    version = re.search(r"\d+(\.\d+)+", text)
    return version and version[0]


def _container() -> dict[str, Any]:
    signs = {
        "apptainer": "APPTAINER_CONTAINER" in os.environ or "SINGULARITY_CONTAINER" in os.environ,
        "kubernetes": "KUBERNETES_SERVICE_HOST" in os.environ,
        "docker": os.path.exists("/.dockerenv"),
        "podman": os.path.exists("/run/.containerenv"),
    }
    system = re.search(r'^PRETTY_NAME="?([^"\n]*)', _text("/etc/os-release"), re.MULTILINE)
    kind = next((name for name, seen in signs.items() if seen), os.environ.get("container"))  # noqa: SIM112
    return {"kind": kind, "distribution": system and system[1]}


def _paths() -> dict[str, Any]:
    cache, settings = storage.cache_directory(), workarounds.settings_file()
    place = storage.save("doctor.txt", "solvent doctor writes this to see where it can\n")
    return {
        "cache": cache and str(cache),
        "writing_to": str(place or "memory"),
        "settings_file": settings and str(settings),
    }


def _records(device: Device, as_json: bool) -> dict[str, Any]:
    def text(counts: staleness.Staleness) -> str:
        if not counts.examined:
            return f"{counts.records:,}"
        stale, other = counts.stale / counts.examined, counts.other_compiler / counts.examined
        return (
            f"{counts.records:,}; of {counts.examined} examined, {stale:.0%} stale, {other:.0%} from another compiler"
        )

    found = {"shipped": staleness.of_shipped(device), "user": staleness.of_user(device)}
    return {name: counts._asdict() if as_json else text(counts) for name, counts in found.items()}


def _settings(device: Device) -> dict[str, Any]:
    deciding = {s.id: switch for s, switch in switches.deciding(registry.all_solvers(), CURRENT.get().switches).items()}

    def effect(entry: str) -> str:
        switch = deciding.get(entry.partition(":")[0])
        return f"{entry} (cancelled by {switch.origin})" if switch and switch.on else entry

    settings = resolved(CURRENT.get())._asdict()
    return {
        "settings": {name: value for name, value in settings.items() if name != "switches"},
        "switches": {name: f"{'on' if s.on else 'off'} by {s.origin}" for name, s in deciding.items()},
        "workarounds": {
            workaround.name: f"{workaround.reason}: " + ", ".join(map(effect, workaround.solvers))
            for workaround in workarounds.workarounds()
            if workaround.is_active(device)
        },
    }


def _self_test(device: Device) -> Iterator[tuple[str, str]]:
    """Checks each allowed solver in its default config. Times are left out, so that reports can be compared."""
    tests = []
    for line in (line for name in registry.primitive_names() for line in registry.primitive(name).self_test):
        try:
            solutions = candidates(registry.parse_problem(line), device, CURRENT.get())
        except NotApplicableError:
            yield line, "FAILED: no solver is left"
        else:
            tests.append(first_of_each_solver(solutions))
    precompile((solution for solutions in tests for solution in solutions), device)
    for solutions in tests:
        try:
            trials = find(solutions, device, thorough=True, repeats=0)
        except RuntimeError as error:
            yield str(solutions[0].problem), f"FAILED: {error}"
            continue
        for trial in sorted(trials, key=lambda trial: trial.solution.solver.id):
            verdict = f"FAILED: {trial.reason}" if trial.is_bad else "verified"
            yield f"{trial.solution.solver} on {trial.solution.problem}", verdict
