"""Row and column attributes, as other libraries take them and give them."""

import dask.tokenize
import numpy as np
import pytest

import distrag as dr
from distrag.arrays.col_attrs import ColAttrs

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
