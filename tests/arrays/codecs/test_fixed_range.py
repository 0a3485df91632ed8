"""FixedRange: its codes, and fitting its range to data."""

import dask.array as da
import numpy as np
import pytest

import distrag as dr
from distrag.device import device_of, to_device, to_host
from tests.samples import attrs_of, ragged

TYPES = ["int8", "uint8", "int16", "uint16"]


def matrices(dtype):
    """Yield seeded ranges, each with a matrix of values all over it."""
    rng = np.random.default_rng(np.iinfo(dtype).max)
    for _ in range(10):
        extent, shape = rng.uniform(0.1, 10), rng.integers(1, 200, 2)
        yield extent, rng.uniform(-extent * (dtype[0] == "i"), extent, shape).astype("float32")


def round_trip(codec, matrix, device):
    decoded = codec.decode(codes := codec.encode(to_device(matrix, device)))
    assert (codes.dtype, decoded.dtype, device_of(decoded)) == (codec.dtype, "float32", device)
    return to_host(decoded)


def test_range_0_keeps_whether_a_value_is_above_0(device):
    special = np.array([0, -0.0, 1e-45, -1e-45, np.inf, -np.inf], "float32")
    for matrix in (special, *(matrix for _, matrix in matrices("int8"))):
        assert np.array_equal(round_trip(dr.FixedRange("uint8", 0), matrix, device), matrix > 0)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("truncate", "shift"), [(False, 0), (True, 0), (True, 0.01), (True, -0.01)]
)
def test_the_error_is_half_a_step_plus_what_is_clamped(device, dtype, truncate, shift):
    for extent, matrix in matrices(dtype):
        codec, shifted = dr.FixedRange(dtype, extent, truncate=truncate), matrix + np.float32(shift)
        error = abs(round_trip(codec, shifted, device) - shifted).max()
        assert error < 1.1 * 0.5 * extent / np.iinfo(dtype).max + abs(shift)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("truncate", [False, True])
def test_codes_follow_the_formula_in_any_layout(device, dtype, truncate):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    matrix = rng.normal(0, 3, (70, 301)).astype("float32")
    matrix[1, :5] = [np.inf, -np.inf, 1e30, -1e30, 1]
    scale = np.float32(2) / np.float32(limits.max)
    wide = np.nan_to_num(np.rint(matrix * np.float32(1 / float(scale))).astype(float))
    wide = wide.clip(*((limits.min, limits.max) if truncate else (-(2**31), 2**31 - 1)))
    codes, codec = wide.astype("int64").astype(dtype), dr.FixedRange(dtype, 2, truncate=truncate)
    for view in (
        lambda a: a,
        lambda a: a[1:],
        lambda a: a[::-2, 3:],
        lambda a: a.T,
        lambda a: a[:0],
    ):
        encoded = codec.encode(view(to_device(matrix, device)))
        np.testing.assert_array_equal(to_host(encoded), view(codes), strict=True)
        decoded = codec.decode(view(to_device(codes, device)))
        np.testing.assert_array_equal(to_host(decoded), view(codes) * scale, strict=True)


def test_kaldis_own_examples(device):
    values = to_device(np.array([-2.5, 1, 2.01]), device)
    assert dr.FixedRange("int8", 2).encode(values).tolist() == [-128, 64, 127]
    assert dr.FixedRange("int8", 2, truncate=False).encode(values).tolist() == [97, 64, -128]
    assert dr.FixedRange("uint8", 2).encode(values)[1] == 127


def test_rows_and_lazy_forms_keep_their_form(device):
    r, codec = ragged(0, 2, (3,)), dr.FixedRange("int16", 8)
    expected = codec.decode(codec.encode(r.values))
    x = dr.from_ragged(r, npartitions=3)
    for decoded in (
        codec.decode(codec.encode(r.to(device))),
        codec.decode(codec.encode(x)).compute(),
    ):
        assert decoded.equals(dr.Ragged(expected, r.ragged_shape))
        assert attrs_of(decoded) == attrs_of(r)
    for dense in x.sum(axis=(1, 2)), da.from_array(r.values, chunks=7):
        np.testing.assert_array_equal(codec.encode(dense).compute(), codec.encode(dense.compute()))


def test_fit_takes_the_least_range_that_clamps_nothing(device):
    r = dr.Ragged.from_nested([[0.5, -3.25], [], [2.0]])
    forms = r.to(device), to_device(r.values, device), dr.from_ragged(r, npartitions=3)
    for data in (*forms, da.from_array(r.values, chunks=2)):
        assert dr.FixedRange.fit(data, "int8") == dr.FixedRange("int8", 3.25)
        assert dr.FixedRange.fit(abs(data) + 1, "uint16") == dr.FixedRange("uint16", 4.25)
        with pytest.raises(ValueError, match=r"no negative values for uint8, got -3.25. Use int8"):
            dr.FixedRange.fit(data, "uint8")
        with pytest.raises(ValueError, match="finite"):
            dr.FixedRange.fit(data * np.nan)
    assert dr.FixedRange.fit(np.array([-128], "int8")).range == 128
    assert [dr.FixedRange.fit(data, "uint8").range for data in (np.zeros(3), r[:0])] == [1, 1]


@pytest.mark.parametrize(
    "codec",
    [
        dr.FixedRange("int8", 2),
        dr.FixedRange("uint16", 2, truncate=False),
        dr.FixedRange("uint8", 0),
    ],
    ids=repr,
)
def test_nan_is_refused_in_every_form(device, codec):
    for at in (0, 299_999, 600_002):  # in any core's share, and in a last, partial pack
        values = np.ones(600_003, "float32")
        values[at] = np.nan
        with pytest.raises(ValueError, match=r"no code for NaN.*nan_to_num"):
            codec.encode(to_device(values, device))
    matrix = np.array([[1, 0], [0, 1], [np.nan, 1]])
    r, m = dr.Ragged.from_rows(matrix), dr.CSR.from_dense(matrix)
    for rows in (r.to(device), m.to(device)):
        with pytest.raises(ValueError, match="row 2 has nan"):
            codec.encode(rows)
    for lazy in (dr.from_ragged(r, npartitions=2), dr.from_csr(m), da.from_array(matrix, chunks=1)):
        codes = codec.encode(lazy)
        with pytest.raises(ValueError, match="no code for NaN"):
            codes.compute()


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(("scale", "outlier"), [(1, -1e10), (1, 1e5), (1e-9, -1.0)])
def test_fit_refuses_an_outlier_that_would_take_all_codes(device, dtype, scale, outlier):
    matrix = np.random.default_rng(0).normal(0, scale, (30, 4))
    assert dr.FixedRange.fit(matrix * 1e6, dtype).range == abs(matrix * 1e6).max()
    matrix[7, 1] = outlier
    r, m = dr.Ragged.from_rows(matrix), dr.CSR.from_dense(matrix)
    lazy = dr.from_ragged(r, npartitions=3), dr.from_csr(m), da.from_array(matrix, chunks=7)
    for data in (to_device(matrix, device), r.to(device), m.to(device), *lazy):
        with pytest.raises(ValueError, match=r"no outliers.*clip\(low, high\)"):
            dr.FixedRange.fit(data, dtype)
    assert dr.FixedRange.fit([0, 0, outlier], dtype).range == abs(outlier)


@pytest.mark.parametrize(("dtype", "far"), [("int16", [-1e10, -1e7, -1e5]), ("uint8", [999])])
def test_fit_judges_outliers_beside_typical_values(device, dtype, far):
    values = np.append(np.random.default_rng(0).random(100), far)
    with pytest.raises(ValueError, match="no outliers"):
        dr.FixedRange.fit(to_device(values, device), dtype)


def test_fit_takes_counts_that_each_get_their_own_code(device):
    assert dr.FixedRange.fit(to_device(np.float32([1] * 50 + [30000]), device)).range == 30000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dr.FixedRange("uint8", -1), ValueError, "positive range.*got -1"),
        (lambda: dr.FixedRange("uint8", np.nan), ValueError, "positive range.*got nan"),
        (lambda: dr.FixedRange("uint8", (0, 1)), TypeError, "one number"),
        (lambda: dr.FixedRange("int8", 0), ValueError, "uint8 with range 0.*got int8"),
        (lambda: dr.FixedRange("uint16", 0), ValueError, "uint8 with range 0"),
        (lambda: dr.FixedRange("int32", 1), ValueError, "'uint16'.*got 'int32'"),
        (lambda: dr.FixedRange("int8", 1).encode([1j]), TypeError, "real values"),
        (lambda: dr.FixedRange("int8", 1).decode([1.0]), TypeError, "int8, got float64"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
