"""Random rows of every kind, each with a pandas frame that says what is in them."""

import dask
import numpy as np
import pandas as pd
import pytest

import distrag as dr
from tests.checks import computed

KINDS = "ragged", "nested", "sparse", "table"
KEY_TYPES = "text", "long text", "int", "float", "time", "bool"


def random_keys(rng, kind, numbers):
    """Return a key of some type for each number. Equal numbers give equal keys."""
    if kind == "text":
        return np.array([f"é{n * 7919 % 101}-{n}" for n in numbers], str)
    if kind == "long text":
        return np.array([f"{n % 3}{'x' * 9000 if n == 1 else ''}{n}" for n in numbers], object)
    if kind == "float":
        return np.where(numbers == 2, np.nan, (numbers - 3) * rng.choice([-0.5, 0.5]))
    if kind == "time":
        return np.where(numbers == 2, np.datetime64("NaT", "s"), (numbers - 3).astype("M8[s]"))
    return numbers % 2 == 0 if kind == "bool" else (numbers - 3) * 2**58 // 8


def rows_of(kind, numbers, **attrs):
    """Return rows whose content follows from their numbers, so that `check_rows` can verify it."""
    numbers = np.asarray(numbers, np.int64)
    attrs = {"number": numbers, **attrs}
    lengths = numbers * 5 % 7
    splits = np.cumsum([0, *lengths])
    values = np.repeat(numbers, lengths) + 0.5
    if kind == "sparse":
        columns = np.arange(splits[-1]) - np.repeat(splits[:-1], lengths)
        return dr.CSR(values, columns, splits, shape=(len(numbers), 7), row_attrs=attrs)
    if kind == "nested":
        inner = np.arange(len(values) + 1) * 2
        return dr.Ragged(np.repeat(values, 2).astype("int16"), [splits, inner], row_attrs=attrs)
    ragged = dr.Ragged(np.column_stack([values, -values]), splits, row_attrs=attrs)
    if kind == "ragged":
        return ragged
    others = {"sparse": rows_of("sparse", numbers), "dense": np.outer(numbers, [1.0, 2.0])}
    return dr.table({"ragged": ragged, **others}, on=None)


def contents(rows):
    """Return the values of rows in memory as nested lists, by column."""
    if isinstance(rows, dr.Table):
        return {name: contents(rows[name]) for name in rows.columns}
    return (rows.toarray() if isinstance(rows, dr.CSR) else rows).tolist()


def check_rows(result, kind, expected):
    """Compare rows with a frame of their attributes, whose column `number` gives their content."""
    whole = computed(result)
    assert contents(whole) == contents(rows_of(kind, expected["number"]))
    for source in whole, result:
        assert set(source.row_attrs) == set(expected)
        for name in expected:
            found = pd.Series(source.row_attrs[name], name=name)
            wanted = expected[name].reset_index(drop=True)
            pd.testing.assert_series_equal(found, wanted, check_dtype=False, check_exact=True)


def lazily(rows, rng):
    """Cut rows at random, with some empty partitions. Often their sizes are unknown."""
    cuts = [0, *sorted(rng.integers(0, len(rows) + 1, rng.integers(0, 7))), len(rows)]
    make = {dr.Table: dr.from_table, dr.CSR: dr.from_csr, dr.Ragged: dr.from_ragged}[type(rows)]
    lazy = make(rows, divisions=cuts)
    if rng.integers(2):
        return lazy
    return lazy[dr.from_ragged(rows_of("ragged", np.arange(len(rows)))).lengths() >= 0]


@pytest.fixture(params=["memory", "one partition's worth", "many partitions' worth"])
def place(request, device, scratch):
    """Return a function that puts rows in memory or in a collection. A large one needs files."""
    size = 300 if "many" in request.param else "auto"
    with dask.config.set({"distrag.partition-size": size, "scheduler": "sync"}):
        yield (lambda rows, rng: rows.to(device)) if request.param == "memory" else lazily
    assert not list(scratch.iterdir())
