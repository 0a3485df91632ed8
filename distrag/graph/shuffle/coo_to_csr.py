"""Build a sparse matrix in bounded memory from (row, column, value) entries in any order.

The entries come from streams, such as the spans of a file, each of which yields blocks of them. An
exchange brings each entry to the partition that has its row.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR, Chunk, Schema, assemble
from distrag.arrays.core.csr_chunk import checked_sparse_dtype
from distrag.arrays.steps.sparse.construction import checked_shape
from distrag.device import phase
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.recipes import FromRecipes
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.runtime import calls, config, lowering
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange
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
        sources = [
            Call((self.name, token, "blocks", at), _by_partition, (stream, cuts, entry))
            for at, stream in enumerate(self.streams or [list])
        ]
        is_small = before[-1] * entry.itemsize <= config.partition_bytes()
        exchange = Exchange(self.name, token, sources, is_small=is_small)
        recipes = [
            (_partition, range(*rows), schema, entry, exchange.received(index))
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


def _by_partition(
    stream: Stream, cuts: NDArray[np.int64], entry: np.dtype[Any]
) -> Iterator[Pieces]:
    """Yield each block's entries in the order of their partitions, with each as a row of bytes."""
    yield Pieces.whole(assemble(np.empty((0, entry.itemsize), np.uint8), (), {}))
    for block in stream():
        owners = np.searchsorted(cuts, block.rows, side="right") - 1
        order = np.argsort(owners.astype(np.min_scalar_type(len(cuts))), kind="stable")
        entries = np.empty(len(order), entry)
        for name in entry.names or ():
            entries[name] = getattr(block, name)[order]
        splits = lengths_to_splits(np.bincount(owners, minlength=len(cuts) - 1))
        yield Pieces(assemble(entries.view(np.uint8).reshape(-1, entry.itemsize), (), {}), splits)


def _partition(rows: range, schema: Schema, entry: np.dtype[Any], received: Chunk) -> CSR:
    from scipy.sparse import coo_array  # It is slow to import.

    entries = received.values.ravel().view(entry)
    cells, shape = (entries["rows"] - rows.start, entries["columns"]), schema.shape(len(rows))
    return CSR.from_scipy(coo_array((entries["values"], cells), shape=shape))
