"""A user's program whose types mypy checks: making, storing and computing collections."""

from collections.abc import Iterator
from typing import Any, assert_type

import dask.array as da
from dask.delayed import Delayed
from numpy.typing import NDArray

import distrag as dr


def whole_job(url: str) -> None:
    x: dr.RaggedCollection = dr.from_zarr(url)  # Only the store knows which kind it holds.
    y = assert_type(x[x.lengths() > 1].standardize(), dr.RaggedCollection)
    stored = assert_type(y.to_zarr("out.zarr", codec="zstd"), dr.RaggedCollection)
    assert_type(stored.compute(), dr.Ragged)
    assert_type(stored.lengths().compute(), NDArray[Any])


def partitions(r: dr.Ragged, m: dr.CSR) -> None:
    x = assert_type(dr.from_ragged(r).repartition(npartitions=2).persist(), dr.RaggedCollection)
    assert_type(x.with_row_attrs(key=None).resolve_sizes().head(), dr.Ragged)
    assert_type(x.iter_partitions(), Iterator[dr.Ragged])
    assert_type(x.partitions[0], dr.RaggedCollection)
    assert_type(x.to_delayed(), list[Delayed])
    assert_type(x.to_dask_array(), da.Array)
    assert_type(dr.from_csr(m).to_zarr("m.zarr").compute(), dr.CSR)
