"""Run the typed program in tests/typing/arrays.py, to see that the types it states are true."""

import inspect
import types
import typing

import numpy as np
import pytest

import distrag as dr
from tests.typing import arrays as program

FUNCTIONS = [f for f in vars(program).values() if inspect.isfunction(f)]
FUNCTIONS.remove(typing.assert_type)


def has_type(value, claimed):
    origin, parts = typing.get_origin(claimed), typing.get_args(claimed)
    if origin in (typing.Union, types.UnionType):
        # In `T | Any`, T is the usual type, which is the one that the program's arguments give.
        return any(has_type(value, part) for part in parts if part is not typing.Any)
    if origin is tuple:
        return all(has_type(*pair) for pair in zip(value, parts, strict=True))
    while hasattr(claimed := origin or claimed, "__value__"):  # NDArray may be a type alias
        origin = typing.get_origin(claimed.__value__)
    return claimed is typing.Any or isinstance(value, claimed)


def check_type(value, claimed):
    assert has_type(value, claimed), f"{type(value)} is not {claimed}"


def arguments(transposed):
    keys = {"key": ["a", "b", "c"]}
    ragged = dr.Ragged(np.arange(12.0).reshape(6, 2), [0, 2, 3, 6], row_attrs=keys)
    matrix = dr.CSR.from_dense([[1, 0, 2], [0, 3, 0], [4, 0, 9]], row_attrs=keys, col_attrs=keys)
    lazy_ragged, lazy_matrix = dr.from_ragged(ragged), dr.from_csr(matrix)
    return {
        program.Array: np.array([2, 0]),
        dr.Ragged: ragged,
        dr.RaggedCollection: lazy_ragged,
        dr.DenseCollection: lazy_ragged.sum(axis=1),
        dr.CSR: matrix.T if transposed else matrix,
        dr.CSRCollection: lazy_matrix.T if transposed else lazy_matrix,
    }


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_result_has_its_declared_type(function, transposed, monkeypatch):
    monkeypatch.setattr(program, "assert_type", check_type)
    given = arguments(transposed)
    function(*(given[p.annotation] for p in inspect.signature(function).parameters.values()))
