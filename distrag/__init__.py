"""Batch jobs over ragged collections that are too large for one GPU."""

from distrag import dtw
from distrag._version import __version__
from distrag.arrays import (
    ArrayOfRagged,
    FixedRange,
    KaldiCodec,
    KeyReport,
    Packed,
    Ragged,
    RaggedShape,
)
from distrag.cluster import local_cluster
from distrag.formats import read_ucr
from distrag.graph import (
    DenseCollection,
    RaggedCollection,
    from_delayed,
    from_map,
    from_ragged,
    from_zarr,
)
from distrag.ops import align, compare_keys, concatenate, merge, stack, take, unstack, where
from distrag.store import ClampingWarning, ConflictError, CorruptStoreError

__all__ = [
    "ArrayOfRagged",
    "ClampingWarning",
    "ConflictError",
    "CorruptStoreError",
    "DenseCollection",
    "FixedRange",
    "KaldiCodec",
    "KeyReport",
    "Packed",
    "Ragged",
    "RaggedCollection",
    "RaggedShape",
    "__version__",
    "align",
    "compare_keys",
    "concatenate",
    "dtw",
    "from_delayed",
    "from_map",
    "from_ragged",
    "from_zarr",
    "local_cluster",
    "merge",
    "read_ucr",
    "stack",
    "take",
    "unstack",
    "where",
]
