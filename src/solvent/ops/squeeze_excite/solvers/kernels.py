"""Squeeze-and-excite's kernels. Each computes the norm and its activation again from x.

A row of the tile iterator is one channel of one sample, and its pixels are the reduced axes. A program owns a tile's
rows, and shares their pixels with `splits - 1` others. All warps do the same work. The only shared memory is the
compiler's, for reductions across warps, transpositions and prefetching.
"""

from __future__ import annotations

from solvent.activations.kernels import ActivationKind, activate, activation_gradient
from solvent.kernels.channel_io import (
    load_partials,
    load_vector,
    store_partials,
    store_vector,
    store_vectors,
)
from solvent.kernels.scaling import half_distance
from solvent.kernels.tile_iterator import (
    TensorAccess,
    TileIterator,
    WorkTile,
    kept_offsets,
    load_tiles,
    program_work,
    reduced_indices,
    step_stride,
    store_tile,
)
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents


@jit
def _of_channels(
    vector: tl.tensor, DEFAULT: tl.constexpr, view: TensorAccess, work: WorkTile, iterator: TileIterator
) -> tl.tensor:
    """Each row's element of a vector of channels."""
    if vector is None:
        values = tl.full((iterator.KEPT,), DEFAULT, iterator.ACC_DTYPE)
    else:
        values = tl.load(vector + kept_offsets(view, work, iterator), work.exists, DEFAULT).to(iterator.ACC_DTYPE)
    return values


@jit
def _norm_terms(vectors: tl.tuple, view: TensorAccess, work: WorkTile, iterator: TileIterator) -> tl.tuple:
    """Each row's mean, twice its invstd, its scale and its bias. Nothing if there is no norm."""
    terms: tl.tuple = ()
    if vectors[0] is not None:
        for i in tl.static_range(4):
            terms += (_of_channels(vectors[i], 1.0 if i == 2 else 0.0, view, work, iterator) * (2 if i == 1 else 1),)
    return terms


@jit
def _normalized(x: tl.tensor, terms: tl.tuple, iterator: TileIterator) -> tl.tuple:
    """The standardised x, and the activation's input."""
    standard = x.to(iterator.ACC_DTYPE)
    z = standard
    if len(terms) > 0:
        standard = half_distance(standard, terms[0]) * terms[1]
        z = standard * terms[2] + terms[3]
    return standard, z


@jit
def _added_partials(partials: tl.tensor, COUNT: tl.constexpr, work: WorkTile, iterator: TileIterator) -> tl.tuple:
    totals = load_partials(partials, COUNT, tl.arange(0, iterator.PARTIALS), work, iterator)
    for start in range(iterator.PARTIALS, iterator.splits, iterator.PARTIALS):
        tiles = load_partials(partials, COUNT, start + tl.arange(0, iterator.PARTIALS), work, iterator)
        added: tl.tuple = ()
        for i in tl.static_range(COUNT):
            added += (totals[i] + tiles[i],)
        totals = added
    sums: tl.tuple = ()
    for i in tl.static_range(COUNT):
        sums += (tl.sum(totals[i], 0),)
    return sums


@jit
def squeeze(
    x: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    pooled: tl.tensor,
    partials: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    activation: ActivationKind,
) -> None:
    """Writes `pooled`. Programs that share rows write partial sums instead, which a launch without x adds up."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    if x is None:
        total = _added_partials(partials, 1, work, iterator)[0]
    else:
        terms = _norm_terms((mean, invstd, scale, bias), views.mean, work, iterator)
        acc = tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE)
        for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
            xs = load_tiles(x, views.x, start, work, iterator, False)
            for u in tl.static_range(iterator.UNROLL):
                exists = reduced_indices(start + u * iterator.REDUCED, iterator)[1]
                acc += tl.where(exists, activate(_normalized(xs[u], terms, iterator)[1], activation), 0)
        total = tl.sum(acc, 0)
    if x is not None and iterator.splits > 1:
        store_partials(partials, (total,), work, iterator)
    else:
        store_vector(pooled, total / tl.cast(iterator.reduced, iterator.ACC_DTYPE), work)


@jit
def excite(
    x: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    activation: ActivationKind,
    output_activation: ActivationKind,
) -> None:
    work = program_work(iterator, False)
    terms = _norm_terms((mean, invstd, scale, bias), views.mean, work, iterator)
    factor = load_vector(gate, 0.0, work, iterator)
    for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
        xs = load_tiles(x, views.x, start, work, iterator, True)
        residuals = load_tiles(residual, views.residual, start, work, iterator, True)
        for u in tl.static_range(iterator.UNROLL):
            z = activate(_normalized(xs[u], terms, iterator)[1], activation) * factor
            if residual is not None:
                z += residuals[u].to(iterator.ACC_DTYPE)
            store_tile(y, views.y, start + u * iterator.REDUCED, activate(z, output_activation), work, iterator, False)


@jit
def excite_gradients(
    x: tl.tensor,
    dy: tl.tensor,
    y: tl.tensor,
    gate: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    dgate: tl.tensor,
    sums: tl.tensor,
    dresidual: tl.tensor,
    partials: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    activation: ActivationKind,
    output_activation: ActivationKind,
    BLOCKS: tl.constexpr,
) -> None:
    """Writes `dgate`, `sums` and `dresidual`. Partial sums are as in `squeeze`."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    factor = load_vector(gate, 0.0, work, iterator)
    if x is None:
        totals = _added_partials(partials, BLOCKS, work, iterator)
    else:
        terms = _norm_terms((mean, invstd, scale, bias), views.mean, work, iterator)
        products = tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE)
        plain, weighted, slopes, weighted_slopes = products, products, products, products
        for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
            xs = load_tiles(x, views.x, start, work, iterator, False)
            dys = load_tiles(dy, views.dy, start, work, iterator, y is not None)
            ys = load_tiles(y, views.y, start, work, iterator, True)
            for u in tl.static_range(iterator.UNROLL):
                at, change = start + u * iterator.REDUCED, dys[u].to(iterator.ACC_DTYPE)
                if y is not None:
                    change = activation_gradient(ys[u].to(iterator.ACC_DTYPE), change, output_activation)
                    change = change.to(dy.dtype.element_ty).to(iterator.ACC_DTYPE)
                    store_tile(dresidual, views.dresidual, at, change, work, iterator, False)
                standard, z = _normalized(xs[u], terms, iterator)
                products += change * activate(z, activation)
                if BLOCKS > 1:
                    dz = activation_gradient(z, change, activation)
                    slope = activation_gradient(z, reduced_indices(at, iterator)[1].to(z.dtype), activation)
                    plain += dz
                    weighted += dz * standard
                    slopes += slope
                    weighted_slopes += slope * standard
        totals = (tl.sum(products, 0),)
        if BLOCKS > 1:
            totals += (tl.sum(plain, 0) * factor, tl.sum(weighted, 0) * factor)
            totals += (tl.sum(slopes, 0), tl.sum(weighted_slopes, 0))
    if x is not None and iterator.splits > 1:
        store_partials(partials, totals, work, iterator)
    else:
        store_vector(dgate, totals[0], work)
        store_vectors(sums, (factor,) + totals[1:], work, iterator)  # noqa: RUF005 (Triton has no unpacking)


@jit
def sum_samples(
    sums: tl.tensor,
    dpooled: tl.tensor,
    dscale: tl.tensor,
    dbias: tl.tensor,
    totals: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    pixels: tl.tensor,
) -> None:
    """Gives the norm's two sums over the batch. Here a row is a channel, and the samples are the reduced axis."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    plain = tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE)
    weighted = plain
    block = tl.cast(iterator.kept, tl.int64) * iterator.reduced
    for start in range(0, iterator.reduced, iterator.REDUCED):
        share = load_tiles(dpooled, views.dpooled, start, work, iterator, False)[0].to(iterator.ACC_DTYPE)
        share /= tl.cast(pixels, iterator.ACC_DTYPE)
        tiles: tl.tuple = ()
        for i in tl.static_range(1, 5):
            tiles += load_tiles(sums + i * block, views.dpooled, start, work, iterator, False)
        plain += tiles[0] + share * tiles[2]
        weighted += tiles[1] + share * tiles[3]
    found = tl.sum(plain, 0), tl.sum(weighted, 0)
    store_vector(dbias, found[0], work)
    store_vector(dscale, found[1], work)
    store_vectors(totals, found, work, iterator)


@jit
def squeeze_gradients(
    dy: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    dpooled: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    totals: tl.tensor,
    dx: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    activation: ActivationKind,
    samples: tl.tensor,
    channels: tl.tensor,
) -> None:
    """Writes dx. `totals` is from `sum_samples`."""
    work = program_work(iterator, False)
    pixels = tl.cast(iterator.reduced, iterator.ACC_DTYPE)
    factor, share = load_vector(sums, 0.0, work, iterator), load_vector(dpooled, 0.0, work, iterator) / pixels
    terms = _norm_terms((mean, invstd, scale, bias), views.mean, work, iterator)
    if x is not None:
        each, gain = 1 / (pixels * tl.cast(samples, iterator.ACC_DTYPE)), terms[1] * 0.5 * terms[2]
        level = _of_channels(totals, 0.0, views.mean, work, iterator) * each
        tilt = _of_channels(totals + channels, 0.0, views.mean, work, iterator) * each
    for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
        dys = load_tiles(dy, views.dy, start, work, iterator, False)
        xs = load_tiles(x, views.x, start, work, iterator, False)
        for u in tl.static_range(iterator.UNROLL):
            change = dys[u].to(iterator.ACC_DTYPE) * factor + share
            if x is not None:
                standard, z = _normalized(xs[u], terms, iterator)
                change = (activation_gradient(z, change, activation) - level - standard * tilt) * gain
            store_tile(dx, views.dx, start + u * iterator.REDUCED, change, work, iterator, False)
