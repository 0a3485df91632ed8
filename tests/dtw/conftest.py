import pytest

import distrag as dr
from distrag.dtw import job, tiling


@pytest.fixture(params=["memory", "blocks", "tiles"])
def form(request, device, monkeypatch):
    if request.param != "memory":
        monkeypatch.setattr(job, "working_bytes", lambda device: 4000)
        monkeypatch.setattr(tiling, "tile_count", lambda work: 9)
    if request.param == "tiles":
        return lambda rows: dr.from_ragged(rows, divisions=[0, 0, len(rows) // 3, len(rows)])
    return lambda rows: rows.to(device)
