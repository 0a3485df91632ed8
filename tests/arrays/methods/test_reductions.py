import warnings

import awkward as ak
import dask
import dask.array as da
import numpy as np
import pytest
import scipy.special

import distrag as dr
from distrag.device import device_of, namespace, to_device, to_host
from tests.checks import LAYOUTS, assert_lists_close, at_depth, check, computed, leaves
from tests.samples import attrs_of, ragged

OF_NOTHING = {
    "sum": 0,
    "mean": np.nan,
    "var": np.nan,
    "std": np.nan,
    "min": np.inf,
    "max": -np.inf,
    "argmin": -1,
    "argmax": -1,
    "logsumexp": -np.inf,
    "any": False,
    "all": True,
}


def reduced(r, name, axes, keepdims=False):
    depth, frame = r.shape.count(None), r.values.shape[1:]
    outermost = min(*axes, depth + 1)
    function = scipy.special.logsumexp if name == "logsumexp" else getattr(np, name)

    def one(item):
        frames = np.array(leaves(item, depth + 1 - outermost), float).reshape(-1, *frame)
        moved = [0, *(axis - depth for axis in axes if axis > depth)]
        kept = [1 if i in moved else n for i, n in enumerate(frames.shape)][1:]
        shape = [1] * (depth + 1 - outermost) + kept
        if not keepdims:
            shape = [n for i, n in enumerate(frames.shape) if i not in moved]
        if not len(frames):
            return np.full(shape, OF_NOTHING[name]).tolist()
        frames = np.moveaxis(frames, moved, range(len(moved))).reshape(-1, int(np.prod(shape)))
        return function(frames, axis=0).reshape(shape).tolist()

    return at_depth(outermost, one, r.tolist())


def axis_sets(depth, frame):
    inner = [tuple(range(first, depth + 1)) for first in range(depth + 2)]
    dense = [(), *((depth + 1 + axis,) for axis in range(len(frame)))]
    return [axes for axes in (a + b for a in inner for b in dense) if axes]


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
def test_every_reduction_over_every_axis(form, depth, frame):
    r = ragged(depth, depth, frame)
    x, rng = form(r), np.random.default_rng(0)
    for axes in axis_sets(depth, frame):
        check(x.sum(axis=axes), reduced(r, "sum", axes), attrs_of(r), "float32")
        for name in OF_NOTHING:
            keepdims = rng.random() < 0.5
            result = computed(getattr(x, name)(axis=axes, keepdims=keepdims))
            assert_lists_close(result.tolist(), reduced(r, name, axes, keepdims))


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_agrees_with_awkward(device, depth):
    r = ragged(5, depth)
    theirs = ak.Array(r.tolist())
    for name in set(OF_NOTHING) - {"logsumexp"}:
        with warnings.catch_warnings(action="ignore"):
            expected = ak.fill_none(getattr(ak, name)(theirs, axis=-1), OF_NOTHING[name])
        check(getattr(r.to(device), name)(axis=-1), expected.tolist())


@pytest.mark.parametrize("channels", [1, 2, 3, 13, 32, 80])
def test_rows_on_every_side_of_a_tile_boundary(device, channels):
    rng = np.random.default_rng(channels)
    edges = [n + d for n in (32, 256, 512, 1024, 2048) for d in (-1, 0, 1)]
    lengths = np.concatenate(
        [rng.permutation([*edges, 20_000, *rng.integers(0, 9, 600)]), [0] * 4200, [3]]
    )
    values = rng.integers(-999, 999, (lengths.sum(), channels)).astype("float32")
    r = dr.Ragged(values, dr.RaggedShape.from_lengths(lengths)).to(device)
    rows = [row.astype(float) for row in np.split(values, np.cumsum(lengths)[:-1])]
    for name in ("sum", "max", "argmin", "var"):
        nothing = np.full(channels, OF_NOTHING[name])
        expected = [getattr(row, name)(axis=0) if len(row) else nothing for row in rows]
        np.testing.assert_allclose(to_host(getattr(r, name)(axis=1)), expected, rtol=1e-7)
    running = np.concatenate([row.cumsum(axis=0) for row in rows])
    np.testing.assert_array_equal(to_host(r.cumsum().values), running)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int32", "uint64", "float16", "float64"]
)
def test_types(form, dtype):
    rows = [np.array(row).astype(dtype) for row in ([100, 100, 27], [0, 1], [127])]
    x = form(dr.Ragged.from_rows(rows))
    for name in ("sum", "mean", "var", "max", "argmax", "all"):
        expected = [getattr(row, name)() for row in rows]
        result = computed(getattr(x, name)(axis=1))
        assert result.dtype == ("int64" if (name, dtype) == ("sum", "uint8") else expected[0].dtype)
        np.testing.assert_allclose(to_host(result), expected, rtol=2e-3)
    assert computed(x.sum()) == sum(map(float, np.concatenate(rows)))


def test_complex_values_have_sums_and_means(form):
    x = form(dr.Ragged.from_nested([[1 + 2j, 3j], [], [5]], dtype="complex64"))
    check(x.sum(axis=1), [1 + 5j, 0j, 5 + 0j], dtype="complex64")
    check(x.mean(), (6 + 5j) / 3)
    with pytest.raises(TypeError, match="real values for max"):
        x.max()


def test_initial_takes_part_in_every_row_once(form):
    x = form(dr.Ragged.from_nested([[1.0, 5.0], [], [3.0], [2.0]]))
    check(x.sum(axis=1, initial=10), [16, 10, 13, 12])
    check(x.sum(initial=10), 21)
    check(x.max(axis=1, initial=3), [5, 3, 3, 3])
    check(x.min(initial=0.5), 0.5)
    check(x.argmax(axis=1, initial=3), [1, -1, 0, -1])
    check(x.argmin(axis=1, initial=2), [0, -1, -1, 0])
    check(x.logsumexp(axis=1, initial=0)[1:3], [0, np.logaddexp(0, 3)])
    check(x.any(axis=1, initial=True), [True] * 4)
    check(x.var(axis=1, ddof=1), [8, np.nan, np.nan, np.nan])


def test_nan_infinity_and_nothing(form):
    nan, inf = np.nan, np.inf
    x = form(dr.Ragged.from_nested([[], [-inf, -inf], [1, nan, nan], [inf, 2], [-1000, -1000]]))
    check(x.max(axis=1), [-inf, -inf, nan, inf, -1000])
    check(x.argmax(axis=1), [-1, 0, 1, 0, 0])
    check(x.logsumexp(axis=1), [-inf, -inf, nan, inf, np.log(2) - 1000])
    check(x.mean(axis=1), [nan, -inf, nan, inf, -1000])
    check(x.var(axis=1), [nan, nan, nan, nan, 0])
    check(x.argmin(), 3)
    check(x[:2].argmax(), 0)
    for name, nothing in OF_NOTHING.items():
        check(getattr(x[:0], name)(), nothing)
    assert computed(x[:1].astype("int8").max(axis=1)).tolist() == [-128]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_variance_far_from_zero(form, dtype):
    values = (1e6 + np.random.default_rng(0).standard_normal(9000)).astype(dtype)
    x = form(dr.Ragged(values, [0, 10, 5000, 5000, 9000], row_attrs={"all": [0] * 4}))
    exact = values.astype(float) - 1e6
    rtol = 1e-7 if dtype == "float32" else 1e-10
    results = [x.var(axis=1)[1], x.var(), x.groupby("all").var()]
    for result, expected in zip(
        results, [exact[10:5000].var(), exact.var(), exact.var()], strict=True
    ):
        np.testing.assert_allclose(computed(result).item(), expected, rtol=rtol)


def test_float32_sums_do_not_drift_over_100_million_values(device):
    values = namespace(to_device(np.empty(0), device)).full(10**8, 0.1, "float32")
    r, exact = dr.Ragged(values, [0, 10**8]), np.float32(float(np.float32(0.1)) * 10**8)
    assert float(r.sum(axis=1)[0]) == float(r.cumsum().values[-1]) == exact
    assert float(r.mean()) == np.float32(0.1)


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS[:4])
def test_groupby(form, depth, frame):
    r = ragged(1, depth, frame, rows=14)
    speakers = np.array(["b", "a", "long name"])[r.row_attrs["speaker"]]
    speakers[np.flatnonzero(r.lengths() == 0)[0]] = "c"
    groups = form(r.with_row_attrs(speaker=speakers)).groupby("speaker")
    keys = ["a", "b", "c", "long name"]
    members = [r[speakers == key] for key in keys]
    assert computed(groups.keys).tolist() == keys
    check(groups.size(), [len(rows) for rows in members])
    check(groups.count(), [len(rows.values) for rows in members])
    for name in ("sum", "mean", "var", "std"):
        check(getattr(groups, name)(), [reduced(rows, name, range(depth + 1)) for rows in members])


def test_numpy_functions_and_result_devices(form, device):
    r = ragged(2)
    x = form(r)
    for function in (np.sum, np.mean, np.std, np.max, np.argmin, np.any):
        check(function(x), function(r.values).tolist())
    check(x.lengths().mean(), len(r.values) / len(r))
    assert device_of(computed(x.sum(axis=1))) == ("cpu" if form.is_lazy else device)
    assert dask.is_dask_collection(x.sum()) == form.is_lazy


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.sum(axis=0), ValueError, r"as in axis=\(0, 1, 2\), got axis=\(0,"),
        (lambda x: x.sum(axis=1), ValueError, r"as in axis=\(1, 2\)"),
        (lambda x: x.sum(axis=3), ValueError, "axis 3 is out of bounds"),
        (lambda x: x.sum(axis=(2, -1)), ValueError, "each axis once"),
        (lambda x: x.sum(dtype="int32"), TypeError, "dtype that holds the sum"),
        (lambda x: x.astype("int8").max(initial=0.5), ValueError, "int8 holds, got 0.5"),
        (lambda x: x.groupby("who"), KeyError, "'speaker'.*got 'who'"),
    ],
)
def test_bad_input(form, call, error, message):
    with pytest.raises(error, match=message):
        call(form(ragged(0, 2)))


def test_dask_does_not_cut_lazy_keys_short():
    rows = dr.Ragged.from_rows([[1], [2], [3]], row_attrs={"name": ["anna", "bo", "bertha"]})
    keys = dr.from_ragged(rows, npartitions=2).groupby("name").keys
    assert da.concatenate([keys, np.array(["zz"])]).compute().tolist() == [
        "anna",
        "bertha",
        "bo",
        "zz",
    ]
