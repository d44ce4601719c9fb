"""Batch norm's backward kernels. `direct` says how their launches share the work."""

from __future__ import annotations

from solvent.activations.kernels import activation_gradient
from solvent.kernels.channel_io import (
    given_statistics,
    load_parts,
    load_vector,
    load_vectors,
    store_parts,
    store_vector,
    store_vectors,
)
from solvent.kernels.scaling import gradient_factors, half_distance, large
from solvent.kernels.tile_iterator import (
    Share,
    Walk,
    backwards,
    load_tiles,
    pitch_of,
    program_share,
    steps_of,
    store_tile,
)
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import admit_next


@jit
def _before_activation(
    dy: tl.tensor, centred: tl.tensor, other: tl.tensor, line: tl.tuple, activation: tl.tuple, OTHER: tl.constexpr
) -> tl.tensor:
    """OTHER says what `other` holds: the output `y`, the `residual`, or nothing."""
    if OTHER == "y":
        z = other.to(centred.dtype)
    else:
        z = centred * line[0] + line[1]
        if OTHER == "residual":
            z += other.to(centred.dtype)
    return activation_gradient(z, dy.to(centred.dtype), activation)


@jit
def add_parts(parts: tl.tensor, HAS_DRIFT: tl.constexpr, share: Share, walk: Walk) -> tl.tuple:
    plain = tl.zeros((walk.PARTS, walk.CHANNELS), walk.SUM)
    weighted, drift = plain, plain
    for start in range(0, walk.splits, walk.PARTS):
        tiles = load_parts(parts, 3 if HAS_DRIFT else 2, start + tl.arange(0, walk.PARTS), share, walk)
        plain += tiles[0]
        weighted += tiles[1]
        if HAS_DRIFT:
            drift += tiles[2]
    return tl.sum(plain, 0), tl.sum(weighted, 0), tl.sum(drift, 0)


@jit
def slope_of(
    plain: tl.tensor, weighted: tl.tensor, low: tl.tensor, invstd: tl.tensor, factor: tl.tensor, samples: tl.tensor
) -> tl.tuple:
    """Dscale, level and tilt. The sums, the mean's `low` part and `invstd` are those of x times `factor`."""
    along = (weighted - low * plain) * invstd
    tilt = along / samples * invstd
    return along, plain / samples - low * tilt, tilt * factor


@jit
def _load_again(
    dy: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    dresidual: tl.tensor,
    views: tl.tuple,
    start: tl.tensor,
    REREADS: tl.constexpr,
    share: Share,
    walk: Walk,
) -> tl.tuple:
    """Unlike in the forward pass, evicting these first is slower."""
    xs = load_tiles(x, views[1], start, share, walk, False)
    if REREADS:
        dys = load_tiles(dresidual, views[3], start, share, walk, False)
        others = dys
    else:
        dys = load_tiles(dy, views[0], start, share, walk, False)
        others = load_tiles(other, views[2], start, share, walk, False)
    return dys, xs, others


@jit
def _write(
    dx: tl.tensor,
    views: tl.tuple,
    start: tl.tensor,
    tiles: tl.tuple,
    terms: tl.tuple,
    activation: tl.tuple,
    OTHER: tl.constexpr,
    REREADS: tl.constexpr,
    share: Share,
    walk: Walk,
) -> None:
    centre, gain, shift, level, tilt = terms
    for u in tl.static_range(walk.UNROLL):
        half = half_distance(tiles[1][u].to(walk.SUM), centre)
        if REREADS:
            dz = tiles[0][u].to(walk.SUM)
        else:
            dz = _before_activation(tiles[0][u], half, tiles[2][u], (2 * gain, shift), activation, OTHER)
        tile = (half_distance(dz, level) - half * tilt) * (2 * gain)
        store_tile(dx, views[3], start + u * walk.SAMPLES, tile, share, walk, True)


@jit
def differentiate(
    dy: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    dx: tl.tensor,
    dscale: tl.tensor,
    dbias: tl.tensor,
    dresidual: tl.tensor,
    parts: tl.tensor,
    terms: tl.tensor,
    eps: tl.tensor,
    walk: Walk,
    views: tl.tuple,
    gathers: tl.tensor,
    applies: tl.tensor,
    activation: tl.tuple,
    IS_FROZEN: tl.constexpr,
    OTHER: tl.constexpr,
    REREADS: tl.constexpr,
    MEAN_ROUNDING: tl.constexpr,
) -> None:
    """`views` has dy's, x's, the other's and the outputs'. Frozen statistics let the first pass write dx.

    With REREADS, the second pass reads dresidual in place of dy and the other. `terms` is for `propagate`.
    """
    share = program_share(walk, False)
    if (applies == 0) | (terms is not None):
        admit_next(walk.OVERLAPS)
    centre, invstd = given_statistics(mean, spread, eps, IS_FROZEN, share, walk)
    factor, inverse = gradient_factors(invstd)
    centre, invstd = centre * factor, invstd * inverse  # the first pass scales x
    gain, shift = load_vector(scale, 1.0, share, walk) * invstd, load_vector(bias, 0.0, share, walk)
    if x is not None and gathers != 0:
        sums = tl.zeros((walk.SAMPLES, walk.CHANNELS), walk.SUM)
        products, drifts = sums, sums
        for start in tl.range(share.first, walk.samples, pitch_of(walk), num_stages=walk.STAGES):
            dys = load_tiles(dy, views[0], start, share, walk, REREADS or IS_FROZEN)
            xs = load_tiles(x, views[1], start, share, walk, IS_FROZEN)
            others = load_tiles(other, views[2], start, share, walk, REREADS or IS_FROZEN)
            for u in tl.static_range(walk.UNROLL):
                at = start + u * walk.SAMPLES
                centred = xs[u].to(walk.SUM) * factor - centre
                dz = _before_activation(dys[u], centred, others[u], (gain, shift), activation, OTHER)
                sums += dz
                products += dz * centred
                if MEAN_ROUNDING > 0:
                    drifts += tl.where((at + tl.arange(0, walk.SAMPLES) < walk.samples)[:, None], centred, 0)
                if dresidual is not None:
                    store_tile(dresidual, views[3], at, dz, share, walk, not REREADS)
                if IS_FROZEN and dx is not None:
                    store_tile(dx, views[3], at, dz * (gain * factor), share, walk, True)
        plain, weighted, drift = tl.sum(sums, 0), tl.sum(products, 0), tl.sum(drifts, 0)
    else:
        plain, weighted, drift = add_parts(parts, MEAN_ROUNDING > 0, share, walk)
    if applies == 0:
        store_parts(parts, (plain, weighted, drift) if MEAN_ROUNDING > 0 else (plain, weighted), share, walk)
    else:
        samples, low = tl.cast(walk.samples, walk.SUM), tl.zeros_like(centre)
        if MEAN_ROUNDING > 0:
            limit = tl.abs(centre) * MEAN_ROUNDING
            low = tl.minimum(tl.maximum(drift / samples, -limit), limit)
        along, level, tilt = slope_of(plain, weighted, low, invstd, factor, samples)
        found = centre * tl.where(factor == 1, 1, large(factor)), gain * factor, shift, level, tilt
        if share.split == 0:
            store_vectors(terms, found, share, walk)
            store_vector(dscale, along, share)
            store_vector(dbias, plain, share)
        if dx is not None and not IS_FROZEN:
            if REREADS:
                tl.debug_barrier()  # another thread may have written what this one reads
            for step in range(steps_of(share, walk)):
                again = backwards(step, share, walk)
                tiles = _load_again(dy, x, other, dresidual, views, again, REREADS, share, walk)
                _write(dx, views, again, tiles, found, activation, OTHER, REREADS, share, walk)


@jit
def propagate(
    dy: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    terms: tl.tensor,
    walk: Walk,
    views: tl.tuple,
    activation: tl.tuple,
    OTHER: tl.constexpr,
    REREADS: tl.constexpr,
) -> None:
    """The second pass of `differentiate` alone, one step a program."""
    share = program_share(walk, True)
    tiles = _load_again(dy, x, other, dresidual, views, share.first, REREADS, share, walk)
    found = load_vectors(terms, 5, share, walk)
    _write(dx, views, share.first, tiles, found, activation, OTHER, REREADS, share, walk)
