"""Holds an optimizer's state, and remembers from step to step how its parameters are batched."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from solvent.ops.adam.batch import Batch, batches_of, step_anew
from solvent.ops.adam.formula import Formula
from solvent.ops.adam.members import members_of
from solvent.runtime.torch_internals import storage_use_count

_SETTLED_STEPS = 4
"""Batches that were made one after another are merged once none has been added for so many steps."""


@dataclass
class _Schedule:
    """How one group's parameters are stepped."""

    params: Sequence[Tensor]
    others: list[Tensor]
    """The parameters of no batch: they have had no gradient, or must be looked at in every step."""
    batches: list[Batch] = field(default_factory=list)
    steps_to_rebatching: int = -1


class Stepper:
    """Users offload, replace and reset moments through `optimizer.state`, and keep what they got from it.

    Looking at every tensor for such a change doubles a step's host time. So a step looks only while the state
    `is_shared`: from the moment that it is handed out until nothing else refers to any part of it.
    """

    def __init__(self, state: dict[Tensor, Any]) -> None:
        self.state, self.is_shared = state, True
        self._schedules: dict[int, _Schedule] = {}
        self._quiet_steps = 0

    def share(self) -> dict[Tensor, Any]:
        """Hands out the state."""
        if not self.is_shared:
            self._schedules.clear()  # their batches hold moments that the user may want to free
        self.is_shared, self._quiet_steps = True, 0
        return self.state

    def begin_step(self) -> None:
        """Counting references is slow too, so it is done at ever longer intervals."""
        self._quiet_steps += 1
        is_due = not self.state or (self._quiet_steps > 1 and self._quiet_steps.bit_count() == 1)
        if self.is_shared and is_due and self._is_sole_owner():
            self.is_shared = False
            for schedule in self._schedules.values():
                schedule.steps_to_rebatching = 0

    def step_group(self, index: int, params: Sequence[Tensor], formula: Formula, amsgrad: bool) -> None:
        schedule = self._schedules.pop(index, None)  # an error leaves none, so the next step starts afresh
        if not (schedule and len(schedule.params) == len(params) and all(map(operator.is_, schedule.params, params))):
            schedule = _Schedule(tuple(params), list(params))
        kept, pending = [], schedule.others
        for batch in schedule.batches:
            if batch.step_again(self.state, formula, amsgrad):
                kept.append(batch)
            else:
                pending += batch.params
        if schedule.steps_to_rebatching == 0:
            batched = [param for batch in kept for param in batch.params]
            kept = batches_of(members_of(batched, self.state, amsgrad, needs_grad=False), self.is_shared)
        schedule.steps_to_rebatching -= 1
        if added := step_anew(members_of(pending, self.state, amsgrad), formula, self.is_shared):
            placed = {id(param) for batch in added for param in batch.params}
            pending = [param for param in pending if id(param) not in placed]
            if kept:
                schedule.steps_to_rebatching = _SETTLED_STEPS
        schedule.batches, schedule.others = kept + added, pending
        self._schedules[index] = schedule

    def _is_sole_owner(self) -> bool:
        """Whether the state has as few references as one that has just been made, counted in the same way."""
        return _reference_counts(self) <= _reference_counts(
            Stepper({torch.empty(1): {"": torch.empty(1, device="cpu")}})
        )


def _reference_counts(stepper: Stepper) -> set[tuple[Any, ...]]:
    """The counts that occur among the state's dictionaries, tensors and storages."""
    counts: set[tuple[Any, ...]] = {("state", sys.getrefcount(stepper.state))}
    for own in stepper.state.values():
        counts.add(("parameter", sys.getrefcount(own)))
        for tensor in own.values() if isinstance(own, dict) else ():
            if type(tensor) is Tensor and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                counts.add((sys.getrefcount(tensor), sys.getrefcount(storage), storage_use_count(storage)))
    return counts
