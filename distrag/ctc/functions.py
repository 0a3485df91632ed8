"""The public CTC functions, which run the steps of `steps.py` in memory or lazily."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays import Ragged, Table
from distrag.arrays.core.validation import at_least
from distrag.arrays.methods.backend import refuse_table, run
from distrag.arrays.steps import Effect, Step
from distrag.ctc import steps
from distrag.graph import DenseCollection, RaggedCollection, TableCollection

_Rows = TypeVar("_Rows")
_Scores = TypeVar("_Scores")
_InMemory = Ragged | Sequence[ArrayLike]


class Alignment(NamedTuple, Generic[_Rows, _Scores]):
    """The results of `align`, with the attributes of the log-probabilities."""

    labels: _Rows
    """The class of each frame on the best path."""
    spans: _Rows
    """(start, stop) for each token: its first frame, and the one after its last."""
    scores: _Scores
    """For each row, the sum of the log-probabilities on its path, in float64."""


@overload
def align(
    log_probs: RaggedCollection, tokens: RaggedCollection | _InMemory, *, blank: int = ...
) -> Alignment[RaggedCollection, DenseCollection]: ...
@overload
def align(
    log_probs: _InMemory, tokens: RaggedCollection, *, blank: int = ...
) -> Alignment[RaggedCollection, DenseCollection]: ...
@overload
def align(
    log_probs: _InMemory, tokens: _InMemory, *, blank: int = ...
) -> Alignment[Ragged, NDArray[np.float64]]: ...
def align(log_probs: Any, tokens: Any, *, blank: int = 0) -> Alignment[Any, Any]:
    """Find each row's most probable path through its tokens: (labels, spans, scores).

    A row with no path, for want of frames or because all have probability 0, has the score minus
    infinity, and no labels or spans. If the results are lazy, pass them to one ``dask.compute``, so
    that they share the work.

    Parameters
    ----------
    log_probs
        Rows of (frames, classes), from a model's ``log_softmax``. Minus infinity is allowed.
    tokens
        Each row's transcript, as class numbers without blanks. Rows are paired by position, and
        keys on both sides must agree.
    blank
        The class of the blank.

    Examples
    --------
    >>> frames = np.log([[0.1, 0.8, 0.1], [0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [0.2, 0.1, 0.7]])
    >>> labels, spans, scores = align([frames], [[1, 2]])
    >>> labels.tolist(), spans.tolist(), scores.round(2).tolist()
    ([[1, 0, 2, 2]], [[[0, 1], [2, 4]]], [-1.16])
    """
    log_probs, tokens = _checked_log_probs(log_probs), _checked_integers(tokens, "tokens", ())
    if at_least(0, blank, "blank") >= (classes := log_probs.shape[2]):
        raise ValueError(f"Expected a blank below the {classes} classes, got {blank}.")
    step = Step(Effect.ROWWISE, steps.best_paths, {"blank": int(blank)}, 1.0, is_shared=True)
    paths = run(step, log_probs, _beside(log_probs, tokens))
    return Alignment(
        paths._apply(Effect.ROWWISE, steps.labels_of),
        paths._apply(Effect.ROWWISE, steps.spans_of),
        paths._apply(Effect.SUMMARY, steps.scores_of),
    )


def span_scores(log_probs: Any, alignment: Alignment[_Rows, Any]) -> _Rows:
    """Return each token's mean log-probability over its span, as ragged float64.

    `alignment` is what `align` gave for `log_probs`, or a table with those columns.

    Examples
    --------
    >>> frames = [np.log([[0.1, 0.8, 0.1], [0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [0.2, 0.1, 0.7]])]
    >>> np.exp(span_scores(frames, align(frames, [[1, 2]])).values).round(2).tolist()
    [0.8, 0.75]
    """
    given: Any = alignment
    if isinstance(given, Table | TableCollection):
        given = given["labels"], given["spans"], None
    if not isinstance(given, tuple) or len(given) != 3:
        raise TypeError(
            f"Expected all the results of align, or a table of them, got {given!r:.200}."
        )
    log_probs, (labels, spans, _) = _checked_log_probs(log_probs), given
    labels, spans = _checked_integers(labels, "labels", ()), _checked_integers(spans, "spans", (2,))
    others = (_beside(spans, rows) for rows in (labels, log_probs))
    return run(Step(Effect.ROWWISE, steps.span_means, growth=1.0), spans, *others)  # type: ignore[no-any-return]


def _as_rows(given: Any, name: str) -> Any:
    refuse_table(given)
    if isinstance(given, list | tuple):
        if not given or np.isscalar(given[0]):
            raise TypeError(
                f"Expected {name} to have one or more rows. Put a single row in a list."
            )
        return Ragged.from_rows(given)
    if not isinstance(given, Ragged | RaggedCollection):
        raise TypeError(
            f"Expected {name} as a Ragged, a RaggedCollection or a list of rows, got "
            f"{type(given).__name__}. For a padded batch, use Ragged.from_padded or "
            "distrag.torch.from_torch, with its lengths."
        )
    return given


def _checked_log_probs(given: Any) -> Any:
    rows = _as_rows(given, "log_probs")
    if rows.ndim != 3 or rows.shape[2] is None or rows.dtype.kind != "f":
        raise TypeError(
            "Expected log_probs with rows of floats in the shape (frames, classes), got rows of "
            f"{rows._schema.describe_row()}. Drop a model's batch axis with [0]."
        )
    return rows


def _checked_integers(given: Any, name: str, frame: tuple[int, ...]) -> Any:
    rows = _as_rows(given, name)
    if isinstance(rows, Ragged) and not rows.values.size:  # Empty lists have no type.
        rows = rows.astype(np.int32)
    if rows.dtype.kind not in "iu" or rows.shape[1:] != (None, *frame):
        raise TypeError(f"Expected integers as {name}, got rows of {rows._schema.describe_row()}.")
    return rows


def _beside(first: Any, rows: Any) -> Any:
    """Return rows on the device of `first`, if both are in memory."""
    return rows if first._is_lazy or rows._is_lazy else rows.to(first.device)
