"""Frames of many channels, whose local costs come from a matrix product."""

import numpy as np
import pytest

import distrag as dr
from distrag.device import to_host
from tests import oracles
from tests.samples import series

METRICS = ("sqeuclidean", "euclidean", "cosine")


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


def test_float16_frames_are_compared_as_they_are(device):
    x, y = (series(seed, [5, 9], (256,), "float16") for seed in (0, 1))
    found = dr.dtw.cdist(dr.Ragged.from_rows(x), dr.Ragged.from_rows(y))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, oracles.cdist(x, y), rtol=1e-5)
