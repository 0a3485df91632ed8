"""CSR operations beside CuPy and PyTorch on the GPU, and beside SciPy on the CPU."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from operator import methodcaller
from timeit import timeit
from typing import Any

import dask
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import norm

import distrag as dr
from benchmarks.measure import RUNS, Row, if_installed, timed, timed_on_gpu
from benchmarks.measures import per_second
from distrag.device import single_core, to_host

COLUMNS, ENTRIES_PER_ROW, WIDTH = 30_000, 100, 64


def on_the_gpu() -> Iterator[Row]:
    """Time 1,000,000 rows that are on the GPU already. The peers' results are the oracle."""
    import cupy

    m = _random(1_000_000).to("cuda")
    s, rng = m.to_cupyx(), cupy.random.default_rng(0)
    vector, right, left = (
        rng.standard_normal(shape, np.float32)
        for shape in (COLUMNS, (COLUMNS, WIDTH), (len(m), WIDTH))
    )
    half = cupy.flatnonzero(rng.random(len(m)) < 0.5)
    cases = {
        "`m @ vector`": lambda a: a @ vector,
        "`m @ dense`": lambda a: a @ right,
        "`m.T @ dense`": lambda a: a.T @ left,
        "Transpose": lambda a: a.T.tocsr(),
        "Half the rows": lambda a: a[half],
        "Row sums": lambda a: a.sum(axis=1),
        "Column sums": lambda a: a.sum(axis=0),
    }
    for work, run in cases.items():
        (seconds, result), (peer, expected) = (timed_on_gpu(partial(run, a)) for a in (m, s))
        _check(result, expected)
        yield _row(work, m.nnz, seconds, "CuPy", peer)
        if work == "`m @ dense`":
            yield _row(work, m.nnz, seconds, "PyTorch", _torch_product(s, right))


def beside_scipy() -> Iterator[Row]:
    """Time 200,000 rows on one core, as SciPy has. Where it lacks a call, its usual idiom runs."""
    m = _random(200_000)
    s, rng = m.to_scipy(), np.random.default_rng(0)
    shapes = COLUMNS, len(m), (COLUMNS, WIDTH), (len(m), WIDTH), (2000, COLUMNS)
    by_column, by_row, right, left, full = (rng.standard_normal(n, np.float32) for n in shapes)
    half, tenth = np.flatnonzero(by_row > 0), np.flatnonzero(rng.random(COLUMNS) < 0.1)
    kinds, small, small_s = rng.integers(0, 20, len(m)), m[: len(full)], s[: len(full)]
    members = scipy.sparse.csr_array((np.ones(len(m), np.float32), (kinds, np.arange(len(m)))))
    sizes, sizes_s, shuffled = abs(m), abs(s), rng.permutation(COLUMNS)

    def alike(run: Any, ours: Any = m, theirs: Any = s) -> tuple[Any, Any]:
        return partial(run, ours), partial(run, theirs)

    cases = {
        "`m @ vector`": alike(lambda a: a @ by_column),
        "`m.T @ vector`": alike(lambda a: a.T @ by_row),
        "`m @ dense`": alike(lambda a: a @ right),
        "`m.T @ dense`": alike(lambda a: a.T @ left),
        "`dense @ m`": alike(lambda a: left.T @ a),
        "`dense @ m.T`": alike(lambda a: right.T @ a.T),
        "Transpose": alike(lambda a: a.T.tocsr()),
        "Half the rows": alike(lambda a: a[half]),
        "A tenth of the columns": alike(lambda a: a[:, tenth]),
        "A tenth of the columns, shuffled": alike(lambda a: a[:, shuffled[: COLUMNS // 10]]),
        "All columns, shuffled": alike(lambda a: a[:, shuffled]),
        "A slice of the columns": alike(lambda a: a[:, 5000:20_000]),
        "Sum": alike(lambda a: a.sum()),
        "Norm": (m.norm, partial(norm, s)),
        **{
            f"{side} {name}": alike(methodcaller(name, axis=axis))
            for name in ("sum", "mean", "max", "count_nonzero")
            for axis, side in enumerate(("Column", "Row"))
        },
        "Column var": (partial(m.var, 0), lambda: s.power(2).mean(0) - s.mean(0) ** 2),
        "Row var": (partial(m.var, 1), lambda: s.power(2).mean(1) - s.mean(1) ** 2),
        "Sums of 20 groups": (
            lambda: m.with_row_attrs(kind=kinds).groupby("kind").sum(),
            lambda: (members @ s).toarray(),
        ),
        "Scale rows": alike(lambda a: a * by_row[:, None]),
        "Scale columns": alike(lambda a: a * by_column),
        "Normalise rows": (m.normalize, lambda: s * (1 / abs(s).sum(axis=1))[:, None]),
        "`2 * m`": alike(lambda a: 2 * a),
        "`m > 1`": alike(lambda a: a > 1),
        "`log1p`": alike(lambda a: a.log1p(), sizes, sizes_s),
        "Stack two": (partial(dr.concatenate, [m, m]), partial(scipy.sparse.vstack, [s, s])),
        "`toarray`, 2,000 rows": alike(lambda a: a.toarray(), small, small_s),
        "`dense + 2 * m`, 2,000 rows": alike(lambda a: full + 2 * a, small, small_s),
        "Trace, 2,000 rows": (lambda: dr.trace(full, small.T), lambda: (small_s * full).sum()),
    }
    for work, runs in cases.items():
        with single_core():
            _check(*(run() for run in runs))
            # In turns, so that a busy spell of the machine slows both.
            seconds, peer = np.median(
                [[timeit(run, number=1) for run in runs] for _ in range(2 * RUNS + 1)], 0
            )
        yield _row(work, (small if "2,000" in work else m).nnz, seconds, "SciPy", peer)


def _random(rows: int) -> dr.CSR:
    return dr.CSR.random((rows, COLUMNS), ENTRIES_PER_ROW / COLUMNS, seed=0)


def _row(work: str, entries: int, seconds: float, peer: str, peer_seconds: float | None) -> Row:
    peer += f" in {peer_seconds * 1e3:.4g} ms" if peer_seconds else ""
    rates = entries / seconds, peer, peer_seconds and entries / peer_seconds
    return Row(work, seconds, *rates, unit=lambda rate: f"{rate / 1e9:.3g} G entries/s")


def _check(result: Any, expected: Any) -> None:
    if isinstance(result, dr.CSR):
        expected = expected.tocsr().sorted_indices()
        assert (result.indptr == expected.indptr).all()
        assert (result.indices == expected.indices).all()
        result, expected = result.data * 1.0, expected.data
    expected = expected.toarray() if hasattr(expected, "toarray") else expected
    assert result.shape == expected.shape
    assert to_host(abs(result - expected).max()) <= 1e-3 * to_host(abs(expected).max())


@if_installed
def _torch_product(matrix: Any, dense: Any) -> float:
    import torch

    arrays = map(torch.from_dlpack, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        left, right = torch.sparse_csr_tensor(*arrays, matrix.shape), torch.from_dlpack(dense)
    return timed_on_gpu(lambda: left @ right)[0]


def pca(sizes: Any = ((1_000_000, 2000, 200), (400_000, 20_000, 1000))) -> Iterator[Row]:
    """Time 50 components of noise, whose flat spectrum is the hardest, from a store."""
    with tempfile.TemporaryDirectory() as folder, dr.local_cluster():
        for rows, columns, entries in sizes:
            noise = dr.CSRCollection.random((rows, columns), entries / columns, seed=0)
            with dask.config.set({"scheduler": "threads", "distrag.device": "cpu"}):  # all cores
                m = noise.to_zarr(f"{folder}/{columns}.zarr")
            seconds, found = timed(lambda m=m: dr.pca(m, 50), runs=3)
            axes = found.components.T.astype(float)
            scores = m @ axes - found.mean @ axes
            products = (m.T @ scores).compute() / (rows - 1)
            residuals = np.linalg.norm(products - axes * found.explained_variance, axis=0)
            assert (residuals < 1e-4 * found.explained_variance).all()
            work = f"`pca`, {rows:,} by {columns:,}, passes: {found.passes}"
            yield Row(work, seconds, rows * entries / seconds, unit=per_second("entries"))
