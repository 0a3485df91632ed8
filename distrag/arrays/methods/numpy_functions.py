"""NumPy's functions, such as ``np.sort(x)``, for ragged arrays and sparse matrices.

Without ``__array_function__``, NumPy would treat these as lists of rows, or hide the error from
converting them: ``np.array_equal(x, x)`` would be False. So each function either returns its
result, lazily for a collection, or raises an error that names what to call instead.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

from distrag.arrays.core.attrs.channel_names import NO_CHANNEL_NAMES
from distrag.arrays.core.chunk import Dense
from distrag.arrays.core.schema import describe_shape
from distrag.arrays.core.validation import checked_axis
from distrag.arrays.methods.backend import Backend
from distrag.arrays.steps import Effect, arithmetic, indexing

# NumPy's default implementations of these work here, since they only read attributes, index, or
# call ufuncs and methods.
_THROUGH_METHODS = {
    *("sum", "mean", "var", "std", "min", "amin", "max", "amax", "any", "all", "argmin", "argmax"),
    *("clip", "fix", "flip", "isposinf", "isneginf", "shape", "ndim"),
    *("iscomplexobj", "isrealobj", "result_type", "can_cast", "common_type"),
}


class NumPySupport(NamedTuple):
    """The NumPy functions that one kind of array supports, and the advice for all others."""

    subject: str
    """What error messages call this kind of array."""
    functions: Mapping[str, Callable[..., Any]]
    advice: Mapping[tuple[str, ...], str]
    """What to call instead of each of some unsupported functions."""
    default_advice: str


class NumPyFunctions(Backend):
    """NumPy's ``__array_function__`` protocol, for arrays that cannot become NumPy arrays."""

    __slots__ = ()

    __pandas_priority__ = 5000  # higher than a DataFrame's, so `frame * x` calls x's operator
    _numpy_support: ClassVar[NumPySupport]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        support = self._numpy_support
        raise TypeError(f"Cannot make a NumPy array of {support.subject}. {support.default_advice}")

    def __array_function__(
        self, function: Any, types: Any, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        name, support = function.__name__, self._numpy_support
        if name in _THROUGH_METHODS:
            return function._implementation(*args, **options)
        if name in support.functions:
            return support.functions[name](*args, **options)
        matches = (text for names, text in support.advice.items() if name in names)
        advice = next(matches, support.default_advice)
        raise TypeError(f"{function.__module__}.{name} does not take {support.subject}. {advice}")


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
    axis = checked_axis(_one_axis(axis, "take_along_axis"), len(arr.shape))
    depth = arr._schema.ragged_axes
    if index.dtype.kind not in "iu":
        raise IndexError(f"Expected integers in the indices, got {index.dtype}.")
    shape, given = arr.shape, index.shape
    fits = len(shape) == len(given) and all(
        given[at] == shape[at] or (at > depth and given[at] == 1)
        for at in range(1, len(shape))
        if at != axis
    )
    if axis < depth or not fits:
        raise IndexError(
            f"Expected an axis from {depth} on, and indices with the rows' other axes, got axis "
            f"{axis} and the shapes {describe_shape(shape)} and {describe_shape(given)}. For one "
            "position per row, give the indices an axis of size 1, as keepdims=True does."
        )
    rows: Any = arr
    if axis > depth:
        rows = rows.with_metadata(**NO_CHANNEL_NAMES)
    return rows._apply(Effect.ROWWISE, indexing.take_along_axis, index, axis=axis)


def _method(name: str, **fixed: Any) -> Callable[..., Any]:
    return lambda a, axis=None, **options: getattr(a, name)(axis, **options, **fixed)


def _one_axis(axis: int | None, name: str) -> int:
    """Return `axis`, but refuse None, for which NumPy would flatten the array."""
    if axis is None:
        raise ValueError(
            f"Expected an axis for np.{name}, such as axis=1 for each row, since NumPy would "
            "otherwise join all rows. For that, use the flat values."
        )
    return axis


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "round": _round,
    "around": _round,
    "nan_to_num": _nan_to_num,
    "astype": lambda x, dtype: x.astype(dtype),
}

RAGGED_SUPPORT = NumPySupport(
    subject="ragged rows",
    functions={
        **_ELEMENTWISE,
        "sort": _sort,
        "argsort": _argsort,
        "cumsum": _cumsum,
        "take_along_axis": _take_along_axis,
        "median": _method("median"),
        **{
            f"nan{name}": _method(name, skipna=True)
            for name in ("sum", "mean", "var", "std", "min", "max", "median")
        },
    },
    advice={
        ("concatenate", "append", "vstack", "hstack"): "Use distrag's concatenate.",
        ("where",): "Use distrag's where to choose between values, or x[mask] to keep some.",
        ("stack",): "Use distrag's stack.",
        ("take",): "Use x.take(rows), or distrag.take(table, x) for a ragged index.",
        ("array_equal", "array_equiv"): "Use x.equals(y) in memory, or (x == y).all().",
        ("allclose", "isclose"): "Compare abs(x - y) with a tolerance.",
        ("percentile", "quantile", "nanpercentile", "nanquantile"): "Use x.quantile(q, axis).",
        ("dot",): "Use x @ matrix.",
        ("diff",): "Use x[:, 1:] - x[:, :-1], or x.diff(), which keeps the lengths.",
        ("size",): "See len(x), x.lengths() and x.tot_size(axis).",
        ("count_nonzero",): "Use (x != 0).sum(axis).",
        ("expand_dims", "transpose", "unique"): "See the method of that name.",
    },
    default_advice="For a NumPy array, use to_padded(), the flat values of a Ragged, or a "
    "collection's to_dask_array(). To call a function on each row, loop over the rows or use "
    "map_partitions.",
)

SPARSE_SUPPORT = NumPySupport(
    subject="a sparse matrix",
    functions=_ELEMENTWISE,
    advice={
        ("concatenate", "vstack"): "Use distrag's concatenate.",
        ("dot",): "Use the operator @.",
        ("count_nonzero", "norm", "take", "transpose"): "See the method of that name.",
    },
    default_advice="Use toarray(), or to_scipy() for a function that takes SciPy's matrices.",
)
