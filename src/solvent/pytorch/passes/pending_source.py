"""What the folds of `patterns/prologue.py` hand to a convolution's call, as its keyword `source`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from solvent.ops.conv.fused.prologue import SourceChanges
from solvent.ops.norm.functional import group_statistics
from solvent.pytorch.passes.fused_ops import with_height


class PendingSource(NamedTuple):
    """The changes to the call's input. A group norm's statistics are added once that input is known."""

    changes: SourceChanges = SourceChanges()
    groups: int | None = None
    eps: float = 0.0

    def changing(self, **changes: Any) -> PendingSource:
        return self._replace(changes=self.changes._replace(**changes))

    def with_height(self) -> PendingSource:
        return self.changing(others=tuple(map(with_height, self.changes.others)))

    def of(self, x: Tensor, statistics: Sequence[Tensor] | None = None) -> SourceChanges:
        """`statistics` are those that x's producer has gathered, if any."""
        if self.groups is None:
            return self.changes
        is_1d_last = x.dim() == 3 and x.stride(1) == 1
        mean, invstd = statistics or group_statistics(with_height(x) if is_1d_last else x, self.groups, self.eps)
        return self.changes._replace(mean=mean, invstd=invstd)
