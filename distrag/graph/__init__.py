"""Lazy collections, their plans, and lowering plans to Dask tasks."""

from distrag.graph import transport
from distrag.graph.care import Store
from distrag.graph.collection import Collection
from distrag.graph.kinds import DenseCollection, RaggedCollection
from distrag.graph.sources import (
    from_csr,
    from_delayed,
    from_map,
    from_ragged,
    from_scipy,
    from_zarr,
)
from distrag.graph.sparse import CSRCollection

transport.register()

__all__ = [
    "CSRCollection",
    "Collection",
    "DenseCollection",
    "RaggedCollection",
    "Store",
    "from_csr",
    "from_delayed",
    "from_map",
    "from_ragged",
    "from_scipy",
    "from_zarr",
]
