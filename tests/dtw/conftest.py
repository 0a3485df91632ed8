import pytest

import distrag as dr


@pytest.fixture(params=["memory", "blocks", "tiles"])
def form(request, device, set_tile_count, set_working_bytes):
    if request.param != "memory":
        set_working_bytes(4000)
        set_tile_count(9)
    if request.param == "tiles":
        return lambda rows: dr.from_ragged(rows, divisions=[0, 0, len(rows) // 3, len(rows)])
    return lambda rows: rows.to(device)
