"""Other libraries' DTW rates, in cells a second; None for one that is not installed."""

import numpy as np

import distrag as dr
from benchmarks.measure import cells, check_entries, if_installed, timed


@if_installed
def dtaidistance(x: dr.Ragged, y: dr.Ragged, *, parallel: bool = False) -> float:
    """Time its C distance matrix, which takes only float64."""
    from dtaidistance import dtw, dtw_ndim

    rows = [row.astype(np.float64) for row in (*x, *y)]
    module = dtw_ndim
    if x.shape[-1] == 1:
        module, rows = dtw, [row[:, 0] for row in rows]
    block = (0, len(x)), (len(x), len(rows))
    seconds, roots = timed(
        lambda: module.distance_matrix_fast(rows, block=block, compact=True, parallel=parallel)
    )
    check_entries(np.square(roots).reshape(len(x), len(y)), x, y)
    return cells(x, y) / seconds


@if_installed
def aeon(x: dr.Ragged, y: dr.Ragged) -> float:
    """Time its Numba distance matrix on one core."""
    from aeon.distances import dtw_pairwise_distance

    a, b = ([np.ascontiguousarray(row.T) for row in side] for side in (x, y))
    seconds, matrix = timed(lambda: dtw_pairwise_distance(a, b))
    check_entries(matrix, x, y)
    return cells(x, y) / seconds


@if_installed
def torch_costs(x: dr.Ragged, y: dr.Ragged) -> float:
    """Time ``torch.cdist`` between frames on the GPU: the local costs, with no recurrence."""
    import torch

    a, b = (torch.as_tensor(side.values[: 1 << 15], device="cuda") for side in (x, y))
    seconds, corner = timed(lambda: torch.cdist(a, b)[-1, -1].item())
    np.testing.assert_allclose(corner, (a[-1] - b[-1]).norm().item(), rtol=1e-3)
    torch.cuda.empty_cache()
    return len(a) * len(b) / seconds
