"""A user's program on ragged arrays and sparse matrices, with the type of each result.

mypy checks these types, and tests/test_typing.py runs the functions to see that they are true.
"""

from typing import Any, assert_type

import dask.array as da
import numpy as np
from numpy.typing import NDArray

import distrag as dr

Array = NDArray[Any]


def ragged_in_memory(r: dr.Ragged, rows: Array) -> None:
    assert_type(r.standardize().splice(1, 1).windows(2).astype("float32"), dr.Ragged)
    assert_type(r.normalize().cumsum().sort().argsort().topk(2), dr.Ragged)
    assert_type(r.prune(1.0).unique().drop_empty().expand_dims(1), dr.Ragged)
    assert_type(r.sample(2).head(1).spans([0], [0], [1]).transpose(), dr.Ragged)
    assert_type(r.select(["b"]).take([0, 0]).with_row_attrs(key=None), dr.Ragged)
    assert_type(r[1:][[0]][:, :2][..., ::2][...], dr.Ragged)
    assert_type(r[rows], dr.Ragged)
    assert_type(r[r.lengths() > 1], dr.Ragged)
    assert_type(r[r.argsort()], dr.Ragged)
    assert_type(r.max(axis=2), Any)
    assert_type(r[0], Any)
    assert_type(r[:, 0], Any)

    assert_type(abs(-r) ** 2 + r / 2, dr.Ragged)
    assert_type(1 - r.clip(0, 1), dr.Ragged)
    assert_type((r > 0) & ~(r == 1), dr.Ragged)
    assert_type(r - r.mean(axis=1, keepdims=True), dr.Ragged)
    assert_type(r @ np.eye(2), dr.Ragged)

    assert_type(r.lengths(), Array)
    assert_type(r.row_splits(), Array)
    assert_type(r.to_padded(), Array | Any)
    assert_type(r.mean(axis=1), Array)
    assert_type(r.argmax(1, initial=0), Array)
    assert_type(r.sum(), Any)
    assert_type(r.groupby("key").mean(), Array)


def ragged_and_lazy(x: dr.RaggedCollection, r: dr.Ragged, rows: Array) -> None:
    assert_type(x.standardize(by="key").splice(1, 1).sort().unique(), dr.RaggedCollection)
    assert_type(x[1:][:, :2].sample(frac=1.0).take([0]), dr.RaggedCollection)
    assert_type(x[rows], dr.RaggedCollection)
    assert_type(x[x.lengths() > 1], dr.RaggedCollection)
    assert_type(x[r.argsort()], dr.RaggedCollection)
    assert_type(x - x.mean(axis=1, keepdims=True), dr.RaggedCollection)
    assert_type((x / x.std()).clip(max=x.max()), dr.RaggedCollection)

    assert_type(x.lengths(), dr.DenseCollection)
    assert_type(x.var(axis=1, ddof=1), dr.DenseCollection)
    assert_type(x.to_padded(3), dr.DenseCollection | Any)
    assert_type(x.sum(), da.Array)
    assert_type(x.mean(axis=(0, 1)), da.Array)
    assert_type(x.groupby("key").keys, da.Array)

    # An operand can make a result lazy, or ragged.
    assert_type(r + x, Any)
    assert_type(r[x.lengths() > 1], Any)
    assert_type(r[:, : x.lengths() // 2], Any)
    assert_type(x.mean(axis=1, keepdims=True) * r, Any)


def dense_and_lazy(d: dr.DenseCollection) -> None:
    assert_type((d * 2 + d)[1:, :1], dr.DenseCollection)
    assert_type(d[d.sum(axis=1) > 0], dr.DenseCollection)
    assert_type(d.min(axis=0), da.Array)
    assert_type(dr.concatenate([d, d], axis=1), dr.DenseCollection)
    assert_type(dr.where(d > 0, d, 0), dr.DenseCollection)
    assert_type(dr.stack([d, d]), Any)


def sparse_in_memory(m: dr.CSR, rows: Array) -> None:
    assert_type((m * 2 + m).log1p().normalize().multiply([1, 2, 3]), dr.CSR)
    assert_type((m > 0).eliminate_zeros().transpose().tocsr(), dr.CSR)
    assert_type(m[rows], dr.CSR)
    assert_type(m[:, [0, 1]].with_col_attrs(gene=["a", "b"]), dr.CSR)
    assert_type(m + np.ones(3), Any)
    assert_type(m @ np.ones(3), Array)
    assert_type((m @ m.T).topk(1).dot(m), dr.CSR)
    assert_type(m @ dr.from_csr(m).T, Any)
    assert_type(m.toarray(), Array)
    assert_type(m.sum(axis=0), Array)
    assert_type(m.getnnz(axis=1), Array)
    assert_type(m.groupby("key").max(), Array)
    assert_type(dr.concatenate([m, m]), dr.CSR)
    assert_type(dr.pca(m, 1).scores, Array)


def sparse_and_lazy(m: dr.CSRCollection, rows: Array) -> None:
    assert_type((m * 2 - m).sqrt().tocsr(), dr.CSRCollection)
    assert_type(m[rows], dr.CSRCollection)
    assert_type((m @ m.T).topk(1, largest=False).dot(m), dr.CSRCollection)
    assert_type(m.toarray(), dr.DenseCollection)
    assert_type(m.norm(), da.Array)
    assert_type(m.groupby("key").mean(), da.Array)
    assert_type(dr.concatenate([m, m]), dr.CSRCollection)
    assert_type(dr.pca(m, 1).scores, dr.DenseCollection)

    # These are Dask arrays if m is a transpose.
    assert_type(m.sum(axis=1), dr.DenseCollection | da.Array)
    assert_type(m @ np.ones(3), dr.DenseCollection | da.Array)
    assert_type(dr.pca(m, 1).transform(m), dr.DenseCollection | da.Array)


def functions(r: dr.Ragged, x: dr.RaggedCollection) -> None:
    assert_type(dr.concatenate([r, r]), dr.Ragged)
    assert_type(dr.concatenate([x, x], axis=1), dr.RaggedCollection)
    assert_type(dr.concatenate([r.ragged_shape]), dr.RaggedShape)
    assert_type(dr.concatenate([r, x]), Any)
    assert_type(dr.stack([r, r], axis=1), dr.Ragged)
    assert_type(dr.stack([x, x]), dr.RaggedCollection)
    assert_type(dr.merge([r], [2, 0, 1]), dr.Ragged)
    assert_type(dr.where(r > 0, r, 0), dr.Ragged)
    assert_type(dr.where(x > 0, r, x.mean()), dr.RaggedCollection)
    assert_type(dr.align(r, x), tuple[dr.Ragged, dr.RaggedCollection])
