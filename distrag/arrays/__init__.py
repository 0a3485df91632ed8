"""Ragged arrays and sparse matrices in memory, on NumPy or CuPy.

``core`` holds the data structures, ``steps`` the operations on them, and ``methods`` the public
methods that run those steps. `Ragged` and `CSR` put the three together. ``codecs`` holds the lossy
compression.
"""

from distrag.arrays.codecs import FixedRange, KaldiCodec, LossyCodec
from distrag.arrays.core.array_of_ragged import ArrayOfRagged, join
from distrag.arrays.core.chunk import Chunk, Dense, assemble, assemble_as, empty_chunk, public_form
from distrag.arrays.core.keys import KeyReport
from distrag.arrays.core.packed import Packed
from distrag.arrays.core.schema import Schema
from distrag.arrays.core.shape import RaggedShape
from distrag.arrays.csr import CSR
from distrag.arrays.ragged import Ragged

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
    "assemble",
    "assemble_as",
    "empty_chunk",
    "join",
    "public_form",
]
