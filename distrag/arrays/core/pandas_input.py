"""Take pandas objects as attributes, masks and operands, without importing pandas.

distrag pairs rows by position, where pandas pairs them by label. So an index that names the rows
in another order is refused.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_INDEX_NAMES = {"row": "obs_names", "column": "var_names"}  # as read_anndata names them
KEY_NAMES = ("key", *_INDEX_NAMES.values())
"""The attributes that name rows: distrag's own, and AnnData's for cells and for genes."""


def is_pandas(value: object, *classes: str) -> bool:
    """Tell whether `value` is of one of pandas' classes, by default a Series or a DataFrame."""
    if not hasattr(value, "isna") or (pandas := sys.modules.get("pandas")) is None:
        return False
    # Another thread may be halfway through importing pandas.
    names = classes or ("Series", "DataFrame")
    return any(isinstance(value, getattr(pandas, name, ())) for name in names)


def is_column(value: object) -> bool:
    """Tell whether `value` is a Series, an Index, or an array of pandas such as a Categorical."""
    array_type = getattr(sys.modules.get("pandas.api.extensions"), "ExtensionArray", ())
    return is_pandas(value, "Series", "Index") or isinstance(value, array_type)


def require_no_table(rows: object) -> None:
    """Refuse a DataFrame as rows of values, since any of its columns may hold labels instead."""
    if is_pandas(rows, "DataFrame"):
        raise TypeError(
            "Expected rows of values, got a DataFrame, whose columns may also hold labels. If each "
            "row is a series, drop the columns that are not its values, and pass frame.to_numpy(); "
            "if each column is, frame.to_numpy().T; and if one column holds the series, pass that "
            "column. If the whole frame is one series, put it in a list."
        )


def columns_and_index(frame: Any, of: str) -> dict[str, Any]:
    """Return a DataFrame's columns, and each level of its index that is more than row numbers."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"Expected each column's name once, but {repeated!r} repeats. Rename one.")
    columns = {name: column.array for name, column in frame.items()}
    for number, level in enumerate(_levels(frame.index)):
        if not _has_labels(level):
            continue
        name = level.name
        if not isinstance(name, str):
            name = _INDEX_NAMES[of] if frame.index.nlevels == 1 else f"level_{number}"
        if name in columns and list(map(str, columns[name])) != list(map(str, level)):
            raise ValueError(
                f"Expected the column {name!r} to equal the index, which is kept under that name. "
                "Rename the index with rename_axis, or drop it with reset_index(drop=True)."
            )
        columns.setdefault(name, level)
    return columns


def present_and_missing(column: Any) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the values of a column that are not missing, and where the others are."""
    array = getattr(column, "array", column)
    is_missing = np.asarray(array.isna())
    present = array[~is_missing]
    if hasattr(present, "categories"):
        present = present.categories.array.take(present.codes)
    if getattr(present, "tz", None) is not None:
        present = present.tz_convert(None)  # to UTC
    return np.asarray(present), is_missing


def require_same_order(given: Any, attrs: Mapping[str, NDArray[Any]], of: str = "row") -> None:
    """Refuse a Series or a DataFrame whose index has an attribute's values in another order."""
    if is_pandas(given):
        for level in filter(_has_labels, _levels(given.index)):
            _require_order_of(level, attrs, of)


def require_one_order(attrs: Mapping[str, Any], of: str) -> None:
    """Refuse Series that have the same labels in different orders."""
    indices = {name: own.index for name, own in attrs.items() if is_pandas(own)}
    for name, index in indices.items():
        first, labels = next(iter(indices.items()))
        if not index.equals(labels) and index.isin(labels).all():
            raise ValueError(
                f"Expected the Series {name!r} in the order of {first!r}, since {of}s are paired "
                "by position, but their indices differ. Put both in one DataFrame to align them."
            )


def require_table_in_order(new: Mapping[str, Any], attrs: Mapping[str, NDArray[Any]]) -> None:
    """Refuse columns that come with the rows' own keys, but in another order."""
    for name in KEY_NAMES:
        if len(new) > 1 and name in new and name in attrs:
            given, keys = np.asarray(new[name]).astype(str), attrs[name].astype(str)
            if not np.array_equal(given, keys) and np.array_equal(np.sort(given), np.sort(keys)):
                raise ValueError(
                    f"Expected the column {name!r} in the rows' order, since rows are paired by "
                    f"position. Reorder a DataFrame with .set_index({name!r}).loc[x.row_attrs"
                    f"[{name!r}]]. To give the rows other keys, pass {name}= alone."
                )


def _require_order_of(labels: Any, attrs: Mapping[str, NDArray[Any]], of: str) -> None:
    if labels.name in attrs:
        names = [labels.name]
    elif labels.dtype.kind in "biuf":  # which may well occur in an unrelated attribute
        return
    else:
        names = [name for name in KEY_NAMES if name in attrs] or list(attrs)
    labels = labels.tz_convert(None) if getattr(labels, "tz", None) else labels
    # As objects, so that pandas compares the values and not their types.
    labels, index_type = labels.astype(object), sys.modules["pandas"].Index
    orders = {name: index_type(attrs[name]).astype(object) for name in names}
    if any(labels.equals(order) for order in orders.values()):
        return
    for name, order in orders.items():
        if labels.isin(order).any():
            attr = f"{of[:3]}_attrs[{name!r}]"
            raise ValueError(
                f"Expected a pandas index that equals {attr}, since {of}s are paired by position, "
                f"but its labels are in other places. Reorder it with .loc[x.{attr}], or pair by "
                "position with .to_numpy()."
            )


def _levels(index: Any) -> list[Any]:
    return [index.get_level_values(number) for number in range(index.nlevels)]


def _has_labels(index: Any) -> bool:
    """Tell an index that has a name, or holds more than integers, from row numbers."""
    return isinstance(index.name, str) or (len(index) > 0 and index.dtype.kind not in "iu")
