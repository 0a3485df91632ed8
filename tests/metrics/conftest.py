import itertools

import numpy as np
import pytest
import scipy.sparse

import distrag as dr
from distrag.device import to_device


@pytest.fixture(params=["memory", "blocks", "tiles", "store"])
def form(request, device, set_tile_count, set_working_bytes):
    """Return a function that puts ragged, dense or sparse rows in memory, or in random parts."""
    if request.param != "memory":
        set_working_bytes(6000)
        set_tile_count(7)
    rng, numbers = np.random.default_rng(0), itertools.count()

    def convert(rows, **attrs):
        if scipy.sparse.issparse(rows):
            rows = dr.CSR.from_scipy(rows)
        is_dense = isinstance(rows, np.ndarray)
        if request.param in ("memory", "blocks") and not (is_dense and attrs):
            return to_device(rows, device) if is_dense else rows.with_row_attrs(**attrs).to(device)
        divisions = [0, 0, *sorted(rng.integers(0, len(rows) + 1, 2)), len(rows)]
        if is_dense:
            whole = dr.Ragged.from_padded(rows, np.full(len(rows), rows.shape[1]))
            lazy = dr.from_ragged(whole, divisions=divisions).to_padded(rows.shape[1])
        else:
            lazy = (dr.from_csr if isinstance(rows, dr.CSR) else dr.from_ragged)(
                rows, divisions=divisions
            )
        lazy = lazy.with_row_attrs(**attrs)
        return lazy.to_zarr(f"{next(numbers)}.zarr") if request.param == "store" else lazy

    return convert
