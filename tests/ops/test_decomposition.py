import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from sklearn.decomposition import PCA, TruncatedSVD

import distrag as dr
from distrag.device import to_device, to_host
from distrag.graph.runtime import workers
from distrag.ops import covariance, decomposition
from tests.matrices import computed, dense, labelled


@pytest.fixture(params=["gram", "lanczos"])
def method(request, monkeypatch):
    """Run a test as it is, and again as if the matrix were too wide for its Gram matrix."""
    if request.param == "lanczos":
        monkeypatch.setattr(decomposition, "_MAX_GRAM_COLUMNS", 0)
    return request.param


only_lanczos = pytest.mark.parametrize("method", ["lanczos"], indirect=True)


def counts(rows, columns, seed=0):
    """Return sparse counts with a few strong directions above the noise."""
    rng = np.random.default_rng(seed)
    rates = rng.gamma(0.5, 1, (rows, 4)) @ rng.gamma(0.2, 0.5, (4, columns))
    return sp.csr_array(rng.poisson(rates))


def check_agreement(found, source, tolerance):
    full = source.toarray().astype(np.float64)
    theirs = PCA(len(found.components), svd_solver="full").fit(full)
    for name in ("explained_variance", "explained_variance_ratio", "singular_values", "mean"):
        np.testing.assert_allclose(getattr(found, name), getattr(theirs, f"{name}_"), rtol=1e-6)
    np.testing.assert_allclose(found.components, theirs.components_, atol=tolerance)
    scores = theirs.transform(full)
    np.testing.assert_allclose(
        to_host(computed(found.scores)), scores, atol=tolerance * scores.max()
    )


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("shape", [(300, 200), (40, 300), (50, 12)])
def test_pca_agrees_with_scikit_learn(form, dtype, shape, method, set_working_bytes):
    s = counts(*shape).astype(dtype)
    set_working_bytes(50_000)
    found = dr.pca(form(s), 7)
    assert found.passes == 1 or method == "lanczos"
    check_agreement(found, s, 1e-4)
    assert found.components.dtype == found.scores.dtype == np.result_type(dtype, np.float32)
    assert isinstance(found.scores, dr.DenseCollection) == form.is_lazy


@only_lanczos
def test_pca_restarts_its_way_through_a_flat_spectrum(device, method):
    m = dr.CSR.random((600, 500), 0.05, dtype="float64", seed=0)
    found = dr.pca(m.to(device), 3, tol=1e-9)
    assert found.passes > 12
    check_agreement(found, m.to_scipy(), 1e-6)


@only_lanczos
@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_matrix_is_read_only_once_for_the_solver_if_it_fits_on_a_gpu(
    device, method, is_sparse, monkeypatch, read
):
    s = counts(300, 200).astype(float)
    x = dr.from_scipy(s, npartitions=3)
    x, found = (x if is_sparse else x.toarray()).to_zarr("x"), []
    scan = read(lambda: x.sum().compute()).total()
    for room in 1 << 30, 1 << 20:
        monkeypatch.setattr(workers, "gpu_bytes", lambda device, room=room: room)
        size = read(lambda: found.append(dr.pca(x, 7))).total()
        assert size == scan * (2 if room == 1 << 30 else 1 + found[-1].passes)
        check_agreement(found[-1], s, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_dense_rows(device, method, dtype, set_working_bytes):
    set_working_bytes(50_000)
    full = (counts(200, 150).toarray() + 1000).astype(dtype)
    lazy = dr.from_ragged(dr.Ragged(full, [0, 70, 200]), npartitions=2).remove_axis(0)
    for x in to_device(full, device), lazy, da.from_array(full, (90, 100)):
        found = dr.pca(x, 4)
        check_agreement(found, sp.csr_array(full), 1e-4)
        sparse_scores = found.transform(dr.CSR.from_dense(full[:3]))
        np.testing.assert_allclose(sparse_scores, to_host(computed(found.scores))[:3], atol=1e-3)
    with pytest.raises(TypeError, match="remove_axis"):
        dr.pca(dr.Ragged(full, [0, 200]), 4)


def test_without_centring_it_is_a_truncated_svd(form, method):
    s = counts(200, 250).astype(float)
    found, theirs = dr.pca(form(s), 5, center=False), TruncatedSVD(5, algorithm="arpack").fit(s)
    for name in "explained_variance", "explained_variance_ratio", "singular_values", "components":
        np.testing.assert_allclose(getattr(found, name), getattr(theirs, f"{name}_"), atol=1e-5)
    np.testing.assert_allclose(to_host(computed(found.scores)), theirs.transform(s), atol=1e-4)


@pytest.mark.parametrize("max_value", [None, 0.4, 3])
@pytest.mark.parametrize("center", [True, False])
def test_scaling_and_clipping(form, method, center, max_value):
    full = np.c_[counts(200, 250).toarray(), np.full(200, 0.1), np.zeros(200)]
    deviations = np.where(np.ptp(full, axis=0) > 0, full.std(axis=0, ddof=1), 1)
    scaled = ((full - center * full.mean(axis=0)) / deviations).clip(-(max_value or 99), max_value)
    theirs = (PCA(4, svd_solver="full") if center else TruncatedSVD(4, algorithm="arpack")).fit(
        scaled
    )
    for x in form(sp.csr_array(full)), full:
        found = dr.pca(x, 4, center=center, scale=True, max_value=max_value)
        np.testing.assert_allclose(found.scale, deviations)
        np.testing.assert_allclose(
            found.explained_variance_ratio, theirs.explained_variance_ratio_, 1e-5
        )
        np.testing.assert_allclose(
            to_host(computed(found.scores)), theirs.transform(scaled), atol=1e-3
        )
        np.testing.assert_allclose(
            found.transform(full[:2]), theirs.transform(scaled[:2]), atol=1e-3
        )


def test_pca_of_real_counts(real_data, device):
    cells = scipy.io.mmread(
        real_data / "10x/filtered_feature_bc_matrix/matrix.mtx.gz", spmatrix=False
    ).T
    m = dr.from_scipy(cells, npartitions=3).normalize(total=100).log1p().to_zarr("cells")
    check_agreement(dr.pca(m, 10), m.compute().to_scipy(), 1e-4)


@pytest.mark.parametrize("columns", [30, 300])
@pytest.mark.parametrize(
    ("offset", "spread", "unit"), [(1.7e9, 1, 1), (0, 1e6, 1), (0, 1e9, 1), (0, 1, 1e-100)]
)
def test_no_columns_mean_or_scale_costs_pca_its_accuracy(
    device, columns, offset, spread, unit, method
):
    full = counts(400, columns).toarray() * 1.0
    full[:, 0] = offset + spread * np.random.default_rng(0).standard_normal(400)
    found = dr.pca(labelled(sp.csr_array(full * unit)).to(device), 4)
    _, values, vectors = np.linalg.svd(full - full.mean(axis=0), full_matrices=False)
    np.testing.assert_allclose(found.singular_values / unit, values[:4], rtol=1e-5)
    np.testing.assert_allclose(abs(found.components), abs(vectors[:4]), atol=1e-3)


@pytest.mark.parametrize("row", [np.ones(200), np.random.default_rng(0).random(300)])
def test_equal_rows_have_no_variance(row):
    found = dr.pca(dr.CSR.from_dense(np.tile(row, (50, 1))), 3)
    np.testing.assert_allclose(found.components @ found.components.T, np.eye(3), atol=1e-9)
    assert found.explained_variance.max() < 1e-25


@pytest.mark.parametrize("rank", [0, 2])
def test_components_beyond_the_rank_are_orthonormal_and_explain_nothing(rank):
    found = dr.pca(dr.CSR.from_dense(dense((30, rank), "float64") @ dense((rank, 200))), 4)
    np.testing.assert_allclose(found.components @ found.components.T, np.eye(4), atol=1e-9)
    np.testing.assert_allclose(found.explained_variance[rank:], 0, atol=1e-7)
    assert found.explained_variance_ratio.sum() == pytest.approx(min(rank, 1))


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e-20, 1e20, 1e150])
def test_the_components_are_the_same_at_any_scale(form, scale, method):
    array = counts(30, 12).astype(float)
    _, values, vectors = np.linalg.svd(array.toarray() - array.mean(axis=0))
    found = dr.pca(form(array * scale), 2)
    np.testing.assert_allclose(abs(found.components), abs(vectors[:2]), atol=1e-9)
    np.testing.assert_allclose(found.singular_values / scale, values[:2])
    np.testing.assert_allclose(found.mean / scale, array.mean(axis=0))


@only_lanczos
def test_components_that_are_not_done_are_an_error_by_default(monkeypatch, method):
    # Products that are too noisy for the residuals ever to be small.
    rng, exact = np.random.default_rng(0), covariance.scatter_times
    monkeypatch.setattr(
        covariance, "scatter_times", lambda *given: exact(*given) * rng.uniform(1, 2, (200, 1))
    )
    with pytest.raises(np.linalg.LinAlgError, match=r"after 100 passes\. Raise tol or max_passes"):
        dr.pca(dr.CSR.from_scipy(counts(30, 200)), 2)


@only_lanczos
def test_pca_says_what_is_wrong(form, method):
    m = form(s := counts(30, 200).astype(float))
    with pytest.warns(RuntimeWarning, match="after 1 passes"):
        found = dr.pca(m, 2, max_passes=1)
    with pytest.raises(ValueError, match=r"31 for the shape \(30, 200\)"):
        dr.pca(m, 31)
    with pytest.raises(ValueError, match="'gène 199' in this one"):
        found.transform(m[:, ::-1])
    with pytest.raises(ValueError, match="fitted matrix's 200 columns, got 5"):
        found.transform(m[:, :5])
    check_agreement(dr.pca(s, 2), s, 1e-4)
    s.data[0] = np.nan
    with pytest.raises(ValueError, match=f"column {s.indices[0]} has NaN"):
        dr.pca(form(s), 2)


@pytest.mark.parametrize(("result", "fields"), [(dr.PCA, 7), (dr.KeyReport, 4)])
def test_a_result_takes_its_fields_by_name(result, fields):
    with pytest.raises(TypeError, match="positional"):
        result(*range(fields))


def test_tol_is_a_real_number():
    m = dr.CSR.from_dense([[0, 0], [3, 4]])
    assert dr.pca(m, 1, tol=np.array(1e-3)).mean.tolist() == [1.5, 2]
    with pytest.raises(TypeError, match="tol to be a real number"):
        dr.pca(m, 1, tol="a")
