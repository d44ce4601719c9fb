"""Loads and stores of two-dimensional tiles that coalesce even when they cannot be vectorised."""

from __future__ import annotations

from solvent.runtime.language import VERSION, jit, tl

# Where Triton can prove no contiguity, it lays a warp along the first dimension up to version 3.6
# and along the last one after that. The wrong choice makes stores ten times slower.
ALONG_ROWS = tl.constexpr(VERSION.startswith("3.6.")) if VERSION else None


@jit
def load_tile(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, ROWS_FASTEST: tl.constexpr
) -> tl.tensor:
    """Loads a tile. `rows` and `columns` are offsets; ROWS_FASTEST says that rows are the nearer in memory."""
    if ROWS_FASTEST == ALONG_ROWS:
        tile = tl.load(base + rows[:, None] + columns[None, :], mask, 0.0)
    else:
        tile = tl.trans(tl.load(base + rows[None, :] + columns[:, None], tl.trans(mask), 0.0))
    return tile


@jit
def store_tile(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor, mask: tl.tensor, ROWS_FASTEST: tl.constexpr
) -> None:
    if ROWS_FASTEST == ALONG_ROWS:
        tl.store(base + rows[:, None] + columns[None, :], tile, mask)
    else:
        tl.store(base + rows[None, :] + columns[:, None], tl.trans(tile), tl.trans(mask))
