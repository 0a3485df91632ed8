"""DTW with a penalty, soft-DTW, MSM and TWE."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import scipy.sparse

import distrag as dr
from distrag.metrics import DTW, MSM, TWE, Levenshtein, SoftDTW
from tests import oracles, samples
from tests.dtw.expected import computed
from tests.metrics.agreement import assert_all_agree

MEASURES = [DTW(penalty=0.7), SoftDTW(0.5), SoftDTW(2.0, True), MSM(0.3), TWE(0.05, 0.4)]


def expected_matrix(x, y, measure):
    options = dataclasses.asdict(measure)
    options = {name: value for name, value in options.items() if name not in ("root", "normalize")}
    return np.array([[oracles.elastic(a, b, measure._name, **options) for b in y] for a in x])


def with_special_rows(seed, lengths, frame):
    rows = samples.series(seed, [*lengths, 0, 5, 6], frame)
    rows[-1][2], rows[-2][4] = np.nan, -np.inf
    return [rows[i] for i in np.random.default_rng(seed).permutation(len(rows))]


@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_every_function_under_any_partitioning(form, measure):
    x, y = with_special_rows(0, range(1, 40, 3), ()), with_special_rows(1, range(1, 70, 4), ())
    sides = (form(dr.Ragged.from_rows(rows)) for rows in (x, y))
    assert_all_agree(*sides, measure, expected_matrix(x, y, measure), rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("frame", "window", "dtype"), [((), 2, "f4"), ((3,), None, "f8"), ((3,), 0.2, "f4")]
)
@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_channels_windows_and_float64(device, measure, frame, window, dtype):
    measure, rows = dataclasses.replace(measure, window=window), [*range(1, 45, 2), 130]
    x = [row.astype(dtype) for row in with_special_rows(2, rows, frame)]
    tolerances = {"rtol": 2e-5, "atol": 2e-4} if dtype == "f4" else {"rtol": 1e-12, "atol": 1e-11}
    matrix = assert_all_agree(x, x, measure, expected_matrix(x, x, measure), **tolerances)
    np.testing.assert_array_equal(matrix, matrix.T)
    np.testing.assert_array_equal(dr.cdist(x, metric=measure), matrix)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_rows_of_several_strips(device, measure, window):
    measure = dataclasses.replace(measure, window=window)
    x, y = samples.series(0, [1100, 600, 3]), samples.series(1, [1030, 7, 513])
    assert_all_agree(x, y, measure, expected_matrix(x, y, measure), rtol=3e-5, atol=5e-3, k=2)


@pytest.mark.parametrize("measure", [DTW("cosine", penalty=0.1), SoftDTW()], ids=repr)
def test_many_channels(device, measure):
    x, y = samples.series(0, [9, 30, 17], (200,)), samples.series(1, [25, 1, 12], (200,))
    x, y = map(dr.Ragged.from_rows, (x, y))
    assert_all_agree(x, y, measure, expected_matrix(x, y, measure), rtol=2e-5)


@pytest.mark.parametrize(
    ("measure", "x", "y", "value"),
    [
        (DTW(penalty=1), [1, 3, 4, 2], [2, 5, 1], 5),
        ("msm", [1, 3, 4, 2], [2, 5, 1], 5),
        ("twe", [1, 3, 4, 2], [2, 5, 1], 8.003),
        ("soft-dtw", [0, 1, 2], [0, 2], 0.122654),
        ("soft-dtw", [0, 1, 2], [0, 1, 2], -1.190428),
        (SoftDTW(divergence=True), [0, 1, 2], [0, 2], 0.735855),
        (SoftDTW(0), [0, 1, 2], [0, 2], 1),
        (SoftDTW(1e-30), [0, 1, 2], [0, 2], 1),
    ],
)
def test_values_from_aeon_and_tslearn(device, measure, x, y, value):
    x, y = ([np.float32(row)] for row in (x, y))
    assert dr.cdist(x, y, metric=measure).item() == pytest.approx(value, abs=2e-6)


def test_dtw_takes_the_penalty_too(device):
    x, y = samples.series(0, [5, 9]), samples.series(1, [7, 4])
    expected = expected_matrix(x, y, DTW(penalty=2))
    samples.assert_close(dr.dtw.cdist(x, y, penalty=2), expected)
    assert dr.dtw.distance(x[0], y[0], penalty=2) == pytest.approx(expected[0, 0])


def test_a_sequence_has_no_divergence_from_itself(form):
    x = form(dr.Ragged.from_rows(samples.series(0, range(40))))
    assert not computed(dr.cdist(x, metric=SoftDTW(divergence=True)))[0].diagonal().any()


def test_negative_values_rank_first_and_exclusions_last(form):
    rows = dr.Ragged.from_rows([np.zeros(n, "f4") for n in (3, 9, 1, 9, 5)])
    x = form(rows, group=[0, 1, 1, 1, 1])
    distances, indices = computed(*dr.knn(x, x, k=4, metric="soft-dtw", exclude_same="group"))
    assert indices[:2].tolist() == [[1, 3, 4, 2], [0, 5, 5, 5]]
    assert distances[0, 0] < distances[0, 2] < 0 == distances[0, 3]
    assert distances[1, 1] == np.inf


@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_an_overflow_is_an_error(device, measure):
    x = np.float32([[3e38, 3e38, 3e38]])
    with pytest.raises(ValueError, match="overflow float32"):
        dr.cdist(x, -x, metric=measure)


def test_twe_refuses_positions_that_float32_would_round():
    with pytest.raises(ValueError, match=r"at most 16777216 frames.*float64"):
        dr.pairs(np.zeros((1, 2**24 + 1), "f4"), np.zeros((1, 2), "f4"), metric="twe")


@pytest.mark.parametrize("measure", [*MEASURES, Levenshtein()], ids=repr)
def test_measures_are_values(measure):
    from sklearn.base import clone
    from sklearn.neighbors import KNeighborsClassifier

    copies = pickle.loads(pickle.dumps(measure)), copy.deepcopy(measure), clone(measure)
    assert {measure, *copies, clone(KNeighborsClassifier(metric=measure)).metric} == {measure}
    assert [other == measure for other in [*MEASURES, Levenshtein()]].count(True) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        measure.window = 3


def test_a_window_in_frames_differs_from_a_fraction():
    assert len({MSM(window=1), MSM(window=1.0), MSM(1, window=np.int64(1))}) == 2


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: DTW(penalty=-1), ValueError, "penalty from 0"),
        (lambda: SoftDTW(np.nan), ValueError, "gamma from 0"),
        (lambda: SoftDTW(1e-40), ValueError, "gamma of 0, or"),
        (lambda: SoftDTW(1, "yes"), TypeError, "divergence"),
        (lambda: MSM("1"), TypeError, "c to be a real number"),
        (lambda: TWE(lam=np.inf), ValueError, "lam from 0"),
        (lambda: TWE(window=1.5), ValueError, "window"),
        (lambda: dr.cdist([[1]], metric="l2"), ValueError, "among euclidean, .*levenshtein"),
        (lambda: dr.cdist([[1]], metric=MSM), TypeError, r"MSM\(c=0.5\)"),
    ],
)
def test_bad_parameters(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("rows", "metric", "fitting"),
    [
        ([[1.0], [1.0, 2.0]], "euclidean", "'dtw', 'soft-dtw', 'msm', 'twe'. To compare"),
        ([[1], [1, 2]], "cosine", "'dtw', 'soft-dtw', 'msm', 'twe', 'levenshtein'."),
        (np.ones((2, 5, 3)), "euclidean", "'dtw', 'soft-dtw', 'msm', 'twe'.$"),
        ([[1.5], [1.0, 2.0]], "levenshtein", "'dtw', 'soft-dtw', 'msm', 'twe'."),
        (scipy.sparse.eye_array(3), "msm", "'euclidean', 'sqeuclidean', 'cosine'.$"),
        (dr.CSR.from_dense([[1]]), "levenshtein", "'euclidean', 'sqeuclidean', 'cosine'.$"),
    ],
)
def test_a_measure_that_does_not_fit_names_those_that_do(rows, metric, fitting):
    with pytest.raises(TypeError, match=f"{metric!r} does not fit .* Those that do are {fitting}"):
        dr.knn(rows, rows, metric=metric)
