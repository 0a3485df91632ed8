"""Lazy collections, their plans, and lowering plans to Dask tasks."""

from distrag.graph import transport
from distrag.graph.collection import Collection
from distrag.graph.kinds import DenseCollection, RaggedCollection
from distrag.graph.sources import from_delayed, from_map, from_ragged, from_zarr

transport.register()

__all__ = [
    "Collection",
    "DenseCollection",
    "RaggedCollection",
    "from_delayed",
    "from_map",
    "from_ragged",
    "from_zarr",
]
