"""Functions that take in-memory or lazy arguments."""

from distrag.ops.choosing import where
from distrag.ops.matching import align, compare_keys, take
from distrag.ops.stacking import concatenate, merge, stack, unstack

__all__ = ["align", "compare_keys", "concatenate", "merge", "stack", "take", "unstack", "where"]
