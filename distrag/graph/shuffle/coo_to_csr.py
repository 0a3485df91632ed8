"""Build a sparse matrix in bounded memory from (row, column, value) entries in any order.

The entries come from streams, such as the spans of a file, each of which yields blocks of them.

1. A task for each stream groups every block's entries by output partition. If the matrix is larger
   than a partition, the blocks go to scratch files.
2. A task for each output partition collects its group from every block.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR, Schema, assemble
from distrag.arrays.core.csr_chunk import checked_sparse_dtype
from distrag.arrays.steps.sparse.construction import checked_shape
from distrag.device import phase
from distrag.graph.plans.base import FromRecipes, Plan, Sizes
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.runtime import calls, config, lowering
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.runtime.scratch import Scratch, ScratchChunk
from distrag.graph.runtime.tokens import token_of
from distrag.kernels.csr import index_type
from distrag.kernels.gather import lengths_to_splits

_MAX_BINS = 1 << 16


class Entries(NamedTuple):
    """A block of entries, all of which lie inside the matrix."""

    rows: NDArray[Any]
    columns: NDArray[Any]
    values: NDArray[Any]
    lines: int = 0
    """The number of file lines that they come from, to check against the total in a header."""


Stream: TypeAlias = Callable[[], Iterable[Entries]]
_Block: TypeAlias = tuple[Any, NDArray[np.bool_]]
"""A chunk or a `ScratchChunk` with a row for each output partition, and which rows have entries."""


@dataclass(frozen=True)
class CooMatrix:
    """A matrix given as streams of entries. Entries for the same cell are summed."""

    name: str
    identity: object
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    streams: Sequence[Stream]

    def __post_init__(self) -> None:
        checked_shape(self.shape)
        checked_sparse_dtype(self.dtype)

    def count(self) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
        """Read all streams once, to find how the entries are spread over the rows.

        Returns evenly spaced row numbers, the number of entries before each, and the line count.
        """
        step, token = self.shape[0] // _MAX_BINS + 1, token_of(self.identity)
        marks = np.append(np.arange(0, self.shape[0], step), self.shape[0])
        counts = [
            Call((f"{self.name}-count", token, index), _count, (stream, step, len(marks) - 1))
            for index, stream in enumerate(self.streams)
        ]
        (total,) = lowering.run([calls.merge_tree(counts, ("sum", token), _sum)])
        return marks, lengths_to_splits(total[:-1]), int(total[-1])

    def plan(self, marks: NDArray[np.int64], before: NDArray[np.int64], **cutting: Any) -> Plan:
        """Plan partitions of about equal size, given the first two results of `count`."""
        schema = Schema(self.dtype, 1, (), columns=self.shape[1])
        cuts = choose_divisions(marks, schema.nbytes(1.0 * marks, 1.0 * before), **cutting)
        items = np.diff(np.interp(cuts, marks, before)).astype(np.int64)
        token, entry = token_of(identity := (self.identity, cuts)), self._entry_type
        is_large = before[-1] * entry.itemsize > config.partition_bytes()
        scratch = Scratch.lasting() if is_large else None
        name = scratch.name if scratch else token
        streams = [
            Call(
                (self.name, name, "sorted", at),
                _sorted,
                (scratch, at, stream, cuts, entry),
                Fusion.NEVER,
            )
            for at, stream in enumerate(self.streams)
        ]
        blocks = Call(("blocks", token), _chained, tuple(streams), Fusion.BARRIER)
        recipes = [
            (_partition, index, range(*rows), schema, entry, blocks)
            for index, rows in enumerate(itertools.pairwise(cuts.tolist()))
        ]
        sizes = Sizes(np.diff(cuts), items)
        return FromRecipes(self.name, identity, schema, sizes, recipes, Fusion.UNLESS_SHARED)

    @property
    def _entry_type(self) -> np.dtype[Any]:
        types = *map(index_type, self.shape), self.dtype
        return np.dtype(list(zip(Entries._fields, types, strict=False)))


@phase("read")
def _count(stream: Stream, step: int, bins: int) -> NDArray[np.int64]:
    counts = (np.append(np.bincount(b.rows // step, minlength=bins), b.lines) for b in stream())
    return sum(counts, np.zeros(bins + 1, np.int64))


def _sum(*counts: NDArray[np.int64]) -> Any:
    return sum(counts)


def _by_partition(block: Entries, cuts: NDArray[np.int64], entry: np.dtype[Any]) -> Any:
    """Return a ragged chunk with a row for each partition, which holds its entries as bytes."""
    owners = np.searchsorted(cuts, block.rows, side="right") - 1
    order = np.argsort(owners.astype(np.min_scalar_type(len(cuts))), kind="stable")
    entries = np.empty(len(order), entry)
    for name in entry.names or ():
        entries[name] = getattr(block, name)[order]
    splits = lengths_to_splits(np.bincount(owners, minlength=len(cuts) - 1))
    return assemble(entries.view(np.uint8).reshape(-1, entry.itemsize), [splits], {})


@phase("read")
def _sorted(
    scratch: Scratch | None,
    index: int,
    stream: Stream,
    cuts: NDArray[np.int64],
    entry: np.dtype[Any],
) -> list[_Block]:
    blocks = []
    for number, entries in enumerate(stream()):
        groups = _by_partition(entries, cuts, entry)
        kept = scratch.keep(f"{index}-{number}", groups) if scratch else groups
        blocks.append((kept, groups.lengths() > 0))
    return blocks


def _chained(*lists: list[_Block]) -> list[_Block]:
    return list(itertools.chain(*lists))


def _partition(
    index: int, rows: range, schema: Schema, entry: np.dtype[Any], blocks: list[_Block]
) -> CSR:
    from scipy.sparse import coo_array  # It is slow to import.

    row, filled = range(index, index + 1), (block for block, has in blocks if has[index])
    groups = (b.read(row) if isinstance(b, ScratchChunk) else b._rows(row) for b in filled)
    entries = np.concatenate([np.empty(0, np.uint8), *(g.values.ravel() for g in groups)]).view(
        entry
    )
    cells, shape = (entries["rows"] - rows.start, entries["columns"]), schema.shape(len(rows))
    return CSR.from_scipy(coo_array((entries["values"], cells), shape=shape))
