"""`pairs` and `cdist` for batches in memory, computed in blocks that fit the device."""

from __future__ import annotations

from typing import Any

from distrag.arrays import Chunk
from distrag.arrays.steps.checks import require_room
from distrag.device import Array, namespace, using_device_of
from distrag.pairwise.job import Job, home_of
from distrag.pairwise.measure import Measure

# `self_cdist` cuts the matrix into bands of rows. A band's triangle on the diagonal is slower for
# each pair than the rectangle beside it, so there should be many bands, but no tiny ones.
_BANDS, _MIN_BAND_ROWS, _MAX_BAND_ROWS = 16, 64, 1024


def pairs(x: Chunk, y: Chunk, measure: Measure) -> Array:
    """Return the distance of each row of `x` against the same row of `y`."""
    with using_device_of(home := home_of(x, y)):
        job = measure._job(x, y)
        out = namespace(home).empty(len(x), job.dtype)
        for rows in job.cut(job.x_splits + job.y_splits, len(x)):
            out[rows] = job.deliver(job.row_pairs(job.x_rows(rows), job.y_rows(rows)))
        return out


def cdist(x: Chunk, y: Chunk, measure: Measure) -> Array:
    """Return the distance of every row of `x` against every row of `y`."""
    with using_device_of(home_of(x, y)):
        out = _matrix_for(job := measure._job(x, y))
        for rows, left, runs in job.table():
            for columns, right in runs:
                out[rows, columns] = job.deliver(job.all_pairs(left, right))
        return out


def self_cdist(x: Chunk, measure: Measure) -> Array:
    """Return ``cdist(x, x)``, computing only the blocks on and above the diagonal."""
    with using_device_of(x.values):
        out = _matrix_for(job := measure._job(x, x))
        height = min(max(len(x) // _BANDS, _MIN_BAND_ROWS), _MAX_BAND_ROWS)
        for rows in job.cut(job.x_splits, height):
            band = job.x_rows(rows)
            out[rows, rows] = job.deliver(job.among_themselves(band))
            width = min(job.max_values // len(band), job.max_y_rows)
            for columns in job.cut(job.y_splits, width, rows.stop):
                out[rows, columns] = block = job.deliver(job.all_pairs(band, job.y_rows(columns)))
                out[columns, rows] = block.T
        return out


def _matrix_for(job: Job[Any]) -> Array:
    """Allocate the whole result. Raise `MemoryError` if it does not fit."""
    shape = len(job.x), len(job.y)
    what = "The matrix, which could be written to a store if a batch were lazy,"
    require_room(shape, job.dtype, job.result_device, what)
    return namespace(home_of(job.x, job.y)).empty(shape, job.dtype)
