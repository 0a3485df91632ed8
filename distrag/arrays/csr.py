"""`CSR`, the in-memory sparse matrix, and its constructors."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.arrays.core.attrs.conversion import checked_attrs
from distrag.arrays.core.attrs.metadata import NO_METADATA
from distrag.arrays.core.chunk import Dense, checked_values
from distrag.arrays.core.csr_chunk import SparseChunk, assemble_sparse
from distrag.arrays.core.schema import Schema
from distrag.arrays.core.validation import at_least, integers, is_scipy_sparse
from distrag.arrays.eager import AttrsLike, Eager
from distrag.arrays.methods import Backend
from distrag.arrays.methods.sparse import SparseMethods, Transposed
from distrag.arrays.steps import Effect, Step
from distrag.arrays.steps.checks import require_device
from distrag.arrays.steps.sparse import construction, sparse_product
from distrag.device import Device, using_device_of
from distrag.kernels import csr
from distrag.kernels.csr.sparse_product import Factor


class CSR(SparseChunk, Eager, SparseMethods[NDArray[Any], NDArray[Any]], kind="csr"):
    """A compressed sparse row matrix, on NumPy or CuPy. It behaves like SciPy's ``csr_array``.

    Parameters
    ----------
    data, indices, indptr
        The stored values, their column numbers, and the offsets of the rows, as in SciPy. They are
        not copied if they have the right dtype, and they are never changed. If a row's columns are
        out of order or repeated, they are sorted, and the repeats are summed, in a copy.
    shape
        The numbers of rows and columns.
    row_attrs, col_attrs
        Mappings from names to arrays with one value per row, or per column; or DataFrames, such as
        AnnData's ``obs`` and ``var``. A DataFrame's index becomes an attribute too, unless it only
        numbers the rows. An index without a name is called ``obs_names`` or ``var_names``.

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
        row_attrs: AttrsLike = None,
        col_attrs: AttrsLike = None,
    ) -> None:
        matrix = construction.checked_matrix(data, indices, indptr, shape)
        self._become(_with_attrs(matrix, row_attrs, col_attrs))
        self._metadata = NO_METADATA

    @classmethod
    def from_scipy(
        cls,
        matrix: Any,
        *,
        row_attrs: AttrsLike = None,
        col_attrs: AttrsLike = None,
        copy: bool = True,
    ) -> CSR:
        """Convert any sparse matrix of SciPy or of ``cupyx.scipy.sparse``, keeping its device.

        With ``copy=False``, the result shares the arrays of a matrix in CSR format. Calling one of
        SciPy's in-place methods on that matrix, such as ``eliminate_zeros``, corrupts the result.
        """
        if not is_scipy_sparse(matrix):
            raise TypeError(
                f"Expected a sparse matrix of SciPy or CuPy, got {type(matrix).__name__}. For an "
                "array, use CSR.from_dense."
            )
        shape = construction.checked_shape(matrix.shape)
        if matrix.format == "csc":  # SciPy's own conversion can crash on invalid indices
            transposed = CSR(matrix.data, matrix.indices, matrix.indptr, shape=shape[::-1])
            data, indices, indptr, _ = csr.transpose(transposed._matrix)
        else:
            rows = matrix.tocsr()
            data, indices, indptr = rows.data, rows.indices, rows.indptr
            if copy and matrix.format == "csr":  # tocsr has already copied any other format
                with using_device_of(data):
                    data, indices, indptr = data.copy(), indices.copy(), indptr.copy()
        return CSR(data, indices, indptr, shape=shape, row_attrs=row_attrs, col_attrs=col_attrs)

    @classmethod
    def from_dense(
        cls, array: ArrayLike, *, row_attrs: AttrsLike = None, col_attrs: AttrsLike = None
    ) -> CSR:
        """Convert a 2-D array, storing only its nonzero values."""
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
        row_attrs: AttrsLike = None,
        col_attrs: AttrsLike = None,
    ) -> CSR:
        """Make a one-hot matrix, whose row i has a single value, in the column ``indices[i]``.

        The value is ``weights[i]``, or by default 1 as float32. A negative index gives an empty
        row. With `transpose`, the result is the transpose of that matrix, of the shape
        ``(columns, len(indices))``. `row_attrs` and `col_attrs` always describe the result.

        Examples
        --------
        >>> CSR.from_indices([1, -1, 0], 2).toarray().tolist()
        [[0.0, 1.0], [0.0, 0.0], [1.0, 0.0]]
        """
        columns = at_least(0, columns, "columns")
        step = Step(Effect.ROWWISE, construction.one_hot, {"columns": columns})
        given = [integers(indices, "indices")]
        if weights is not None:
            given.append(weights)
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
        """Make a random matrix, in which each cell is stored with the probability `density`.

        The stored values are standard normal. The matrix is made in host memory, in time
        proportional to its number of rows and stored values.
        """
        cells = construction.RandomCells.of(shape, density, dtype, seed)
        return cells.rows_between(0, cells.rows)

    @property
    def data(self) -> NDArray[Any]:
        """The stored values, row after row."""
        return self._values

    @property
    def indices(self) -> NDArray[Any]:
        """Each stored value's column, as int32, or as int64 with 2**31 columns or more."""
        return self._indices

    @property
    def indptr(self) -> NDArray[Any]:
        """The offset in `data` at which each row starts, then the end of the last, as int64."""
        return self._shape.layers[0]

    @property
    def nnz(self) -> int:
        """The number of stored values, which may include zeros."""
        return len(self._values)

    @property
    def T(self) -> CSR:  # noqa: N802
        """The transpose.

        Products, reductions and operations with scalars run on this matrix instead. The first
        operation of any other kind builds the transpose, which is then kept.
        """
        return TransposedCSR(self)

    def to_scipy(self, *, copy: bool = True) -> Any:
        """Return a ``scipy.sparse.csr_array``.

        With ``copy=False``, it shares this matrix's values and indices, if they are in host memory.
        Calling an in-place method on it, such as ``eliminate_zeros``, then corrupts this matrix.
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
        """Return SciPy's matrix for the CPU, or CuPy's for the GPU."""
        matrix = self.to(device)._matrix
        if copy and self.device == device:
            with using_device_of(matrix.values):
                matrix = matrix._replace(values=matrix.values.copy(), indices=matrix.indices.copy())
        return csr.in_library(matrix)

    def _become(self, other: CSR) -> None:
        """Take over the arrays and attributes of another matrix."""
        for name in _FIELDS:
            setattr(self, name, getattr(other, name))

    def _as_whole(self, dense: Any) -> Any:
        return checked_values(dense) if hasattr(dense, "__dask_graph__") else dense

    def _as_rows(self, dense: Any) -> Any:
        return dense if isinstance(dense, Backend) else Dense(dense)

    @property
    def _mean_length(self) -> float:
        return self.nnz / max(len(self), 1)

    @staticmethod
    def _sparse_product(left: CSR, right: CSR, *, transpose: bool) -> Any:
        require_device(left, right.device)
        factor = Factor.of(right._matrix, transpose=transpose)
        product = left._apply(Effect.ROWWISE, sparse_product.matmul, factor)
        return product._with_col_attrs((right.T if transpose else right)._col_attrs)


def _with_attrs(matrix: Any, row_attrs: AttrsLike, col_attrs: AttrsLike) -> CSR:
    """Make a `CSR` of a valid `kernels.csr.Matrix` and a user's attributes, which are checked."""
    attrs = ColAttrs(checked_attrs(col_attrs, matrix.columns, "column"))
    return assemble_sparse(matrix, checked_attrs(row_attrs, matrix.rows), attrs)


_FIELDS = ("_values", "_indices", "_shape", "_columns", "_row_attrs", "_col_attrs")


class TransposedCSR(Transposed, CSR):
    """The result of `CSR.T`. Its arrays are built when one of them is first read."""

    __slots__ = ("_original",)

    _original: CSR

    def __init__(self, original: CSR) -> None:
        self._original, self._columns, self._metadata = original, len(original), original._metadata
        self._row_attrs, self._col_attrs = dict(original.col_attrs), ColAttrs(original._row_attrs)

    def __getattr__(self, name: str) -> Any:
        # Python calls this for a slot that is still empty, as well as for an unknown name.
        if name not in _FIELDS:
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
        return Schema(self.dtype, 1, (), attrs, self._columns, self._col_attrs, self._metadata)

    def to(self, device: str) -> Any:
        """Return the matrix on ``"cpu"`` or ``"cuda"``, copying only if it is elsewhere."""
        return self._original.to(device).T

    def tocsr(self) -> CSR:  # type: ignore[override]
        """Build the transpose, and return it as an ordinary `CSR`."""
        return self._labelled(self._row_attrs)
