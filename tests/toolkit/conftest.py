import itertools

import numpy as np
import pytest

import distrag as dr
from distrag.kernels import spans


@pytest.fixture
def long_spans(monkeypatch):
    """Make each warp take many steps, as it does in a large job."""
    monkeypatch.setattr(spans, "_ENOUGH_WARPS", 1)


@pytest.fixture(params=["memory", "store", "filtered"])
def form(request, device):
    """Return a function that gives rows one of three forms. Each call cuts them differently."""
    rng, numbers = np.random.default_rng(0), itertools.count()

    def convert(rows):
        if request.param == "memory":
            return rows.to(device)
        cuts = [0, 0, *sorted(rng.integers(0, len(rows) + 1, 3)), len(rows)]
        x = dr.from_ragged(rows, divisions=cuts)
        if request.param == "store":
            return x.to_zarr(f"{next(numbers)}.zarr")
        twice = dr.concatenate([x.with_row_attrs(kept=[is_kept] * len(x)) for is_kept in (1, 0)])
        mask = twice.map_partitions(lambda part: part.row_attrs["kept"] > 0, same_rows=True)
        return twice[mask].with_row_attrs(kept=None)

    convert.is_lazy = request.param != "memory"
    return convert
