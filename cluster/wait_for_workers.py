"""Wait until the scheduler at DASK_SCHEDULER_ADDRESS is up and has a number of workers.

The recipes call this before a job, because a job's work is cut for the workers that it finds.
DISTRAG_WAIT limits the wait, by default to 30 minutes.
"""

from __future__ import annotations

import argparse
import os
import sys
import time

import dask
from dask.utils import parse_timedelta
from distributed import Client
from distributed.comm.core import FatalCommClosedError

# Many short attempts, since within a long one Dask's pauses between retries grow to minutes.
ATTEMPT_SECONDS = 10


def what_is_missing(address: str, workers: int, seconds: float) -> str | None:
    """Wait for some seconds. Return None if all workers have joined, and else what is missing."""
    try:
        with Client(address, timeout=ATTEMPT_SECONDS) as client:
            try:
                client.wait_for_workers(workers, timeout=seconds)
            except TimeoutError:
                return f"{len(client.nthreads())} of {workers} workers have joined {address}"
    except FatalCommClosedError as error:
        sys.exit(f"distrag: DISTRAG_TLS must hold the same certificate as {address} has: {error}")
    except OSError:
        return f"the scheduler at {address} does not answer"
    return None


def main() -> None:
    """Exit with status 0 once the workers are there, and with a message if time runs out."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workers", type=int, metavar="DISTRAG_WORKERS")
    workers = parser.parse_args().workers
    seconds = parse_timedelta(os.environ.get("DISTRAG_WAIT") or "30m")
    if not (address := dask.config.get("scheduler-address", None)):
        sys.exit("distrag: DISTRAG_WORKERS needs DASK_SCHEDULER_ADDRESS, such as tls://head:8786.")

    deadline, reported = time.monotonic() + seconds, None
    attempt = min(ATTEMPT_SECONDS, max(seconds, 1))
    while missing := what_is_missing(address, workers, attempt):
        if time.monotonic() > deadline:
            sys.exit(
                f"distrag: the job was not started: after {seconds:g} s, {missing}. See "
                "the logs of the scheduler and the workers, or set DISTRAG_WAIT to wait longer."
            )
        if missing != reported:
            print(f"distrag: {missing}; waiting", file=sys.stderr)
            reported = missing


if __name__ == "__main__":
    main()
