"""Principal component analysis. A sparse matrix is centred and scaled without being made dense."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack, overload

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.validation import at_least, not_negative, positive
from distrag.arrays.methods.backend import DenseT, TotalT
from distrag.arrays.methods.sparse import SparseMethods
from distrag.arrays.steps import Effect
from distrag.arrays.steps.checks import require_room
from distrag.device import Array, Device, to_host
from distrag.graph import DenseCollection
from distrag.graph.plans.results import host_arrays
from distrag.ops import covariance
from distrag.ops.covariance import Floats, Scaling
from distrag.ops.dense_rows import like_given, with_backend
from distrag.ops.eigen import ROUNDING, Solver, basis_width

_DEFAULT_MAX_PASSES = 100
_TIE = 1e-9
_SAFE_VARIANCES = 1e-200, 1e200  # in this range, products neither overflow nor underflow
_FEW_COLUMNS, _MAX_GRAM_COLUMNS = 512, 4096
_MIN_GRAM_DENSITY = 0.01  # Below it, many sparse products take less arithmetic than one dense one.

_OtherDenseT = TypeVar("_OtherDenseT")


class _Options(TypedDict, total=False):
    center: bool
    scale: bool
    max_value: float | None
    tol: float
    max_passes: int
    seed: int | None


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
    scale: NDArray[Any] | None
    """With ``scale=True``, the deviation by which each column is divided."""
    passes: int
    """The number of passes over the matrix, not counting the one for its mean and variance."""
    _matrix: Any = field(repr=False)
    _scaling: Scaling | None = field(repr=False)
    _origin: Floats = field(repr=False)
    """What is subtracted from the rows, once they are scaled."""

    @property
    def scores(self) -> DenseT:
        """The fitted matrix's rows, projected on the components. They are lazy if the matrix is."""
        return self.transform(self._matrix)

    @overload
    def transform(self, matrix: SparseMethods[_OtherDenseT, TotalT]) -> _OtherDenseT | TotalT: ...
    @overload
    def transform(self, matrix: DenseCollection | da.Array) -> DenseCollection: ...
    @overload
    def transform(self, matrix: NDArray[Any]) -> NDArray[Any]: ...
    def transform(self, matrix: Any) -> Any:
        """Centre, scale and project the rows of a matrix with the same columns likewise."""
        rows = _checked_matrix(matrix)
        if rows.shape[-1] != len(self.mean):
            raise ValueError(
                f"Expected the fitted matrix's {len(self.mean)} columns, got {rows.shape[-1]}."
            )
        fitted, given = _checked_matrix(self._matrix)._schema.col_attrs, rows._schema.col_attrs
        fitted.require_agreement(given, here="the fitted matrix", there="this one")
        rows = rows._apply(Effect.VALUES, self._scaling) if self._scaling else rows
        axes = self.components.T.astype(np.float64)
        scores = rows._apply(Effect.ROWWISE, covariance.projected, self._origin, axes)
        return like_given(scores.astype(self.components.dtype), matrix)


@overload
def pca(
    matrix: SparseMethods[DenseT, Any], n_components: int, **options: Unpack[_Options]
) -> PCA[DenseT]: ...
@overload
def pca(
    matrix: DenseCollection | da.Array, n_components: int, **options: Unpack[_Options]
) -> PCA[DenseCollection]: ...
@overload
def pca(
    matrix: NDArray[Any], n_components: int, **options: Unpack[_Options]
) -> PCA[NDArray[Any]]: ...
def pca(
    matrix: Any,
    n_components: int,
    *,
    center: bool = True,
    scale: bool = False,
    max_value: float | None = None,
    tol: float = 1e-6,
    max_passes: int = _DEFAULT_MAX_PASSES,
    seed: int | None = 0,
) -> PCA[Any]:
    """Find the leading principal components of a sparse or dense matrix. This is not lazy.

    Each pass reads the matrix once, so store or persist a collection that is costly to compute. The
    arithmetic is in float64. The results are float32 for a float32 matrix, and else float64, except
    that the mean is always float64.

    Parameters
    ----------
    matrix
        The samples, one in each row.
    n_components
        How many components to find. It may not exceed the number of rows or of columns.
    center
        Whether each column's mean is subtracted. If not, this is scikit-learn's ``TruncatedSVD``,
        as for latent semantic analysis.
    scale, max_value
        Whether each column is divided by its deviation (``ddof=1``), and the size at which the
        values are then clipped, as in scanpy's ``scale``.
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
    count = at_least(1, n_components, "n_components")
    max_passes = at_least(1, max_passes, "max_passes")
    tol = not_negative(tol, "tol")
    if max_value is not None and not scale:
        raise ValueError("Expected max_value only with scale=True.")
    limit = math.inf if max_value is None else positive(max_value, "max_value", "deviations")
    if (given := _checked_matrix(matrix))._is_lazy:
        given._plan.provenance.require_repeatable()
    require_room(
        (2, given.shape[-1], basis_width(given.shape[-1], count)), np.dtype(float), "cpu", "A basis"
    )
    source, exponent = _measured(given, count)
    mean, scaling = np.ldexp(source.mean, exponent), None
    if scale:
        varies = _varies(source)
        deviation = np.where(varies, np.ldexp(np.sqrt(source.variance), exponent), 1)
        scaling = Scaling(mean * center, deviation, (-limit if center else -math.inf, limit))
        scaled_mean = mean * (not center) / deviation - scaling.of_zero
        scaled = given._apply(Effect.VALUES, scaling)
        source, exponent = _Source(scaled, source.rows, scaled_mean, varies.astype(float)), 0

    found = _by_gram(source, count, center, tol) if _suits_gram(given, source.rows) else None
    if found is None:
        if max_value is not None:  # Clipping has changed the means and the variances.
            source = _Source(source.matrix, *covariance.moments(source.matrix))
        found = _by_lanczos(source, count, center, tol, max_passes, seed)
    source, squares, vectors, passes = found
    # An eigenvector's sign is arbitrary. As scikit-learn does, make its largest entry positive.
    # Of entries that only rounding tells apart, take the first.
    largest = (abs(vectors) >= (1 - _TIE) * abs(vectors).max(axis=0)).argmax(axis=0)
    components = (vectors * np.sign(vectors[largest, range(count)])).T
    rows, total = source.rows, source.variance.sum()
    variances = squares / (rows - 1)
    if not center:  # As in TruncatedSVD, these are the scores' own variances, with ddof=0.
        variances = (squares / rows - (components @ source.mean) ** 2).clip(0)
        total *= (rows - 1) / rows
    dtype = np.float32 if given.dtype == np.float32 else np.float64
    return PCA(
        components=np.ascontiguousarray(components, dtype),
        explained_variance=np.ldexp(variances, 2 * exponent).astype(dtype),
        explained_variance_ratio=(variances / (total or math.inf)).astype(dtype),
        singular_values=np.ldexp(np.sqrt(squares), exponent).astype(dtype),
        mean=mean,
        scale=scaling.deviation if scaling else None,
        passes=passes,
        _matrix=given if given._is_sparse else matrix,
        _scaling=scaling,
        _origin=np.ldexp(source.mean, exponent) * center,
    )


class _Source(NamedTuple):
    """A matrix, with its number of rows and each column's mean and variance."""

    matrix: Any
    rows: int
    mean: Floats
    variance: Floats


class _Found(NamedTuple):
    """The leading singular vectors, as columns, and the squares of the singular values."""

    source: _Source
    squares: Floats
    vectors: Floats
    passes: int


def _checked_matrix(given: Any) -> Any:
    if (matrix := with_backend(given))._is_sparse:
        return matrix.tocsr()
    is_other_shape = matrix is given and (given._schema.ragged_axes or given.ndim != 2)
    if is_other_shape or matrix.dtype.kind == "c":
        raise TypeError(
            f"Expected a real matrix, got rows of {matrix._schema.describe_row()}. For the frames "
            "of ragged rows, pass x.remove_axis(0)."
        )
    return matrix


def _measured(matrix: Any, count: int) -> tuple[_Source, int]:
    """Check a matrix in one pass. Extreme values are divided by 2 to the returned exponent."""
    source, columns = _Source(matrix, *covariance.moments(matrix)), matrix.shape[-1]
    if source.rows < 2 or count > min(source.rows, columns):
        raise ValueError(
            f"Expected two or more rows, and n_components of at most the rows and the columns, got "
            f"{count} for the shape {source.rows, columns}."
        )
    if not (is_finite := np.isfinite(source.variance)).all():
        raise ValueError(
            f"Expected finite values, but column {is_finite.argmin()} has NaN, an infinity or "
            "values whose squares overflow."
        )
    if (
        matrix.dtype != np.float64
        or _SAFE_VARIANCES[0] < source.variance.max() < _SAFE_VARIANCES[1]
    ):
        return source, 0
    exponent = math.frexp(float(abs(matrix).max()))[1]
    scaled = np.ldexp(matrix, -exponent)
    return _Source(scaled, *covariance.moments(scaled)), exponent


def _varies(source: _Source) -> NDArray[np.bool_]:
    """Tell which columns are not constant."""
    matrix, rows, mean, variance = source
    # The mean of a sparse column is rounded, so a constant one can have a tiny variance.
    is_in_doubt = (variance > 0) & (np.sqrt(variance) < rows * ROUNDING * abs(mean))
    if not (matrix._is_sparse and is_in_doubt.any()):
        return variance > 0
    low, high = host_arrays(matrix.min(axis=0), matrix.max(axis=0))
    return np.asarray(low < high)


def _suits_gram(matrix: Any, rows: int) -> bool:
    columns = matrix.shape[-1]
    entries = matrix._mean_length if matrix._is_sparse else columns
    is_narrow = columns <= min(_MAX_GRAM_COLUMNS, max(rows, _FEW_COLUMNS))
    return bool(is_narrow and entries >= _MIN_GRAM_DENSITY * columns)


def _by_gram(source: _Source, count: int, center: bool, tol: float) -> _Found | None:
    """Decompose the Gram matrix, from one pass. Return None if its rounding would exceed `tol`.

    The source's mean need only be near the true one, which that pass finds.
    """
    from scipy.linalg import eigh  # slow to import

    origin, columns = source.mean * center, len(source.mean)
    gram, sums = covariance.gram(source.matrix, origin)
    shift = sums / source.rows
    variance = (np.diag(gram) - sums * shift).clip(0) / (source.rows - 1)
    if center:
        gram -= np.outer(sums, shift)
    values, vectors = eigh(gram, subset_by_index=(columns - count, columns - 1))
    if not ROUNDING * values[-1] < tol * values[0]:
        return None
    exact = source._replace(mean=origin + shift, variance=variance)
    return _Found(exact, values[::-1], vectors[:, ::-1], 1)


def _by_lanczos(
    source: _Source, count: int, center: bool, tol: float, max_passes: int, seed: int | None
) -> _Found:
    """Find the components from products with the matrix, each of which takes a pass."""
    matrix, rows, mean, variance = source
    origin = mean * center
    trace = float((rows - 1) * variance.sum() + rows * ((mean - origin) ** 2).sum())

    scale = math.hypot(1, *(origin / math.sqrt(trace / (rows - 1) or 1)))

    def solve(matrix: Any, device: Device) -> tuple[Floats, Floats, int, bool]:
        def times(vectors: Array) -> Array:
            return covariance.scatter_times(matrix, origin, vectors) / (trace or rows - 1)

        rng = np.random.default_rng(seed)
        solver = Solver(times, len(origin), scale, tol, max_passes, rng, device)
        values, vectors = solver.leading(count)
        return to_host(values), to_host(vectors), solver.products, solver.has_converged

    basis_bytes = 2 * origin.nbytes * basis_width(len(origin), count)
    values, vectors, passes, has_converged = covariance.iterate(solve, matrix, basis_bytes)
    if not has_converged:
        message = f"PCA had not reached {tol=} after {max_passes} passes. Raise tol or max_passes."
        if max_passes >= _DEFAULT_MAX_PASSES:
            raise np.linalg.LinAlgError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return _Found(source, values.clip(0) * trace, vectors, passes)
