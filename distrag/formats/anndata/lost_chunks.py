"""Detect chunk files that an AnnData Zarr store has lost.

Zarr reads a missing chunk as the array's fill value, and by default writes no file for a chunk that
holds only that value. So a missing chunk is an error only where AnnData's layout makes such a chunk
impossible or implausible. The checks list the files, and read values only if a file is missing.
"""

from __future__ import annotations

import functools
import itertools
import zipfile
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np

EVERY_CHUNK_IS_STORED = "distrag-every-chunk-is-stored"
"""A Zarr attribute that `write_anndata` sets on each array: any missing chunk has been lost."""

_CanBeFill = Callable[[range], bool]
"""Returns whether a range of a 1-D array can plausibly hold only the fill value."""


class ChunkFiles:
    """Checks the chunk files of a Zarr folder or zip file. Each check raises OSError on a loss."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def check_matrix(self, node: Any, width: int) -> None:
        """Check ``X`` or a layer. `width` is the size of the axis that its indices refer to."""
        if node.attrs["encoding-type"] == "array":
            self._file_names(node)  # only empty files are errors: any block may be all zeros
            return
        data, indices, indptr = node["data"], node["indices"], node["indptr"]
        row_starts = functools.cache(lambda: np.unique(indptr[:]))

        def indptr_can_be_zero(gap: range) -> bool:
            # Zeros in indptr mean that the matrix begins with empty rows. If those zeros are wrong,
            # the next row gets all the earlier entries, and so probably repeats a column.
            if gap.start or gap.stop == indptr.shape[0]:
                return not gap.start and not data.shape[0]
            count = int(indptr[gap.stop])
            return count <= width and len(np.unique(indices[:count])) == count

        def indices_can_be_zero(gap: range) -> bool:
            # Entries in column 0 must be in different rows: each after the first begins a row.
            first, end = np.searchsorted(row_starts(), [gap.start + 1, gap.stop])
            return bool(end - first == len(gap) - 1)

        # A sparse matrix may store explicit zeros, but a whole chunk of them is taken for a loss.
        self._check(data, _never)
        self._check(indptr, indptr_can_be_zero)
        self._check(indices, indices_can_be_zero)

    def check_column(self, node: Any, *, is_index: bool) -> None:
        """Check the index or a column of ``obs`` or ``var``."""
        if node.attrs.get("encoding-type") != "categorical":
            self._check_nullable(node, _never if is_index else _always)
            return
        self._check_nullable(node["categories"], lambda gap: len(gap) == 1)  # no two are equal
        self._check(node["codes"], _always)  # code 0 is the first category

    def _check_nullable(self, node: Any, can_be_fill: _CanBeFill) -> None:
        """Check an array, or the group of values and a mask in which anndata stores nullables."""
        is_array = hasattr(node, "shape")
        self._check(node if is_array else node["values"], can_be_fill)
        if not is_array:
            self._check(node["mask"], _always)

    def _check(self, array: Any, can_be_fill: _CanBeFill) -> None:
        if array.attrs.get(EVERY_CHUNK_IS_STORED):
            can_be_fill = _never
        gaps = _gaps(array, self._file_names(array))
        if missing := [name for gap, names in gaps if not can_be_fill(gap) for name in names]:
            raise OSError(
                f"{array.path} is missing chunks: {', '.join(missing):.100}. Restore them from a "
                "copy. If they really held only zeros or empty text, write the data again under "
                "zarr.config.set({'array.write_empty_chunks': True})."
            )

    def _file_names(self, array: Any) -> set[str]:
        """Return the relative paths of an array's files. Raise OSError for an empty chunk file."""
        if self._path.is_dir():
            folder = self._path / array.path
            files = (f for f in folder.rglob("*") if f.is_file())
            sizes = {f.relative_to(folder).as_posix(): f.stat().st_size for f in files}
        else:
            prefix = f"{array.path}/"
            members = (f for f in self._members if f.filename.startswith(prefix))
            sizes = {f.filename.removeprefix(prefix): f.file_size for f in members}
        for name, size in sizes.items():
            if not (size or name.startswith(".")):  # Zarr reads an empty shard as a missing one
                raise OSError(f"the chunk {array.path}/{name} is empty. Restore it from a copy.")
        return set(sizes)

    @functools.cached_property
    def _members(self) -> list[zipfile.ZipInfo]:
        with zipfile.ZipFile(self._path) as archive:
            return [f for f in archive.infolist() if not f.is_dir()]


def _gaps(array: Any, names: Container[str]) -> Iterator[tuple[range, list[str]]]:
    """Yield each range of a 1-D array whose chunks are not among `names`, with their names."""
    size, step = array.shape[0], max((array.shards or array.chunks)[0], 1)  # a shard is one file

    def name_of(start: int) -> str:
        return str(array.metadata.encode_chunk_key((start // step,)))

    for is_present, run in itertools.groupby(range(0, size, step), lambda at: name_of(at) in names):
        if not is_present:
            starts = list(run)
            yield range(starts[0], min(starts[-1] + step, size)), list(map(name_of, starts))


def _never(gap: range) -> bool:
    return False


def _always(gap: range) -> bool:
    return True
