import itertools

import dask
import numpy as np
import pytest

import distrag as dr
from tests.sparse.matrices import labelled


@pytest.fixture(autouse=True)
def scratch(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    with dask.config.set({"distrag.scratch": folder}):
        yield folder


@pytest.fixture(params=["memory", "store", "filtered"])
def form(request, device):
    """Return a function that gives a SciPy matrix one of three forms, with empty partitions."""
    rng, numbers = np.random.default_rng(0), itertools.count()

    def convert(source):
        m = labelled(source)
        if request.param == "memory":
            return m.to(device)
        m = dr.from_csr(m, divisions=[0, 0, *sorted(rng.integers(0, len(m) + 1, 2)), len(m)])
        if request.param == "store":
            return m.to_zarr(f"{next(numbers)}.zarr")
        twice = dr.concatenate([m.with_row_attrs(kept=np.full(len(m), k)) for k in (1, 0)])
        mask = twice.map_partitions(lambda part: part.row_attrs["kept"] > 0, same_rows=True)
        return twice[mask].with_row_attrs(kept=None)

    convert.is_lazy = request.param != "memory"
    return convert
