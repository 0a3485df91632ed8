"""Kaldi's archives, script files and tables."""

from distrag.formats.kaldi.reading import read_kaldi
from distrag.formats.kaldi.tables import cut_segments, with_tables
from distrag.formats.kaldi.writing import write_kaldi

__all__ = ["cut_segments", "read_kaldi", "with_tables", "write_kaldi"]
