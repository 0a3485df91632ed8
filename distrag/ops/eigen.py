"""The leading eigenvectors of a matrix whose every product costs a pass over the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]

_SPARE_VECTORS = 10
_BLOCKS_IN_THE_BASIS = 8
_ROUNDING = 1e-12  # relative to the largest eigenvalue


class Eigenpairs(NamedTuple):
    """Values, largest first, and their vectors as columns."""

    values: _Floats
    vectors: _Floats
    products: int
    has_converged: bool


def basis_width(size: int, count: int) -> int:
    """Return the most vectors that `leading_eigenpairs` keeps. It keeps their images too."""
    return min(size, _BLOCKS_IN_THE_BASIS * (count + _SPARE_VECTORS))


def leading_eigenpairs(
    times: Callable[[_Floats], _Floats],
    size: int,
    count: int,
    *,
    tolerance: float,
    most_products: int,
    rng: np.random.Generator,
) -> Eigenpairs:
    """Run block Lanczos, with thick restarts, on a positive semi-definite matrix.

    It needs far fewer products than ARPACK, which asks for one vector at a time. A pair is done
    when its residual is below `tolerance` times its value.
    """
    most = basis_width(size, count)
    width = size if most == size else count + _SPARE_VECTORS  # a small matrix is taken whole
    basis = images = np.empty((size, 0))
    block = np.linalg.qr(rng.standard_normal((size, width))).Q
    products = 0
    while True:
        basis, images = np.hstack([basis, block]), np.hstack([images, times(block)])
        products += 1
        values, mixes = (part[..., ::-1] for part in np.linalg.eigh(basis.T @ images))
        vectors = basis @ mixes[:, :width]
        residuals = images @ mixes[:, :width] - vectors * values[:width]
        errors = np.linalg.norm(residuals, axis=0)
        is_open = errors > tolerance * abs(values[:width]) + _ROUNDING * abs(values[0])
        has_converged = width == size or not is_open[:count].any()
        if has_converged or products == most_products:
            return Eigenpairs(values[:count], vectors[:, :count], products, has_converged)
        if basis.shape[1] + width > most:
            basis, images = basis @ mixes[:, : most // 2], images @ mixes[:, : most // 2]
        block = residuals[:, is_open]
        for _ in range(2):  # once is not enough where the residuals are nearly dependent
            block = np.linalg.qr(block - basis @ (basis.T @ block)).Q
