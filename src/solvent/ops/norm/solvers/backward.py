"""The norms' backward kernels, on the tile iterator of `kernels.tile_iterator`. `direct` says which of them run.

With g the gradient at the standardised x, dx = invstd * (g - mean(g) - standard * mean(g * standard)).

| Kernel               | A program takes                                                            |
| `differentiate_rows` | One step of every so many tiles of rows, summing the parameters' gradients |
| `sum_rows`           | One split of a tile of rows, in a loop                                     |
| `combine_sums`       | The partial sums of a few groups                                           |
| `sum_parameters`     | All partial gradients of a few parameters                                  |
| `export_sums`        | All partial sums that a convolution has gathered for a few rows            |

All warps do the same work, and the only shared memory is the compiler's, chiefly for sums across warps.
"""

from __future__ import annotations

from solvent.activations.kernels import activation_gradient
from solvent.kernels.channel_io import load_vectors, store_vector
from solvent.kernels.scaling import gradient_factors, half_distance, signed_root
from solvent.kernels.tile_iterator import (
    TileIterator,
    WorkTile,
    load_tiles,
    program_work,
    reduced_indices,
    step_stride,
    store_tile,
)
from solvent.ops.norm.solvers.parameters import (
    NormArguments,
    by_channel,
    by_column,
    by_group,
    group_work,
    members_from,
    row_constants,
    store_terms,
    unless_clamped,
)
from solvent.runtime.indexing import FastDivmod, divide, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents


@jit
def sum_rows(
    x: tl.tensor,
    dy: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    plain: tl.tensor,
    weighted: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    norm: NormArguments,
    activation: tl.tuple,
) -> None:
    """The program's sums of g and of g * standard. A weight that goes by channel is left out of them."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    centre, scale, gain, shift = row_constants(weight, bias, mean, invstd, work, iterator, norm)
    factor, inverse = gradient_factors(scale)
    centre, scale, gain = centre * factor, scale * inverse, gain * inverse
    first, second = (
        tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE),
        tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE),
    )
    for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
        xs, dys = (
            load_tiles(x, views.x, start, work, iterator, False),
            load_tiles(dy, views.dy, start, work, iterator, False),
        )
        weights, biases = by_column(weight, 1.0, start, iterator, norm), by_column(bias, 0.0, start, iterator, norm)
        for u in tl.static_range(iterator.UNROLL):
            centred = xs[u].to(iterator.ACC_DTYPE) * factor - centre
            z = centred * gain * weights[u] + (biases[u] if norm.BY_COLUMN else shift)
            g = activation_gradient(z, dys[u].to(iterator.ACC_DTYPE), activation) * weights[u]
            first += g
            second += g * centred
    store_vector(plain + work.split * iterator.kept, tl.sum(first, 0), work)
    store_vector(weighted + work.split * iterator.kept, tl.sum(second, 0) * scale, work)


@jit
def combine_sums(
    plain: tl.tensor,
    weighted: tl.tensor,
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
    """Gives each row the five terms that `differentiate_rows` takes."""
    group, work = group_work(iterator, norm)
    centre, scale = by_group(mean, group, work.exists, iterator), by_group(invstd, group, work.exists, iterator)
    first, second = (
        tl.zeros((iterator.PARTIALS, iterator.KEPT), iterator.ACC_DTYPE),
        tl.zeros((iterator.PARTIALS, iterator.KEPT), iterator.ACC_DTYPE),
    )
    for start in range(0, iterator.splits * norm.members.value, iterator.PARTIALS):
        split, member = divide((start + tl.arange(0, iterator.PARTIALS))[:, None], norm.members, iterator.INDEX_64)
        source, is_there = work.kept[None, :] + member, (split < iterator.splits) & work.exists[None, :]
        factor = by_channel(weight, 1.0, source, is_there, iterator, norm)
        first += factor * tl.load(plain + split * iterator.kept + source, is_there, 0.0)
        second += factor * tl.load(weighted + split * iterator.kept + source, is_there, 0.0)
    each = 1 / tl.cast(iterator.reduced * norm.members.value, iterator.ACC_DTYPE)
    level = tl.zeros_like(scale) if norm.RMS else tl.sum(first, 0) * each * scale
    tilt = unless_clamped(2 * each * tl.sum(second, 0), scale, eps, norm)
    root = signed_root(tilt) * scale  # of the factor for half distances
    for start in range(0, norm.members.value, iterator.PARTIALS):
        channel, exists = members_from(start, work, iterator, norm)
        gain = scale * by_channel(weight, 1.0, channel, exists, iterator, norm)
        shift = by_channel(bias, 0.0, channel, exists, iterator, norm)
        store_terms(terms, (centre, gain, shift, level, root), channel, exists, iterator)


@jit
def _store_by_column(
    sums: tl.tensor, tiles: tl.tuple, row: tl.tensor, start: tl.tensor, iterator: TileIterator
) -> None:
    if sums is not None:
        for u in tl.static_range(iterator.UNROLL):
            column = start + u * iterator.REDUCED + tl.arange(0, iterator.REDUCED)
            tl.store(sums + row * iterator.reduced + column, tl.sum(tiles[u], 1), column < iterator.reduced)


@jit
def differentiate_rows(
    x: tl.tensor,
    dy: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    terms: tl.tensor,
    dx: tl.tensor,
    dbias: tl.tensor,
    dweight: tl.tensor,
    eps: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    norm: NormArguments,
    activation: tl.tuple,
) -> None:
    """Writes dx for one step of every so many tiles of rows. Without `terms` that step holds whole rows.

    `dbias` and `dweight` get partial sums: a vector for each program, or in group norm a number for each row.
    """
    IS_SECOND: tl.constexpr = terms is not None
    whole = program_work(iterator, IS_SECOND)
    start, row = whole.first, divide(program_index(iterator.INDEX_64), iterator.kept_tiles, iterator.INDEX_64)[1]
    weights, biases = by_column(weight, 1.0, start, iterator, norm), by_column(bias, 0.0, start, iterator, norm)
    dweights, dbiases = by_column(None, 0.0, start, iterator, norm), by_column(None, 0.0, start, iterator, norm)
    for tile in tl.range(
        row, tl.cdiv(iterator.kept, iterator.KEPT), iterator.kept_tiles.value, num_stages=iterator.STAGES
    ):
        channel = tile * iterator.KEPT + tl.arange(0, iterator.KEPT)
        work = WorkTile(whole.split, channel, channel < iterator.kept, start)
        xs = load_tiles(x, views.x, start, work, iterator, IS_SECOND)
        dys = load_tiles(dy, views.dy, start, work, iterator, IS_SECOND)
        residuals = load_tiles(residual, views.residual, start, work, iterator, False)
        if IS_SECOND:  # the tilt is root * |root|
            centre, gain, shift, level, root = load_vectors(terms, 5, work, iterator)
        else:
            centre, scale, gain, shift = row_constants(weight, bias, mean, invstd, work, iterator, norm)
        first, second = tl.zeros_like(weights[0]), tl.zeros_like(weights[0])
        centreds: tl.tuple = ()
        gs: tl.tuple = ()
        more_dweights: tl.tuple = ()
        more_dbiases: tl.tuple = ()
        for u in tl.static_range(iterator.UNROLL):
            centred = half_distance(xs[u].to(iterator.ACC_DTYPE), centre)
            z = centred * gain * 2 * weights[u] + (biases[u] if norm.BY_COLUMN else shift)
            if not IS_SECOND:  # standardised, so that the sums below stay in range
                centred *= tl.where(reduced_indices(start + u * iterator.REDUCED, iterator)[1], 2 * scale, 0)
            dz = activation_gradient(z, dys[u].to(iterator.ACC_DTYPE), activation)
            # Rounded once: a product fused into the difference below would not cancel with its own mean.
            g = tl.fma(dz, weights[u], tl.zeros_like(dz)) if norm.BY_COLUMN else dz
            first += g
            second += g * centred
            centreds += (centred,)
            gs += (g,)
            more_dweights += (dweights[u] + dz * (centred * gain * 2 if IS_SECOND else centred),)
            more_dbiases += (dbiases[u] + dz,)
        dweights, dbiases = more_dweights, more_dbiases
        if not IS_SECOND:
            plain, weighted = tl.sum(first, 0), tl.sum(second, 0)
            each = 1 / tl.cast(iterator.reduced, iterator.ACC_DTYPE)
            level = tl.zeros_like(plain) if norm.RMS else plain * each
            tilt = unless_clamped(weighted * each, scale, eps, norm)
            if not norm.BY_COLUMN:
                store_vector(dbias, plain, work)
                store_vector(dweight, weighted, work)
        for u in tl.static_range(iterator.UNROLL):
            if IS_SECOND:
                result = gs[u] * gain - level - centreds[u] * root * tl.abs(root)
            else:
                result = (gs[u] - level - centreds[u] * tilt) * gain
            if residual is not None:
                result += residuals[u].to(iterator.ACC_DTYPE)
            store_tile(dx, views.dx, start + u * iterator.REDUCED, result, work, iterator, False)
    if norm.BY_COLUMN:
        _store_by_column(dbias, dbiases, row, start, iterator)
        _store_by_column(dweight, dweights, row, start, iterator)


@jit
def _totals(
    a: tl.tensor, a_view: tl.tuple, b: tl.tensor, b_view: tl.tuple, work: WorkTile, iterator: TileIterator
) -> tl.tuple:
    first, second = (
        tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE),
        tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE),
    )
    for start in range(0, iterator.reduced, step_stride(iterator)):
        firsts = load_tiles(a, a_view, start, work, iterator, False)
        seconds = load_tiles(b, b_view, start, work, iterator, False)
        for u in tl.static_range(iterator.UNROLL):
            first += firsts[u]
            second += seconds[u]
    return tl.sum(first, 0), tl.sum(second, 0)


@jit
def sum_parameters(
    bias_partials: tl.tensor,
    weight_partials: tl.tensor,
    dbias: tl.tensor,
    dweight: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
) -> None:
    """Adds up the partial gradients of bias and weight, both in one launch, as the GPU would wait for each."""
    work = program_work(iterator, False)
    first, second = _totals(bias_partials, views.bias_partials, weight_partials, views.weight_partials, work, iterator)
    store_vector(dbias, first, work)
    store_vector(dweight, second, work)


@jit
def export_sums(
    partials: tl.tensor,
    invstd: tl.tensor,
    plain: tl.tensor,
    weighted: tl.tensor,
    channels: tl.tensor,
    members: FastDivmod,
    iterator: TileIterator,
    views: tl.tuple,
) -> None:
    """Adds up a convolution's partial sums of g, and `channels` later those of g * (x - mean), into a group norm's."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    scale = by_group(invstd, divide(work.kept, members, iterator.INDEX_64)[0], work.exists, iterator)
    first, second = _totals(partials, views.partials, partials + channels, views.partials, work, iterator)
    store_vector(plain, first, work)
    store_vector(weighted, second * (scale * gradient_factors(scale)[1]), work)
