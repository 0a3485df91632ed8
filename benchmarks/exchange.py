"""Jobs that move rows between partitions, from a store to a store, through a cluster."""

import re
import shutil
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
from distributed import Client

import distrag as dr
from benchmarks.measure import Row, forget, gigabytes, timed

TOKENS, RUNS = 64, 3
SHUFFLED_ROWS, UNIQUE_ROWS, REPEATED_SHARE = 8_000_000, 2_000_000, 0.1
SMALL_PARTITION_BYTES = 4 << 20


def shuffle_and_sort() -> Iterator[Row]:
    """Time a shuffle and a sort beside a plain copy, and count the bytes that the workers read."""
    rows = _token_rows(SHUFFLED_ROWS)
    matrix, scores = rows.values.reshape(-1, TOKENS), rows.row_attrs["score"]
    jobs = {
        "Shuffle": (lambda x: x.shuffle(seed=0), rows.shuffle(seed=0).values[::TOKENS].copy()),
        "Sort by an attribute": (lambda x: x.sort_by("score"), np.argsort(scores, kind="stable")),
    }
    with tempfile.TemporaryDirectory() as folder, dr.local_cluster() as client:
        source = _stored(rows, folder)
        copy_seconds, _, _ = _store_to_store(client, source, lambda x: x)
        for name, (job, order) in jobs.items():
            seconds, passes, result = _store_to_store(client, source, job)
            assert np.array_equal(result.values.reshape(-1, TOKENS), matrix[order])
            assert np.array_equal(result.row_attrs["score"], scores[order])
            work = f"{name}, {len(rows):,} rows; reads {passes:.2f} times the store"
            rates = rows.nbytes / seconds, "a plain copy", rows.nbytes / copy_seconds
            yield Row(work, seconds, *rates, unit=gigabytes)


def unique() -> Iterator[Row]:
    """Time `unique` of rows of which a tenth repeat others."""
    distinct = _token_rows(round(UNIQUE_ROWS * (1 - REPEATED_SHARE)))
    numbers = np.random.default_rng(1).permutation(UNIQUE_ROWS) % len(distinct)
    rows, firsts = distinct[numbers], np.sort(np.unique(numbers, return_index=True)[1])
    with tempfile.TemporaryDirectory() as folder, dr.local_cluster() as client:
        source = _stored(rows, folder)
        copy_seconds, _, _ = _store_to_store(client, source, lambda x: x)
        seconds, passes, result = _store_to_store(client, source, lambda x: x.unique())
    assert result.equals(rows[firsts])
    work = f"`unique`, {len(rows):,} rows; reads {passes:.2f} times the store"
    rates = rows.nbytes / seconds, "a plain copy", rows.nbytes / copy_seconds
    yield Row(work, seconds, *rates, unit=gigabytes)


def growth() -> Iterator[Row]:
    """Run each job on one thread at two sizes, a factor of ten apart, in equal partitions."""
    settings = {"distrag.partition-size": SMALL_PARTITION_BYTES, "scheduler": "sync"}
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder, dask.config.set(settings):
            x = dr.from_zarr(_stored(_token_rows(count), folder))
            m = dr.CSRCollection.random((count, 30_000), 0.001, seed=0).to_zarr(Path(folder, "m"))
            others = x.shuffle(seed=1).to_zarr(Path(folder, "others"))
            wide = dr.Ragged(
                np.ones(count * TOKENS, np.int32), np.arange(1001) * count * TOKENS // 1000
            )
            wide = dr.from_ragged(wide).to_zarr(Path(folder, "wide"))
            jobs = {
                "Shuffle": partial(x.shuffle, seed=0),
                "Sort": partial(x.sort_by, "score"),
                "Take": partial(x.take, np.random.default_rng(0).permutation(count)),
                "Join": lambda x=x, y=others: dr.table({"x": x, "y": y}, on="score")["y"],
                "Sparse transpose": lambda m=m: m.T.tocsr(),
                "Ragged transpose": wide.transpose,
            }
            for name, job in jobs.items():
                yield _cost_of(f"{name}, {x.npartitions} partitions", job)


def _cost_of(name: str, job: Callable[[], Any]) -> Row:
    def run() -> None:
        assert job().max().compute() > 0

    seconds, _ = timed(run, runs=RUNS)
    before = _bytes_read()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    work = f"{name}; peak memory {peak / 1e6:.0f} MB"
    return Row(
        work, seconds, _bytes_read() - before, unit=lambda size: f"{size / 1e6:,.0f} MB read"
    )


def _token_rows(count: int) -> dr.Ragged:
    """Return rows whose first token is their number, with distinct scores in random order."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 50_000, (count, TOKENS), np.int32)
    tokens[:, 0] = np.arange(count)
    splits = np.arange(count + 1) * TOKENS
    return dr.Ragged(tokens.ravel(), splits, row_attrs={"score": rng.permutation(count)})


def _stored(rows: dr.Ragged, folder: str) -> Path:
    """Write rows from this process, cut as the active cluster would cut them."""
    x = dr.from_ragged(rows, copy=False)
    with dask.config.set(scheduler="threads"):
        x.to_zarr(path := Path(folder, "source"))
    return path


def _store_to_store(
    client: Client, source: Path, job: Callable[[Any], Any]
) -> tuple[float, float, dr.Ragged]:
    """Return the job's time, its reads in multiples of the store's size, and its result."""
    target, reads = source.with_name("target"), []

    def clear() -> None:
        forget(client)
        shutil.rmtree(target, ignore_errors=True)
        reads.append(sum(client.run(_bytes_read).values()))

    clear()
    seconds, _ = timed(lambda: job(dr.from_zarr(source)).to_zarr(target), clear, RUNS)
    passes = (sum(client.run(_bytes_read).values()) - reads[-1]) / dr.Store(source).nbytes
    return seconds, passes, dr.from_zarr(target).compute(scheduler="threads")


def _bytes_read() -> int:
    """Return the bytes that this process has read from files, cached or not."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])
