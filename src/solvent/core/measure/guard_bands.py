"""Memory between guard bands, for catching a solver that reaches outside its tensors."""

from __future__ import annotations

import torch

from solvent.core.tensor_spec import FULL_ALIGNMENT, TensorSpec
from solvent.runtime.dtypes import DATA_TYPES

_FINITE_BYTE = 0x3D
"""The byte that, repeated, makes a finite number in every type."""
_MAX_BAND_BYTES, _MIN_BAND_BYTES, _ALL_BANDS_BYTES = 2**16, 2**12, 2**22


def band_bytes(tensors: int) -> int:
    """The width of each band for a problem of so many tensors. Long lists get narrower bands, to save memory."""
    return max(_MIN_BAND_BYTES, min(_MAX_BAND_BYTES, _ALL_BANDS_BYTES >> tensors.bit_length()))


class Guarded:
    """`size` bytes of poison with a band on each side, aligned to exactly `alignment`."""

    def __init__(
        self,
        size: int,
        device: torch.device,
        alignment: int = FULL_ALIGNMENT,
        band: int = _MAX_BAND_BYTES,
        poison_byte: int = DATA_TYPES[torch.float32].poison,
    ) -> None:
        start = band + alignment % FULL_ALIGNMENT
        # Whole words, so that comparisons can take eight bytes at a time.
        self.words = torch.empty((start + size + band) // 8 + 1, dtype=torch.int64, device=device)
        everything = self.words.view(torch.uint8)
        self._bands = everything[:start], everything[start + size :]
        self.bytes = everything[start : start + size]
        self._poison_byte = poison_byte
        self.poison()

    def poison(self, finite_bands: bool = False, finite_inside: bool = False) -> None:
        """Refills the memory and its bands, by default with NaN.

        Bands of NaN expose a read. Finite bands expose a NaN copied there, or a sum added there.
        """
        self._band_byte = _FINITE_BYTE if finite_bands else self._poison_byte
        self._inside_byte = _FINITE_BYTE if finite_inside else self._poison_byte
        self.bytes.fill_(self._inside_byte)
        for band in self._bands:
            band.fill_(self._band_byte)

    def bands_are_intact(self) -> bool:
        return bool((torch.cat(self._bands) == self._band_byte).all())


class GuardedTensor(Guarded):
    """A tensor with the shape, strides and alignment of `spec`. `flat` is all memory under it."""

    def __init__(self, spec: TensorSpec, device: torch.device, band: int = _MAX_BAND_BYTES) -> None:
        super().__init__(spec.span * spec.dtype.itemsize, device, spec.alignment, band, DATA_TYPES[spec.dtype].poison)
        self.flat = self.bytes.view(spec.dtype)
        self.tensor = self.flat.as_strided(spec.shape, spec.strides)

    def untouched(self) -> torch.Tensor:
        """For each element of `flat`, whether it holds what `poison` last put there."""
        return (self.bytes == self._inside_byte).view(-1, self.flat.itemsize).all(1)
