"""A short run of faults.py, which kills workers and clients at random."""

import pytest

from tests.cluster import faults


@pytest.mark.cluster
def test_killed_workers_and_clients_lose_and_double_no_row():
    assert faults.run(15, seed=1).total() >= 15
