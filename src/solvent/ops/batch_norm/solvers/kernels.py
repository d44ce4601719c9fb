"""The batch norm kernels. Each gathers sums over its samples, and then applies them.

A program that has whole channels does both in one launch. Otherwise the same kernel is launched twice:
first each program stores its partial sums, then each adds all of them up in one order and goes on.
"""

from __future__ import annotations

from solvent.ops.batch_norm.solvers.moments import combine, measure, store_moments
from solvent.ops.batch_norm.solvers.walk import (
    Share,
    Walk,
    backwards,
    load_parts,
    load_tiles,
    load_vector,
    program_share,
    steps_of,
    store_part,
    store_tile,
    store_vector,
)
from solvent.ops.common.activation_kernels import activate, activation_gradient
from solvent.runtime.language import jit, tl


@jit
def _given_statistics(
    mean: tl.tensor, spread: tl.tensor, eps: tl.tensor, IS_VARIANCE: tl.constexpr, share: Share, walk: Walk
) -> tl.tuple:
    invstd = load_vector(spread, 1.0, share, walk)
    if IS_VARIANCE:
        invstd = 1 / tl.sqrt(invstd + tl.full((), eps, walk.SUM))
    return load_vector(mean, 0.0, share, walk), invstd


@jit
def _update(running: tl.tensor, value: tl.tensor, momentum: tl.tensor, share: Share, walk: Walk) -> None:
    if running is not None:
        kept = load_vector(running, 0.0, share, walk) * tl.full((), 1 - momentum, walk.SUM)
        store_vector(running, kept + value * tl.full((), momentum, walk.SUM), share)


@jit
def normalize(
    x: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    y: tl.tensor,
    saved_mean: tl.tensor,
    saved_invstd: tl.tensor,
    parts: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    walk: Walk,
    views: tl.tuple,
    gathers: tl.tensor,
    applies: tl.tensor,
    activation: tl.tuple,
    IS_FROZEN: tl.constexpr,
    IS_VARIANCE: tl.constexpr,
) -> None:
    """`mean` and `spread` are the statistics if IS_FROZEN, else the running ones. `views`: x, residual, y."""
    share = program_share(walk)
    gain, shift = load_vector(scale, 1.0, share, walk), load_vector(bias, 0.0, share, walk)
    if IS_FROZEN:
        centre, invstd = _given_statistics(mean, spread, eps, IS_VARIANCE, share, walk)
    else:
        if gathers != 0:
            centre, low, squares = measure(x, views[0], share, walk)
        else:
            centre, low, squares = combine(parts, share, walk)
        variance = squares / tl.cast(walk.samples, walk.SUM) + tl.full((), eps, walk.SUM)
        invstd = tl.where(variance == 0, 0, 1 / tl.sqrt(variance))
        shift -= low * invstd * gain
        if applies == 0:
            store_moments(parts, (centre, low, squares), share, walk)
        elif share.split == 0:
            store_vector(saved_mean, centre + low, share)
            store_vector(saved_invstd, invstd, share)
            _update(mean, centre + low, momentum, share, walk)
            _update(spread, squares / tl.maximum(walk.samples - 1, 1).to(walk.SUM), momentum, share, walk)
    if y is not None:
        gain *= invstd
        for step in range(steps_of(share, walk) * applies):
            start = backwards(step, share, walk)
            xs = load_tiles(x, views[0], start, share, walk, True)
            residuals = load_tiles(residual, views[1], start, share, walk, True)
            for u in tl.static_range(walk.UNROLL):
                z = (xs[u].to(walk.SUM) - centre[None, :]) * gain[None, :] + shift[None, :]
                if residual is not None:
                    z += residuals[u].to(walk.SUM)
                store_tile(y, views[2], start + u * walk.SAMPLES, activate(z, activation), share, walk)


@jit
def _before_activation(
    dy: tl.tensor, centred: tl.tensor, other: tl.tensor, line: tl.tuple, activation: tl.tuple, OTHER: tl.constexpr
) -> tl.tensor:
    """OTHER says what `other` holds: the output `y`, the `residual`, or nothing."""
    if OTHER == "y":
        z = other.to(centred.dtype)
    else:
        z = centred * line[0][None, :] + line[1][None, :]
        if OTHER == "residual":
            z += other.to(centred.dtype)
    return activation_gradient(z, dy.to(centred.dtype), activation)


@jit
def _add_parts(parts: tl.tensor, HAS_DRIFT: tl.constexpr, share: Share, walk: Walk) -> tl.tuple:
    plain = tl.zeros((walk.PARTS, walk.CHANNELS), walk.SUM)
    weighted, drift = plain, plain
    for start in range(0, walk.splits, walk.PARTS):
        split = start + tl.arange(0, walk.PARTS)
        plain += load_parts(parts, 0, split, share, walk)
        weighted += load_parts(parts, 1, split, share, walk)
        if HAS_DRIFT:
            drift += load_parts(parts, 2, split, share, walk)
    return tl.sum(plain, 0), tl.sum(weighted, 0), tl.sum(drift, 0)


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
    eps: tl.tensor,
    walk: Walk,
    views: tl.tuple,
    gathers: tl.tensor,
    applies: tl.tensor,
    activation: tl.tuple,
    IS_FROZEN: tl.constexpr,
    OTHER: tl.constexpr,
    MEAN_ROUNDING: tl.constexpr,
) -> None:
    """`views` has dy's, x's, the other's and the outputs'. Frozen statistics let the first pass write dx."""
    share = program_share(walk)
    centre, invstd = _given_statistics(mean, spread, eps, IS_FROZEN, share, walk)
    gain = load_vector(scale, 1.0, share, walk) * invstd
    line = (gain, load_vector(bias, 0.0, share, walk))
    # ReLU's gradient is exact in any type, so the second pass can read it back in place of two tensors.
    REREADS: tl.constexpr = dresidual is not None and activation[0] == "relu"
    if gathers != 0:
        sums = tl.zeros((walk.SAMPLES, walk.CHANNELS), walk.SUM)
        products, drifts = sums, sums
        for start in range(share.first, share.end, walk.SAMPLES * walk.UNROLL):
            dys = load_tiles(dy, views[0], start, share, walk, REREADS or IS_FROZEN)
            xs = load_tiles(x, views[1], start, share, walk, IS_FROZEN)
            others = load_tiles(other, views[2], start, share, walk, REREADS or IS_FROZEN)
            for u in tl.static_range(walk.UNROLL):
                centred = xs[u].to(walk.SUM) - centre[None, :]
                dz = _before_activation(dys[u], centred, others[u], line, activation, OTHER)
                sums += dz
                products += dz * centred
                if MEAN_ROUNDING > 0:
                    sample = start + u * walk.SAMPLES + tl.arange(0, walk.SAMPLES)
                    drifts += tl.where((sample < share.end)[:, None], centred, 0)
                if dresidual is not None:
                    store_tile(dresidual, views[3], start + u * walk.SAMPLES, dz, share, walk)
                if IS_FROZEN and dx is not None:
                    store_tile(dx, views[3], start + u * walk.SAMPLES, dz * gain[None, :], share, walk)
        plain, weighted, drift = tl.sum(sums, 0), tl.sum(products, 0), tl.sum(drifts, 0)
    else:
        plain, weighted, drift = _add_parts(parts, MEAN_ROUNDING > 0, share, walk)
    if applies == 0:
        store_part(parts, 0, plain, share, walk)
        store_part(parts, 1, weighted, share, walk)
        if MEAN_ROUNDING > 0:
            store_part(parts, 2, drift, share, walk)
    samples, low = tl.cast(walk.samples, walk.SUM), tl.zeros_like(centre)
    if MEAN_ROUNDING > 0:
        low = tl.minimum(tl.maximum(drift / samples, -tl.abs(centre) * MEAN_ROUNDING), tl.abs(centre) * MEAN_ROUNDING)
        weighted -= low * plain
    if (applies != 0) & (share.split == 0):
        store_vector(dscale, weighted * invstd, share)
        store_vector(dbias, plain, share)
    if dx is not None and not IS_FROZEN:
        if REREADS:
            tl.debug_barrier()  # another thread may have written what this one reads
        tilt = weighted * invstd * invstd / samples
        level = plain / samples - low * tilt
        for step in range(steps_of(share, walk) * applies):
            at = backwards(step, share, walk)
            again = load_tiles(x, views[1], at, share, walk, True)
            if REREADS:
                dzs = load_tiles(dresidual, views[3], at, share, walk, False)
            else:
                dzs = load_tiles(dy, views[0], at, share, walk, True)
                extras = load_tiles(other, views[2], at, share, walk, True)
            for u in tl.static_range(walk.UNROLL):
                deviation = again[u].to(walk.SUM) - centre[None, :]
                if REREADS:
                    g = dzs[u].to(walk.SUM)
                else:
                    g = _before_activation(dzs[u], deviation, extras[u], line, activation, OTHER)
                g = (g - level[None, :] - deviation * tilt[None, :]) * gain[None, :]
                store_tile(dx, views[3], at + u * walk.SAMPLES, g, share, walk)
