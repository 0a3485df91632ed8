"""Check a cluster: store made-up series, find their neighbours under DTW, and check the result."""

from __future__ import annotations

import argparse
import collections
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import dask
import numpy as np
from distributed import Client
from distributed.utils import json_load_robust
from numpy.typing import NDArray

import distrag as dr
from distrag.device import resolve_device


def series(row: int) -> NDArray[np.float32]:
    """Return a row of the corpus. Whole numbers keep every sum exact, on any device."""
    random = np.random.default_rng(row)
    return random.integers(100, size=random.integers(50, 150)).astype(np.float32)


def query(row: int) -> NDArray[np.float32]:
    """Return a row slowed down, which costs nothing, after one sample that is off by 3."""
    values = series(row)
    slowed = values.repeat(1 + np.arange(len(values)) % 2)
    return np.concatenate([values[:1] + 3, slowed])


def smoke(folder: Path, rows: int) -> None:
    """Run the job on the active cluster, and exit if what it stored is wrong."""
    partitions = min(rows, 16)
    origins = np.random.default_rng(0).permutation(rows)
    corpus = dr.from_map(series, range(rows), npartitions=partitions).to_zarr(folder / "corpus")
    queries = dr.from_map(query, origins, npartitions=partitions).to_zarr(folder / "queries")

    distances, indices = dr.dtw.knn(queries, corpus, k=1)
    dask.compute(
        distances.to_zarr(folder / "distances", compute=False),
        indices.to_zarr(folder / "indices", compute=False),
    )

    for name, expected in {"indices": origins, "distances": np.full(rows, 3**2)}.items():
        if not np.array_equal(dr.from_zarr(folder / name).compute(), expected[:, None]):
            sys.exit(f"smoke: the stored {name} are wrong")


def host_and_device(setting: str) -> tuple[str, str]:
    """Return this worker's host, and ``"cpu"`` or the UUID of the GPU that its tasks use."""
    if resolve_device(setting) == "cpu":
        return socket.gethostname(), "cpu"
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    # CuPy reads the 16 bytes as a C string, so it can give more, or stop early at a zero byte.
    digits = properties["uuid"][:16].hex().ljust(32, "?")
    groups = digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]
    return socket.gethostname(), "cuda GPU-" + "-".join(groups)


def describe_workers(places: dict[str, tuple[str, str]]) -> Iterator[str]:
    """Yield a line for each worker's host and device, and one for each GPU that is shared."""
    for worker, (host, device) in places.items():
        yield f"{worker} on {host} uses {device}"
    for (host, device), count in collections.Counter(places.values()).items():
        if device != "cpu" and count > 1:
            yield f"{count} workers on {host} share {device}"


def connect(scheduler: str | None, timeout: float) -> Client:
    """Return a client of the scheduler at an address or in a file, or else of a new cluster."""
    if scheduler is None:
        return dr.local_cluster()
    if scheduler.endswith(".json"):  # Client itself would wait for the file for ever
        scheduler = json_load_robust(scheduler, timeout=timeout)["address"]
    return Client(scheduler, timeout=timeout)


def main() -> None:
    """Run the job as the command line says."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("shared", type=Path, help="a folder that every host sees at the same path")
    add(
        "--scheduler",
        default=dask.config.get("scheduler-address", None),
        help="an address or a .json file (DASK_SCHEDULER_ADDRESS, or else start workers here)",
    )
    add("--workers", type=int, default=1, help="how many to wait for (%(default)s)")
    add("--rows", type=int, default=500, help="the work grows with its square (%(default)s)")
    add("--timeout", type=float, default=600, help="seconds for each wait to start (%(default)s)")
    options = parser.parse_args()
    if not options.shared.is_dir():
        parser.error(f"{options.shared} is not a folder")
    if min(options.workers, options.rows, options.timeout) <= 0:
        parser.error("--workers, --rows and --timeout must be above 0")

    with (
        # A worker that was cut off may still be writing there.
        tempfile.TemporaryDirectory(
            prefix="smoke-", dir=options.shared.absolute(), ignore_cleanup_errors=True
        ) as folder,
        connect(options.scheduler, options.timeout) as client,
    ):
        client.wait_for_workers(options.workers, timeout=options.timeout)
        places = client.run(host_and_device, dask.config.get("distrag.device"))
        for line in describe_workers(places):
            print(f"smoke: {line}", flush=True)
        start = time.perf_counter()
        smoke(Path(folder), options.rows)
        print(f"smoke: passed, {options.rows} rows in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
