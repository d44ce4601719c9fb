"""The norms' forward kernels. `direct` says which of them run."""

from __future__ import annotations

from solvent.activations.kernels import activate
from solvent.kernels.channel_io import load_vectors, store_parts, store_vector
from solvent.kernels.moments import about_zero, combine, measure, measure_tiles, remeasure
from solvent.kernels.scaling import half_distance, has_overflowed, inverse_deviation, is_finite
from solvent.kernels.tile_iterator import Share, View, Walk, load_tile, load_tiles, program_share, store_tile
from solvent.ops.norm.solvers.parameters import Norm, by_channel, by_sample, group_share, members_from, store_terms
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import admit_next


@jit
def add_residual(x: tl.tensor, residual: tl.tensor, total: tl.tensor, walk: Walk, views: tl.tuple) -> None:
    share = program_share(walk, False)
    value = load_tile(x, views[0], share.first, share, walk) + load_tile(residual, views[1], share.first, share, walk)
    store_tile(total, views[2], share.first, value, share, walk, False)


@jit
def measure_rows(x: tl.tensor, parts: tl.tensor, walk: Walk, views: tl.tuple) -> None:
    share = program_share(walk, False)
    admit_next(walk.OVERLAPS)
    store_parts(parts, measure(x, views[0], share, walk), share, walk)


@jit
def combine_moments(
    parts: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    terms: tl.tensor,
    eps: tl.tensor,
    walk: Walk,
    views: tl.tuple,
    norm: Norm,
) -> None:
    """Gives each channel the centre, gain and shift that `normalize_rows` takes."""
    group, share = group_share(walk, norm)
    moments, count = combine(parts, share, walk, norm.members), walk.samples * norm.members.value
    high, low, squares = about_zero(moments, count) if norm.RMS else moments
    scale = inverse_deviation(squares, count, eps, False)
    if mean is not None:
        tl.store(mean + group, high + low, share.exists)
    if invstd is not None:
        tl.store(invstd + group, scale, share.exists)
    for start in range(0, norm.members.value, walk.PARTS):
        channel, exists = members_from(start, share, walk, norm)
        gain = scale * by_channel(weight, 1.0, channel, exists, walk, norm)
        shift = by_channel(bias, 0.0, channel, exists, walk, norm) - low * gain
        store_terms(terms, (high, gain, shift), channel, exists, walk)


@jit
def _redo(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    eps: tl.tensor,
    squares: tl.tensor,
    x_view: View,
    y_view: View,
    share: Share,
    walk: Walk,
    norm: Norm,
    activation: tl.tuple,
) -> None:
    """Writes the whole channels again whose `squares` overflowed, unless their data is not finite.

    It comes last and reads x again, tile by tile, so that the usual path needs no more registers.
    """
    moments = remeasure((squares, squares, squares), x, x_view, share, walk)
    share = Share(share.split, share.channel, share.exists & ~is_finite(squares) & is_finite(moments[2]), share.first)
    centre, low, squares = about_zero(moments, walk.samples) if norm.RMS else moments
    scale = inverse_deviation(squares, walk.samples, eps, False)
    store_vector(mean, centre + low, share)
    store_vector(invstd, scale, share)
    for start in range(0, walk.samples, walk.SAMPLES):
        z = half_distance(load_tile(x, x_view, start, share, walk), centre) * (2 * scale) - low * scale
        if norm.BY_SAMPLE:
            z = z * by_sample(weight, 1.0, start, walk, norm)[0] + by_sample(bias, 0.0, start, walk, norm)[0]
        else:
            z *= by_channel(weight, 1.0, share.channel, share.exists, walk, norm)
            z += by_channel(bias, 0.0, share.channel, share.exists, walk, norm)
        store_tile(y, y_view, start, activate(z, activation), share, walk, False)


@jit
def normalize_rows(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    terms: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    eps: tl.tensor,
    walk: Walk,
    views: tl.tuple,
    norm: Norm,
    activation: tl.tuple,
) -> None:
    """One step a program. Without `terms` that step holds whole channels, and measures them."""
    IS_SECOND: tl.constexpr = terms is not None
    share = program_share(walk, IS_SECOND)
    xs = load_tiles(x, views[0], share.first, share, walk, IS_SECOND)
    residuals = load_tiles(residual, views[1], share.first, share, walk, False)
    weights, biases = by_sample(weight, 1.0, share.first, walk, norm), by_sample(bias, 0.0, share.first, walk, norm)
    values: tl.tuple = ()
    for u in tl.static_range(walk.UNROLL):
        value = xs[u]
        if residual is not None:
            value = (value.to(walk.SUM) + residuals[u].to(walk.SUM)).to(value.dtype)
            store_tile(total, views[6], share.first + u * walk.SAMPLES, value, share, walk, False)
        values += (value.to(walk.SUM),)
    if IS_SECOND:
        centre, gain, shift = load_vectors(terms, 3, share, walk)
    else:
        gain = by_channel(weight, 1.0, share.channel, share.exists, walk, norm)
        shift = by_channel(bias, 0.0, share.channel, share.exists, walk, norm)
        if norm.RMS:
            powers = values[0] * values[0]
            for u in tl.static_range(1, walk.UNROLL):
                powers += values[u] * values[u]
            centre, low, squares = tl.zeros_like(gain), tl.zeros_like(gain), tl.sum(powers, 0)
        else:
            centre, low, squares = measure_tiles(values, walk)
        scale = 1 / tl.sqrt(squares / tl.cast(walk.samples, walk.SUM) + tl.full((), eps, walk.SUM))
        gain *= scale
        shift -= low * gain
    for u in tl.static_range(walk.UNROLL):
        z = (half_distance(values[u], centre) * (2 * gain) if IS_SECOND else (values[u] - centre) * gain) + shift
        if norm.BY_SAMPLE:
            z = z * weights[u] + biases[u]
        store_tile(y, views[5], share.first + u * walk.SAMPLES, activate(z, activation), share, walk, False)
    if not IS_SECOND:
        store_vector(mean, centre + low, share)
        store_vector(invstd, scale, share)
        if has_overflowed(x, squares):
            tl.debug_barrier()  # other threads may have written what this one now reads or overwrites
            SOURCE: tl.constexpr = 0 if residual is None else 6
            source = x if residual is None else total
            _redo(
                source,
                weight,
                bias,
                y,
                mean,
                invstd,
                eps,
                squares,
                views[SOURCE],
                views[5],
                share,
                walk,
                norm,
                activation,
            )
