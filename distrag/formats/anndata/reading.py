"""Read AnnData from ``.h5ad``, ``.zarr`` or ``.zarr.zip``."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR, Schema
from distrag.arrays.core.attrs.text import to_text
from distrag.arrays.core.chunk import checked_values
from distrag.arrays.core.csr_chunk import checked_sparse_dtype
from distrag.arrays.core.shape import checked_splits
from distrag.arrays.steps.sparse.construction import checked_shape
from distrag.device import phase, to_device
from distrag.formats.anndata.deflated import read_span
from distrag.formats.anndata.lost_chunks import ChunkFiles
from distrag.formats.arrow.schema import names_to_keep
from distrag.formats.arrow.values import attr_of
from distrag.formats.extras import required
from distrag.formats.files import File, Location, naming_errors
from distrag.graph import CSRCollection
from distrag.graph.plans.base import Sizes
from distrag.graph.plans.recipes import FromRecipes
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Fusion

_ARRAYS = ("data", "indices", "indptr")
_OLD_FORMAT = "as anndata 0.8 and later write it. Open the file with anndata, and write it again."


@dataclass(frozen=True)
class Source:
    """The matrix under `key` in an HDF5 file, or in a Zarr folder or zip file."""

    path: Path
    key: str
    watched: tuple[File, ...]
    """What tasks check for changes: the file, or the few folders that hold the matrix's chunks."""

    @classmethod
    def of(cls, path: Location, key: str) -> Source:
        """Record the present state of the matrix's files."""
        matrix = (file := File.at(path)).path / key
        folders = [matrix / name / chunks for name in ("", *_ARRAYS) for chunks in ("", "c")]
        return cls(file.path, key, tuple(File.at(f) for f in folders if f.exists()) or (file,))

    @property
    def is_zarr(self) -> bool:
        """Whether the source is a Zarr folder or zip file, rather than HDF5."""
        return self.path.is_dir() or self.path.suffix.lower() == ".zip"

    def files(self) -> list[str]:
        """Return the path, size and times of each of the matrix's files, if it is in a folder."""
        return sorted(repr(File.at(file)) for file in (self.path / self.key).rglob("*"))

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Yield the root group, if the source is unchanged. Errors in the block get its path."""
        for file in self.watched:
            file.require_unchanged()
        with naming_errors(self.path), contextlib.ExitStack() as stack:
            if not self.is_zarr:
                yield stack.enter_context(required("h5py").File(self.path, "r"))
                return
            import zarr  # slow to import

            kind: Any = zarr.storage.LocalStore if self.path.is_dir() else zarr.storage.ZipStore
            store = stack.enter_context(kind(self.path, read_only=True))
            # With consolidated metadata, Zarr would parse every node, even unused ones in `uns`.
            yield zarr.open_group(store, mode="r", use_consolidated=False)


def read_anndata(
    path: Location,
    *,
    layer: str | None = None,
    raw: bool = False,
    row_attrs: Iterable[str] | None = None,
    col_attrs: Iterable[str] | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
) -> CSRCollection:
    """Read AnnData's ``X`` as a lazy sparse matrix of cells by genes.

    This call reads ``obs``, ``var`` and any ``indptr``. The zeros of a dense matrix are dropped. A
    matrix that is stored as CSC is read once now, to count each cell's entries, and is transposed
    by each job that needs its values.

    Parameters
    ----------
    path
        An ``.h5ad`` file, a Zarr folder, or a zip file of such a folder's content.
    layer, raw
        Read one of ``layers``, or ``raw.X``, instead of ``X``.
    row_attrs, col_attrs
        The columns of ``obs`` and ``var`` to keep; by default, all. The indices of both are always
        kept, as ``obs_names`` and ``var_names``. Integers or booleans with an NA become float64.
    npartitions, partition_size
        The number of partitions, or the size of each. Give at most one. For CSC, they apply to the
        stored matrix, before it is transposed.
    """
    if raw and layer is not None:
        raise ValueError(f"Expected no layer with raw=True, got {layer!r}.")
    row_attrs = names_to_keep(row_attrs, "row_attrs")
    col_attrs = names_to_keep(col_attrs, "col_attrs")
    key = "X" if layer is None else f"layers/{layer}"
    source = Source.of(path, "raw/X" if raw else key)
    if source.path.is_dir() and any(source.path.glob("*.mtx*")):
        raise ValueError(
            f"{source.path} holds a Matrix Market file. Read that with read_10x or read_mtx."
        )
    chunks = ChunkFiles(source.path) if source.is_zarr else None
    with source.open() as root:
        node = _matrix_in(root, source.key)
        encoding = node.attrs["encoding-type"]
        is_dense, is_csc = encoding == "array", encoding == "csc_matrix"
        shape = checked_shape(node.shape if is_dense else node.attrs["shape"])
        obs = _attrs_in(root, "obs", row_attrs, shape[0], chunks)
        var = _attrs_in(root, "raw/var" if raw else "var", col_attrs, shape[1], chunks)
        height, width = shape[::-1] if is_csc else shape
        major_attrs, minor_attrs = (var, obs) if is_csc else (obs, var)
        dtype = checked_sparse_dtype((node if is_dense else node["data"]).dtype.newbyteorder("="))
        if chunks:
            chunks.check_matrix(node, width)
        splits = np.arange(height + 1) * width if is_dense else indptr_of(node, height)
        log_base = _log_base_in(root)
    cutting = {"npartitions": npartitions, "partition_size": partition_size}
    schema = Schema(dtype, 1, (), columns=width)
    matrix = rows_of("read-anndata", source, schema, splits, cutting, is_dense=is_dense)
    matrix = matrix.with_row_attrs(**major_attrs).with_col_attrs(**minor_attrs)
    return (matrix.T.tocsr() if is_csc else matrix).with_metadata(log_base=log_base)


def rows_of(
    name: str,
    source: Source,
    schema: Schema,
    splits: NDArray[np.int64],
    cutting: Any,
    *,
    is_dense: bool = False,
) -> CSRCollection:
    """Return a stored matrix, whose rows begin at `splits`. `cutting` is for `choose_divisions`."""
    rows = np.arange(len(splits))
    cuts = choose_divisions(rows, schema.nbytes(rows, splits), **cutting)
    # Duplicate entries are summed, so `indptr` does not give `nnz`. It does give the memory that
    # reading takes.
    sizes = Sizes(np.diff(cuts), np.diff(splits[cuts]), total_is_exact=not is_dense)
    recipes = [(_read, source, *span, schema.columns) for span in itertools.pairwise(cuts.tolist())]
    identity = source, source.files(), cuts
    return CSRCollection(FromRecipes(name, identity, schema, sizes, recipes, Fusion.UNLESS_SHARED))


def _matrix_in(root: Any, key: str) -> Any:
    """Return the array or group of the matrix under `key`, or raise if it cannot be read."""
    if "obs" not in root:
        raise ValueError(f"expected AnnData, which has 'obs', got the keys {sorted(root)!r:.200}.")
    if (node := root.get(key)) is None:
        if key == "raw/X":
            raise KeyError("there is no raw matrix. Leave out raw=True to read X.")
        layers = sorted(root["layers"]) if "layers" in root else []
        raise KeyError(f"there is no {key!r}. The layers are {layers}.")
    if node.attrs.get("encoding-type") not in ("array", "csr_matrix", "csc_matrix"):
        raise ValueError(f"expected {key!r} to be an array, CSR or CSC {_OLD_FORMAT}")
    return node


def _log_base_in(root: Any) -> float | None:
    """Return the base that scanpy's ``log1p`` has noted, unless it is the natural one."""
    node = root.get("uns/log1p/base")
    base = None if node is None else required("anndata.io").read_elem(node)
    return None if base == math.e else base


def indptr_of(node: Any, height: int) -> NDArray[np.int64]:
    """Return the checked ``indptr`` of a stored sparse matrix of `height` rows."""
    if (indptr := node["indptr"]).shape != (height + 1,):
        raise ValueError(f"expected {height + 1} items in indptr, got {indptr.shape}.")
    splits: NDArray[np.int64] = checked_splits(indptr[:], "indptr", "")
    if not node["data"].shape == node["indices"].shape == (splits[-1],):
        raise ValueError(f"expected data and indices to be as long as indptr says, {splits[-1]}.")
    return splits


def _attrs_in(
    root: Any, key: str, wanted: Sequence[str] | None, count: int, chunks: ChunkFiles | None
) -> dict[str, NDArray[Any]]:
    """Return the index of ``obs`` or ``var`` and the `wanted` columns, or all if that is None."""
    frame, index_name = root[key], f"{key[-3:]}_names"
    if frame.attrs.get("encoding-type") != "dataframe":
        raise ValueError(f"expected {key!r} to be a data frame {_OLD_FORMAT}")
    names = [str(name) for name in frame.attrs["column-order"]]
    for name in wanted or ():
        if name not in names:
            raise KeyError(f"expected one of {names} in {key!r}, got {name!r}.")
    index = _column(frame, frame.attrs["_index"], chunks)
    attrs = {name: _column(frame, name, chunks) for name in (names if wanted is None else wanted)}
    for attr in (index, *attrs.values()):
        if len(attr) != count:
            raise ValueError(f"expected {count} rows in {key!r}, like the matrix, got {len(attr)}.")
    if index_name in attrs and not np.array_equal(to_text(attrs[index_name]), to_text(index)):
        raise ValueError(
            f"the column {index_name!r} differs from the index, which gets that name. Leave it out."
        )
    return {index_name: index, **attrs}


def _column(frame: Any, name: str, chunks: ChunkFiles | None) -> NDArray[Any]:
    read, pa = required("anndata.io").read_elem, required("pyarrow")
    node, is_index = frame[name], name == frame.attrs["_index"]
    if chunks:
        chunks.check_column(node, is_index=is_index)
    if frame.attrs["encoding-version"] == "0.1.0":  # its columns cannot be read singly
        values = read(frame).index if is_index else read(frame)[name]
    else:
        values = read(node)
    if isinstance(values, np.ndarray):
        is_number = values.dtype.kind in "biuf"
        values = values.astype(values.dtype.newbyteorder("=") if is_number else object, copy=False)
    try:
        return attr_of(pa.array(values, from_pandas=True), name)
    except pa.ArrowException as error:
        message = f"the column {name!r} cannot be an attribute ({error}). Leave it out."
        raise TypeError(message) from error


@phase("read")
def _read(source: Source, start: int, stop: int, width: int) -> CSR:
    with source.open() as root:
        node = root[source.key]
        if node.attrs.get("encoding-type") == "array":
            return CSR.from_dense(node[start:stop])
        splits = node["indptr"][start : stop + 1]
        first, end = int(splits[0]), int(splits[-1])
        data, indices = (
            node[name][first:end] if source.is_zarr else read_span(node[name], first, end)
            for name in ("data", "indices")
        )
        # A GPU is far quicker to check the columns, and to sort them if they are out of order.
        data = to_device(checked_values(data), config.device())
        indices = indices.astype(indices.dtype.newbyteorder("="), copy=False)
        return CSR(data, indices, splits - splits[0], shape=(stop - start, width))
