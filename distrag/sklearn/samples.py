"""Turn an estimator's ``X`` into rows that a measure takes."""

from __future__ import annotations

from typing import Any

import dask
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from distrag.arrays import Dense, Ragged
from distrag.arrays.core.attrs.channel_names import require_same_channel_order
from distrag.arrays.core.validation import first_true
from distrag.arrays.methods.backend import Backend, refuse_table
from distrag.device import device_of, is_array
from distrag.graph import RaggedCollection
from distrag.graph.plans.results import host_arrays
from distrag.metrics import Measure
from distrag.metrics.inputs import rows_or_array
from distrag.metrics.vectors import VectorMeasure


class RowEstimator(BaseEstimator):
    """An estimator that reads later samples in the layout of those that it was fitted on."""

    channels_first: bool | None

    def _samples(self, given: Any, measure: Measure, *, reset: bool) -> Any:
        """Return checked rows, in memory or lazy. `reset` is for ``fit``."""
        refuse_table(given)
        metadata = given.metadata if isinstance(given, Ragged | RaggedCollection) else {}
        if reset:
            self._channels_first, self._metadata = self.channels_first, metadata
        else:
            check_is_fitted(self)
            require_same_channel_order(self._metadata, metadata)
        rows = _as_array(given)
        if shapes := _sequence_shapes(rows):
            known = self._channels_first
            channels_first = _has_channels_first(shapes) if known is None else known
            self._channels_first = channels_first if reset else known
            rows = _as_ragged(rows, channels_first)
        if isinstance(measure, VectorMeasure):
            rows = _as_vectors(rows)
            if len(getattr(rows, "shape", ())) == 2 and rows.shape[1]:
                named = given if hasattr(given, "columns") else np.empty((0, rows.shape[1]))
                validate_data(self, named, reset=reset, skip_check_array=True)
        checked, _ = measure._rows(rows, rows)
        _require_finite(checked)
        return checked.values if isinstance(checked, Dense) else checked


def _as_array(given: Any) -> Any:
    """Leave sequences and lazy or GPU arrays as they are. Convert others as scikit-learn does."""
    if isinstance(given, Backend) or dask.is_dask_collection(given):
        return given
    if is_array(given) and device_of(given) != "cpu":
        return given
    if getattr(given, "dtype", None) == np.dtype(object) and given.ndim == 1:
        given = list(given)
    if isinstance(given, list | tuple) and given and not np.isscalar(given[0]):
        return given if np.ndim(given[0]) == 2 else rows_or_array(given)
    return check_array(given, accept_sparse="csr", ensure_all_finite=False, allow_nd=True)


def _sequence_shapes(rows: Any) -> set[tuple[int, ...]]:
    """Return the shapes of sequences that have two axes, either of which might be time."""
    if isinstance(rows, list | tuple):
        return set(map(np.shape, rows))
    is_ragged = isinstance(rows, Ragged | RaggedCollection)
    return set() if is_ragged or rows.ndim != 3 else {tuple(rows.shape[1:])}


def _has_channels_first(shapes: set[tuple[int, ...]]) -> bool:
    if len(shapes) > 1:  # Only the length may differ between sequences.
        return len({shape[0] for shape in shapes}) == 1
    ((first, second),) = shapes
    if 1 < first < 2 * second:
        raise ValueError(
            f"Cannot tell which axis is time in sequences of the shape {first, second}. Give the "
            "estimator channels_first=True if they are (channels, time), as in aeon, or "
            "channels_first=False if they are (time, channels)."
        )
    return first < second


def _as_ragged(rows: Any, channels_first: bool) -> Any:
    if isinstance(rows, list | tuple):
        return Ragged.from_rows([np.transpose(row) for row in rows] if channels_first else rows)
    kind = RaggedCollection if dask.is_dask_collection(rows) else Ragged
    return kind.from_padded(rows, channels_first=channels_first)


def _as_vectors(rows: Any) -> Any:
    """Flatten sequences that have one length. Leave others for the measure to refuse."""
    if not isinstance(rows, Ragged | RaggedCollection) or rows._schema.ragged_axes != 1:
        return rows
    (lengths,) = host_arrays(rows.lengths())
    if len(sizes := np.unique(lengths)) != 1:
        return rows
    padded: Any = rows.to_padded(int(sizes[0]))
    return (padded.to_dask_array() if rows._is_lazy else padded).reshape(len(lengths), -1)


def _require_finite(rows: Any) -> None:
    """Raise for a row that has no finite distances, since it would be passed over unnoticed."""
    if rows.dtype.kind != "f":
        return
    if isinstance(rows, Dense):
        counts = (~np.isfinite(rows.values)).sum(axis=1)
    elif rows._schema.is_sparse:
        counts = (np.isnan(rows) + np.isinf(rows)).sum(axis=1)
    else:
        counts = (~np.isfinite(rows)).sum(axis=tuple(range(1, rows.ndim)))
    if (row := first_true(host_arrays(counts)[0] > 0)) is None:
        return
    if isinstance(rows, Dense) or not rows._schema.is_sparse:
        values = rows.values if isinstance(rows, Dense) else rows
        if not (found := host_arrays(np.isfinite(values).sum(axis=1))[0][row]).all():
            mask = "np.isfinite(x).any(axis=1)" + ".all(axis=1)" * found.ndim
            raise ValueError(
                f"Expected finite values, but row {row} has no values"
                f"{' in a channel' if found.any() else ''}, only NaN or inf. Drop such rows and "
                f"their labels, with the mask {mask}."
            )
    raise ValueError(
        f"Expected finite values, but row {row} has NaN or inf. Fill gaps with "
        "interpolate(limit_direction='both')."
    )
