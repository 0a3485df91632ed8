"""What an append costs in a store with many versions, and what one row costs on S3."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import dask
import fsspec
import numpy as np

import distrag as dr
from benchmarks.measure import Row, random_rows, timed
from tests import s3_servers

TIMED_APPENDS = 32  # so that the appends which write pages count too


def appends() -> Iterator[Row]:
    """Time named appends of a few rows, in turns to stores of 10 and 1,000 versions."""
    rows, names = random_rows(0, 10, (100, 500)), map(str, itertools.count())

    def append(path: Path) -> float:
        started = time.perf_counter()
        dr.from_ragged(rows).to_zarr(path, mode="a", resume=next(names))
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder, dask.config.set(scheduler="sync"):
        stores = {count: Path(folder, str(count)) for count in (10, 1000)}
        for count, path in stores.items():
            for _ in range(count):
                append(path)
        turns = [list(map(append, stores.values())) for _ in range(TIMED_APPENDS)]
        for (count, path), seconds in zip(stores.items(), zip(*turns, strict=True), strict=True):
            versions = count + TIMED_APPENDS
            assert dr.from_zarr(path).compute().equals(dr.concatenate([rows] * versions))
            lists = "versions/*/*", "backups/*/*", "parts/*-pages/*/*", "names/*/*/*"
            size = sum(file.stat().st_size for pattern in lists for file in path.glob(pattern))
            work = f"A named append after {count:,} versions; manifests, pages and names"
            rate, unit = size / versions, lambda size: f"{size / 1e3:.1f} kB a version"
            yield Row(work, statistics.mean(seconds), rate, unit=unit)


def one_row_from_s3() -> Iterator[Row]:
    """Count the requests for one row of 1,000 in a store of 256 MB, on an imitation of S3."""
    rows = random_rows(0, 1000, (100, 1500), 80).with_row_attrs(key=np.arange(1000).astype(str))
    with s3_servers.moto() as server:
        fsspec.filesystem("s3", **server.options).call_s3("create_bucket", Bucket="bucket")
        url, options = "s3://bucket/x.zarr", {"storage_options": server.options}
        x, requests = dr.from_ragged(rows).to_zarr(url, **options), []
        server.faults.append(lambda request, serve: requests.append(request))
        for work, job in {
            "One row": lambda: x[777].compute(),
            "One row with its key": lambda: x[777:778].compute()[0],
            "Open, and one row": lambda: dr.from_zarr(url, **options)[777].compute(),
        }.items():
            seconds, row = timed(job, requests.clear)
            assert np.array_equal(row, rows[777])
            yield Row(work, seconds, len(requests), unit=lambda count: f"{count} requests")
