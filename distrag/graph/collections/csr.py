"""The lazy sparse matrix."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import dask.array as da
import numpy as np
from distributed import system
from numpy.typing import DTypeLike, NDArray

from distrag.arrays import CSR, Dense, Schema, empty_chunk
from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.arrays.core.validation import at_least
from distrag.arrays.methods.sparse import SparseMethods, Transposed
from distrag.arrays.steps import Effect
from distrag.arrays.steps.sparse import construction
from distrag.graph.collections.base import Collection
from distrag.graph.collections.dense import DenseCollection, from_dask_array
from distrag.graph.plans import repartition
from distrag.graph.plans.assign_attrs import AssignAttrs
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.in_memory import in_memory
from distrag.graph.plans.recipes import FromRecipes
from distrag.graph.plans.results import as_dask_array
from distrag.graph.plans.selection import VALUES_ONLY
from distrag.graph.runtime import config
from distrag.graph.shuffle.csr_product import CSRProduct
from distrag.graph.shuffle.csr_transpose import CSRTranspose


class CSRCollection(Collection[CSR], SparseMethods[DenseCollection, da.Array], kind="csr"):
    """A lazy `CSR`. `from_scipy`, `from_csr` and `from_zarr` make one.

    A result with one entry for each row is a `DenseCollection`, and any other dense result is a
    Dask array.
    """

    @classmethod
    def from_dense(cls, array: DenseCollection) -> CSRCollection:
        """Make a sparse matrix of the nonzero values of a lazy dense array."""
        dense = _lazy_rows(array, "from_dense")
        return cast(CSRCollection, dense._apply(Effect.ROWWISE, construction.from_dense))

    @classmethod
    def from_indices(
        cls, indices: DenseCollection, columns: int, *, weights: Any = None, transpose: bool = False
    ) -> CSRCollection:
        """Make a matrix with one entry in each row. This is `CSR.from_indices` for lazy indices."""
        given = [] if weights is None else [weights]
        matrix: CSRCollection = _lazy_rows(indices, "from_indices")._apply(
            Effect.ROWWISE,
            construction.one_hot,
            *(rows if isinstance(rows, Collection) else Dense(rows) for rows in given),
            columns=at_least(0, columns, "columns"),
        )
        return matrix.T if transpose else matrix

    @classmethod
    def random(
        cls,
        shape: tuple[int, int],
        density: float,
        *,
        dtype: DTypeLike = np.float32,
        seed: int | None = None,
        npartitions: int | None = None,
        partition_size: int | str | None = None,
    ) -> CSRCollection:
        """Make a random matrix lazily. For equal arguments, it equals that of `CSR.random`."""
        cells = construction.RandomCells.of(shape, density, dtype, seed)
        schema = Schema(cells.dtype, 1, (), columns=cells.columns)
        ends, entries = np.array([0, cells.rows]), cells.columns * cells.density
        cuts = repartition.choose_divisions(
            ends,
            ends * schema.nbytes(1, entries),
            npartitions=npartitions,
            partition_size=partition_size,
        )
        sizes = Sizes(np.diff(cuts), (np.diff(cuts) * entries).astype(np.int64))
        recipes = [(cells.rows_between, *rows) for rows in itertools.pairwise(cuts.tolist())]
        return CSRCollection(FromRecipes("random", (cells, cuts), schema, sizes, recipes))

    @property
    def nnz(self) -> int:
        """The number of stored values. If it is unknown, the matrix is computed once."""
        return int(self._plan.size_table[:, 1].sum())

    @property
    def data(self) -> da.Array:
        """The stored values, row after row."""
        return super().to_dask_array()

    @property
    def col_attrs(self) -> Mapping[str, NDArray[Any]]:
        """Named arrays with one value per column. A store reads each when it is looked up."""
        return self._schema.col_attrs

    @property
    def T(self) -> CSRCollection:  # noqa: N802
        """The transpose, as a view. Products and reductions use it without moving any entries."""
        return TransposedCollection(self)

    def toarray(self, dtype: DTypeLike | None = None) -> DenseCollection:
        """Return the matrix as dense rows, in more partitions where those need the room.

        If its sizes are unknown, this call computes it once to find them.
        """
        # A dense row may be huge, so it matters how few a filter has left.
        is_wide = self._width * np.dtype(self.dtype if dtype is None else dtype).itemsize > 8
        return SparseMethods.toarray(self.resolve_sizes() if is_wide else self, dtype)

    def to_dask_array(self) -> da.Array:
        """Return a Dask array with a ``scipy.sparse.csr_array`` for each partition."""
        blocks = self._plan.each("scipy", _to_scipy, VALUES_ONLY)
        meta = _to_scipy(empty_chunk(self._schema))
        rows = self._plan.sizes.rows
        return as_dask_array(blocks, rows, (self._width,), meta, self._plan.provenance)

    def _with_col_attrs(self, col_attrs: ColAttrs) -> Any:
        return CSRCollection(AssignAttrs(self._plan, {}, col_attrs))

    def _as_whole(self, dense: Any) -> Any:
        return dense.resolve_sizes().to_dask_array() if isinstance(dense, Collection) else dense

    def _as_rows(self, dense: Any) -> Any:
        if isinstance(dense, da.Array):
            return from_dask_array(dense, np.diff(self._plan.resolved.divisions))
        return dense if isinstance(dense, Collection) else Dense(dense)

    @property
    def _mean_length(self) -> float:
        return float(self._plan.sizes.items.sum() / max(self._plan.row_estimate.sum(), 1))

    @staticmethod
    def _sparse_product(left: Any, right: Any, *, transpose: bool) -> Any:
        left, right = (m._plan if m._is_lazy else in_memory(m.tocsr()) for m in (left, right))
        return CSRCollection(CSRProduct(left, right, transpose=transpose))

    def _require_room(self) -> None:
        super()._require_room()
        if isinstance(self._plan, CSRProduct):  # Its partitions may all fit, but not together.
            self._plan.require_room(system.MEMORY_LIMIT)


class TransposedCollection(Transposed, CSRCollection):
    """The view that `CSRCollection.T` returns. Its plan is made when its rows are first needed."""

    _original: CSRCollection

    def __init__(self, original: CSRCollection) -> None:
        self._original = original

    def __repr__(self) -> str:
        return f"<transpose of {self._original!r}>"

    def _repr_html_(self) -> str:
        return f"<p>The transpose of</p>{self._original._repr_html_()}"

    @functools.cached_property
    def _plan(self) -> Plan:
        original = self._original
        counts = original.getnnz(axis=0).compute()
        return CSRTranspose(original._plan.resolved, counts, self.npartitions)

    @functools.cached_property
    def npartitions(self) -> int:
        """The number of partitions, which follows from the size of the original."""
        plan = self._original._plan
        size = plan.schema.nbytes(len(self), int(plan.sizes.items.sum()))
        count = math.ceil(size / config.partition_bytes())
        if plan.sizes.is_guess:
            count = max(count, plan.npartitions)
        return int(max(min(count, len(self)), 1))

    @property
    def known_divisions(self) -> bool:
        """Whether the partitions have been chosen yet, which takes a pass over the original."""
        return "_plan" in vars(self)

    @property
    def _meta(self) -> Any:
        return self._original._meta.T

    def tocsr(self) -> CSRCollection:  # type: ignore[override]
        """Return the transpose as a collection with its own rows.

        The entries in each column are counted now, to size the partitions. Each job that needs the
        rows passes the whole matrix through ``distrag.scratch``, so store or persist the result.
        """
        return CSRCollection(self._plan)

    def persist(self, **options: Any) -> Any:
        """Keep the finished transpose on the workers. The options are those of any collection."""
        return self.tocsr().persist(**options)

    def _count_rows(self) -> int:
        return len(self)

    # Dask asks for a graph even to see whether this is a collection, so it gets the original's.

    def __dask_graph__(self) -> Any:
        return self._original.__dask_graph__()

    def __dask_keys__(self) -> list[Any]:
        return self._original.__dask_keys__()

    def __dask_tokenize__(self) -> object:
        return "transpose", self._original.__dask_tokenize__()

    def __dask_postcompute__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        finalize, arguments = self._original.__dask_postcompute__()
        return _finished_transpose, (finalize, *arguments)

    def __dask_postpersist__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        rebuild, arguments = self._original.__dask_postpersist__()
        return _lazy_transpose, (rebuild, *arguments)


def _finished_transpose(chunks: Any, finalize: Callable[..., Any], *arguments: Any) -> Any:
    return finalize(chunks, *arguments).T.tocsr()


def _lazy_transpose(
    graph: Any, rebuild: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    return rebuild(graph, *arguments, **options).T


def _lazy_rows(given: Any, name: str) -> DenseCollection:
    if not isinstance(given, DenseCollection):
        raise TypeError(f"Expected a DenseCollection, got {given!r:.200}. See CSR.{name}.")
    return given


def _to_scipy(chunk: Any) -> Any:
    return chunk.to_scipy()
