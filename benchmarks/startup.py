"""The time to import distrag."""

import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.measure import RUNS, Row

SCRIPT = """
import time
started = time.perf_counter()
import dask.distributed
middle = time.perf_counter()
import distrag
print(middle - started, time.perf_counter() - middle)
"""


def importing() -> Iterator[Row]:
    """Time it in new processes that have imported Dask. ``dask.array`` counts as distrag's."""
    runs = [subprocess.check_output([sys.executable, "-c", SCRIPT]) for _ in range(RUNS + 1)]
    dasks, ours = (statistics.median(float(run.split()[at]) for run in runs[1:]) for at in (0, 1))
    yield Row(
        "`import distrag`", ours, 1 / ours, "Dask", 1 / dasks, unit=lambda r: f"{1 / r:.2f} s"
    )
