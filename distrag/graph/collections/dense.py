"""The lazy dense array, and its conversion from a Dask array."""

from __future__ import annotations

import copy
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike, NDArray

from distrag.arrays import Dense, Schema, empty_chunk
from distrag.arrays.methods import DenseMethods
from distrag.graph.collections.base import Collection
from distrag.graph.plans.base import Sizes
from distrag.graph.plans.recipes import FromRecipes
from distrag.graph.plans.results import provenance_of
from distrag.graph.runtime.calls import External


class DenseCollection(
    Collection[NDArray[Any]], DenseMethods["DenseCollection", da.Array], kind="dense"
):
    """A lazy array, partitioned by rows, such as one result for each row of another collection.

    ``x[i]`` gives a ``Delayed`` of that row.
    """

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.compute(), dtype)


def from_dask_array(array: da.Array, rows: NDArray[np.int64] | None = None) -> DenseCollection:
    """Convert a Dask array. `rows` gives the rows in each partition; by default, in each block.

    If the sizes of the blocks are unknown, they are computed now.
    """
    if np.isnan(array.shape).any():
        array = copy.copy(array).compute_chunk_sizes()
    rows = np.array(array.chunks[0], np.int64) if rows is None else rows
    if len(array) != rows.sum():
        raise ValueError(
            f"Expected operands with equally many rows, got {rows.sum()} and {len(array)}."
        )
    schema = Schema(array.dtype, 0, array.shape[1:])
    recipes: list[tuple[Any, ...]] = [(empty_chunk, schema)] * len(rows)
    if array.size:
        array = array.rechunk((tuple(rows[rows > 0].tolist()), *array.shape[1:]))
    for block, index in enumerate(np.flatnonzero(rows)):
        key, shape = (array.name, block, *[0] * (array.ndim - 1)), (rows[index], *array.shape[1:])
        values = External(key, array.dask) if array.size else np.empty(shape, schema.dtype)
        recipes[index] = Dense, values
    sizes, inputs = Sizes.exactly(rows[:, None]), [provenance_of(array)]
    return DenseCollection(FromRecipes("dask-array", rows, schema, sizes, recipes, inputs=inputs))
