"""Read AnnData, as ``.h5ad``, ``.zarr`` or ``.zarr.zip``."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR, Schema
from distrag.arrays.core.csr_chunk import checked_sparse_dtype
from distrag.arrays.core.shape import checked_splits
from distrag.arrays.steps.sparse.construction import checked_shape
from distrag.device import phase
from distrag.formats.anndata.lost_chunks import ChunkFiles
from distrag.formats.arrow.schema import names_to_keep
from distrag.formats.arrow.values import attr_of
from distrag.formats.extras import required
from distrag.formats.files import File, Location, naming_file
from distrag.graph import CSRCollection
from distrag.graph.plans.base import FromRecipes, Sizes
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.runtime.calls import Fusion

_ARRAYS = ("data", "indices", "indptr")
_AS_ANNDATA_WRITES = (
    "as anndata 0.8 and later write it. Open the file with anndata, and write it again."
)


@dataclass(frozen=True)
class _Source:
    """A matrix in a file or a folder."""

    path: Path
    key: str
    witnesses: tuple[File, ...]
    """What a task checks: the file, or the few folders in which Zarr puts the chunks."""

    @classmethod
    def of(cls, path: Location, key: str) -> _Source:
        own = (file := File.at(path)).path / key
        folders = [own / name / chunks for name in ("", *_ARRAYS) for chunks in ("", "c")]
        return cls(file.path, key, tuple(File.at(f) for f in folders if f.exists()) or (file,))

    @property
    def is_zarr(self) -> bool:
        """Whether it is a Zarr folder or a zipped one, and not HDF5."""
        return self.path.is_dir() or self.path.suffix.lower() == ".zip"

    def files(self) -> list[str]:
        """Describe every file of the matrix, if it is a folder."""
        return sorted(repr(File.at(own)) for own in (self.path / self.key).rglob("*"))

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield the root. An error in the block names the file."""
        for witness in self.witnesses:
            witness.require_unchanged()
        with naming_file(self.path), contextlib.ExitStack() as stack:
            if not self.is_zarr:
                yield stack.enter_context(required("h5py").File(self.path, "r"))
                return
            import zarr  # slow to import

            kind: Any = zarr.storage.LocalStore if self.path.is_dir() else zarr.storage.ZipStore
            store = stack.enter_context(kind(self.path, read_only=True))
            # Consolidated metadata would have to be understood whole, `uns` and all.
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
    """Read ``X`` as cells by genes. This call reads ``obs``, ``var`` and any ``indptr``.

    A dense matrix loses its zeros. One stored as CSC comes as a lazy transpose.

    Parameters
    ----------
    path
        An ``.h5ad`` file, a Zarr folder, or such a folder's content zipped.
    layer, raw
        Read one of ``layers``, or ``raw.X``, in the place of ``X``.
    row_attrs, col_attrs
        The columns of ``obs`` and ``var`` to keep; by default, all. Their indices are always kept,
        as ``obs_names`` and ``var_names``. Integers or booleans with an NA become float64.
    npartitions, partition_size
        How to cut the matrix as it is stored.
    """
    if raw and layer is not None:
        raise ValueError(f"Expected no layer with raw=True, got {layer!r}.")
    row_attrs = names_to_keep(row_attrs, "row_attrs")
    col_attrs = names_to_keep(col_attrs, "col_attrs")
    source = _Source.of(
        path, key := "raw/X" if raw else "X" if layer is None else f"layers/{layer}"
    )
    chunks = ChunkFiles(source.path) if source.is_zarr else None
    with source.opened() as root:
        node = _matrix_in(root, key)
        encoding = node.attrs["encoding-type"]
        is_dense, is_turned = encoding == "array", encoding == "csc_matrix"
        shape = checked_shape(node.shape if is_dense else node.attrs["shape"])
        obs = _attrs_in(root, "obs", row_attrs, shape[0], chunks)
        var = _attrs_in(root, "raw/var" if raw else "var", col_attrs, shape[1], chunks)
        height, width = shape[::-1] if is_turned else shape
        labels, names = (var, obs) if is_turned else (obs, var)
        dtype = checked_sparse_dtype((node if is_dense else node["data"]).dtype.newbyteorder("="))
        if chunks:
            chunks.check_matrix(node, width)
        rows = np.arange(height + 1)
        splits = rows * width if is_dense else _splits_of(node, height)
    schema = Schema(dtype, 1, (), columns=width)
    offsets = schema.nbytes(rows, splits)
    cuts = choose_divisions(rows, offsets, npartitions=npartitions, partition_size=partition_size)
    # The entries of a cell that the file holds twice are summed, so `indptr` does not give `nnz`.
    # It does give the memory that reading takes.
    sizes = Sizes(np.diff(cuts), np.diff(splits[cuts]), total_is_exact=not is_dense)
    recipes = [(_read, source, *own, width) for own in itertools.pairwise(cuts.tolist())]
    plan = FromRecipes(
        "read-anndata", (source, source.files(), cuts), schema, sizes, recipes, Fusion.UNLESS_SHARED
    )
    matrix = CSRCollection(plan).with_row_attrs(**labels).with_col_attrs(**names)
    return matrix.T if is_turned else matrix  # type: ignore[no-any-return]


def _matrix_in(root: Any, key: str) -> Any:
    if "obs" not in root:
        raise ValueError(f"expected AnnData, which has 'obs', got the keys {sorted(root)!r:.200}.")
    if key not in root:
        layers = sorted(root["layers"]) if "layers" in root else []
        raise KeyError(f"there is no {key!r}. The layers are {layers}.")
    if root[key].attrs.get("encoding-type") not in ("array", "csr_matrix", "csc_matrix"):
        raise ValueError(f"expected {key!r} to be an array, CSR or CSC {_AS_ANNDATA_WRITES}")
    return root[key]


def _splits_of(node: Any, lists: int) -> NDArray[np.int64]:
    if node["indptr"].shape != (lists + 1,):
        raise ValueError(f"expected {lists + 1} items in indptr, got {node['indptr'].shape}.")
    splits: NDArray[np.int64] = checked_splits(node["indptr"][:], "indptr", "")
    if not node["data"].shape == node["indices"].shape == (splits[-1],):
        raise ValueError(f"expected data and indices to be as long as indptr says, {splits[-1]}.")
    return splits


def _attrs_in(
    root: Any, key: str, wanted: Sequence[str] | None, count: int, chunks: ChunkFiles | None
) -> dict[str, NDArray[Any]]:
    """Read the index of ``obs`` or ``var``, and the `wanted` columns or else all."""
    frame, index_name = root[key], f"{key[-3:]}_names"
    if frame.attrs.get("encoding-type") != "dataframe":
        raise ValueError(f"expected {key!r} to be a data frame {_AS_ANNDATA_WRITES}")
    names = [str(name) for name in frame.attrs["column-order"]]
    for name in wanted or ():
        if name not in names:
            raise KeyError(f"expected one of {names} in {key!r}, got {name!r}.")
    index = _column(frame, frame.attrs["_index"], chunks)
    attrs = {name: _column(frame, name, chunks) for name in (names if wanted is None else wanted)}
    for own in (index, *attrs.values()):
        if len(own) != count:
            raise ValueError(f"expected {count} rows in {key!r}, like the matrix, got {len(own)}.")
    if index_name in attrs and not np.array_equal(attrs[index_name].astype(str), index.astype(str)):
        raise ValueError(
            f"the column {index_name!r} is not the index, which takes its name. Leave it out."
        )
    return {index_name: index, **attrs}


def _column(frame: Any, name: str, chunks: ChunkFiles | None) -> NDArray[Any]:
    read, pa = required("anndata.io").read_elem, required("pyarrow")
    is_index = name == frame.attrs["_index"]
    if chunks:
        chunks.check_column(frame[name], is_index=is_index)
    if frame.attrs["encoding-version"] == "0.1.0":  # whose columns cannot be read one by one
        values = read(frame).index if is_index else read(frame)[name]
    else:
        values = read(frame[name])
    if isinstance(values, np.ndarray):
        is_number = values.dtype.kind in "biuf"
        values = values.astype(values.dtype.newbyteorder("=") if is_number else object, copy=False)
    try:
        return attr_of(pa.array(values, from_pandas=True), name)
    except pa.ArrowException as error:
        raise TypeError(
            f"the column {name!r} cannot be an attribute ({error}). Leave it out."
        ) from error


@phase("read")
def _read(source: _Source, start: int, stop: int, width: int) -> CSR:
    with source.opened() as root:
        node = root[source.key]
        if node.attrs["encoding-type"] == "array":
            return CSR.from_dense(node[start:stop])
        splits = node["indptr"][start : stop + 1]
        data, indices = (
            node[name][int(splits[0]) : int(splits[-1])] for name in ("data", "indices")
        )
        return CSR(data, indices, splits - splits[0], shape=(stop - start, width))
