"""`pairs` and `cdist` for batches in memory, computed in blocks that fit the device."""

from __future__ import annotations

import numpy as np

from distrag.arrays import Ragged
from distrag.arrays.steps.checks import require_room
from distrag.device import Array, namespace, using_device_of
from distrag.dtw.arguments import Options
from distrag.dtw.job import Job, home_of
from distrag.dtw.precision import checked
from distrag.kernels import dtw as kernels
from distrag.kernels.dtw.sequences import Sequences

# `self_cdist` cuts the matrix into bands of rows. A band's triangle on the diagonal is slower for
# each pair than the rectangle beside it, so there should be many bands, but no tiny ones.
_BANDS, _MIN_BAND_ROWS, _MAX_BAND_ROWS = 16, 64, 1024


def pairs(x: Ragged, y: Ragged, options: Options) -> Array:
    """Return the distance of each row of `x` against the same row of `y`."""
    with using_device_of(home := home_of(x, y)):
        job = Job(x, y, options)
        out = namespace(home).empty(len(x), job.dtype)
        for rows in job.cut(job.x_splits + job.y_splits, len(x)):
            left, right = job.x_rows(rows), job.y_rows(rows)
            sums = namespace(left.frames).empty(len(left), job.dtype)
            kernels.row_pairs(left, right, sums)
            values = job.finish(sums, left.lengths, right.lengths)
            out[rows] = job.deliver(checked(job, left, right, values))
        return out


def cdist(x: Ragged, y: Ragged, options: Options) -> Array:
    """Return the distance of every row of `x` against every row of `y`."""
    with using_device_of(home_of(x, y)):
        out = _matrix_for(job := Job(x, y, options))
        for rows, left, runs in job.table():
            for columns, right in runs:
                out[rows, columns] = _block(job, left, right)
        return out


def self_cdist(x: Ragged, options: Options) -> Array:
    """Return ``cdist(x, x)``, computing only the pairs on and above the diagonal."""
    with using_device_of(x.values):
        out = _matrix_for(job := Job(x, x, options))
        height = min(max(len(x) // _BANDS, _MIN_BAND_ROWS), _MAX_BAND_ROWS)
        for rows in job.cut(job.x_splits, height):
            band = job.x_rows(rows)
            out[rows, rows] = job.deliver(checked(job, band, band, _triangle(job, band)))
            for columns in job.cut(job.y_splits, job.max_values // len(band), rows.stop):
                out[rows, columns] = block = _block(job, band, job.y_rows(columns))
                out[columns, rows] = block.T
        return out


def _block(job: Job, x: Sequences, y: Sequences) -> Array:
    """Return one block of the matrix, checked, on the result's device."""
    return job.deliver(checked(job, x, y, job.all_pairs(x, y)))


def _matrix_for(job: Job) -> Array:
    """Allocate the whole result. Raise `MemoryError` if it does not fit."""
    shape = len(job.x), len(job.y)
    what = "The matrix, which could be written to a store if a batch were lazy,"
    require_room(shape, job.dtype, job.result_device, what)
    return namespace(home_of(job.x, job.y)).empty(shape, job.dtype)


def _triangle(job: Job, band: Sequences) -> Array:
    """Return the symmetric matrix of some rows against themselves, from one triangle."""
    # Each row is paired with the rows that come before it in order of length. Rows of similar
    # length, which the kernels run side by side, then have nearly the same list of partners.
    xp, size, order = namespace(band.frames), len(band), np.argsort(band.lengths, kind="stable")
    order, ranks = xp.asarray(order, np.int32), xp.asarray(np.argsort(order))[:, None]
    sums = xp.zeros((size, size), job.dtype)
    kernels.listed_pairs(band, band, xp.where(xp.arange(size) <= ranks, order, -1), sums)
    sums = xp.where(ranks >= ranks.T, sums, sums.T)
    return job.finish(sums, band.lengths[:, None], band.lengths)
