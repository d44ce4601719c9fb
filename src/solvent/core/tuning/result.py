"""Where a problem stands after tuning, as plain data that a machine without the device can show."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, get_type_hints

from solvent.core.db.records import field
from solvent.core.heuristics.ranking import Ranker
from solvent.core.options import Options
from solvent.core.solver import Solution
from solvent.core.tuning.tune import Result
from solvent.runtime.device import Device


@dataclass(frozen=True)
class TuningResult:
    problem: str
    device: str
    solver: str | None = None
    config: str | None = None
    time_us: float | None = None
    workspace_bytes: int | None = None
    verified: bool | None = None
    """Whether the best solution has passed its check. False if every solver has failed."""
    error: float | None = None
    source: str | None = None
    untuned_us: float | None = None
    tried: int = 0
    left: int | None = None
    """How many candidates are untried. None if no worker has listed them."""
    has_bad_trials: bool = False
    failure: str | None = None
    """Why the problem could not be run at all."""

    @classmethod
    def of(cls, result: Result, untuned: Solution, device: Device, settings: Options) -> TuningResult:
        ranker = Ranker(result.problem, device, settings)
        ranking, before = ranker.without_rejected(), ranker.entries.get(untuned)
        summary = cls(
            str(result.problem),
            device.identity,
            verified=False,
            untuned_us=_microseconds(before.seconds if before else None),
            tried=len(result.trials),
            left=len(result.remaining),
            has_bad_trials=any(trial.is_bad for trial in result.trials),
            failure=result.failure,
        )
        if not ranking:
            return summary
        best, entry = ranking[0], ranker.entries.get(ranking[0].solution)
        return replace(
            summary,
            solver=best.solution.solver.id,
            config=str(best.solution.config),
            time_us=_microseconds(best.seconds),
            workspace_bytes=best.solution.workspace_bytes(device),
            verified=best.is_verified or None,
            error=entry.error if entry else None,
            source=best.source,
        )

    @classmethod
    def from_json(cls, data: Any) -> TuningResult:
        return cls(**{name: _checked(data, name, kind) for name, kind in _KINDS.items()})


_KINDS = get_type_hints(TuningResult)


def _checked(data: Any, name: str, kind: Any) -> Any:
    """`field`, extended to flags, which no record has."""
    is_flag = kind in (bool, bool | None) and isinstance(data, dict) and isinstance(data.get(name), bool)
    return data[name] if is_flag else field(data, name, kind | int if kind == float | None else kind)


def _microseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e6, 3)
