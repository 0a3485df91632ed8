"""A whole job on the CPU, beside Awkward Array with Parquet: read, filter, standardise, write."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import distrag as dr
from benchmarks.measure import Row, gigabytes, if_installed, random_rows, timed

SHORTEST = 300
# (rows, channels): 200 MB of rows with 100 to 1,500 frames.
CASES = [(780, 80), (62_500, 1)]
PEERS = {"Awkward with its defaults": "zstd", "Awkward, uncompressed": None}


def beside_awkward() -> Iterator[Row]:
    """Time both, free to use all cores. Rates count the input's bytes."""
    for rows, channels in CASES:
        x = random_rows(0, rows, (100, 1500), channels)
        x = x[..., 0] if channels == 1 else x
        kept = [row.astype(np.float64) for row in x if len(row) > SHORTEST]
        expected = np.concatenate([(row - row.mean(0)) / row.std(0) for row in kept])
        with tempfile.TemporaryDirectory() as folder:
            seconds = _distrag(x, Path(folder), expected)
            peers = {name: _awkward(x, Path(folder), expected, c) for name, c in PEERS.items()}
        work = (
            f"Read, filter by length, standardise, write; {channels} channel{'s' * (channels > 1)}"
        )
        for name, peer in peers.items():
            rates = x.nbytes / seconds, name, peer and x.nbytes / peer
            yield Row(work, seconds, *rates, unit=gigabytes)


def _distrag(rows: dr.Ragged, folder: Path, expected: np.ndarray) -> float:
    source, target = folder / "in.zarr", folder / "out.zarr"
    dr.from_ragged(rows).to_zarr(source)

    def job() -> dr.RaggedCollection:
        x = dr.from_zarr(source)
        return x[x.lengths() > SHORTEST].standardize().to_zarr(target)

    seconds, stored = timed(job, before=lambda: shutil.rmtree(target))
    np.testing.assert_allclose(stored.compute().values, expected, atol=1e-5)
    return seconds


@if_installed
def _awkward(rows: dr.Ragged, folder: Path, expected: np.ndarray, compression: str | None) -> float:
    import awkward as ak

    source, target = folder / "in.parquet", folder / "out.parquet"
    ak.to_parquet(ak.unflatten(rows.values, rows.lengths()), source, compression=compression)

    def job() -> None:
        x = ak.from_parquet(source)
        x = x[ak.num(x, axis=1) > SHORTEST]
        centred = x - ak.mean(x, axis=1, keepdims=True)
        scaled = centred / np.sqrt(ak.mean(centred * centred, axis=1, keepdims=True))
        ak.to_parquet(ak.values_astype(scaled, np.float32), target, compression=compression)

    seconds, _ = timed(job, before=target.unlink)
    np.testing.assert_allclose(
        ak.to_numpy(ak.flatten(ak.from_parquet(target))), expected, atol=1e-4
    )
    return seconds
