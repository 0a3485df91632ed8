"""From other people's files to a store, and from a store to a training loop."""

import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import distrag as dr
from benchmarks.measure import RUNS, Row, gigabytes, random_rows, timed

COPIES, ROWS_IN_A_COPY = 8, 500  # 1 GB


def ingest() -> Iterator[Row]:
    """Time a file to a synced store, in turns with the peer's read and a plain synced write."""
    rows = random_rows(0, ROWS_IN_A_COPY, (100, 1500), 80)
    values = np.tile(rows.values, (COPIES, 1))
    source = dr.from_ragged(rows)
    copied = [
        source.with_row_attrs(key=[f"copy-{copy}-{n}" for n in range(len(rows))])
        for copy in range(3 * COPIES)
    ]
    for name, peer, write, read, peer_read in (
        ("ark", "kaldi_native_io", dr.write_kaldi, dr.read_kaldi, _read_ark),
        ("one-group.parquet", "pyarrow", _write_one_group, _read_parquet, _table),
        ("parquet", "pyarrow", dr.write_parquet, _read_parquet, _table),
    ):
        with tempfile.TemporaryDirectory() as folder:
            path, store, plain = (Path(folder, own) for own in (f"x.{name}", "store", "plain"))
            peaks = []
            for copies in (3 * COPIES, COPIES):
                write(dr.concatenate(copied[:copies]), path)
                peaks.append(_peak_memory_of(partial(_ingest, read, path, store)))
                shutil.rmtree(store)
            seconds = []
            for _ in range(RUNS + 1):
                shutil.rmtree(store, ignore_errors=True)
                plain.unlink(missing_ok=True)
                turns = (_ingest, read, path, store), (peer_read, path), (_write, values, plain)
                seconds.append([_seconds_of(*turn) for turn in turns])
            assert np.array_equal(dr.from_zarr(store).compute().values, values)
        ours, reading, writing = map(statistics.median, zip(*seconds[1:], strict=True))
        work = f"{name} to a store; peak memory {peaks[1]:.2f} GB, and {peaks[0]:.2f} for 3 GB"
        peer = f"{peer} in {reading:.2f} s and a write in {writing:.2f} s"
        rates = values.nbytes / ours, peer, values.nbytes / (reading + writing)
        yield Row(work, ours, *rates, unit=gigabytes)


def training() -> Iterator[Row]:
    """Time a shuffled epoch through a DataLoader, with its workers' start. Rates omit padding."""
    from torch.utils.data import DataLoader

    def epoch(loader: DataLoader) -> tuple[int, int]:
        sizes = [(int(b.lengths.sum()), b.values[..., 0].numel()) for b in loader]
        return tuple(np.sum(sizes, axis=0).tolist())

    x = dr.concatenate(
        [dr.from_ragged(random_rows(0, ROWS_IN_A_COPY, (100, 1500), 80))] * 2 * COPIES
    )
    for name, codec in (("float32", None), ("`KaldiCodec`", dr.KaldiCodec())):
        with tempfile.TemporaryDirectory() as folder:
            batches = dr.torch.Batches(x.to_zarr(folder, codec=codec), frames=20_000)
            for workers in (0, min(os.cpu_count(), 8)):
                loader = DataLoader(batches, batch_size=None, num_workers=workers)
                seconds, (frames, padded) = timed(partial(epoch, loader))
                assert frames == x.tot_size(1)
                work = f"Batches from {name}, {workers} workers; {1 - frames / padded:.1%} padding"
                yield Row(
                    work, seconds, frames / seconds, unit=lambda r: f"{r / 1e6:.3g} M frames/s"
                )


def _ingest(read: Callable[[Path], Any], path: Path, store: Path) -> None:
    read(path).to_zarr(store)


def _read_ark(path: Path) -> None:
    import kaldi_native_io

    with kaldi_native_io.SequentialFloatMatrixReader(f"ark:{path}") as reader:
        for _, matrix in reader:
            np.asarray(matrix)


def _read_parquet(path: Path) -> Any:
    return dr.read_parquet(path, "values")


def _write_one_group(rows: Any, path: Path) -> None:
    """Write with pyarrow's defaults, which put up to a million rows in a group."""
    import pyarrow.parquet

    pyarrow.parquet.write_table(dr.to_arrow(rows.compute()), path)


def _table(path: Path) -> None:
    import pyarrow.parquet

    pyarrow.parquet.read_table(path)


def _write(values: np.ndarray, path: Path) -> None:
    with path.open("wb") as file:
        file.write(values)
        os.fsync(file.fileno())


def _seconds_of(function: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _peak_memory_of(job: Callable[[], Any]) -> float:
    """Return the gigabytes that a new process holds at most while it runs a job."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(job).result()
        status = pool.submit(Path("/proc/self/status").read_text).result()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9
