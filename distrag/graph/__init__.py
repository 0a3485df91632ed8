"""Lazy collections, their plans, and lowering plans to Dask tasks."""

from distrag.graph.collections.base import Collection
from distrag.graph.collections.creation import (
    from_csr,
    from_delayed,
    from_ragged,
    from_scipy,
    from_table,
    from_zarr,
)
from distrag.graph.collections.csr import CSRCollection
from distrag.graph.collections.dense import DenseCollection
from distrag.graph.collections.from_map import from_map
from distrag.graph.collections.ragged import RaggedCollection
from distrag.graph.collections.store_admin import Store
from distrag.graph.collections.table import TableCollection
from distrag.graph.runtime import serialize

serialize.register()

__all__ = [
    "CSRCollection",
    "Collection",
    "DenseCollection",
    "RaggedCollection",
    "Store",
    "TableCollection",
    "from_csr",
    "from_delayed",
    "from_map",
    "from_ragged",
    "from_scipy",
    "from_table",
    "from_zarr",
]
