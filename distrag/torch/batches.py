"""`Batches`, a PyTorch dataset that reads padded batches from a store or a collection."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NamedTuple,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

import cloudpickle
import dask
import numpy as np
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from distributed import futures_of
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, Table, columns_of
from distrag.arrays.core.attrs.pandas_input import KEY_NAMES
from distrag.arrays.core.attrs.text import to_text
from distrag.arrays.core.validation import at_least, checked_scalar, first_true, one_of
from distrag.device import resolve_device, to_host
from distrag.formats.files import Location
from distrag.graph import RaggedCollection, TableCollection, from_zarr
from distrag.graph.collections.protocol import collection_of
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan
from distrag.graph.plans.selection import VALUES_ONLY, RowIndices, Selection
from distrag.graph.runtime import calls, config, streaming
from distrag.graph.runtime.tokens import token_of
from distrag.torch.exchange import to_torch, torch
from distrag.torch.progress import Position, Progress
from distrag.torch.ranks import Place, Ranks
from distrag.torch.schedule import Draw, Schedule, even_cuts

if TYPE_CHECKING:
    from torch import Tensor

_BatchT = TypeVar("_BatchT")

_MARKED_ROWS = 32


class Batch(NamedTuple):
    """One batch: rows of similar length, as tensors. Only `values` may be on a GPU."""

    values: Tensor
    """A tensor of the shape (rows, longest, ...), padded on the right."""
    lengths: Tensor
    """The length of each row without its padding. A row of a table's dense column has 1."""
    rows: Tensor
    """The index of each row in the collection."""
    row_attrs: dict[str, Any]
    """The rows' attributes: tensors for numbers and booleans, NumPy strings for text and times."""


def _only_batch(batches: list[Batch], **_: Any) -> Batch:
    """Pass a batch through a loader that has the default ``batch_size`` of 1."""
    if len(batches) > 1:
        raise ValueError(
            "Expected a DataLoader with batch_size=None, since Batches gives whole batches. Set "
            "their size with its frames= and max_rows=."
        )
    return batches[0]


torch.utils.data._utils.collate.default_collate_fn_map[Batch] = _only_batch


class _Options(TypedDict, total=False):
    """The options of `Batches` that do not affect the type of its batches."""

    max_rows: int | None
    drop_longer: bool
    shuffle: bool
    seed: int
    block_size: int | str
    buffer_size: int | str
    rank: int | None
    world_size: int | None
    fill_value: Any
    device: Any


class Batches(torch.utils.data.IterableDataset, Generic[_BatchT]):  # type: ignore[misc]
    """An iterable dataset of `Batch` objects, which holds each row once per epoch.

    For a table, each batch is a dict with a `Batch` for each column, all of the same rows.

    The rows come already batched, so give a ``DataLoader`` no ``batch_size``. Each worker of the
    loader reads and decodes its rows itself, with no Dask client. The constructor reads the
    lengths of all rows. The options and the epoch determine the batches, and their order also
    depends on the number of workers.

    Parameters
    ----------
    source
        A store's path, a collection with one ragged axis, or a lazy table of such columns and
        dense ones.
    frames
        The largest number of frames in a batch, padding included. It holds for each column.
    max_rows
        The largest number of rows in a batch.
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
        The value to pad with, or for a table a dict of such by column. The default is 0.
    device
        ``"cpu"``, or a GPU, as PyTorch names it. Buffers are then decoded and kept on that GPU, and
        batches are cut there. Such batches need no ``DataLoader``, and cannot use its workers.
    """

    @overload
    def __init__(
        self: Batches[Batch], source: RaggedCollection, *, frames: int, **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: Batches[dict[str, Batch]],
        source: TableCollection,
        *,
        frames: int,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Batches[Any], source: Location, *, frames: int, **options: Unpack[_Options]
    ) -> None: ...
    def __init__(
        self,
        source: Location | RaggedCollection | TableCollection,
        *,
        frames: int,
        max_rows: int | None = None,
        drop_longer: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        block_size: int | str = "2 MiB",
        buffer_size: int | str = "256 MiB",
        rank: int | None = None,
        world_size: int | None = None,
        fill_value: Any = 0,
        device: Any = "cpu",
    ) -> None:
        rows = from_zarr(source) if isinstance(source, str | os.PathLike) else source
        self._fill_values = _fill_values(_checked_source(rows), fill_value)
        given = None if rank is None and world_size is None else Place.checked(rank, world_size)
        frames, self._device = at_least(1, frames, "frames"), torch.device(device)
        resolve_device(one_of(("cpu", "cuda"), self._device.type, "device"))
        plan, self._lengths = _measured(rows)
        longest = np.max(list(self._lengths.values()), axis=0)
        if not drop_longer and (at := first_true(longest > frames)) is not None:
            raise ValueError(
                f"Expected rows of at most frames={frames}, but row {at} has {longest[at]}. Raise "
                "it, or pass drop_longer=True."
            )
        block, buffer = (
            at_least(1, parse_bytes(size), name) // self._frame_bytes(plan, longest) + 1
            for name, size in (("block_size", block_size), ("buffer_size", buffer_size))
        )
        slots = longest.clip(1)  # an empty row takes room in a batch too
        self._schedule = Schedule(
            lengths=slots,
            frames=frames,
            max_rows=frames if max_rows is None else at_least(1, max_rows, "max_rows"),
            blocks=even_cuts(slots, block) if _can_read_part(plan) else plan.divisions[1:-1],
            buffer_frames=buffer,
            shuffle=shuffle,
            seed=at_least(0, seed, "seed") if shuffle else 0,
        )
        self._whole = repartition.with_divisions(plan, [0, len(slots)])
        self._digest = token_of(*vars(self._schedule).values(), _marks(plan, longest))
        stores = token_of(sorted({origin.store for origin in plan.provenance.origins}))
        self._ranks, self._progress = Ranks(given, stores, self._digest), Progress()
        self._start: Position | None = None
        """Where the current pass began."""
        self._loaded: Position | None = None
        self._given_to_worker: tuple[Position | None, int] = None, 0

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which selects the shuffle. Call this before each epoch, on every rank.

        If this is never called, each pass has the batches of epoch 0 in a new order.
        """
        self._ranks.refresh()
        self._progress.set_epoch(at_least(0, epoch, "epoch"))
        if self._loaded and self._loaded.epoch == epoch and self._progress.has_begun:
            # A look at the first batch before the loop must not use up the position.
            with contextlib.suppress(RuntimeError):
                now = self._progress.position()
                if now.passes == self._loaded.passes and now.done < len(self):
                    self._progress.resume_at(self._loaded)

    def state_dict(self) -> dict[str, Any]:
        """Return how far the training loop has come, as a few plain values for a checkpoint.

        Batches that a loader has only fetched ahead do not count. ``state["epoch"]`` is the epoch,
        or None if none was set. All ranks have the same state after the same step, so one rank's
        serves them all.
        """
        state = {"digest": self._digest, "world_size": self._ranks.place().world_size}
        if torch.utils.data.get_worker_info() and self._start:  # as StatefulDataLoader asks
            return state | self._start._asdict() | {"of_worker": self._progress.yielded}
        return state | self._progress.position()._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give the batches that were still to come, in the same order.

        This sets the epoch. ``set_epoch`` with the same epoch keeps the position, and with another
        starts at that one's beginning. The number of workers may differ. Raises `ValueError` if
        the options, the number of ranks or the rows do. Rows are known by their lengths. If the
        first ones have equal lengths, their keys count too, and so do values that no function of
        yours has made.
        """
        world_size = self._ranks.place().world_size
        if state["digest"] != self._digest or state["world_size"] != world_size:
            raise ValueError(
                "Expected the state of Batches with the same rows, options and number of ranks "
                f"({state['world_size']} then, {world_size} now). To start its epoch afresh, call "
                "set_epoch(state['epoch']) instead."
            )
        position, progress = Position(*(state[name] for name in Position._fields)), self._progress
        if "of_worker" in state:
            self._given_to_worker = position, state["of_worker"]
            progress.set_epoch(position.epoch if progress.epoch is None else progress.epoch)
            return
        self._loaded = position
        is_finished = position.done >= len(self._draws(position.epoch))
        # StatefulDataLoader loads its state only after the loop has set the next epoch.
        if not is_finished or progress.has_begun or (position.epoch or 0) >= (progress.epoch or 0):
            progress.set_epoch(position.epoch)
        starts_anew = is_finished and position.epoch is None
        progress.resume_at(Position(None, position.passes + 1) if starts_anew else position)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker gets this by plain pickle, which cannot take the lambdas in a plan.
        return vars(self) | {"_whole": cloudpickle.dumps(self._whole)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_whole": pickle.loads(state["_whole"])}

    def __len__(self) -> int:
        return len(self._draws(self._progress.epoch))

    def __iter__(self) -> Iterator[_BatchT]:
        info = torch.utils.data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if info:  # A forked worker has its parent's Dask client, but not the thread that serves it.
            dask.config.set(scheduler="synchronous")
        (given, done), self._given_to_worker = self._given_to_worker, (None, 0)
        self._start = self._progress.begin_pass(worker, workers, given)
        self._progress.yielded = done
        return self._pass(
            self._start, slice(self._start.done + worker + done * workers, None, workers)
        )

    def _draws(self, epoch: int | None) -> list[Draw]:
        """Return this rank's batches in an epoch."""
        return self._schedule.draws(epoch or 0, *self._ranks.place())

    def _pass(self, start: Position, own: slice) -> Iterator[Any]:
        """Yield this process's slice of a pass."""
        if self._device.type == "cuda" and torch.utils.data.get_worker_info():
            raise RuntimeError("Expected num_workers=0 for batches that are decoded on a GPU.")
        # Without set_epoch, the number of passes so far cannot serve as the epoch: one rank may
        # make more passes than another, and the ranks' shares would then overlap. Reordering
        # the batches within a share is always safe.
        repeat = start.passes if start.epoch is None else 0
        draws = self._schedule.in_turns(self._draws(start.epoch), start.shares, repeat)
        groups = self._schedule.reads(draws[own])
        numbers = [np.unique(np.concatenate(batches)) for batches in groups]
        for batches, held, buffer in zip(groups, numbers, self._read(numbers), strict=True):
            self._require_measured_lengths(held, buffer)
            for rows in batches:
                batch = self._batch(buffer._take_rows(np.searchsorted(held, rows)), rows)
                self._progress.yielded += 1
                yield batch

    def _read(self, numbers: list[NDArray[np.int64]]) -> Iterator[Any]:
        """Yield each array's rows on the device, while the next ones are read."""
        reads = [self._whole.call(0, Selection(rows=RowIndices.of(rows))) for rows in numbers]
        return streaming.results_in_order(
            [read.then("placed", _placed) for read in reads],
            prefetch=1,
            scheduler=dask.get,
            device=self._device.type,
            gpu=self._device.index,
        )

    def _batch(self, taken: Chunk | Table, rows: NDArray[np.int64]) -> Batch | dict[str, Batch]:
        attrs = {name: _tensor_if_numbers(attr) for name, attr in taken.row_attrs.items()}
        batches, columns = {}, cast("Mapping[str, Any]", columns_of(taken))
        for name, column in columns.items():
            if name in self._lengths:
                lengths = self._lengths[name][rows]
                values = column.to_padded(int(lengths.max()), fill_value=self._fill_values[name])
            else:
                lengths, values = np.ones_like(rows), column.values
            batches[name] = Batch(to_torch(values), to_torch(lengths), to_torch(rows.copy()), attrs)
        return batches if isinstance(taken, Table) else batches[""]

    def _frame_bytes(self, plan: Plan, longest: NDArray[np.int64]) -> int:
        """Return the decoded bytes of all columns, for each frame of each row's longest."""
        total = sum(
            schema.item_bytes * int(self._lengths.get(name, np.array(len(longest))).sum())
            for name, schema in plan.schema.by_column.items()
        )
        return max(total // max(int(longest.sum()), 1), 1)

    def _require_measured_lengths(self, rows: NDArray[np.int64], buffer: Any) -> None:
        """Raise `ValueError` if the rows' lengths differ from those that the constructor read."""
        for name, every in self._lengths.items():
            lengths = to_host(columns_of(buffer)[name].ragged_shape.lengths(1))
            if (at := first_true(lengths != every[rows])) is not None:
                raise ValueError(
                    f"Row {rows[at]} had {every[rows[at]]} frames when Batches measured it, and "
                    f"has {lengths[at]} now, so the source gives other rows each time it runs. "
                    "Store it with to_zarr first, or apply random cuts to each batch instead."
                )


def _checked_source(rows: Any) -> Mapping[str, Schema]:
    """Return the schema of each column. Raise unless they can be padded into tensors."""
    columns = rows._schema.by_column if isinstance(rows, RaggedCollection | TableCollection) else {}
    for name, schema in columns.items():
        if name and (schema.is_sparse or schema.ragged_axes > 1):
            raise TypeError(
                f"Expected dense columns, and those with one ragged axis, but {name!r} has rows of "
                f"{schema.describe_row()}. Leave it out with drop({name!r})."
            )
    if not any(schema.ragged_axes == 1 for schema in columns.values()):
        raise TypeError(
            f"Expected a collection with one ragged axis, or a lazy table with such a column, got "
            f"{rows!r:.200}. For rows in memory, see from_ragged and from_table."
        )
    if get_scheduler() and futures_of(rows):
        raise ValueError(
            "Expected rows that a loader can read on its own, got some that are persisted on a "
            "cluster. Store them with to_zarr instead."
        )
    return columns


def _fill_values(columns: Mapping[str, Schema], given: Any) -> dict[str, Any]:
    """Return each ragged column's value for padding. A bad one fails now, and not in a worker."""
    ragged = {name: schema for name, schema in columns.items() if schema.ragged_axes}
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(ragged, given)
    if unknown := [name for name in by_name if name not in ragged]:
        raise KeyError(f"Expected ragged columns of a table in fill_value, got {unknown}.")
    return {n: checked_scalar(by_name.get(n, 0), s.dtype, "fill_value") for n, s in ragged.items()}


def _measured(rows: Any) -> tuple[Plan, dict[str, NDArray[np.int64]]]:
    """Return a plan with known sizes, and the lengths of the rows in each ragged column."""
    with _on_own_threads():
        rows = rows.resolve_sizes()
        names = [name for name, schema in rows._schema.by_column.items() if schema.ragged_axes]
        return rows._plan, {n: (rows[n] if n else rows).lengths().compute() for n in names}


def _marks(plan: Plan, longest: NDArray[np.int64]) -> list[Any]:
    """Return what tells apart two orders of the rows, if their lengths cannot.

    Those are their keys, and their values unless a user's function may have made them random.
    """
    if len(set(longest[:_MARKED_ROWS])) != 1:
        return []
    first = collection_of(plan)[:_MARKED_ROWS]
    with _on_own_threads():
        marks = [first.row_attrs[name].tolist() for name in KEY_NAMES if name in first.row_attrs]
        if plan.provenance.functions:
            return marks
        for name, schema in plan.schema.by_column.items():
            column = first[name] if name else first
            if schema.dtype.kind in "biu":
                rows = column.compute()
                marks.append(np.ravel(to_host(rows.values if schema.ragged_axes else rows)))
            elif schema.ragged_axes and schema.dtype.kind == "f":
                # Hosts may round differently, which seldom moves a row's greatest value.
                marks.append(column.argmax(axis=1).compute())
    return marks


@contextlib.contextmanager
def _on_own_threads() -> Iterator[None]:
    """Compute on the CPU. A forked rank would wait for ever for the threads of Dask's own pool."""
    with (
        ThreadPoolExecutor(CPU_COUNT) as pool,
        dask.config.set(pool=pool),
        config.task_device("cpu"),
    ):
        yield


def _placed(rows: Chunk | Table) -> Chunk | Table:
    return rows.to(config.device())


def _can_read_part(plan: Plan) -> bool:
    """Tell whether a few rows of the largest column can be computed without their partition."""
    largest = max(plan.columns, key=lambda column: column.nbytes.sum())
    index = int(np.diff(plan.divisions).argmax())
    selections = VALUES_ONLY, VALUES_ONLY._replace(rows=range(min(plan.divisions[-1], 1)))
    whole, some = (calls.sources_of(largest.call(index, selection)) for selection in selections)
    return not whole & some  # a source that both need is one that is read whole


def _tensor_if_numbers(attr: NDArray[Any]) -> Any:
    return to_torch(attr) if attr.dtype.kind in "biuf" else to_text(attr)
