"""What the fork server of forking.py imports and runs, so that no worker has to."""

import gc

import distributed.http.worker.prometheus  # noqa: F401
import pytest  # noqa: F401, since workers import the test modules whose functions they run

import distrag as dr

# Numba sets itself up when it loads its first kernel. This one is too small to start a thread.
dr.Ragged.from_rows([[1.0]]).to("cpu").sum(axis=1)
gc.freeze()
