"""A short run of faults.py, which kills workers and clients at random."""

import pytest

from tests.cluster import faults


@pytest.mark.cluster
def test_killed_workers_and_clients_lose_and_double_no_row(device, tmp_path):
    count = {"cpu": 15, "cuda": 5}[device]  # A GPU worker is slow to restart.
    assert faults.run(count, str(tmp_path / "s.zarr"), device=device).total() >= count
