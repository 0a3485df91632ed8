"""Reading and writing AnnData, checked against the anndata package."""

import functools
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import distrag as dr
from tests import matrices

ad, pd, h5py, zarr = map(pytest.importorskip, ["anndata", "pandas", "h5py", "zarr"])

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:anndata|zarr")


def cells(form=sp.csr_matrix):
    counts = np.random.default_rng(0).poisson(0.5, (30, 7)).astype("float32")
    obs = {
        "kind": pd.Categorical(["b", "é", None] * 10),
        "batch": pd.Categorical([3, 1] * 15),
        "score": [np.nan, *range(29)],
    }
    obs = pd.DataFrame(obs, pd.Index([f"cell{n}" for n in range(30)], object))
    var = pd.DataFrame({"varies": np.arange(7) > 2}, pd.Index(list("abcdefg"), object))
    return ad.AnnData(form(counts), obs, var, layers={"twice": form(2 * counts)})


def saved(data, name):
    if name.endswith(".h5ad"):
        data.write_h5ad(name, compression="gzip")
    else:
        data.write_zarr(name)
    return name


@pytest.fixture(scope="module")
def saved_cells(tmp_path_factory):
    """Return a function that copies `cells` to a name. anndata is slow, so it saves each once."""

    @functools.cache
    def original(ending, form):
        return saved(cells(form), str(tmp_path_factory.mktemp("cells") / f"cells{ending}"))

    def saved_cells(name, form=sp.csr_matrix):
        if name.endswith(".h5ad"):
            shutil.copy(original(".h5ad", form), name)
        elif name.endswith(".zip"):
            shutil.make_archive(name.removesuffix(".zip"), "zip", original(".zarr", form))
        else:
            shutil.copytree(original(".zarr", form), name)
        return name

    return saved_cells


def dense(x):
    return x.toarray() if sp.issparse(x) else np.asarray(x)


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr", "x.zarr.zip"])
@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_matrix, np.array])
def test_each_layout_in_each_container(name, form, saved_cells, device):
    theirs = cells(form)
    m = dr.read_anndata(saved_cells(name, form), npartitions=3).to_zarr("store").compute()
    np.testing.assert_array_equal(m.toarray(), dense(theirs.X))
    assert m.row_attrs["obs_names"].tolist() == theirs.obs_names.tolist()
    assert m.row_attrs["kind"].tolist() == ["b", "é", ""] * 10
    assert m.row_attrs["batch"].tolist() == [3, 1] * 15
    np.testing.assert_array_equal(m.row_attrs["score"], theirs.obs["score"])
    assert m.col_attrs["var_names"].tolist() == list("abcdefg")
    assert m.col_attrs["varies"].tolist() == theirs.var["varies"].tolist()
    layer = dr.read_anndata(name, layer="twice", row_attrs=["kind"], col_attrs=[])
    assert (list(layer.row_attrs), list(layer.col_attrs)) == (["kind", "obs_names"], ["var_names"])
    np.testing.assert_array_equal(layer[5:9].compute().toarray(), 2 * dense(theirs.X)[5:9])


@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_matrix])
def test_a_result_for_each_cell_keeps_its_name(form, saved_cells):
    m = dr.read_anndata(saved_cells("x.h5ad", form))
    totals = m.sum(axis=1)
    np.testing.assert_array_equal(totals.compute(), dense(cells(form).X).sum(axis=1))
    with pytest.raises(ValueError, match="'cell29' would be paired with 'cell0'"):
        m[::-1][totals > 0].compute()


def test_raw_counts_have_their_own_genes():
    data = cells()
    data.raw = data
    m = dr.read_anndata(saved(data[:, :2].copy(), "x.h5ad"), raw=True).compute()
    np.testing.assert_array_equal(m.toarray(), dense(data.X))
    assert m.col_attrs["var_names"].tolist() == list("abcdefg")


def test_the_real_cells(real_data):
    path = real_data / "10x" / "10x_pbmc68k_reduced.zarr.zip"
    zipfile.ZipFile(path).extractall("cells")
    root = zarr.open_group("cells", mode="r", use_consolidated=False)
    for layer, matrix in ((None, "X"), ("counts", "layers/counts")):
        m = dr.read_anndata(path, layer=layer, npartitions=3).compute()
        np.testing.assert_array_equal(m.toarray(), dense(ad.io.read_elem(root[matrix])))
        for attrs, key in ((m.row_attrs, "obs"), (m.col_attrs, "var")):
            frame = ad.io.read_elem(root[key]).reset_index(names=f"{key}_names")
            assert set(attrs) == set(frame)
            for name in frame:
                np.testing.assert_array_equal(attrs[name], frame[name].tolist())
    with pytest.raises(ValueError, match=r"matrix\.h5: expected AnnData"):
        dr.read_anndata(real_data / "10x" / "filtered_feature_bc_matrix.h5")


@pytest.mark.parametrize("name", ["out.h5ad", "out.zarr"])
@pytest.mark.parametrize("least", [0, 3, 99])
def test_anndata_opens_what_is_written(name, least, saved_cells, device):
    given = cells()
    m = dr.read_anndata(saved_cells("in.h5ad"), npartitions=4)
    dr.write_anndata(m[m.sum(axis=1) >= least], name)
    theirs = (ad.read_h5ad if name.endswith("h5ad") else ad.read_zarr)(name)
    kept = given[dense(given.X).sum(axis=1) >= least]
    np.testing.assert_array_equal(dense(theirs.X), dense(kept.X))
    assert theirs.obs_names.tolist() == kept.obs_names.tolist()
    assert theirs.obs["batch"].tolist() == kept.obs["batch"].tolist()
    assert theirs.var.to_dict() == given.var.to_dict()
    assert dr.read_anndata(name).shape == kept.shape


def test_a_failed_write_loses_nothing():
    m = dr.CSR.from_scipy(matrices.matrix("uneven"))
    for name in ("x.h5ad", "x.zarr"):
        dr.write_anndata(m, name)
    with pytest.raises(ValueError, match="names AnnData can hold"):
        dr.write_anndata(m[:2].with_row_attrs(**{"a/b": [1, 2]}), "x.h5ad")
    with pytest.raises(FileExistsError, match=r"x\.zarr"):
        dr.write_anndata(m[:2], "x.zarr")
    assert sorted(path.name for path in Path().iterdir()) == ["x.h5ad", "x.zarr"]
    assert dr.read_anndata("x.h5ad").nnz == dr.read_anndata("x.zarr").nnz == m.nnz


def test_bad_files_are_named():
    data = cells()
    data.obs["age"] = pd.array([None, 2**53 + 1, *range(28)], "Int64")
    with pytest.raises(ValueError, match=r"x\.h5ad.*'age'.*null.*9007199254740993"):
        dr.read_anndata(saved(data, "x.h5ad"))
    with pytest.raises(KeyError, match=r"x\.h5ad.*\['twice'\]"):
        dr.read_anndata("x.h5ad", layer="counts")
    opened = dr.read_anndata("x.h5ad", row_attrs=[])
    with h5py.File("x.h5ad", "r+") as file:
        file["X/indices"][3] = 7
    with pytest.raises(OSError, match="has changed"):
        opened.compute()
    with pytest.raises(ValueError, match=r"x\.h5ad.*column 7"):
        dr.read_anndata("x.h5ad", row_attrs=[]).compute()
    Path("x.h5ad").write_bytes(Path("x.h5ad").read_bytes()[:5000])
    with pytest.raises(OSError, match=r"x\.h5ad.*truncated"):
        dr.read_anndata("x.h5ad")


def test_a_folder_that_is_written_again_is_another_source(saved_cells):
    old = dr.read_anndata(saved_cells("x.zarr"))
    zarr.open_array("x.zarr/X/data", mode="r+")[:] = 7
    assert dr.read_anndata("x.zarr").name != old.name
    with pytest.raises(OSError, match="has changed"):
        old.compute()


def test_a_transpose_swaps_the_indices(saved_cells):
    dr.write_anndata(dr.read_anndata(saved_cells("x.h5ad")).T, "turned.h5ad")
    turned = ad.read_h5ad("turned.h5ad")
    assert (turned.obs_names[0], turned.var_names[0]) == ("a", "cell0")


@pytest.mark.parametrize(("option", "name"), [("row_attrs", "kind"), ("col_attrs", "varies")])
def test_columns_to_keep_are_no_mapping(option, name, saved_cells):
    with pytest.raises(TypeError, match=f"with_{option}"):
        dr.read_anndata(saved_cells("x.h5ad"), **{option: {name: [1]}})


def test_a_file_that_holds_more_than_would_be_written_is_not_replaced():
    counts = np.eye(2, dtype=np.float32)
    ad.AnnData(counts).write_h5ad("plain.h5ad")
    dr.write_anndata(dr.read_anndata("plain.h5ad") * 2, "plain.h5ad")
    np.testing.assert_array_equal(ad.read_h5ad("plain.h5ad").X.toarray(), 2 * counts)
    ad.AnnData(counts, layers={"counts": counts}, uns={"seed": 1}).write_h5ad("rich.h5ad")
    with pytest.raises(FileExistsError, match="holds layers, uns"):
        dr.write_anndata(dr.read_anndata("rich.h5ad") * 2, "rich.h5ad")
    assert "counts" in ad.read_h5ad("rich.h5ad").layers
    with h5py.File("plain.h5ad", "a") as root:
        root["spatial"] = counts
    with pytest.raises(FileExistsError, match="holds spatial,"):
        dr.write_anndata(dr.read_anndata("plain.h5ad"), "plain.h5ad")


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"row_attrs": ["kind", "score"]}, r"obs\['batch'\]"),
        ({"col_attrs": []}, r"var\['varies'\]"),
    ],
)
def test_a_file_with_columns_that_were_left_out_is_not_replaced(options, lost):
    del (data := cells()).layers["twice"]
    before = Path(saved(data, "x.h5ad")).read_bytes()
    with pytest.raises(FileExistsError, match=f"holds {lost}, which"):
        dr.write_anndata(dr.read_anndata("x.h5ad", **options) * 2, "x.h5ad")
    with pytest.raises(FileExistsError, match="holds obs_names, which"):
        dr.write_anndata(dr.read_anndata("x.h5ad").with_row_attrs(obs_names=None), "x.h5ad")
    assert Path("x.h5ad").read_bytes() == before
    for _ in range(2):
        dr.write_anndata(dr.read_anndata("x.h5ad")[1:] * 2, "x.h5ad")
    np.testing.assert_array_equal(dense(ad.read_h5ad("x.h5ad").X), 4 * dense(data.X)[2:])


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr"])
def test_integers_or_booleans_with_an_na_become_floats(name):
    columns = {
        "integers": pd.array([1, None, 0], "Int8"),
        "booleans": pd.array([True, None, False], "boolean"),
        "categories": pd.Categorical([1, None, 0]),
        "whole": pd.array([1, 2, 2**60 + 1], "Int64"),
    }
    frame = pd.DataFrame(columns, pd.Index(list("abc"), object))
    m = dr.read_anndata(saved(ad.AnnData(np.eye(3), frame, frame), name))
    for attrs in (m.row_attrs, m.col_attrs):
        for own in ("integers", "booleans", "categories"):
            np.testing.assert_array_equal(attrs[own], [1, np.nan, 0], strict=True)
        assert attrs["whole"].tolist() == [1, 2, 2**60 + 1]


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_scores_and_graphs_are_written_beside_the_matrix(form, name):
    counts, graph = cells().X, sp.random_array((30, 30), density=0.2, random_state=0).tocsr()
    matrix, axes = form(sp.csr_array(counts)), np.arange(14.0).reshape(7, 2)
    dr.write_anndata(matrix, name, obsm={"X_pca": matrix @ axes}, obsp={"near": graph})
    found = (ad.read_zarr if name.endswith("zarr") else ad.read_h5ad)(name)
    np.testing.assert_allclose(found.obsm["X_pca"], counts @ axes)
    assert found.X.indices.dtype == found.X.indptr.dtype  # or SciPy fails on it
    assert (found.obsp["near"] != graph).nnz == 0


def test_annotations_must_fit_and_are_not_lost():
    names = np.array(list("abc"))
    matrix = dr.CSR.from_dense(np.eye(3)).with_row_attrs(obs_names=names)
    with pytest.raises(ValueError, match=r"obsm\['a'\] of the shape \(3, 2\)"):
        dr.write_anndata(matrix, "cells.h5ad", obsm={"a": np.ones((2, 2))})
    with pytest.raises(ValueError, match="obs_names"):
        dr.write_anndata(matrix, "cells.h5ad", obsm={"a": matrix[::-1]})
    for _ in range(2):
        dr.write_anndata(matrix, "cells.h5ad", obsm={"a": np.ones((3, 2))})
    with pytest.raises(FileExistsError, match=r"obsm\['a'\]"):
        dr.write_anndata(matrix, "cells.h5ad", obsm={"b": np.ones((3, 2))})


def saved_columns(**columns):
    """Save columns as both obs and var, and return the file's matrix."""
    frame = pd.DataFrame(columns, pd.Index(list("abc"), object))
    with ad.settings.override(allow_write_nullable_strings=True), h5py.File("x.h5ad", "w") as root:
        ad.io.write_elem(root, "/", ad.AnnData(np.eye(3), frame, frame))
    return dr.read_anndata("x.h5ad")


TYPED_COLUMNS = {
    "stage": pd.Categorical(["early", None, "late"], ["late", "early"], ordered=True),
    "unused": pd.Categorical(["a", "a", "c"], ["a", "b", "c"]),
    "cluster": pd.Categorical(["2", None, "10"], ["2", "10"]),
    "unknown": pd.Categorical([None] * 3, pd.Index([], object)),
    "blank": pd.Categorical(["", "a", "a"]),
    "batch": pd.Categorical([0, 1, 1]),
    "dose": pd.Categorical([5, None, 1], [5, 1]),
    "treated": pd.Categorical([True, None, False]),
    "passed": pd.array([True, None, False], "boolean"),
    "age": pd.array([1, None, 0], "Int8"),
    "id": pd.array([1, 2, 2**60 + 1], "Int64"),
}


@pytest.mark.parametrize("name", ["new.h5ad", "new.zarr"])
def test_missing_values_stay_missing(name):
    times = np.array(["2020", "NaT", "2021"], "M8[s]")
    dr.write_anndata(saved_columns(**TYPED_COLUMNS).with_row_attrs(time=times), name)
    found = (ad.read_zarr if name.endswith("zarr") else ad.read_h5ad)(name)
    expected = pd.DataFrame(TYPED_COLUMNS).drop(columns="blank").isna()
    for frame in found.obs, found.var:
        np.testing.assert_array_equal(frame[expected.columns].isna(), expected)
        assert frame["cluster"].cat.categories.tolist() == ["2", "10"]
    assert found.obs["time"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize("rows", [[0, 1, 2], [2, 1, 0, 0]])
def test_a_replaced_file_keeps_its_columns_types(rows):
    m, old = saved_columns(**TYPED_COLUMNS), ad.read_h5ad("x.h5ad")
    dr.write_anndata(m[rows].with_row_attrs(obs_names=list("wxyz")[: len(rows)]), "x.h5ad")
    new = ad.read_h5ad("x.h5ad")
    pd.testing.assert_frame_equal(new.obs, old.obs.iloc[rows].set_axis(new.obs_names))
    pd.testing.assert_frame_equal(new.var, old.var)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (TYPED_COLUMNS["stage"], ["early", "mid", "late"]),
        (TYPED_COLUMNS["batch"], ["0", "1", "1"]),
        (TYPED_COLUMNS["passed"], [0, 1, 2]),
        (TYPED_COLUMNS["age"], [0.5, 1, np.inf]),
        (pd.Categorical(["", None, "a"]), ["", "", "a"]),
        (pd.array(["", None, "a"], "string"), ["", "", "a"]),
    ],
)
def test_a_file_whose_column_would_lose_its_type_is_not_replaced(old, new):
    m, before = saved_columns(z=old), Path("x.h5ad").read_bytes()
    for changed in m.with_row_attrs(z=new), m.with_col_attrs(z=new):
        with pytest.raises(FileExistsError, match=r"the type of (obs|var)\['z'\]"):
            dr.write_anndata(changed, "x.h5ad")
    assert Path("x.h5ad").read_bytes() == before


@pytest.mark.parametrize(
    "old", [pd.Categorical(["CD4", "CD14", "CD8"]), ["", "a", "b"]], ids=["sorted", "blank"]
)
def test_text_that_has_no_order_of_its_own_may_get_new_values(old):
    new = [old[0], "new", old[2]]
    dr.write_anndata(saved_columns(kind=old).with_row_attrs(kind=new), "x.h5ad")
    assert ad.read_h5ad("x.h5ad").obs["kind"].tolist() == new


def test_plain_columns_may_get_any_values():
    m = saved_columns(kind=pd.Categorical(["a", None, "b"]), note=list("cba"), n=[1, 2, 3])
    new = {"kind": list("xyz"), "note": [1, 2, 3], "n": list("aab")}
    dr.write_anndata(m.with_row_attrs(**new), "x.h5ad")
    assert ad.read_h5ad("x.h5ad").obs.to_dict("list") == new
