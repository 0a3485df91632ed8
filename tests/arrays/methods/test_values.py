import awkward as ak
import numpy as np
import pytest
import scipy.special

import distrag as dr
from distrag.arrays.steps import unique
from distrag.device import to_host
from tests import oracles
from tests.checks import LAYOUTS, at_depth, attrs_at, check, leaves
from tests.samples import assert_close, attrs_of, ragged, series, smallest_positive


def along(r, axis, function):
    """Apply a NumPy function to each innermost list, along its frames or one of its dense axes."""
    depth, frame = r.shape.count(None), r.values.shape[1:]

    def one(frames):
        return (
            function(np.array(frames).reshape(-1, *frame), axis - depth).tolist() if frames else []
        )

    return at_depth(depth, one, r.tolist())


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
def test_operations_along_a_line(form, depth, frame):
    r = ragged(3, depth, frame)
    x = form(r)

    def falling(a, axis):
        return np.argsort(-a, axis, kind="stable")

    def top(a, axis):
        return a.take(range(min(2, a.shape[axis])), axis)

    for axis in range(depth, r.ndim):
        check(x.sort(axis), along(r, axis, np.sort), attrs_of(r))
        check(x.argsort(axis, descending=True), along(r, axis, falling), dtype="int64")
        check(x.topk(2, axis=axis), along(r, axis, lambda a, i: top(-np.sort(-a, i), i)))
        check(x.argtopk(2, axis=axis), along(r, axis, lambda a, i: top(falling(a, i), i)))
        check(x.cumsum(axis), along(r, axis, np.cumsum), dtype="float32")
        check(x.normalize(axis, log=True), along(r, axis, scipy.special.log_softmax))
        shares = along(r, axis, lambda a, i: (a + 6) / (a + 6).sum(i, keepdims=True))
        check((x + 6).normalize(axis), shares)
    check(x[x.argsort()], along(r, depth, np.sort))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64"])
def test_sorting_agrees_with_awkward(device, dtype):
    r = ragged(4, 2, dtype=dtype)
    x, theirs = r.to(device), ak.Array(r.tolist())
    for descending in (False, True):
        check(x.sort(descending=descending), ak.sort(theirs, ascending=not descending).tolist())
        order = ak.argsort(theirs, ascending=not descending, stable=True)
        check(x.argsort(descending=descending), order.tolist())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normalize_at_the_extremes(form, dtype):
    tiny = 1e-310 if dtype == "float64" else 1e-37
    x = form(dr.Ragged.from_nested([[-1e30, -1e30], [1, -1], [0, 0], [tiny, tiny]], dtype=dtype))
    check(x.normalize(), [[0.5, 0.5], [np.inf, -np.inf], [0, 0], [0.5, 0.5]])
    check(x[:1].normalize(log=True), [[np.log(0.5)] * 2])


def test_nan_sorts_last_and_zeros_stay_zeros(form):
    x = form(dr.Ragged.from_nested([[np.nan, 0.0, -np.inf, -0.0, -np.nan, 2.0], [0.0, 0.0]]))
    check(x.argsort(), [[2, 1, 3, 5, 0, 4], [0, 1]])
    check(x.argsort(descending=True), [[5, 1, 3, 2, 0, 4], [0, 1]])
    check(x.normalize()[1:], [[0, 0]])


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
@pytest.mark.parametrize(("beam", "max_items"), [(1.5, None), (np.inf, 2)])
def test_prune(form, depth, frame, beam, max_items):
    r = ragged(6, depth, frame)
    x = form(r)
    for axis in range(depth + 1):

        def pruned(items, below=r.ndim - axis - 1):
            scores = {i: max(v) for i, item in enumerate(items) if (v := leaves(item, below))}
            good = [i for i in scores if scores[i] >= max(scores.values()) - beam]
            return [items[i] for i in sorted(sorted(good, key=lambda i: -scores[i])[:max_items])]

        check(x.prune(beam, axis=axis, max_items=max_items), at_depth(axis, pruned, r.tolist()))


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
def test_unique(form, depth, frame):
    r = ragged(7, depth, frame, "int16")[[0, 1, 2, 1, 3, 4, 0, 5, 6, 7, 8, 8]] // 16
    x = form(r)

    def firsts(items):
        return [i for i, item in enumerate(items) if items.index(item) == i]

    oracles = [
        lambda items: [items[i] for i in firsts(items)],
        firsts,
        lambda items: [firsts(items).index(items.index(item)) for item in items],
        lambda items: [items.count(items[i]) for i in firsts(items)],
    ]
    for axis in range(depth + 1):
        results = x.unique(axis, return_index=True, return_inverse=True, return_counts=True)
        for result, oracle in zip(results, oracles, strict=True):
            check(result, at_depth(axis, oracle, r.tolist()))
    assert attrs_of(x.unique()) == attrs_at(r, firsts(r.tolist()))


def test_unique_goes_by_content_even_if_all_hashes_collide(form, monkeypatch):
    monkeypatch.setattr(unique, "mixed", lambda words: words * np.uint64(0))
    rows = [[[0, 17489774]], [[104730, 0]], [[0], [17489774]], [[0, 17489774], []], [], [[]]]
    check(form(dr.Ragged.from_nested(rows + rows[::-1])).unique(), rows)
    check(form(dr.Ragged.from_nested([[np.nan, 0.0], [-np.nan, -0.0]])).unique(), [[np.nan, 0]])


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS[:4])
@pytest.mark.parametrize("scale", [True, False])
def test_standardize_by_row_and_by_speaker(form, depth, frame, scale):
    r = ragged(8, depth, frame or ((1,) if depth > 1 else ()))
    x = form(r)
    for by, groups in (None, np.arange(len(r))), ("speaker", r.row_attrs["speaker"]):
        owners = np.repeat(groups, [len(leaves(row, depth)) for row in r.tolist()])
        expected = r.values.astype(float)
        for group in set(owners):
            own = expected[owners == group]
            expected[owners == group] = oracles.standardize(own) if scale else own - own.mean(0)
        lists = dr.Ragged(expected, r.ragged_shape).tolist()
        check(x.standardize(by=by, scale=scale), lists, attrs_of(r), "float32")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("frame", [(), (3,), (80,), (300,), (2, 5)])
def test_standardize(device, frame, dtype):
    rows = series(1, [0, 1, 2, 255, 256, 257, 0, 1000, 0], frame, dtype)
    rows += [np.full((7, *frame), 0.1, dtype), series(2, [50], frame, dtype)[0] + 1000]
    r = dr.Ragged.from_rows(rows).to(device)
    result = r.standardize()
    assert (result.dtype, result.device) == (dtype, device)
    expected = np.concatenate([oracles.standardize(row) for row in rows])
    assert_close(result.values, expected, atol=1e-10)
    assert not result[9].any()
    assert np.array_equal(to_host(r.values), np.concatenate(rows))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_standardize_near_the_limits(device, dtype):
    signs = np.array([-1, 1, -1, 1], dtype)
    rows = [signs * np.finfo(dtype).max, signs * smallest_positive(dtype, device)]
    assert_close(dr.Ragged.from_rows(rows).to(device).standardize().values, [*signs, *signs])


def test_standardize_spans_inner_axes_and_contains_nan(device):
    r = dr.Ragged.from_nested([[[1.0], [], [3.0]], [[np.nan, 1.0]], [[np.inf], [2.0]], [[5.0]]])
    assert_close(r.to(device)[..., None].standardize().values[:, 0], [-1, 1, *[np.nan] * 4, 0])


@pytest.mark.parametrize(
    ("dtype", "result"), [("int16", "float32"), ("int64", "float64"), ("float16", "float32")]
)
def test_standardize_promotes(device, dtype, result):
    r = dr.Ragged.from_nested([[2, 4]], dtype=dtype).to(device).standardize()
    assert (r.dtype, r.tolist()) == (result, [[-1, 1]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.sort(axis=1), ValueError, "from 2 to 3, got 1"),
        (lambda x: x.topk(-1), ValueError, "k to be at least 0"),
        (lambda x: x.prune("a"), TypeError, "beam to be a real number"),
        (lambda x: x.sample(frac="a"), TypeError, "frac to be a real number"),
        (lambda x: x.sample(frac=np.nan), ValueError, "frac to be finite"),
        (lambda x: x.var(ddof="a"), TypeError, "ddof to be a real number"),
        (lambda x: x.groupby("key").std(ddof=[1]), TypeError, "ddof to be a real number"),
        (lambda x: x.prune(np.nan), ValueError, "beam of 0 or more"),
        (lambda x: x.unique(axis=3), ValueError, "dense axis keeps its size"),
        (lambda x: (x * 1j).sort(), TypeError, "real values for sorting"),
        (lambda x: x.standardize(by="who"), KeyError, "got 'who'"),
    ],
)
def test_bad_input(form, call, error, message):
    with pytest.raises(error, match=message):
        call(form(ragged(0, 2, (2,))))
