"""k-means over frames and dense rows, against scikit-learn; and run lengths."""

import itertools
import pickle

import dask
import numpy as np
import pytest
import scipy.spatial

import distrag as dr
from distrag.device import to_device, to_host

cluster = pytest.importorskip("sklearn.cluster")


def blobs(offset=0.0, spread=1.0):
    rng = np.random.default_rng(0)
    means = rng.normal(offset, 4, (6, 5))
    frames = means[rng.integers(0, 6, 600)] + rng.normal(0, spread, (600, 5))
    return dr.Ragged(frames.astype("float32"), [0, 0, 1, 200, 200, 450, 600]), means


def nearest(frames, centres):
    return scipy.spatial.distance.cdist(frames, centres).argmin(axis=1)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_each_iteration_is_lloyds(form, offset, set_working_bytes):
    set_working_bytes(4000)
    r, _ = blobs(offset, spread=3)
    x, init, seen = form(r.with_metadata(frame_shift=0.02)), r.values[:6], []
    model = dr.kmeans(x, 6, init=init, max_iter=3, tol=0, progress=lambda *a: seen.append(a))
    theirs = cluster.KMeans(6, init=init.astype(float), max_iter=3, tol=0).fit(
        r.values.astype(float)
    )
    np.testing.assert_allclose(model.centres, theirs.cluster_centers_, rtol=1e-6, atol=1e-5)
    assert model.inertia == pytest.approx(theirs.inertia_ / 600, rel=1e-4)
    assert [number for number, _ in seen] == [1, 2, model.iterations]
    (labels,) = dask.compute(pickle.loads(pickle.dumps(model)).predict(x))
    assert labels.lengths().tolist() == r.lengths().tolist()
    assert (labels.dtype, labels.metadata) == (np.int32, {"frame_shift": 0.02})
    assert labels.values.tolist() == nearest(r.values, model.centres).tolist()


def test_seeding_finds_the_blobs_whatever_the_partitions(form):
    r, means = blobs(spread=0.2)
    model = dr.kmeans(form(r), 6, seed=1)
    assert sorted(nearest(means, model.centres)) == list(range(6))
    np.testing.assert_allclose(model.centres[nearest(means, model.centres)], means, atol=0.1)
    np.testing.assert_allclose(model.centres, dr.kmeans(r, 6, seed=1).centres, rtol=1e-5)


def test_dense_rows_are_frames(device):
    r, _ = blobs()
    expected = dr.kmeans(r, 4)
    lazy = dr.from_ragged(r, npartitions=3).remove_axis(0)
    for x in to_device(r.values, device), lazy:
        np.testing.assert_allclose(dr.kmeans(x, 4).centres, expected.centres, rtol=1e-5)
        (labels,) = dask.compute(dr.KMeans(expected.centres).predict(x))
        assert to_host(labels).tolist() == nearest(r.values, expected.centres).tolist()


@pytest.mark.parametrize("dtype", ["float16", "int16", "float64"])
def test_frames_without_channels(device, dtype):
    x = dr.Ragged.from_rows([[0, 1, 9], [10]], dtype=dtype).to(device)
    model = dr.kmeans(x, 2)
    assert sorted(model.centres.tolist()) == [[0.5], [9.5]]
    assert model.predict(x).run_lengths().counts.tolist() == [[2, 1], [1]]


def test_frames_that_are_not_finite_take_no_part(form):
    x = form(dr.Ragged.from_rows([[[0.0], [np.nan], [1.0]], [[np.inf], [9.0]]]))
    with pytest.warns(RuntimeWarning, match="2 of 5 frames took no part"):
        model = dr.kmeans(x, 3, init=[[0], [8], [99]])
    assert model.centres.tolist() == [[0.5], [9], [99]]
    assert dask.compute(model.predict(x))[0].tolist() == [[0, 3, 0], [3, 1]]
    with pytest.raises(ValueError, match="4 or more frames, all finite, got 3"):
        dr.kmeans(x, 4)


def test_an_overflow_is_an_error(device):
    x = np.array([[0], [1], [3e30]], "float32")
    with pytest.raises(ValueError, match="float64"):
        dr.kmeans(x, 1, init=[[0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: dr.kmeans(r, 601), "no more clusters than the 600 frames"),
        (lambda r: dr.kmeans(r, 2, init=np.ones((3, 5))), "n_clusters=2 rows"),
        (lambda r: dr.KMeans(np.ones((3, 4))).predict(r), "the 5 channels"),
        (lambda r: dr.kmeans(r.to_padded(), 2), "from_padded"),
        (lambda r: dr.kmeans(dr.CSR.from_dense(r.values), 2), "sparse"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(blobs()[0])


@pytest.mark.parametrize("frame", [(), (2,)])
def test_run_lengths(form, frame):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 2, (n, *frame)) for n in (0, 9, 1, 1, 0, 1, 40, 0)]
    x = form(dr.Ragged.from_rows(rows).with_metadata(frame_shift=0.02, corpus="c"))
    values, counts = dask.compute(*x.run_lengths())
    assert values.metadata == counts.metadata == {"corpus": "c"}
    runs = [[(item, len(list(run))) for item, run in itertools.groupby(r.tolist())] for r in rows]
    assert values.tolist() == [[item for item, _ in row] for row in runs]
    assert counts.tolist() == [[count for _, count in row] for row in runs]


def test_runs_end_with_the_innermost_lists(device):
    values, counts = dr.Ragged.from_nested([[[1, 1], [1]], [[]]]).to(device).run_lengths()
    assert (values.tolist(), counts.tolist()) == ([[[1], [1]], [[]]], [[[2], [1]], [[]]])
