import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.cluster
def test_killed_workers_and_clients_lose_and_double_no_row():
    # In a process of its own, since it changes how processes are started.
    command, root = [sys.executable, "-m", "tests.cluster.faults", "15"], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    assert int(result.stdout.splitlines()[-1].split()[0]) >= 15
