"""The leading eigenvectors of a matrix whose every product costs a pass over the data."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]

_SPARE_VECTORS = 10
_BLOCKS_IN_THE_BASIS = 8
_ROUNDING = 16 * float(np.finfo(np.float64).eps)
_GAP = 1e-4  # values so far below the largest are found anew once its vector is out of the way


def basis_width(size: int, count: int) -> int:
    """Return the most vectors that a `Solver` keeps. It keeps their images too."""
    return min(size, _BLOCKS_IN_THE_BASIS * (count + _SPARE_VECTORS))


@dataclass
class Solver:
    """Block Lanczos, with thick restarts, for a positive semi-definite matrix.

    It needs far fewer products than ARPACK, which asks for one vector at a time.
    """

    times: Callable[[_Floats], _Floats]
    size: int
    scale: float
    """The matrix is B.T @ B, for a B whose products err by a rounding of this."""
    tolerance: float
    """For each residual, relative to the least value that is wanted."""
    most_products: int
    rng: np.random.Generator
    products: int = 0
    has_converged: bool = True

    def leading(self, count: int, known: _Floats | None = None) -> tuple[_Floats, _Floats]:
        """Return the largest values and their vectors, as columns, apart from `known` vectors."""
        known = np.empty((self.size, 0)) if known is None else known
        values, vectors = self._iterate(count, known)
        clear = int(np.sum(values > _GAP * values[0]))
        is_blurred = self._rounding(values[0]) > self.tolerance * values[-1]
        if not (is_blurred and clear < count and values[0] > (_ROUNDING * self.scale) ** 2):
            return values, vectors
        if self.products == self.most_products:
            self.has_converged = False
            return values, vectors
        smaller, others = self.leading(count - clear, np.hstack([known, vectors[:, :clear]]))
        return np.append(values[:clear], smaller), np.hstack([vectors[:, :clear], others])

    def _iterate(self, count: int, known: _Floats) -> tuple[_Floats, _Floats]:
        most = basis_width(free := self.size - known.shape[1], count)
        width = free if most == free else count + _SPARE_VECTORS  # a small matrix is taken whole
        basis = images = np.empty((self.size, 0))
        block = _orthonormal(self.rng.standard_normal((self.size, width)), known)
        while True:
            image, self.products = self.times(block), self.products + 1
            basis = np.hstack([basis, block])
            images = np.hstack([images, image - known @ (known.T @ image)])
            values, mixes = (part[..., ::-1] for part in np.linalg.eigh(basis.T @ images))
            vectors = basis @ mixes[:, :width]
            residuals = images @ mixes[:, :width] - vectors * values[:width]
            enough = max(self.tolerance * values[count - 1], self._rounding(values[0]))
            is_open = (np.linalg.norm(residuals, axis=0) > enough) & (width < free)
            if not is_open[:count].any() or self.products == self.most_products:
                self.has_converged = not is_open[:count].any()
                return values[:count], vectors[:, :count]
            if basis.shape[1] + width > most:
                basis, images = basis @ mixes[:, : most // 2], images @ mixes[:, : most // 2]
            block = _orthonormal(residuals[:, is_open], np.hstack([known, basis]))

    def _rounding(self, largest: float) -> float:
        """Return how small a residual can get."""
        size = math.sqrt(abs(largest)) + _ROUNDING * self.scale
        return _ROUNDING * size * (size + self.scale)


def _orthonormal(block: _Floats, others: _Floats) -> _Floats:
    for _ in range(3):  # once is not enough where the block nearly depends on the others
        block = np.linalg.qr(block - others @ (others.T @ block)).Q
    return block
