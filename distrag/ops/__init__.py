"""Functions that take in-memory or lazy arguments."""

from distrag.ops.stacking import concatenate

__all__ = ["concatenate"]
