"""Lossy codecs, which store real values as 8-bit or 16-bit codes and decode them to float32."""

from distrag.arrays.codecs.base import LossyCodec
from distrag.arrays.codecs.fixed_range import FixedRange
from distrag.arrays.codecs.kaldi import KaldiCodec

__all__ = ["FixedRange", "KaldiCodec", "LossyCodec"]
