"""Transpose a sparse matrix out of core, by an exchange.

Each input partition sorts its entries by column, and sends each output partition those of its
columns. An entry travels as its value and its *cell*, ``column * rows + row``, so a piece needs no
split for each column, and its size depends on the number of entries alone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, assemble
from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.arrays.core.csr_chunk import SparseChunk, assemble_sparse
from distrag.arrays.steps.checks import on_device_of
from distrag.device import namespace
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.blockwise import on_device
from distrag.graph.plans.results import row_attrs_of
from distrag.graph.plans.selection import VALUES_ONLY, Selection
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion, identity
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.shuffle.exchange import Exchange
from distrag.kernels import csr
from distrag.kernels.gather import lengths_to_splits, splits_to_ids
from distrag.store import Depth


class CSRTranspose(Plan):
    """The transpose of a resolved plan. `counts` has the number of entries in each column."""

    def __init__(self, source: Plan, counts: NDArray[np.int64], npartitions: int) -> None:
        splits, rows = lengths_to_splits(counts), np.arange(len(counts) + 1)
        # The result's row splits and attributes are known already. Its values are not.
        self._structure = assemble(
            np.empty((splits[-1], 0), bool), [splits], source.schema.col_attrs
        )
        columns, labels = int(source.divisions[-1]), ColAttrs(dict(row_attrs_of(source)))
        attrs = self._structure.schema.row_attrs
        schema = replace(source.schema, row_attrs=attrs, columns=columns, col_attrs=labels)
        cuts = repartition.choose_divisions(
            rows, schema.nbytes(rows, splits), npartitions=npartitions
        )
        sizes = Sizes.exactly(np.column_stack([np.diff(cuts), np.diff(splits[cuts])]))
        super().__init__(f"{source.name}-transpose", cuts, schema, sizes, inputs=[source])

        shared = Call(("cuts", self.token), identity, (cuts,), Fusion.NEVER)
        sources = [
            Call(
                (self.name, self.token, "by-column", index),
                _by_column,
                (on_device(source.call(index, VALUES_ONLY)), first_row, columns, shared),
            )
            for index, first_row in enumerate(source.divisions[:-1].tolist())
        ]
        is_small = self.nbytes.sum() <= config.partition_bytes()
        self._exchange = Exchange(self.name, self.token, sources, is_small=is_small)

    def _row_items(self, index: int) -> Call:
        lengths = self._structure_of(index).ragged_shape.lengths()
        return self._row_items_call(index, np.asarray, lengths)

    def _widen(self, selection: Selection) -> Selection:
        return selection.all_rows if selection.depth is Depth.VALUES else selection

    def _make_call(self, index: int, selection: Selection) -> Call:
        if selection.depth is not Depth.VALUES:
            return self._new_call(index, selection, selection.of, self._structure_of(index))
        structure = selection._replace(depth=Depth.SHAPE).of(self._structure_of(index))
        entries = self._exchange.received(index, on_device=True)
        return self._new_call(index, selection, _merge, entries, self.schema.columns, structure)

    def _structure_of(self, index: int) -> Chunk:
        return self._structure._rows(range(*self.divisions[index : index + 2].tolist()))


def _by_column(
    chunk: SparseChunk, first_row: int, height: int, cuts: NDArray[np.int64]
) -> list[Pieces]:
    """Return a matrix with a row for each output partition, whose indices are the cells."""
    values, rows, splits, _ = csr.transpose(chunk._matrix)
    size = chunk.shape[1] * height
    cells = splits_to_ids(splits, len(values)) * height + rows + first_row
    cells, splits = cells.astype(csr.index_type(size)), splits.take(on_device_of(chunk, cuts))
    bands = assemble_sparse(csr.Matrix(values, cells, splits, size), {})
    return [Pieces(bands, np.arange(len(cuts)))]


def _merge(entries: SparseChunk, width: int, structure: Chunk) -> Any:
    order = namespace(entries.values).argsort(entries._indices, kind="stable")
    rows = (entries._indices[order] % max(width, 1)).astype(csr.index_type(width))
    splits = structure.to(entries.device).ragged_shape.layers[0]
    matrix = csr.Matrix(entries.values[order], rows, splits, width)
    return assemble_sparse(matrix, structure.row_attrs)
