"""The nearest rows of one stretch of a corpus, and merging stretches by their offsets."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distrag.device import Array, namespace, to_device
from distrag.kernels.dtw import smallest


@dataclass(frozen=True)
class Neighbours:
    """Each query's nearest rows among `corpus_rows` consecutive ones, numbered from the first."""

    distances: Array
    indices: Array
    corpus_rows: int

    @classmethod
    def among(cls, matrix: Array, k: int) -> Neighbours:
        """Keep the k nearest of a (queries, corpus rows) matrix."""
        return cls(*smallest(matrix, k), matrix.shape[1])

    @classmethod
    def merge(cls, k: int, *stretches: Neighbours) -> Neighbours:
        """Merge consecutive stretches. Being in order, they leave ties to the lower row."""
        xp = namespace(stretches[0].distances)
        offsets = np.cumsum([0, *(stretch.corpus_rows for stretch in stretches)]).tolist()
        distances = xp.concatenate([stretch.distances for stretch in stretches], axis=1)
        indices = xp.concatenate(
            [s.indices + offset for s, offset in zip(stretches, offsets[:-1], strict=True)], axis=1
        )
        distances, columns = smallest(distances, k)
        return cls(distances, xp.take_along_axis(indices, columns, axis=1), offsets[-1])

    def to(self, device: str) -> Neighbours:
        """Return the same neighbours on `device`."""
        distances, indices = to_device(self.distances, device), to_device(self.indices, device)
        return Neighbours(distances, indices, self.corpus_rows)

    def __sizeof__(self) -> int:
        return int(self.distances.nbytes + self.indices.nbytes)
