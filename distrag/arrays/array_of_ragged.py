"""Several ragged arrays seen as one, through the table of their offsets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.chunk import Chunk
from distrag.arrays.ragged import Ragged
from distrag.arrays.shape import RaggedShape, check_axis, splits_to_ids
from distrag.device import Array, namespace, using_device_of

AnyChunk = TypeVar("AnyChunk", bound=Chunk)


class ArrayOfRagged:
    """A view of ragged arrays with the same axes, type and device. Nothing is copied.

    Examples
    --------
    >>> a = ArrayOfRagged([Ragged.from_nested([[1, 2], []]), Ragged.from_nested([[3]])])
    >>> a.meta_row_splits(1).tolist(), a.meta_row_ids(1).tolist()
    ([0, 2, 3], [0, 0, 1])
    """

    def __init__(self, sources: Iterable[Ragged]) -> None:
        self._sources = tuple(sources)
        for index, source in enumerate(self._sources):
            if not isinstance(source, Ragged):
                raise TypeError(
                    f"Expected Ragged sources, but source {index} is {type(source).__name__}."
                )
        _require_alike(self._sources, attrs_too=False)
        self._table = meta_row_splits([source.ragged_shape.sizes for source in self._sources])

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: int) -> Ragged:
        return self._sources[index]

    def __iter__(self) -> Iterator[Ragged]:
        return iter(self._sources)

    def __repr__(self) -> str:
        return f"<ArrayOfRagged of {len(self)} sources, sizes={tuple(self._table[:, -1].tolist())}>"

    def tot_size(self, axis: int) -> int:
        """Return the number of items on `axis`, over all sources."""
        return int(self._table[self._check(axis), -1])

    def meta_row_splits(self, axis: int | None = None) -> Array:
        """Return where each source starts on `axis`, and where the last one ends.

        With no axis, return the whole table: axes by sources + 1.
        """
        return self._beside_sources(self._table if axis is None else self._table[self._check(axis)])

    def meta_row_ids(self, axis: int) -> Array:
        """Return, for each item on `axis`, the source that it is in."""
        return splits_to_ids(self.meta_row_splits(axis), self.tot_size(axis))

    def offsets(self) -> Array:
        """Return the meta row splits of every axis, under a first row that counts the sources."""
        return self._beside_sources(np.vstack([np.arange(len(self) + 1), self._table]))

    def _check(self, axis: int) -> int:
        return check_axis(axis, 0, len(self._table) - 1)

    def _beside_sources(self, table: NDArray[np.int64]) -> Array:
        with using_device_of(self._sources[0].values):
            return namespace(self._sources[0].values).array(table)


def meta_row_splits(sizes: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """Turn each source's size on each axis into offsets: axes by sources + 1."""
    return np.pad(np.cumsum(np.array(sizes, np.int64).T, axis=1), ((0, 0), (1, 0)))


def join(chunks: Sequence[AnyChunk]) -> AnyChunk:
    """Copy the rows of all chunks into one."""
    _require_alike(chunks, attrs_too=True)
    first, xp = chunks[0], namespace(chunks[0].values)
    offsets = meta_row_splits([chunk.ragged_shape.sizes for chunk in chunks])
    with using_device_of(first.values):
        values = xp.concatenate([chunk.values for chunk in chunks])
        layers = []
        for axis in range(1, len(offsets)):
            ends = [
                chunk.ragged_shape.row_splits(axis)[1:] + offset
                for chunk, offset in zip(chunks, offsets[axis, :-1].tolist(), strict=True)
            ]
            layers.append(xp.concatenate([xp.zeros(1, np.int64), *ends]))
    attrs = {
        name: np.concatenate([chunk.row_attrs[name] for chunk in chunks])
        for name in first.row_attrs
    }
    return first._unchecked(values, RaggedShape._unchecked(layers, len(values)), attrs)


def _require_alike(chunks: Sequence[Chunk], *, attrs_too: bool) -> None:
    if not chunks:
        raise ValueError("Expected at least one source, got none.")
    schemas = [chunk.schema if attrs_too else chunk.schema.without_attrs() for chunk in chunks]
    for index, chunk in enumerate(chunks):
        schemas[0].require(schemas[index], here="source 0", there=f"source {index}")
        if chunk.device != chunks[0].device:
            raise ValueError(
                f"Expected the device of source 0, {chunks[0].device}, but source {index} is on "
                f"{chunk.device}. Move it with to('{chunks[0].device}')."
            )
