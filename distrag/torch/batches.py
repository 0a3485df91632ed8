"""Batches from a store, for a training loop."""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import cloudpickle
import dask
import numpy as np
from dask.utils import parse_bytes
from numpy.typing import NDArray

from distrag.arrays.indices import at_least, first_true
from distrag.formats.files import Location
from distrag.graph import RaggedCollection, calls, from_zarr, regroup, settings, views
from distrag.graph.plan import Plan
from distrag.graph.selection import VALUES_ONLY, Picks, Selection
from distrag.torch.exchange import to_torch, torch
from distrag.torch.schedule import Draw, Schedule, even_cuts


class Batch(NamedTuple):
    """Rows of about one length, on the host."""

    values: Any
    """A tensor of the shape (rows, longest, ...), padded on the right."""
    lengths: Any
    rows: Any
    """Their numbers in the collection."""
    row_attrs: dict[str, Any]
    """Tensors of numbers and booleans, and NumPy arrays of text, which times become."""


class Batches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Yields each row once an epoch, in a `Batch`. Give ``DataLoader`` ``batch_size=None``.

    Each of its workers reads and decodes its own rows on the CPU, with no Dask client. This call
    reads the rows' lengths. The batches follow from the options and the epoch; their order also
    depends on the number of workers.

    Parameters
    ----------
    source
        A store's path, or a collection with one ragged axis.
    frames
        The most that a batch holds, padding included.
    drop_longer
        Whether rows longer than that are left out. They are else an error.
    shuffle, seed
        Blocks of neighbouring rows are shuffled into buffers, whose rows are sorted into batches,
        which are shuffled. All ranks need the same seed.
    block_size, buffer_size
        Their sizes, once decoded. A worker holds two buffers. Where partitions can only be made
        whole, as after a filter or from Parquet, they are the blocks.
    rank, world_size
        By default, those of ``torch.distributed`` if it has started. The largest batches are halved
        until all ranks have equally many; if there are too few rows for that, some repeat.
    fill_value
        The padding.
    """

    def __init__(
        self,
        source: Location | RaggedCollection,
        *,
        frames: int,
        drop_longer: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        block_size: int | str = "2 MiB",
        buffer_size: int | str = "256 MiB",
        rank: int | None = None,
        world_size: int | None = None,
        fill_value: Any = 0,
    ) -> None:
        rows = from_zarr(source) if isinstance(source, str | os.PathLike) else source
        if not isinstance(rows, RaggedCollection) or rows._schema.ragged_axes != 1:
            raise TypeError(f"Expected a collection with one ragged axis, got {rows!r:.200}.")
        self._rank, world_size = _place(rank, world_size)
        frames, self._fill_value = at_least(1, frames, "frames"), fill_value
        rows._meta.to_padded(fill_value=fill_value)
        rows = rows.resolve_sizes()
        # Each epoch gets a new copy, since a plan remembers every selection that is made of it.
        self._pickled = cloudpickle.dumps(rows._plan)
        with settings.task_device("cpu"):
            lengths = rows.lengths().compute()
        if not drop_longer and (at := first_true(lengths > frames)) is not None:
            raise ValueError(
                f"Expected rows of at most frames={frames}, but row {at} has {lengths[at]}. Raise "
                "it, or pass drop_longer=True."
            )
        block, buffer = (
            at_least(1, parse_bytes(size), name) // max(rows._schema.item_bytes, 1) + 1
            for name, size in (("block_size", block_size), ("buffer_size", buffer_size))
        )
        seed = at_least(0, seed, "seed")
        lengths, plan = lengths.clip(1), rows._plan
        blocks = even_cuts(lengths, block) if _gives_some_rows(plan) else plan.divisions[1:-1]
        self._schedule = Schedule(lengths, frames, blocks, buffer, shuffle, seed, world_size)
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # for persistent workers

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle. Call it before each epoch, on every rank."""
        self._epoch.fill_(at_least(0, epoch, "epoch"))

    def __len__(self) -> int:
        return len(self._draws())

    def __iter__(self) -> Iterator[Batch]:
        draws = self._draws()
        if worker := torch.utils.data.get_worker_info():
            start, stop = (len(draws) * (worker.id + at) // worker.num_workers for at in (0, 1))
            draws = draws[start:stop]
        buffers = [
            [d.rows for d in own] for _, own in itertools.groupby(draws, attrgetter("buffer"))
        ]
        held = [np.unique(np.concatenate(batches)) for batches in buffers]
        whole = regroup.with_divisions(
            pickle.loads(self._pickled), [0, len(self._schedule.lengths)]
        )
        reads = [whole.call(0, Selection(rows=Picks.of(rows))) for rows in held]
        chunks = views.results_in_order(reads, prefetch=1, scheduler=dask.get, device="cpu")
        for batches, numbers, chunk in zip(buffers, held, chunks, strict=True):
            for rows in batches:
                own = chunk._take_rows(np.searchsorted(numbers, rows))
                attrs = {name: _tensor_if_numbers(attr) for name, attr in own.row_attrs.items()}
                values, lengths = to_torch(own, fill_value=self._fill_value)
                yield Batch(values, lengths, to_torch(rows.copy()), attrs)

    def _draws(self) -> list[Draw]:
        return self._schedule.draws(int(self._epoch), self._rank)


def _gives_some_rows(plan: Plan) -> bool:
    """Tell whether it takes less to make a few rows than their whole partition."""
    index = int(np.diff(plan.divisions).argmax())
    selections = VALUES_ONLY, VALUES_ONLY._replace(rows=range(min(plan.divisions[-1], 1)))
    whole, some = (calls.sources_of(plan.call(index, selection)) for selection in selections)
    return not whole & some


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        group = torch.distributed
        has_started = group.is_available() and group.is_initialized()
        return (group.get_rank(), group.get_world_size()) if has_started else (0, 1)
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(f"Expected a rank below a world_size, got {rank} and {world_size}.")
    return at_least(0, rank, "rank"), at_least(1, world_size, "world_size")


def _tensor_if_numbers(attr: NDArray[Any]) -> Any:
    return to_torch(attr) if attr.dtype.kind in "biuf" else attr.astype(str)
