"""`where`, which chooses between two operands element by element."""

from __future__ import annotations

from typing import Any, TypeVar, overload

from distrag.arrays import Ragged
from distrag.arrays.methods import Backend
from distrag.arrays.methods.arithmetic import elementwise
from distrag.arrays.steps import arithmetic
from distrag.graph import DenseCollection, RaggedCollection

_Kind = TypeVar("_Kind", Ragged, DenseCollection)


@overload
def where(condition: RaggedCollection, chosen: Any, other: Any) -> RaggedCollection: ...
@overload
def where(condition: _Kind, chosen: _Kind | complex, other: _Kind | complex) -> _Kind: ...
@overload
def where(condition: Any, chosen: Any, other: Any) -> Any: ...
def where(condition: Any, chosen: Any, other: Any) -> Any:
    """Return `chosen` where `condition` is true, and `other` elsewhere. All three are broadcast.

    At least one must be a `Ragged` or a collection. The result is lazy if any of them is.

    Examples
    --------
    >>> from distrag import Ragged
    >>> tokens = Ragged.from_nested([[3, 900], [7]])
    >>> where(tokens < 100, tokens, 0).tolist()
    [[3, 0], [7]]
    """
    if not any(isinstance(operand, Backend) for operand in (condition, chosen, other)):
        raise TypeError("Expected a Ragged or a collection among the operands. Use numpy.where.")
    return elementwise(arithmetic.where, (condition, chosen, other))
