"""Principal components of a sparse matrix, which is centred without being made dense."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Dense
from distrag.arrays.core.validation import at_least, real_number
from distrag.arrays.methods.sparse.backend import require_sparse
from distrag.arrays.steps import State
from distrag.arrays.steps.checks import on_device_of, require_room
from distrag.arrays.steps.sparse.products import TransposedProduct
from distrag.device import Array, namespace, to_host
from distrag.ops.eigen import Solver, basis_width

_ENOUGH_PASSES = 100
_SAFE_VARIANCES = 1e-200, 1e200  # whose products neither overflow nor underflow


@dataclass(frozen=True, eq=False, kw_only=True)
class PCA:
    """What `pca` found. The arrays are on the host, and are scikit-learn's of the same names."""

    components: NDArray[Any]
    """(components, columns). The largest entry of each is positive."""
    explained_variance: NDArray[Any]
    explained_variance_ratio: NDArray[Any]
    singular_values: NDArray[Any]
    mean: NDArray[Any]
    """Each column's mean, as float64 for any matrix."""
    passes: int
    """How often the matrix was read, after once for its mean and variance."""
    _matrix: Any = field(repr=False)

    @property
    def scores(self) -> Any:
        """The rows of the matrix in the components' coordinates; lazy, if the matrix is."""
        return self.transform(self._matrix)

    def transform(self, matrix: Any) -> Any:
        """Return the scores of any sparse matrix with the same columns."""
        require_sparse(matrix)
        if matrix.shape[1] != len(self.mean):
            raise ValueError(
                f"Expected the fitted matrix's {len(self.mean)} columns, got {matrix.shape[1]}."
            )
        mine, theirs = self._matrix._schema.col_attrs, matrix._schema.col_attrs
        mine.require_agreement(theirs, here="the fitted matrix", there="this one")
        axes = self.components.T.astype(np.float64)
        return _centred_product(matrix, self.mean, axes).astype(self.components.dtype)


def pca(
    matrix: Any,
    n_components: int,
    *,
    tol: float = 1e-6,
    max_passes: int = _ENOUGH_PASSES,
    seed: int | None = 0,
) -> PCA:
    """Find the leading principal components of a `CSR` or a `CSRCollection`, now.

    Each pass reads the matrix once, so store or persist one that is costly to make. The work is in
    float64. The results, but for the mean, are float32 for a float32 matrix, and else float64.

    Parameters
    ----------
    matrix
        Has a row for each sample.
    n_components
        At most the number of rows, and of columns.
    tol
        A component v with the variance s is done when the covariance takes it to ``s * v``, within
        `tol` times the last component's variance, or as nearly as rounding allows.
    max_passes
        Components that are not done after so many are an error. A limit below the default asks for
        an approximation, which is then returned as it is, with a warning.
    seed
        For the starting vectors.

    Examples
    --------
    >>> from distrag import CSR
    >>> found = pca(CSR.from_dense([[0, 0], [3, 4], [6, 8]]), 1)
    >>> found.components.round(6).tolist(), found.explained_variance.round(6).tolist()
    ([[0.6, 0.8]], [25.0])
    """
    require_sparse(matrix)
    count, most = at_least(1, n_components, "n_components"), at_least(1, max_passes, "max_passes")
    if not (tol := real_number(tol, "tol")) >= 0:
        raise ValueError(f"Expected tol to be 0 or more, got {tol!r}.")
    if matrix._is_lazy:
        matrix._plan.require_repeatable()
    matrix = matrix.tocsr()
    columns, wide = matrix.shape[1], np.dtype(np.float64)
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

    # Scaling by a power of two is exact.
    scaled, exponent = matrix, 0
    if matrix.dtype == wide and not _SAFE_VARIANCES[0] < variance.max() < _SAFE_VARIANCES[1]:
        exponent = math.frexp(float(abs(matrix).max()))[1]
        _, mean, variance = _moments(scaled := np.ldexp(matrix, -exponent))
    unit, scatter = float(variance.sum()) or 1.0, _Scatter()

    def times(vectors: NDArray[np.float64]) -> Any:
        product = scaled._finish(scaled._fold(scatter, mean, vectors), scatter.finish, False)
        return to_host(product.compute() if matrix._is_lazy else product) / ((rows - 1) * unit)

    scale = math.hypot(1, *(mean / math.sqrt(unit)))
    solver = Solver(times, columns, scale, tol, most, np.random.default_rng(seed))
    values, vectors = solver.leading(count)
    if not solver.has_converged:
        message = f"PCA had not reached tol={tol} after {most} passes. Raise tol or max_passes."
        if most >= _ENOUGH_PASSES:
            raise np.linalg.LinAlgError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    values, components = values.clip(0) * unit * variance.any(), vectors.T
    components = components * np.sign(components[range(count), abs(components).argmax(1), None])
    dtype = np.float32 if matrix.dtype == np.float32 else wide
    return PCA(
        components=np.ascontiguousarray(components, dtype),
        explained_variance=np.ldexp(values, 2 * exponent).astype(dtype),
        explained_variance_ratio=(values / unit).astype(dtype),
        singular_values=np.ldexp(np.sqrt(values * (rows - 1)), exponent).astype(dtype),
        mean=np.ldexp(mean, exponent),
        passes=solver.products,
        _matrix=matrix,
    )


class _Scatter(TransposedProduct):
    """The `Fold` that takes vectors through the centred matrix, and back through its transpose."""

    def start(self, chunk: Any, mean: Array, vectors: Array) -> State:  # type: ignore[override]
        scores = _centred_product(chunk, mean, vectors)
        (term,) = super().start(chunk, Dense(scores))
        return (term - on_device_of(chunk, mean)[:, None] * scores.sum(axis=0),)


def _moments(matrix: Any) -> tuple[int, NDArray[np.float64], NDArray[np.float64]]:
    """Return the number of rows, and each column's mean and variance, from one pass."""
    table = matrix._finish(matrix._fold(matrix._reduction("var", 0, False)), _as_table)
    sizes, mean, spreads = to_host(table.compute() if matrix._is_lazy else table)
    rows = int(sizes[0]) if len(sizes) else matrix._count_rows()
    return rows, mean, spreads / max(rows - 1, 1)


def _as_table(state: Any) -> Any:
    xp = namespace(state[0])
    return xp.concatenate(xp.broadcast_arrays(*state))


def _centred_product(matrix: Any, mean: NDArray[Any], vectors: NDArray[np.float64]) -> Any:
    scores, shift = matrix @ vectors, mean @ vectors
    return scores - namespace(scores).asarray(shift)
