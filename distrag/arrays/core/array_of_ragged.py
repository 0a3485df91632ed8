"""`ArrayOfRagged`, a view of several ragged arrays, and `join`, which concatenates chunks.

The arrays are called *sources*. Their *meta row splits*, a term from k2, say where the items of
each source would start on each axis if the sources were concatenated. For the sources ``[[1, 2, 3],
[]]`` and ``[[4, 5]]``:

    axis 0, rows      [0, 2, 3]
    axis 1, values    [0, 3, 5]
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs import text
from distrag.arrays.core.attrs.metadata import NO_METADATA, joined_metadata
from distrag.arrays.core.chunk import Chunk, RowAttrs, assemble, assemble_as
from distrag.arrays.core.shape import ONLY_RAGGED_AXES, RaggedShape
from distrag.arrays.core.validation import axis_between
from distrag.device import Device, device_of, namespace, using_device_of
from distrag.kernels.gather import Table, splits_to_ids

AnyChunk = TypeVar("AnyChunk", bound=Chunk)


class ArrayOfRagged:
    """A view of several `Ragged` arrays, or of several `RaggedShape`, called its sources.

    The sources must have the same axes, dtype and device. No values are copied. On a GPU the view
    holds tables of the sources' addresses, so `stack` and `concatenate` take the same few kernel
    launches for any number of sources.

    Examples
    --------
    >>> from distrag import Ragged
    >>> a = ArrayOfRagged([Ragged.from_nested([[1, 2], []]), Ragged.from_nested([[3]])])
    >>> a.meta_row_splits(1).tolist(), a.meta_row_ids(1).tolist()
    ([0, 2, 3], [0, 0, 1])
    """

    def __init__(self, sources: Iterable[Chunk] | Iterable[RaggedShape]) -> None:
        # There may be many thousands of sources, so avoid a Python call for each.
        self._sources: tuple[Any, ...] = tuple(sources)
        types = set(map(type, self._sources))
        self._has_values = _are_chunks(self._sources, types)
        self._shapes: Sequence[RaggedShape] = self._sources
        if self._has_values:
            self._shapes = [source._shape for source in self._sources]
            arrays = [source._values for source in self._sources]
        else:
            arrays = [shape.layers[0] for shape in self._shapes]
        sizes = [shape.sizes for shape in self._shapes]
        # Comparing schemas is slow. Table does so only if the values differ in dtype, dense axes or
        # device, which is enough for sources of one class and depth that hold nothing but values.
        has_more_arrays = self._has_values and len(self._sources[0]._item_arrays) > 1
        if has_more_arrays or len(types) > 1 or len(set(map(len, sizes))) > 1:
            self._require_alike()
        self._metadata = self._sources[0]._metadata if self._has_values else NO_METADATA
        if self._has_values and len({source._metadata for source in self._sources}) > 1:
            self._require_alike()
            named = {f"source {index}": s._metadata for index, s in enumerate(self._sources)}
            self._metadata = joined_metadata(named)
        self._first_array, self._values = arrays[0], Table(arrays, self._require_alike)
        self._layers = [
            Table([shape.layers[i] for shape in self._shapes]) for i in range(len(sizes[0]) - 1)
        ]
        self._host_offsets = meta_row_splits(sizes)
        self._sizes: tuple[int, ...] = tuple(self._host_offsets[:, -1].tolist())
        self._offsets = self._copy_to_device(self._host_offsets)

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: int) -> Any:
        return self._sources[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sources)

    def __repr__(self) -> str:
        return f"<ArrayOfRagged of {len(self)} sources, sizes={self._sizes}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._sources,)  # the tables of addresses must be built anew

    @property
    def device(self) -> Device:
        """Where the sources are: ``"cpu"`` or ``"cuda"``."""
        return device_of(self._first_array)

    @property
    def values(self) -> list[NDArray[Any]]:
        """The values of each source."""
        return [source.values for source in self._sources]

    def row_splits(self, axis: int = 1) -> list[NDArray[Any]]:
        """Return the row splits of `axis` in each source. Each array starts at 0."""
        return [shape.row_splits(axis) for shape in self._shapes]

    def row_ids(self, axis: int = 1) -> list[NDArray[Any]]:
        """Return the row ids of `axis` in each source, counted within that source."""
        return [shape.row_ids(axis) for shape in self._shapes]

    def tot_size(self, axis: int) -> int:
        """Return the number of items on `axis`, over all sources."""
        return self._sizes[self._checked_axis(axis)]

    def meta_row_splits(self, axis: int | None = None) -> NDArray[Any]:
        """Return where each source's items on `axis` would start if the sources were joined.

        The last entry is the total. Without `axis`, return a table of the shape ``(axes, sources +
        1)``, with these offsets for the rows and for each ragged axis.
        """
        axes = slice(None) if axis is None else self._checked_axis(axis)
        return self._copy_to_device(self._host_offsets[axes])

    def meta_row_ids(self, axis: int) -> NDArray[Any]:
        """Return, for each item on `axis` of the joined sources, the number of its source."""
        splits = self._offsets[self._checked_axis(axis)]
        return splits_to_ids(splits, self.tot_size(axis))  # type: ignore[no-any-return]

    def offsets(self) -> NDArray[Any]:
        """Return the table of `meta_row_splits`, below a first row of ``0, 1, ..., sources``."""
        return self._copy_to_device(np.vstack([np.arange(len(self) + 1), self._host_offsets]))

    def _joined(self, row_attrs: RowAttrs) -> Chunk:
        """Copy the rows of all sources into one chunk. See `as_chunk` for what shapes give."""
        offsets, sizes, first = self._offsets, self._sizes, self._sources[0]
        # The values come first, so that the GPU copies them while the host prepares the rest.
        items = [self._values.concatenate(offsets[-1], sizes[-1])] if self._has_values else []
        layers = [
            table.join_splits(offsets[axis], offsets[axis + 1], sizes[axis])
            for axis, table in enumerate(self._layers)
        ]
        if not self._has_values:
            return as_chunk(RaggedShape._unchecked(layers, sizes[-1]))
        for index in range(1, len(first._item_arrays)):
            table = Table([source._item_arrays[index] for source in self._sources])
            items.append(table.concatenate(offsets[-1], sizes[-1]))
        return assemble_as(first.schema, items, layers, row_attrs)._with_metadata(self._metadata)

    def _joined_attrs(self) -> RowAttrs:
        """Concatenate the sources' row attributes, which must agree in names and types."""
        attrs = [source._row_attrs for source in self._sources] if self._has_values else []
        if not any(attrs):
            return {}
        schemas = [source.schema for source in self._sources]
        for index, schema in enumerate(schemas):
            schemas[0].require(schema, here="source 0", there=f"source {index}")
        return {name: text.concatenate([each[name] for each in attrs]) for name in attrs[0]}

    def _require_alike(self) -> None:
        """Raise a ValueError if sources differ in axes, dtype or device."""
        chunks = [as_chunk(source) for source in self._sources]
        first = chunks[0].schema.without_attrs()
        for index, chunk in enumerate(chunks):
            first.require(chunk.schema.without_attrs(), here="source 0", there=f"source {index}")
            if chunk.device != chunks[0].device:
                raise ValueError(
                    f"Expected the device of source 0, {chunks[0].device}, but source {index} is "
                    f"on {chunk.device}. Move it with to('{chunks[0].device}')."
                )

    def _checked_axis(self, axis: int) -> int:
        return axis_between(axis, 0, len(self._layers), ONLY_RAGGED_AXES)

    def _copy_to_device(self, table: NDArray[np.int64]) -> NDArray[Any]:
        """Return a copy of a host array on the sources' device."""
        with using_device_of(self._first_array):
            return namespace(self._first_array).array(table)  # type: ignore[no-any-return]


def meta_row_splits(sizes: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """Return the running sums of ``sizes[source][axis]``, in the shape ``(axes, sources + 1)``.

    The sizes ``[(2, 3), (1, 2)]`` give ``[[0, 2, 3], [0, 3, 5]]``.
    """
    flat = np.fromiter(itertools.chain.from_iterable(sizes), np.int64, len(sizes) * len(sizes[0]))
    table = np.zeros((len(sizes[0]), len(sizes) + 1), np.int64)
    np.cumsum(flat.reshape(len(sizes), -1).T, axis=1, out=table[:, 1:])
    return table


def join(chunks: Sequence[AnyChunk]) -> AnyChunk:
    """Return one chunk with a copy of the rows and row attributes of all `chunks`, in order.

    Raise a ValueError if their schemas or devices differ. Column attributes are the first chunk's.
    """
    sources = ArrayOfRagged(chunks)
    return sources._joined(sources._joined_attrs())  # type: ignore[return-value]


def _are_chunks(sources: Sequence[Any], types: set[type]) -> bool:
    """Return True for chunks and False for shapes. Raise for a mixture, or anything else."""
    if not sources:
        raise ValueError("Expected at least one source, got none.")
    kind = RaggedShape if isinstance(sources[0], RaggedShape) else Chunk
    if not all(issubclass(given, kind) for given in types):
        index, wrong = next((i, s) for i, s in enumerate(sources) if not isinstance(s, kind))
        raise TypeError(
            "Expected sources that are all Ragged or all RaggedShape, but source "
            f"{index} is {type(wrong).__name__}."
        )
    return kind is Chunk


def as_chunk(source: Chunk | RaggedShape) -> Chunk:
    """Return a chunk unchanged, or a chunk with the structure of a shape.

    That chunk's values have zero channels, and so take no memory. Code for chunks then works on
    shapes.
    """
    if isinstance(source, Chunk):
        return source
    with using_device_of(source.layers[0]):
        values = namespace(source.layers[0]).empty((source.sizes[-1], 0), bool)
    return assemble(values, source.layers, {})
