"""In-memory containers, on NumPy or CuPy."""

from distrag.arrays.array_of_ragged import ArrayOfRagged, join
from distrag.arrays.chunk import Chunk, Dense
from distrag.arrays.ragged import Ragged, assemble, empty_chunk
from distrag.arrays.schema import Schema
from distrag.arrays.shape import RaggedShape

__all__ = [
    "ArrayOfRagged",
    "Chunk",
    "Dense",
    "Ragged",
    "RaggedShape",
    "Schema",
    "assemble",
    "empty_chunk",
    "join",
]
