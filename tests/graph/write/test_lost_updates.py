"""Replacing a store's rows never drops rows that were written after the store was read."""

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.graph.plans import lost_updates
from tests.samples import assert_same, keyed

OLD, NEW = keyed(0, 6), keyed(1, 5)


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_rewrite_does_not_drop_what_was_written_since_its_rows_were_opened(mode):
    opened = dr.from_ragged(OLD, npartitions=2).to_zarr("s.zarr")
    dr.Store("s.zarr").compact()
    opened = (opened * 2).to_zarr("s.zarr", mode="w")
    expected = dr.from_ragged(NEW).to_zarr("s.zarr", mode=mode).compute()
    for rows in (opened, opened.persist(), opened - dr.from_zarr("s.zarr").max()):
        with pytest.raises(dr.ConflictError, match=r"version 4 has written since.*version=3"):
            (rows + 1).to_zarr("s.zarr", mode="w")
    assert_same(dr.from_zarr("s.zarr").compute(), expected)
    assert_same(dr.from_zarr("s.zarr", version=1).to_zarr("s.zarr", mode="w").compute(), OLD)


@pytest.mark.parametrize("rows", [0, 3])
def test_every_way_to_make_rows_remembers_the_store(rows):
    series = dr.Ragged.from_nested([[1.0, 2.0], [3.0], [4.0]])
    x, other = dr.from_ragged(series[:rows]).to_zarr("s.zarr"), dr.from_ragged(series)
    other.to_zarr("s.zarr", mode="a")
    both, unit = dr.concatenate([other, x]), dr.from_csr(dr.CSR.from_indices(np.arange(3), 3))
    sums = both[:3].sum(axis=1)
    for made in (
        *(x, both, x[:0], x.partitions[:0], both[[0]], both.repartition(npartitions=3)),
        *(both[both.sum(axis=1) > 3].resolve_sizes(), both.unique(), dr.stack([both, both])),
        *(other - both.max(), other - both.max() * 2, other.with_row_attrs(total=sums)),
        *(unit @ sums, unit @ (unit.T @ sums), unit.multiply(sums.to_dask_array()[:, None])),
        *(other.map_partitions(lambda a, b: a, both[:3]), both.persist()),
        *(dr.dtw.cdist(both), dr.dtw.pairs(other, both[:3]), dr.dtw.knn(other, both)[0]),
        dr.dtw.radius_neighbors(other, both, 1).T,
        dr.concatenate([dr.from_zarr("s.zarr", version=1), x]),
    ):
        with pytest.raises(dr.ConflictError, match="made from version 1"):
            made.to_zarr("s.zarr", mode="w")


@pytest.mark.parametrize("partitions", [4, 140])
def test_computing_an_earlier_reduction_does_not_hide_a_stale_read(partitions, monkeypatch):
    stale = dr.from_ragged(keyed(0, 140), npartitions=partitions).to_zarr("s.zarr")
    dr.from_ragged(NEW).to_zarr("s.zarr", mode="a")
    monkeypatch.setattr(lost_updates, "_own_writes", set())  # as if another process had appended
    total, rows = dr.from_zarr("s.zarr").sum(), stale.compute()
    dask.compute(total)
    with pytest.raises(dr.ConflictError, match="read version 1"):
        dr.from_ragged(rows).to_zarr("s.zarr", mode="w")
