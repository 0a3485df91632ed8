"""How jobs grow: with the number of partitions, and past the workers' memory."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import dask
import numpy as np
from distributed import Client, wait

import distrag as dr
from benchmarks.measure import Row, forget, gigabytes, speech_on_gpu, timed
from benchmarks.store import peak_memory, watch_memory

DEVICE_MEMORY_LIMIT, WORKERS = 1_000_000_000, 2


def partitions() -> Iterator[Row]:
    """Time each stage of a job on partitions of one short row, whose work costs next to nothing."""
    with tempfile.TemporaryDirectory() as folder, dr.local_cluster(n_workers=2) as client:
        for count in (100, 1000, 10_000):
            yield from _stages(client, Path(folder, str(count)), count)


def _stages(client: Client, path: Path, count: int) -> Iterator[Row]:
    values = np.random.default_rng(0).random((count, 8), np.float32)
    rows = dr.Ragged.from_rows(values, row_attrs={"key": np.arange(count).astype(str)})
    dr.from_ragged(rows, npartitions=count).to_zarr(path)

    def job(x: dr.RaggedCollection) -> dr.DenseCollection:
        return (x * 2).max(axis=1)

    def scheduling() -> float:
        """Return the processor time of the scheduler's thread."""
        forget(client)
        before = client.run_on_scheduler(time.thread_time)
        np.testing.assert_array_equal(job(dr.from_zarr(path)).compute(), 2 * values.max(axis=1))
        forget(client)
        return client.run_on_scheduler(time.thread_time) - before

    def whole() -> None:
        assert (dr.from_zarr(path) * 2).max().compute() == 2 * values.max()

    opened, stored = [], dr.from_zarr(path)
    stages = {
        "Open": timed(lambda: opened.append(dr.from_zarr(path)))[0],
        "Build a task for each partition": timed(lambda: len(job(opened.pop()).__dask_graph__()))[
            0
        ],
        "Schedule": float(np.median([scheduling() for _ in range(3)])),
        "`(x * 2).max()`, from open to result": timed(whole, lambda: forget(client), runs=3)[0],
        "Choose new partitions": timed(lambda: stored.repartition(npartitions=10), runs=3)[0],
    }
    for stage, seconds in stages.items():
        work, each = f"{stage}, {count:,} partitions", seconds / count
        yield Row(work, seconds, each, unit=lambda each: f"{each * 1e6:,.0f} µs each")


def past_memory() -> Iterator[Row]:
    """Run two workers on a store of five times their limits together, and report their peaks."""
    x, limits = speech_on_gpu(4000), {"device_memory_limit": DEVICE_MEMORY_LIMIT}
    expected, size = x.standardize().max(axis=1).get(), 10 * x.values.nbytes
    assert size >= 5 * WORKERS * DEVICE_MEMORY_LIMIT
    with (
        tempfile.TemporaryDirectory() as folder,
        dr.local_cluster(n_workers=WORKERS, **limits) as client,
    ):
        with dask.config.set(scheduler="threads"):
            rows = dr.from_ragged(x, partition_size=64 << 20)  # as these workers would cut it
            stored = dr.concatenate([rows] * 10).to_zarr(folder)

        def streamed() -> np.ndarray:
            return stored.standardize().max(axis=1).compute()

        def persisted() -> np.ndarray:
            wait(held := stored.standardize().persist())
            return held.max(axis=1).compute()

        client.run(watch_memory)
        for job in (streamed, persisted):
            seconds, found = timed(job, lambda: forget(client), runs=1)
            np.testing.assert_allclose(found, np.tile(expected, (10, 1)), rtol=1e-5)
            host, gpu, pool = np.max(list(client.run(peak_memory).values()), axis=0) / 1e9
            client.run(watch_memory)
            peaks = f"{gpu:.2f} GB on the GPU (of a pool of {pool:.2f}) and {host:.2f} on the host"
            work = f"{size / 1e9:.1f} GB {job.__name__}; a worker peaks at {peaks}"
            yield Row(work, seconds, size / seconds, unit=gigabytes)
