"""Sparse matrices in a store, with their column indices and attributes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import zarr

import distrag as dr
from distrag.arrays.core.csr_chunk import assemble_sparse
from distrag.store import json_files
from tests.matrices import check_dense, check_labels, check_sparse, labelled, matrix

S = matrix("uneven")
FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1-csr.zarr"


def lazy(source=S):
    return dr.from_csr(labelled(source), npartitions=3)


@pytest.mark.parametrize("codec", [None, "zstd", dr.FixedRange("int8", 127 / 4)], ids=repr)
def test_each_codec_reads_ranges_and_appends(device, set_chunk_bytes, codec):
    set_chunk_bytes(256)
    lazy().to_zarr("m.zarr", codec=codec)
    lazy()[:100].to_zarr("m.zarr", mode="a", codec=codec)
    m, expected = dr.from_zarr("m.zarr"), sp.vstack([S, S[:100]]).tocsr()
    for rows in (np.s_[:], np.s_[300:-30], np.s_[::-7]):
        check_sparse(m[rows], expected[rows])
    check_sparse(m.persist(), expected)
    check_labels(m, [*range(S.shape[0]), *range(100)], range(1600))


def test_fixed_range_takes_the_stored_values(form):
    m = form(s := matrix())
    codec = dr.FixedRange.fit(m, "int16")
    assert codec.range == abs(s.data).max()
    codes = sp.csr_array((codec.encode(s.data), s.indices, s.indptr), shape=s.shape)
    check_sparse(codec.encode(m), codes)
    check_dense(codec.decode(codec.encode(m)).data, codec.decode(codes.data))
    if form.is_lazy:
        check_dense(m.persist(codec=codec).data, codec.decode(codes.data))


def test_what_a_codec_cannot_take_is_refused():
    with pytest.raises(ValueError, match="Use FixedRange"):
        lazy().to_zarr("m.zarr", codec=dr.KaldiCodec())
    with pytest.raises(ValueError, match=r"row 1 \(key='cell 1'.* has nan"):
        lazy(sp.csr_array([[1.0], [np.nan]])).to_zarr("m.zarr", codec=dr.FixedRange("int8", 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m[:, 1:], "number of columns of the store .*, 1600, but"),
        (lambda m: m[:, ::-1], "'gène 0' there and 'gène 1599' in the appended data"),
        (lambda m: m.with_col_attrs(gene=None), r"col_attrs of the store .*, \['gene'\], but"),
    ],
)
def test_an_append_needs_the_same_columns(change, message):
    lazy().to_zarr("m.zarr")
    with pytest.raises(ValueError, match=message):
        change(lazy()).to_zarr("m.zarr", mode="a")
    check_sparse(dr.from_zarr("m.zarr"), S)


def test_appends_that_race_to_make_a_store_need_the_same_columns():
    writes = [m.to_zarr("m", mode="a", compute=False) for m in (lazy(), lazy(), lazy()[:, ::-1])]
    assert [len(write.compute()) for write in writes[:2]] == [S.shape[0], 2 * S.shape[0]]
    with pytest.raises(dr.ConflictError):
        writes[2].compute()


def test_a_matrix_at_a_url(bucket):
    url, options = bucket
    m = lazy(s := matrix()).to_zarr(url, storage_options=options)
    check_sparse(m, s)
    check_labels(m, *map(range, s.shape))


def test_zarr_python_alone_reads_a_matrix():
    lazy().to_zarr("m.zarr")
    root = zarr.open_group("m.zarr", mode="r")
    manifest = root["versions/0000000001"].attrs["distrag"]
    parts = [
        sp.csr_array(
            tuple(
                root[part["arrays"][role]["path"]][:]
                for role in ("values", "indices", "row_splits_1")
            ),
            shape=(part["sizes"][0], manifest["schema"]["columns"]),
        )
        for part in manifest["parts"]
    ]
    assert (sp.vstack(parts) != S).nnz == 0
    assert root[manifest["col_attrs"]["gene"]["path"]][7] == "gène 7"


def test_a_store_of_format_1_opens(device):
    m = dr.from_zarr(FIXTURE)
    check_dense(m.toarray(), [[0, 1.5, 0], [0, 0, 0], [-2, 0, 4], [0, 0, 0.25]], "float32")
    check_labels(m, [0, 1, 2, 0], range(3))


@pytest.mark.parametrize("array", ["indices", "col_attr_0"])
def test_a_flipped_bit_is_named(device, array):
    lazy().to_zarr("m.zarr")
    shard = next(Path("m.zarr").glob(f"parts/*/{array}/c.0"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(dr.CorruptStoreError, match=re.escape(str(shard))):
        dr.from_zarr("m.zarr").compute()


@pytest.mark.parametrize("column", [-1, 1600])
def test_a_stored_column_outside_the_matrix_never_reaches_a_kernel(device, column):
    arrays = labelled(S.copy())._matrix
    arrays.indices[5] = column
    m = dr.from_csr(assemble_sparse(arrays, {})).to_zarr("m.zarr")
    with pytest.raises(dr.CorruptStoreError, match=r"indices/c\.0 has a column beyond"):
        m.sum(axis=0).compute()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["schema"].update(columns=1599),
        lambda m: m["schema"].update(dtype="complex64"),
        lambda m: m["parts"][0]["arrays"].pop("indices"),
        lambda m: m["col_attrs"]["gene"].update(path="../x"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(change):
    lazy().to_zarr("m.zarr")
    path = Path("m.zarr/versions/0000000001/zarr.json")
    change(content := json.loads(path.read_text())["attributes"]["distrag"])
    path.write_bytes(json_files.canonical(json_files.sealed(content)))
    with pytest.raises(dr.CorruptStoreError, match="not a valid manifest"):
        dr.from_zarr("m.zarr")
