"""In-memory containers, on NumPy or CuPy."""

from distrag.arrays.array_of_ragged import ArrayOfRagged, join
from distrag.arrays.chunk import Chunk, Dense, assemble, public_form
from distrag.arrays.codecs import FixedRange, KaldiCodec, LossyCodec
from distrag.arrays.csr import CSR
from distrag.arrays.empty import empty_chunk
from distrag.arrays.keys import KeyReport
from distrag.arrays.packed import Packed
from distrag.arrays.ragged import Ragged
from distrag.arrays.schema import Schema
from distrag.arrays.shape import RaggedShape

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
    "empty_chunk",
    "join",
    "public_form",
]
