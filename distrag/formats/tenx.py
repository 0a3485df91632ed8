"""Read the counts that 10x Genomics' Cell Ranger writes: a folder, or an ``.h5`` file."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from distrag.arrays import Schema
from distrag.arrays.core.csr_chunk import checked_sparse_dtype
from distrag.arrays.steps import Effect, Step
from distrag.arrays.steps.sparse.construction import checked_shape
from distrag.formats.anndata.reading import Source, indptr_of, rows_of
from distrag.formats.files import Location, local_path
from distrag.formats.lines import TextFile
from distrag.formats.mtx import read_mtx
from distrag.formats.whole_numbers import FLOAT32, chunk_converted
from distrag.graph import CSRCollection

_Counts: TypeAlias = tuple[CSRCollection, list[str], dict[str, list[str]]]
"""A matrix of cells by features, the barcodes, and what is known of the features."""

_GENES = "Gene Expression"
_TEXT_FIELDS = "gene_ids", "var_names", "feature_types"
_HDF5_FIELDS = {
    **{"features/id": "gene_ids", "features/name": "var_names", "features/genome": "genome"},
    **{"features/feature_type": "feature_types", "genes": "gene_ids", "gene_names": "var_names"},
}


def read_10x(
    path: Location,
    *,
    gex_only: bool = True,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
) -> CSRCollection:
    """Read counts as a lazy sparse matrix of cells by genes, in float32, with scanpy's names.

    The barcodes are ``row_attrs["obs_names"]``. The ``col_attrs`` are ``var_names``, ``gene_ids``
    and, if the files have them, ``feature_types`` and ``genome``. A name that repeats gets ``-1``,
    ``-2`` and so on.

    Parameters
    ----------
    path
        An ``.h5`` file; or a folder with ``matrix.mtx``, ``barcodes.tsv``, and ``features.tsv`` or
        ``genes.tsv``. They may be compressed, and share a prefix. If the folder has several
        samples, give the path of one's matrix.
    gex_only
        Whether to keep only the genes, and not antibodies, peaks and other features.
    npartitions, partition_size
        The number of partitions, or the size of each. Give at most one.
    """
    cutting: Any = {"npartitions": npartitions, "partition_size": partition_size}
    is_text = (path := local_path(path)).is_dir() or ".mtx" in path.suffixes
    counts, barcodes, features = (_in_folder if is_text else _in_hdf5)(path, cutting)
    if counts.shape != (found := (len(barcodes), len(features["var_names"]))):
        raise ValueError(
            "Expected {:,} barcodes and {:,} features, as the matrix has, but ".format(
                *counts.shape
            )
            + "{} has {:,} and {:,}.".format(path, *found)
        )
    features["var_names"] = _unique(features["var_names"])
    counts = counts.with_row_attrs(obs_names=barcodes).with_col_attrs(**features)
    if gex_only and (kinds := set(features.get("feature_types", [_GENES]))) != {_GENES}:
        if _GENES not in kinds:
            raise ValueError(f"{path} has no genes, only {sorted(kinds)}. Pass gex_only=False.")
        counts = counts[:, counts.col_attrs["feature_types"] == _GENES]
    to_floats = Step(Effect.VALUES, chunk_converted, {"dtype": FLOAT32})
    return counts._on_entries(to_floats)  # type: ignore[no-any-return]


def _in_folder(path: Path, cutting: Any) -> _Counts:
    matrix = _one_of(path, "*matrix.mtx*") if path.is_dir() else path
    prefix = glob.escape(matrix.name.rpartition("matrix.mtx")[0])
    barcodes = _fields(_one_of(matrix.parent, f"{prefix}barcodes.tsv*"), 1)
    features = _fields(_one_of(matrix.parent, f"{prefix}features.tsv*", f"{prefix}genes.tsv*"), 3)
    # A single column has only names.
    names = _TEXT_FIELDS[1:2] if len(features) == 1 else _TEXT_FIELDS
    counts = read_mtx(matrix, transpose=True, **cutting)
    return counts, barcodes[0], dict(zip(names, features, strict=False))


def _one_of(folder: Path, *patterns: str) -> Path:
    """Return the one file that matches. Beside its compressed copy, a plain one is taken."""
    found = sorted(path for pattern in patterns for path in folder.glob(pattern))
    found = [path for path in found if path.with_suffix("") not in found and path.name[0] != "."]
    if len(found) != 1:
        raise (ValueError if found else FileNotFoundError)(
            f"Expected one file like {' or '.join(patterns)} in {folder}, got "
            f"{[path.name for path in found]!r:.300}. Give the path of one sample's matrix."
        )
    return found[0]


def _fields(path: Path, most: int) -> list[list[str]]:
    """Return up to `most` columns of text between tabs."""
    file, lines = TextFile.at(path), list[list[str]]()
    for line in file.lines():
        lines.append([field.strip(' "') for field in file.text(line).rstrip().split("\t")][:most])
        if len(lines[-1]) != len(lines[0]):
            raise file.error(line, f"expected {len(lines[0])} fields between tabs, like the first.")
    return [list(column) for column in zip(*lines, strict=True)] or [[]]


def _in_hdf5(path: Path, cutting: Any) -> _Counts:
    with Source.of(path, "").open() as root:
        groups = [
            name for name, node in root.items() if "barcodes" in getattr(node, "keys", list)()
        ]
        if len(groups) != 1:
            raise ValueError(
                f"expected one matrix from Cell Ranger, got the keys {list(root)!r:.200}. For "
                "AnnData, use read_anndata."
            )
        node = root[groups[0]]
        width, height = checked_shape(node["shape"][:].tolist())
        splits, dtype = indptr_of(node, height), checked_sparse_dtype(node["data"].dtype)
        barcodes = node["barcodes"].asstr("utf-8")[:].tolist()
        features = {
            name: node[key].asstr("utf-8")[:].tolist()
            for key, name in _HDF5_FIELDS.items()
            if key in node
        }
    schema = Schema(np.dtype(dtype), 1, (), columns=width)
    return (
        rows_of("read-10x", Source.of(path, groups[0]), schema, splits, cutting),
        barcodes,
        features,
    )


def _unique(names: Sequence[str]) -> list[str]:
    """Give a number to each later use of a name, as AnnData's ``var_names_make_unique`` does."""
    taken, counters, result = set(names), dict[str, Iterator[int]](), []
    for name in names:
        if name in counters:
            numbered = (f"{name}-{number}" for number in counters[name])
            result.append(next(new for new in numbered if new not in taken))
            taken.add(result[-1])
        else:
            counters[name] = itertools.count(1)
            result.append(name)
    return result
