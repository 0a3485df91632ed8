"""The lazy collections: a plan, its methods, and Dask's collection protocol."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import dask
import dask.threaded
import numpy as np
from dask.base import DaskMethodsMixin
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes
from distributed import system
from numpy.typing import DTypeLike, NDArray

from distrag.arrays import Chunk, Dense, Ragged, empty_chunk, join
from distrag.arrays.ragged import row_position
from distrag.arrays.shape import lengths_to_splits
from distrag.graph import calls, mapping, regroup, settings
from distrag.graph.calls import Call, External, Key
from distrag.graph.plan import Opaque, Plan, Sizes, ValueMap
from distrag.graph.selection import SHAPE_ONLY, Selection
from distrag.graph.stored import Stored, write_calls
from distrag.store import Folder, Part, Write


class Collection(DaskMethodsMixin):
    """Rows in partitions, none of which is computed until it is asked for."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stays_on_device = False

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

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""
        return self._plan.schema.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with None for a ragged or an unknown one."""
        return self._plan.schema.shape(self.divisions[-1])

    @property
    def ndim(self) -> int:
        """The number of axes, dense ones included."""
        return len(self.shape)

    @functools.cached_property
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """Names, each with one value per row. Looking one up computes it, once, as an array."""
        return _RowAttrs(self._plan)

    def __len__(self) -> int:
        if not self.known_divisions:
            raise TypeError(
                "The number of rows is unknown until the partitions have been computed. "
                "Call resolve_sizes() first."
            )
        return int(self._plan.divisions[-1])

    def __iter__(self) -> NoReturn:
        raise TypeError("A lazy collection has no rows to iterate over. Call compute() first.")

    def __repr__(self) -> str:
        summary = self._plan.schema.describe(self.divisions[-1])
        return (
            f"<{type(self).__name__} {self._plan.name}, {summary}, npartitions={self.npartitions}>"
        )

    # Lazy operations

    def __getitem__(self, index: int | slice) -> Any:
        """Return a slice of the rows, or one row as a ``Delayed``. Unknown sizes are resolved."""
        if isinstance(index, slice):
            return type(self)(regroup.slice_rows(self._plan, index))
        position = row_position(index, len(self.resolve_sizes()))
        (row,) = self[position : position + 1]._plan.each("row", _only_row)
        return calls.to_delayed(row)

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert the values as NumPy converts them."""
        return type(self)(ValueMap(self._plan, "astype", Chunk.astype, np.dtype(dtype)))

    def repartition(
        self,
        *,
        npartitions: int | None = None,
        partition_size: int | str | None = None,
        divisions: Sequence[int] | None = None,
    ) -> Self:
        """Cut the rows anew: into a number of partitions, by size, or at the given rows.

        Sizes come from a store's row splits, and are else estimated. Unknown sizes are resolved.
        """
        plan = self._plan.resolved
        offsets = plan.divisions, lengths_to_splits(plan.nbytes)
        if divisions is None and npartitions != 1 and plan.schema.ragged_axes:
            size = plan.schema.item_bytes
            offsets = regroup.running_cost(plan, lambda index: plan.row_items(index) * size + 8)
        cuts = regroup.choose_divisions(
            *offsets,
            npartitions=npartitions,
            partition_size=partition_size,
            divisions=divisions,
        )
        return type(self)(regroup.with_divisions(plan, cuts))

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
            Gets a `Ragged` or an array on the worker's device, and returns either. They are
            copies, which it may change.
        *args, **kwargs
            Collections are aligned with this one and passed a partition at a time. Arrays of
            numbers are passed whole, on the worker's device.
        meta
            A `Ragged` or an array with the result's type, dense axes and attributes. Without it,
            `function` is called once here, on two made-up rows.
        same_rows
            A promise, which is checked, that each row in gives one row out. The result then has
            known sizes, and keeps this collection's `row_attrs` unless it brings its own.
        """
        plan = mapping.map_partitions(
            function,
            [_plan_if_lazy(argument) for argument in (self, *args)],
            {name: _plan_if_lazy(argument) for name, argument in kwargs.items()},
            meta=meta,
            same_rows=same_rows,
        )
        return collection_of(plan)

    # Computing

    def resolve_sizes(self) -> Self:
        """Return the collection with known sizes. If they are unknown, compute it once for them."""
        return type(self)(self._plan.resolved)

    def compute(self, **options: Any) -> Any:
        """Compute all partitions and join them in host memory. `options` go to the scheduler."""
        size = int(self._plan.nbytes.sum())
        if self._plan.sizes.total_is_exact and size > system.MEMORY_LIMIT:
            raise MemoryError(
                f"The result would take {format_bytes(size)}, and this machine has "
                f"{format_bytes(system.MEMORY_LIMIT)}. Write it with to_zarr, or compute a slice."
            )
        # Joined here: dask.compute would first gather the partitions on one worker.
        return _joined(calls.run(self._outputs, **options))

    def persist(self, **options: Any) -> Self:
        """Compute the partitions and keep them on the workers' devices."""
        resident = copy.copy(self)
        resident._stays_on_device = True
        (persisted,) = dask.persist(resident, traverse=False, **options)
        return persisted  # type: ignore[no-any-return]

    def to_zarr(
        self, url: str | os.PathLike[str], *, mode: str = "w-", compute: bool = True
    ) -> Any:
        """Write the rows as a new version of a store, and return the stored collection.

        Parameters
        ----------
        url
            A path that the client and all workers can reach. It must be new, an empty folder or a
            distrag store.
        mode
            ``"w-"`` creates the store, ``"w"`` replaces its rows and ``"a"`` appends to them. The
            last two create it if need be, and leave earlier versions as they are.
        compute
            If false, return a ``Delayed`` that writes when it is computed.
        """
        plan = self._plan
        write = Write.begin(
            Folder.at(url), mode, plan.schema, token=plan.token, partitions=plan.npartitions
        )
        parts = write_calls(plan, write)
        if compute:
            return _commit(write, *calls.run(parts))
        tasks = [part.as_task() for part in parts]
        return calls.to_delayed(Call(("commit", write.id), _commit, (write, *tasks)))

    # Dask's collection protocol

    @property
    def _outputs(self) -> list[Call]:
        # Dask gathers a collection's keys on one worker, whose GPU could not hold them all.
        if self._stays_on_device:
            return self._plan.each("device", _kept_on_device)
        return self._plan.each("host", _on_host)

    @property
    def _meta(self) -> Any:
        return mapping.public_form(empty_chunk(self._plan.schema))

    @property
    def name(self) -> str:
        """The name that this collection's tasks share."""
        return str(self.__dask_keys__()[0][0])

    def __dask_graph__(self) -> HighLevelGraph:
        return calls.lower(self._outputs)

    def __dask_keys__(self) -> list[Key]:
        return calls.dask_keys(self._outputs)

    def __dask_layers__(self) -> tuple[str]:
        return (self.name,)

    def __dask_tokenize__(self) -> object:
        return self._plan.token

    def __dask_optimize__(self, graph: Any, keys: Any, **options: Any) -> Any:
        # Lowering has fused and pruned already. This is a bound method because dask.compute can
        # misorder the results of collections that share an optimiser.
        return graph

    __dask_scheduler__ = staticmethod(dask.threaded.get)

    def __dask_postcompute__(self) -> tuple[Callable[..., Any], tuple[()]]:
        return _joined, ()

    def __dask_postpersist__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _rebuild, (self._plan, self.__dask_keys__())


class RaggedCollection(Collection):
    """A lazy `Ragged`. Readers, `from_ragged`, `from_map` and `from_zarr` make one."""

    def standardize(self) -> RaggedCollection:
        """Bring each row and channel to mean 0 and deviation 1, as `Ragged.standardize` does."""
        return RaggedCollection(ValueMap(self._plan, "standardize", Ragged.standardize))

    def lengths(self) -> DenseCollection:
        """Return the length of each row. From a store, this reads no values."""
        source = self._plan
        rows = source.sizes.rows
        sizes = Sizes(None, source.sizes.items) if rows is None else Sizes(rows, rows, True)
        schema = Dense(np.empty(0, np.int64)).schema
        recipes = [(_lengths, source.call(i, SHAPE_ONLY)) for i in range(self.npartitions)]
        return DenseCollection(
            Opaque(f"{source.name}-lengths", source.token, schema, sizes, recipes)
        )


class DenseCollection(Collection):
    """A lazy array, partitioned by rows, such as one result for each row of another collection."""

    def __getitem__(self, index: int | slice | tuple[Any, ...]) -> Any:
        """Index with integers and slices, as in ``indices[:, 0]``."""
        if not isinstance(index, tuple):
            return super().__getitem__(index)
        rows, *others = index
        if not all(isinstance(other, int | np.integer | slice) for other in others):
            raise TypeError(f"Expected integers and slices after the rows, got {index!r}.")
        narrowed = DenseCollection(ValueMap(self._plan, "index", _index_columns, *others))
        return narrowed if isinstance(rows, slice) and rows == slice(None) else narrowed[rows]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.compute(), dtype)


def collection_of(plan: Plan) -> Any:
    """Wrap a plan in the collection of its kind."""
    return (RaggedCollection if plan.schema.ragged_axes else DenseCollection)(plan)


class _RowAttrs(Mapping[str, NDArray[Any]]):
    def __init__(self, plan: Plan) -> None:
        self._plan, self._types = plan, dict(plan.schema.row_attrs)
        self._loaded: dict[str, NDArray[Any]] = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._types:
            raise KeyError(f"Expected one of the row_attrs {list(self._types)}, got {name!r}.")
        if name not in self._loaded:
            selection = Selection(values=False, row_attrs=(name,))
            parts = calls.run(self._plan.each("attribute", _only_attr, selection))
            self._loaded[name] = np.concatenate(parts)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)

    def __repr__(self) -> str:
        return f"<lazy row_attrs {self._types}>"


def _plan_if_lazy(argument: Any) -> Any:
    if isinstance(argument, Collection):
        return argument._plan
    if dask.is_dask_collection(argument):
        raise TypeError(
            f"Expected a distrag collection or a value in memory, got a lazy "
            f"{type(argument).__name__}. Compute it first."
        )
    return argument


def _rebuild(
    graph: Mapping[Any, Any], plan: Plan, keys: list[Key], rename: Mapping[str, str] | None = None
) -> Any:
    keys = [((rename or {}).get(name, name), *position) for name, *position in keys]
    recipes = [(calls.identity, External(key, graph)) for key in keys]
    return collection_of(Opaque("persisted", keys[0], plan.schema, plan.sizes, recipes))


def _commit(write: Write, *parts: Part | None) -> Any:
    return collection_of(Stored(write.folder, write.commit(parts)))


def _joined(chunks: Sequence[Chunk]) -> Any:
    return mapping.public_form(join(chunks))


def _on_host(chunk: Chunk) -> Chunk:
    return chunk.to("cpu")


def _kept_on_device(chunk: Chunk) -> Chunk:
    chunk = chunk.to(settings.device())
    # A view would hold on to more memory than Dask counts for it.
    is_view = getattr(chunk.values.base, "nbytes", 0) > 2 * chunk.values.nbytes
    return join([chunk]) if is_view else chunk


def _only_row(chunk: Chunk) -> Any:
    return mapping.public_form(_on_host(chunk))[0]


def _only_attr(chunk: Chunk) -> NDArray[Any]:
    (attr,) = chunk.row_attrs.values()
    return attr


def _lengths(chunk: Ragged) -> Dense:
    return Dense(chunk.lengths())


def _index_columns(chunk: Dense, *index: Any) -> Dense:
    return chunk._with_values(chunk.values[:, *index])
