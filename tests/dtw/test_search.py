import dask
import numpy as np
import pytest

import distrag as dr
from distrag.device import to_host
from distrag.kernels.dtw import matching
from tests import oracles
from tests.dtw.expected import nearest
from tests.samples import assert_close, series, with_ties


def check(queries, corpus, k, metric="sqeuclidean", form=dr.Ragged.from_rows, **options):
    results = dr.dtw.search(queries, form(corpus), k=k, metric=metric, **options)
    distances, indices, starts, stops = map(to_host, dask.compute(*results))
    matches = np.array(
        [[oracles.best_match(q, row, metric, **options) for row in corpus] for q in queries]
    )
    expected_distances, expected_indices = oracles.nearest(matches[..., 0], k)
    assert_close(distances, expected_distances, atol=1e-6)
    assert indices.tolist() == nearest(matches[..., 0], k)[1].tolist()
    for found, field in ((starts, 1), (stops, 2)):
        assert found.dtype == np.int64
        expected = np.take_along_axis(matches[..., field], expected_indices, 1)
        assert found.tolist() == expected.tolist()


@pytest.mark.parametrize(("frame", "dtype"), [((), "float32"), ((), "float64"), ((3,), "float32")])
@pytest.mark.parametrize("limit_slope", [False, True])
def test_matches_and_their_ties_are_those_of_the_plain_program(device, frame, dtype, limit_slope):
    queries = with_ties(0, [1, 2, 3, 4, 5, 8, 9, 31, 32, 33, 70, 0, 6], frame, dtype)
    corpus = with_ties(1, [1, 0, 2, 5, 12, 40, 40, 41, 42, 43, 300, 9, 9], frame, dtype)
    queries[-1][2], corpus[-1][0], corpus[-2][3] = np.nan, np.nan, np.inf
    corpus[2][:], corpus[3][:] = np.nan, -np.inf

    def form(rows):
        return dr.Ragged.from_rows(rows).to(device)

    check(queries, corpus, len(corpus), form=form, limit_slope=limit_slope)


@pytest.mark.parametrize("limit_slope", [False, True])
@pytest.mark.parametrize(("metric", "frame"), [("sqeuclidean", ()), ("cosine", (2,))])
def test_a_frame_that_is_not_finite_spoils_only_its_spans(device, limit_slope, metric, frame):
    rng, corpus = np.random.default_rng(0), series(1, [6000, 200, 9], frame)
    for row in corpus:
        places = rng.integers(len(row), size=len(row) // 9)
        row.reshape(len(row), -1)[places, 0] = rng.choice([np.nan, np.inf, -np.inf], len(places))
    corpus[0][1000:3500] = corpus[1][0] = np.nan
    check(series(0, [2, 7, 12], frame), corpus, 3, metric, limit_slope=limit_slope)


@pytest.mark.parametrize("metric", ["cosine", "hypot"])
def test_other_metrics(device, metric):
    check(series(0, [4, 20], (3,)), series(1, [9, 50, 400], (3,)), 2, metric)


@pytest.mark.parametrize("count", [1, 70])
def test_long_rows_in_pieces(device, count):
    queries = with_ties(0, np.random.default_rng(0).integers(10, 25, count))
    check(queries, with_ties(1, [4000, 30, 2501]), 3)


def test_a_match_longer_than_many_pieces(device):
    corpus = with_ties(0, [9000, 9000])
    corpus[0][1234:7777] = corpus[1][-5000:] = [20]
    corpus[0][[1233, 7777]] = corpus[1][[-5001, -1]] = 10, 30
    check([np.float32([10, 20, 30]), np.float32([20, 20])], corpus, 2)


@pytest.fixture
def rounds(monkeypatch):
    """List the pieces and the frames that each launch gets."""

    def counted(twin, x, y, with_ends=False):
        sizes.append((len(y), len(y.frames)))
        return original(twin, x, y, with_ends)

    sizes, original = [], matching._search_whole
    monkeypatch.setattr(matching, "_search_whole", counted)
    return sizes


def test_a_planted_query_is_found_in_one_long_row_of_many_pieces(device, rounds):
    (row,) = series(0, [1_000_000])
    found = dr.dtw.search([row[765_432:765_732]], [np.append(row, np.float32(np.nan)), row])
    assert [field.item() for field in found] == [0, 0, 765_432, 765_732]
    assert rounds[0][0] > 100
    assert sum(frames for _, frames in rounds) < 3.2 * len(row)


def test_a_long_silence_takes_linear_work(device, rounds):
    row = np.float32([3, 7, *[0] * 200_000, 9, 3])
    found = dr.dtw.search([[7, 0, 9]], [row])
    assert [field.item() for field in found] == [0, 0, 1, len(row) - 1]
    assert sum(frames for _, frames in rounds) < 8 * len(row)


@pytest.mark.parametrize("tiles", [1, 12])
@pytest.mark.parametrize("limit_slope", [False, True])
def test_a_store_in_tiles_and_small_blocks(
    device, set_tile_count, set_working_bytes, tiles, limit_slope
):
    def stored(rows):
        return dr.from_ragged(dr.Ragged.from_rows(rows), npartitions=3).to_zarr("corpus")

    set_tile_count(tiles)
    set_working_bytes(1000)
    check(
        with_ties(0, [3, 9, 0, 5]),
        with_ties(1, [*range(0, 60, 4), 900]),
        4,
        form=stored,
        limit_slope=limit_slope,
    )


def test_spans_cut_the_matches_out(device):
    queries, corpus = series(0, [5, 12], (2,)), dr.Ragged.from_rows(series(1, [60, 7, 200], (2,)))
    options = {"metric": "cityblock", "root": True}
    distances, *spans = dr.dtw.search(queries, corpus, k=2, normalize=True, **options)
    matches = corpus.spans(*(field.ravel() for field in spans))
    values = dr.dtw.pairs([query for query in queries for _ in range(2)], matches, **options)
    assert_close(distances, values.reshape(2, 2) / np.sqrt([[5], [12]]))


def test_a_query_may_leave_out_its_own_recording(device):
    rows = dr.Ragged.from_rows([[1, 2], [0, 1, 2], [9, 1, 3]], row_attrs={"take": [1, 1, 2]})
    found = dr.dtw.search(rows[:1], rows, k=2, exclude_same="take")
    assert [field.tolist() for field in found] == [[[1, np.inf]], [[2, 3]], [[1, 0]], [[2, 0]]]
