"""Ask the active cluster's workers for their version of distrag, their threads and their memory."""

from __future__ import annotations

import collections
import importlib
import logging
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import dask.config
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from distributed import Client, Worker, get_worker
from distributed.comm import get_address_host

from distrag._version import __version__
from distrag.device import Device, memory_bytes, resolve_device

_DEFAULT_PARTITION_BYTES, _MAX_PARTITION_BYTES = 128 << 20, 512 << 20
_PARTITIONS_PER_GPU = 128
_PARTITIONS_PER_THREAD = 8  # A task holds its input, its result and a few intermediates.


@dataclass(frozen=True)
class WorkerLimits:
    """A worker's threads, and its memory limits in bytes. Only a GPU worker has one for CUDA."""

    limits: Mapping[Device, int]
    threads: int
    on_its_host: int = 1
    """The number of workers on its host, itself included."""

    def partition_bytes(self, device: str) -> int:
        """Return the partition size that suits this worker, given ``distrag.device``."""
        size, limits = _DEFAULT_PARTITION_BYTES, dict(self.limits)
        if device == "cpu":
            limits.pop("cuda", None)
        elif "cuda" in limits:  # A GPU reads a small partition faster than Dask schedules it.
            size = min(max(limits["cuda"] // _PARTITIONS_PER_GPU, size), _MAX_PARTITION_BYTES)
        shares = (limit // (_PARTITIONS_PER_THREAD * self.threads) for limit in limits.values())
        # Round to a power of two, so that a write can resume on workers that differ a little.
        size = min([size, *shares])
        return 1 << (size + size // 3).bit_length() - 1


_REPORTS = "distrag"

_listeners: list[Callable[..., None]] = []
_surveys: weakref.WeakKeyDictionary[Client, dict[str, WorkerLimits]] = weakref.WeakKeyDictionary()
_on_this_host = 1


def active_client() -> Client | None:
    """Return the client that would run a job now; None if there is none, or on an event loop."""
    try:
        client = getattr(get_scheduler(), "__self__", None)
    except RuntimeError:  # Dask refuses to block an event loop, such as the scheduler's.
        return None
    return client if isinstance(client, Client) else None


def is_closed(client: object) -> bool:
    """Return whether `client` is a Dask client that has been closed."""
    return isinstance(client, Client) and client.status in ("closing", "closed")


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
    if client := active_client():
        return sum(worker.threads for worker in _wait_for_workers(client))
    return _local_threads()


def core_share() -> int:
    """Return how many of the host's cores the tasks of this process may use between them."""
    if (worker := this_worker()) is None:
        return _local_threads()
    share = min((os.cpu_count() or 1) // _on_this_host, CPU_COUNT)
    return int(max(share, worker.state.nthreads))


def _local_threads() -> int:
    return int(dask.config.get("num_workers", None) or CPU_COUNT)


def all_use_gpus(device: str) -> bool:
    """Tell whether a job would now run on a cluster's GPUs, given ``distrag.device``."""
    return active_client() is not None and gpu_bytes(device) > 0


def gpu_bytes(device: str) -> int:
    """Return the GPU memory that any task of a job could use, or 0 if some would use the CPU."""
    if (client := active_client()) is None:
        return memory_bytes("cuda") if resolve_device(device) == "cuda" else 0
    limits = (worker.limits.get("cuda", 0) for worker in _known_workers(client))
    return 0 if device == "cpu" else min(limits)


def partition_bytes(device: str) -> int:
    """Return the size of partition that suits the smallest worker."""
    if (client := active_client()) is None:
        return _DEFAULT_PARTITION_BYTES
    return min(worker.partition_bytes(device) for worker in _known_workers(client))


def _known_workers(client: Client) -> list[WorkerLimits]:
    """Return the limits from the last survey, which spares asking the scheduler."""
    return list(_surveys.get(client, {}).values()) or _wait_for_workers(client)


def _wait_for_workers(client: Client) -> list[WorkerLimits]:
    """Return the limits of all workers. If there is no worker yet, wait for one."""
    while not (surveyed := survey()):
        logging.getLogger("distrag").warning("distrag: the cluster has no worker yet; waiting")
        # Unlike wait_for_workers, a task makes an adaptive cluster start one, and heeds the
        # scheduler's no-workers-timeout.
        client.submit(int, pure=False).result()
    return list(surveyed.values())


def survey() -> Mapping[str, WorkerLimits]:
    """Return each worker's limits, by address, and tell it how many workers its host has.

    The scheduler is asked once, and a worker again only if that number changes. Raises if one lacks
    this version of distrag.
    """
    if (client := active_client()) is None:
        return {}

    # A local function is pickled by value, so it can run where distrag is missing.
    def look(dask_worker: Any = None) -> tuple[str | None, Any]:
        try:
            distrag = importlib.import_module("distrag")
        except ImportError as error:
            return None, repr(error)
        if distrag.__version__ != version or not hasattr(dask_worker, "memory_manager"):
            return distrag.__version__, None
        return version, distrag.graph.runtime.workers.introduce(dask_worker, on_host)

    version, threads = __version__, client.nthreads()
    hosts = collections.Counter(map(get_address_host, threads))
    on_host = {address: hosts[get_address_host(address)] for address in threads}
    if client not in _surveys:
        _require_version("The scheduler", *client.run_on_scheduler(look))
        client.subscribe_topic(_REPORTS, _dispatch_report)
    known = _surveys.setdefault(client, {})
    if new := [at for at in threads if at not in known or known[at].on_its_host != on_host[at]]:
        for address, found in client.run(look, workers=new, on_error="ignore").items():
            _require_version(f"The worker {address}", *found)
            known[address] = WorkerLimits(found[1], threads[address], on_host[address])
    _surveys[client] = {address: known[address] for address in threads if address in known}
    return _surveys[client]


def introduce(worker: Worker, on_host: Mapping[str, int]) -> dict[Device, int]:
    """On a worker, note the number of workers on its host, and return its limits."""
    global _on_this_host
    _on_this_host = on_host.get(worker.contact_address or worker.address, 1)
    return limits_of(worker)


def limits_of(worker: Worker) -> dict[Device, int]:
    """Return a worker's host memory limit, and the GPU memory use at which dask-cuda spills."""
    limits: dict[Device, Any] = {
        "cpu": worker.memory_manager.memory_limit,
        "cuda": getattr(getattr(worker.data, "device_buffer", None), "n", None),
    }
    return {device: int(limit) for device, limit in limits.items() if limit}


def mismatch(who: str, found: str, expected: str) -> RuntimeError:
    """Return the error for a process that has another version of distrag than the client."""
    return RuntimeError(
        f"{who} has distrag {found}, and the client has {expected}. Install the same version for "
        "the client, the scheduler and every worker."
    )


def _dispatch_report(event: tuple[float, Any]) -> None:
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
