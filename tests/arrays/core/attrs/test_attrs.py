"""Row and column attributes, as other libraries take them and give them."""

import datetime

import dask.tokenize
import numpy as np
import pytest

import distrag as dr
from distrag.arrays.core.attrs.col_attrs import ColAttrs

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")

LABELS = {"key": ["b", "a", "c"], "number": [2**60 + 1, 5, 6]}


def lists_of(attrs):
    return {name: attr.tolist() for name, attr in attrs.items()}


@pytest.fixture(params=["rows", "columns", "transpose", "lazy rows", "stored columns"])
def attrs(request):
    m = dr.CSR.from_dense(np.eye(3), row_attrs=LABELS, col_attrs=LABELS)
    if " " in request.param:
        m = dr.from_csr(m, npartitions=2).to_zarr("m.zarr")
    m = m.T if request.param == "transpose" else m
    return m.col_attrs if request.param.endswith("columns") else m.row_attrs


@pytest.mark.parametrize(
    "convert",
    [
        lambda attrs: pd.DataFrame(attrs).to_dict("list"),
        lambda attrs: pd.DataFrame(attrs, columns=list(LABELS)).to_dict("list"),
        lambda attrs: pd.DataFrame.from_dict(attrs).to_dict("list"),
        lambda attrs: pa.table(attrs).to_pydict(),
        lambda attrs: lists_of({**attrs}),
        lambda attrs: lists_of(attrs.copy()),
        lambda attrs: lists_of({} | attrs),
        lambda attrs: lists_of(attrs | {}),
    ],
)
def test_attributes_make_a_frame_of_their_values(attrs, convert):
    assert convert(attrs) == LABELS


def test_attributes_cannot_be_changed_in_place(attrs):
    with pytest.raises(TypeError, match=r"read-only. with_(row|col)_attrs\(name=values\)"):
        attrs["new"] = [1, 2, 3]
    with pytest.raises(TypeError, match="read-only"):
        attrs.pop("key")
    with pytest.raises(ValueError, match="read-only"):
        attrs["number"][0] = 0
    assert lists_of(attrs) == LABELS


def test_a_lazy_attribute_is_loaded_once_and_only_by_a_lookup():
    loads = []
    attrs = ColAttrs({"gene": lambda: loads.append(1) or np.arange(3)})
    dask.tokenize.tokenize(attrs)
    assert (repr(attrs), "gene" in attrs, list(attrs), loads) == (
        "{'gene': <lazy>}",
        True,
        ["gene"],
        [],
    )
    assert attrs["gene"].tolist() == attrs.get("gene").tolist() == [0, 1, 2]
    assert loads == [1]


def one_value_each(count, **options):
    return dr.Ragged(np.arange(count), np.arange(count + 1), **options)


def test_the_frames_of_anndata_come_back_from_its_file():
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    obs = pd.DataFrame({"kind": pd.Categorical(["t", "b", "t"])}, index=["AAC", "GGT", "CTA"])
    var = pd.DataFrame({"count": [4, 5]}, index=["CD4", "CD8"])
    m = dr.from_scipy(sparse.csr_array(np.ones((3, 2))), row_attrs=obs, col_attrs=var)
    assert lists_of(m.row_attrs) == {"kind": ["t", "b", "t"], "obs_names": ["AAC", "GGT", "CTA"]}
    dr.write_anndata(m, "m.h5ad")
    back = anndata.read_h5ad("m.h5ad")
    assert (back.obs.to_dict(), back.var.to_dict()) == (obs.to_dict(), var.to_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda attrs: one_value_each(2, row_attrs=attrs),
        lambda attrs: dr.Ragged.from_rows([[1], [2]], row_attrs=attrs),
        lambda attrs: dr.CSR.from_dense(np.eye(2), row_attrs=attrs),
        lambda attrs: dr.from_map(np.arange, [1, 2], row_attrs=attrs),
    ],
)
@pytest.mark.parametrize(
    ("index", "kept"),
    [
        (None, {}),
        ([7, 3], {}),
        (["b", "a"], {"obs_names": ["b", "a"]}),
        (pd.Index([7, 3], name="id"), {"id": [7, 3]}),
        (pd.Index([1, 2], name="n"), {}),
        (
            pd.MultiIndex.from_arrays([[7, 3], ["b", "a"]], names=["id", None]),
            {"id": [7, 3], "level_1": ["b", "a"]},
        ),
    ],
)
def test_an_index_that_is_more_than_row_numbers_is_kept(make, index, kept):
    rows = make(frame := pd.DataFrame({"n": [1, 2]}, index=index))
    frame.iloc[0, 0] = 9
    assert lists_of(rows.row_attrs) == {"n": [1, 2], **kept}


NOON = datetime.datetime(2026, 1, 1, 12, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
IN_UTC = np.array(["2026-01-01T10", "NaT"], "datetime64[s]")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.array([2**60 + 1, 2], "Int64"), np.array([2**60 + 1, 2])),
        (pd.array([2**60 + 1, 2], "int64[pyarrow]"), np.array([2**60 + 1, 2])),
        (pd.Series([2**53, None], dtype="Int64"), np.array([2.0**53, np.nan])),
        (pd.Series([True, None], dtype="boolean"), np.array([1, np.nan])),
        (pd.Series([True, None], dtype=object), np.array([1, np.nan])),
        (pd.Series([1, None], dtype="int8[pyarrow]"), np.array([1, np.nan])),
        (pd.Series([0.5, None], dtype="Float32"), np.float32([0.5, np.nan])),
        (np.ma.array([1, 2], mask=[False, True]), np.array([1, np.nan])),
        (pd.Categorical([2**60 + 1, 2]), np.array([2**60 + 1, 2])),
        (pa.array([3, None]), np.array([3, np.nan])),
        (pa.chunked_array([["ab", None]]), np.array(["ab", ""])),
        (pd.Categorical([3, None]), np.array([3, np.nan])),
        *(
            (pd.Series(["ab", None], dtype=dtype), np.array(["ab", ""]))
            for dtype in (object, "category", "string", "string[pyarrow]")
        ),
        (pd.Series([None, None]), np.array(["", ""])),
        (pd.Series([NOON, None]), IN_UTC),
        (pd.Series([NOON, None], dtype="category"), IN_UTC),
        (pd.Series([NOON, None], dtype=pd.ArrowDtype(pa.timestamp("s", "+02:00"))), IN_UTC),
        ([NOON, pd.Timestamp(NOON).tz_convert("UTC")], IN_UTC[[0, 0]]),
        ([NOON.date()] * 2, IN_UTC[[0, 0]].astype("datetime64[D]")),
        ([datetime.timedelta(1), pd.Timedelta(1, "ns")], np.array([86400 * 10**9, 1], "m8[ns]")),
    ],
)
def test_columns_of_any_type_convert_with_blanks_for_what_is_missing(column, expected):
    attr = one_value_each(2).with_row_attrs(own=column).row_attrs["own"]
    assert attr.dtype.kind == expected.dtype.kind
    np.testing.assert_array_equal(attr, expected)


@pytest.mark.parametrize(
    ("attrs", "error", "message"),
    [
        ({"id": pd.array([2**60 + 1, None], "Int64")}, ValueError, r"would become.*\['id'\]"),
        ({"id": [2**60 + 1, np.nan]}, ValueError, r"1152921504606846977 would become.*\['id'\]"),
        ({"id": pa.array([2**60 + 1, None])}, ValueError, r"would become.*\['id'\]"),
        ({"time": [NOON, NOON.replace(tzinfo=None)]}, ValueError, "time zone"),
        (pd.DataFrame([[1, 2]] * 2, columns=["a", "a"]), ValueError, "'a' repeats"),
        (pd.DataFrame({"a": [1, 2]}, pd.Index([2, 1], name="a")), ValueError, "rename_axis"),
        (pd.Series([1, 2], ["a", "b"]), TypeError, "DataFrame or a dict"),
        (["a", "b"], TypeError, "DataFrame or a dict"),
        ({"a": pd.Series([1, 2]), "b": pd.Series([1, 2])[::-1]}, ValueError, "one DataFrame"),
    ],
)
def test_attributes_that_would_lose_something_are_refused(attrs, error, message):
    with pytest.raises(error, match=message):
        one_value_each(2, row_attrs=attrs)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda r, m, by_key: r[by_key > 1],
        lambda r, m, by_key: r[by_key > 1, :1],
        lambda r, m, by_key: r * by_key.to_frame(),
        lambda r, m, by_key: by_key.to_frame() - r,
        lambda r, m, by_key: r.with_row_attrs(own=by_key),
        lambda r, m, by_key: m[by_key > 1],
        lambda r, m, by_key: m[:, by_key > 1],
        lambda r, m, by_key: m * by_key,
        lambda r, m, by_key: m * by_key.to_frame(),
        lambda r, m, by_key: m @ by_key,
        lambda r, m, by_key: by_key * m,
        lambda r, m, by_key: m.T @ by_key.to_frame(),
        lambda r, m, by_key: m.with_col_attrs(own=by_key),
    ],
)
def test_a_series_in_another_order_is_not_paired_by_position(call, is_lazy):
    keys = LABELS["key"]
    r = one_value_each(3, row_attrs=LABELS)
    m = dr.CSR.from_dense(np.eye(3), row_attrs=LABELS, col_attrs={"gene": keys})
    r, m = (dr.from_ragged(r), dr.from_csr(m)) if is_lazy else (r, m)
    by_key = pd.Series([1, 2, 3], ["a", "b", "c"])
    with pytest.raises(ValueError, match=r"Reorder it with \.loc\[x\.(row|col)_attrs\['(key|gene)"):
        call(r, m, by_key)
    for harmless in (by_key.loc[keys], by_key.reset_index(drop=True), by_key.rename(str.upper)):
        call(r, m, harmless)


@pytest.mark.parametrize("wrap", [lambda rows: rows, dr.from_ragged])
def test_nor_is_a_table_whose_key_column_is_in_another_order(wrap):
    rows = wrap(one_value_each(2, row_attrs={"key": ["b", "a"]}))
    table = pd.DataFrame({"key": ["a", "b"], "label": [1, 2]})
    with pytest.raises(ValueError, match=r"Reorder a DataFrame with \.set_index\('key'\)"):
        rows.with_row_attrs(**table)
    for ordered in (table[::-1], table.set_index("key").loc[rows.row_attrs["key"]]):
        assert rows.with_row_attrs(**ordered).row_attrs["label"].tolist() == [2, 1]
    assert rows.with_row_attrs(key=table["key"]).row_attrs["key"].tolist() == ["a", "b"]


def test_a_missing_mark_in_a_mask_is_false():
    assert one_value_each(3)[pd.Series([True, None, False], dtype="boolean")].tolist() == [[0]]


def test_tables_are_not_taken_for_lists_of_their_names():
    frame = pd.DataFrame([[1, 2], [3, 4]])
    for make in (dr.Ragged.from_rows, dr.Ragged.from_nested):
        with pytest.raises(TypeError, match=r"got a DataFrame.*frame.to_numpy\(\)"):
            make(frame)
        with pytest.raises(TypeError, match=r"got a mapping. Pass its values\(\)"):
            make({(0, 1): [5]})
        assert make([frame, frame[:1]]).tolist() == [[[1, 2], [3, 4]], [[1, 2]]]
    with pytest.raises(ValueError, match=r"row 0, \[0, 1\], but row 1 has \[1, 0\]"):
        dr.Ragged.from_rows([frame, frame[[1, 0]]])


@pytest.mark.parametrize("form", [lambda r: r, dr.from_ragged])
def test_a_single_value_goes_to_every_row(form):
    rows = form(dr.Ragged.from_nested([[1], [], [2]])).with_row_attrs(sample="abc", dose=0.5)
    assert rows.row_attrs["sample"].tolist() == ["abc"] * 3
    assert rows.row_attrs["dose"].tolist() == [0.5] * 3
    days = rows.with_row_attrs(day=pd.Timestamp("2024-05-01")).row_attrs["day"]
    assert list(days) == [np.datetime64("2024-05-01")] * 3
