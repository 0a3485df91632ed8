"""Conversion to and from PyTorch tensors, and batches for training. Imports PyTorch."""

from distrag.torch.batches import Batch, Batches
from distrag.torch.exchange import from_torch, to_torch

__all__ = ["Batch", "Batches", "from_torch", "to_torch"]
