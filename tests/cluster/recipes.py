"""Helpers that run the scripts in cluster/."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[2] / "cluster"
RUN, SMOKE = RECIPES / "run.sh", RECIPES / "smoke.py"
PATIENCE = 300  # seconds after which something counts as hung

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")


def output(*command, **options):
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(**variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("DASK_", "DISTRAG_"))}
    return inherited | {"PATH": path} | {k: str(v) for k, v in variables.items()}


def start(cleanup, command, **options):
    """Start a process, which is killed with all its children when `cleanup` closes."""

    def kill():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    process = cleanup.enter_context(subprocess.Popen(command, start_new_session=True, **options))
    cleanup.callback(kill)
    return process


def certificate(folder):
    output(RECIPES / "certificate.sh", folder)
    return folder
