"""Kaldi's archives (ark), script files (scp) and text tables."""
