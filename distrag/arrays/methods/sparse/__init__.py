"""The methods that in-memory and lazy sparse matrices share."""

from typing import Generic

from distrag.arrays.methods.backend import DenseT, TotalT
from distrag.arrays.methods.sparse.arithmetic import SparseAlgebra
from distrag.arrays.methods.sparse.indexing import SparseIndexing
from distrag.arrays.methods.sparse.reductions import SparseReductions
from distrag.arrays.methods.sparse.transposed import Transposed

__all__ = ["SparseMethods", "Transposed"]


class SparseMethods(SparseAlgebra, SparseIndexing, SparseReductions, Generic[DenseT, TotalT]):
    """What a sparse matrix can do."""

    __slots__ = ()
