"""`matches`, and DTW on frames of many channels, such as those of speech models."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import dask
import numpy as np
from threadpoolctl import threadpool_limits

import distrag as dr
from benchmarks.measure import Row, cells, forget, random_rows, rows_on_gpu, timed, timed_on_gpu
from distrag.device import resolve_device, single_core, to_host
from tests import oracles

WIDE_CHANNELS, METRICS = (80, 256, 768), ("cosine", "sqeuclidean")


def occurrences() -> Iterator[Row]:
    """Time the ten best matches under a limited slope, and the best z-normalised one."""
    device = resolve_device("auto")
    count, samples = (1000, 10**9) if device == "cuda" else (30, 10**7)
    x, y = random_rows(0, count, (100, 500)), random_rows(1, count, (5000, 15_000))
    seconds, found = timed(partial(_matches, x.to(device), y.to(device), k=10))
    _check_best(found, x, y)
    work = f"`matches`, {count:,} queries of 100-500 in {count:,} rows of 5,000-15,000"
    yield Row(work, seconds, cells(x, y) / seconds)

    walk = np.random.default_rng(0).standard_normal(samples + 256, np.float32)
    walk = walk.cumsum(dtype=np.float64).astype(np.float32)
    x, y = dr.Ragged(walk[:256], [0, 256]), dr.Ragged(walk[256:], [0, samples])
    options = {"standardize": True, "window": 0.05}
    seconds, found = timed(partial(_matches, x.to(device), y.to(device), k=1, **options), runs=3)
    _check_best(found, x, y, **options)
    work = f"`matches`, z-normalised, a query of 256 in a random walk of {samples:,}"
    yield Row(work, seconds, samples / seconds, unit=lambda rate: f"{rate / 1e6:,.1f} M samples/s")


def wide_frames() -> Iterator[Row]:
    """Time all pairs of 64 rows of 200 frames, beside the product of their frames."""
    device = resolve_device("auto")
    time = timed_on_gpu if device == "cuda" else partial(timed, runs=3)
    for channels, metric in itertools.product(WIDE_CHANNELS, METRICS):
        x, y = (random_rows(seed, 64, (200, 200), channels).to(device) for seed in (0, 1))
        with single_core(), threadpool_limits(1):
            seconds, matrix = time(partial(dr.dtw.cdist, x, y, metric=metric))
            product_seconds, _ = time(partial(np.matmul, x.values, y.values.T))
        expected = oracles.cdist(list(x[:2].to("cpu")), list(y[-2:].to("cpu")), metric=metric)
        np.testing.assert_allclose(to_host(matrix)[:2, -2:], expected, rtol=1e-5)
        rates = cells(x, y) / seconds, "float32 `matmul`", cells(x, y) / product_seconds
        yield Row(f"`cdist`, {metric}, {channels} channels", seconds, *rates)


def wide_store() -> Iterator[Row]:
    """Time searches of a store of 1.28 M frames by 768 through a cluster, beside a scan of it."""
    y = rows_on_gpu(np.full(2560, 500), (768,))
    with tempfile.TemporaryDirectory() as folder, dr.local_cluster() as client:
        rows = dr.from_ragged(y, copy=False)
        with dask.config.set(scheduler="threads"):
            corpus = rows.to_zarr(folder)
        time = partial(timed, before=partial(forget, client), runs=3)
        scan_seconds, _ = time(lambda: corpus.sum().compute())
        for count, find in itertools.product((128, 1), (dr.dtw.matches, dr.dtw.search)):
            x = random_rows(0, count, (40, 40), 768)
            seconds, found = time(partial(_computed, find, x, corpus, k=10, metric="cosine"))
            _check_best(found, x, y, metric="cosine", limit_slope=find is dr.dtw.matches)
            rates = cells(x, y) / seconds, "a scan", cells(x, y) / scan_seconds
            yield Row(f"`{find.__name__}`, {count} x 40 frames", seconds, *rates)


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
