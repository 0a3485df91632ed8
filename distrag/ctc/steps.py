"""The steps of CTC alignment.

So that one lazy result serves all three of `align`'s, `best_paths` packs them into *paths*: ragged
int32 with a (label, state) for each frame, and a last item that has the bits of the row's score.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.arrays import Chunk
from distrag.arrays.core.error_labels import row_name
from distrag.arrays.core.validation import first_true
from distrag.arrays.steps.checks import require_room, require_same_lists
from distrag.device import Array, namespace, to_host, working_bytes
from distrag.kernels import ctc, segments
from distrag.kernels.gather import Runs, lengths_to_splits, splits_to_ids
from distrag.pairwise.job import even_runs

_ROUNDING = 1e-3  # A log-probability may be rounded to this far above 0.


def best_paths(log_probs: Chunk, tokens: Chunk, *, blank: int) -> Chunk:
    """Return each row's packed path."""
    require_same_lists(log_probs, tokens, 0)
    _require_log_probabilities(log_probs)
    _require_no_padding(log_probs)
    _require_classes(tokens, log_probs.values.shape[1], blank)
    xp, splits, token_splits = namespace(tokens.values), _splits(log_probs), _splits(tokens)
    # A last entry stands in for the token of a pair that has only a blank.
    classes = xp.concatenate([tokens.values.astype(np.int32), xp.full(1, blank, np.int32)])
    lattice = ctc.Lattice(xp.ascontiguousarray(log_probs.values), classes, blank)
    layout = ctc.Layout.of(classes, to_host(splits), to_host(token_splits))
    sizes, device = layout.row_bytes, log_probs.device
    if len(sizes):
        what = f"The table to align {row_name(int(sizes.argmax()))}, which could be cut shorter,"
        require_room((int(sizes.max()),), np.dtype(np.uint8), device, what)
    states, scores = xp.empty(len(log_probs.values), np.int32), xp.empty(len(log_probs))
    for rows in even_runs(lengths_to_splits(sizes), working_bytes(device)):
        scores[rows] = ctc.best_paths(lattice, layout[rows], states)

    owners = splits_to_ids(splits, len(states))
    labels = xp.where(states & 1, classes.take(token_splits.take(owners) + (states >> 1)), blank)
    # Each row's score goes after all frames, and is then gathered to follow that row's frames.
    items = xp.concatenate(
        [xp.stack([labels, states], axis=1), scores.view(np.int32).reshape(-1, 2)]
    )
    starts = xp.stack([splits[:-1], len(states) + xp.arange(len(scores))], axis=1)
    counts = xp.stack([_lengths(splits) * (scores > -np.inf), xp.ones_like(splits[1:])], axis=1)
    runs = Runs.of(starts.ravel(), counts.ravel())
    return log_probs._like(runs.gather(items), [runs.splits[::2].copy()])


def labels_of(paths: Chunk) -> Chunk:
    """Return each frame's label."""
    frames = _frames(paths)
    return paths._like(frames.gather(paths.values[:, 0]), [frames.splits])


def spans_of(paths: Chunk) -> Chunk:
    """Return each token's start and stop."""
    xp, frames = namespace(paths.values), _frames(paths)
    states, is_edge = frames.gather(paths.values[:, 1]), xp.ones(frames.size + 1, bool)
    is_edge[1:-1] = states[1:] != states[:-1]
    is_edge[frames.splits] = True
    is_token = (states & 1) > 0
    starts, stops = xp.flatnonzero(is_token & is_edge[:-1]), xp.flatnonzero(is_token & is_edge[1:])
    splits = xp.searchsorted(starts, frames.splits)
    firsts = frames.splits.take(splits_to_ids(splits, len(starts)))
    return paths._like(xp.stack([starts - firsts, stops + 1 - firsts], axis=1), [splits])


def scores_of(paths: Chunk) -> Chunk:
    """Return each row's score."""
    last_items = paths.values.take(_splits(paths)[1:] - 1, axis=0)
    return paths._like(last_items.reshape(-1).view(np.float64), [])


def span_means(spans: Chunk, labels: Chunk, log_probs: Chunk) -> Chunk:
    """Return the mean log-probability of each span's label."""
    require_same_lists(spans, log_probs, 0)
    require_same_lists(spans, labels, 0)
    _require_log_probabilities(log_probs)
    _require_classes(labels, log_probs.values.shape[1], -1)
    frames, label_splits = _splits(log_probs), _splits(labels)
    owners, (starts, stops) = splits_to_ids(_splits(spans), len(spans.values)), spans.values.T
    lengths = _lengths(frames).take(owners)
    is_other = (_lengths(label_splits).take(owners) != lengths) | (stops > lengths)
    if (at := first_true(is_other | (starts < 0) | (starts >= stops))) is not None:
        raise ValueError(
            f"Expected the alignment of these log_probs, but it does not fit the {lengths[at]} "
            f"frames of {row_name(int(owners[at]))}."
        )
    runs = Runs.of(frames.take(owners) + starts, stops - starts)
    classes = labels.values.take(label_splits.take(owners) + starts)
    picked = log_probs.values[runs.positions(), classes.take(splits_to_ids(runs.splits, runs.size))]
    return spans._like(segments.total(picked[:, None], runs.splits)[:, 0] / (stops - starts))


def _splits(rows: Chunk) -> Array:
    return rows.ragged_shape.row_splits(1)


def _lengths(splits: Array) -> Array:
    return splits[1:] - splits[:-1]


def _frames(paths: Chunk) -> Any:
    """Return the runs of items that are frames."""
    return Runs.of(_splits(paths)[:-1], _lengths(_splits(paths)) - 1)


def _row_of(rows: Chunk, item: int) -> str:
    return row_name(int(np.searchsorted(to_host(_splits(rows)), item, "right")) - 1)


def _require_log_probabilities(rows: Chunk) -> None:
    """Raise `ValueError` if a value is NaN, or above 0."""
    values, size = rows.values, rows.values.itemsize
    # Comparing bits needs no copy, and is fast for float16 too. As signed integers, floats above
    # the limit are above its bits. As unsigned ones, only NaN is above minus infinity.
    limits = {f"i{size}": _ROUNDING, f"u{size}": -np.inf}
    if values.size and any(
        values.view(code).max() > np.array(limit, values.dtype).view(code)[()]
        for code, limit in limits.items()
    ):
        frame = first_true(~(values <= values.dtype.type(_ROUNDING)).all(axis=1)) or 0
        raise ValueError(
            f"Expected log-probabilities, which are at most 0, but {_row_of(rows, frame)} has "
            f"{float(values[frame].max()):g}. Apply log_softmax to a model's logits, or log to "
            "probabilities."
        )


def _require_no_padding(rows: Chunk) -> None:
    """Raise `ValueError` if a row starts with a model's output, and ends in a frame of zeros."""
    xp, splits = namespace(rows.values), _splits(rows)
    if not rows.values.size:
        return
    is_suspect = (rows.values[xp.maximum(splits[1:] - 1, 0), 0] == 0) & (_lengths(splits) > 1)
    suspects = xp.flatnonzero(is_suspect)
    firsts, lasts = rows.values[splits[suspects]], rows.values[splits[suspects + 1] - 1]
    totals = xp.exp(firsts.astype(np.float32)).sum(axis=1)
    is_model = (abs(totals - 1) < 0.01) & (firsts != xp.rint(firsts)).any(axis=1)
    if (at := first_true(is_model & ~lasts.any(axis=1))) is not None:
        raise ValueError(
            f"Expected log-probabilities, but {row_name(int(suspects[at]))} ends in a frame of "
            "zeros. Give each row of a padded batch its length."
        )


def _require_classes(tokens: Chunk, classes: int, blank: int) -> None:
    """Raise `ValueError` if a token is no class, or is the blank. -1 stands for no blank."""
    values = tokens.values.astype(np.int64, copy=False)
    if (at := first_true((values < 0) | (values >= classes) | (values == blank))) is not None:
        others = "" if blank < 0 else f" without the blank, {blank}"
        raise ValueError(
            f"Expected classes from 0 to {classes - 1}{others}, but {_row_of(tokens, at)} has "
            f"{tokens.values[at]}. Remove any padding, and check blank= and the model's vocabulary."
        )
