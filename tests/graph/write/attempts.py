"""Rows to write, and an attempt at writing them that does not finish."""

import dask

import distrag as dr
from tests.samples import keyed

OLD, NEW = keyed(0, 6), keyed(1, 12)


def new(npartitions=4):
    return dr.from_ragged(NEW, npartitions=npartitions)


def crash(written, x, at=(2,), url="s.zarr", **options):
    """Write all partitions except those `at`, publish nothing, and clear the list `written`."""
    delayed = x.to_zarr(url, compute=False, **options)
    for key in delayed.dask[delayed.key].dependencies:
        if key[1] not in at:
            dask.get(delayed.dask, key)
    written.clear()
