"""Methods that measure or change the ragged axes: lengths, windows, padding and so on.

An *item* is one entry along an axis, and a *list* is the items that share a parent on the axis
before. A *frame* is one item of the innermost ragged axis, and its values are its *channels*.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Generic, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from distrag.arrays.core.attrs.timing import subsampled
from distrag.arrays.core.chunk import Dense
from distrag.arrays.core.shape import ONLY_RAGGED_AXES
from distrag.arrays.core.validation import (
    at_least,
    axis_between,
    checked_axis,
    checked_scalar,
    integers,
    one_of,
)
from distrag.arrays.methods.backend import DenseT
from distrag.arrays.methods.indexing import Indexing
from distrag.arrays.methods.numpy_functions import RAGGED_SUPPORT, NumPyFunctions
from distrag.arrays.steps import Effect, Step, axes, framing, padding
from distrag.device import to_host


class Structure(Indexing, NumPyFunctions, Generic[DenseT]):
    """The methods that depend on the row splits, and do not look at the values."""

    __slots__ = ()

    _numpy_support = RAGGED_SUPPORT

    @abstractmethod
    def _transposed(self, step: Step) -> Any:
        """Run the step that swaps axes 0 and 1. A collection needs a shuffle for it."""

    @overload
    def lengths(self, axis: Literal[1] = 1) -> DenseT: ...
    @overload
    def lengths(self, axis: int) -> Self | Any: ...
    def lengths(self, axis: int = 1) -> Any:
        """Return the length of each list along the ragged `axis`: by default, of each row.

        The result has the axes before `axis`. So it is dense for axis 1, and ragged for later axes.
        """
        return self._apply(Effect.MEASURE, axes.lengths, axis=self._ragged_axis(axis))

    def remove_axis(self, axis: int) -> Self | Any:
        """Remove one level of nesting: replace each item on `axis` by the items that it holds.

        On axis 0, each item of a row becomes a row, with a copy of the old row's attributes. The
        result is dense if no ragged axis is left.

        Examples
        --------
        >>> from distrag import Ragged
        >>> r = Ragged.from_nested([[[1, 2], [3]], [[4]]])
        >>> r.remove_axis(0).tolist(), r.remove_axis(1).tolist()
        ([[1, 2], [3], [4]], [[1, 2, 3], [4]])
        """
        axis = self._parent_axis(axis, "Only an axis of lists can be removed. See also x[:, 0].")
        if axis:
            return self._apply(Effect.LISTS, axes.remove_axis, axis=axis)
        each_item = framing.Windows(size=1, step=1)
        return self._run(Step(Effect.ROWS, axes.remove_axis, {"axis": 0}, each_item), self)

    def expand_dims(self, axis: int) -> Self:
        """Insert an axis of size 1, as NumPy does. It is ragged if a ragged axis follows it."""
        return self[(*[slice(None)] * checked_axis(axis, len(self.shape) + 1), None)]

    def transpose(self, *, pad: bool = False) -> Self:
        """Swap axes 0 and 1. The result has no row attributes.

        All rows must have the same length. With `pad`, shorter rows are filled up with empty lists
        instead, which takes two or more ragged axes.
        """
        if pad and self._schema.ragged_axes == 1:
            raise ValueError("Expected two ragged axes to pad with empty lists. See to_padded.")
        return self._transposed(Step(Effect.ROWS, axes.transpose, {"pad": pad}))

    def drop_empty(self, axis: int = 0) -> Self:
        """Drop the items on `axis` that are empty lists. A list of empty lists is not empty."""
        axis = self._parent_axis(axis, "Only lists can be empty.")
        return self[self._apply(Effect.MEASURE, axes.lengths, axis=axis + 1) > 0]

    def spans(self, rows: ArrayLike, starts: ArrayLike, stops: ArrayLike) -> Self:
        """Return one row for each span: row i is ``x[rows[i], starts[i]:stops[i]]``.

        Each new row has the attributes of the row that it is cut from. Unlike a slice, a span that
        reaches outside its row raises `IndexError`.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[1, 2, 3], [4, 5]]).spans([1, 0], [0, 1], [1, 3]).tolist()
        [[4], [2, 3]]
        """
        given = {"rows": rows, "starts": starts, "stops": stops}
        columns = [to_host(integers(column, name)) for name, column in given.items()]
        if len(set(counts := [len(column) for column in columns])) > 1:
            raise ValueError(f"Expected equally many rows, starts and stops, got {counts}.")
        step = Step(Effect.ROWS, framing.spans)
        return self._gather(step, Dense(columns[0]), Dense(np.stack(columns, axis=1)))

    def windows(self, size: int, *, step: int = 1, partial: bool = False) -> Self:
        """Return the sliding windows of `size` items along axis 1, each as a row.

        Windows start `step` items apart, and keep the attributes of the row that they come from.
        Items after a row's last full window are dropped, unless `partial` allows one shorter window
        at the end.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[1, 2, 3, 4], [5]]).windows(3, step=2, partial=True).tolist()
        [[1, 2, 3], [3, 4], [5]]
        """
        where = framing.Windows(at_least(1, size, "size"), at_least(1, step, "step"), partial)
        return self._run(Step(Effect.ROWS, framing.windows, vars(where), where), self)

    def splice(self, left: int, right: int, *, step: int = 1) -> Self:
        """Give each frame the channels of its `left` earlier and `right` later neighbours too.

        Only every `step`-th frame is kept. As in Kaldi's ``splice-feats``, a row's first and last
        frames are repeated to supply the neighbours beyond its ends.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[1, 2, 3]]).splice(1, 1).tolist()
        [[[1, 1, 2], [1, 2, 3], [2, 3, 3]]]
        """
        context = {"left": at_least(0, left, "left"), "right": at_least(0, right, "right")}
        options = {**context, "step": at_least(1, step, "step")}
        spliced = self._run(Step(Effect.LISTS, framing.splice, options, 1 / step), self)
        return subsampled(spliced, step)

    def to_padded(
        self,
        length: int | None = None,
        *,
        fill_value: Any = 0,
        mode: str = "constant",
        side: str = "right",
        truncate: bool = False,
    ) -> DenseT | Any:
        """Pad the lists along the innermost ragged axis to one length, which makes that axis dense.

        With one ragged axis, the result is an array, or a `DenseCollection` for a collection.

        Parameters
        ----------
        length
            The padded length. In memory it defaults to that of the longest list. A collection
            requires it.
        fill_value, mode
            The mode ``"constant"`` pads with `fill_value`. ``"edge"`` repeats the nearest item, and
            uses `fill_value` only for empty lists.
        side
            Where the padding goes, ``"right"`` or ``"left"``.
        truncate
            Whether to cut the end off a list that is longer than `length`, instead of raising
            `ValueError`.
        """
        schema = self._schema
        if length is None:
            if self._is_lazy:
                raise ValueError(
                    "Expected a length, since all partitions must be padded alike. For that of the "
                    f"longest list, pass x.max_size({schema.ragged_axes}).compute()."
                )
            length = self.max_size(schema.ragged_axes)
        return self._apply(
            Effect.ROWWISE,
            padding.to_padded,
            length=at_least(0, length, "length"),
            fill_value=checked_scalar(fill_value, schema.dtype, "fill_value"),
            mode=one_of(("constant", "edge"), mode, "mode"),
            side=one_of(padding.SIDES, side, "side"),
            truncate=truncate,
        )

    @abstractmethod
    def max_size(self, axis: int = 1) -> Any:
        """Return the length of the longest list along `axis`, or 0 if there is none."""

    def _ragged_axis(self, axis: int) -> int:
        """Return `axis` as a non-negative number. It must be ragged."""
        axis = checked_axis(axis, len(self.shape))
        return axis_between(axis, 1, self._schema.ragged_axes, ONLY_RAGGED_AXES)

    def _parent_axis(self, axis: int, reason: str) -> int:
        """Return `axis` as a non-negative number. The axis after it must be ragged."""
        axis = checked_axis(axis, len(self.shape))
        return axis_between(axis, 0, self._schema.ragged_axes - 1, reason)
