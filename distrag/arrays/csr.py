"""The in-memory sparse matrix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from distrag.arrays.core.attr_values import checked_attrs
from distrag.arrays.core.chunk import Dense, checked_values
from distrag.arrays.core.col_attrs import ColAttrs
from distrag.arrays.core.csr_chunk import SparseChunk, assemble_sparse
from distrag.arrays.core.schema import Schema
from distrag.arrays.core.validation import at_least, integers
from distrag.arrays.eager import Eager
from distrag.arrays.methods import Backend
from distrag.arrays.methods.sparse import SparseMethods, Transposed
from distrag.arrays.steps import Effect, Step
from distrag.arrays.steps.sparse import construction
from distrag.device import Array, Device, using_device_of
from distrag.kernels import csr


class CSR(SparseChunk, Eager, SparseMethods[NDArray[Any], NDArray[Any]], kind="csr"):
    """A sparse matrix in compressed rows, on NumPy or CuPy. It acts as SciPy's ``csr_array`` does.

    Parameters
    ----------
    data, indices, indptr
        The stored values, their columns, and where each row starts and the last one ends. They are
        not copied if they have the right type, and never changed: a row that is out of order is
        sorted, and its repeated columns summed, in a copy.
    shape
        The numbers of rows and columns.
    row_attrs, col_attrs
        Names, each with one value per row, or per column; or DataFrames, such as AnnData's ``obs``
        and ``var``. An index is kept too, unless it is just row numbers: under its name, or else
        as ``obs_names`` or ``var_names``.

    Examples
    --------
    >>> m = CSR([1.0, 2.0, 3.0], [2, 0, 1], [0, 2, 3], shape=(2, 3))
    >>> m.toarray().tolist(), (m @ [1, 1, 1]).tolist()
    ([[2.0, 0.0, 1.0], [0.0, 3.0, 0.0]], [3.0, 3.0])
    """

    __slots__ = ()

    def __init__(
        self,
        data: ArrayLike,
        indices: ArrayLike,
        indptr: ArrayLike,
        *,
        shape: tuple[int, int],
        row_attrs: Mapping[str, ArrayLike] | None = None,
        col_attrs: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        matrix = construction.checked_matrix(data, indices, indptr, shape)
        self._become(_with_attrs(matrix, row_attrs, col_attrs))

    @classmethod
    def from_scipy(
        cls,
        matrix: Any,
        *,
        row_attrs: Mapping[str, ArrayLike] | None = None,
        col_attrs: Mapping[str, ArrayLike] | None = None,
        copy: bool = True,
    ) -> CSR:
        """Convert any sparse matrix of SciPy or of ``cupyx.scipy.sparse``, on its own device.

        With ``copy=False``, the result shares the arrays of a matrix in compressed rows. SciPy's
        in-place methods, such as ``eliminate_zeros``, would then corrupt it.
        """
        if not hasattr(matrix, "asformat"):
            raise TypeError(
                f"Expected a sparse matrix of SciPy or CuPy, got {type(matrix).__name__}. For an "
                "array, use CSR.from_dense."
            )
        shape, attrs = construction.checked_shape(matrix.shape), {"row_attrs": row_attrs}
        if matrix.format == "csc":  # converting it unchecked could crash SciPy
            turned = CSR(matrix.data, matrix.indices, matrix.indptr, shape=shape[::-1])
            data, indices, indptr, _ = csr.transpose(turned._matrix)
        else:
            rows = matrix.tocsr()
            data, indices, indptr = rows.data, rows.indices, rows.indptr
            if copy and matrix.format == "csr":  # any other has just been converted
                with using_device_of(data):
                    data, indices, indptr = data.copy(), indices.copy(), indptr.copy()
        return CSR(data, indices, indptr, shape=shape, **attrs, col_attrs=col_attrs)

    @classmethod
    def from_dense(
        cls,
        array: ArrayLike,
        *,
        row_attrs: Mapping[str, ArrayLike] | None = None,
        col_attrs: Mapping[str, ArrayLike] | None = None,
    ) -> CSR:
        """Keep the values of a 2-D array that are not zero."""
        matrix: Any = Step(Effect.ROWWISE, construction.from_dense)(Dense(array))
        return _with_attrs(matrix._matrix, row_attrs, col_attrs)

    @classmethod
    def from_indices(
        cls,
        indices: ArrayLike,
        columns: int,
        *,
        weights: ArrayLike | None = None,
        transpose: bool = False,
        row_attrs: Mapping[str, ArrayLike] | None = None,
        col_attrs: Mapping[str, ArrayLike] | None = None,
    ) -> CSR:
        """Make row i of ``weights[i]``, or a float32 1, in the column ``indices[i]``.

        A negative index gives an empty row. With `transpose`, the result is the transpose of that
        matrix, of the shape ``(columns, len(indices))``. The attributes are those of the result.

        Examples
        --------
        >>> CSR.from_indices([1, -1, 0], 2).toarray().tolist()
        [[0.0, 1.0], [0.0, 0.0], [1.0, 0.0]]
        """
        step = Step(
            Effect.ROWWISE, construction.one_hot, {"columns": at_least(0, columns, "columns")}
        )
        given = [integers(indices, "indices"), *([] if weights is None else [weights])]
        matrix: Any = step(*map(Dense, given))
        return _with_attrs((matrix.T if transpose else matrix)._matrix, row_attrs, col_attrs)

    @classmethod
    def random(
        cls,
        shape: tuple[int, int],
        density: float,
        *,
        dtype: DTypeLike = np.float32,
        seed: int | None = None,
    ) -> CSR:
        """Give each cell a standard normal value with the probability `density`.

        It is made on the host, in time proportional to its rows and entries.
        """
        cells = construction.RandomCells.of(shape, density, dtype, seed)
        return cells.rows_between(0, cells.rows)  # type: ignore[no-any-return]

    @property
    def data(self) -> Array:
        """The stored values, row after row."""
        return self._values

    @property
    def indices(self) -> Array:
        """Each stored value's column, as int32, or as int64 with 2**31 columns or more."""
        return self._indices

    @property
    def indptr(self) -> Array:
        """Where each row starts among the stored values, and where the last one ends, as int64."""
        return self._shape.layers[0]

    @property
    def nnz(self) -> int:
        """The number of stored values, which may include zeros."""
        return len(self._values)

    @property
    def T(self) -> CSR:  # noqa: N802
        """The transpose. Products and reductions use this matrix; all else builds it, once."""
        return TransposedCSR(self)

    def to_scipy(self, *, copy: bool = True) -> Any:
        """Return a ``scipy.sparse.csr_array``.

        With ``copy=False``, it shares the values and indices of a matrix on the host. SciPy's
        in-place methods, such as ``eliminate_zeros``, would then corrupt this matrix.
        """
        return self._in_library("cpu", copy)

    def to_cupyx(self, *, copy: bool = True) -> Any:
        """Return a ``cupyx.scipy.sparse.csr_array``. `copy` is as in `to_scipy`."""
        if self.dtype.kind in "iu":
            raise TypeError(
                f"Expected floats or booleans, which are all that cupyx holds, got {self.dtype}. "
                "Convert with astype('float32')."
            )
        return self._in_library("cuda", copy)

    def _in_library(self, device: Device, copy: bool) -> Any:
        matrix = self.to(device)._matrix
        if copy and self.device == device:
            with using_device_of(matrix.values):
                matrix = matrix._replace(values=matrix.values.copy(), indices=matrix.indices.copy())
        return csr.in_library(matrix)

    def _become(self, other: CSR) -> None:
        for name in _FIELDS:
            setattr(self, name, getattr(other, name))

    def _row(self, position: int) -> Any:
        return self._slice(slice(position, position + 1)).toarray()[0]

    def _in_pieces_for(self, dtype: np.dtype[Any]) -> CSR:
        return self

    def _as_whole(self, dense: Any) -> Any:
        return checked_values(dense) if hasattr(dense, "__dask_graph__") else dense

    def _as_rows(self, dense: Any) -> Any:
        return dense if isinstance(dense, Backend) else Dense(dense)


def _with_attrs(
    matrix: Any,
    row_attrs: Mapping[str, ArrayLike] | None,
    col_attrs: Mapping[str, ArrayLike] | None,
) -> CSR:
    attrs = ColAttrs(checked_attrs(col_attrs, matrix.columns, "column"))
    return assemble_sparse(matrix, checked_attrs(row_attrs, matrix.rows), attrs)  # type: ignore[no-any-return]


_FIELDS = ("_values", "_indices", "_shape", "_columns", "_row_attrs", "_col_attrs")


class TransposedCSR(Transposed, CSR):
    """What `CSR.T` returns. Its arrays are made when they are first needed."""

    __slots__ = ("_original",)

    _original: CSR

    def __init__(self, original: CSR) -> None:
        self._original, self._columns = original, len(original)
        self._row_attrs, self._col_attrs = dict(original.col_attrs), ColAttrs(original._row_attrs)

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:  # or else a slot that is still empty
            raise AttributeError(f"'CSR' object has no attribute {name!r}")
        matrix = csr.transpose(self._original._matrix)
        self._become(assemble_sparse(matrix, self._row_attrs, self._col_attrs))
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._original,)

    @property
    def device(self) -> Device:
        """``"cpu"`` or ``"cuda"``."""
        return self._original.device

    @property
    def schema(self) -> Schema:
        """The type, width and attributes, without the sizes."""
        attrs = Dense(np.empty((len(self), 0)), row_attrs=self._row_attrs).schema.row_attrs
        return Schema(self.dtype, 1, (), attrs, self._columns, self._col_attrs)

    def to(self, device: str) -> Any:
        """Return the matrix on ``"cpu"`` or ``"cuda"``, copying only if it is elsewhere."""
        return self._original.to(device).T

    def tocsr(self) -> CSR:
        """Return the finished transpose."""
        return self._labelled(self._row_attrs)
