"""The norms' forward kernels. `direct` says which of them run."""

from __future__ import annotations

from solvent.activations.kernels import activate
from solvent.kernels.channel_io import load_vectors, store_parts, store_vector
from solvent.kernels.moments import about_zero, combine, measure, measure_tiles, remeasure
from solvent.kernels.scaling import half_distance, has_overflowed, inverse_deviation, is_finite
from solvent.kernels.tile_iterator import Share, TileIterator, View, load_tile, load_tiles, program_share, store_tile
from solvent.ops.norm.solvers.parameters import (
    NormArguments,
    by_channel,
    by_sample,
    group_share,
    members_from,
    store_terms,
)
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents


@jit
def add_residual(x: tl.tensor, residual: tl.tensor, total: tl.tensor, iterator: TileIterator, views: tl.tuple) -> None:
    share = program_share(iterator, False)
    value = load_tile(x, views[0], share.first, share, iterator) + load_tile(
        residual, views[1], share.first, share, iterator
    )
    store_tile(total, views[2], share.first, value, share, iterator, False)


@jit
def measure_rows(x: tl.tensor, parts: tl.tensor, iterator: TileIterator, views: tl.tuple) -> None:
    share = program_share(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    store_parts(parts, measure(x, views[0], share, iterator), share, iterator)


@jit
def combine_moments(
    parts: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    terms: tl.tensor,
    eps: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    norm: NormArguments,
) -> None:
    """Gives each channel the centre, gain and shift that `normalize_rows` takes."""
    group, share = group_share(iterator, norm)
    moments, count = combine(parts, share, iterator, norm.members), iterator.samples * norm.members.value
    high, low, squares = about_zero(moments, count) if norm.RMS else moments
    scale = inverse_deviation(squares, count, eps, False)
    if mean is not None:
        tl.store(mean + group, high + low, share.exists)
    if invstd is not None:
        tl.store(invstd + group, scale, share.exists)
    for start in range(0, norm.members.value, iterator.PARTS):
        channel, exists = members_from(start, share, iterator, norm)
        gain = scale * by_channel(weight, 1.0, channel, exists, iterator, norm)
        shift = by_channel(bias, 0.0, channel, exists, iterator, norm) - low * gain
        store_terms(terms, (high, gain, shift), channel, exists, iterator)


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
    iterator: TileIterator,
    norm: NormArguments,
    activation: tl.tuple,
) -> None:
    """Writes the whole channels again whose `squares` overflowed, unless their data is not finite.

    It comes last and reads x again, tile by tile, so that the usual path needs no more registers.
    """
    moments = remeasure((squares, squares, squares), x, x_view, share, iterator)
    share = Share(share.split, share.channel, share.exists & ~is_finite(squares) & is_finite(moments[2]), share.first)
    centre, low, squares = about_zero(moments, iterator.samples) if norm.RMS else moments
    scale = inverse_deviation(squares, iterator.samples, eps, False)
    store_vector(mean, centre + low, share)
    store_vector(invstd, scale, share)
    for start in range(0, iterator.samples, iterator.SAMPLES):
        z = half_distance(load_tile(x, x_view, start, share, iterator), centre) * (2 * scale) - low * scale
        if norm.BY_SAMPLE:
            z = z * by_sample(weight, 1.0, start, iterator, norm)[0] + by_sample(bias, 0.0, start, iterator, norm)[0]
        else:
            z *= by_channel(weight, 1.0, share.channel, share.exists, iterator, norm)
            z += by_channel(bias, 0.0, share.channel, share.exists, iterator, norm)
        store_tile(y, y_view, start, activate(z, activation), share, iterator, False)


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
    iterator: TileIterator,
    views: tl.tuple,
    norm: NormArguments,
    activation: tl.tuple,
) -> None:
    """One step a program. Without `terms` that step holds whole channels, and measures them."""
    IS_SECOND: tl.constexpr = terms is not None
    share = program_share(iterator, IS_SECOND)
    xs = load_tiles(x, views[0], share.first, share, iterator, IS_SECOND)
    residuals = load_tiles(residual, views[1], share.first, share, iterator, False)
    weights, biases = (
        by_sample(weight, 1.0, share.first, iterator, norm),
        by_sample(bias, 0.0, share.first, iterator, norm),
    )
    values: tl.tuple = ()
    for u in tl.static_range(iterator.UNROLL):
        value = xs[u]
        if residual is not None:
            value = (value.to(iterator.ACC_DTYPE) + residuals[u].to(iterator.ACC_DTYPE)).to(value.dtype)
            store_tile(total, views[6], share.first + u * iterator.SAMPLES, value, share, iterator, False)
        values += (value.to(iterator.ACC_DTYPE),)
    if IS_SECOND:
        centre, gain, shift = load_vectors(terms, 3, share, iterator)
    else:
        gain = by_channel(weight, 1.0, share.channel, share.exists, iterator, norm)
        shift = by_channel(bias, 0.0, share.channel, share.exists, iterator, norm)
        if norm.RMS:
            powers = values[0] * values[0]
            for u in tl.static_range(1, iterator.UNROLL):
                powers += values[u] * values[u]
            centre, low, squares = tl.zeros_like(gain), tl.zeros_like(gain), tl.sum(powers, 0)
        else:
            centre, low, squares = measure_tiles(values, iterator)
        scale = 1 / tl.sqrt(
            squares / tl.cast(iterator.samples, iterator.ACC_DTYPE) + tl.full((), eps, iterator.ACC_DTYPE)
        )
        gain *= scale
        shift -= low * gain
    for u in tl.static_range(iterator.UNROLL):
        z = (half_distance(values[u], centre) * (2 * gain) if IS_SECOND else (values[u] - centre) * gain) + shift
        if norm.BY_SAMPLE:
            z = z * weights[u] + biases[u]
        store_tile(y, views[5], share.first + u * iterator.SAMPLES, activate(z, activation), share, iterator, False)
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
                iterator,
                norm,
                activation,
            )
