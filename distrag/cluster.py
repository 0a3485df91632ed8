"""Start a Dask cluster on this machine, with GPU workers if there is a GPU.

Importing this also keeps one broken TLS connection of Dask from closing the process's others.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import multiprocessing
import ssl
import sys
from typing import Any

import dask.config
from distributed import Client, LocalCluster, system
from tornado.iostream import SSLIOStream

from distrag.device import gpu_count, resolve_device
from distrag.graph.runtime import config

_START_SECONDS = 120
# By default, 15 s after a worker dies, Dask closes its nanny (the process that restarts it) if the
# worker is absent at that moment. A GPU worker can take that long to restart.
_KEEP_NANNIES = {"distributed.deploy.lost-worker-timeout": 10**9}
# Keys and barcodes travel in the graph, at up to 100 bytes a row, which costs one machine little.
_LARGE_GRAPH = "distributed.admin.large-graph-warning-threshold"
_DASKS_LARGE_GRAPH, _OUR_LARGE_GRAPH = "10MB", "200MB"
_THREADS_PER_GPU_WORKER = 2  # one reads while the other computes; more only contend for the GIL
_MAIN_GUARD = (
    "Workers import the main script, which must therefore start the cluster under "
    '`if __name__ == "__main__":`.'
)


def _close_and_clear_errors(stream: SSLIOStream, close: Any = SSLIOStream.close_fd) -> None:
    """Close a TLS stream, and empty the thread's queue of OpenSSL errors.

    Python may leave a broken pipe in that queue, and then reports it for each healthy connection
    that the thread reads. A scheduler would drop those workers.
    """
    close(stream)
    with contextlib.suppress(ssl.SSLError):  # Python empties the queue when this call fails.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")


SSLIOStream.close_fd = _close_and_clear_errors  # type: ignore[method-assign, assignment]


class _OwningClient(Client):
    """A client that also closes its cluster when it is closed or shut down."""

    owned: contextlib.ExitStack[Any] | None = None

    def close(self, *args: Any, **kwargs: Any) -> Any:
        with self.owned or contextlib.nullcontext():
            return super().close(*args, **kwargs)  # type: ignore[no-untyped-call]

    def shutdown(self) -> Any:
        with self.owned or contextlib.nullcontext():
            return super().shutdown()  # type: ignore[no-untyped-call]


def local_cluster(**options: Any) -> Client:
    """Start a Dask cluster on this machine, listening on loopback, and return its client.

    If the machine has a GPU, the cluster is a ``LocalCUDACluster`` with one worker of two threads
    for each GPU. If it has none, or the setting ``distrag.device`` is ``"cpu"``, the cluster is a
    ``LocalCluster``. A line on standard error says which, and where the dashboard is. Closing the
    client, or leaving its ``with`` block, stops the workers.

    Workers import the main script, so call this under ``if __name__ == "__main__":``. If the
    workers do not start, it raises `RuntimeError`.

    Other users of the machine can connect to the cluster, and so run code as you. On a shared
    machine pass ``security=True``, which adds TLS and needs the package ``cryptography``.

    Parameters
    ----------
    **options
        Passed to the cluster's constructor. If ``n_workers`` is above the number of GPUs, several
        workers share a GPU.
    """
    # multiprocessing sets this attribute while a new process imports the main script.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit(f"distrag: local_cluster() ran while a worker was starting. {_MAIN_GUARD}")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", **options}
    if options.get("processes") is False and not options.get("security"):
        options.setdefault("protocol", "tcp")  # Dask would choose one that cannot take a host.
    is_cuda = resolve_device(config.device()) == "cuda"
    cluster = _cuda_cluster(options) if is_cuda else _start(LocalCluster, options)
    client = _OwningClient(cluster)  # type: ignore[no-untyped-call]
    client.owned = contextlib.ExitStack()
    client.owned.callback(cluster.close)
    client.owned.enter_context(dask.config.set(_KEEP_NANNIES))
    if dask.config.get(_LARGE_GRAPH) == _DASKS_LARGE_GRAPH:
        client.owned.enter_context(dask.config.set({_LARGE_GRAPH: _OUR_LARGE_GRAPH}))
    workers = f"{len(cluster.workers)} {'GPU' if is_cuda else 'CPU'} worker(s)"
    has_dashboard = options["dashboard_address"] is not None
    dashboard = f", dashboard at {client.dashboard_link}" if has_dashboard else ""
    print(f"distrag: {type(cluster).__name__} with {workers}{dashboard}", file=sys.stderr)
    return client


def _start(cluster_class: Any, options: dict[str, Any]) -> Any:
    """Return a running cluster, or raise `RuntimeError` if its workers do not start."""
    failure = RuntimeError(
        "The workers did not start; their messages above say why. The usual causes are an option "
        f"that they do not know, and a missing guard. {_MAIN_GUARD}"
    )
    try:
        cluster = cluster_class(**options)
    except RuntimeError as error:
        if "failed to start" not in str(error):
            raise
        raise failure from error
    # LocalCUDACluster returns even if its workers have died, and every job would wait for ever.
    if len(cluster.scheduler.workers) < len(cluster.worker_spec):
        cluster.close()
        raise failure
    return cluster


def _cuda_cluster(options: dict[str, Any]) -> Any:
    """Start a ``LocalCUDACluster``, which may have more workers than there are GPUs."""
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise ImportError(
            f"A cluster on this machine's GPUs needs dask-cuda, which does not import ({error}). "
            "Install distrag's extra 'cuda12' or 'cuda13', or set distrag.device to 'cpu'."
        ) from error

    options = {"threads_per_worker": _THREADS_PER_GPU_WORKER, **options}
    chosen = options.get("CUDA_VISIBLE_DEVICES")
    gpus = len(chosen.split(",") if isinstance(chosen, str) else chosen) if chosen else gpu_count()
    workers = options.get("n_workers") or gpus
    if workers <= gpus:
        return _start(LocalCUDACluster, options)

    # dask-cuda starts at most one worker per GPU. The others are made by copying those workers'
    # specifications, and the workers of a GPU divide 80% of its memory among them.
    shares = {
        "memory_limit": system.MEMORY_LIMIT // workers,
        "device_memory_limit": 0.8 / -(-workers // gpus),
    }
    cluster = _start(LocalCUDACluster, {**shares, **options, "n_workers": gpus})
    originals = itertools.cycle(list(cluster.worker_spec.items()))
    for number, (name, spec) in zip(range(gpus, workers), originals, strict=False):
        cluster.worker_spec[f"{name}-{number}"] = copy.deepcopy(spec)
    cluster.scale(workers)
    cluster.wait_for_workers(workers, timeout=_START_SECONDS)
    return cluster
