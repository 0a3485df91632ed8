"""Batch jobs over ragged collections that are too large for one GPU."""

from distrag import dtw
from distrag._version import __version__
from distrag.arrays import ArrayOfRagged, Ragged, RaggedShape
from distrag.cluster import local_cluster
from distrag.formats import read_ucr
from distrag.graph import DenseCollection, RaggedCollection, from_map, from_ragged, from_zarr
from distrag.ops import concatenate
from distrag.store import ConflictError, CorruptStoreError

__all__ = [
    "ArrayOfRagged",
    "ConflictError",
    "CorruptStoreError",
    "DenseCollection",
    "Ragged",
    "RaggedCollection",
    "RaggedShape",
    "__version__",
    "concatenate",
    "dtw",
    "from_map",
    "from_ragged",
    "from_zarr",
    "local_cluster",
    "read_ucr",
]
