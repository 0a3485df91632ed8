"""Convert attributes to the columns of ``obs`` and ``var``.

An attribute has no categories and no mask. So a column gets those from the one that it replaces.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs import text
from distrag.formats.extras import required
from distrag.formats.files import natural_order


def column_of(attr: NDArray[Any], old: Any = None) -> Any:
    """Return an attribute as a column, or None if that would lose something of the Series `old`."""
    if attr.dtype.kind in "Mm":
        attr = np.where(np.isnat(attr), "", attr.astype(str))
    if old is not None and old.dtype == "category" and not _is_plain(old.array):
        return _in_categories_of(old.array, attr)
    if old is not None and old.dtype.kind != "O" and hasattr(old.dtype, "numpy_dtype"):
        return _as_nullable(attr, old.array)
    if not text.is_text(attr):
        return attr
    is_empty_a_value = old is not None and old.isin([""]).any()
    if is_empty_a_value and old.isna().any():  # Both were read as empty text.
        return None
    return _as_categories(attr, is_empty_a_value | (attr != ""))  # as anndata stores text


def _as_categories(strings: NDArray[Any], is_present: Any) -> Any:
    pandas = required("pandas")
    categories = pandas.Index(natural_order(set(strings[is_present].tolist())), object)
    codes = categories.get_indexer(strings.astype(object))
    return pandas.Categorical.from_codes(np.where(is_present, codes, -1), categories)


def _is_plain(column: Any) -> bool:
    """Tell whether a Categorical is just what its values give as text."""
    used = column.remove_unused_categories().categories
    names = natural_order(name for name in used if isinstance(name, str) and name)
    return not column.ordered and list(column.categories) in (names, sorted(names))


def _in_categories_of(old: Any, attr: NDArray[Any]) -> Any:
    """Return an attribute with the categories of `old`, or None if they do not fit."""
    pandas, categories = required("pandas"), old.categories
    if categories.dtype.kind == "O":  # By default, anndata refuses pandas' own type for text.
        categories = categories.astype(object)
    known = {value: code for code, value in enumerate(categories.tolist())}
    if "" in known and old.isna().any():  # Both were read as empty text.
        return None
    positions, values = pandas.factorize(attr)  # NaN is at -1
    codes = list(map(({"": -1} | known).get, values.tolist()))
    if None in codes:
        return None
    return pandas.Categorical.from_codes(np.array([*codes, -1])[positions], categories, old.ordered)


def _as_nullable(attr: NDArray[Any], old: Any) -> Any:
    """Return an attribute as integers or booleans of the type of `old`, or None if it is others."""
    if attr.dtype.kind not in "biuf":
        return None
    is_missing = np.isnan(attr)
    with np.errstate(invalid="ignore"):
        values = np.where(is_missing, False, attr).astype(old.dtype.numpy_dtype)
    return type(old)(values, is_missing) if (is_missing | (values == attr)).all() else None
