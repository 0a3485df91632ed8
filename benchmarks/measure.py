"""Inputs, timing and the table."""

import functools
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import numba
import numpy as np
from distributed import Client

import distrag as dr
from distrag.device import to_host
from tests import oracles

RUNS = 5
HEADER = "| Work | Time | Ours | Peer | Ratio | Limit |\n|---|---|---|---|---|---|"


def cups(rate: float) -> str:
    """Write a rate in cell updates a second."""
    return f"{rate / 1e12:.3g} TCUPS" if rate >= 5e10 else f"{rate / 1e9:.3g} GCUPS"


def gigabytes(rate: float) -> str:
    """Write a rate in bytes a second."""
    return f"{rate / 1e9:{',.0f' if rate >= 1e11 else '.3g'}} GB/s"


@dataclass
class Row:
    """One line of the table."""

    work: str
    seconds: float
    rate: float
    peer: str = ""
    peer_rate: float | None = None
    limit: float | None = None
    unit: Callable[[float], str] = cups

    def __str__(self) -> str:
        peer, ratio = self.peer and f"{self.peer}: not installed", ""
        if self.peer_rate:
            peer = f"{self.peer}: {self.unit(self.peer_rate)}"
            ratio = f"{self.rate / self.peer_rate:,.2f}x"
        limit = f"{self.rate / self.limit:.0%} of {self.unit(self.limit)}" if self.limit else ""
        took = f"{self.seconds:.2f} s" if self.seconds >= 0.1 else f"{self.seconds * 1e3:.3g} ms"
        return f"| {self.work} | {took} | {self.unit(self.rate)} | {peer} | {ratio} | {limit} |"


def random_rows(seed: int, rows: int, lengths: tuple[int, int], channels: int = 1) -> dr.Ragged:
    """Return normal float32 rows with lengths spread evenly over a closed range."""
    rng = np.random.default_rng(seed)
    splits = np.cumsum([0, *rng.integers(*lengths, rows, endpoint=True)])
    return dr.Ragged(rng.standard_normal((splits[-1], channels), np.float32), splits)


def rows_on_gpu(lengths: np.ndarray, frame: tuple[int, ...]) -> dr.Ragged:
    """Return normal float32 rows of given lengths."""
    import cupy

    values = cupy.random.default_rng(0).standard_normal((int(lengths.sum()), *frame), np.float32)
    return dr.Ragged(values, dr.RaggedShape.from_lengths(lengths))


def speech_on_gpu(rows: int) -> dr.Ragged:
    """Return rows of 100 to 1,500 frames by 80 channels."""
    return rows_on_gpu(np.random.default_rng(0).integers(100, 1501, rows), (80,))


def cells(x: dr.Ragged, y: dr.Ragged) -> int:
    """Count the real cells of all pairs."""
    return len(x.values) * len(y.values)


def timed(
    run: Callable[[], Any], before: Callable[[], Any] = lambda: None, runs: int = RUNS
) -> tuple[float, Any]:
    """Return the median time of warm runs, and the last one's result."""
    run()
    seconds = []
    for _ in range(runs):
        result = None  # freed before the clock starts
        before()
        started = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), result


def forget(client: Client) -> None:
    """Wait until the scheduler holds no result that the next run could reuse."""
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.05)


def timed_on_gpu(run: Callable[[], Any]) -> tuple[float, Any]:
    """Time a short call from an idle GPU until the GPU is idle again."""
    import cupy

    wait = cupy.cuda.runtime.deviceSynchronize

    def finished() -> Any:
        result = run()
        wait()
        return result

    return timed(finished, before=wait, runs=3 * RUNS)


def copy_rate() -> float:
    """Return the bytes read plus written each second by a copy within the GPU."""
    import cupy

    source = cupy.random.random(1 << 30, np.float32)
    target = cupy.empty_like(source)
    seconds, _ = timed_on_gpu(lambda: target.data.copy_from_device(source.data, source.nbytes))
    return 2 * source.nbytes / seconds


def if_installed(rate: Callable[..., float]) -> Callable[..., float | None]:
    """Make a peer's benchmark return None if the peer does not import."""

    @functools.wraps(rate)
    def optional(*arguments: object, **options: object) -> float | None:
        try:
            return rate(*arguments, **options)
        except ImportError:
            return None

    return optional


def check_entries(matrix: Any, x: dr.Ragged, y: dr.Ragged, window: float | None = None) -> None:
    """Hold the corners and random entries of a distance matrix to the plain dynamic program."""
    rng, count = np.random.default_rng(0), min(30, 10**7 // (x.max_size() * y.max_size()))
    corners = {(0, 0), (len(x) - 1, len(y) - 1)}
    for i, j in [*corners, *rng.integers(0, (len(x), len(y)), (count, 2)).tolist()]:
        a, b = to_host(x[i]), to_host(y[j])
        expected = _last_row(a, b, oracles.radius_of(a, b, window), False)[-1]
        np.testing.assert_allclose(float(matrix[i, j]), expected, rtol=1e-4)


def check_matches(found: Any, queries: dr.Ragged, corpus: Any) -> None:
    """Hold the first query's best match to the same program: alone, and amid 200,000 frames."""
    value, row, start, stop = (field[0, 0].item() for field in found)
    a, b = to_host(queries[0]), to_host(dask.compute(corpus[row])[0])
    around = b[max(start - 100_000, 0) : stop + 100_000]
    expected = _last_row(a, around, len(a) + len(b), True).min(), oracles.dtw(a, b[start:stop])
    np.testing.assert_allclose(value, expected, rtol=1e-4)


@numba.njit
def _last_row(a: np.ndarray, b: np.ndarray, radius: int, starts_anywhere: bool) -> np.ndarray:
    """Fill the table in float64, keeping two rows."""
    n, m = len(a), len(b)
    above = np.full(m + 1, 0 if starts_anywhere else np.inf)
    above[0] = 0
    for i in range(n):
        row = np.full(m + 1, np.inf)
        for j in range(max(i - radius - max(0, n - m), 0), min(i + radius + max(0, m - n) + 1, m)):
            cost = 0.0
            for channel in range(a.shape[1]):
                cost += (np.float64(a[i, channel]) - b[j, channel]) ** 2
            row[j + 1] = cost + min(above[j], above[j + 1], row[j])
        above = row
    return above


def gpu_limit(channels: int) -> float:
    """Return the rate at one instruction a lane and clock: 3 a cell, or 2 a channel and 2 more."""
    import cupy

    gpu = cupy.cuda.Device()
    lanes = gpu.attributes["MultiProcessorCount"] * (
        64 if int(gpu.compute_capability) <= 80 else 128
    )
    return lanes * gpu.attributes["ClockRate"] * 1e3 / (3 if channels == 1 else 2 * channels + 2)


def tensor_core_limit(channels: int) -> float:
    """Return the rate at three products for each channel, as cuBLAS multiplies large float16."""
    import cupy

    size = 8192
    matrix = cupy.random.default_rng(0).standard_normal((size, size), np.float32).astype(np.float16)
    seconds, _ = timed_on_gpu(lambda: matrix.dot(matrix))
    return size**3 / seconds / (3 * channels)


def hardware(has_gpu: bool) -> str:
    """Name the machine and the versions."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    parts = [f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"]
    if has_gpu:
        import cupy

        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        parts.append(f"{name}, CuPy {cupy.__version__}")
    return "; ".join([*parts, f"Python {platform.python_version()}, distrag {dr.__version__}"])
