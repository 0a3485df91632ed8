"""Find a process's rank, and share it with the workers of a DataLoader."""

from __future__ import annotations

import collections
import os
from typing import NamedTuple

from distrag.arrays.core.validation import at_least
from distrag.torch.exchange import torch
from distrag.torch.shared import SharedWithWorkers

# The variables in which launchers give the number of processes. SLURM_NTASKS is left out, since it
# is also set for a batch script, which is one process.
_PROCESS_COUNTS = "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"

_RANK, _WORLD_SIZE, _DISAGREES = _FIELDS = range(3)  # indices into the shared tensor

_times_made: collections.Counter[str] = collections.Counter()


class Place(NamedTuple):
    """A process's rank, and the number of processes that share the batches."""

    rank: int
    world_size: int

    @classmethod
    def checked(cls, rank: int | None, world_size: int | None) -> Place:
        """Return the place, or raise `ValueError` unless ``0 <= rank < world_size``."""
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise ValueError(f"Expected a rank below a world_size, got {rank} and {world_size}.")
        return cls(at_least(0, rank, "rank"), at_least(1, world_size, "world_size"))


class Ranks(SharedWithWorkers):
    """The rank whose share one `Batches` gives.

    The process group may start after the `Batches` is made, and a spawned worker has no group. So
    the training process looks for the group at each use, and before each fork or pickle.

    Parameters
    ----------
    given
        The rank and world size that the user passed, if any.
    name
        Identifies the data, and is the same on every rank. Ranks compare their n-th `Batches` of
        one name with each other.
    digest
        A hash of everything that the ranks must agree on.
    """

    def __init__(self, given: Place | None, name: str, digest: str) -> None:
        name = f"distrag/{name}/{given.world_size if given else 'all'}"
        _times_made[name] += 1
        super().__init__(len(_FIELDS))
        self._given = given
        self._to_compare: tuple[str, str] | None = f"{name}/{_times_made[name]}", digest
        self.refresh()

    def place(self) -> Place:
        """Return this process's rank and world size.

        Raise `ValueError` if the ranks made different `Batches`, and `RuntimeError` if a launcher
        started several processes but the rank is unknown.
        """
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

    def _record(self, is_new_process: bool) -> None:
        if is_new_process:
            self._to_compare = None
        place = _place_in_group()
        if place:
            self._compare_with_other_ranks(place)
        elif is_new_process or not self._shared[_WORLD_SIZE]:
            place = None if self._given else _place_in_environment()
        if place:
            self._shared[_RANK], self._shared[_WORLD_SIZE] = place

    def _compare_with_other_ranks(self, place: Place) -> None:
        """Set the disagreement flag if this rank's digest or given rank is not the group's."""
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
