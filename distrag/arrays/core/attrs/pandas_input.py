"""Accept pandas objects as attributes, masks and operands, without importing pandas.

distrag pairs rows by position, whereas pandas pairs them by index label. A Series whose index lists
the rows' keys in another order would therefore be paired wrongly, and the checks here refuse it.

The argument `of` is ``"row"`` or ``"column"``, whichever the attributes describe.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

ATTRS_NAMES = {"row": "row_attrs", "column": "col_attrs"}
# The attribute that an unnamed index becomes. read_anndata uses the same names.
_INDEX_NAMES = {"row": "obs_names", "column": "var_names"}
KEY_NAMES = ("key", *_INDEX_NAMES.values())
"""The attributes that identify rows: distrag's "key", and AnnData's names of cells and genes."""


def is_pandas(value: object, *classes: str) -> bool:
    """Return whether `value` is of a named pandas class: by default, Series or DataFrame."""
    if not hasattr(value, "isna") or (pandas := sys.modules.get("pandas")) is None:
        return False
    # A class may be missing while another thread is still importing pandas.
    names = classes or ("Series", "DataFrame")
    return any(isinstance(value, getattr(pandas, name, ())) for name in names)


def is_column(value: object) -> bool:
    """Return whether `value` is a pandas Series, Index or extension array, such as Categorical."""
    array_type = getattr(sys.modules.get("pandas.api.extensions"), "ExtensionArray", ())
    return is_pandas(value, "Series", "Index") or isinstance(value, array_type)


def require_no_table(rows: object) -> None:
    """Raise a TypeError for a DataFrame, since its values cannot be told from its labels."""
    if is_pandas(rows, "DataFrame"):
        raise TypeError(
            "Expected rows of values, got a DataFrame, whose columns may also hold labels. If each "
            "row is a series, drop the columns that are not its values, and pass frame.to_numpy(); "
            "if each column is, frame.to_numpy().T; and if one column holds the series, pass that "
            "column. If the whole frame is one series, put it in a list."
        )


def columns_and_index(frame: Any, of: str) -> dict[str, Any]:
    """Return a DataFrame's columns by name, and the levels of its index that hold labels.

    An unnamed index is called ``obs_names`` for rows and ``var_names`` for columns. Unnamed levels
    of a MultiIndex are ``level_0`` and so on. Raise a ValueError if two different columns would
    share a name.
    """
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
    """Return a pandas column's values without the missing ones, and a mask of the missing ones.

    Categories are decoded, and times with a time zone are converted to UTC.
    """
    array = getattr(column, "array", column)
    is_missing = np.asarray(array.isna())
    present = array[~is_missing]
    if hasattr(present, "categories"):
        present = present.categories.array.take(present.codes)
    if getattr(present, "tz", None) is not None:
        present = present.tz_convert(None)  # to UTC
    return np.asarray(present), is_missing


def require_same_order(given: Any, attrs: Mapping[str, NDArray[Any]], of: str = "row") -> None:
    """Raise a ValueError if the index of a Series or DataFrame disagrees with `attrs`.

    Each level of the index that holds labels is checked by `_require_order_of`. Anything that is
    not a Series or DataFrame passes.
    """
    if is_pandas(given):
        for level in filter(_has_labels, _levels(given.index)):
            _require_order_of(level, attrs, of)


def require_one_order(attrs: Mapping[str, Any], of: str) -> None:
    """Raise a ValueError if Series in `attrs` have the same index labels in different orders."""
    indices = {name: attr.index for name, attr in attrs.items() if is_pandas(attr)}
    for name, index in indices.items():
        first, labels = next(iter(indices.items()))
        if not index.equals(labels) and index.isin(labels).all():
            raise ValueError(
                f"Expected the Series {name!r} in the order of {first!r}, since {of}s are paired "
                "by position, but their indices differ. Put both in one DataFrame to align them."
            )


def require_table_in_order(new: Mapping[str, Any], attrs: Mapping[str, NDArray[Any]]) -> None:
    """Raise a ValueError if new attributes include the rows' keys, but in another order.

    That happens with ``with_row_attrs(**frame)`` when the frame is sorted differently from the
    rows. `attrs` are the current attributes. Keys that are passed alone simply replace the old
    ones.
    """
    for name in KEY_NAMES:
        if len(new) > 1 and name in new and name in attrs:
            given, keys = (_as_strings(keys) for keys in (new[name], attrs[name]))
            if given != keys and sorted(given) == sorted(keys):
                raise ValueError(
                    f"Expected the column {name!r} in the rows' order, since rows are paired by "
                    f"position. Reorder a DataFrame with .set_index({name!r}).loc[x.row_attrs"
                    f"[{name!r}]]. To give the rows other keys, pass {name}= alone."
                )


def _require_order_of(labels: Any, attrs: Mapping[str, NDArray[Any]], of: str) -> None:
    """Raise if index labels occur in an attribute, but do not equal it position by position.

    The labels are compared with the attribute of their name. If there is none, labels that are not
    numbers are compared with the `KEY_NAMES` attributes or, without those, with all attributes.
    They pass if they equal any one of these.
    """
    if labels.name in attrs:
        names = [labels.name]
    elif labels.dtype.kind in "biuf":  # numbers may match an unrelated attribute by chance
        return
    else:
        names = [name for name in KEY_NAMES if name in attrs] or list(attrs)
    labels = labels.tz_convert(None) if getattr(labels, "tz", None) else labels
    # Convert to objects, so that pandas compares the values and not their dtypes.
    labels, index_type = labels.astype(object), sys.modules["pandas"].Index
    orders = {name: index_type(attrs[name]).astype(object) for name in names}
    if any(labels.equals(order) for order in orders.values()):
        return
    for name, order in orders.items():
        if labels.isin(order).any():
            attr = f"{ATTRS_NAMES[of]}[{name!r}]"
            raise ValueError(
                f"Expected a pandas index that equals {attr}, since {of}s are paired by position, "
                f"but its labels are in other places. Reorder it with .loc[x.{attr}], or pair by "
                "position with .to_numpy()."
            )


def _as_strings(values: Any) -> list[str]:
    return list(map(str, values if isinstance(values, list) else np.ravel(values)))


def _levels(index: Any) -> list[Any]:
    return [index.get_level_values(number) for number in range(index.nlevels)]


def _has_labels(index: Any) -> bool:
    """Return whether an index holds labels. Unnamed integers are taken for mere row numbers."""
    return isinstance(index.name, str) or (len(index) > 0 and index.dtype.kind not in "iu")
