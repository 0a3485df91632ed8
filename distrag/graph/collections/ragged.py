"""The lazy ragged array."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense, Packed, Ragged
from distrag.arrays.core import packed
from distrag.arrays.core.array_of_ragged import meta_row_splits
from distrag.arrays.core.shape import ONLY_RAGGED_AXES
from distrag.arrays.core.validation import axis_between, checked_axis, one_of
from distrag.arrays.methods import RaggedMethods
from distrag.arrays.steps import Effect, Step, padding
from distrag.device import to_host
from distrag.graph.collections.base import Collection
from distrag.graph.collections.dense import DenseCollection, from_dask_array
from distrag.graph.collections.protocol import collection_of
from distrag.graph.plans.results import to_delayed
from distrag.graph.plans.selection import VALUES_ONLY
from distrag.graph.shuffle import ragged_transpose


class RaggedCollection(Collection[Ragged], RaggedMethods[DenseCollection, da.Array], kind="ragged"):
    """A lazy `Ragged`. Readers, `from_ragged`, `from_map` and `from_zarr` make one.

    ``x[i]`` gives a ``Delayed`` of that row, and ``x[i : i + 1]`` a collection.
    """

    @classmethod
    def from_padded(
        cls,
        padded: DenseCollection | da.Array,
        lengths: Any = None,
        *,
        side: str = "right",
        channels_first: bool | None = None,
    ) -> RaggedCollection:
        """Drop the padding from a lazy array. The options are those of `Ragged.from_padded`."""
        dense = from_dask_array(padded) if isinstance(padded, da.Array) else padded
        if not isinstance(dense, DenseCollection):
            raise TypeError(
                f"Expected a DenseCollection or a Dask array, got {padded!r:.200}. For an array "
                "in memory, use Ragged.from_padded."
            )
        if not (lengths is None or isinstance(lengths, Collection)):
            lengths = Dense(lengths)
        options = {"side": one_of(padding.SIDES, side, "side"), "channels_first": channels_first}
        rows: RaggedCollection = dense._apply(
            Effect.ROWWISE, padding.from_padded, lengths, **options
        )
        return rows

    def meta_row_splits(self, axis: int | None = None) -> NDArray[np.int64]:
        """Return where each partition starts on `axis`, and where the last one ends.

        With no axis, return the whole table: axes by partitions + 1. Unknown sizes are measured.
        """
        if axis is not None:
            axis = checked_axis(axis, self.ndim)
            axis_between(axis, 0, self._schema.ragged_axes, ONLY_RAGGED_AXES)
        return meta_row_splits(self._plan.size_table.tolist())[... if axis is None else axis]

    def tot_size(self, axis: int) -> int:
        """Return the number of items on `axis`, over all rows. Unknown sizes are measured."""
        return int(self.meta_row_splits(checked_axis(axis, self.ndim))[-1])

    def max_size(self, axis: int = 1) -> da.Array:
        """Return the length of the longest list along `axis`, as a Dask array."""
        return self.lengths(axis).max(initial=0)

    def to_packed(self) -> list[Delayed]:
        """Return each partition as a batch of time-major sequences on the host."""
        packed.pack(self._meta)  # This raises now if rows of this shape cannot be packed.
        return to_delayed(self._plan.each("packed", _packed, VALUES_ONLY), self._plan.provenance)

    def _transposed(self, step: Step) -> Any:
        width = int(self.max_size().compute())
        return collection_of(ragged_transpose.transpose(self._plan, width, **step.options))


def _packed(chunk: Chunk) -> Packed:
    return Packed(*map(to_host, packed.pack(chunk)))
