"""A fixture that watches which partitions a write stores."""

import os
import re

import dask
import pytest


@pytest.fixture
def written(monkeypatch):
    """List the numbers of the partitions that are written, as their receipts are put in place."""

    def watched(source, target):
        if receipt := re.search(r"/writes/\w+/(\d+)$", str(target)):
            indices.append(int(receipt[1]))
        rename(source, target)

    indices, rename = [], os.rename
    monkeypatch.setattr(os, "rename", watched)
    with dask.config.set(scheduler="sync"):
        yield indices
