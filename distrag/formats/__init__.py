"""Readers for other people's files. Each returns a lazy collection."""

from distrag.formats.ucr import read_ucr

__all__ = ["read_ucr"]
