"""k-NN from a store through a local cluster, beside `cdist` in memory."""

import collections
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask
import numpy as np
from distributed import Client, get_task_stream

import distrag as dr
from benchmarks.dtw import time_cdist
from benchmarks.measure import Row, cells, forget, gpu_limit, random_rows, timed
from distrag.device import to_host
from tests import oracles

LENGTHS = (100, 500)
# Rows of (queries, corpus, each side of the cdist that it is compared with), by device.
SIZES = {"cuda": (8000, 104_000, 7000), "cpu": (400, 8000, 600)}
K = 5


def knn_from_a_store() -> Iterator[Row]:
    """Time a job of 16 partitions on one GPU, or on all cores."""
    device = dask.config.get("distrag.device")
    queries, corpus, in_memory = _inputs(device, shrink=1)
    options = {"n_workers": 1} if device == "cuda" else {}
    with tempfile.TemporaryDirectory() as folder, dr.local_cluster(**options) as client:
        x = dr.from_ragged(queries).to_zarr(Path(folder, "queries"))
        y = dr.from_ragged(corpus, npartitions=16).to_zarr(Path(folder, "corpus"))
        seconds, result = timed(lambda: _knn(x, y), before=lambda: forget(client))
    _check(*result, queries, corpus)
    work, limit = "k-NN from a store, 16 partitions", gpu_limit(1) if device == "cuda" else None
    yield Row(work, seconds, cells(queries, corpus) / seconds, "cdist in memory", in_memory, limit)


def two_workers() -> Iterator[Row]:
    """Run two workers, on one GPU if there is one, over partitions of very uneven cost."""
    device = dask.config.get("distrag.device")
    queries, corpus, in_memory = _inputs(device, shrink=4)
    options: dict[str, Any] = {"CUDA_VISIBLE_DEVICES": "0"} if device == "cuda" else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        dr.local_cluster(n_workers=2, threads_per_worker=1, **options) as client,
    ):
        x = dr.from_ragged(queries).to_zarr(Path(folder, "queries"))
        divisions = [*range(0, 16 * (len(corpus) // 160), len(corpus) // 160), len(corpus)]
        y = dr.from_ragged(corpus, divisions=divisions).to_zarr(Path(folder, "corpus"))
        seconds, result = timed(lambda: _knn(x, y), before=lambda: forget(client))
        forget(client)
        moved = -_bytes_received(client)
        with get_task_stream(client) as stream:
            _knn(x, y)
        moved += _bytes_received(client)
    _check(*result, queries, corpus)
    work = (
        "Two workers, 90% of the corpus in one partition; the less busy one works "
        f"{_least_busy(stream.data):.0%} of the time, and {moved / corpus.nbytes:.2%} of the "
        "corpus's bytes pass between them"
    )
    yield Row(work, seconds, cells(queries, corpus) / seconds, "cdist in memory", in_memory)


def _inputs(device: str, shrink: int) -> tuple[dr.Ragged, dr.Ragged, float]:
    query_rows, corpus_rows, cdist_rows = SIZES[device]
    a, b = (random_rows(seed, cdist_rows, LENGTHS).to(device) for seed in (0, 1))
    queries = random_rows(2, query_rows // shrink, LENGTHS)
    return queries, random_rows(3, corpus_rows, LENGTHS), cells(a, b) / time_cdist(a, b)


def _knn(x: dr.RaggedCollection, y: dr.RaggedCollection) -> tuple[Any, ...]:
    return dask.compute(*dr.dtw.knn(x, y, k=K))


def _check(distances: Any, indices: Any, queries: dr.Ragged, corpus: dr.Ragged) -> None:
    step = len(queries) // 4
    matrix = to_host(dr.dtw.cdist(queries[::step], corpus))
    np.testing.assert_array_equal(indices[::step], np.argsort(matrix, kind="stable")[:, :K])
    for i in range(0, len(queries), step):
        expected = [oracles.dtw(queries[i], corpus[j]) for j in indices[i]]
        np.testing.assert_allclose(distances[i], expected, rtol=1e-4)


def _bytes_received(client: Client) -> int:
    logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    return sum(entry["total"] for log in logs.values() for entry in log)


def _least_busy(tasks: list[dict[str, Any]]) -> float:
    spans = [(t["worker"], s) for t in tasks for s in t["startstops"] if s["action"] == "compute"]
    busy: dict[str, float] = collections.defaultdict(float)
    for worker, span in spans:
        busy[worker] += span["stop"] - span["start"]
    elapsed = max(span["stop"] for _, span in spans) - min(span["start"] for _, span in spans)
    return min(busy.values()) / elapsed if len(busy) == 2 else 0.0
