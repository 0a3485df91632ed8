"""`from_map`, which makes a row of each item with a user's function."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dask.utils import SerializableLock, funcname
from numpy.typing import ArrayLike

from distrag.arrays import Chunk, Ragged, Schema, attrs_only, empty_chunk
from distrag.arrays.core.attrs.conversion import checked_attrs
from distrag.arrays.core.attrs.text import attr_bytes, is_text
from distrag.arrays.core.chunk import checked_values
from distrag.device import Array, device_of, phase, resolve_device
from distrag.graph.collections.ragged import RaggedCollection
from distrag.graph.plans.base import Sizes, dashboard_name
from distrag.graph.plans.in_memory import in_memory
from distrag.graph.plans.operands import snapshot
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.plans.table import Column
from distrag.graph.plans.user_function import GUESSED_LENGTH, UserFunctionPlan
from distrag.graph.runtime import config, loading
from distrag.graph.runtime.tokens import files_in
from distrag.graph.udf.captured_variables import Watch, buffer_digests
from distrag.graph.udf.function_tokens import fingerprint
from distrag.kernels.gather import lengths_to_splits


def from_map(
    load: Callable[[Any], ArrayLike],
    items: Iterable[Any],
    *,
    meta: Ragged | None = None,
    row_attrs: Mapping[str, ArrayLike] | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    thread_safe: bool | None = None,
) -> RaggedCollection:
    """Make one row of each item, such as a file, by calling `load` on the workers.

    Parameters
    ----------
    load
        Returns an array whose first axis is the ragged one.
    items
        One for each row. Arrays, lists and dicts among them are copied.
    meta
        A `Ragged` with the rows' type and dense axes.
    row_attrs
        Named arrays with one value per item.
    npartitions, partition_size
        How to divide the items. Unless both `meta` and `npartitions` are given, the first item is
        loaded in this process, and its type and size are taken as typical.
    thread_safe
        Whether `load` may run on several threads at once. If false, each process makes one call at
        a time. By default it may, unless it holds an open file or fills an array that it holds.
    """
    items, watch = snapshot(list(items)), Watch(load, funcname(load))
    files = [files_in(item) for item in items]
    inputs = fingerprint((load, items)), repr(files)  # A first run might fill a cache.
    attrs = {name: attr.copy() for name, attr in checked_attrs(row_attrs, len(items)).items()}
    if meta is None and not items:
        raise ValueError("Expected at least one item, or meta= to give the type of no rows.")
    if meta is not None and not (isinstance(meta, Ragged) and meta.schema.ragged_axes == 1):
        raise TypeError(f"Expected meta to be a Ragged with one ragged axis, got {meta!r}.")
    length = GUESSED_LENGTH
    if meta is None or (items and npartitions is None):
        with watch.running():
            first = Ragged.from_rows([load(snapshot(items[0]))])
        meta, length = first if meta is None else meta, len(first.values) or length
    labels, schema = attrs_only(attrs, len(items)), replace(meta.schema, row_attrs=())

    ends = np.array([0, len(items)])
    text_bytes = {n: attr_bytes(a) / max(len(items), 1) for n, a in attrs.items() if is_text(a)}
    cuts = choose_divisions(
        ends,
        ends * (schema.nbytes(1, length) + sum(text_bytes.values())),
        npartitions=npartitions,
        partition_size=partition_size,
    )
    is_safe = not watch.has_scratch if thread_safe is None else thread_safe
    lock = None if is_safe else SerializableLock()
    loader = _Loader(load, schema, lock, watch.is_random, bool(thread_safe))
    recipes = [
        (loader, items[start:stop], _RelativePaths.among(files[start:stop]))
        for start, stop in itertools.pairwise(cuts)
    ]
    sizes = Sizes(np.diff(cuts), np.diff(cuts) * length, is_guess=True)
    name, identity = dashboard_name(load), (inputs, schema, str(schema.metadata), cuts)
    loaded = UserFunctionPlan(name, identity, schema, sizes, recipes, watch)
    if not attrs:
        return RaggedCollection(loaded)
    # The attributes have a plan of their own, so that reading them loads nothing.
    return RaggedCollection(Column(loaded, in_memory(labels, copy=False, divisions=cuts)))


class _RelativePaths(NamedTuple):
    """The relative paths among some items, with the size and time of their files on the client."""

    directory: Path
    files: dict[str, tuple[int, int]]

    @classmethod
    def among(cls, files: Sequence[Mapping[str, tuple[int, int]]]) -> _RelativePaths:
        every = ((path, state) for of_item in files for path, state in of_item.items())
        relative = {path: state for path, state in every if not Path(path).is_absolute()}
        return cls(Path.cwd(), relative)

    def require_same_files(self) -> None:
        """Raise if a path leads to a different file from this process's working directory.

        A path that leads to no file here is left to the loader, which may not treat it as a path.
        """
        if not self.files or Path.cwd() == self.directory:
            return
        for path, state in self.files.items():
            if files_in(path).get(path, state) != state:
                raise OSError(
                    f"The item {path!r} named a file in {self.directory}, but this worker would "
                    f"open another one, in {Path.cwd()}. Give from_map absolute paths."
                )


@dataclass(frozen=True)
class _Loader:
    """Loads the items of a partition. Under a `lock`, a process makes one call at a time."""

    load: Callable[[Any], ArrayLike]
    schema: Schema
    lock: SerializableLock | None
    is_random: bool
    is_trusted: bool
    """Whether the user has said that it is safe for threads."""

    @phase("read")
    def __call__(self, items: Sequence[Any], relative_paths: _RelativePaths) -> Chunk:
        if not items:
            return empty_chunk(self.schema.for_tasks)
        relative_paths.require_same_files()
        if self.lock is not None:  # Waiting for the GPU while holding the lock could deadlock.
            resolve_device(config.device())
        first, *others = snapshot(items)
        rows = [self._row(first)]  # It runs alone, since it may fill a cache that all would miss.
        is_serial = self.lock is not None or self.is_random  # Seeded draws must keep their order.
        rows += map(self._row, others) if is_serial else self._side_by_side(others)
        if any(device_of(row) == "cuda" for row in rows if len(row)):
            return Ragged.from_rows([row if len(row) else [] for row in rows])
        return self._joined(rows)

    def _side_by_side(self, items: Sequence[Any]) -> list[Array]:
        digests = None if self.is_trusted else buffer_digests(self.load)
        rows = loading.each(self._row, items)
        if digests and digests != buffer_digests(self.load):
            raise RuntimeError(
                f"{funcname(self.load)} changes an array that it holds, on several threads. "
                "Pass thread_safe=False, or True if its calls do not disturb each other."
            )
        return rows

    def _row(self, item: Any) -> Array:
        try:
            with self.lock or contextlib.nullcontext():
                row = checked_values(self.load(item)).copy()  # It may be a reused buffer.
            self._check(row)
        except Exception as error:
            error.add_note(f"While loading the item {item!r:.200}.")
            raise
        return row

    def _check(self, row: Array) -> None:
        schema, frame = self.schema, row.shape[1:]
        if not len(row) or (row.dtype, frame) == (schema.dtype, schema.dense_shape):
            return
        if row.ndim == 2 and frame != schema.dense_shape:
            raise ValueError(
                f"Expected frames of shape {schema.dense_shape}, but this row has {frame}. Rows "
                "are (time, channel); transpose a (channel, time) one."
            )
        found = replace(schema, dtype=row.dtype, dense_shape=frame)
        schema.require(found, here="the collection", there="this row")

    def _joined(self, rows: list[Array]) -> Chunk:
        """Concatenate rows on the host. One core would take as long for it as many do to load."""
        splits = lengths_to_splits([len(row) for row in rows])
        values = np.empty((splits[-1], *self.schema.dense_shape), self.schema.dtype)

        def copy(numbers: Sequence[int]) -> None:
            if filled := [rows[number] for number in numbers if len(rows[number])]:
                np.concatenate(filled, out=values[splits[numbers[0]] : splits[numbers[-1] + 1]])

        loading.in_runs(copy, range(len(rows)), stage="join")
        return Ragged(values, splits)
