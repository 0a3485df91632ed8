"""The types that a program sees when it reads and writes files."""

from typing import Any, assert_type

import distrag as dr


def time_series() -> None:
    series = assert_type(dr.read_ucr("train.tsv"), dr.RaggedCollection)
    dr.write_ucr(series, "copy.ts")
    dr.write_parquet(series, "copy.parquet")
    assert_type(dr.read_parquet("copy.parquet", "values"), dr.RaggedCollection | Any)


def speech(waves: dr.Ragged) -> None:
    assert_type(dr.read_kaldi("any.ark"), dr.RaggedCollection | Any)
    assert_type(dr.read_kaldi("post.ark", kind="posterior", columns=9), dr.CSRCollection)
    feats = assert_type(dr.read_kaldi("feats.scp", kind="matrix"), dr.RaggedCollection)
    assert_type(dr.with_tables(feats, speaker="utt2spk"), dr.RaggedCollection)
    assert_type(dr.cut_segments(feats, "segments"), dr.RaggedCollection)
    assert_type(dr.cut_segments(waves, "segments", frame_shift=1 / 16000), dr.Ragged)
    dr.write_kaldi(feats, "out.ark", "out.scp")


def sparse_matrices() -> None:
    assert_type(dr.read_npz("m.npz"), dr.CSRCollection)
    assert_type(dr.read_mtx("m.mtx"), dr.CSRCollection)
    cells = assert_type(dr.read_anndata("cells.h5ad"), dr.CSRCollection)
    dr.write_mtx(cells, "cells.mtx")


def arrow(rows: dr.Ragged) -> None:
    # A column without a ragged axis gives an array, for which `Any` leaves room.
    assert_type(dr.from_arrow(dr.to_arrow(rows), "values"), dr.Ragged | Any)
    assert_type(dr.from_awkward(dr.to_awkward(rows, "x"), "x"), dr.Ragged | Any)


def tables(rows: dr.Table) -> None:
    assert_type(dr.from_arrow(dr.to_arrow(rows), ["x"], frame_shape={"x": 2}), dr.Table)
    assert_type(dr.from_awkward(dr.to_awkward(rows), ["x"]), dr.Table)
    dr.write_parquet(rows, "t.parquet")
    lazy = assert_type(dr.read_parquet("t.parquet", ["x", "y"]), dr.TableCollection)
    dr.write_parquet(lazy, "copy.parquet")
    assert_type(dr.read_parquet("t.parquet"), Any)  # the file decides between a table and an array
