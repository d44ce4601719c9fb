"""Fold and unfold in float64, straight from their definition, at chosen positions of the output."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from solvent.ops.fold.problem import Windows


def unfold(windows: Windows, x: torch.Tensor, index: Sequence[torch.Tensor]) -> torch.Tensor:
    batch, row, column = index[0][:, None, None], index[1][:, None], index[2]
    taps, places = torch.unravel_index(row % windows.taps, windows.kernel), torch.unravel_index(column, windows.counts)
    pixels, inside = [], torch.tensor(True, device=x.device)
    for axis, size in enumerate(windows.sizes):
        pixel = places[axis] * windows.stride[axis] - windows.padding[axis] + taps[axis] * windows.dilation[axis]
        pixels.append(pixel.clamp(0, size - 1))
        inside = inside & (pixels[-1] == pixel)
    return torch.where(inside, x[(batch, row // windows.taps, *pixels)].double(), 0)


def fold(windows: Windows, columns: torch.Tensor, index: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each pixel is the sum over the taps that some window puts on it."""
    batch, channel, *pixels = (grid.unsqueeze(-1) for grid in _open_grid(index))
    tap = torch.arange(windows.taps, device=columns.device)
    column, lands = torch.zeros_like(tap), torch.ones_like(tap, dtype=torch.bool)
    for axis, along in enumerate(torch.unravel_index(tap, windows.kernel)):
        start = pixels[axis] + windows.padding[axis] - along * windows.dilation[axis]
        place = (start // windows.stride[axis]).clamp(0, windows.counts[axis] - 1)
        column, lands = column * windows.counts[axis] + place, lands & (place * windows.stride[axis] == start)
    return torch.where(lands, columns[batch, channel * windows.taps + tap, column].double(), 0).sum(-1)


def _open_grid(index: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [positions.view(-1, *[1] * (len(index) - 1 - dim)) for dim, positions in enumerate(index)]
