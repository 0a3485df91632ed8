"""Jobs that move rows between partitions, from a store to a store, through a cluster."""

import gzip
import re
import shutil
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
from distributed import Client

import distrag as dr
from benchmarks.measure import Row, forget, gigabytes, random_rows, timed

TOKENS, RUNS, GROWTH_RUNS = 64, 3, 5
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
        sum_seconds, total = timed(
            lambda: dr.from_zarr(source).unique().sum().compute(), lambda: forget(client), RUNS
        )
    assert result.equals(rows[firsts])
    assert total == result.values.sum()
    work = f"`unique`, {len(rows):,} rows; reads {passes:.2f} times the store"
    rates = rows.nbytes / seconds, "a plain copy", rows.nbytes / copy_seconds
    yield Row(work, seconds, *rates, unit=gigabytes)
    yield Row(
        "The same, summed and not written", sum_seconds, rows.nbytes / sum_seconds, unit=gigabytes
    )


def growth() -> Iterator[Row]:
    """Run each job on one thread at two sizes, a factor of ten apart, in equal partitions."""
    settings = {"distrag.partition-size": SMALL_PARTITION_BYTES, "scheduler": "sync"}
    with tempfile.TemporaryDirectory() as folder, dask.config.set(settings):
        small, large = (_jobs(count, Path(folder, str(count))) for count in (100_000, 1_000_000))
        for name in small:
            # The sizes take turns, so that a machine whose speed drifts slows both alike.
            turns = [[_cost_of(jobs[name]) for jobs in (small, large)] for _ in range(GROWTH_RUNS)]
            before, after = np.median(turns, axis=0)
            time, reads, memory = after / before
            work = f"{name}; {reads:.1f} times the bytes read, {memory:.1f} times the memory"
            yield Row(work, after[0], time, unit=lambda factor: f"{factor:.1f} times the time")


def _jobs(count: int, folder: Path) -> dict[str, Callable[[], Any]]:
    """Return the functions that build each job, over stores of `count` rows."""
    x = dr.from_zarr(_stored(_token_rows(count), folder))
    m = dr.CSRCollection.random((count, 30_000), 0.001, seed=0).to_zarr(folder / "sparse")
    others = x.shuffle(seed=1).to_zarr(folder / "others")
    wide = dr.Ragged(np.ones(count * TOKENS, np.int32), np.arange(1001) * count * TOKENS // 1000)
    wide = dr.from_ragged(wide).to_zarr(folder / "wide")
    speech = random_rows(0, count // 1000, (500, 1100), 80)
    dr.write_kaldi(speech.with_row_attrs(key=np.arange(len(speech)).astype(str)), folder / "x.ark")
    (folder / "x.ark.gz").write_bytes(gzip.compress((folder / "x.ark").read_bytes(), 1))
    return {
        "Shuffle": partial(x.shuffle, seed=0),
        "Sort": partial(x.sort_by, "score"),
        "Take": partial(x.take, np.random.default_rng(0).permutation(count)),
        "Join": lambda: dr.table({"x": x, "y": others}, on="score")["y"],
        "Sparse transpose": lambda: m.T.tocsr(),
        "Ragged transpose": wide.transpose,
        "`.ark.gz`": partial(dr.read_kaldi, folder / "x.ark.gz"),
    }


def _cost_of(job: Callable[[], Any]) -> tuple[float, int, int]:
    """Return the seconds that a job takes, the bytes that it reads, and its peak memory."""

    def run() -> None:
        assert job().max().compute() > 0

    before = _bytes_read()
    tracemalloc.start()
    run()
    peak, read = tracemalloc.get_traced_memory()[1], _bytes_read() - before
    tracemalloc.stop()
    return timeit.timeit(run, number=1), read, peak


def _token_rows(count: int) -> dr.Ragged:
    """Return rows whose first token is their number, with distinct scores in random order."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 50_000, (count, TOKENS), np.int32)
    tokens[:, 0] = np.arange(count)
    splits = np.arange(count + 1) * TOKENS
    return dr.Ragged(tokens.ravel(), splits, row_attrs={"score": rng.permutation(count)})


def _stored(rows: dr.Ragged, folder: str | Path) -> Path:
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
