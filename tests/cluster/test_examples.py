"""The scripts in examples/, each of which starts a cluster."""

import functools
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import distrag as dr
from tests.cluster.forking import ROOT, quick_workers
from tests.peers import uncompiled

pytestmark = pytest.mark.cluster


@pytest.fixture
def run_example(device, monkeypatch, capsys):
    """Return a function that runs a script as ``__main__``, and returns what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with quick_workers(device):
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_demo_on_a_users_files(run_example):
    Path("train.csv").write_text("up,1,2,3\ndown,3,2,1\n")
    Path("test.tsv").write_text("up\t1\t1\t3\nup\t3\t1\tNaN\n")
    output = run_example("classify.py", "train.csv", "test.tsv")
    assert output.splitlines()[-1] == "1 of 2 labels wrong (50.00%)"


def test_the_speech_example(run_example):
    pytest.importorskip("matplotlib.figure")
    output = run_example("keyword_search.py")
    assert len(re.findall(r"(\w+) in recording\d+-\1,", output)) == 3
    assert Path("alignment.png").read_bytes().startswith(b"\x89PNG")


def test_the_speech_corpus_example(run_example, real_data, monkeypatch):
    # Each further worker would import PyTorch and load the model again.
    monkeypatch.setattr(dr, "local_cluster", functools.partial(dr.local_cluster, n_workers=1))
    for module in "soundfile", "transformers":
        pytest.importorskip(module)
    folder = real_data / "audio" / "read"
    output = run_example("speech_corpus.py", str(folder), "narrative")
    lines = [line.split() for line in Path("words.ctm").read_text().splitlines()]
    texts = (line.split()[1:] for line in (folder / "text").read_text().splitlines())
    assert [line[4] for line in lines] == [word for words in texts for word in words]
    ((key, _, start, _, _),) = (line for line in lines if line[4] == "NARRATIVE")
    assert re.findall(r"NARRATIVE: (\S+), (\S+) to", output)[0] == (key, start[:-1])
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 10
    assert losses[-1] < losses[0]


@pytest.mark.filterwarnings("ignore:::scanpy", "ignore:::umap", "ignore:::anndata")
def test_each_stage_of_the_single_cell_example_equals_scanpys(run_example, real_data):
    uncompiled("umap")
    sc, path = pytest.importorskip("scanpy"), real_data / "10x/filtered_feature_bc_matrix"
    run_example("single_cell.py", str(path), "--least-genes=15", "--top-genes=100")
    ours, theirs = sc.read_h5ad("cells.h5ad"), sc.read_10x_mtx(path)

    sc.pp.filter_cells(theirs, min_genes=15)
    sc.pp.filter_genes(theirs, min_cells=3)
    assert ours.obs["n_genes"].to_dict() == theirs.obs["n_genes"].to_dict()
    assert ours.var["gene_ids"].to_dict() == theirs.var["gene_ids"].to_dict()
    sc.pp.normalize_total(theirs, target_sum=10_000)
    sc.pp.log1p(theirs)
    np.testing.assert_allclose(ours.X.toarray(), theirs.X.toarray(), 1e-5)
    sc.pp.highly_variable_genes(theirs, n_top_genes=100)
    assert ours.var["highly_variable"].tolist() == theirs.var["highly_variable"].tolist()
    theirs = theirs[:, theirs.var["highly_variable"]].copy()
    theirs.X = theirs.X.toarray().astype(float)
    sc.pp.scale(theirs, max_value=10)
    sc.pp.pca(theirs, 30, svd_solver="full")
    np.testing.assert_allclose(ours.obsm["X_pca"], theirs.obsm["X_pca"], atol=2e-3)
    sc.pp.neighbors(theirs, 15)
    for name in "distances", "connectivities":
        np.testing.assert_allclose(
            ours.obsp[name].toarray(), theirs.obsp[name].toarray(), atol=2e-3
        )

    for cells in ours, theirs:
        sc.tl.leiden(cells, flavor="igraph", n_iterations=2)
    assert adjusted_rand_score(ours.obs["leiden"], theirs.obs["leiden"]) > 0.9
    sc.pp.calculate_qc_metrics(ours, percent_top=None)
    sc.tl.umap(ours, maxiter=10)
    assert ours.obsm["X_umap"].shape == (len(theirs), 2)
