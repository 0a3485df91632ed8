"""Choosing between two operands, element by element."""

from __future__ import annotations

from typing import Any

from distrag.arrays.methods import Backend
from distrag.arrays.methods.arithmetic import elementwise
from distrag.arrays.steps import arithmetic


def where(condition: Any, chosen: Any, other: Any) -> Any:
    """Return `chosen` where the condition holds, and else `other`. All three are broadcast.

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
