"""NumPy's functions on ragged rows and sparse matrices.

Left to itself, NumPy would treat them as lists of rows, or swallow the error of converting them:
``np.array_equal(x, x)`` would be False. So each function either gives its result, lazily for a
collection, or an error that names what to call instead.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distrag.arrays.core.chunk import Dense
from distrag.arrays.core.schema import describe_shape
from distrag.arrays.core.validation import checked_axis
from distrag.arrays.methods.backend import Backend
from distrag.arrays.steps import Effect, arithmetic, indexing

# NumPy's own code for these only reads attributes, indexes, or calls ufuncs and methods.
_THROUGH_METHODS = {
    *("sum", "mean", "var", "std", "min", "amin", "max", "amax", "any", "all", "argmin", "argmax"),
    *("clip", "fix", "flip", "isposinf", "isneginf", "shape", "ndim"),
    *("iscomplexobj", "isrealobj", "result_type", "can_cast", "common_type"),
}

_WITHOUT_NAN = (
    "Drop the NaN first, as in x[~np.isnan(x)].mean(axis=1). With channels, "
    "x[~np.isnan(x).any(axis=-1)] drops each frame that has one."
)
_RAGGED_WAYS_OUT = {
    ("concatenate", "append", "vstack", "hstack"): "Use distrag's concatenate.",
    ("where",): "Use distrag's where to choose between values, or x[mask] to keep some.",
    ("stack",): "Use distrag's stack.",
    ("take",): "Use x.take(rows), or distrag.take(table, x) for a ragged index.",
    ("array_equal", "array_equiv"): "Use x.equals(y) in memory, or (x == y).all().",
    ("allclose", "isclose"): "Compare abs(x - y) with a tolerance.",
    ("nansum", "nanmean", "nanvar", "nanstd", "nanmin", "nanmax"): _WITHOUT_NAN,
    ("dot",): "Use x @ matrix.",
    ("diff",): "Use x[:, 1:] - x[:, :-1].",
    ("size",): "See len(x), x.lengths() and x.tot_size(axis).",
    ("count_nonzero",): "Use (x != 0).sum(axis).",
    ("expand_dims", "transpose", "unique"): "See the method of that name.",
}
_SPARSE_WAYS_OUT = {
    ("concatenate", "vstack"): "Use distrag's concatenate.",
    ("dot",): "Use the operator @.",
    ("count_nonzero", "norm", "take", "transpose"): "See the method of that name.",
}
NO_RAGGED_ARRAY = (
    "For a NumPy array, use to_padded(), the flat values of a Ragged, or a collection's "
    "to_dask_array(). To call a function on each row, loop over the rows or use map_partitions."
)
NO_SPARSE_ARRAY = "Use toarray(), or to_scipy() for a function that takes SciPy's matrices."


class NumPyFunctions(Backend):
    """NumPy's ``__array_function__`` protocol, for rows that make no NumPy array."""

    __slots__ = ()

    __pandas_priority__ = 5000  # above a DataFrame's, which then leaves operators to this class

    def __array_function__(
        self, function: Any, types: Any, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        name = function.__name__
        if name in _THROUGH_METHODS:
            return function._implementation(*args, **options)
        if own := (_FOR_SPARSE if self._is_sparse else _FOR_RAGGED).get(name):
            return own(*args, **options)
        if self._is_sparse:
            kind, ways_out, default = "a sparse matrix", _SPARSE_WAYS_OUT, NO_SPARSE_ARRAY
        else:
            kind, ways_out, default = "ragged rows", _RAGGED_WAYS_OUT, NO_RAGGED_ARRAY
        way_out = next((text for names, text in ways_out.items() if name in names), default)
        raise TypeError(f"{function.__module__}.{name} does not take {kind}. {way_out}")


def _on_values(x: Backend, name: str, **options: Any) -> Any:
    return x._apply(Effect.VALUES, arithmetic.call_numpy, name=name, **options)


def _round(a: Backend, decimals: int = 0, out: None = None) -> Any:
    if out is not None:
        raise TypeError("Expected out=None, since round makes a new array.")
    return _on_values(a, "round", decimals=decimals)


def _nan_to_num(
    x: Backend, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if not copy:
        raise ValueError("Expected copy=True, since no operation changes rows in place.")
    return _on_values(x, "nan_to_num", nan=nan, posinf=posinf, neginf=neginf)


def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return a.sort(_one_axis(axis, "sort"))


def _argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return a.argsort(_one_axis(axis, "argsort"))


def _cumsum(a: Any, axis: int | None = None) -> Any:
    return a.cumsum(_one_axis(axis, "cumsum"))


def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    """Pick by position along the innermost ragged axis, or along a dense one."""
    if not isinstance(arr, NumPyFunctions):
        raise TypeError("Expected ragged rows for a ragged index. See also distrag.take.")
    index: Any = indices if isinstance(indices, Backend) else Dense(indices)
    axis, depth = (
        checked_axis(_one_axis(axis, "take_along_axis"), len(arr.shape)),
        arr._schema.ragged_axes,
    )
    if index.dtype.kind not in "iu":
        raise IndexError(f"Expected integers in the indices, got {index.dtype}.")
    own, theirs = arr.shape, index.shape
    fits = len(own) == len(theirs) and all(
        theirs[at] == own[at] or (at > depth and theirs[at] == 1)
        for at in range(1, len(own))
        if at != axis
    )
    if axis < depth or not fits:
        raise IndexError(
            f"Expected an axis from {depth} on, and indices with the rows' other axes, got axis "
            f"{axis} and the shapes {describe_shape(own)} and {describe_shape(theirs)}. Give one "
            "position for each row an axis of size 1, as keepdims=True does."
        )
    return arr._apply(Effect.ROWWISE, indexing.take_along_axis, index, axis=axis)


def _one_axis(axis: int | None, name: str) -> int:
    if axis is None:
        raise ValueError(
            f"Expected an axis for np.{name}, such as axis=1 for each row, since NumPy would "
            "otherwise join all rows. For that, use the flat values."
        )
    return axis


_FOR_SPARSE: dict[str, Callable[..., Any]] = {
    "round": _round,
    "around": _round,
    "nan_to_num": _nan_to_num,
    "astype": lambda x, dtype: x.astype(dtype),
}
_FOR_RAGGED: dict[str, Callable[..., Any]] = {
    **_FOR_SPARSE,
    "sort": _sort,
    "argsort": _argsort,
    "cumsum": _cumsum,
    "take_along_axis": _take_along_axis,
}
