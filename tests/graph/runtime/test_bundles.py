"""Jobs of many partitions, of which a task takes several."""

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.graph.runtime import lowering

COUNT = 37
VALUES = np.random.default_rng(0).standard_normal((COUNT, 3))


@pytest.fixture
def x(device, monkeypatch):
    monkeypatch.setattr(lowering, "_MIN_BUNDLES_PER_THREAD", 1)
    rows = dr.Ragged.from_rows(VALUES, row_attrs={"n": np.arange(COUNT)})
    return dr.from_ragged(rows, npartitions=COUNT).to_zarr("x.zarr")


def counted(job, threads=2):
    """Return a job's result, and its number of tasks."""
    sizes = []

    def get(graph, keys):
        sizes.append(len(graph))
        return dask.get(dict(graph), keys)

    with dask.config.set(scheduler=get, num_workers=threads):
        return job(), sum(sizes)


def test_bundles_give_the_same_results_from_fewer_tasks(x):
    kept = VALUES[:, 0] > 0
    for job, expected in [
        (lambda: (x * 2).var().compute(), 4 * VALUES.var()),
        (lambda: x.max(axis=1).compute(), VALUES.max(axis=1)),
        (lambda: x[x[:, 0] > 0].row_attrs["n"], np.flatnonzero(kept)),
        (lambda: len(x[x[:, 0] > 0].resolve_sizes()), kept.sum()),
    ]:
        (bundled, few), (plain, many) = counted(job), counted(job, threads=3)
        np.testing.assert_allclose(bundled, expected)
        np.testing.assert_array_equal(bundled, plain)
        assert few <= 5 < COUNT <= many


def test_large_results_and_users_functions_are_not_bundled(x):
    with dask.config.set({"distrag.partition-size": 100}):
        assert counted(x.compute)[1] == COUNT
    assert counted(x.map_partitions(lambda part: part * 2).max().compute)[1] > COUNT
    assert counted(x.persist().max().compute)[1] > COUNT


def test_an_error_in_a_bundle_names_its_row(x):
    with pytest.raises(IndexError, match="row 20"):
        counted(x[:, : np.where(np.arange(COUNT) == 20, 0, 3)][:, 0].compute)
