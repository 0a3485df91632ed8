"""The transpose of a sparse matrix, out of core.

One task for each old partition transposes it and writes it to scratch. One task for each new
partition reads its band of rows from every such file, and lays the pieces side by side.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, assemble
from distrag.arrays.col_attrs import ColAttrs
from distrag.arrays.sparse import SparseChunk, assemble_sparse
from distrag.device import resolve_device
from distrag.graph import regroup, settings
from distrag.graph.calls import Call, Fusion
from distrag.graph.derived import on_device
from distrag.graph.plan import Plan, Sizes
from distrag.graph.scratch import Scratch
from distrag.graph.selection import VALUES_ONLY, Selection
from distrag.graph.views import RowAttrs
from distrag.kernels import csr
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Depth, Folder, Part, read_partition, write_partition

_Piece = tuple[Folder, Part]


class Transposition(Plan):
    """The columns of a resolved plan as rows, given the number of entries in each."""

    def __init__(self, source: Plan, counts: NDArray[np.int64]) -> None:
        splits, rows = lengths_to_splits(counts), np.arange(len(counts) + 1)
        self._outline = assemble(np.empty((splits[-1], 0), bool), [splits], source.schema.col_attrs)
        columns, labels = int(source.divisions[-1]), ColAttrs(dict(RowAttrs(source)))
        schema = Schema(source.schema.dtype, 1, (), self._outline.schema.row_attrs, columns, labels)
        # A task holds a row's splits once for each old partition.
        bytes_before = splits * schema.item_bytes + 8 * source.npartitions * rows
        cuts = regroup.choose_divisions(rows, bytes_before)
        sizes = Sizes.exactly(np.column_stack([np.diff(cuts), np.diff(splits[cuts])]))
        super().__init__(f"{source.name}-transpose", (source.token, cuts), schema, sizes)

        scratch, self._offsets = Scratch.lasting(), source.divisions[:-1].tolist()
        writes = [
            Call(
                (f"{source.name}-turn", scratch.name, index),
                _turn,
                (scratch, on_device(source.call(index, VALUES_ONLY))),
                Fusion.NEVER,
            )
            for index in range(source.npartitions)
        ]
        self._pieces = Call(("turned", self.token), _listed, tuple(writes), Fusion.BARRIER)

    def _row_items(self, index: int) -> NDArray[np.int64]:
        return np.asarray(self._band(index).ragged_shape.lengths())

    def _make_call(self, index: int, selection: Selection) -> Call:
        if selection.depth is not Depth.VALUES:
            return self._step(index, selection, selection.of, self._band(index))
        if selection != selection.fields:
            return self._select_after(index, selection, selection.fields)
        rows = range(*self.divisions[index : index + 2].tolist())
        labels = replace(selection, depth=Depth.ATTRS).of(self._band(index))
        arguments = self._pieces, self._offsets, rows, self.schema.columns, labels
        return self._step(index, selection, _side_by_side, *arguments)

    def _band(self, index: int) -> Chunk:
        return self._outline._rows(range(*self.divisions[index : index + 2].tolist()))


def _turn(scratch: Scratch, chunk: SparseChunk) -> _Piece:
    turned = assemble_sparse(csr.transpose(chunk._matrix), {})
    with scratch.new_group() as group:
        return scratch.root, write_partition(scratch.root, group, turned, None)


def _listed(*pieces: _Piece) -> list[_Piece]:
    return list(pieces)


def _side_by_side(
    pieces: Sequence[_Piece], offsets: Sequence[int], rows: range, columns: int, labels: Chunk
) -> Chunk:
    device, dtype, matrices = resolve_device(settings.device()), csr.index_type(columns), []
    for (folder, part), offset in zip(pieces, offsets, strict=True):
        piece: SparseChunk = read_partition(folder, part, rows, Depth.VALUES, (), device)  # type: ignore[assignment]
        indices = piece._indices.astype(dtype, copy=False) + offset
        matrices.append(piece._matrix._replace(indices=indices, columns=columns))
    return assemble_sparse(csr.interleave(matrices), labels.row_attrs)  # type: ignore[no-any-return]
