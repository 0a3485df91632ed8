"""A simulation: how busy one scheduler keeps 200 GPUs in a scan. No GPU takes part.

Real are the client and its call, the graph, and Dask's scheduler with its default settings. The
workers are Dask's too, with two threads each, as far as the scheduler can tell: they take their
tasks over TCP, queue them, give them up when they are stolen, and merge the sums.

Simulated are the store, which is a manifest with no files behind it, and the work on each
partition. In its place a worker waits for the time that one GPU was measured to take, and its two
threads share that GPU. So the storage is taken to keep up. Fetching sums from another worker is a
wait too. All workers take turns on one thread, which delays them as real ones would not be.
"""

import asyncio
import contextlib
import gc
import itertools
import logging
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import dask
import numpy as np
from dask.sizeof import sizeof
from distributed import Client, Scheduler, Worker
from distributed.worker_state_machine import ExecuteSuccessEvent, GatherDepSuccessEvent

import distrag as dr
from benchmarks.measure import Row, forget, timed
from distrag.graph.runtime import runs
from distrag.store import folder_at, open_version, versions
from distrag.store.stored_array import CHUNK_BYTES

GPUS, THREADS, PARTITIONS = 200, 2, 200_000
PARTITION_BYTES, CHANNELS, MEAN_LENGTH = 512 << 20, 80, 800
SCANS = {"float32": (None, 0.023), "Kaldi's codes": (dr.KaldiCodec(), 0.010)}
"""Each store's codec, and the seconds that a GPU takes for a partition, from the suite `scan`."""
FETCH_SECONDS = 0.01

_ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
_QUIET_WORKERS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1h",
    "distributed.admin.tick.cycle": "1h",
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
}


def scan() -> Iterator[Row]:
    """Time ``from_zarr(path).sum().compute()``, and report the share of it that the GPUs work."""
    for name, (codec, seconds) in SCANS.items():
        with tempfile.TemporaryDirectory() as path:
            _write_manifest(path, codec)
            with _simulated_cluster(seconds) as client:
                yield from _measured(client, path, name, seconds)


def _measured(client: Client, path: str, name: str, seconds: float) -> Iterator[Row]:
    started = time.perf_counter()
    x = dr.from_zarr(path)
    opening = time.perf_counter() - started
    took, total = timed(lambda: x.sum().compute(), lambda: forget(client), runs=3)
    assert total == PARTITIONS

    store = f"{PARTITIONS:,} partitions of {name}"
    yield Row(
        f"Open {store}", opening, opening / PARTITIONS, unit=lambda s: f"{s * 1e6:.0f} µs each"
    )
    work = f"Simulation: {GPUS} GPUs sum {store}, at {seconds * 1e3:.0f} ms each"
    yield Row(work, took, PARTITIONS * seconds / (GPUS * took), unit="{:.1%} busy".format)


def _write_manifest(path: str, codec: Any) -> None:
    """Make a store of speech with keys, whose latest version lists parts that do not exist."""
    row = dr.Ragged.from_rows([np.ones((9, CHANNELS), np.float32)], row_attrs={"key": ["a"]})
    dr.from_ragged(row).to_zarr(path, codec=codec)
    content = open_version(folder := folder_at(path, None)).to_json()
    (model,), random = content["parts"], np.random.default_rng(0)

    def entry() -> dict[str, Any]:
        frames = PARTITION_BYTES // (4 * CHANNELS) - int(random.integers(MEAN_LENGTH))
        rows = frames // MEAN_LENGTH + int(random.integers(-30, 30))
        group = f"parts/{content['write']}-{random.bytes(8).hex()}"

        def array(like: dict[str, Any], size: int, *shape: int) -> dict[str, Any]:
            chunks = -(-size // CHUNK_BYTES)
            path = f"{group}/{like['path'].rpartition('/')[2]}"
            size += len(path) + 5 + 20 * chunks
            chunk_rows = -(-shape[0] // chunks)
            return like | {"path": path, "shape": shape, "chunk_rows": chunk_rows, "size": size}

        arrays = {role: array(a, 8 * rows + 8, rows + 1) for role, a in model["arrays"].items()}
        size = frames * CHANNELS + rows * 8 * CHANNELS if codec else 4 * frames * CHANNELS
        shape = (size,) if codec else (frames, CHANNELS)
        arrays["values"] = array(model["arrays"]["values"], size, *shape)
        keys = array(model["row_attrs"]["key"], 24 * rows, rows)
        return model | {"sizes": (rows, frames), "arrays": arrays, "row_attrs": {"key": keys}}

    parts = [entry() for _ in range(PARTITIONS)]
    assert versions.publish(folder, content | {"version": 2, "parts": parts}, "writes")


@contextlib.contextmanager
def _simulated_cluster(seconds: float) -> Iterator[Client]:
    """Start a process for the scheduler, and one for all workers, which so get one core at most."""
    context = multiprocessing.get_context("spawn")

    def start(function: Callable[..., None], *arguments: Any) -> None:
        (process := context.Process(target=function, args=arguments)).start()
        stack.callback(process.join)
        stack.callback(process.kill)

    with contextlib.ExitStack() as stack:
        start(_schedule, addresses := context.Queue())
        start(_serve, address := addresses.get(timeout=60), seconds)
        with Client(address) as client:
            client.wait_for_workers(GPUS, timeout=300)
            yield client


def _schedule(addresses: Any) -> None:
    async def serve() -> None:
        async with Scheduler(port=0, **_ON_LOOPBACK) as scheduler:
            addresses.put(scheduler.address)
            await scheduler.finished()

    logging.disable(logging.INFO)
    asyncio.run(serve())


def _serve(scheduler: str, seconds: float) -> None:
    """Run all workers in this process."""

    async def serve() -> None:
        options = {"nthreads": THREADS, "memory_limit": 0, **_ON_LOOPBACK}
        workers = [await _GpuWorker(scheduler, seconds, **options) for _ in range(GPUS)]
        _GpuWorker.by_address = {worker.address: worker for worker in workers}
        gc.freeze()  # A real worker's garbage collector would not visit the other workers.
        await workers[0].finished()

    runs._Run._results = lambda run, _: itertools.repeat((np.ones((1, 1)),), _length(run))
    logging.disable(logging.INFO)
    with dask.config.set(_QUIET_WORKERS):
        asyncio.run(serve())


def _length(run: runs._Run) -> int:
    return sum(count for _, count in run.stretches)


class _GpuWorker(Worker):
    """Dask's worker, which waits where it would read and reduce partitions, or fetch results."""

    by_address: ClassVar[dict[str, Worker]] = {}

    def __init__(self, scheduler: str, seconds: float, **options: Any) -> None:
        super().__init__(scheduler, **options)
        self._seconds, self._gpu = seconds, _Gpu()

    async def execute(self, key: Any, *, stimulus_id: str) -> ExecuteSuccessEvent:
        task, start = self.state.tasks[key], time.time()
        run_id, spec, task.start_time = task.run_id, task.run_spec, start
        value = spec({source.key: self.data[source.key] for source in task.dependencies})
        for function, *_ in spec.func.steps:
            if isinstance(function, runs._Run):
                await self._gpu.work(_length(function) * self._seconds)
        return ExecuteSuccessEvent(
            key=key,
            run_id=run_id,
            value=value,
            start=start,
            stop=time.time(),
            nbytes=sizeof(value),
            type=type(value),
            stimulus_id=stimulus_id,
        )

    async def gather_dep(
        self, worker: str, to_gather: Any, total_nbytes: int, *, stimulus_id: str
    ) -> GatherDepSuccessEvent:
        await asyncio.sleep(FETCH_SECONDS)
        held = self.by_address[worker].data
        data = {key: held[key] for key in to_gather if key in held}
        return GatherDepSuccessEvent(
            worker=worker, total_nbytes=total_nbytes, data=data, stimulus_id=stimulus_id
        )


class _Gpu:
    """Takes as long as a GPU whose time is divided evenly among the tasks that use it."""

    def __init__(self) -> None:
        self._left, self._since = dict[asyncio.Event, float](), 0.0

    async def work(self, seconds: float) -> None:
        """Return when this task has had the GPU for so long."""
        self._catch_up()
        self._left[wake_up := asyncio.Event()] = seconds
        while (left := self._left[wake_up]) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left * len(self._left)):
                    await wake_up.wait()
            wake_up.clear()
            self._catch_up()
        del self._left[wake_up]
        for other in self._left:  # They now get more of the GPU, and so end sooner.
            other.set()

    def _catch_up(self) -> None:
        before, self._since = self._since, time.perf_counter()
        for task in self._left:
            self._left[task] -= (self._since - before) / len(self._left)
