"""What the neighbour functions should give, and getting what they do give."""

import dask
import numpy as np

from distrag.device import to_host
from tests import oracles


def nearest(matrix, k):
    """Return each row's k smallest entries and their columns, or the width where not finite."""
    distances, columns = oracles.nearest(matrix, k)
    return distances, np.where(np.isfinite(distances), columns, matrix.shape[1])


def computed(*results):
    """Return arrays on the host, from lazy results or from those on either device."""
    return [to_host(result) for result in dask.compute(*results)]
