"""AnnData, as ``.h5ad``, ``.zarr`` or ``.zarr.zip``."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR, Schema, empty_chunk
from distrag.arrays.methods.sparse.hooks import require_sparse
from distrag.arrays.shape import checked_splits
from distrag.arrays.sparse import checked_sparse_dtype
from distrag.arrays.steps.sparse.making import checked_shape
from distrag.device import phase
from distrag.formats.arrow import attr_of, names_to_keep
from distrag.formats.extras import required
from distrag.formats.files import File, Location, local_path, naming_file
from distrag.formats.output import replacing
from distrag.formats.parts import parts_of
from distrag.graph import CSRCollection
from distrag.graph.calls import Fusion
from distrag.graph.plan import Opaque, Sizes
from distrag.graph.regroup import choose_divisions
from distrag.kernels.csr import index_type

_ARRAYS = ("data", "indices", "indptr")
_ENTRIES_IN_A_CHUNK = 1 << 18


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

    def files(self) -> list[str]:
        """Describe every file of the matrix, if it is a folder."""
        return sorted(repr(File.at(own)) for own in (self.path / self.key).rglob("*"))

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield the root. An error in the block names the file."""
        for witness in self.witnesses:
            witness.require_unchanged()
        with naming_file(self.path), contextlib.ExitStack() as stack:
            if not self.path.is_dir() and self.path.suffix.lower() != ".zip":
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
        as ``obs_names`` and ``var_names``.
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
    with source.opened() as root:
        node = _matrix_in(root, key)
        encoding = node.attrs["encoding-type"]
        is_dense, is_turned = encoding == "array", encoding == "csc_matrix"
        shape = checked_shape(node.shape if is_dense else node.attrs["shape"])
        obs = _attrs_in(root, "obs", row_attrs, shape[0])
        var = _attrs_in(root, "raw/var" if raw else "var", col_attrs, shape[1])
        height, width = shape[::-1] if is_turned else shape
        labels, names = (var, obs) if is_turned else (obs, var)
        dtype = checked_sparse_dtype((node if is_dense else node["data"]).dtype.newbyteorder("="))
        rows = np.arange(height + 1)
        splits = rows * width if is_dense else _splits_of(node, height)
    schema = Schema(dtype, 1, (), columns=width)
    offsets = schema.nbytes(rows, splits)
    cuts = choose_divisions(rows, offsets, npartitions=npartitions, partition_size=partition_size)
    counts = np.diff(cuts), np.diff(splits[cuts])
    sizes = Sizes(*counts) if is_dense else Sizes.exactly(np.column_stack(counts))
    recipes = [(_read, source, *own, width) for own in itertools.pairwise(cuts.tolist())]
    plan = Opaque(
        "read-anndata", (source, source.files(), cuts), schema, sizes, recipes, Fusion.UNLESS_SHARED
    )
    matrix = CSRCollection(plan).with_row_attrs(**labels).with_col_attrs(**names)
    return matrix.T if is_turned else matrix  # type: ignore[no-any-return]


def write_anndata(matrix: Any, path: Location) -> None:
    """Write a sparse matrix as ``X``, with its attributes as ``obs`` and ``var``.

    The partitions pass through this process in turn. A path that ends in ``.h5ad`` is replaced once
    the new file is whole, unless it holds more than ``X``, ``obs`` and ``var``; one that ends in
    ``.zarr`` must be new. The attributes ``obs_names`` and ``var_names`` become the indices, which
    are else numbers. Times are written as text.
    """
    require_sparse(matrix)
    if (suffix := Path(path).suffix.lower()) not in (".h5ad", ".zarr"):
        raise ValueError(f"Expected a path that ends in .h5ad or .zarr, got {path}.")
    _require_nothing_to_lose(local_path(path))
    write, schema = required("anndata.io").write_elem, matrix._schema
    with replacing(path) as temporary, _created(temporary, suffix) as root:
        root.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        group, nothing = root.create_group("X"), empty_chunk(schema)
        write(root, "var", _frame(schema.col_attrs, "var_names", matrix.shape[1]))
        types = {"data": schema.dtype, "indices": index_type(matrix.shape[1]), "indptr": np.int64}
        data, indices, indptr = (_growing(group, *array) for array in types.items())
        _extend(indptr, np.zeros(1, np.int64))
        labels = [nothing.row_attrs]
        for part in parts_of(matrix):
            _extend(indptr, part.indptr[1:] + data.shape[0])
            _extend(data, part.data)
            _extend(indices, part.indices)
            labels.append(part.row_attrs)
        shape = [indptr.shape[0] - 1, int(matrix.shape[1])]
        group.attrs.update(
            {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape}
        )
        obs = {name: np.concatenate([own[name] for own in labels]) for name in labels[0]}
        write(root, "obs", _frame(obs, "obs_names", shape[0]))


def _require_nothing_to_lose(path: Path) -> None:
    """Refuse to replace layers and the like, which `read_anndata` would have left behind."""
    h5py = required("h5py")
    if not h5py.is_hdf5(path):
        return
    try:
        with h5py.File(path) as root:
            others = (key for key in root if key not in ("X", "obs", "var"))
            lost = [key for key in others if not _is_blank(root[key])]
    except OSError as error:
        lost = [f"something unreadable ({error})"]
    if lost:
        raise FileExistsError(
            f"{path} holds {', '.join(lost)}, which the new file would lack. Write to another "
            "path, or remove it first."
        )


def _is_blank(node: Any) -> bool:
    """Tell whether a node is what anndata writes for no layers, no `raw` and the like."""
    is_group = isinstance(node, required("h5py").Group)
    return not len(node) if is_group else node.attrs.get("encoding-type") == "null"


def _matrix_in(root: Any, key: str) -> Any:
    if "obs" not in root:
        raise ValueError(f"expected AnnData, which has 'obs', got the keys {sorted(root)!r:.200}.")
    if key not in root:
        layers = sorted(root["layers"]) if "layers" in root else []
        raise KeyError(f"there is no {key!r}. The layers are {layers}.")
    if root[key].attrs.get("encoding-type") not in ("array", "csr_matrix", "csc_matrix"):
        raise ValueError(
            f"expected {key!r} to be an array, CSR or CSC as anndata 0.8 and later write them. "
            "Open the file with anndata, and write it again."
        )
    return root[key]


def _splits_of(node: Any, lists: int) -> NDArray[np.int64]:
    if node["indptr"].shape != (lists + 1,):
        raise ValueError(f"expected {lists + 1} items in indptr, got {node['indptr'].shape}.")
    splits: NDArray[np.int64] = checked_splits(node["indptr"][:], "indptr", "")
    if not node["data"].shape == node["indices"].shape == (splits[-1],):
        raise ValueError(f"expected data and indices to be as long as indptr says, {splits[-1]}.")
    return splits


def _attrs_in(
    root: Any, key: str, wanted: Iterable[str] | None, count: int
) -> dict[str, NDArray[Any]]:
    frame, pa = required("anndata.io").read_elem(root[key]), required("pyarrow")
    if len(frame) != count:
        raise ValueError(f"expected {count} rows in {key!r}, like the matrix, got {len(frame)}.")
    names = list(frame) if wanted is None else wanted
    columns = {f"{key[-3:]}_names": frame.index}
    for name in names:
        if name not in frame:
            raise KeyError(f"expected one of {list(frame)} in {key!r}, got {name!r}.")
        if name in columns and not frame[name].astype(str).equals(
            frame.index.to_series().astype(str)
        ):
            raise ValueError(
                f"the column {name!r} is not the index, which takes its name. Leave it out."
            )
        columns[name] = frame[name]
    return {name: attr_of(pa.array(own, from_pandas=True), name) for name, own in columns.items()}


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


@contextlib.contextmanager
def _created(path: Path, suffix: str) -> Iterator[Any]:
    if suffix == ".h5ad":
        with required("h5py").File(path, "x") as file:
            yield file
        return
    import zarr  # slow to import

    with warnings.catch_warnings():
        # It speaks of anndata's future default for sharding, which Zarr's second format lacks.
        warnings.filterwarnings("ignore", "zarr v3 autosharding")
        yield zarr.create_group(path, zarr_format=2)  # which every release of anndata opens


def _growing(group: Any, name: str, dtype: Any) -> Any:
    options = {"shape": (0,), "dtype": dtype, "chunks": (_ENTRIES_IN_A_CHUNK,)}
    if hasattr(group, "create_array"):
        return group.create_array(name, **options)
    return group.create_dataset(name, maxshape=(None,), **options)


def _extend(array: Any, values: NDArray[Any]) -> None:
    array.resize(((start := array.shape[0]) + len(values),))
    array[start:] = values


def _frame(attrs: Mapping[str, NDArray[Any]], index: str, count: int) -> Any:
    pandas = required("pandas")
    # A transpose has the other axis's.
    index = next((name for name in (index, "obs_names", "var_names") if name in attrs), index)
    names = np.asarray(attrs.get(index, np.arange(count)), str)
    frame = pandas.DataFrame(index=pandas.Index(names, object))
    for name in (name for name in attrs if name != index):
        if "/" in name or name in ("", ".", "..", "_index"):
            raise ValueError(f"Expected attributes whose names AnnData can hold, got {name!r}.")
        attr = attrs[name].astype(str) if attrs[name].dtype.kind in "Mm" else attrs[name]
        if attr.dtype.kind == "U":  # as anndata itself stores text
            kinds, codes = np.unique(attr, return_inverse=True)
            attr = pandas.Categorical.from_codes(codes, pandas.Index(kinds, object))
        frame[name] = attr
    return frame
