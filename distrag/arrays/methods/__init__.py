"""The methods that in-memory and lazy containers share. Each names a step to run."""

from typing import Generic

from distrag.arrays.methods.arithmetic import Arithmetic
from distrag.arrays.methods.backend import Backend, DenseT, TotalT
from distrag.arrays.methods.indexing import Indexing
from distrag.arrays.methods.reductions import GroupBy, Reductions
from distrag.arrays.methods.structure import Structure
from distrag.arrays.methods.values import Values

__all__ = ["Backend", "DenseMethods", "GroupBy", "RaggedMethods"]


class DenseMethods(Arithmetic, Indexing, Reductions, Generic[DenseT, TotalT]):
    """What any rows can do."""

    __slots__ = ()


class RaggedMethods(DenseMethods[DenseT, TotalT], Structure, Values):
    """What rows with ragged axes can do."""

    __slots__ = ()
