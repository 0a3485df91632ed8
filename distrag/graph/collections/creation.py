"""Create collections from a store, from memory, from a function or from Dask."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed
from dask.utils import funcname
from numpy.typing import ArrayLike

from distrag.arrays import CSR, Chunk, Ragged, Schema, Table, attrs_only, empty_chunk, empty_rows
from distrag.arrays.core.attrs.conversion import checked_attrs
from distrag.arrays.core.attrs.text import attr_bytes, is_text
from distrag.arrays.core.chunk import checked_values
from distrag.arrays.core.validation import integers
from distrag.device import phase
from distrag.graph.collections.csr import CSRCollection
from distrag.graph.collections.protocol import collection_of
from distrag.graph.collections.ragged import RaggedCollection
from distrag.graph.collections.table import TableCollection
from distrag.graph.plans.base import Sizes, dashboard_name
from distrag.graph.plans.in_memory import in_memory
from distrag.graph.plans.map_partitions import checked_partition, result_as_chunk
from distrag.graph.plans.operands import snapshot
from distrag.graph.plans.provenance import provenances_in
from distrag.graph.plans.read_store import open_store
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.plans.table import Column
from distrag.graph.plans.user_function import UserFunctionPlan
from distrag.graph.runtime.calls import External
from distrag.graph.runtime.tokens import files_in
from distrag.graph.udf.captured_variables import Watch
from distrag.graph.udf.function_tokens import fingerprint
from distrag.store import folder_at

_GUESSED_LENGTH = 1000


def from_zarr(
    url: str | os.PathLike[str],
    *,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Open a store as a collection of the kind that it holds: ragged, CSR, dense or a table.

    `url` is a path, or an fsspec URL with its `storage_options`. Only the manifest is read.
    The collection stays on the version that it opened, which by default is the latest.

    A type checker cannot know which kind a store holds. To tell it, annotate the variable:
    ``x: dr.RaggedCollection = dr.from_zarr(url)``.
    """
    return collection_of(open_store(folder_at(url, storage_options), version))


def from_ragged(
    ragged: Ragged,
    *,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    divisions: Sequence[int] | None = None,
    copy: bool = True,
) -> RaggedCollection:
    """Divide a `Ragged` into partitions: by their number, by their size, or at given rows.

    By default their size is the setting ``distrag.partition-size``. The rows are copied, on their
    device. ``copy=False`` saves that memory, and is a promise that they will not be changed.
    """
    if not isinstance(ragged, Ragged):
        advice = "Use from_csr" if isinstance(ragged, CSR) else "Make one with Ragged.from_rows"
        advice = "Use from_table" if isinstance(ragged, Table) else advice
        raise TypeError(f"Expected a Ragged, got {type(ragged).__name__}. {advice}.")
    cutting = {"npartitions": npartitions, "partition_size": partition_size, "divisions": divisions}
    return RaggedCollection(in_memory(ragged, copy=copy, **cutting))


def from_csr(
    matrix: CSR,
    *,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    divisions: Sequence[int] | None = None,
    copy: bool = True,
) -> CSRCollection:
    """Divide a `CSR` into partitions, with the options of `from_ragged`."""
    if not isinstance(matrix, CSR):
        raise TypeError(f"Expected a CSR, got {type(matrix).__name__}. See from_scipy.")
    cutting = {"npartitions": npartitions, "partition_size": partition_size, "divisions": divisions}
    return CSRCollection(in_memory(matrix.tocsr(), copy=copy, **cutting))


def from_table(
    table: Table,
    *,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    divisions: Sequence[int] | None = None,
    copy: bool = True,
) -> TableCollection:
    """Divide a `Table` into partitions, with the options of `from_ragged`."""
    if not isinstance(table, Table):
        raise TypeError(f"Expected a Table, got {type(table).__name__}. Make one with dr.table.")
    cutting = {"npartitions": npartitions, "partition_size": partition_size, "divisions": divisions}
    return TableCollection(in_memory(table, copy=copy, **cutting))


def from_scipy(
    matrix: Any,
    *,
    row_attrs: Mapping[str, ArrayLike] | None = None,
    col_attrs: Mapping[str, ArrayLike] | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    divisions: Sequence[int] | None = None,
    copy: bool = True,
) -> CSRCollection:
    """Divide a SciPy or CuPy sparse matrix into partitions, with the options of `from_ragged`."""
    return from_csr(
        CSR.from_scipy(matrix, row_attrs=row_attrs, col_attrs=col_attrs, copy=False),
        npartitions=npartitions,
        partition_size=partition_size,
        divisions=divisions,
        copy=copy,
    )


def from_map(
    load: Callable[[Any], ArrayLike],
    items: Iterable[Any],
    *,
    meta: Ragged | None = None,
    row_attrs: Mapping[str, ArrayLike] | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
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
    """
    items, watch = snapshot(list(items)), Watch(load, funcname(load))
    files = [files_in(item) for item in items]
    inputs = fingerprint((load, items)), repr(files)  # A first run might fill a cache.
    attrs = {name: attr.copy() for name, attr in checked_attrs(row_attrs, len(items)).items()}
    if meta is None and not items:
        raise ValueError("Expected at least one item, or meta= to give the type of no rows.")
    if meta is not None and not (isinstance(meta, Ragged) and meta.schema.ragged_axes == 1):
        raise TypeError(f"Expected meta to be a Ragged with one ragged axis, got {meta!r}.")
    length = _GUESSED_LENGTH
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
    recipes = [
        (
            _load_rows,
            load,
            items[start:stop],
            _RelativePaths.among(files[start:stop]),
            schema,
        )
        for start, stop in itertools.pairwise(cuts)
    ]
    sizes = Sizes(np.diff(cuts), np.diff(cuts) * length, is_guess=True)
    name, identity = dashboard_name(load), (inputs, schema, str(schema.metadata), cuts)
    loaded = UserFunctionPlan(name, identity, schema, sizes, recipes, watch)
    if not attrs:
        return RaggedCollection(loaded)
    # The attributes have a plan of their own, so that reading them loads nothing.
    return RaggedCollection(Column(loaded, in_memory(labels, copy=False, divisions=cuts)))


def from_delayed(
    parts: Iterable[Delayed], *, meta: Any = None, divisions: Sequence[int] | None = None
) -> Any:
    """Make a partition of each ``Delayed``, which gives a `Ragged`, a `CSR` or an array.

    Parameters
    ----------
    parts
        One for each partition.
    meta
        An example part, with the right type, dense axes and attributes. Without it, the first
        part is computed now.
    divisions
        Each part's first row, then the number of rows. Without them, the sizes are unknown.
    """
    parts = list(parts)
    if not parts or not all(isinstance(part, Delayed) for part in parts):
        raise TypeError(f"Expected a list of one or more Delayed, got {parts!r:.200}.")
    rows = None if divisions is None else np.diff(integers(divisions, "divisions"))
    if divisions is not None and (
        len(divisions) != len(parts) + 1 or divisions[0] or min(np.diff(divisions)) < 0
    ):
        raise ValueError(f"Expected {len(parts) + 1} divisions that rise from 0, got {divisions}.")
    schema = result_as_chunk(parts[0].compute() if meta is None else meta, "each part").schema
    counts = [None] * len(parts) if rows is None else rows.tolist()
    recipes = [
        (_checked_part, External(part.key, part.dask), index, schema, count)
        for index, (part, count) in enumerate(zip(parts, counts, strict=True))
    ]
    sizes = Sizes(rows, np.full(len(parts), _GUESSED_LENGTH), is_guess=True)
    identity = ([part.key for part in parts], schema, counts)
    graphs = {id(part.dask): part.dask for part in parts}.values()
    inputs = list(dict.fromkeys(itertools.chain.from_iterable(map(provenances_in, graphs))))
    sizes, watch = sizes.of_the_same_rows(schema), Watch(None, "A Delayed of from_delayed")
    plan = UserFunctionPlan("from-delayed", identity, schema, sizes, recipes, watch, inputs=inputs)
    return collection_of(plan)


def _checked_part(part: Any, index: int, schema: Schema, rows: int | None) -> Any:
    chunk = result_as_chunk(part, "each part")
    if rows is not None and len(chunk) != rows:
        raise ValueError(
            f"Expected {rows} rows in part {index}, as divisions say, got {len(chunk)}."
        )
    if not len(chunk):
        return empty_rows(schema.for_tasks)
    return checked_partition(chunk, schema, f"part {index}")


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


@phase("read")
def _load_rows(
    load: Callable[[Any], ArrayLike],
    items: Sequence[Any],
    relative_paths: _RelativePaths,
    schema: Schema,
) -> Chunk:
    if not items:
        return empty_chunk(schema.for_tasks)
    relative_paths.require_same_files()
    rows = []
    for item in snapshot(items):
        try:
            row = checked_values(load(item)).copy()  # A loader may reuse its buffer.
            found = replace(schema, dtype=row.dtype, dense_shape=row.shape[1:])
            if len(row) and row.ndim == 2 and row.shape[1:] != schema.dense_shape:
                raise ValueError(
                    f"Expected frames of shape {schema.dense_shape}, but this row has "
                    f"{row.shape[1:]}. Rows are (time, channel); transpose a (channel, time) one."
                )
            if len(row):
                schema.require(found, here="the collection", there="this row")
        except Exception as error:
            error.add_note(f"While loading the item {item!r:.200}.")
            raise
        rows.append(row if len(row) else [])
    if not any(map(len, rows)):
        rows[0] = empty_chunk(schema).values
    return Ragged.from_rows(rows)
