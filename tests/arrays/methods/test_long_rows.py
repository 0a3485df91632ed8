"""Sorting, selection, masks and standardizing, on rows at the lengths where kernels change."""

import operator

import numpy as np
import pytest

import distrag as dr
from distrag.device import to_host

LENGTHS = {
    "tiny": [0, 1, 2, 0, 0, 7] * 900,
    "medium": [15, 16, 31, 32, 33, 255, 1023, 1024, 1025, 1408, 1409, 1919, 1920, 1920, 1921, 0],
    "long": [3, 40_000, 0, 0, 16_384, 5, 16_385, 1900, 3840],
    "after empty rows": [*[0] * 5000, 9, *[0] * 5000, 2],
}


def rows_with_ties(lengths, dtype, frame=()):
    rng = np.random.default_rng(0)
    shape, dtype = (sum(lengths), *frame), np.dtype(dtype)
    values = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    if dtype.kind == "b":
        values = rng.random(shape) < 0.5
    special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf] if dtype.kind == "f" else [0, 1]
    values = np.where(rng.random(shape) < 0.3, rng.choice(np.array(special, dtype), shape), values)
    return dr.Ragged(values, dr.RaggedShape.from_lengths(lengths))


def order_of(row, descending):
    with np.errstate(invalid="ignore"):
        keys = row if not descending else -row if row.dtype.kind == "f" else ~row
    return np.argsort(keys, axis=0, kind="stable")


def assert_same_bits(result, rows):
    assert to_host(result.lengths()).tolist() == list(map(len, rows))
    expected = np.concatenate(rows)
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(to_host(result.values).view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize(
    ("dtype", "frame"),
    [("?", ()), ("i1", ()), ("u2", (3,)), ("f4", ()), ("f4", (2,)), ("i8", ()), ("f8", ())],
)
def test_sorts_and_selections_are_stable(device, lengths, dtype, frame):
    r = rows_with_ties(lengths, dtype, frame)
    x, rows = r.to(device), list(r)
    for descending in False, True:
        orders = [order_of(row, descending) for row in rows]
        values = [np.take_along_axis(row, at, 0) for row, at in zip(rows, orders, strict=True)]
        assert_same_bits(x.argsort(1, descending=descending), orders)
        assert_same_bits(x.sort(1, descending=descending), values)
        for k in 0, 1, 10, 32, 33:
            assert_same_bits(x.argtopk(k, axis=1, largest=descending), [at[:k] for at in orders])
            assert_same_bits(x.topk(k, axis=1, largest=descending), [row[:k] for row in values])


@pytest.mark.parametrize("lengths", [*LENGTHS.values(), [1024], [0]], ids=[*LENGTHS, "one", "none"])
@pytest.mark.parametrize(("dtype", "frame"), [("u1", ()), ("f4", ()), ("f8", (2,)), ("i2", (3,))])
def test_a_mask_keeps_its_items(device, lengths, dtype, frame):
    r, rng = rows_with_ties(lengths, dtype, frame), np.random.default_rng(1)
    for share in 0, 0.5, 1:
        mask = dr.Ragged(rng.random(len(r.values)) < share, r.ragged_shape)
        expected = [row[kept] for row, kept in zip(r, mask, strict=True)]
        assert_same_bits(r.to(device)[mask.to(device)], expected)


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_comparisons_are_those_of_numpy(device, compare, dtype):
    rng, shape = np.random.default_rng(0), dr.RaggedShape.from_lengths([5, 0, 700, 130])
    pool = [0, 1, 0.1, -2, np.nan, np.inf] if "float" in dtype else [0, 1, -2]
    values, by_row = (rng.choice(np.array(pool, dtype), (n, 3)) for n in (835, 4))
    x = dr.Ragged(values, shape).to(device)
    for other, expanded in [
        (0.1, 0.1),
        (np.float64(0.1), np.float64(0.1)),
        (x[:, :, ::-1], values[:, ::-1]),
        (by_row[:, None], by_row.repeat(shape.lengths(), 0)),
    ]:
        np.testing.assert_array_equal(to_host(compare(x, other).values), compare(values, expanded))


def test_signed_and_unsigned_integers_are_compared_exactly(device):
    x = dr.Ragged.from_rows([[2**60, 2**60 + 1]], dtype="uint64").to(device)
    assert (x > np.int64(2**60)).tolist() == [[False, True]]


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("frame", [(), (3,), (4,), (13,), (20,), (2, 40)])
@pytest.mark.parametrize("longest", [4096, 70_000])
def test_standardize(device, frame, longest, scale):
    rng = np.random.default_rng(0)
    lengths = [3000, 0, 1, 2500, 2047, 3333, 1000, longest, *[4000] * 12]
    rows = [(1e4 + rng.standard_normal((n, *frame))).astype(np.float32) for n in lengths]
    rows[3][:], rows[4][7], rows[5].flat[5] = 0.1, np.nan, np.inf
    result = dr.Ragged.from_rows(rows).to(device).standardize(scale=scale).to("cpu")
    for row, found in zip(rows, result, strict=True):
        if len(row := row.astype(np.float64)):
            with np.errstate(invalid="ignore"):
                deviation = row.std(axis=0)
                expected = (row - row.mean(axis=0)) / np.where(
                    scale & (deviation > 0), deviation, 1
                )
            expected = np.where(np.isfinite(deviation), expected, np.nan)
            np.testing.assert_allclose(found, expected, atol=1e-5)
