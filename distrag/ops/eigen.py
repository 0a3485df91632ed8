"""An eigensolver for PCA, which needs few matrix products, since each reads all the data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from distrag.device import Array, Device, namespace, to_device

_SPARE_VECTORS = 10  # iterated on besides the wanted ones, which speeds up convergence
_BLOCKS_IN_THE_BASIS = 12
ROUNDING = 16 * float(np.finfo(np.float64).eps)
_LEAST_TO_WHITEN, _LEAST_TO_TRUST = 1e-10, 0.05  # eigenvalues of a block's Gram matrix
_GAP = 1e-4  # eigenvalues below this fraction of the largest may need a second solve


def basis_width(size: int, count: int) -> int:
    """Return the most basis vectors that a `Solver` holds. It holds as many products too."""
    return min(size, _BLOCKS_IN_THE_BASIS * (count + _SPARE_VECTORS))


@dataclass
class Solver:
    """Block Lanczos with thick restarts, for a positive semi-definite matrix A = B.T @ B.

    It multiplies A by a block of vectors at once. So it needs far fewer products than ARPACK, which
    asks for one vector at a time. All its arrays are float64.
    """

    times: Callable[[Array], Array]
    """Returns ``A @ block``."""
    size: int
    """The number of rows and columns of A."""
    scale: float
    """The rounding error of a product with B is about this times the machine epsilon."""
    tolerance: float
    """The bound on each residual's norm, relative to the smallest wanted eigenvalue."""
    max_products: int
    rng: np.random.Generator
    device: Device
    """Where the vectors are kept."""
    products: int = 0
    has_converged: bool = True

    def leading(self, count: int, known: Array | None = None) -> tuple[Array, Array]:
        """Return the `count` largest eigenvalues, and their eigenvectors as columns.

        The search is confined to the space orthogonal to the `known` eigenvectors. If the products
        run out first, the result is approximate and `has_converged` becomes false.
        """
        known = to_device(np.empty((self.size, 0)), self.device) if known is None else known
        values, vectors = self._iterate(count, known)
        # Rounding errors grow with the largest eigenvalue, and may swamp much smaller ones. If so,
        # keep the large ones, and solve for the rest again with those deflated.
        xp, large = namespace(known), int((values > _GAP * values[0]).sum())
        is_swamped = self._rounding(values[0]) > self.tolerance * values[-1]
        if not (is_swamped and large < count and values[0] > (ROUNDING * self.scale) ** 2):
            return values, vectors
        if self.products == self.max_products:
            self.has_converged = False
            return values, vectors
        smaller, others = self.leading(count - large, xp.hstack([known, vectors[:, :large]]))
        return xp.append(values[:large], smaller), xp.hstack([vectors[:, :large], others])

    def _iterate(self, count: int, known: Array) -> tuple[Array, Array]:
        """Grow the basis by a block per product, until the first `count` residuals are small."""
        xp, free = namespace(known), self.size - known.shape[1]
        max_basis = basis_width(free, count)
        # If the basis can span the whole space, one product with all of it is exact.
        width = free if max_basis == free else count + _SPARE_VECTORS
        # Vectors are rows here, so that those in use are contiguous.
        basis, images = xp.empty((2, max_basis, self.size))
        projected, used = xp.zeros((max_basis, max_basis)), 0
        block = _orthonormal(xp.asarray(self.rng.standard_normal((self.size, width))).T, known.T)
        while True:
            new, used = slice(used, used + len(block)), used + len(block)
            image, self.products = self.times(block.T).T, self.products + 1
            basis[new], images[new] = block, _without(image, known.T)
            projected[new, :used] = images[new] @ basis[:used].T  # eigh reads the lower triangle.
            values, ritz = (part[..., ::-1] for part in xp.linalg.eigh(projected[:used, :used]))
            best = ritz.T[: max(width, max_basis // 2)].copy()
            vectors = best[:width] @ basis[:used]
            residuals = best[:width] @ images[:used] - values[:width, None] * vectors
            bound = max(self.tolerance * values[count - 1], self._rounding(values[0]))
            unconverged = (xp.linalg.norm(residuals, axis=1) > bound) & (width < free)
            if not unconverged[:count].any() or self.products == self.max_products:
                self.has_converged = not unconverged[:count].any()
                return values[:count], vectors[:count].T
            if used + width > max_basis:  # restart from the best half
                kept = len(best)
                basis[:kept], images[:kept] = best @ basis[:used], best @ images[:used]
                projected[:kept, :kept], used = xp.diag(values[:kept]), kept
            block = _orthonormal(residuals[unconverged], known.T, basis[:used])

    def _rounding(self, largest: float) -> float:
        """Return the smallest residual that rounding allows, given the largest eigenvalue."""
        size = math.sqrt(abs(largest)) + ROUNDING * self.scale
        return ROUNDING * size * (size + self.scale)


def _orthonormal(block: Array, *others: Array) -> Array:
    """Return orthonormal rows for the part of `block` that is orthogonal to those of `others`."""
    xp = namespace(block)
    for _ in range(3):  # once is not enough where the block nearly depends on the others
        block = block / xp.linalg.norm(block, axis=1, keepdims=True)
        block = functools.reduce(_without, others, block)
        values, vectors = xp.linalg.eigh(block @ block.T)
        # Whitening is far faster than Householder's QR, but squares the condition number.
        if values[0] < _LEAST_TO_WHITEN:
            block = xp.linalg.qr(block.T)[0].T
        else:
            block = (vectors / xp.sqrt(values)).T @ block
        if values[0] > _LEAST_TO_TRUST:
            break
    return block


def _without(block: Array, others: Array) -> Array:
    """Remove from each row its parts along the orthonormal rows `others`."""
    return block - (block @ others.T) @ others if len(others) else block
