"""`knn`, `search` and `radius_neighbors` for batches in memory, a block at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from distrag.arrays import CSR, Ragged, Schema, empty_chunk, join
from distrag.arrays.core.csr_chunk import assemble_sparse
from distrag.device import Array, Device, is_small, namespace, to_device, to_host, using_device_of
from distrag.dtw import alignment, precision
from distrag.dtw.arguments import Options, Wanted
from distrag.dtw.job import Job, home_of
from distrag.dtw.pruning import Pruner
from distrag.dtw.top_k import Neighbours
from distrag.kernels import csr
from distrag.kernels import dtw as kernels
from distrag.kernels.dtw.sequences import Sequences
from distrag.kernels.profiles import Profiles


def nearest(queries: Ragged, corpus: Ragged, options: Options, wanted: Wanted) -> Neighbours:
    """Return each query's `wanted.candidates` nearest rows, or all rows if there are fewer."""
    with using_device_of(home := home_of(queries, corpus)):
        job, xp, k = Job(queries, corpus, options), namespace(home), wanted.candidates
        shape, pruner = (len(queries), min(k, len(corpus))), Pruner(job)
        types = (job.dtype, np.int64, np.int64, np.int64) if wanted.spans else (job.dtype, np.int64)
        fields = tuple(xp.empty(shape, dtype) for dtype in types)
        ceiling = np.inf  # A distance that is this large may have overflowed.
        name = wanted.exclude_same
        ranker: Device = "cpu" if is_small(len(queries) * len(corpus), job.device) else job.device
        groups = [] if name is None else [to_device(side, ranker) for side in job.labels(name)]
        for rows, x, runs in job.table():
            found: list[Neighbours] = []
            for columns, y in runs:
                skip = groups[0][rows, None] == groups[1][columns] if groups else None
                if wanted.spans:
                    best = _best_matches(job, x, y.as_corpus(), k, skip, ranker)
                else:
                    block = pruner.block(x, y, _limits(x, found, k), k=k, skip=skip)
                    best = Neighbours.among(to_device(block, ranker), k, skip)
                precision.refuse_underflow(job, x, y, *best.fields)
                ceiling = min(ceiling, precision.ceiling_of(job, x, y))
                found = [Neighbours.merge(k, *found, best)]
            for target, field in zip(fields, found[0].fields, strict=True):
                target[rows] = job.deliver(field)
        return Neighbours(fields, len(corpus), ceiling)


def within(queries: Ragged, corpus: Ragged, options: Options, radius: float) -> CSR:
    """Return the values up to `radius`, including zeros, with the queries' `row_attrs`."""
    with using_device_of(home_of(queries, corpus)):
        pruner = Pruner(job := Job(queries, corpus, options))
        # A finite radius must stay finite in the dtype of the computation.
        radius = min(radius, float(np.finfo(job.dtype).max)) if radius < np.inf else radius
        nothing: Any = empty_chunk(Schema(job.dtype, 1, (), columns=len(corpus)))
        bands = [nothing if len(corpus) else nothing.take([-1] * len(queries), allow_fill=True)]
        for _, x, runs in job.table():
            limits = namespace(x.frames).full((len(x), 1), radius, job.dtype)
            pieces = []
            for _, y in runs:
                block = pruner.block(x, y, limits)
                if (ceiling := precision.ceiling_of(job, x, y)) <= radius:
                    precision.refuse_overflow(block, ceiling)
                precision.refuse_underflow(job, x, y, block)
                pieces.append(csr.from_dense(block, block <= limits))
            bands.append(assemble_sparse(csr.side_by_side(pieces), {}))
        matrix: CSR = join([band.to(job.result_device) for band in bands])
        return matrix._labelled(queries.row_attrs)


def _limits(x: Sequences, found: list[Neighbours], k: int) -> Array:
    """Return each query's k least distances so far, or infinity until k have been found."""
    if found and found[0].distances.shape[1] == k:
        return namespace(x.frames).asarray(found[0].distances)
    return namespace(x.frames).full((len(x), k), np.inf, x.frames.dtype)


def _best_matches(
    job: Job, x: Sequences, y: Sequences, k: int, skip: Array | None, ranker: Device
) -> Neighbours:
    """Return the k rows of `y` with the best subsequence matches, and their spans, on `ranker`."""
    has_profiles = job.options.limit_slope or x.on_tensor_cores
    profiles = Profiles.of(x, y, job.options.warping) if has_profiles else None
    matrices = profiles.best_in_rows(ranker) if profiles else kernels.matches(x, y)
    sums, all_stops = (to_device(matrix, ranker) for matrix in matrices)
    values, ceiling = job.finish(sums, x.lengths[:, None]), precision.ceiling_of(job, x, y)
    precision.cap(x, y, values, ceiling)
    best, xp = Neighbours.among(values, k, skip), namespace(values)
    distances, rows = best.fields
    has_match = (distances < ceiling) & xp.asarray(x.lengths[:, None] > 0)
    stops = xp.where(has_match, xp.take_along_axis(all_stops, rows, axis=1), 0).astype(np.int64)
    if profiles:
        starts = xp.asarray(profiles.starts_in_rows(to_host(rows), to_host(stops)))
    else:
        starts = alignment.starts_of(job, x, y, rows, stops, distances)
    return replace(best, fields=(distances, rows, starts, stops))
