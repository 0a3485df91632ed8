"""Principal component analysis of a sparse matrix, which is centred without being made dense."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Dense
from distrag.arrays.core.validation import at_least, real_number
from distrag.arrays.methods.backend import DenseT, TotalT
from distrag.arrays.methods.sparse import SparseMethods
from distrag.arrays.methods.sparse.backend import require_sparse
from distrag.arrays.steps import Fold, State
from distrag.arrays.steps.checks import on_device_of, require_room
from distrag.arrays.steps.sparse.products import TransposedProduct
from distrag.device import Array, namespace, to_host
from distrag.graph import Collection
from distrag.ops.eigen import Solver, basis_width

_DEFAULT_MAX_PASSES = 100
_SAFE_VARIANCES = 1e-200, 1e200  # in this range, products neither overflow nor underflow

_OtherDenseT = TypeVar("_OtherDenseT")


@dataclass(frozen=True, eq=False, kw_only=True)
class PCA(Generic[DenseT]):
    """The result of `pca`.

    The arrays are in host memory. Each means what scikit-learn's attribute of the same name means.
    """

    components: NDArray[Any]
    """One row for each component. In each, the entry of the largest magnitude is positive."""
    explained_variance: NDArray[Any]
    explained_variance_ratio: NDArray[Any]
    singular_values: NDArray[Any]
    mean: NDArray[Any]
    """Each column's mean, as float64 for any matrix."""
    passes: int
    """How often the matrix was read, not counting the pass for its mean and variance."""
    _matrix: Any = field(repr=False)

    @property
    def scores(self) -> DenseT:
        """The fitted matrix's rows, projected on the components. They are lazy if the matrix is."""
        return self.transform(self._matrix)

    def transform(self, matrix: SparseMethods[_OtherDenseT, TotalT]) -> _OtherDenseT | TotalT:
        """Centre the rows of a sparse matrix with the same columns, and project them likewise."""
        require_sparse(matrix)
        if matrix.shape[1] != len(self.mean):
            raise ValueError(
                f"Expected the fitted matrix's {len(self.mean)} columns, got {matrix.shape[1]}."
            )
        fitted, given = self._matrix._schema.col_attrs, matrix._schema.col_attrs
        fitted.require_agreement(given, here="the fitted matrix", there="this one")
        axes = self.components.T.astype(np.float64)
        return _centred_product(matrix, self.mean, axes).astype(self.components.dtype)


def pca(
    matrix: SparseMethods[DenseT, Any],
    n_components: int,
    *,
    tol: float = 1e-6,
    max_passes: int = _DEFAULT_MAX_PASSES,
    seed: int | None = 0,
) -> PCA[DenseT]:
    """Find the leading principal components of a `CSR` or a `CSRCollection`. This is not lazy.

    Each pass reads the matrix once, so store or persist a collection that is costly to compute. The
    arithmetic is in float64. The results are float32 for a float32 matrix, and else float64, except
    that the mean is always float64.

    Parameters
    ----------
    matrix
        The samples, one in each row.
    n_components
        How many components to find. It may not exceed the number of rows or of columns.
    tol
        With the covariance matrix C, a component v with the variance s has converged when the norm
        of ``C @ v - s * v`` is at most `tol` times the last component's variance, or is as small as
        rounding allows.
    max_passes
        The most passes to make. If the components have not converged by then, ``LinAlgError`` is
        raised. With a limit below the default, the approximation is returned with a warning.
    seed
        The seed of the random starting vectors.

    Examples
    --------
    >>> from distrag import CSR
    >>> found = pca(CSR.from_dense([[0, 0], [3, 4], [6, 8]]), 1)
    >>> found.components.round(6).tolist(), found.explained_variance.round(6).tolist()
    ([[0.6, 0.8]], [25.0])
    """
    require_sparse(matrix)
    count = at_least(1, n_components, "n_components")
    max_passes = at_least(1, max_passes, "max_passes")
    if not (tol := real_number(tol, "tol")) >= 0:
        raise ValueError(f"Expected tol to be 0 or more, got {tol!r}.")
    if isinstance(matrix, Collection):
        matrix._plan.provenance.require_repeatable()
    matrix = matrix.tocsr()
    columns, wide = matrix._width, np.dtype(np.float64)
    require_room((2, columns, basis_width(columns, count)), wide, "cpu", "A basis")
    rows, mean, variance = _moments(matrix)
    if rows < 2 or count > min(rows, columns):
        raise ValueError(
            f"Expected two or more rows, and n_components of at most the rows and the columns, got "
            f"{count} for the shape {rows, columns}."
        )
    if not np.isfinite(variance).all():
        raise ValueError(
            f"Expected finite values, but column {np.isfinite(variance).argmin()} has NaN, an "
            "infinity or values whose squares overflow."
        )

    # Rescale extreme values by a power of two, which is exact, and undo that in the results.
    scaled, exponent = matrix, 0
    if matrix.dtype == wide and not _SAFE_VARIANCES[0] < variance.max() < _SAFE_VARIANCES[1]:
        exponent = math.frexp(float(abs(matrix).max()))[1]
        scaled = matrix._call(np.ldexp, [matrix, -exponent])
        _, mean, variance = _moments(scaled)
    total_variance, scatter = float(variance.sum()) or 1.0, _Scatter()

    def times(vectors: NDArray[np.float64]) -> Any:
        """Multiply by the covariance matrix, scaled to a trace of 1."""
        product = _fold_now(scaled, scatter, [mean, vectors], scatter.finish, False)
        return product / ((rows - 1) * total_variance)

    scale = math.hypot(1, *(mean / math.sqrt(total_variance)))
    solver = Solver(times, columns, scale, tol, max_passes, np.random.default_rng(seed))
    values, vectors = solver.leading(count)
    if not solver.has_converged:
        message = f"PCA had not reached {tol=} after {max_passes} passes. Raise tol or max_passes."
        if max_passes >= _DEFAULT_MAX_PASSES:
            raise np.linalg.LinAlgError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    values = values.clip(0) * total_variance if variance.any() else np.zeros_like(values)
    # An eigenvector's sign is arbitrary. As scikit-learn does, make its largest entry positive.
    components = (vectors * np.sign(vectors[abs(vectors).argmax(axis=0), range(count)])).T
    dtype = np.float32 if matrix.dtype == np.float32 else wide
    return PCA(
        components=np.ascontiguousarray(components, dtype),
        explained_variance=np.ldexp(values, 2 * exponent).astype(dtype),
        explained_variance_ratio=(values / total_variance).astype(dtype),
        singular_values=np.ldexp(np.sqrt(values * (rows - 1)), exponent).astype(dtype),
        mean=np.ldexp(mean, exponent),
        passes=solver.products,
        _matrix=matrix,
    )


class _Scatter(TransposedProduct):
    """The `Fold` that computes ``X.T @ X @ vectors``, where X is the matrix minus its `mean`."""

    def start(self, chunk: Any, mean: Array, vectors: Array) -> State:  # type: ignore[override]
        scores = _centred_product(chunk, mean, vectors)
        (term,) = super().start(chunk, Dense(scores))
        return (term - on_device_of(chunk, mean)[:, None] * scores.sum(axis=0),)


def _moments(matrix: Any) -> tuple[int, NDArray[np.float64], NDArray[np.float64]]:
    """Return the number of rows, and each column's mean and variance, from one pass."""
    sizes, mean, squares = _fold_now(matrix, matrix._reduction("var", 0, False), [], _as_table)
    rows = int(sizes[0]) if len(sizes) else matrix._count_rows()
    return rows, mean, squares / max(rows - 1, 1)


def _fold_now(matrix: Any, fold: Fold, operands: list[Any], *finish: Any) -> Any:
    """Reduce all rows, and return the result in host memory. `finish` is a function and options."""
    result = matrix._finish(matrix._fold(fold, *operands), *finish)
    return to_host(result.compute() if matrix._is_lazy else result)


def _as_table(state: Any) -> Any:
    """Stack the state of a variance into three rows: counts, means and squared deviations."""
    xp = namespace(state[0])
    return xp.concatenate(xp.broadcast_arrays(*state))


def _centred_product(matrix: Any, mean: NDArray[Any], vectors: NDArray[np.float64]) -> Any:
    """Return ``(matrix - mean) @ vectors``, without forming the dense difference."""
    scores, shift = matrix @ vectors, mean @ vectors
    return scores - namespace(scores).asarray(shift)
