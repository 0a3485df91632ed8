"""Other people's files and arrays."""

from distrag.formats.arrow import from_arrow, from_awkward, to_arrow, to_awkward
from distrag.formats.kaldi import cut_segments, read_kaldi, with_tables, write_kaldi
from distrag.formats.parquet import read_parquet, write_parquet
from distrag.formats.ucr import read_ucr

__all__ = [
    "cut_segments",
    "from_arrow",
    "from_awkward",
    "read_kaldi",
    "read_parquet",
    "read_ucr",
    "to_arrow",
    "to_awkward",
    "with_tables",
    "write_kaldi",
    "write_parquet",
]
