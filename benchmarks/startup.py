"""The time to import distrag, and that of a first job."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import RUNS, Row

SCRIPT = """
import time
started = time.perf_counter()
import dask.distributed
middle = time.perf_counter()
import distrag
print(middle - started, time.perf_counter() - middle)
"""
ROOT = Path(__file__).parents[1]
# These two are copies, so that their times can be compared when the pages change.
README_OF_0_1 = """
import dask
import distrag as dr
rows = dr.Ragged.from_rows([[0, 0, 1, 2], [5, 5], [1, 3]])
corpus = dr.from_ragged(rows).with_row_attrs(key=["a", "b", "c"]).to_zarr("corpus.zarr")
distances, indices = dask.compute(*dr.dtw.knn([[0, 1, 2]], corpus, k=2))
assert distances.tolist() == [[0, 2]] and corpus.row_attrs["key"][indices].tolist() == [["a", "c"]]
"""
DTW_PAGE_OF_0_1 = """
import dask
import distrag as dr
assert dr.dtw.distance([9, 0, 3, 1, 4], [1, 0, 2, 7, 4, 4], metric="cityblock") == 13
corpus = dr.from_ragged(dr.Ragged.from_rows([[5, 5], [0, 0, 1, 2], [1, 3]]), npartitions=2)
assert dask.compute(*dr.dtw.knn([[0, 1, 2]], corpus, k=2))[1].tolist() == [[1, 2]]
recordings = dr.Ragged.from_rows([[9, 1, 2, 2, 3, 9], [1, 3, 0]])
_, rows, starts, stops = dr.dtw.search([[1, 2, 3]], recordings, k=2)
assert recordings.spans(rows[0], starts[0], stops[0]).tolist() == [[1, 2, 2, 3], [1, 3]]
assert dr.dtw.paths([[0, 1, 0]], [[1, 0, 1]]).tolist() == [[[0, 0], [0, 1], [1, 2], [2, 2]]]
found = dr.dtw.kmeans([[0, 0, 2], [0, 4], [9, 7], [9, 9, 9, 7]], 2, init=[[0, 1], [8, 8]])
assert found.centres.tolist() == [[0, 3], [9, 7]]
"""


def importing() -> Iterator[Row]:
    """Time it in new processes that have imported Dask. ``dask.array`` counts as distrag's."""
    runs = [subprocess.check_output([sys.executable, "-c", SCRIPT]) for _ in range(RUNS + 1)]
    dasks, ours = (statistics.median(float(run.split()[at]) for run in runs[1:]) for at in (0, 1))
    yield Row("`import distrag`", ours, 1 / ours, "Dask", 1 / dasks, unit=_in_seconds)


def first_call() -> Iterator[Row]:
    """Time new processes with an empty compile cache, beside the same with a full one."""
    page = ["-m", "doctest", "-o", "NORMALIZE_WHITESPACE", str(ROOT / "docs/dtw.md")]
    for work, arguments in [
        ("The README's example in 0.1", ["-c", README_OF_0_1]),
        ("The examples of `docs/dtw.md` in 0.1", ["-c", DTW_PAGE_OF_0_1]),
        ("The examples of `docs/dtw.md`", page),
    ]:
        runs = []
        for _ in range(RUNS):
            with tempfile.TemporaryDirectory() as cache:
                runs.append([_time_process(arguments, cache) for _ in ("empty", "full")])
        empty, full = map(statistics.median, zip(*runs, strict=True))
        yield Row(work, empty, 1 / empty, "A full cache", 1 / full, unit=_in_seconds)


def _time_process(arguments: list[str], cache: str) -> float:
    settings = {"NUMBA_CACHE_DIR": cache, "DASK_DISTRAG__DEVICE": "cpu", "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.check_call([sys.executable, *arguments], cwd=folder, env=os.environ | settings)
        return time.perf_counter() - started


def _in_seconds(rate: float) -> str:
    return f"{1 / rate:.2f} s"
