import numpy as np
import pytest
import scipy.sparse as sp

import distrag as dr
from tests.peers import uncompiled

pytestmark = pytest.mark.filterwarnings("ignore:::scanpy", "ignore:::umap")


@pytest.fixture
def sc():
    return pytest.importorskip("scanpy")


@pytest.mark.parametrize(("top", "bins"), [(40, 20), (150, 5)])
def test_variable_genes_are_scanpys(form, sc, top, bins):
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.4, 2, 300) * rng.lognormal(0, rng.random(300), (200, 300))
    logs = sp.csr_array(np.log1p(np.c_[rng.poisson(rates), np.zeros(200)]))
    theirs = sc.pp.highly_variable_genes(
        sc.AnnData(sp.csr_matrix(logs)), n_top_genes=top, n_bins=bins, inplace=False
    )
    ours = dr.highly_variable_genes(form(logs), top, n_bins=bins)
    assert ours.tolist() == theirs["highly_variable"].tolist()


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_counts_are_not_taken_for_their_logarithms(form, dtype):
    with pytest.raises(ValueError, match="log1p"):
        dr.highly_variable_genes(form(sp.csr_array([[0, 3], [200, 1]], dtype=dtype)))


def test_logarithms_of_another_base_are_not_taken_for_natural_ones(sc):
    counts = np.random.default_rng(0).poisson(np.linspace(0.1, 9, 60), (50, 60))
    cells = sc.AnnData(sp.csr_matrix(counts, dtype=float))
    sc.pp.log1p(cells, base=2)
    cells.write_h5ad("x.h5ad")
    dr.write_anndata(dr.read_anndata("x.h5ad"), "copy.h5ad")
    logs = dr.read_anndata("copy.h5ad")
    for changed in (
        logs * np.log(2),
        logs / np.log2(np.e),
        np.log1p(logs),
        logs.log1p(),
        logs % 1,
        (2 * logs.T).T,
    ):
        assert changed.metadata == {}
    for same in (
        np.minimum(logs[:9], 3).astype("float32"),
        np.fmin(logs, 0.3),
        logs * 1.0,
        abs(logs),
    ):
        assert same.metadata == {"log_base": 2}
    with pytest.raises(ValueError, match=r"base is 2.*np.log\(2\)"):
        dr.highly_variable_genes(logs, 10)
    ours = dr.highly_variable_genes(logs * np.log(2), 10)
    theirs = sc.pp.highly_variable_genes(cells, n_top_genes=10, inplace=False)
    assert ours.tolist() == theirs["highly_variable"].tolist()


def test_the_graph_is_scanpys(device, sc):
    uncompiled("umap")
    points = np.random.default_rng(0).standard_normal((80, 5))
    theirs = sc.AnnData(points)
    sc.pp.neighbors(theirs, 7)
    lazy = dr.from_ragged(dr.Ragged(points, [0, 30, 80]), npartitions=2).remove_axis(0)
    for x in points, lazy:
        for name, graph in dr.neighbor_graph(x, 7).items():
            np.testing.assert_allclose(graph.toarray(), theirs.obsp[name].toarray(), atol=1e-4)
    points[3] = np.nan
    with pytest.raises(ValueError, match="row 3"):
        dr.neighbor_graph(points, 7)


def test_a_graph_is_not_written_beside_cells_in_another_order():
    pytest.importorskip("anndata")
    names = {"obs_names": [f"cell{n}" for n in range(30)]}
    cells = dr.from_csr(dr.CSR.random((30, 9), 0.5, seed=0).with_row_attrs(**names))
    for name, graph in dr.neighbor_graph(dr.pca(cells, 3).scores, 4).items():
        dr.write_anndata(cells, f"{name}.h5ad", obsp={name: graph})
        with pytest.raises(ValueError, match="'cell29' would be paired with 'cell0'"):
            dr.write_anndata(cells[::-1], "other.h5ad", obsp={name: graph})


@pytest.mark.parametrize("step", [dr.highly_variable_genes, dr.pca])
@pytest.mark.parametrize("genes", [0, 3])
def test_a_filter_that_leaves_no_cells(form, step, genes):
    logs = form(sp.csr_array(np.eye(3)))
    with pytest.raises(ValueError, match="matrix has no rows"):
        step(logs[logs.sum(axis=1) > 1][:, :genes], 2)
