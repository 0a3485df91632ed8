"""Missing values, quantiles, differences and interpolation, against pandas."""

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.device import to_host

pd = pytest.importorskip("pandas")

LENGTHS = [9, 0, 1, 40, 3, 2, 0, 17, 4]


def gappy(dtype="float64", offset=0.0):
    """Return rows of two channels, of which a third is NaN, as is one row and one row's channel."""
    rng = np.random.default_rng(0)
    rows = [rng.normal(offset, 3, (n, 2)).round(1) for n in LENGTHS]
    for row in rows:
        row[rng.random(row.shape) < 0.3] = np.nan
    rows[4][:], rows[7][:, 0] = np.nan, np.nan
    return dr.Ragged.from_rows(rows, dtype=dtype, row_attrs={"kind": list("abbacbdab")})


def frames_of(rows):
    return [pd.DataFrame(row.astype(float)) for row in rows]


def result(value):
    (value,) = dask.compute(value)
    return to_host(value.values if isinstance(value, dr.Ragged) else value)


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 0), ("float64", 1e9)])
@pytest.mark.parametrize(
    "name", ["sum", "mean", "var", "std", "min", "max", "median", "any", "all"]
)
def test_reductions_skip_nan(form, name, dtype, offset):
    r, options = gappy(dtype, offset), {"ddof": 1} if name in ("var", "std") else {}
    ours, (whole,) = getattr(form(r), name), frames_of([r.values])
    for axis, theirs in [
        (1, [getattr(frame, name)() for frame in frames_of(r)]),
        (2, getattr(whole, name)(axis=1)),
        ((0, 1), getattr(whole, name)()),
        (None, getattr(pd.Series(whole.to_numpy().ravel()), name)()),
    ]:
        np.testing.assert_allclose(result(ours(axis, skipna=True, **options)), theirs, 1e-5, 1e-5)


def test_positions_count_the_nan_that_they_skip(form):
    r = dr.Ragged.from_rows([[np.nan, np.nan], [], [np.nan, -np.inf], [np.nan, 2, np.nan, 1, 2]])
    x = form(r)
    assert result(x.argmax(axis=1, skipna=True)).tolist() == [-1, -1, 1, 1]
    assert result(x.argmin(axis=1, skipna=True)).tolist() == [-1, -1, 1, 3]
    assert [result(form(r[:n]).argmax(skipna=True)) for n in (2, 3, 4)] == [-1, 3, 5]
    assert result(x.max(axis=1, skipna=True, initial=0)).tolist() == [0, 0, 0, 2]
    np.testing.assert_allclose(result(x.logsumexp(skipna=True)), np.log(np.exp([2, 1, 2]).sum()))
    np.testing.assert_array_equal(result(np.nanmax(x, axis=1)), [np.nan, np.nan, -np.inf, 2])


@pytest.mark.parametrize("by", [None, "kind"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_standardize_skips_nan(form, by, dtype):
    r = gappy(dtype)
    labels = r.row_ids() if by is None else r.row_attrs[by][r.row_ids()]
    frame = frames_of([r.values])[0]
    groups = frame.groupby(labels)
    deviations = groups.transform("std", ddof=0)
    expected = (frame - groups.transform("mean")) / deviations.where(deviations > 0, 1)
    np.testing.assert_allclose(result(form(r).standardize(by=by, skipna=True)), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["sum", "mean", "std", "min", "max", "count"])
def test_groups(form, name):
    r, options = gappy(), {"ddof": 1} if name == "std" else {}
    kinds = pd.Categorical(r.row_attrs["kind"][r.row_ids()], list("abcd"))
    theirs = getattr(frames_of([r.values])[0].groupby(kinds, observed=False), name)()
    ours = getattr(form(r).groupby("kind"), name)(skipna=True, **options)
    np.testing.assert_allclose(result(ours), theirs)


def test_extremes_of_groups_without_skipna(form):
    r = dr.Ragged.from_nested([[3, 1], [7], [], [2**62 + 1]], row_attrs={"kind": list("babb")})
    groups = form(r).groupby("kind")
    assert [result(groups.min()).tolist(), result(groups.max()).tolist()] == [
        [7, 1],
        [7, 2**62 + 1],
    ]
    assert np.isnan(result(form(gappy()).groupby("kind").max())[:3]).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64"])
def test_quantiles(form, dtype):
    r, levels = np.nan_to_num(gappy()).astype(dtype), [0, 0.13, 0.5, 0.9, 1]
    x, tolerance = form(r), {"rtol": 1e-3 if dtype == "float16" else 1e-6, "atol": 1e-9}
    theirs = [frame.quantile(levels) for frame in frames_of(r)]
    np.testing.assert_allclose(result(x.quantile(levels, axis=1)), theirs, **tolerance)
    for axis, flat_axis in ((0, 1), 0), (None, None):
        theirs = np.quantile(r.values.astype(float), levels, flat_axis)
        np.testing.assert_allclose(result(x.quantile(levels, axis)), theirs, **tolerance)
    assert x.quantile(0.5, axis=1, keepdims=True).shape[1:] == (1, 2)


def test_quantiles_of_nan_infinity_and_nothing(form):
    x = form(dr.Ragged.from_rows([[1, np.nan], [], [-np.inf, 1, np.inf], [np.inf, np.inf]]))
    np.testing.assert_array_equal(result(np.median(x, axis=1)), [np.nan, np.nan, 1, np.inf])
    assert np.isnan([result(x.median()), result(x[:, :0].median(skipna=True))]).all()
    assert result(x.quantile([0, 0.4, 1], skipna=True)).tolist() == [-np.inf, 1, np.inf]
    with pytest.raises(ValueError, match="q from 0 to 1"):
        x.quantile(90, axis=1)


@pytest.mark.parametrize("periods", [1, 3, 0, -2, 1000])
def test_diff(form, periods):
    r = gappy("float32")
    theirs = pd.concat([pd.DataFrame(row).diff(periods) for row in r])
    np.testing.assert_array_equal(result(form(r).diff(periods)), theirs, strict=False)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_diff_of_large_integers_is_exact(device, dtype):
    r = dr.Ragged.from_rows([np.array([2**62 + 1, 2**62 + 4, 2**62], dtype)]).to(device)
    np.testing.assert_array_equal(result(r.diff()), [np.nan, 3, -4])


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("limit_direction", ["forward", "backward", "both"])
def test_interpolate(form, limit, limit_direction):
    r, options = gappy(), {"limit": limit, "limit_direction": limit_direction}
    ticks = dr.Ragged(
        np.random.default_rng(0).integers(1, 9, len(r.values)), r.row_splits()
    ).cumsum()
    pairs = list(zip(frames_of(r), ticks, strict=True))
    theirs = pd.concat([frame.interpolate(**options) for frame, _ in pairs])
    np.testing.assert_allclose(result(form(r).interpolate(**options)), theirs, atol=1e-12)
    theirs = pd.concat([frame.set_axis(at).interpolate("index", **options) for frame, at in pairs])
    ours = form(r).interpolate(form(ticks + 2**62), **options)
    np.testing.assert_allclose(result(ours), theirs, atol=1e-12)


def test_interpolate_checks_its_times():
    r = dr.Ragged.from_rows([[1, np.nan, 3]])
    for times, message in ([0, 2, 1], "rise"), ([0, 1], "length"):
        with pytest.raises(ValueError, match=message):
            r.interpolate(dr.Ragged.from_rows([times]))
