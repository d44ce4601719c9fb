"""Memory between guard bands, for catching a solver that reaches outside its tensors."""

from __future__ import annotations

import torch

from solvent.core.tensor_spec import FULL_ALIGNMENT, TensorSpec

NAN_BYTE = 0xFF  # bytes of all ones are a NaN in every floating-point type
FINITE_BYTE = 0x3D
_BAND_BYTES = 65536


class Guarded:
    """`size` bytes of NaN with a band on each side, aligned to exactly `alignment`."""

    def __init__(self, size: int, device: torch.device, alignment: int = FULL_ALIGNMENT) -> None:
        start = _BAND_BYTES + alignment % FULL_ALIGNMENT
        # Whole words, so that comparisons can take eight bytes at a time.
        self.words = torch.empty((start + size + _BAND_BYTES) // 8 + 1, dtype=torch.int64, device=device)
        everything = self.words.view(torch.uint8)
        self._bands = everything[:start], everything[start + size :]
        self.bytes = everything[start : start + size]
        self.poison(NAN_BYTE)

    def poison(self, band_byte: int) -> None:
        """Bands of NaN expose reads. Finite ones expose a NaN copied there, or a sum added there."""
        self._band_byte = band_byte
        self.words.fill_(-1)
        for band in self._bands:
            band.fill_(band_byte)

    def bands_are_intact(self) -> bool:
        return bool((torch.cat(self._bands) == self._band_byte).all())


class GuardedTensor(Guarded):
    """A tensor with the shape, strides and alignment of `spec`. `flat` is all memory under it."""

    def __init__(self, spec: TensorSpec, device: torch.device) -> None:
        super().__init__(spec.span * spec.dtype.itemsize, device, spec.alignment)
        self.flat = self.bytes.view(spec.dtype)
        self.tensor = self.flat.as_strided(spec.shape, spec.strides)
