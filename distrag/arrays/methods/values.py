"""Operations that look at the values within each row."""

from __future__ import annotations

from typing import Any

from distrag.arrays.core.validation import at_least, axis_between, checked_axis, real_number
from distrag.arrays.methods.indexing import Indexing
from distrag.arrays.methods.reductions import GroupBy
from distrag.arrays.steps import Attr, Effect, Step, ordering, scaling, unique
from distrag.arrays.steps.checks import require_real


class Values(Indexing):
    """Scaling, ordering and pruning."""

    __slots__ = ()

    def standardize(self, *, by: str | None = None, scale: bool = True) -> Any:
        """Bring each row and channel to mean 0 and population standard deviation 1.

        A constant channel becomes zeros, and one with a NaN or an infinity becomes NaN. The result
        is float64 for float64 and for integers of 32 bits or more, and else float32.

        Channels are dense axes, and all ragged axes of a row are pooled. Several ragged axes with
        no dense one are refused, since the innermost may hold channels. If it does, make it dense
        with `to_padded`. If not, say so with ``x[..., None].standardize()[..., 0]``.

        Parameters
        ----------
        by
            An attribute, such as ``"speaker"``. Rows that share its value are treated as one.
        scale
            If false, only the mean is taken off.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[1.0, 3.0], [5.0, 5.0]]).standardize().tolist()
        [[-1.0, 1.0], [0.0, 0.0]]
        """
        if self._schema.ragged_axes > 1 and not self._schema.dense_shape:
            raise ValueError(
                "Cannot tell whether the innermost lists are frames of channels, or values to be "
                "pooled. For channels, make them dense with to_padded(channels) or "
                "read_parquet(..., frame_shape=(channels,)). To pool all of a row's values, give "
                "them one channel: x[..., None].standardize()[..., 0]."
            )
        if by is None:
            return self._apply(Effect.VALUES, scaling.standardize, scale=scale)
        groups = GroupBy(self, by)._state
        return self._apply(Effect.VALUES, scaling.standardize_groups, Attr(by), groups, scale=scale)

    def normalize(self, axis: int | None = None, *, log: bool = False) -> Any:
        """Divide by the sum, or, with `log`, subtract `logsumexp`. A list of zeros stays zeros.

        See `sort` for `axis`.
        """
        return self._apply(Effect.VALUES, scaling.normalize, axis=self._line_axis(axis), log=log)

    def cumsum(self, axis: int | None = None) -> Any:
        """Return the running sums, each of which is kept in 64 bits and then rounded.

        See `sort` for `axis`.
        """
        return self._apply(Effect.VALUES, ordering.cumsum, axis=self._line_axis(axis))

    def sort(self, axis: int | None = None, *, descending: bool = False) -> Any:
        """Return a sorted copy. In both directions, ties keep their order and NaN comes last.

        `axis` is by default the innermost ragged one, and may be a dense one. Each channel is
        treated on its own.
        """
        axis = self._line_axis(axis)
        return self._apply(Effect.VALUES, ordering.sort, axis=axis, descending=descending)

    def argsort(self, axis: int | None = None, *, descending: bool = False) -> Any:
        """Return the positions in each list that sort it. ``x[x.argsort()]`` is ``x.sort()``.

        See `sort` for `axis`.
        """
        axis = self._line_axis(axis)
        return self._apply(Effect.VALUES, ordering.argsort, axis=axis, descending=descending)

    def topk(self, k: int, *, axis: int | None = None, largest: bool = True) -> Any:
        """Return the `k` largest or smallest values, best first. A shorter list gives all.

        See `sort` for `axis`.
        """
        return self.sort(axis, descending=largest)[self._first(k, axis)]

    def argtopk(self, k: int, *, axis: int | None = None, largest: bool = True) -> Any:
        """Return the positions of what `topk` returns."""
        return self.argsort(axis, descending=largest)[self._first(k, axis)]

    def prune(self, beam: float, *, axis: int | None = None, max_items: int | None = None) -> Any:
        """Keep the items that `prune_mask` marks.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[0.0, -9.0, -1.0], [-7.0]]).prune(2.0).tolist()
        [[0.0, -1.0], [-7.0]]
        """
        return self[self.prune_mask(beam, axis=axis, max_items=max_items)]

    def prune_mask(
        self, beam: float, *, axis: int | None = None, max_items: int | None = None
    ) -> Any:
        """Mark the items on `axis` that score within `beam` of their best sibling.

        An item's score is the largest value under it, as float64; one with no values, or with a
        NaN, is never marked. Of those marked, only the best `max_items` stay, and the earlier of a
        tie. The default axis is the innermost ragged one. On axis 0, all rows are siblings.
        """
        require_real(self._schema, "pruning")
        if not (beam := real_number(beam, "beam")) >= 0:
            raise ValueError(f"Expected a beam of 0 or more, got {beam}.")
        axis = self._item_axis(self._schema.ragged_axes if axis is None else axis)
        max_items = None if max_items is None else at_least(1, max_items, "max_items")
        options = {"axis": axis, "beam": beam, "max_items": max_items}
        step = Step(Effect.ROWWISE, ordering.prune_mask, options)
        if axis:
            return self._run(step, self)
        return self._across_rows(step, digest=Step(Effect.SUMMARY, ordering.scores, {"axis": 0}))

    def unique(
        self,
        axis: int = 0,
        *,
        return_index: bool = False,
        return_inverse: bool = False,
        return_counts: bool = False,
    ) -> Any:
        """Keep the first of all rows with equal content, or of each list's equal items on `axis`.

        The order is kept. The options add results as they do in `numpy.unique`, with positions
        counted within each list.

        Examples
        --------
        >>> from distrag import Ragged
        >>> rows, counts = Ragged.from_nested([[2, 1], [], [2, 1]]).unique(return_counts=True)
        >>> rows.tolist(), counts.tolist()
        ([[2, 1], []], [2, 1])
        """
        axis = self._item_axis(axis)
        step, digest = (
            Step(Effect.ROWWISE, unique.tally, {"axis": axis}),
            Step(Effect.SUMMARY, unique.digests),
        )
        tally = self._run(step, self) if axis else self._across_rows(step, digest=digest)
        is_first = tally[..., unique.IS_FIRST] > 0
        results = [self[is_first]]
        if return_index:
            results.append(tally[..., unique.INDEX][is_first])
        if return_inverse:
            results.append(tally[..., unique.INVERSE])
        if return_counts:
            results.append(tally[..., unique.COUNT][is_first])
        return tuple(results) if len(results) > 1 else results[0]

    def _line_axis(self, axis: int | None) -> int:
        innermost, ndim = self._schema.ragged_axes, len(self.shape)
        axis = innermost if axis is None else checked_axis(axis, ndim)
        return axis_between(axis, innermost, ndim - 1, "The items on outer axes are lists.")

    def _item_axis(self, axis: int) -> int:
        axis = checked_axis(axis, len(self.shape))
        return axis_between(axis, 0, self._schema.ragged_axes, "A dense axis keeps its size.")

    def _first(self, k: int, axis: int | None) -> tuple[slice, ...]:
        return (*[slice(None)] * self._line_axis(axis), slice(at_least(0, k, "k")))
