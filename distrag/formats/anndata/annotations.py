"""Check and convert what goes into AnnData's ``obsm``, ``obsp`` and ``uns``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dask
from scipy.sparse import csr_matrix

from distrag.arrays import CSR
from distrag.arrays.core.attrs.keys import require_same_keys
from distrag.arrays.core.attrs.pandas_input import KEY_NAMES, require_same_order
from distrag.arrays.core.chunk import attrs_only, checked_values
from distrag.arrays.core.validation import is_scipy_sparse
from distrag.arrays.methods.backend import Backend
from distrag.device import to_host

_GRAPH = "distances", "connectivities"


def annotations_of(matrix: Any, obsm: Mapping[str, Any], obsp: Mapping[str, Any]) -> dict[str, Any]:
    """Return the groups that have entries, with those as NumPy's and SciPy's arrays."""
    groups: dict[str, Any] = {}
    for group, entries in ("obsm", obsm), ("obsp", obsp):
        for name, given in entries.items():
            require_plain_name(name, group)
            rows, array = matrix._count_rows(), _on_host(given, matrix)
            expected = (rows, rows) if group == "obsp" else (rows, *(array.shape[1:] or [1]))
            if array.shape != expected:
                raise ValueError(
                    f"Expected {group}[{name!r}] of the shape {expected}, got {array.shape}."
                )
            groups.setdefault(group, {})[name] = array
    if set(_GRAPH) <= obsp.keys():  # scanpy finds a graph through this entry.
        others = int(csr_matrix(groups["obsp"]["distances"]).getnnz(axis=1).max(initial=0))
        params = {"method": "umap", "n_neighbors": others + 1}
        groups["uns"] = {"neighbors": {**{f"{key}_key": key for key in _GRAPH}, "params": params}}
    if base := matrix.metadata.get("log_base"):
        groups.setdefault("uns", {})["log1p"] = {"base": base}
    return groups


def require_plain_name(name: Any, what: str) -> None:
    """Raise ValueError for a name that is no plain key in HDF5 or Zarr."""
    if not isinstance(name, str) or "/" in name or name in ("", ".", "..", "_index"):
        raise ValueError(f"Expected {what} whose names AnnData can hold, got {name!r}.")


def _on_host(given: Any, matrix: Any) -> Any:
    """Compute an entry. Raise if it has the keys of other rows than the matrix's."""
    require_same_order(given, matrix.row_attrs)
    if isinstance(given, Backend):
        names = [name for name in KEY_NAMES if name in given.row_attrs and name in matrix.row_attrs]
        sides = ({name: side.row_attrs[name] for name in names} for side in (matrix, given))
        if names and given._count_rows() == (rows := matrix._count_rows()):
            require_same_keys([attrs_only(keys, rows) for keys in sides])
    value = given.compute() if dask.is_dask_collection(given) else given
    value = CSR.from_scipy(value, copy=False) if is_scipy_sparse(value) else value
    return (
        csr_matrix(value.to_scipy()) if isinstance(value, CSR) else to_host(checked_values(value))
    )
