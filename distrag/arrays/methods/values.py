"""Methods that depend on the values in each list: scaling, sorting, pruning and `unique`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

from distrag.arrays.core.attrs.channel_names import NO_CHANNEL_NAMES
from distrag.arrays.core.attrs.vocabulary import TOKEN_UNIT, VOCABULARY
from distrag.arrays.core.validation import (
    at_least,
    axis_between,
    checked_axis,
    is_integer,
    one_of,
    real_number,
)
from distrag.arrays.methods.indexing import Indexing
from distrag.arrays.methods.reductions import GroupBy
from distrag.arrays.methods.rows import distinct
from distrag.arrays.steps import Attr, Effect, Step, missing, ordering, scaling, unique
from distrag.arrays.steps.checks import require_real

_Rows = TypeVar("_Rows")


class RunLengths(NamedTuple, Generic[_Rows]):
    """The results of ``run_lengths``, with one item for each run."""

    values: _Rows
    """The item that the run repeats."""
    counts: _Rows
    """The run's length, as int64."""


class Values(Indexing):
    """The methods of ragged arrays that scale, order or filter the values in each list."""

    __slots__ = ()

    def standardize(
        self, *, by: str | None = None, scale: bool = True, skipna: bool = False
    ) -> Self:
        """Shift and scale each channel of each row to mean 0 and standard deviation 1 (``ddof=0``).

        A constant channel becomes zeros, and one with a NaN or an infinity becomes NaN. The result
        is float64 for float64 and for integers of 32 bits or more, and else float32.

        The channels are the dense axes, and the statistics are taken over all ragged axes of a row.
        An array with several ragged axes and no dense axis raises `ValueError`, since its innermost
        axis might hold channels. If it does, make that axis dense with `to_padded`. If it does not,
        use ``x[..., None].standardize()[..., 0]``.

        Parameters
        ----------
        by
            The name of a row attribute, such as ``"speaker"``. The statistics are then taken over
            all rows with the same value of it.
        scale
            If false, the mean is subtracted and the scale is left alone.
        skipna
            If true, NaN is left out of the statistics, and only it stays NaN.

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
            return self._apply(Effect.VALUES, scaling.standardize, scale=scale, skipna=skipna)
        _, groups = GroupBy[Any](self, by)._moments(skipna)
        return self._apply(Effect.VALUES, scaling.standardize_groups, Attr(by), groups, scale=scale)

    def normalize(self, axis: int | None = None, *, log: bool = False) -> Self:
        """Divide each list by its sum, so that it sums to 1. A list of zeros stays zeros.

        With `log`, the values are logarithms, and their `logsumexp` is subtracted instead. See
        `sort` for `axis`.
        """
        return self._apply(Effect.VALUES, scaling.normalize, axis=self._value_axis(axis), log=log)

    def cumsum(self, axis: int | None = None) -> Self:
        """Return the cumulative sums within each list. They are accumulated in 64 bits.

        See `sort` for `axis`.
        """
        return self._along(axis, ordering.cumsum)

    def diff(self, periods: int = 1) -> Self:
        """Subtract from each frame the one `periods` before it in its list, as pandas does.

        Lengths stay the same, with NaN where there is no such frame. Integers are subtracted
        exactly, and then become floats.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[1, 4, 9], [7]]).diff().tolist()
        [[nan, 3.0, 5.0], [nan]]
        """
        if not is_integer(periods):
            raise TypeError(f"Expected periods to be an integer, got {periods!r}.")
        return self._apply(Effect.VALUES, missing.diff, periods=int(periods))

    def interpolate(
        self, times: Any = None, *, limit: int | None = None, limit_direction: str = "forward"
    ) -> Self:
        """Fill each NaN on the line between its nearest values in that list, as pandas does.

        Parameters
        ----------
        times
            Ragged rows with each frame's time. By default, frames are evenly spaced.
        limit
            The most frames to fill in each gap, from each end that `limit_direction` names.
        limit_direction
            ``"forward"`` also repeats a list's last value to its end, ``"backward"`` its first to
            its start, and ``"both"`` does both.

        Examples
        --------
        >>> from distrag import Ragged
        >>> nan = float("nan")
        >>> Ragged.from_nested([[nan, 1.0, nan, 3.0, nan]]).interpolate().tolist()
        [[nan, 1.0, 2.0, 3.0, 3.0]]
        """
        lists = (None,) * self._schema.ragged_axes
        if times is not None and not (isinstance(times, Values) and times.shape[1:] == lists):
            raise TypeError(f"Expected ragged times, with one for each frame, got {times!r:.200}.")
        return self._apply(
            Effect.VALUES,
            missing.interpolate,
            None if times is None else times.with_metadata(**dict.fromkeys(times.metadata)),
            limit=None if limit is None else at_least(1, limit, "limit"),
            direction=one_of(("forward", "backward", "both"), limit_direction, "limit_direction"),
        )

    def sort(self, axis: int | None = None, *, descending: bool = False) -> Self:
        """Return a copy with each list sorted. The sort is stable, and NaN always comes last.

        `axis` is the innermost ragged axis, which is the default, or a dense axis. Each channel is
        treated separately.
        """
        return self._along(axis, ordering.sort, descending=descending)

    def argsort(self, axis: int | None = None, *, descending: bool = False) -> Self:
        """Return the positions in each list that sort it. ``x[x.argsort()]`` is ``x.sort()``.

        See `sort` for `axis`.
        """
        return self._along(axis, ordering.argsort, descending=descending)

    def topk(self, k: int, *, axis: int | None = None, largest: bool = True) -> Self:
        """Return the `k` largest values of each list, largest first. A shorter list is kept whole.

        With ``largest=False``, return the smallest, smallest first. See `sort` for `axis`.
        """
        return self._top(k, axis, largest, gives_positions=False)

    def argtopk(self, k: int, *, axis: int | None = None, largest: bool = True) -> Self:
        """Return the positions, within each list, of the values that `topk` returns."""
        return self._top(k, axis, largest, gives_positions=True)

    def prune(self, beam: float, *, axis: int | None = None, max_items: int | None = None) -> Self:
        """Keep the items whose score is within `beam` of the best in their list.

        The result is ``x[x.prune_mask(...)]``. See `prune_mask` for the arguments.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[0.0, -9.0, -1.0], [-7.0]]).prune(2.0).tolist()
        [[0.0, -1.0], [-7.0]]
        """
        return self[self.prune_mask(beam, axis=axis, max_items=max_items)]

    def prune_mask(
        self, beam: float, *, axis: int | None = None, max_items: int | None = None
    ) -> Self | Any:
        """Return a mask of the items on `axis` that score within `beam` of the best in their list.

        An item's score is the largest value in it, as float64. The mask is false for an item that
        has no values, or has a NaN. It is true for at most the best `max_items` of each list, where
        ties go to the earlier item.

        `axis` defaults to the innermost ragged axis. On axis 0, all rows compete with each other,
        and the mask is dense.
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

    @overload
    def unique(self, axis: int = 0, *, by: str | None = None) -> Self: ...
    @overload
    def unique(self, axis: int = 0, *, by: str | None = None, **return_options: bool) -> Any: ...
    def unique(  # type: ignore[misc]
        self,
        axis: int = 0,
        *,
        by: str | None = None,
        return_index: bool = False,
        return_inverse: bool = False,
        return_counts: bool = False,
    ) -> Any:
        """Drop repeated rows, or, for a later `axis`, the repeated items within each list.

        The first occurrence is kept, and nothing is sorted. With `by`, rows are compared by that
        attribute alone. The other options add results as they do in `numpy.unique`, with positions
        counted within each list.

        Examples
        --------
        >>> from distrag import Ragged
        >>> rows, counts = Ragged.from_nested([[2, 1], [], [2, 1]]).unique(return_counts=True)
        >>> rows.tolist(), counts.tolist()
        ([[2, 1], []], [2, 1])
        """
        if (axis := self._item_axis(axis)) and by is not None:
            raise ValueError(f"Expected axis 0 with by=, which compares rows, got the axis {axis}.")
        if axis:
            channels = self._apply(Effect.ROWWISE, unique.tally, axis=axis)
            is_first, *others = (channels[..., channel] for channel in range(4))
            tally = is_first > 0, *others
        else:
            tally = self._tally(None if by is None else self._require_attr(by))
        return distinct(self, tally, return_index, return_inverse, return_counts)

    def run_lengths(self) -> RunLengths[Self]:
        """Collapse each run of equal neighbours in the innermost lists: (values, counts).

        Frames are equal if all their channels are. NaN equals nothing.

        Examples
        --------
        >>> from distrag import Ragged
        >>> values, counts = Ragged.from_nested([[7, 7, 2, 7], [7]]).run_lengths()
        >>> values.tolist(), counts.tolist()
        ([[7, 2, 7], [7]], [[2, 1, 1], [1]])
        """
        untimed = self.with_metadata(rate=None, frame_shift=None)  # Runs are not evenly spaced.
        counts = untimed._apply(Effect.ROWWISE, ordering.run_counts)
        return RunLengths(
            untimed._apply(Effect.ROWWISE, ordering.run_values),
            counts.with_metadata(**{VOCABULARY: None, TOKEN_UNIT: None}),
        )

    def _along(self, axis: int | None, function: Callable[..., Any], **options: Any) -> Self:
        """Run a step that moves or mixes values along an axis. Channels then lose their names."""
        axis = self._value_axis(axis)
        rows = self.with_metadata(**NO_CHANNEL_NAMES) if axis > self._schema.ragged_axes else self
        return rows._apply(Effect.VALUES, function, axis=axis, **options)

    def _value_axis(self, axis: int | None) -> int:
        """Return an axis that values lie along: the innermost ragged one, or a dense one."""
        innermost, ndim = self._schema.ragged_axes, len(self.shape)
        axis = innermost if axis is None else checked_axis(axis, ndim)
        return axis_between(axis, innermost, ndim - 1, "The items on outer axes are lists.")

    def _item_axis(self, axis: int) -> int:
        """Return an axis from which items can be dropped: axis 0, or a ragged one."""
        axis = checked_axis(axis, len(self.shape))
        return axis_between(axis, 0, self._schema.ragged_axes, "A dense axis keeps its size.")

    def _top(self, k: int, axis: int | None, largest: bool, *, gives_positions: bool) -> Self:
        k, axis = at_least(0, k, "k"), self._value_axis(axis)
        if axis == self._schema.ragged_axes:
            options = {"k": k, "largest": largest, "gives_positions": gives_positions}
            return self._apply(Effect.LISTS, ordering.topk, **options)
        ordered = (self.argsort if gives_positions else self.sort)(axis, descending=largest)
        return ordered[*[slice(None)] * axis, :k]
