"""CTC forced alignment: the frames at which each token of a known transcript was said."""

from distrag.ctc.functions import Alignment, align, span_scores

__all__ = ["Alignment", "align", "span_scores"]
