"""`trace`, which finds the trace of a matrix product without forming the product."""

from __future__ import annotations

from typing import Any

from distrag.arrays.core.schema import describe_shape
from distrag.arrays.methods.sparse import SparseMethods
from distrag.arrays.methods.sparse.arithmetic import may_be_equal


def trace(a: Any, b: Any) -> Any:
    """Return the trace of ``a @ b``, where one matrix is sparse and the other is dense.

    It takes time proportional to the number of stored values. The result is a scalar, or a Dask
    array if a collection takes part.

    Examples
    --------
    >>> from distrag import CSR
    >>> m, dense = CSR.from_dense([[1, 2], [0, 3]]), [[1, 10], [100, 1000]]
    >>> int(trace(dense, m)), int(trace(dense, m.T))
    (3201, 3021)
    """
    if isinstance(a, SparseMethods) == isinstance(b, SparseMethods):
        raise TypeError(
            f"Expected one sparse and one dense matrix, got {type(a).__name__} and "
            f"{type(b).__name__}."
        )
    matrix, dense = (a, b) if isinstance(a, SparseMethods) else (b, a)
    dense = matrix._operand(dense)
    shape = getattr(dense, "shape", ())
    if len(shape) != 2 or not all(map(may_be_equal, shape, matrix.shape[::-1])):
        raise ValueError(
            f"Expected a dense matrix of the shape {describe_shape(matrix.shape[::-1])}, for a "
            f"square product, got {describe_shape(shape)}."
        )
    return matrix._inner(dense, transpose=True)
