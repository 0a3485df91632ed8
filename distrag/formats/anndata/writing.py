"""Write a sparse matrix as AnnData, to an ``.h5ad`` file or a ``.zarr`` folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Schema, empty_chunk
from distrag.arrays.methods.sparse.backend import require_sparse
from distrag.formats.atomic_output import replacing
from distrag.formats.extras import required
from distrag.formats.files import Location, local_path
from distrag.formats.writer_input import parts_of, would_lose
from distrag.kernels.csr import index_type

_ENTRIES_IN_A_CHUNK = 1 << 18
_ENTRIES_IN_A_WRITE = 64 * _ENTRIES_IN_A_CHUNK  # which bounds what a full disk leaves in memory


def write_anndata(matrix: Any, path: Location) -> None:
    """Write a sparse matrix as ``X``, with its attributes as ``obs`` and ``var``.

    The partitions pass through this process in turn. The attributes ``obs_names`` and ``var_names``
    become the indices, which are else numbers. Times are written as text.

    A path that ends in ``.zarr`` must be new. One that ends in ``.h5ad`` is replaced once the new
    file is whole. That is an error if the old file holds something that the new one lacks, such as
    layers or a column of ``obs``.
    """
    from distrag.formats.anndata.containers import new_hdf5, new_zarr  # Zarr is slow to import

    require_sparse(matrix)
    if (suffix := Path(path).suffix.lower()) not in (".h5ad", ".zarr"):
        raise ValueError(f"Expected a path that ends in .h5ad or .zarr, got {path}.")
    write, schema = required("anndata.io").write_elem, matrix._schema
    _require_nothing_to_lose(local_path(path), schema)
    created = new_hdf5 if suffix == ".h5ad" else new_zarr
    with replacing(path) as temporary, created(temporary) as (root, check):

        def extend(array: Any, values: NDArray[Any]) -> None:
            array.resize(((start := array.shape[0]) + len(values),))
            for at in range(0, len(values), _ENTRIES_IN_A_WRITE):
                piece = values[at : at + _ENTRIES_IN_A_WRITE]
                array[start + at : start + at + len(piece)] = piece
                check()

        root.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        group, nothing = root.create_group("X"), empty_chunk(schema)
        write(root, "var", _frame(schema.col_attrs, "var_names", matrix.shape[1]))
        types = {"data": schema.dtype, "indices": index_type(matrix.shape[1]), "indptr": np.int64}
        data, indices, indptr = (_growing(group, *array) for array in types.items())
        extend(indptr, np.zeros(1, np.int64))
        labels = [nothing.row_attrs]
        for part in parts_of(matrix):
            extend(indptr, part.indptr[1:] + data.shape[0])
            extend(data, part.data)
            extend(indices, part.indices)
            labels.append(part.row_attrs)
        shape = [indptr.shape[0] - 1, int(matrix.shape[1])]
        group.attrs.update(
            {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape}
        )
        obs = {name: np.concatenate([own[name] for own in labels]) for name in labels[0]}
        write(root, "obs", _frame(obs, "obs_names", shape[0]))


def _require_nothing_to_lose(path: Path, schema: Schema) -> None:
    """Refuse to replace a file that holds more than a matrix of `schema` does."""
    h5py = required("h5py")
    if not h5py.is_hdf5(path):
        return
    attrs = {"obs": dict(schema.row_attrs), "var": schema.col_attrs}
    try:
        with h5py.File(path) as root:
            others = (key for key in root if key not in ("X", *attrs))
            lost = [key for key in others if not _is_blank(root[key])]
            lost += [own for key in attrs if key in root for own in _lost(root, key, attrs[key])]
    except OSError as error:
        lost = [f"something unreadable ({error})"]
    if lost:
        raise would_lose(path, lost)


def _is_blank(node: Any) -> bool:
    """Tell whether a node is what anndata writes for no layers, no `raw` and the like."""
    is_group = isinstance(node, required("h5py").Group)
    return not len(node) if is_group else node.attrs.get("encoding-type") == "null"


def _lost(root: Any, key: str, attrs: Mapping[str, object]) -> list[str]:
    """Describe what ``obs`` or ``var`` holds and the attributes do not."""
    frame = root[key]
    if "_index" not in frame.attrs:
        return [f"{key} in an old layout"]
    lost = [f"{key}[{name!r}]" for name in frame.attrs["column-order"] if name not in attrs]
    if _index_among(attrs, f"{key}_names") is None:
        names = np.asarray(required("anndata.io").read_elem(frame[frame.attrs["_index"]]), str)
        if not np.array_equal(names, np.arange(len(names)).astype(str)):
            lost.append(f"{key}_names")
    return lost


def _growing(group: Any, name: str, dtype: Any) -> Any:
    options = {"shape": (0,), "dtype": dtype, "chunks": (_ENTRIES_IN_A_CHUNK,)}
    if hasattr(group, "create_array"):
        return group.create_array(name, **options)
    return group.create_dataset(name, maxshape=(None,), **options)


def _index_among(attrs: Mapping[str, object], usual: str) -> str | None:
    """Return the attribute that becomes the index. A transpose has that of the other axis."""
    return next((name for name in (usual, "obs_names", "var_names") if name in attrs), None)


def _frame(attrs: Mapping[str, NDArray[Any]], index: str, count: int) -> Any:
    pandas = required("pandas")
    index = _index_among(attrs, index) or index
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
