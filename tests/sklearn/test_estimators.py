import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn import neighbors
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import distrag as dr
from distrag.metrics import DTW, MSM, SoftDTW
from distrag.sklearn import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    TimeSeriesKMeans,
)


def waves(count, seed=0, channels=2, lengths=(12, 20), noise=0.6):
    """Return noisy sequences of three shapes, as (time, channels), and the shapes' numbers."""
    rng, kinds = np.random.default_rng(seed), np.arange(count) % 3
    times = (np.linspace(0, 3, size)[:, None] for size in rng.integers(*lengths, count))
    clean = (
        np.cos(kind * time + np.arange(channels)) for kind, time in zip(kinds, times, strict=True)
    )
    return [row + noise * rng.standard_normal(row.shape) for row in clean], kinds


def plain_dtw(queries, rows):
    def value(a, b):
        table = np.full((len(a) + 1, len(b) + 1), np.inf)
        table[0, 0] = 0
        for i, j in np.ndindex(len(a), len(b)):
            least = min(table[i, j], table[i, j + 1], table[i + 1, j])
            table[i + 1, j + 1] = ((a[i] - b[j]) ** 2).sum() + least
        return table[-1, -1]

    return np.array([[value(a, b) for b in rows] for a in queries])


@pytest.fixture(scope="module")
def job():
    (train, labels), (test, _) = waves(15), waves(6, seed=1)
    test.append(train[4])
    return train, labels, test, plain_dtw(train, train), plain_dtw(test, train)


def inapplicable(estimator):
    if getattr(estimator, "metric", "dtw") == "euclidean":
        return {}
    checks = "n_features_in", "n_features_in_after_fitting", "classifiers_train"
    checks += "regressors_train", "transformer_general"
    return {f"check_{name}": "Sequences may have any length." for name in checks}


KINDS = KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer


@pytest.mark.parametrize(
    "estimator",
    [kind(metric=metric) for kind in KINDS for metric in ("euclidean", "dtw")]
    + [TimeSeriesKMeans(2, n_init=1, max_iter=5)],
    ids=repr,
)
def test_scikit_learns_own_checks(estimator):
    check_estimator(estimator, expected_failed_checks=inapplicable(estimator), on_skip=None)


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: 1 / (1 + d)])
def test_predictions_equal_scikit_learns_from_the_distances(form, job, weights):
    train, labels, test, within, across = job
    x, queries = (form(dr.Ragged.from_rows(rows)) for rows in (train, test))
    names, targets = np.array(["c", "a", "b"])[labels], np.c_[labels, np.arange(15)]
    for kind, y in (KNeighborsClassifier, names), (KNeighborsRegressor, targets):
        ours = kind(4, weights=weights).fit(x, y)
        theirs = getattr(neighbors, kind.__name__)(4, weights=weights, metric="precomputed")
        theirs.fit(within, y)
        method = "predict_proba" if y is names else "predict"
        np.testing.assert_allclose(getattr(ours, method)(queries), getattr(theirs, method)(across))
        if y is names:
            assert ours.predict(queries).tolist() == theirs.predict(across).tolist()
    np.testing.assert_allclose(ours.kneighbors(), theirs.kneighbors())


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_the_graph_equals_scikit_learns(form, job, mode):
    train, _, test, within, across = job
    ours = KNeighborsTransformer(mode=mode, n_neighbors=3)
    theirs = neighbors.KNeighborsTransformer(mode=mode, n_neighbors=3, metric="precomputed")
    for found, expected in [
        (ours.fit_transform(form(dr.Ragged.from_rows(train))), theirs.fit_transform(within)),
        (ours.transform(test), theirs.transform(across)),
    ]:
        np.testing.assert_array_equal(found.indices, expected.indices)
        np.testing.assert_allclose(found.data, expected.data)


LAYOUTS = {
    "ragged": dr.Ragged.from_rows,
    "collection": lambda rows: dr.from_ragged(dr.Ragged.from_rows(rows), npartitions=2),
    "list": list,
    "tslearn": lambda rows: dr.Ragged.from_rows(rows).to_padded(fill_value=np.nan),
    "dask": lambda rows: da.from_array(LAYOUTS["tslearn"](rows), chunks=(5, -1, -1)),
    "aeon": lambda rows: [row.T for row in rows],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_neighbours(job, layout):
    train, labels, test, _, across = job
    model = KNeighborsClassifier(2).fit(LAYOUTS[layout](train), labels)
    model = pickle.loads(pickle.dumps(model))
    for rows in slice(None), slice(1):  # One sequence alone does not show its layout.
        distances, _ = model.kneighbors(LAYOUTS[layout](test[rows]))
        np.testing.assert_allclose(distances, np.sort(across)[rows, :2])


def test_an_array_that_might_have_time_last_must_say_so():
    rows, labels = waves(9, lengths=(10, 11))
    x, expected = np.transpose(rows, (0, 2, 1)), np.sort(plain_dtw(rows, rows))[:, 1:3]
    with pytest.raises(ValueError, match="estimator channels_first=True"):
        KNeighborsClassifier(2).fit(x, labels)
    model = KNeighborsClassifier(2, channels_first=True).fit(x, labels)
    np.testing.assert_allclose(model.kneighbors()[0], expected)
    one_channel = np.sort(plain_dtw(x[:, 0], x[:, 0]))[:, 1:3]
    for same in x[:, :1], x[:, 0], x[:, 0].tolist(), pd.DataFrame(x[:, 0]):
        model = KNeighborsClassifier(2).fit(same, labels)
        np.testing.assert_allclose(model.kneighbors()[0], one_channel)


@pytest.mark.parametrize("layout", ["ragged", "collection", "list", "tslearn"])
def test_sequences_of_one_length_are_vectors_too(layout):
    rows, labels = waves(12, lengths=(10, 11))
    flat = np.reshape(rows, (12, -1))
    ours = KNeighborsClassifier(3, metric="euclidean").fit(LAYOUTS[layout](rows), labels)
    expected = neighbors.NearestNeighbors(n_neighbors=3).fit(flat).kneighbors(flat)
    np.testing.assert_allclose(ours.kneighbors(LAYOUTS[layout](rows)), expected, atol=1e-6)
    with pytest.raises(TypeError, match="does not fit"):
        ours.fit(LAYOUTS[layout](waves(12)[0]), labels)


def test_sparse_rows(form):
    matrix, targets = sp.random_array((20, 9), density=0.6, random_state=0).tocsr(), np.arange(20.0)
    ours = KNeighborsRegressor(3, metric="cosine").fit(form(matrix), targets)
    theirs = neighbors.KNeighborsRegressor(3, metric="cosine").fit(matrix, targets)
    np.testing.assert_allclose(ours.predict(matrix[:7]), theirs.predict(matrix[:7]))
    matrix.data[matrix.indptr[5]] = np.inf
    with pytest.raises(ValueError, match="row 5 has NaN or inf"):
        ours.fit(form(matrix), targets)


@pytest.mark.parametrize("layout", ["ragged", "collection", "list", "tslearn", "aeon"])
def test_a_parallel_search_over_a_pipeline(job, layout):
    train, labels, _, within, _ = job
    x, model = LAYOUTS[layout](train), make_pipeline(FunctionTransformer(), KNeighborsClassifier(1))
    grid = {"kneighborsclassifier__metric": [DTW(), DTW(window=1)]}
    search = GridSearchCV(model, grid, cv=3, n_jobs=2, error_score="raise").fit(x, labels)
    theirs = neighbors.KNeighborsClassifier(1, metric="precomputed")
    expected = cross_val_score(theirs, within, labels, cv=3).mean()
    assert search.cv_results_["mean_test_score"][0] == expected
    assert search.predict(x).tolist() == labels.tolist()


def test_the_graph_feeds_scikit_learns_estimators(job):
    train, labels, test, *_ = job
    last = neighbors.KNeighborsClassifier(3, metric="precomputed")
    pipeline = make_pipeline(KNeighborsTransformer(n_neighbors=3, metric=MSM()), last)
    expected = KNeighborsClassifier(3, metric=MSM()).fit(train, labels).predict_proba(test)
    np.testing.assert_allclose(pipeline.fit(train, labels).predict_proba(test), expected)


def test_rows_that_have_no_neighbours_are_errors(form):
    model, rows = KNeighborsClassifier(1), [[1.0, 2], [3, np.nan, 4]]
    with pytest.raises(ValueError, match=r"row 1 has NaN or inf\. Fill gaps with interpolate"):
        model.fit(form(dr.Ragged.from_rows(rows)), [0, 1])
    with pytest.raises(ValueError, match="each of the 1 rows, got 2"):
        model.fit(form(dr.Ragged.from_rows(rows[:1])), [0, 1])
    with pytest.raises(ValueError, match="row 1 has fewer"):
        model.fit(rows[:1], [0]).predict(form(dr.Ragged.from_rows([[1.0], []])))
    with pytest.raises(ValueError, match="row 1 is empty"):
        TimeSeriesKMeans(1).fit(form(dr.Ragged.from_rows([[1.0], []])))
    with pytest.raises(ValueError, match="divergence=True"):
        model.set_params(metric=SoftDTW(), weights="distance").fit(rows[:1], [0]).predict(rows[:1])


def test_labels_in_another_order_than_the_rows_are_refused():
    rows = dr.Ragged.from_rows([[1.0], [2.0]], row_attrs={"key": ["a", "b"]})
    with pytest.raises(ValueError, match="order"):
        KNeighborsClassifier(1).fit(rows, pd.Series([1, 0], index=["b", "a"]))


def test_a_missing_label_is_no_class():
    with pytest.raises(ValueError, match="row 1 is missing"):
        dr.sklearn.KNeighborsClassifier(1).fit([[0], [1], [2]], ["a", "", "b"])


@pytest.mark.parametrize("metric", ["dtw", "euclidean"])
def test_channels_in_another_order_than_were_fitted_are_refused(metric):
    x = dr.Ragged.from_rows(np.eye(2)[:, None]).with_metadata(channel_names=["x", "y"])
    model = dr.sklearn.KNeighborsClassifier(1, metric=metric).fit(x, ["a", "b"])
    assert model.predict(x).tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(x.with_metadata(channel_names=["y", "x"]))


def test_k_means(form):
    (train, kinds), (test, _) = waves(18, noise=0.1), waves(6, seed=1, noise=0.1)
    model = TimeSeriesKMeans(3, n_init=2, max_iter=3).fit(form(dr.Ragged.from_rows(train)))
    assert adjusted_rand_score(kinds, model.labels_) == 1
    values = plain_dtw(train + test, list(model.cluster_centers_))
    np.testing.assert_allclose(model.transform(test), np.sqrt(values[18:]))
    assert model.predict(test).tolist() == model.labels_[:6].tolist()
    assert model.inertia_ == pytest.approx(values[:18].min(axis=1).mean())
    assert model.score(test) == pytest.approx(-values[18:].min(axis=1).mean())


def test_more_starts_never_give_a_larger_inertia():
    rows, _ = waves(30)
    inertias = [TimeSeriesKMeans(5, n_init=starts).fit(rows).inertia_ for starts in (1, 2, 8)]
    assert inertias[0] >= inertias[1] >= inertias[2] < inertias[0]


def test_a_row_without_values_is_to_be_dropped(form):
    model, gaps = KNeighborsClassifier(1), [np.nan, np.nan]
    x = form(dr.Ragged.from_rows([[1.0, 2, 3], gaps])).interpolate(limit_direction="both")
    with pytest.raises(ValueError, match=r"row 1 has no values, .*isfinite\(x\).any\(axis=1\)\.$"):
        model.fit(x, [0, 1])
    model.fit(x[np.isfinite(x).any(axis=1)], [0])
    x = form(dr.Ragged.from_rows([np.ones((3, 2)), np.c_[gaps, [1, 2]]]))
    with pytest.raises(ValueError, match=r"row 1 has no values in a channel.*\.all\(axis=1\)"):
        model.fit(x, [0, 1])
    model.fit(x[np.isfinite(x).any(axis=1).all(axis=1)], [0])
    with pytest.raises(ValueError, match="row 1 has no values"):
        KNeighborsClassifier(1, metric="euclidean").fit(np.array([[1, 2], gaps]), [0, 1])


@pytest.mark.parametrize("name", ["KNeighborsClassifier", "KNeighborsRegressor"])
def test_a_score_takes_no_targets_in_another_order(name):
    pd = pytest.importorskip("pandas")
    x = dr.Ragged.from_nested([[0.0], [5.0, 5.0], [9.0]], row_attrs={"key": list("abc")})
    y = pd.Series([1, 2, 3], list("abc"))
    model = getattr(dr.sklearn, name)(1).fit(x, y)
    assert model.score(x, y) == 1
    for given in (y[::-1],), (y, y[::-1]):
        with pytest.raises(ValueError, match="paired by position"):
            model.score(x, *given)
