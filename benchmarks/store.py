"""Reading and writing a local store whose files are in the page cache. Rates count float32."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr
from distributed import Client

import distrag as dr
from benchmarks.measure import Row, forget, gigabytes, random_rows, speech_on_gpu, timed
from distrag.device import gpu_memory
from distrag.graph.runtime import workers

ROWS = 16_000  # 4.1 GB
COPIES_AS_CODES = 4  # so that the codes take as much
# Each codec, and how many times the usual size its partitions are.
CODED = {
    "`FixedRange` int8": (dr.FixedRange("int8", 7.0), 1),
    "`KaldiCodec`": (dr.KaldiCodec(), 1),
    "`KaldiCodec`, in partitions four times as large": (dr.KaldiCodec(), 4),
}

_bytes_in_use = [0]  # on a worker, after each allocation


def scan_on_the_gpu() -> Iterator[Row]:
    """Time ``from_zarr(url).sum().compute()`` through a cluster of one worker."""
    x = speech_on_gpu(ROWS)
    # The stores are cut as they would be in the cluster, without sending it the rows.
    size = workers.WorkerLimits({"cuda": gpu_memory(0)}, threads=2).partition_bytes("cuda")
    with tempfile.TemporaryDirectory() as folder, dask.config.set({"distrag.partition-size": size}):
        plain = Path(folder, "plain")
        dr.from_ragged(x).to_zarr(plain)
        stores = {"float32": (plain, float(x.values.sum(dtype=float)), x.values.nbytes)}
        for name, (codec, times) in CODED.items():
            path = Path(folder, f"{type(codec).__name__}-{times}")
            with dask.config.set({"distrag.partition-size": times * size}):
                for _ in range(COPIES_AS_CODES):
                    dr.from_ragged(x).to_zarr(path, mode="a", codec=codec)
            total = float(codec.decode(codec.encode(x)).values.sum(dtype=float))
            stores[name] = path, COPIES_AS_CODES * total, COPIES_AS_CODES * x.values.nbytes

        with dr.local_cluster(n_workers=1) as client:
            memory = _memory_of_scans(client, dr.from_zarr(stores["`KaldiCodec`"][0]))
            timings = {name: _scan(client, *store) for name, store in stores.items()}
            peer = x.values.nbytes / _scan_with_zarr(client, *stores["float32"][:2])
        for name, (seconds, rate) in timings.items():
            work = f"Store to GPU, {name}" + f"; {memory}" * (name == "`KaldiCodec`")
            yield Row(work, seconds, rate, "zarr-python, float32", peer, unit=gigabytes)


def write_from_the_gpu() -> Iterator[Row]:
    """Time `to_zarr` beside writing and syncing the same values from host memory."""
    x = speech_on_gpu(ROWS)
    rows, values = dr.from_ragged(x), x.to("cpu").values
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "target")

        def write_file(number: int, content: np.ndarray) -> None:
            with (target / str(number)).open("wb") as file:
                file.write(content)
                os.fsync(file.fileno())
            os.fsync(parent := os.open(target, os.O_RDONLY))
            os.close(parent)

        def write_files() -> None:
            target.mkdir(exist_ok=True)
            pieces = np.array_split(values, rows.npartitions)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(write_file, range(len(pieces)), pieces))

        seconds, stored = timed(lambda: rows.to_zarr(target), before=lambda: shutil.rmtree(target))
        assert stored[::97].compute().equals(x[::97].to("cpu"))
        plain, _ = timed(write_files, before=lambda: shutil.rmtree(target))
    rates = values.nbytes / seconds, "plain files", values.nbytes / plain
    yield Row("`to_zarr` from the GPU", seconds, *rates, unit=gigabytes)


def read_on_the_cpu() -> Iterator[Row]:
    """Time the read of one partition. Both sides verify it, and may use all cores."""
    x = random_rows(0, 1000, (100, 1500), 80)
    with tempfile.TemporaryDirectory() as folder:
        dr.from_ragged(x, npartitions=1).to_zarr(folder)
        (path,) = _values_in(Path(folder))
        seconds, result = timed(lambda: dr.from_zarr(folder).compute())
        peer, values = timed(lambda: zarr.open_array(path, mode="r")[:])
    assert result.equals(x)
    assert np.array_equal(values, x.values)
    rates = values.nbytes / seconds, f"zarr-python {zarr.__version__}", values.nbytes / peer
    yield Row(f"Read a partition of {values.nbytes / 1e6:.0f} MB", seconds, *rates, unit=gigabytes)


def _scan(client: Client, path: Path, expected: float, size: int) -> tuple[float, float]:
    seconds, total = timed(lambda: dr.from_zarr(path).sum().compute(), lambda: forget(client))
    np.testing.assert_allclose(total, expected, rtol=1e-6)
    return seconds, size / seconds


def _scan_with_zarr(client: Client, path: Path, expected: float) -> float:
    def total_of(values: Path) -> float:
        import cupy

        return float(cupy.asarray(zarr.open_array(values, mode="r")[:]).sum(dtype=float))

    def scan() -> float:
        return sum(client.gather(client.map(total_of, _values_in(path), pure=False)))

    seconds, total = timed(scan)
    np.testing.assert_allclose(total, expected, rtol=1e-6)
    return seconds


def _values_in(store: Path) -> list[Path]:
    return list(store.glob("parts/*/values"))


def _memory_of_scans(client: Client, x: dr.RaggedCollection) -> str:
    """Say what a new worker has held at most, after scans of a tenth and then of the whole."""

    def peaks_after(rows: dr.RaggedCollection) -> str:
        client.run(watch_memory)
        timed(rows.sum().compute, lambda: forget(client))
        ((host, gpu, pool),) = client.run(peak_memory).values()
        return f"{host / 1e9:.2f} + {gpu / 1e9:.2f} GB (of a pool of {pool / 1e9:.2f})"

    tenth = peaks_after(x.partitions[: x.npartitions // 10])
    return f"host + GPU memory peaks at {peaks_after(x)}, and at {tenth} for a tenth of the store"


def watch_memory() -> None:
    """Make a worker note how much of the GPU it uses."""
    import cupy

    def allocate(size: int) -> Any:
        memory = pool.malloc(size)
        _bytes_in_use.append(pool.used_bytes())
        return memory

    pool = cupy.get_default_memory_pool()
    cupy.cuda.set_allocator(allocate)


def peak_memory() -> tuple[int, int, int]:
    """End that. Return its peaks on the host and on the GPU, and the size of its pool."""
    import cupy

    cupy.cuda.set_allocator((pool := cupy.get_default_memory_pool()).malloc)
    # The peak in getrusage would include that of the process that started this one.
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024, max(_bytes_in_use), pool.total_bytes()
