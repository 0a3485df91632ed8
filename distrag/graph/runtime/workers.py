"""What the active cluster's workers have: distrag, threads and memory."""

from __future__ import annotations

import importlib
import logging
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dask.base import get_scheduler
from dask.system import CPU_COUNT
from distributed import Client, Worker, get_worker

from distrag._version import __version__
from distrag.device import Device

_USUAL_PARTITION_BYTES, _LARGEST_PARTITION_BYTES = 128 << 20, 512 << 20
_PARTITIONS_IN_A_GPU = 128
_PARTITIONS_FOR_A_THREAD = 8  # a task holds its input, its result and a few steps between


@dataclass(frozen=True)
class WorkerLimits:
    """A worker's limits. It has one for ``"cuda"`` if it is a GPU worker."""

    limits: Mapping[Device, int]
    threads: int

    def partition_bytes(self, device: str) -> int:
        """Return the size of partition that suits it, given ``distrag.device``."""
        size, limits = _USUAL_PARTITION_BYTES, dict(self.limits)
        if device == "cpu":
            limits.pop("cuda", None)
        elif "cuda" in limits:  # which reads a small partition faster than Dask plans it
            size = min(max(limits["cuda"] // _PARTITIONS_IN_A_GPU, size), _LARGEST_PARTITION_BYTES)
        shares = (limit // (_PARTITIONS_FOR_A_THREAD * self.threads) for limit in limits.values())
        # A power of two, so that workers which differ a little cut data, and resume, alike.
        size = min([size, *shares])
        return 1 << (size + size // 3).bit_length() - 1


_REPORTS = "distrag"

_listeners: list[Callable[..., None]] = []
_rooms: weakref.WeakKeyDictionary[Client, dict[str, WorkerLimits]] = weakref.WeakKeyDictionary()


def active_client() -> Client | None:
    """Return the client that would run a job now, if it can be waited for."""
    try:
        client = getattr(get_scheduler(), "__self__", None)
    except RuntimeError:  # on an event loop, such as the scheduler's
        return None
    return client if isinstance(client, Client) else None


def this_worker() -> Worker | None:
    """Return the worker whose task this thread is running, if any."""
    try:
        return get_worker()
    except ValueError:
        return None


def report(*message: Any) -> None:
    """Send plain values from a worker's task to the clients, ahead of the task's result."""
    if worker := this_worker():
        worker.log_event(_REPORTS, message)


def on_report(listener: Callable[..., None]) -> None:
    """Have the client call a function with the values of each `report`."""
    _listeners.append(listener)


def thread_count() -> int:
    """Return the number of threads that would run a job now."""
    client = active_client()
    return sum(room.threads for room in _rooms_to_plan_for(client)) if client else CPU_COUNT


def partition_bytes(device: str) -> int:
    """Return the size of partition that suits the smallest worker."""
    if (client := active_client()) is None:
        return _USUAL_PARTITION_BYTES
    rooms = list(_rooms.get(client, {}).values()) or _rooms_to_plan_for(client)
    return min(room.partition_bytes(device) for room in rooms)


def _rooms_to_plan_for(client: Client) -> list[WorkerLimits]:
    """Return the workers' rooms. With no worker there is nothing to plan by, so wait for one."""
    while not (rooms := survey()):
        logging.getLogger("distrag").warning("distrag: the cluster has no worker yet; waiting")
        # Unlike wait_for_workers, a task makes an adaptive cluster start one, and heeds the
        # scheduler's no-workers-timeout.
        client.submit(int, pure=False).result()
    return list(rooms.values())


def survey() -> Mapping[str, WorkerLimits]:
    """Check the scheduler, and each worker that is new, and return the workers' rooms."""
    if (client := active_client()) is None:
        return {}

    # Being local, it travels as code, and so runs where distrag is missing.
    def look(dask_worker: Any = None) -> tuple[str | None, Any]:
        try:
            distrag = importlib.import_module("distrag")
        except ImportError as error:
            return None, repr(error)
        is_alike = hasattr(dask_worker, "memory_manager") and distrag.__version__ == version
        return distrag.__version__, is_alike and distrag.graph.runtime.workers.limits_of(
            dask_worker
        )

    version = __version__
    if client not in _rooms:
        _require_version("The scheduler", *client.run_on_scheduler(look))
        client.subscribe_topic(_REPORTS, _pass_on)
    known, threads = _rooms.setdefault(client, {}), client.nthreads()
    if new := [address for address in threads if address not in known]:
        for address, found in client.run(look, workers=new, on_error="ignore").items():
            _require_version(f"The worker {address}", *found)
            known[address] = WorkerLimits(found[1], threads[address])
    _rooms[client] = {address: known[address] for address in threads if address in known}
    return _rooms[client]


def limits_of(worker: Worker) -> dict[Device, int]:
    """Return a worker's limit for the host, and the one at which dask-cuda spills from its GPU."""
    limits: dict[Device, Any] = {
        "cpu": worker.memory_manager.memory_limit,
        "cuda": getattr(getattr(worker.data, "device_buffer", None), "n", None),
    }
    return {device: int(limit) for device, limit in limits.items() if limit}


def mismatch(who: str, found: str, expected: str) -> RuntimeError:
    """Make the error for another version of distrag."""
    return RuntimeError(
        f"{who} has distrag {found}, and the client has {expected}. Install the same version for "
        "the client, the scheduler and every worker."
    )


def _pass_on(event: tuple[float, Any]) -> None:
    for listener in _listeners:
        listener(*event[1])


def _require_version(who: str, found: str | None, problem: object) -> None:
    if found is None:
        raise RuntimeError(
            f"{who} lacks distrag ({problem}). Install version {__version__} for the client, the "
            "scheduler and every worker."
        )
    if found != __version__:
        raise mismatch(who, found, __version__)
