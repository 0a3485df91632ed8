"""`Batches`, a PyTorch dataset that reads padded batches from a store or a collection."""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import dask
import numpy as np
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from numpy.typing import NDArray

from distrag.arrays.core.attrs.text import to_text
from distrag.arrays.core.validation import at_least, first_true
from distrag.arrays.methods.backend import refuse_table
from distrag.formats.files import Location
from distrag.graph import RaggedCollection, from_zarr
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan
from distrag.graph.plans.selection import VALUES_ONLY, RowIndices, Selection
from distrag.graph.runtime import calls, config, streaming
from distrag.graph.runtime.tokens import token_of
from distrag.torch.exchange import to_torch, torch
from distrag.torch.ranks import LoopState, Place
from distrag.torch.schedule import Draw, Schedule, even_cuts

if TYPE_CHECKING:
    from torch import Tensor


class Batch(NamedTuple):
    """One batch: rows of similar length, as tensors on the host."""

    values: Tensor
    """A tensor of the shape (rows, longest, ...), padded on the right."""
    lengths: Tensor
    """The length of each row without its padding."""
    rows: Tensor
    """The index of each row in the collection."""
    row_attrs: dict[str, Any]
    """The rows' attributes: tensors for numbers and booleans, NumPy strings for text and times."""


class Batches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """An iterable dataset of `Batch` objects, which holds each row once per epoch.

    The rows come already batched, so pass ``batch_size=None`` to ``DataLoader``. Each worker of the
    loader reads and decodes its rows on the CPU, with no Dask client. The constructor reads the
    lengths of all rows. The options and the epoch determine the batches, and their order also
    depends on the number of workers.

    Parameters
    ----------
    source
        A store's path, or a collection with one ragged axis.
    frames
        The largest number of frames in a batch, padding included.
    drop_longer
        Leave out the rows that are longer than `frames`. By default they raise `ValueError`.
    shuffle, seed
        *Blocks* of consecutive rows are shuffled and gathered into *buffers*. A buffer's rows are
        sorted by length and cut into batches, and those batches are shuffled. It is an error if
        the ranks of a process group differ in their seed, options or rows.
    block_size, buffer_size
        The decoded size in bytes of a block and of a buffer. A worker holds two buffers. If the
        source can only compute whole partitions, as after a filter or from Parquet, each partition
        is one block.
    rank, world_size
        This process's share of the batches in distributed training. By default they come from
        ``torch.distributed`` at the time of use, or else from the environment variables ``RANK``
        and ``WORLD_SIZE``. The largest batches are halved until all ranks have equally many; if
        there are too few rows for that, some rows repeat.
    fill_value
        The value to pad with.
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
        refuse_table(rows)
        if not isinstance(rows, RaggedCollection) or rows._schema.ragged_axes != 1:
            raise TypeError(f"Expected a collection with one ragged axis, got {rows!r:.200}.")
        given = None if rank is None and world_size is None else Place.checked(rank, world_size)
        frames, self._fill_value = at_least(1, frames, "frames"), fill_value
        rows._meta.to_padded(fill_value=fill_value)  # refuses a bad fill_value now, not in a worker
        # A forked rank lacks the threads of Dask's shared pool, and would wait for them for ever.
        with (
            ThreadPoolExecutor(CPU_COUNT) as pool,
            dask.config.set(pool=pool),
            config.task_device("cpu"),
        ):
            rows = rows.resolve_sizes()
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
        seed = at_least(0, seed, "seed") if shuffle else 0
        slots, plan = lengths.clip(1), rows._plan  # an empty row takes room in a batch too
        blocks = even_cuts(slots, block) if _can_read_part(plan) else plan.divisions[1:-1]
        self._schedule = Schedule(slots, frames, blocks, buffer, shuffle, seed)
        self._lengths, self._whole = lengths, repartition.with_divisions(plan, [0, len(lengths)])
        stores = token_of(sorted({origin.store for origin in plan.provenance.origins}))
        self._loop = LoopState(given, stores, token_of(*vars(self._schedule).values()))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which selects the shuffle. Call this before each epoch, on every rank.

        If this is never called, each pass has the batches of epoch 0 in a new order.
        """
        self._loop.set_epoch(at_least(0, epoch, "epoch"))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker gets this by plain pickle, which cannot take the lambdas in a plan.
        return vars(self) | {"_whole": cloudpickle.dumps(self._whole)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_whole": pickle.loads(state["_whole"])}

    def __len__(self) -> int:
        return len(self._draws())

    def __iter__(self) -> Iterator[Batch]:
        buffers = self._worker_buffers()
        buffer_rows = [np.unique(np.concatenate(batches)) for batches in buffers]
        reads = [self._whole.call(0, Selection(rows=RowIndices.of(rows))) for rows in buffer_rows]
        chunks = streaming.results_in_order(reads, prefetch=1, scheduler=dask.get, device="cpu")
        for batches, numbers, chunk in zip(buffers, buffer_rows, chunks, strict=True):
            self._require_measured_lengths(numbers, chunk.lengths())
            for rows in batches:
                batch = chunk._take_rows(np.searchsorted(numbers, rows))
                attrs = {name: _tensor_if_numbers(a) for name, a in batch.row_attrs.items()}
                values, lengths = to_torch(batch, fill_value=self._fill_value)
                yield Batch(values, lengths, to_torch(rows.copy()), attrs)

    def _draws(self) -> list[Draw]:
        """Return this rank's batches for the current epoch."""
        rank, world_size = self._loop.place()
        return self._schedule.draws(self._loop.epoch or 0, rank, world_size)

    def _worker_buffers(self) -> list[list[NDArray[np.int64]]]:
        """Return the rows of each batch in this worker's next pass, grouped by buffer."""
        draws, info = self._draws(), torch.utils.data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        draws = draws[len(draws) * worker // workers : len(draws) * (worker + 1) // workers]
        by_buffer = itertools.groupby(draws, attrgetter("buffer"))
        buffers = [[draw.rows for draw in group] for _, group in by_buffer]
        # Without set_epoch, the number of passes so far cannot serve as the epoch: one rank may
        # make more passes than another, and the ranks' shares would then overlap. Reordering
        # the batches within a share is always safe.
        if self._loop.epoch is None and self._schedule.shuffle:
            earlier_passes = self._loop.count_pass(worker)
            if earlier_passes:
                rng = np.random.default_rng([self._schedule.seed, earlier_passes, worker])
                rng.shuffle(buffers)
                for batches in buffers:
                    rng.shuffle(batches)
        return buffers

    def _require_measured_lengths(self, rows: NDArray[np.int64], lengths: NDArray[Any]) -> None:
        """Raise `ValueError` if the rows' lengths differ from those that the constructor read."""
        if (at := first_true(lengths != self._lengths[rows])) is not None:
            raise ValueError(
                f"Row {rows[at]} had {self._lengths[rows[at]]} frames when Batches measured it, "
                f"and has {lengths[at]} now, so the source gives other rows each time it runs. "
                "Store it with to_zarr first, or apply random cuts to each batch instead."
            )


def _can_read_part(plan: Plan) -> bool:
    """Tell whether the plan can compute a few rows without computing their whole partition."""
    index = int(np.diff(plan.divisions).argmax())
    selections = VALUES_ONLY, VALUES_ONLY._replace(rows=range(min(plan.divisions[-1], 1)))
    whole, some = (calls.sources_of(plan.call(index, selection)) for selection in selections)
    return not whole & some  # a source that both need is one that is read whole


def _tensor_if_numbers(attr: NDArray[Any]) -> Any:
    return to_torch(attr) if attr.dtype.kind in "biuf" else to_text(attr)
