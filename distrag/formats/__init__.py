"""Readers and writers of external file formats, and conversions to and from Arrow and Awkward."""
