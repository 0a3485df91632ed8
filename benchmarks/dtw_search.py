"""`matches`, and DTW on frames of many channels, such as those of speech models."""

import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import dask
import numpy as np
from threadpoolctl import threadpool_limits

import distrag as dr
from benchmarks.measure import (
    Row,
    cells,
    forget,
    random_rows,
    rows_on_gpu,
    tensor_core_limit,
    timed,
)
from distrag.device import namespace, resolve_device, single_core, to_host
from tests import oracles

WIDE_CHANNELS, METRICS = (80, 256, 768), ("cosine", "sqeuclidean")
_COMPILE_CACHES = "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR"


def occurrences() -> Iterator[Row]:
    """Time the ten best matches under a limited slope, and the best z-normalised one."""
    device = resolve_device("auto")
    count, samples = (1000, 10**9) if device == "cuda" else (30, 10**7)
    x, y = random_rows(0, count, (100, 500)), random_rows(1, count, (5000, 15_000))
    seconds, found = timed(partial(_matches, x.to(device), y.to(device), k=10))
    _check_best(found, x, y)
    work = f"`matches`, {count:,} queries of 100-500 in {count:,} rows of 5,000-15,000"
    yield Row(work, seconds, cells(x, y) / seconds)

    walk = (
        namespace(x.to(device).values)
        .random.default_rng(0)
        .standard_normal(samples + 256, np.float32)
    )
    walk = walk.cumsum(dtype=np.float64).astype(np.float32)
    x, y = dr.Ragged(walk[:256], [0, 256]), dr.Ragged(walk[256:], [0, samples])
    options = {"standardize": True, "window": 0.05}
    seconds, found = timed(partial(_matches, x.to(device), y.to(device), k=1, **options), runs=3)
    _check_best(found, x, y, **options)
    work = f"`matches`, z-normalised, a query of 256 in a random walk of {samples:,}"
    yield Row(work, seconds, samples / seconds, unit=lambda rate: f"{rate / 1e6:,.1f} M samples/s")


def wide_frames() -> Iterator[Row]:
    """Time all pairs of rows of 64 and of 200 frames, beside a product of matrices."""
    return _wide_on_the_gpu() if resolve_device("auto") == "cuda" else _wide_on_one_core()


def _wide_on_the_gpu() -> Iterator[Row]:
    def row(x: dr.Ragged, y: dr.Ragged, metric: str, kind: str) -> Row:
        seconds, matrix = timed(lambda: to_host(dr.dtw.cdist(x, y, metric=metric)), runs=3)
        _check_corner(matrix, x, y, metric)
        return Row(f"`cdist`, {metric}, {channels} channels{kind}", seconds, cells(x, y) / seconds)

    for channels, metric in itertools.product(WIDE_CHANNELS, METRICS):
        limit = tensor_core_limit(channels)
        rows = rows_on_gpu(np.repeat([64, 200], 2048), (channels,))
        x, y = rows[:2048], rows[2048:]
        yield replace(row(x, y, metric, ""), limit=limit)
        yield row(x.astype("float16"), y.astype("float16"), metric, ", float16")
        offsets = 30 * x.values[0]  # All cells must then be computed from the differences.
        yield row(x[:256] + offsets, y[:512] + offsets, metric, ", all close")


def _wide_on_one_core() -> Iterator[Row]:
    for channels, metric in itertools.product(WIDE_CHANNELS, METRICS):
        x, y = random_rows(0, 200, (64, 64), channels), random_rows(1, 64, (200, 200), channels)
        with single_core(), threadpool_limits(1):
            seconds, matrix = timed(partial(dr.dtw.cdist, x, y, metric=metric), runs=3)
            product_seconds, _ = timed(partial(np.matmul, x.values, y.values.T), runs=3)
        _check_corner(matrix, x, y, metric)
        rates = cells(x, y) / seconds, "float32 `matmul`", cells(x, y) / product_seconds
        yield Row(f"`cdist`, {metric}, {channels} channels", seconds, *rates)


def wide_store() -> Iterator[Row]:
    """Time searches of a store of 1.28 M frames by 768 through a cluster, beside a scan of it."""
    y = rows_on_gpu(np.full(2560, 500), (768,))
    with tempfile.TemporaryDirectory() as folder:
        with dask.config.set(scheduler="threads"):
            corpus = dr.from_ragged(y, copy=False).to_zarr(f"{folder}/corpus")
        for find in dr.dtw.matches, dr.dtw.search:
            caches = dict.fromkeys(_COMPILE_CACHES, f"{folder}/{find.__name__}")
            with mock.patch.dict(os.environ, caches), dr.local_cluster() as client:
                yield from _searches(client, find, corpus, y)


def _searches(client: Any, find: Any, corpus: dr.RaggedCollection, y: dr.Ragged) -> Iterator[Row]:
    """Time a new cluster's first search of a store of `y`, and then later ones."""
    x, name = random_rows(0, 128, (40, 40), 768), f"`{find.__name__}`"
    run = partial(_computed, find, corpus=corpus, k=10, metric="cosine")
    client.run(lambda: dr.__version__)  # Workers import distrag at their start if a script does.
    started = time.perf_counter()
    run(x)
    seconds = time.perf_counter() - started
    yield Row(f"{name}, the first call, with empty compile caches", seconds, cells(x, y) / seconds)
    scan_seconds, _ = timed(lambda: corpus.sum().compute(), partial(forget, client))
    for queries in x, x[:1]:
        seconds, found = timed(partial(run, queries), partial(forget, client))
        _check_best(found, queries, y, metric="cosine", limit_slope=find is dr.dtw.matches)
        rates = cells(queries, y) / seconds, "a scan", cells(queries, y) / scan_seconds
        yield Row(f"{name}, {len(queries)} x 40 frames", seconds, *rates)


def _check_corner(matrix: Any, x: dr.Ragged, y: dr.Ragged, metric: str) -> None:
    expected = oracles.cdist(list(x[:2].to("cpu")), list(y[-2:].to("cpu")), metric=metric)
    np.testing.assert_allclose(matrix[:2, -2:], expected, rtol=1e-5)


def _computed(find: Any, *batches: Any, **options: Any) -> Any:
    return dask.compute(*find(*batches, **options))


def _matches(x: dr.Ragged, y: dr.Ragged, **options: Any) -> list[dr.Ragged]:
    return [field.to("cpu") for field in dr.dtw.matches(x, y, **options)]


def _check_best(found: Any, x: dr.Ragged, y: dr.Ragged, **options: Any) -> None:
    """Hold the first query's best match to the plain program, on the frames around it."""
    value, row, start, stop = (field[0][0].item() for field in found)
    first = max(start - 1000, 0)
    (best,) = oracles.matches(to_host(x[0]), [to_host(y[row][first : stop + 1000])], 1, **options)
    np.testing.assert_allclose(value, best[0], rtol=1e-4)
    assert (start - first, stop - first) == best[2:]
