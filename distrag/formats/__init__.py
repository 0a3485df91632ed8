"""Readers and writers of external file formats, and conversions to and from Arrow and Awkward."""

from distrag.formats.anndata.reading import read_anndata
from distrag.formats.anndata.writing import write_anndata
from distrag.formats.arrow.conversion import from_arrow, from_awkward, to_arrow, to_awkward
from distrag.formats.kaldi.reading import read_kaldi
from distrag.formats.kaldi.tables import cut_segments, with_tables
from distrag.formats.kaldi.writing import write_kaldi
from distrag.formats.mtx import read_mtx, write_mtx
from distrag.formats.npz import read_npz, write_npz
from distrag.formats.parquet.reading import read_parquet
from distrag.formats.parquet.writing import write_parquet
from distrag.formats.ucr.reading import read_ucr
from distrag.formats.ucr.writing import write_ucr

__all__ = [
    "cut_segments",
    "from_arrow",
    "from_awkward",
    "read_anndata",
    "read_kaldi",
    "read_mtx",
    "read_npz",
    "read_parquet",
    "read_ucr",
    "to_arrow",
    "to_awkward",
    "with_tables",
    "write_anndata",
    "write_kaldi",
    "write_mtx",
    "write_npz",
    "write_parquet",
    "write_ucr",
]
