"""Integers are never rounded, and no result is lost to overflow or underflow without an error."""

import numpy as np
import pytest

import distrag as dr
from distrag.device import to_device
from distrag.kernels.magnitudes import magnitudes
from distrag.metrics import precision
from tests import oracles
from tests.dtw.expected import computed, nearest
from tests.samples import assert_close, series

SECONDS, NANOSECONDS = 1_700_000_001, 1_700_000_000_000_000_001
STEPS = np.array([0, 10, 20])

CALLS = {
    "pairs": lambda x, y, **options: [dr.dtw.pairs(x, y, **options)],
    "paths": lambda x, y, **options: [dr.dtw.paths(x, y, **options).sum(axis=1)],
    "cdist": lambda x, y, **options: [dr.dtw.cdist(x, y, **options)],
    "self_cdist": lambda x, y, **options: [dr.dtw.cdist(x, **options)],
    "knn": dr.dtw.knn,
    "search": dr.dtw.search,
    "radius": lambda x, y, **options: [dr.dtw.radius_neighbors(x, y, np.inf, **options).sum()],
}


def rows(seed, scale=1.0, dtype="float32", frame=()):
    return dr.Ragged.from_rows(series(seed, [7, 9, 8, 12, 5, 6], frame, dtype)) * scale


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_time_stamps_are_not_rounded(form, dtype):
    x, y = (dr.Ragged.from_rows([SECONDS + STEPS + shift], dtype=dtype) for shift in (0, 40))
    assert dr.dtw.distance(x[0], y[0]) == 4800
    for function in (dr.dtw.pairs, dr.dtw.cdist):
        (value,) = computed(function(form(x), form(y)))
        assert (value.item(), value.dtype) == (4800, np.float64)
    assert [f.item() for f in computed(*dr.dtw.search(form(x), form(y)))] == [2900, 0, 0, 1]
    both = form(dr.concatenate([x, y]))
    assert dr.dtw.barycenter(both, window=0).tolist() == (SECONDS + STEPS + 20).tolist()
    assert sorted(dr.dtw.kmeans(both, 2).centres.tolist()) == [*x.tolist(), *y.tolist()]


def test_integers_beside_float32_stay_in_float32_only_if_it_holds_them(form):
    corpus = form(dr.Ragged.from_rows([[2.0**30]], dtype="float32"))
    for number, dtype in ((2**30 + 128, np.float32), (2**30 + 1, np.float64)):
        for sides in (([[number]], corpus), (corpus, [[number]])):
            (value,) = computed(dr.dtw.cdist(*sides))
            assert (value.item(), value.dtype) == ((number - 2**30) ** 2, dtype)
    assert dr.dtw.distance([SECONDS, np.float32(0.5)], [SECONDS + 1, 0.5]) == 1


@pytest.mark.parametrize("init", [[[0], [SECONDS]], [[0.5], [SECONDS]]])
def test_a_first_centre_is_not_rounded(device, init):
    assert dr.dtw.kmeans(np.float32([[0], [2]]), 2, init=init).centres.tolist() == [[1], [SECONDS]]
    assert dr.dtw.kmeans(np.float32([[0], [2]]), 1, init=init[:1]).centres.dtype == np.float32


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_integers_that_float64_would_round_are_refused(form, call):
    x = form(dr.Ragged.from_rows([NANOSECONDS + STEPS, STEPS]))
    with pytest.raises(ValueError, match=r"float64 holds exactly.*Subtract one origin"):
        computed(*call(x, x))


@pytest.mark.parametrize(
    "call",
    [
        lambda: dr.dtw.distance([NANOSECONDS, 0.5], [0.5]),
        lambda: dr.dtw.distance([2**63 + 1, -1], [0]),
        lambda: dr.dtw.distance([2**63 - 1], np.float32([0])),
        lambda: dr.dtw.cdist([NANOSECONDS + STEPS, np.ones(2)]),
        lambda: dr.dtw.barycenter([NANOSECONDS + STEPS]),
        lambda: dr.dtw.kmeans([[1.0], [2.0]], 2, init=[[0], [NANOSECONDS]]),
    ],
)
def test_no_other_route_rounds_such_integers(device, call):
    with pytest.raises(ValueError, match="float64 holds exactly"):
        call()


def test_large_integers_that_float64_holds_are_exact(device):
    assert dr.dtw.distance([2**60], [2**60 + 256]) == 256**2
    assert dr.dtw.distance([2**60, 0.5], [2.0**60 + 256, 0.5]) == 256**2


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    ("dtype", "scale", "message"),
    [
        ("float32", 1e-23, r"underflow float32.*astype\('float64'\)"),
        ("float32", 1e19, r"overflow float32.*astype\('float64'\)"),
        ("float64", 1e-170, "underflow float64.*Multiply"),
        ("float64", 1e160, "overflow float64.*Multiply"),
    ],
)
def test_distances_out_of_range_are_refused(form, call, dtype, scale, message):
    x, y = (form(rows(seed, scale * 3, dtype)) for seed in (0, 1))
    with pytest.raises(ValueError, match=message):
        computed(*call(x, y))


@pytest.mark.parametrize("scale", [1e-23, 1e19])
def test_clustering_refuses_them_too_and_float64_mends_it(form, scale):
    x = form(rows(0, scale))
    for cluster in (dr.dtw.barycenter, lambda x: dr.dtw.kmeans(x, 2, init=x[:2])):
        with pytest.raises(ValueError, match="float64"):
            cluster(x)
    assert_close(dr.dtw.barycenter(x.astype("f8")).astype("f4") / scale, dr.dtw.barycenter(rows(0)))


def test_an_inertia_that_overflows_is_refused(device):
    with pytest.raises(ValueError, match="overflow float64"):
        dr.dtw.barycenter([[6e153], [-6e153]] * 9)


@pytest.mark.parametrize("options", [{}, {"root": True, "normalize": True}])
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cityblock", "cosine", "hypot"])
def test_every_scale_gives_the_right_values_or_an_error(device, metric, options):
    refused = []
    for power in [*range(-42, 38), 37.5]:
        x, y = (rows(seed, 10.0**power, frame=(3,)) for seed in (0, 1))
        expected = nearest(oracles.cdist(list(x), list(y), metric=metric, **options), 3)
        try:
            distances, indices = dr.dtw.knn(x, y, k=3, metric=metric, **options)
        except ValueError as error:
            refused.append((power, "float64" in str(error)))
        else:
            np.testing.assert_allclose(distances, expected[0], rtol=1e-4)
            assert indices.tolist() == expected[1].tolist()
    fine = {"cosine": 99, "cityblock": 33}.get(metric, 16)
    assert all(abs(power) > fine and names_float64 for power, names_float64 in refused)


def test_tiny_rows_are_noticed_among_ordinary_rows_and_channels(form):
    mixed = dr.concatenate([rows(0), rows(1, 1e-23)])
    beside_ones = dr.Ragged.from_rows([np.c_[row, np.ones_like(row)] for row in rows(1, 1e-23)])
    for x in (mixed, beside_ones):
        with pytest.raises(ValueError, match="underflow"):
            computed(*dr.dtw.knn(form(x), form(x)))


def test_a_few_tiny_values_and_true_zeros_are_not_refused(form):
    x = [[1, 1e-30, 2], [1, 0, 2], [0, 0], [0], [], [np.inf], [np.nan], [3, 1e-44, 4]]
    x = dr.Ragged.from_rows([*x, [1e-23]], dtype="float32")
    expected = oracles.cdist(list(x[:-1]), list(x[:-1]))
    assert_close(*computed(dr.dtw.cdist(form(x[:-1]))), expected, atol=1e-38)
    tiny = rows(0, 1e-23)
    stretched = dr.Ragged.from_rows([row.repeat(2) for row in tiny])
    assert computed(dr.dtw.pairs(form(tiny), form(stretched)))[0].tolist() == [0] * 6
    found = dr.dtw.search(form(x[-1:]), form(dr.Ragged.from_rows([np.float32([5, 1e-23, 5])])))
    assert [field.item() for field in computed(*found)] == [0, 0, 1, 2]


def test_a_window_that_parts_stretched_copies_is_noticed(device):
    a, b = np.float32([[1, 0, 0, 0], [1, 1, 1, 0]]) * np.float32(1e-23)
    assert dr.dtw.distance(a, b) == 0
    with pytest.raises(ValueError, match="underflow"):
        dr.dtw.distance(a, b, window=0)


@pytest.mark.parametrize("find", [dr.dtw.knn, dr.dtw.search])
def test_a_huge_row_is_refused_only_where_it_is_a_neighbour(form, find):
    huge = dr.Ragged.from_rows([[np.inf], [], *[[1e30]] * 20], dtype="float32")
    x, y = form(rows(0)), form(dr.concatenate([huge, rows(1)]))
    expected = computed(*find(rows(0), rows(1), k=6))
    distances, indices, *_ = computed(*find(x, y, k=6))
    assert distances.tolist() == expected[0].tolist()
    assert indices.tolist() == (expected[1] + 22).tolist()
    with pytest.raises(ValueError, match="overflow"):
        computed(*find(x, y, k=7))


def test_a_huge_row_lies_outside_a_radius_unless_its_root_may_not(form):
    x, y = (form(dr.Ragged.from_rows(own, dtype="f4")) for own in ([[0]], [[1e20], [1], [np.inf]]))
    assert computed(dr.dtw.radius_neighbors(x, y, 1e30).sum())[0] == 1
    with pytest.raises(ValueError, match="overflow"):
        computed(dr.dtw.radius_neighbors(x, y, 1e30, root=True).sum())


def test_ordinary_values_get_no_second_look(device, monkeypatch):
    monkeypatch.setattr(precision, "namespace", None)
    x = dr.Ragged.from_rows([*rows(0), [0, 0], [], [np.nan], [np.inf]], dtype="float32")
    for call in CALLS.values():
        call(x, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 33, 700_001])
def test_magnitudes_pass_over_zeros_and_values_that_are_not_finite(device, dtype, size):
    limits, values = np.finfo(dtype), np.zeros(size + 3, dtype)
    assert magnitudes(to_device(values[:0], device)) == (np.inf, 0, True)
    assert magnitudes(to_device(-values, device)) == (np.inf, 0, True)
    values[[size // 2, -1]] = -limits.smallest_subnormal, -limits.max
    for special in (1, np.nan, -np.inf):
        values[-2] = special
        found = magnitudes(to_device(values, device))
        assert found == (limits.smallest_subnormal, limits.max, special == 1)
