"""Memory between guard bands, for catching a solver that reaches outside its tensors."""

from __future__ import annotations

import torch

from solvent.core.tensor_spec import FULL_ALIGNMENT, TensorSpec

_POISON = 0xFF  # bytes of all ones are a NaN in every floating-point type
_BAND_BYTES = 65536


class Guarded:
    """`size` poisoned bytes with poisoned bands on both sides, aligned to exactly `alignment`."""

    def __init__(self, size: int, device: torch.device, alignment: int = FULL_ALIGNMENT) -> None:
        start = _BAND_BYTES + alignment % FULL_ALIGNMENT
        # Whole words, so that comparisons can take eight bytes at a time.
        self.words = torch.empty((start + size + _BAND_BYTES) // 8 + 1, dtype=torch.int64, device=device)
        self._all = self.words.view(torch.uint8)
        self._bands = self._all[:start], self._all[start + size :]
        self.bytes = self._all[start : start + size]
        self.poison()

    def poison(self) -> None:
        self.words.fill_(-1)

    def bands_are_intact(self) -> bool:
        return bool(torch.cat(self._bands).min() == _POISON)


class GuardedTensor(Guarded):
    """A tensor with the shape, strides and alignment of `spec`. `flat` is all memory under it."""

    def __init__(self, spec: TensorSpec, device: torch.device) -> None:
        super().__init__(spec.span * spec.dtype.itemsize, device, spec.alignment)
        self.flat = self.bytes.view(spec.dtype)
        self.tensor = self.flat.as_strided(spec.shape, spec.strides)
