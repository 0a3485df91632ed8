"""Conversion to and from PyTorch tensors, batches for training, and a loss. Imports PyTorch."""

from distrag.torch.batches import Batch, Batches
from distrag.torch.exchange import from_torch, to_torch
from distrag.torch.losses import soft_dtw

__all__ = ["Batch", "Batches", "from_torch", "soft_dtw", "to_torch"]
