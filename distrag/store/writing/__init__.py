"""Changing a store: the write protocol, resuming a write, and vacuuming."""
