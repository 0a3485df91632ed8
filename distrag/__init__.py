"""Batch jobs over ragged collections and sparse matrices that are too large for one GPU."""

from distrag import dtw
from distrag._version import __version__
from distrag.arrays import (
    CSR,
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
    CSRCollection,
    DenseCollection,
    RaggedCollection,
    from_csr,
    from_delayed,
    from_map,
    from_ragged,
    from_scipy,
    from_zarr,
)
from distrag.ops import (
    PCA,
    align,
    compare_keys,
    concatenate,
    merge,
    pca,
    stack,
    take,
    trace,
    unstack,
    where,
)
from distrag.store import ClampingWarning, ConflictError, CorruptStoreError

__all__ = [
    "CSR",
    "PCA",
    "ArrayOfRagged",
    "CSRCollection",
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
    "from_csr",
    "from_delayed",
    "from_map",
    "from_ragged",
    "from_scipy",
    "from_zarr",
    "local_cluster",
    "merge",
    "pca",
    "read_ucr",
    "stack",
    "take",
    "trace",
    "unstack",
    "where",
]
