"""Other people's files and arrays."""

from distrag.formats.arrow import from_arrow, from_awkward, to_arrow, to_awkward
from distrag.formats.parquet import read_parquet, write_parquet
from distrag.formats.ucr import read_ucr

__all__ = [
    "from_arrow",
    "from_awkward",
    "read_parquet",
    "read_ucr",
    "to_arrow",
    "to_awkward",
    "write_parquet",
]
