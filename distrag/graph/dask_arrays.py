"""Make a `DenseCollection` of a Dask array."""

from __future__ import annotations

import copy
from typing import Any

import dask.array as da
import numpy as np

from distrag.arrays import Dense
from distrag.graph.plan import InMemory
from distrag.graph.sources import from_dask_blocks


def from_dask_array(array: da.Array) -> Any:
    """Make a partition of each block of rows. If their sizes are unknown, they are computed."""
    if np.isnan(array.shape).any():
        array = copy.copy(array).compute_chunk_sizes()
    cuts = [Dense(np.empty((rows, 0))) for rows in array.chunks[0]]
    return from_dask_blocks(array, InMemory("blocks", (array.name, array.chunks[0]), cuts))
