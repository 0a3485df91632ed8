"""Several ragged arrays seen as one, through the table of their offsets."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.chunk import Chunk, assemble
from distrag.arrays.core.csr_chunk import SparseChunk, assemble_sparse
from distrag.arrays.core.shape import ONLY_RAGGED_AXES, RaggedShape
from distrag.arrays.core.validation import axis_between
from distrag.device import Array, device_of, namespace, to_device, using_device_of
from distrag.kernels.csr import Matrix
from distrag.kernels.gather import Table, splits_to_ids

AnyChunk = TypeVar("AnyChunk", bound=Chunk)


class ArrayOfRagged:
    """A view of `Ragged` arrays with the same axes, type and device, or of their shapes.

    No values are copied. On a GPU it holds tables of the sources' addresses, from which `stack`
    and `concatenate` run in a number of launches that does not depend on the sources.

    Examples
    --------
    >>> from distrag import Ragged
    >>> a = ArrayOfRagged([Ragged.from_nested([[1, 2], []]), Ragged.from_nested([[3]])])
    >>> a.meta_row_splits(1).tolist(), a.meta_row_ids(1).tolist()
    ([0, 2, 3], [0, 0, 1])
    """

    def __init__(self, sources: Iterable[Chunk] | Iterable[RaggedShape]) -> None:
        # There may be many thousands of sources, so no function is called for each.
        self._sources: tuple[Any, ...] = tuple(sources)
        types = set(map(type, self._sources))
        self._has_values = _are_chunks(self._sources, types)
        self._shapes: Sequence[RaggedShape] = self._sources
        if self._has_values:
            self._shapes = [source._shape for source in self._sources]
            homes = [source._values for source in self._sources]
        else:
            homes = [shape.layers[0] for shape in self._shapes]
        sizes = [shape.sizes for shape in self._shapes]
        if len(set(map(len, sizes))) > 1 or any(issubclass(t, SparseChunk) for t in types):
            self._require_alike()
        self._home, self._values = homes[0], Table(homes, self._require_alike)
        self._layers = [
            Table([shape.layers[i] for shape in self._shapes]) for i in range(len(sizes[0]) - 1)
        ]
        self._table = meta_row_splits(sizes)
        with using_device_of(self._home):
            self._offsets = to_device(self._table, self.device)

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: int) -> Any:
        return self._sources[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sources)

    def __repr__(self) -> str:
        return f"<ArrayOfRagged of {len(self)} sources, sizes={tuple(self._table[:, -1].tolist())}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._sources,)  # a copy of the sources has other addresses

    @property
    def device(self) -> str:
        """``"cpu"`` or ``"cuda"``."""
        return device_of(self._home)

    @property
    def values(self) -> list[Array]:
        """Each source's own values."""
        return [source.values for source in self._sources]

    def row_splits(self, axis: int = 1) -> list[Array]:
        """Return each source's own row splits."""
        return [shape.row_splits(axis) for shape in self._shapes]

    def row_ids(self, axis: int = 1) -> list[Array]:
        """Return each source's own row ids."""
        return [shape.row_ids(axis) for shape in self._shapes]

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
        return splits_to_ids(self._offsets[self._check(axis)], self.tot_size(axis))

    def offsets(self) -> Array:
        """Return the meta row splits of every axis, under a first row that counts the sources."""
        return self._beside_sources(np.vstack([np.arange(len(self) + 1), self._table]))

    def _joined(self, row_attrs: dict[str, NDArray[Any]]) -> Chunk:
        """Copy all rows into one chunk. Shapes get values with no channels."""
        offsets, sizes = self._offsets, self._table[:, -1].tolist()
        # The values come first, so that the GPU copies them while the host goes on.
        values = self._values.concatenate(offsets[-1], sizes[-1]) if self._has_values else None
        layers = [
            table.join_splits(offsets[axis], offsets[axis + 1], sizes[axis])
            for axis, table in enumerate(self._layers)
        ]
        if values is None:
            return as_chunk(RaggedShape._unchecked(layers, sizes[-1]))
        if not isinstance(first := self._sources[0], SparseChunk):
            return assemble(values, layers, row_attrs)
        indices = Table([source._indices for source in self._sources])
        matrix = Matrix(
            values, indices.concatenate(offsets[1], sizes[1]), layers[0], first._columns
        )
        return assemble_sparse(matrix, row_attrs, first._col_attrs)  # type: ignore[no-any-return]

    def _joined_attrs(self) -> dict[str, NDArray[Any]]:
        attrs = [source._row_attrs for source in self._sources] if self._has_values else []
        if not any(attrs):
            return {}
        schemas = [source.schema for source in self._sources]
        for index, schema in enumerate(schemas):
            schemas[0].require(schema, here="source 0", there=f"source {index}")
        return {name: np.concatenate([own[name] for own in attrs]) for name in attrs[0]}

    def _require_alike(self) -> None:
        chunks = [as_chunk(source) for source in self._sources]
        first = chunks[0].schema.without_attrs()
        for index, chunk in enumerate(chunks):
            first.require(chunk.schema.without_attrs(), here="source 0", there=f"source {index}")
            if chunk.device != chunks[0].device:
                raise ValueError(
                    f"Expected the device of source 0, {chunks[0].device}, but source {index} is "
                    f"on {chunk.device}. Move it with to('{chunks[0].device}')."
                )

    def _check(self, axis: int) -> int:
        return axis_between(axis, 0, len(self._table) - 1, ONLY_RAGGED_AXES)

    def _beside_sources(self, table: NDArray[np.int64]) -> Array:
        with using_device_of(self._home):
            return namespace(self._home).array(table)


def meta_row_splits(sizes: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """Turn each source's size on each axis into offsets: axes by sources + 1."""
    flat = np.fromiter(itertools.chain.from_iterable(sizes), np.int64, len(sizes) * len(sizes[0]))
    table = np.zeros((len(sizes[0]), len(sizes) + 1), np.int64)
    np.cumsum(flat.reshape(len(sizes), -1).T, axis=1, out=table[:, 1:])
    return table


def join(chunks: Sequence[AnyChunk]) -> AnyChunk:
    """Copy the rows of all chunks into one."""
    sources = ArrayOfRagged(chunks)
    return sources._joined(sources._joined_attrs())  # type: ignore[return-value]


def _are_chunks(sources: Sequence[Any], types: set[type]) -> bool:
    if not sources:
        raise ValueError("Expected at least one source, got none.")
    kind = RaggedShape if isinstance(sources[0], RaggedShape) else Chunk
    if not all(issubclass(given, kind) for given in types):
        index, odd = next((i, s) for i, s in enumerate(sources) if not isinstance(s, kind))
        raise TypeError(
            "Expected sources that are all Ragged or all RaggedShape, but source "
            f"{index} is {type(odd).__name__}."
        )
    return kind is Chunk


def as_chunk(source: Chunk | RaggedShape) -> Chunk:
    """Give a shape values with no channels."""
    if isinstance(source, Chunk):
        return source
    with using_device_of(source.layers[0]):
        values = namespace(source.layers[0]).empty((source.sizes[-1], 0), bool)
    return assemble(values, source.layers, {})
