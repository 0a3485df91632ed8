"""Inputs, timing and the table."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import distrag as dr
from distrag.device import to_host
from tests import oracles

RUNS = 5
HEADER = "| Work | Seconds | Ours | Peer | Ratio | Limit |\n|---|---|---|---|---|---|"


@dataclass
class Row:
    """One line of the table. Rates are in cells a second."""

    work: str
    seconds: float
    rate: float
    peer: str
    peer_rate: float | None
    limit: float | None = None

    def __str__(self) -> str:
        peer, ratio = f"{self.peer}: not installed", ""
        if self.peer_rate:
            peer = f"{self.peer}: {cups(self.peer_rate)}"
            ratio = f"{self.rate / self.peer_rate:,.2f}x"
        limit = cups(self.limit) if self.limit else ""
        return (
            f"| {self.work} | {self.seconds:.2f} | {cups(self.rate)} | {peer} | {ratio} | {limit} |"
        )


def cups(rate: float) -> str:
    """Write a rate in cell updates a second."""
    return f"{rate / 1e12:.3g} TCUPS" if rate >= 5e10 else f"{rate / 1e9:.3g} GCUPS"


def random_rows(seed: int, rows: int, lengths: tuple[int, int], channels: int = 1) -> dr.Ragged:
    """Return normal float32 rows with lengths spread evenly over a closed range."""
    rng = np.random.default_rng(seed)
    splits = np.cumsum([0, *rng.integers(*lengths, rows, endpoint=True)])
    return dr.Ragged(rng.standard_normal((splits[-1], channels), np.float32), splits)


def cells(x: dr.Ragged, y: dr.Ragged) -> int:
    """Count the real cells of all pairs."""
    return len(x.values) * len(y.values)


def timed(run: Callable[[], Any], before: Callable[[], Any] = lambda: None) -> tuple[float, Any]:
    """Return the median time of warm runs, and the last one's result."""
    run()
    seconds = []
    for _ in range(RUNS):
        before()
        started = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), result


def check_entries(matrix: Any, x: dr.Ragged, y: dr.Ragged) -> None:
    """Hold the corners and random entries of a distance matrix to the plain dynamic program."""
    rng = np.random.default_rng(0)
    for i, j in [(0, 0), (-1, -1), *rng.integers(0, (len(x), len(y)), (30, 2)).tolist()]:
        expected = oracles.dtw(to_host(x[i]), to_host(y[j]))
        np.testing.assert_allclose(float(matrix[i, j]), expected, rtol=1e-4)


def gpu_limit(channels: int) -> float:
    """Return the rate at one instruction a lane and clock: 3 a cell, or 2 a channel and 2 more."""
    import cupy

    gpu = cupy.cuda.Device()
    lanes = gpu.attributes["MultiProcessorCount"] * (
        64 if int(gpu.compute_capability) <= 80 else 128
    )
    return lanes * gpu.attributes["ClockRate"] * 1e3 / (3 if channels == 1 else 2 * channels + 2)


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
