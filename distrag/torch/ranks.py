"""Which rank a process is, and how the training loop's state reaches a loader's workers."""

from __future__ import annotations

import collections
import os
import weakref
from typing import Any, NamedTuple

from distrag.arrays.core.validation import at_least
from distrag.torch.exchange import torch

# Where launchers say how many processes they started. SLURM_NTASKS is not among them, since it is
# also set for a batch script, which is one process.
_PROCESS_COUNTS = "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"

# The positions in the shared tensor. The count of passes has one for each of a loader's workers.
_EPOCH, _RANK, _WORLD_SIZE, _DISAGREES, _PASSES = range(5)
_MOST_WORKERS = 256

_loops: weakref.WeakSet[LoopState] = weakref.WeakSet()
_times_made: collections.Counter[str] = collections.Counter()


class Place(NamedTuple):
    """A process's number, and how many processes share the batches."""

    rank: int
    world_size: int

    @classmethod
    def checked(cls, rank: int | None, world_size: int | None) -> Place:
        """Return the place, or raise if there is no such rank."""
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise ValueError(f"Expected a rank below a world_size, got {rank} and {world_size}.")
        return cls(at_least(0, rank, "rank"), at_least(1, world_size, "world_size"))


class LoopState:
    """The epoch and the rank of one `Batches`, in memory that is shared with a loader's workers.

    The process group may start after the `Batches` is made, and a spawned worker has no group. So
    the training process looks for the group at each use, and before it starts another process.

    Parameters
    ----------
    given
        The place that the user asked for, if any.
    name
        What tells this `Batches` from the program's others, and is the same on every rank.
    digest
        A summary of all that the ranks must agree on.
    """

    def __init__(self, given: Place | None, name: str, digest: str) -> None:
        name = f"distrag/{name}/{given.world_size if given else 'all'}"
        _times_made[name] += 1
        self._given, self._process = given, os.getpid()
        self._to_compare: tuple[str, str] | None = f"{name}/{_times_made[name]}", digest
        self._shared = torch.zeros(_PASSES + _MOST_WORKERS, dtype=torch.int64, device="cpu")
        self._shared[_EPOCH] = -1
        _loops.add(self)
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        self.refresh()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _loops.add(self)

    @property
    def epoch(self) -> int | None:
        """The latest that was set, or None."""
        return epoch if (epoch := int(self._shared[_EPOCH])) >= 0 else None

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch for this process and its workers."""
        self.refresh()
        self._shared[_EPOCH] = epoch

    def count_pass(self, worker: int) -> int:
        """Note that a worker starts on its batches, and return how often it has before."""
        count = self._shared[_PASSES + worker % _MOST_WORKERS]
        return int(count.add_(1)) - 1

    def place(self) -> Place:
        """Return this process's share of the batches, or raise if the shares would not add up."""
        self.refresh()
        if self._shared[_DISAGREES]:
            raise ValueError(
                "The ranks made different Batches, so some rows would come twice and others never. "
                "Every rank must pass the same seed, options and rows (for a store that is being "
                "written, the same from_zarr(..., version=)), and rank= must be its rank in the "
                "whole group. For batches that one rank reads alone, pass rank=0, world_size=1."
            )
        if self._given:
            return self._given
        if self._shared[_WORLD_SIZE]:
            return Place(int(self._shared[_RANK]), int(self._shared[_WORLD_SIZE]))
        name = next((name for name in _PROCESS_COUNTS if os.environ.get(name)), None)
        if name and int(os.environ[name]) > 1:
            raise RuntimeError(
                f"{name}={os.environ[name]} says that this is one of several processes, but "
                "torch.distributed has not started, so Batches cannot tell its share. Call "
                "init_process_group before using the batches, or pass rank= and world_size=. "
                "With rank=0, world_size=1, every process gets every row."
            )
        return Place(0, 1)

    def refresh(self) -> None:
        """Record the training process's rank. In a loader's worker, do nothing."""
        if torch.utils.data.get_worker_info():
            return
        is_new_process = self._process != os.getpid()
        if is_new_process:  # such as a rank from mp.spawn, whose siblings have the same tensor
            self._shared, self._process, self._to_compare = self._shared.clone(), os.getpid(), None
        self._shared.share_memory_()

        place = _place_in_group()
        if place:
            self._compare_with_other_ranks(place)
        elif is_new_process or not self._shared[_WORLD_SIZE]:
            place = None if self._given else _place_in_environment()
        if place:
            self._shared[_RANK], self._shared[_WORLD_SIZE] = place

    def _compare_with_other_ranks(self, place: Place) -> None:
        if self._given and self._given.world_size != place.world_size:
            return  # only the user knows how the group is split, as for a model on several GPUs
        if self._given and self._given.rank != place.rank:
            self._shared[_DISAGREES] = True
        if self._to_compare:
            (key, digest), self._to_compare = self._to_compare, None
            if _first_value(key, digest) != digest:
                self._shared[_DISAGREES] = True


def _first_value(key: str, value: str) -> str:
    """Offer a value to the group, and return the first that any rank offered for that key.

    This uses the group's key-value store, since a collective call would hang if a rank skipped it.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # the store can outlive a restart
    try:
        store = torch.distributed.distributed_c10d._get_default_store()
        return str(store.compare_set(f"{key}/{attempt}", "", value).decode())
    except (RuntimeError, ValueError):  # some groups, such as MPI's, have no store
        return value


def _place_in_group() -> Place | None:
    group = torch.distributed
    if group.is_available() and group.is_initialized():
        return Place(group.get_rank(), group.get_world_size())
    return None


def _place_in_environment() -> Place | None:
    """Read the variables that torchrun sets, and that ``init_process_group`` will read."""
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    return Place.checked(int(rank), int(world_size)) if rank and world_size else None


def _refresh_all() -> None:
    for loop in list(_loops):
        loop.refresh()


os.register_at_fork(before=_refresh_all)
