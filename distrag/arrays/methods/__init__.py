"""The public methods that in-memory arrays and lazy collections share, as mixins.

A method checks its arguments and builds a step: a function of in-memory rows, from
`distrag.arrays.steps`. It hands the step to its `Backend`, which runs it at once or adds it to a
lazy plan. So `Ragged.sort` and `RaggedCollection.sort` are the same code.

The mixins are generic in the types of their dense results, `DenseT` and `TotalT`. Where a result's
type depends on the number of ragged axes, which types do not record, it is written as the usual
type ``| Any``. An editor then offers the usual type's methods.
"""

from distrag.arrays.methods.arithmetic import Arithmetic
from distrag.arrays.methods.backend import Backend, DenseT, TotalT
from distrag.arrays.methods.indexing import Indexing
from distrag.arrays.methods.reductions import GroupBy, Reductions
from distrag.arrays.methods.structure import Structure
from distrag.arrays.methods.values import Values

__all__ = ["Backend", "DenseMethods", "GroupBy", "RaggedMethods"]


class DenseMethods(Arithmetic[DenseT, TotalT], Indexing, Reductions[DenseT, TotalT]):
    """The methods that need no ragged axis: arithmetic, indexing and reductions."""

    __slots__ = ()


class RaggedMethods(DenseMethods[DenseT, TotalT], Structure[DenseT], Values):
    """All methods of `Ragged` and `RaggedCollection`."""

    __slots__ = ()
