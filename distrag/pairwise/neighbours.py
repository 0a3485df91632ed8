"""`knn` and `radius_neighbors` for batches in memory, a block at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.arrays import CSR, Chunk, Schema, empty_chunk, join
from distrag.arrays.core.csr_chunk import assemble_sparse
from distrag.device import namespace, using_device_of
from distrag.kernels import csr
from distrag.pairwise.arguments import Wanted
from distrag.pairwise.job import home_of
from distrag.pairwise.measure import Measure
from distrag.pairwise.top_k import Neighbours


def nearest(queries: Chunk, corpus: Chunk, measure: Measure, wanted: Wanted) -> Neighbours:
    """Return each query's `wanted.candidates` nearest rows, or all rows if there are fewer."""
    with using_device_of(home := home_of(queries, corpus)):
        job, k, ceiling = measure._job(queries, corpus), wanted.candidates, np.inf
        types = job.dtype, *[np.int64] * (len(measure._neighbour_fields) - 1)
        fields = [namespace(home).empty((len(queries), min(k, len(corpus))), t) for t in types]
        groups = None if wanted.exclude_same is None else job.labels(wanted.exclude_same)
        for rows, x, runs in job.table(k):
            found: list[Neighbours] = []
            for columns, y in runs:
                labels = None if groups is None else (groups[0][rows], groups[1][columns])
                so_far = found[0].distances if columns.start >= k else None
                found = [Neighbours.merge(k, *found, job.nearest(x, y, k, labels, so_far))]
            ceiling = min(ceiling, found[0].ceiling)
            for target, field in zip(fields, found[0].fields, strict=True):
                target[rows] = job.deliver(field)
        return Neighbours(tuple(fields), len(corpus), ceiling, measure._may_be_negative)


def within(queries: Chunk, corpus: Chunk, measure: Measure, radius: float) -> CSR:
    """Return the values up to `radius`, including zeros, with the queries' `row_attrs`."""
    with using_device_of(home_of(queries, corpus)):
        job = measure._job(queries, corpus)
        # A finite radius must stay finite in the dtype of the computation.
        largest = float(np.finfo(job.dtype).max)
        radius = min(max(radius, -largest), largest) if radius < np.inf else radius
        nothing: Any = empty_chunk(Schema(job.dtype, 1, (), columns=len(corpus)))
        bands = [nothing if len(corpus) else nothing.take([-1] * len(queries), allow_fill=True)]
        for _, x, runs in job.table():
            blocks = (job.up_to(x, y, radius) for _, y in runs)
            pieces = [csr.from_dense(block, block <= job.dtype.type(radius)) for block in blocks]
            bands.append(assemble_sparse(csr.side_by_side(pieces), {}))
        matrix: CSR = join([band.to(job.result_device) for band in bands])
        return matrix._labelled(queries.row_attrs)
