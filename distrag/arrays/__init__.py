"""Ragged arrays and sparse matrices in memory, on NumPy or CuPy.

``core`` holds the data structures, ``steps`` the operations on them, and ``methods`` the public
methods that run those steps. `Ragged`, `CSR` and `Table` put the three together. ``codecs`` holds
the lossy compression.
"""

from distrag.arrays.codecs import FixedRange, KaldiCodec, LossyCodec
from distrag.arrays.core.array_of_ragged import ArrayOfRagged, join
from distrag.arrays.core.attrs.keys import KeyReport
from distrag.arrays.core.chunk import (
    Chunk,
    Dense,
    assemble,
    assemble_as,
    attrs_only,
    empty_chunk,
    public_form,
)
from distrag.arrays.core.packed import Packed
from distrag.arrays.core.schema import Schema
from distrag.arrays.core.shape import RaggedShape
from distrag.arrays.core.table_chunk import assemble_table, columns_of, empty_rows, join_rows
from distrag.arrays.csr import CSR
from distrag.arrays.ragged import Ragged
from distrag.arrays.table import Table

__all__ = [
    "CSR",
    "ArrayOfRagged",
    "Chunk",
    "Dense",
    "FixedRange",
    "KaldiCodec",
    "KeyReport",
    "LossyCodec",
    "Packed",
    "Ragged",
    "RaggedShape",
    "Schema",
    "Table",
    "assemble",
    "assemble_as",
    "assemble_table",
    "attrs_only",
    "columns_of",
    "empty_chunk",
    "empty_rows",
    "join",
    "join_rows",
    "public_form",
]
