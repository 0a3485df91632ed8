import dask
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import distrag as dr
from distrag.device import placement, to_host
from distrag.graph.runtime import config
from tests import oracles
from tests.samples import assert_close, series

pytestmark = pytest.mark.filterwarnings("ignore:.*rows took no part")


def shapes(count, frame=()):
    """Return noisy ramps, bumps and waves of unequal lengths, and which is which."""
    rng, kinds = np.random.default_rng(0), np.arange(count) % 3
    curves = [lambda t: 4 * t, lambda t: 4 * np.sin(np.pi * t), lambda t: 2 * np.sin(12 * t)]
    rows = [curves[kind](np.linspace(0, 1, rng.integers(20, 40))) for kind in kinds]
    return [(row + rng.normal(0, 0.1, (*frame, len(row)))).T for row in rows], kinds


@pytest.mark.parametrize("window", [None, 2])
def test_a_step_of_dba_averages_along_the_paths(device, set_working_bytes, window):
    set_working_bytes(1000)
    rows, (init,) = series(0, [5, 9, 14, 3, 8], (2,), "float64"), series(1, [7], (2,), "float64")
    met = [[] for _ in init]
    for row in rows:
        for i, j in oracles.path(init, row, window=window):
            met[i].append(row[j])
    x = dr.Ragged.from_rows([*rows, [], np.full((4, 2), np.nan)])
    for form in (x.to(device), dr.from_ragged(x, divisions=[0, 0, 2, 7])):
        centre = dr.dtw.barycenter(form, init=init, max_iter=1, window=window)
        assert_close(centre, [np.mean(frames, axis=0) for frames in met])


@pytest.mark.parametrize("frame", [(), (2,)])
def test_kmeans_finds_the_shapes_in_any_partitions(device, frame):
    (rows, kinds), history = shapes(60, frame), []
    x = dr.Ragged.from_rows([*rows, [], np.full((4, *frame), np.inf)])
    found = dr.dtw.kmeans(x.to(device), 3, seed=1, progress=lambda *step: history.append(step))
    labels = to_host(found.labels)
    assert adjusted_rand_score(labels[:60], kinds) == 1
    assert labels[60:].tolist() == [3, 3]
    numbers, inertias = zip(*history, strict=True)
    assert numbers == tuple(range(1, found.iterations + 1))
    assert np.all(np.diff([*inertias, found.inertia]) < 1e-12)
    assert found.inertia == pytest.approx(oracles.cdist(rows, list(found.centres)).min(1).mean())

    lazy = dr.dtw.kmeans(dr.from_ragged(x, npartitions=4).to_zarr("x"), 3, seed=1)
    assert lazy.labels.compute().tolist() == labels.tolist()
    assert_close(lazy.centres.values, found.centres.values, atol=1e-9)


@pytest.mark.parametrize(("dtype", "power"), [("f4", -17), ("f4", 40), ("f8", -200), ("f8", 200)])
def test_the_scale_of_the_values_changes_nothing(device, dtype, power):
    x = dr.Ragged.from_rows(series(0, [20] * 80, dtype=dtype)).cumsum()
    plain, scaled = dr.dtw.kmeans(x, 6), dr.dtw.kmeans(x * 2.0**power, 6)
    assert scaled.iterations == plain.iterations > 5
    assert scaled.labels.tolist() == plain.labels.tolist()
    assert_close(scaled.centres.values / 2.0**power, plain.centres.values, atol=1e-12)
    assert_close(dr.dtw.barycenter(x * 2.0**power) / 2.0**power, dr.dtw.barycenter(x), atol=1e-12)


def test_a_client_needs_no_gpu_when_the_workers_have_one(monkeypatch):
    x = dr.from_ragged(dr.Ragged.from_rows(shapes(30)[0]), npartitions=2)

    def results():
        return dr.dtw.kmeans(x, 3).labels.compute().tolist(), dr.dtw.barycenter(x).tolist()

    with dask.config.set({"distrag.device": "cpu"}):
        expected = results()
    # Inside tasks, and only there, the CPU stands in for a GPU.
    task_device = config.task_device
    monkeypatch.setattr(config, "task_device", lambda *_: task_device("cpu"))
    monkeypatch.setattr(placement, "gpu_problem", lambda: "this client has none")
    with dask.config.set({"distrag.device": "cuda"}):
        assert results() == expected
        with pytest.raises(RuntimeError, match="this client has none"):
            dr.dtw.cdist([[1.0]])


def test_a_barycentre_starts_from_a_medoid_and_reports(device, capsys):
    rows = shapes(30)[0][::3]
    centre = dr.dtw.barycenter(rows, progress=True)
    assert oracles.cdist([centre], rows).sum() < oracles.cdist(rows, rows).sum(axis=1).min()
    assert "iteration 2, inertia" in capsys.readouterr().err


def test_equal_rows_and_a_centre_that_no_row_wants(device):
    assert dr.dtw.kmeans([[1, 2]] * 4, 4).labels.tolist() == [0] * 4
    assert sorted(dr.dtw.kmeans([[]] * 3000 + [[1], [5]], 2).labels[-3:].tolist()) == [0, 1, 2]
    found = dr.dtw.kmeans([[1, 2], [3, 4]], 2, init=[[0, 0], [99]])
    assert found.centres.tolist() == [[2, 3], [99]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dr.dtw.kmeans(x, 4), "no more clusters than the 3 rows, got n_clusters=4"),
        (lambda x: dr.dtw.kmeans(x, 3), "3 or more rows that have frames"),
        (lambda x: dr.dtw.kmeans(x, 0), "at least 1"),
        (lambda x: dr.dtw.kmeans(x, 2, init=[[1]]), "init to have n_clusters=2"),
        (lambda x: dr.dtw.kmeans(x, 1, window=-1), "window"),
        (lambda x: dr.dtw.barycenter(x, init=[np.nan]), "all finite"),
        (lambda x: dr.dtw.barycenter(x, init=[[1, 2]]), "channels"),
        (lambda x: dr.dtw.barycenter(x[2:], init=[1]), "finite distance"),
        (lambda x: dr.dtw.barycenter(x[:0]), "1 or more rows"),
    ],
)
@pytest.mark.parametrize(
    "form", [dr.Ragged.from_rows, lambda x: dr.from_ragged(dr.Ragged.from_rows(x))]
)
def test_bad_input_is_refused(form, call, message):
    with pytest.raises(ValueError, match=message):
        call(form([[1.0, 2.0], [3.0], []]))


def test_rows_that_take_no_part_are_counted_in_a_warning(device):
    with pytest.warns(RuntimeWarning, match="1 of 2 rows took no part"):
        assert dr.dtw.barycenter([[1, 2, 3], [7, np.nan, 8]]).tolist() == [1, 2, 3]


def test_a_path_too_large_is_refused_before_any_value(device):
    row = np.zeros(3_000_000, np.float32)
    with pytest.raises(MemoryError, match="window"):
        dr.dtw.barycenter([row], init=row)
