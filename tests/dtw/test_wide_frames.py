"""Frames of many channels, whose local costs come from a matrix product."""

import numpy as np
import pytest

import distrag as dr
from distrag.device import runs_hopper_kernels, to_host
from distrag.kernels.dtw import tensor_cores
from distrag.kernels.dtw.tensor_cores import rectangles
from tests import oracles
from tests.samples import series

METRICS = ("sqeuclidean", "euclidean", "cosine")


@pytest.fixture(autouse=True)
def _has_a_product(device):
    if device == "cuda" and not runs_hopper_kernels():
        pytest.skip("this GPU sums the differences")


def noisy(rows, size):
    rng = np.random.default_rng(5)
    return [row + size * rng.standard_normal(row.shape) for row in rows]


def sharing(rows):
    """Give all frames a common part, which puts their costs on both sides of any cut-off."""
    common = np.random.default_rng(6).standard_normal(rows[0].shape[1])
    return [row + common * np.linspace(0, 6, len(row))[:, None] for row in rows]


def dominated(rows, size):
    """Make the first channel so large that a float32 sum would lose the others' terms."""
    return [np.column_stack([size * (1 + abs(row[:, 0])), 1 + row[:, 1:] / 10]) for row in rows]


CASES = {
    "plain": lambda x, y: (x, y),
    "alike": lambda x, y: (sharing(x), sharing(y)),
    "copies": lambda x, y: (x, noisy(x, 1e-2)),
    "near copies": lambda x, y: (x, noisy(x, 1e-5)),
    "offset": lambda *sides: [[row + 1e4 for row in side] for side in sides],
    "offset by channel": lambda *sides: [
        [row + 1e3 * np.cos(np.arange(row.shape[1])) for row in side] for side in sides
    ],
    "one large channel": lambda x, y: (dominated(x, 4600), dominated(y, 2400)),
    "scales": lambda *sides: [
        [row * np.geomspace(1e4, 1e-4, row.shape[1]) for row in sharing(side)] for side in sides
    ],
}


def exact(x, y, metric, **options):
    """Return the oracle's matrix. 1 - cos would cancel, so it compares unit vectors instead."""
    if metric != "cosine":
        return oracles.cdist(x, y, metric=metric, **options)
    x, y = (
        [row / np.linalg.norm(np.float64(row), axis=1, keepdims=True) for row in side]
        for side in (x, y)
    )
    return oracles.cdist(x, y, **options) / 2


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("channels", [80, 150, 768])
def test_values_are_accurate(device, metric, case, channels):
    sides = CASES[case](*(series(seed, [1, 1, 2, 7, 24], (channels,)) for seed in (0, 1)))
    x, y = ([row.astype("float32") for row in side] for side in sides)
    found = dr.dtw.cdist(dr.Ragged.from_rows(x), dr.Ragged.from_rows(y), metric=metric)
    np.testing.assert_allclose(to_host(found), exact(x, y, metric), rtol=1e-5)


@pytest.mark.parametrize("channels", [256, 4096])
def test_rounding_errors_that_all_go_one_way(device, channels):
    rng = np.random.default_rng(0)
    x, y = np.ones((2, 60, 1, channels), np.float32) * rng.uniform(0.5, 1.5, (2, 60, 1, 1))
    x[..., 0], y[..., 0] = rng.uniform(2400, 6000, (2, 60, 1))
    x, y = (list(side.astype("float32")) for side in (x, y))
    found = dr.dtw.cdist(dr.Ragged.from_rows(x), dr.Ragged.from_rows(y))
    np.testing.assert_allclose(found, oracles.cdist(x, y), rtol=1e-5)


@pytest.mark.parametrize(("metric", "dtype"), [("cosine", "float32"), ("sqeuclidean", "float64")])
@pytest.mark.parametrize("window", [None, 3])
def test_a_value_is_the_same_in_every_function_and_batch(device, metric, dtype, window):
    lengths = [1, 0, 230, 5, 97, 16, 17, *range(20, 34)]
    rows = [row.astype(dtype) for row in sharing(series(0, lengths, (200,)))]
    x, options = dr.Ragged.from_rows(rows), {"metric": metric, "window": window}
    matrix = dr.dtw.cdist(x, x, **options)
    np.testing.assert_allclose(matrix[2:5, 2:9], exact(rows[2:5], rows[2:9], **options), rtol=1e-5)
    assert not matrix.diagonal().any()
    np.testing.assert_array_equal(matrix, matrix.T)
    np.testing.assert_array_equal(dr.dtw.cdist(x, **options), matrix)
    np.testing.assert_array_equal(dr.dtw.cdist(x[4:5], x[2:], **options), matrix[4:5, 2:])
    np.testing.assert_array_equal(dr.dtw.pairs(x, x[::-1], **options), matrix[:, ::-1].diagonal())


def test_paths_and_searches(device):
    queries = sharing(series(0, [9, 101], (200,), "float64"))
    corpus = sharing(series(1, [60, 4000], (200,), "float64"))
    paths = dr.dtw.paths(queries, [corpus[0], corpus[1][:130]])
    assert paths.tolist() == [
        oracles.path(queries[0], corpus[0]),
        oracles.path(queries[1], corpus[1][:130]),
    ]
    corpus[1][::777, 3] = np.nan
    found = dr.dtw.matches(queries[:1], corpus, k=5)
    expected = oracles.matches(queries[0], corpus, k=5)
    np.testing.assert_allclose(np.transpose([field[0] for field in found]), expected, rtol=1e-9)
    _, _, starts, stops = dr.dtw.search(queries[:1], corpus[1:])
    assert (starts.item(), stops.item()) == oracles.best_match(queries[0], corpus[1])[1:]


def random_lengths(rng, rows):
    """Return lengths that put the rows' ends anywhere in the GPU's tiles of 256 by 128 frames."""
    return rng.choice([0, 1, 2, 5, 40, 127, 128, 129, 256, 300], rows).tolist()


@pytest.mark.parametrize("window", [None, 0, 20, 0.1])
@pytest.mark.parametrize("seed", range(2))
def test_rows_of_any_length(device, seed, window):
    rng = np.random.default_rng(seed)
    x, y = (sharing(series(s, [700, *random_lengths(rng, 9)], (129,))) for s in (0, 1))
    if seed:
        x[0][600, 5] = np.nan
    left, right = (dr.Ragged.from_rows(side).astype("float32") for side in (x, y))
    x, y = list(left), list(right)
    expected = oracles.cdist(x, y, window=window)
    np.testing.assert_allclose(dr.dtw.cdist(left, right, window=window), expected, rtol=1e-5)
    found = dr.dtw.paths(left, right, window=window).tolist()
    for a, b, steps, value in zip(x, y, found, expected.diagonal(), strict=True):
        assert bool(steps) == (0 < value < np.inf)
        if steps:  # Paths that differ by less than the rounding are equally right.
            i, j = np.transpose(steps)
            assert (steps[0], steps[-1]) == ([0, 0], [len(a) - 1, len(b) - 1])
            assert np.isin(np.diff(steps, axis=0) @ [1, 10], [1, 10, 11]).all()
            np.testing.assert_allclose(((a[i] - np.float64(b[j])) ** 2).sum(), value, rtol=1e-5)


@pytest.mark.parametrize("window", [None, 200])
def test_strips_that_wait_for_each_other(device, window, monkeypatch):
    monkeypatch.setattr(rectangles, "_PANEL_BYTES", 1 << 19)
    monkeypatch.setattr(rectangles, "_MIN_PANEL_WORK", 1)
    monkeypatch.setattr(tensor_cores, "working_bytes", lambda device: 50_000)
    x, y = series(0, [2500, 3, 1100, 1500], (64,)), series(1, [1900, 2300, 50], (64,))
    options = {"metric": "cosine", "window": window}
    found = dr.dtw.cdist(dr.Ragged.from_rows(x), dr.Ragged.from_rows(y), **options)
    np.testing.assert_allclose(found, oracles.cdist(x, y, **options), rtol=1e-5)


@pytest.mark.parametrize("limit_slope", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_searches(device, dtype, limit_slope):
    queries, corpus = (
        [row.astype(dtype) for row in sharing(series(seed, lengths, (200,)))]
        for seed, lengths in enumerate(([9, 1, 0, 140, 3, 30], [60, 0, 1500, 1, 130]))
    )
    queries[4][1, 0], corpus[2][::377, 3], corpus[2][127:129] = np.nan, np.nan, np.inf
    x, y, options = dr.Ragged.from_rows(queries), dr.Ragged.from_rows(corpus), {"k": 3}
    found = dr.dtw.matches(x, y, limit_slope=limit_slope, **options)
    assert found.distances.lengths().tolist() == [3, 3, 0, 3, 0, 3]
    best = dr.dtw.search(x, y[2:3], limit_slope=limit_slope)
    for i in 0, 1, 3, 5:
        expected = oracles.matches(queries[i], corpus, limit_slope=limit_slope, **options)
        np.testing.assert_allclose(np.transpose([field[i] for field in found]), expected, rtol=1e-5)
        expected = oracles.best_match(queries[i], corpus[2], limit_slope=limit_slope)
        spans = best.distances[i, 0], best.starts[i, 0], best.stops[i, 0]
        np.testing.assert_allclose(spans, expected, rtol=1e-5)


def test_zero_frames_and_extreme_scales_under_cosine(device):
    x, y = (series(seed, [3, 6, 2], (200,)) for seed in (0, 1))
    x[0][1] = x[2][:] = y[1][2] = y[2][:] = 0
    y[0] = x[0] * np.float32([[2.0**-120], [1], [2.0**120]])
    found = dr.dtw.cdist(dr.Ragged.from_rows(x), dr.Ragged.from_rows(y), metric="cosine")
    np.testing.assert_allclose(found, oracles.cdist(x, y, metric="cosine"), rtol=1e-5, atol=1e-12)


def test_frames_whose_squares_overflow_keep_their_distance(device):
    x = dr.Ragged.from_rows([np.full((2, 200), 2.0**70, "float32")])
    y = x + np.float32(2.0**50)
    assert dr.dtw.cdist(x, y).item() == 2 * 200 * 2.0**100


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("other", ["float16", "float32"])
def test_float16_frames_are_compared_as_they_are(device, metric, other):
    rows = sharing(series(0, [1, 5, 9], (257,)))
    x = [row.astype("float16") for row in rows]
    y = [row.astype(other) for row in (*noisy(rows, 1e-3), *sharing(series(1, [1, 7], (257,))))]
    found = dr.dtw.cdist(dr.Ragged.from_rows(x), dr.Ragged.from_rows(y), metric=metric)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, exact(x, y, metric), rtol=1e-5)
