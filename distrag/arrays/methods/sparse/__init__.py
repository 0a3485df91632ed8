"""The public methods that `CSR` and `CSRCollection` share, as mixins."""

from distrag.arrays.methods.backend import DenseT, TotalT
from distrag.arrays.methods.sparse.arithmetic import SparseAlgebra
from distrag.arrays.methods.sparse.indexing import SparseIndexing
from distrag.arrays.methods.sparse.reductions import SparseReductions
from distrag.arrays.methods.sparse.transposed import Transposed

__all__ = ["SparseMethods", "Transposed"]


class SparseMethods(
    SparseAlgebra[DenseT, TotalT], SparseIndexing[DenseT], SparseReductions[DenseT, TotalT]
):
    """All methods of a sparse matrix."""

    __slots__ = ()
