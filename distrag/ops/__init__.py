"""Functions that take in-memory or lazy arguments."""

from distrag.ops.decomposition import PCA, pca
from distrag.ops.elementwise import where
from distrag.ops.matching import align, compare_keys, take
from distrag.ops.stacking import concatenate, merge, stack, unstack
from distrag.ops.traces import trace

__all__ = [
    "PCA",
    "align",
    "compare_keys",
    "concatenate",
    "merge",
    "pca",
    "stack",
    "take",
    "trace",
    "unstack",
    "where",
]
