"""Transpose a sparse matrix out of core, by a shuffle through scratch files.

1. A task for each input partition sorts its entries by column. It writes them to one scratch file,
   which has a row for each output partition.
2. A task for each output partition reads its row of every file, and merges those rows.

In a scratch file an entry's index is ``column * rows + row``. The file therefore needs no split for
each column, and its size depends on the number of entries alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, assemble
from distrag.arrays.core.col_attrs import ColAttrs
from distrag.arrays.core.csr_chunk import SparseChunk, assemble_sparse
from distrag.arrays.steps.checks import on_device_of
from distrag.device import namespace, resolve_device
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.blockwise import on_device
from distrag.graph.plans.results import row_attrs_of
from distrag.graph.plans.selection import VALUES_ONLY, Selection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion, identity
from distrag.graph.runtime.scratch import Scratch, ScratchChunk
from distrag.kernels import csr
from distrag.kernels.gather import lengths_to_splits, splits_to_ids
from distrag.store import Depth

_Piece = tuple[ScratchChunk, tuple[int, int]]
"""The scratch file of an input partition, and the start and stop of its rows."""


class CSRTranspose(Plan):
    """The transpose of a resolved plan. `counts` has the number of entries in each column."""

    def __init__(self, source: Plan, counts: NDArray[np.int64], npartitions: int) -> None:
        splits, rows = lengths_to_splits(counts), np.arange(len(counts) + 1)
        # The result's row splits and attributes are known already. Its values are not.
        self._structure = assemble(
            np.empty((splits[-1], 0), bool), [splits], source.schema.col_attrs
        )
        columns, labels = int(source.divisions[-1]), ColAttrs(dict(row_attrs_of(source)))
        schema = Schema(
            source.schema.dtype, 1, (), self._structure.schema.row_attrs, columns, labels
        )
        cuts = repartition.choose_divisions(
            rows, schema.nbytes(rows, splits), npartitions=npartitions
        )
        sizes = Sizes.exactly(np.column_stack([np.diff(cuts), np.diff(splits[cuts])]))
        super().__init__(f"{source.name}-transpose", cuts, schema, sizes, inputs=[source])

        scratch = Scratch.lasting()
        shared = Call(("cuts", self.token), identity, (cuts,), Fusion.NEVER)
        writes = [
            Call(
                (f"{source.name}-turn", scratch.name, index),
                _scatter,
                (scratch, index, shared, on_device(source.call(index, VALUES_ONLY))),
                Fusion.NEVER,
            )
            for index in range(source.npartitions)
        ]
        self._pieces = Call(
            ("turned", self.token), _listed, (source.divisions, *writes), Fusion.BARRIER
        )

    def _row_items(self, index: int) -> NDArray[np.int64]:
        return np.asarray(self._structure_of(index).ragged_shape.lengths())

    def _widen(self, selection: Selection) -> Selection:
        return selection.all_rows if selection.depth is Depth.VALUES else selection

    def _make_call(self, index: int, selection: Selection) -> Call:
        if selection.depth is not Depth.VALUES:
            return self._new_call(index, selection, selection.of, self._structure_of(index))
        structure = selection._replace(depth=Depth.SHAPE).of(self._structure_of(index))
        return self._new_call(index, selection, _merge, self._pieces, index, structure)

    def _structure_of(self, index: int) -> Chunk:
        return self._structure._rows(range(*self.divisions[index : index + 2].tolist()))


def _scatter(
    scratch: Scratch, index: int, cuts: NDArray[np.int64], chunk: SparseChunk
) -> ScratchChunk:
    values, rows, splits, height = csr.transpose(chunk._matrix)
    size = chunk.shape[1] * height
    cells = (splits_to_ids(splits, len(values)) * height + rows).astype(csr.index_type(size))
    bands = csr.Matrix(values, cells, splits.take(on_device_of(chunk, cuts)), size)
    return scratch.keep(str(index), assemble_sparse(bands, {}))


def _listed(divisions: NDArray[np.int64], *pieces: ScratchChunk) -> list[_Piece]:
    return list(zip(pieces, itertools.pairwise(divisions.tolist()), strict=True))


def _merge(pieces: Sequence[_Piece], index: int, structure: Chunk) -> Any:
    device, width, entries = resolve_device(config.device()), pieces[-1][1][1], []
    for file, (start, stop) in pieces:
        piece: Any = file.read(range(index, index + 1), device)
        columns, rows = divmod(piece.indices, max(stop - start, 1))
        entries.append((piece.values, columns, rows.astype(csr.index_type(width)) + start))
    xp = namespace(entries[0][0])
    values, columns, rows = map(xp.concatenate, zip(*entries, strict=True))
    order, splits = xp.argsort(columns, kind="stable"), structure.to(device).ragged_shape.layers[0]
    return assemble_sparse(
        csr.Matrix(values[order], rows[order], splits, width), structure.row_attrs
    )
