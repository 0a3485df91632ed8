"""What all lazy collections share, tables too: sizes, partitions, computing and storing.

Methods such as ``sort_by`` come from `RowMethods`. They call the `RowBackend` methods at the end of
`LazyRows`, each of which wraps the current plan in a new one.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, Unpack, overload

import dask
import dask.threaded
import numpy as np
from dask.delayed import Delayed
from dask.utils import format_bytes
from distributed import system
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense, LossyCodec, Schema, Table, attrs_only
from distrag.arrays.core import html
from distrag.arrays.core.attrs.conversion import for_each
from distrag.arrays.core.attrs.keys import KeyProblems
from distrag.arrays.core.attrs.pandas_input import require_same_order, require_table_in_order
from distrag.arrays.core.validation import at_least
from distrag.arrays.methods.rows import RowMethods
from distrag.arrays.steps.lookup import Pairing
from distrag.graph.collections.protocol import (
    DaskCollection,
    as_result,
    collection_of,
    deferred_collection,
    joined_result,
)
from distrag.graph.plans import map_partitions, persist, repartition, results, row_items
from distrag.graph.plans.assign_attrs import AssignAttrs
from distrag.graph.plans.base import Plan, on_host
from distrag.graph.plans.described import Described
from distrag.graph.plans.in_memory import in_memory
from distrag.graph.plans.read_store import stored_plan
from distrag.graph.plans.selection import EVERYTHING, VALUES_ONLY
from distrag.graph.plans.table import Zip, filter_rows
from distrag.graph.runtime import calls, config, lowering
from distrag.graph.runtime.calls import Call
from distrag.graph.runtime.streaming import results_in_order
from distrag.graph.shuffle import join, sort, unique
from distrag.graph.udf.determinism import trial_run
from distrag.graph.write import to_zarr
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Codec, Folder, Manifest, Part, folder_at
from distrag.store.codecs import Codecs, by_column
from distrag.store.folders.base import random_id
from distrag.store.manifest import Page

ComputedT = TypeVar("ComputedT")
"""The in-memory type that a collection computes to."""
CollectionT = TypeVar("CollectionT", bound="LazyRows[Any]")


class _WriteOptions(TypedDict, total=False):
    """The options of `to_zarr` that do not affect the type of its result."""

    mode: str
    codec: Codec | Codecs
    resume: bool | str
    storage_options: Mapping[str, Any] | None


class LazyRows(DaskCollection, RowMethods, Generic[ComputedT]):
    """Rows in partitions, none of which is computed until it is asked for."""

    # What is known without computing

    @property
    def npartitions(self) -> int:
        """The number of partitions."""
        return self._plan.npartitions

    @property
    def known_divisions(self) -> bool:
        """Whether the number of rows in each partition is known."""
        return self._plan.sizes.rows is not None

    @property
    def divisions(self) -> tuple[int | None, ...]:
        """Each partition's first row, then the number of rows; all None if they are unknown."""
        if not self.known_divisions:
            return (None,) * (self.npartitions + 1)
        return tuple(self._plan.divisions.tolist())

    @functools.cached_property
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """Named arrays with one value per row. Each is computed when it is first looked up."""
        return results.row_attrs_of(self._plan)

    def __len__(self) -> int:
        if (rows := self._plan.sizes.total_rows) is None:
            raise TypeError(
                "The number of rows is unknown until the partitions have been computed. "
                "Call resolve_sizes() first."
            )
        return rows

    def __repr__(self) -> str:
        summary = self._plan.schema.describe(self._plan.sizes.total_rows)
        return (
            f"<{type(self).__name__} {self._plan.name}, {summary}, npartitions={self.npartitions}>"
        )

    def _repr_html_(self) -> str:
        sizes, size = self._plan.sizes, self._plan.nbytes
        about = "" if sizes.total_is_exact else "about "
        facts = {
            "tasks": self._plan.name,
            "size": about + format_bytes(int(size.sum())),
            "partitions": f"{self.npartitions:,}, of up to {about}{format_bytes(int(size.max()))}",
        }
        return html.summary(type(self).__name__, self._schema, sizes.total_rows, facts)

    # Lazy operations

    @property
    def partitions(self) -> Partitions[Self]:
        """The partitions, as collections: ``x.partitions[0]``, ``x.partitions[::2]``."""
        return Partitions(self)

    def with_row_attrs(self, /, **attrs: Any) -> Self:
        """Return the same rows with attributes added, replaced or dropped.

        Each value is an array or a `DenseCollection` with one entry per row, a single text or
        number for every row, or None to drop the attribute.
        """

        def operand(name: str, attr: Any) -> Plan | Chunk | None:
            if attr is None:
                self._require_attr(name)
                return None
            if not isinstance(attr, LazyRows):
                require_same_order(attr, self.row_attrs)
                count = self._count_rows()
                return Dense(np.empty((count, 0)), row_attrs={name: for_each(attr, count)})
            if attr._schema.shape(0) != (0,):
                raise ValueError(f"Expected {name!r} to have one value per row, got {attr!r}.")
            attr._plan.provenance.require_repeatable()
            return attr._plan

        table = {n: attr for n, attr in attrs.items() if not isinstance(attr, LazyRows | None)}
        require_table_in_order(table, self.row_attrs)
        operands = {name: operand(name, attr) for name, attr in attrs.items()}
        if not isinstance(plan := self._plan, Zip):
            return self._of_its_kind(AssignAttrs(plan, operands))
        # The columns are cut wherever the attributes have to be.
        plan = repartition.align([plan, *(op for op in operands.values() if isinstance(op, Plan))])[
            0
        ]
        assert isinstance(plan, Zip)
        return self._of_its_kind(Zip(AssignAttrs(plan.rows, operands), plan.fields))

    def repartition(
        self,
        *,
        npartitions: int | None = None,
        partition_size: int | str | None = None,
        divisions: Sequence[int] | None = None,
    ) -> Self:
        """Divide the rows into new partitions: by their number, by their size, or at given rows.

        Row sizes are exact for a store, whose row splits are read, and are otherwise estimated. If
        the number of rows is unknown, the collection is computed once to find it.
        """
        plan = self._plan.resolved
        offsets = plan.divisions, lengths_to_splits(plan.nbytes)
        has_lists = any(column.schema.ragged_axes for column in plan.columns)
        if divisions is None and npartitions != 1 and has_lists:
            offsets = row_items.running_bytes(plan)
        cuts = repartition.choose_divisions(
            *offsets,
            npartitions=npartitions,
            partition_size=partition_size,
            divisions=divisions,
        )
        return self._of_its_kind(repartition.with_divisions(plan, cuts))

    def map_partitions(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        meta: Any = None,
        same_rows: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Call ``function(partition, *args, **kwargs)`` on every partition that has rows.

        Parameters
        ----------
        function
            Gets a `Ragged`, a `CSR`, a `Table` or an array on the worker's device, and returns any
            of these. It gets copies, which it may change.
        *args, **kwargs
            Collections are aligned with this one and passed a partition at a time. Arrays of
            numbers are passed whole, on the worker's device.
        meta
            An example result, with the right type, dense axes and attributes. Without it,
            `function` is tried in this process, on a few made-up rows.
        same_rows
            A promise, which is checked, that each row in gives one row out, in the same order. The
            result then has known sizes, and keeps this collection's `row_attrs` unless it brings
            its own.
        """
        plan = map_partitions.map_partitions(
            function,
            [plan_if_lazy(argument) for argument in (self, *args)],
            {name: plan_if_lazy(argument) for name, argument in kwargs.items()},
            meta=meta,
            same_rows=same_rows,
        )
        return collection_of(plan)

    # Computing

    def resolve_sizes(self) -> Self:
        """Return the collection with known sizes. If they are unknown, this computes it once."""
        return self._of_its_kind(self._plan.resolved)

    def compute(self, **options: Any) -> ComputedT:
        """Compute all partitions and join them in host memory. `options` go to the scheduler."""
        self._require_room()
        # The client joins the partitions, since dask.compute would gather them on a worker first.
        selection = VALUES_ONLY if self._schema.kind == "dense" else EVERYTHING
        plan, max_length = self._plan, 1.0
        if plan.has_reliable_sizes:  # The results of one task must fit in a partition.
            max_length = config.partition_bytes() / max(plan.nbytes.max(), 1)
        chunks = plan.compute_each("host", on_host, selection, max_length=max_length, **options)
        return self._joined(chunks)

    def head(self, n: int = 5) -> ComputedT:
        """Compute the first `n` rows, from as few partitions as possible."""
        chunks, missing = [], at_least(0, n, "n")
        # A random function may give other rows after this preview.
        with trial_run(self._plan.provenance.functions):
            if self.known_divisions:
                return self._slice(slice(missing)).compute()
            for chunk in results_in_order(self._outputs(), prefetch=0):
                chunks.append(chunk._rows(range(len(chunk))[:missing]))
                if not (missing := missing - len(chunks[-1])):
                    break
        return self._joined(chunks)

    def iter_partitions(self, *, prefetch: int = 2) -> Iterator[ComputedT]:
        """Compute the partitions in order, and yield each in host memory.

        Up to `prefetch` later partitions are computed meanwhile, and no others are held in memory.
        """
        return results_in_order(self._result_calls(), at_least(0, prefetch, "prefetch"))

    def to_delayed(self) -> list[Delayed]:
        """Return a ``Delayed`` for each partition, which gives it in host memory."""
        return results.to_delayed(self._result_calls(), self._plan.provenance)

    def persist(self, *, codec: LossyCodec | None = None, **options: Any) -> Self:
        """Compute the partitions and keep them on the workers' devices.

        They are kept compressed if a `codec` is given, or if they come straight from a store with a
        lossy codec. Each task then decodes what it needs. `options` go to the scheduler.
        """
        return self._of_its_kind(persisted([(self._plan, codec)], options)[0])

    @overload
    def to_zarr(
        self,
        url: str | os.PathLike[str],
        *,
        compute: Literal[True] = ...,
        **options: Unpack[_WriteOptions],
    ) -> Self: ...
    @overload
    def to_zarr(
        self, url: str | os.PathLike[str], *, compute: bool, **options: Unpack[_WriteOptions]
    ) -> Any: ...
    def to_zarr(
        self,
        url: str | os.PathLike[str],
        *,
        mode: str = "w-",
        codec: Codec | Codecs = None,
        resume: bool | str = False,
        storage_options: Mapping[str, Any] | None = None,
        compute: bool = True,
    ) -> Any:
        """Write the rows as a new version of a store, and return the stored collection.

        Parameters
        ----------
        url
            A path or an fsspec URL that the client and all workers can reach. It must be new, an
            empty folder or a distrag store.
        mode
            ``"w-"`` creates the store, ``"w"`` replaces its rows and ``"a"`` appends to them. The
            last two create it if need be, and leave earlier versions as they are. Rows that are
            made from the store may replace it only if nothing has been written since it was opened.
        codec
            ``"zstd"``, which is lossless; or a `KaldiCodec` or a `FixedRange`, whose values come
            back as float32. It applies to the rows of this write. A table takes a dict of codecs
            by column. Columns and attributes that go back unchanged to the store that they came
            from keep their files, and so their codec, unless another is given.
        resume
            Whether to continue an earlier write of the same collection, mode and codec. Only the
            missing partitions are computed, and none if that write finished. A string also names
            the write. A named write takes effect only once, until the store's rows are replaced.
        storage_options
            Passed to fsspec.
        compute
            If false, return a ``Delayed`` that writes when it is computed.
        """
        folder = folder_at(url, storage_options)
        codecs = by_column(codec, self._schema)
        job = to_zarr.WriteJob.start(self._plan, folder, mode, codecs, resume=resume)
        if compute:
            return _stored(folder, job.finish, *lowering.run(job.calls, action="to_zarr"))
        tasks = [call.as_task() for call in job.calls]
        commit = Call(("commit", random_id()), _stored, (folder, job.finish, *tasks))
        return results.to_delayed([commit], self._plan.provenance)[0]

    def _joined(self, chunks: Sequence[Chunk]) -> ComputedT:
        return joined_result(chunks, self._schema)  # type: ignore[no-any-return]

    def _result_calls(self) -> list[Call]:
        """Return a call for each partition, which gives it as users see it."""
        outputs = self._plan.each("public", functools.partial(as_result, schema=self._schema))
        if calls.start_from_memory(outputs):  # The user must not be able to change the originals.
            return self._plan.each("copy", functools.partial(_copied_result, schema=self._schema))
        return outputs

    def _require_room(self) -> None:
        """Raise if the result is known to be larger than this machine's memory."""
        plan, rows = self._plan, self._plan.sizes.rows
        if plan.sizes.total_is_exact:
            size = plan.value_bytes.sum(dtype=float)
        else:  # Only the row splits have a known size.
            size = 0 if rows is None else plan.schema.nbytes(rows.sum(dtype=float), 0)
        if size > system.MEMORY_LIMIT:
            raise MemoryError(
                f"The result would take at least {format_bytes(int(size))}, and this machine has "
                f"{format_bytes(system.MEMORY_LIMIT)}. Write it with to_zarr, or compute a slice."
            )

    # The `RowBackend` methods

    _is_lazy = True

    @property
    def _schema(self) -> Schema:
        return self._plan.schema

    def _of_its_kind(self, plan: Plan) -> Self:
        return collection_of(plan)  # type: ignore[no-any-return]

    def _described_by(self, schema: Schema) -> Self:
        if not isinstance(plan := self._plan, Zip):
            is_same = schema.metadata == plan.schema.metadata
            return self if is_same else self._of_its_kind(Described(plan, schema.metadata))
        fields = {name: Described(plan.fields[name], new.metadata) for name, new in schema.fields}
        return self._of_its_kind(Zip(plan.rows, fields))

    def _count_rows(self) -> int:
        total = self._plan.sizes.total_rows
        return int(self._plan.resolved.divisions[-1]) if total is None else total

    def _slice(self, rows: slice) -> Self:
        return self._of_its_kind(repartition.slice_rows(self._plan, rows))

    def _shuffled(self, seed: int | None) -> Self:
        return self._of_its_kind(sort.shuffle(self._plan, seed))

    def _look_up(self, keys: NDArray[Any], by: str) -> NDArray[np.int64]:
        return join.find(keys, self._plan, by)

    def _tally(self, by: str | None) -> tuple[Any, ...]:
        return tuple(map(collection_of, unique.tally(self._plan, by)))

    def _as_table(self, name: str) -> Any:
        return collection_of(Zip(self._plan, {name: self._plan}))

    @staticmethod
    def _filtered(table: Any, mask: Any) -> Any:
        return collection_of(filter_rows(plan_of(table), plan_of(mask)))

    @staticmethod
    def _sorted(rows: Any, keys: Sequence[Any], descending: Sequence[bool]) -> Any:
        return collection_of(sort.sort(plan_of(rows), list(map(plan_if_lazy, keys)), descending))

    @staticmethod
    def _join(left: Any, right: Any, pairing: Pairing) -> Any:
        right = right if isinstance(right, Table) else _without_values(right)
        return collection_of(join.join(plan_of(left), plan_of(right), pairing))

    @staticmethod
    def _compare_keys(left: Any, right: Any, by: str) -> KeyProblems:
        return join.compare_keys(
            plan_of(_without_values(left)), plan_of(_without_values(right)), by
        )


class Partitions(Generic[CollectionT]):
    """Selects whole partitions of a collection by index. Their sizes need not be known."""

    def __init__(self, source: CollectionT) -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source.npartitions

    def __getitem__(self, index: Any) -> CollectionT:
        groups = np.arange(len(self))[index].reshape(-1, 1).tolist()
        return self._source._of_its_kind(repartition.pick_partitions(self._source._plan, groups))


def persisted(plans: Sequence[tuple[Plan, Any]], options: Mapping[str, Any]) -> list[Plan]:
    """Persist each of some plans under a codec, in one job."""
    collections = [collection_of(plan) for plan, _ in plans]
    for collection, (plan, codec) in zip(collections, plans, strict=True):
        collection._to_persist = persist.calls_to_persist(plan, codec)
    with lowering.as_action("persist"):
        return [kept._plan for kept in dask.persist(*collections, traverse=False, **options)]


def plan_of(rows: Any) -> Plan:
    """Return the plan of a collection, or a plan of a copy of rows in memory."""
    return rows._plan if isinstance(rows, LazyRows) else in_memory(rows)


def plan_if_lazy(argument: Any) -> Any:
    """Return the plan of a collection, and a value in memory as it is."""
    if isinstance(argument, LazyRows):
        return argument._plan
    if dask.is_dask_collection(argument):
        raise TypeError(
            f"Expected a distrag collection or a value in memory, got a lazy "
            f"{type(argument).__name__}. Compute it first."
        )
    return argument


def _without_values(rows: Any) -> Any:
    """Drop the values of rows in memory, so that a plan of them need not copy those."""
    return rows if isinstance(rows, LazyRows) else attrs_only(rows.row_attrs, len(rows))


def _stored(folder: Folder, finish: Callable[..., Manifest], *parts: Part | None) -> Any:
    manifest = finish(*parts)
    if not any(isinstance(entry, Page) for entry in manifest.entries):
        return collection_of(stored_plan(folder, manifest))
    # An append must not pay for reading the list of all earlier parts, unless its result is used.
    plan = functools.partial(stored_plan, folder, manifest)
    return deferred_collection(manifest.schema.kind, plan)


def _copied_result(chunk: Chunk, schema: Schema) -> Any:
    return joined_result([chunk], schema) if chunk.device == "cpu" else as_result(chunk, schema)
