"""Adds up split-K partial sums among the programs of a cluster, through distributed shared memory.

Each program has one split of the same tile. Piece i of 8 columns goes to the program of rank i % splits, which adds the
splits in their order. There it lies in slot i - rank + split of a buffer, as the threads hold it.
"""

from __future__ import annotations

from solvent.kernels import sm90, sm90_registers, sm90_shared, sm90_wgmma
from solvent.runtime.device import Device
from solvent.runtime.language import VERSION, jit, tl

PIECE, MAX_SPLITS = 8, 8
_SLOT = 4 * sm90_wgmma.ROWS * PIECE
_SLOT_BYTES = tl.constexpr(_SLOT) if VERSION else 0
_SHORT_STEPS = 10
_FULL_GPC, _USUAL_GPC = 18, 16
"""SMs in a graphics processing cluster, within which each cluster of programs must lie."""


def splits_for(device: Device, tiles: int, steps: float) -> int:
    """The largest cluster of which the GPU holds one for each tile of so many K `steps`.

    A short sum takes at most half the SMs, so that the next kernel can be set up on the others meanwhile.
    """
    if (few := min(MAX_SPLITS, device.num_sms // 2 // tiles)) * _SHORT_STEPS >= steps and few > 1:
        return few
    gpcs = max(1, device.num_sms // _FULL_GPC)
    fitting = [size for size in range(3, MAX_SPLITS + 1) if gpcs * (min(device.num_sms, _USUAL_GPC) // size) >= tiles]
    return max(fitting, default=2 if 2 * tiles <= device.num_sms else 1)


def buffer_bytes(pieces: int) -> int:
    return (pieces + MAX_SPLITS - 1) * _SLOT


@jit
def _slot(piece: tl.tensor, buffer: tl.tensor) -> tl.tensor:
    """The addresses of the first slot. A thread's four values are neighbours."""
    rows, columns = sm90_registers.indices(piece)
    rows, columns = rows[:, None], columns[None, :]
    return buffer + rows // 16 * 512 + rows % 8 * 64 + columns // 2 * 16 + rows // 8 % 2 * 8 + columns % 2 * 4


@jit
def exchange(acc: tl.tuple, buffer: tl.tensor, barrier: tl.tensor, split: tl.tensor, splits: tl.tensor) -> None:
    """Sends a warpgroup's pieces, and waits for those that its program adds. Each warp arrives at the new `barrier`."""
    addresses, rank, received = _slot(acc[0], buffer), split * 0, 0
    for i in tl.static_range(len(acc)):
        sm90_shared.send_vectors(addresses + (i - rank + split) * _SLOT_BYTES, acc[i], barrier, rank)
        received += tl.where(rank == split, splits, 0)
        rank = tl.where(rank + 1 == splits, 0, rank + 1)
    sm90.mbarrier_expect_tx(barrier, received * (_SLOT_BYTES // 4))
    sm90.mbarrier_wait(barrier, 0)


@jit
def summed(like: tl.tensor, buffer: tl.tensor, piece: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """The sum for one of the pieces that `exchange` has brought to this program."""
    addresses = _slot(like, buffer + (piece - split) * _SLOT_BYTES)
    total = sm90_shared.load_shared(addresses, tl.float32, 4)
    for other in range(1, splits):
        total += sm90_shared.load_shared(addresses + other * _SLOT_BYTES, tl.float32, 4)
    return total
