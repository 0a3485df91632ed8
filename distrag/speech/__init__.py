"""Kaldi's speech features, for ragged rows in memory or lazy."""

from distrag.speech.functions import deltas, fbank, mfcc

__all__ = ["deltas", "fbank", "mfcc"]
