"""Tensors from rows and back, and batches for a training loop. This module imports PyTorch."""

from distrag.torch.batches import Batch, Batches
from distrag.torch.exchange import from_torch, to_torch

__all__ = ["Batch", "Batches", "from_torch", "to_torch"]
