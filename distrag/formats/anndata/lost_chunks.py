"""Notice when an AnnData Zarr has lost a chunk.

Zarr reads a chunk without a file as the array's fill value, and by default writes no file for a
chunk that holds only that value. So an absent chunk is an error only where AnnData's layout speaks
against such a chunk. The checks list files, and read values only if one is absent.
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
"""An attribute that `write_anndata` sets on each array. Any absent chunk of those is lost."""

_CanBeFill = Callable[[range], bool]
"""Whether a run of positions in a 1-D array can hold nothing but the fill value."""


class ChunkFiles:
    """The files of a Zarr folder, or of a zipped one."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def check_matrix(self, node: Any, width: int) -> None:
        """Check ``X`` or a layer. If it is sparse, its indices lie below `width`."""
        if node.attrs["encoding-type"] == "array":
            self._names_in(node)  # any block of a dense matrix can be all zeros
            return
        data, indices, indptr = node["data"], node["indices"], node["indptr"]
        row_starts = functools.cache(lambda: np.unique(indptr[:]))

        def can_be_empty_rows(gap: range) -> bool:
            # Only the first rows can start at 0. If they do not, the next row gets their entries.
            if gap.start or gap.stop == indptr.shape[0]:
                return not gap.start and not data.shape[0]
            count = int(indptr[gap.stop])
            return count <= width and len(np.unique(indices[:count])) == count

        def can_be_one_column(gap: range) -> bool:
            # Then each entry but the first has to begin a row, or a row has that column twice.
            first, end = np.searchsorted(row_starts(), [gap.start + 1, gap.stop])
            return bool(end - first == len(gap) - 1)

        # A sparse matrix may store zeros, but a whole chunk of them looks just like a lost one.
        self._check(data, _never)
        self._check(indptr, can_be_empty_rows)
        self._check(indices, can_be_one_column)

    def check_column(self, node: Any, *, is_index: bool) -> None:
        """Check the index or a column of ``obs`` or ``var``."""
        if node.attrs.get("encoding-type") != "categorical":
            self._check_nullable(node, _never if is_index else _always)
            return
        self._check_nullable(node["categories"], lambda gap: len(gap) == 1)  # they all differ
        self._check(node["codes"], _always)  # any rows can all have the first category

    def _check_nullable(self, node: Any, can_be_fill: _CanBeFill) -> None:
        """Check an array, or a group of values and a mask."""
        self._check(values := node if hasattr(node, "shape") else node["values"], can_be_fill)
        if values is not node:
            self._check(node["mask"], _always)

    def _check(self, array: Any, can_be_fill: _CanBeFill) -> None:
        if array.attrs.get(EVERY_CHUNK_IS_STORED):
            can_be_fill = _never
        gaps = _gaps(array, self._names_in(array))
        if missing := [name for gap, names in gaps if not can_be_fill(gap) for name in names]:
            raise OSError(
                f"{array.path} is missing chunks: {', '.join(missing):.100}. Restore them from a "
                "copy. If they really held only zeros or empty text, write the data again under "
                "zarr.config.set({'array.write_empty_chunks': True})."
            )

    def _names_in(self, array: Any) -> set[str]:
        """Return the paths of the files in an array's folder. An empty file is an error."""
        if self._path.is_dir():
            folder = self._path / array.path
            files = (own for own in folder.rglob("*") if own.is_file())
            sizes = {own.relative_to(folder).as_posix(): own.stat().st_size for own in files}
        else:
            prefix = f"{array.path}/"
            members = (own for own in self._members if own.filename.startswith(prefix))
            sizes = {own.filename.removeprefix(prefix): own.file_size for own in members}
        for name, size in sizes.items():
            if not (size or name.startswith(".")):  # Zarr takes an empty shard for an absent one
                raise OSError(f"the chunk {array.path}/{name} is empty. Restore it from a copy.")
        return set(sizes)

    @functools.cached_property
    def _members(self) -> list[zipfile.ZipInfo]:
        with zipfile.ZipFile(self._path) as archive:
            return [own for own in archive.infolist() if not own.is_dir()]


def _gaps(array: Any, names: Container[str]) -> Iterator[tuple[range, list[str]]]:
    """Yield each run of positions in a 1-D array that has no files, and those files' names."""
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
