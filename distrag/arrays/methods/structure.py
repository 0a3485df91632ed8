"""Changing the lists that values are in."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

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
from distrag.arrays.methods.indexing import Indexing
from distrag.arrays.methods.numpy_functions import NO_RAGGED_ARRAY, NumPyFunctions
from distrag.arrays.steps import Effect, Step, axes, framing, padding
from distrag.device import to_host


class Structure(Indexing, NumPyFunctions):
    """Measuring, regrouping, cutting along time, and padding."""

    __slots__ = ()

    @abstractmethod
    def _transposed(self, step: Step) -> Any: ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"Ragged rows make no NumPy array by themselves. {NO_RAGGED_ARRAY}")

    def lengths(self, axis: int = 1) -> Any:
        """Return the length of each row, or, in their parents' shape, of each list along `axis`."""
        return self._apply(Effect.MEASURE, axes.lengths, axis=self._ragged_axis(axis))

    def remove_axis(self, axis: int) -> Any:
        """Remove the items on `axis`, and move their children up.

        On axis 0, the children become the rows, and each gets its old row's attributes.

        Examples
        --------
        >>> from distrag import Ragged
        >>> r = Ragged.from_nested([[[1, 2], [3]], [[4]]])
        >>> r.remove_axis(0).tolist(), r.remove_axis(1).tolist()
        ([[1, 2], [3], [4]], [[1, 2, 3], [4]])
        """
        axis = self._parent_axis(
            axis, "Only items that are lists can be removed; see also x[:, 0]."
        )
        return self._apply(Effect.LISTS if axis else Effect.ROWS, axes.remove_axis, axis=axis)

    def expand_dims(self, axis: int) -> Any:
        """Insert an axis of size 1, as NumPy does. It is ragged if a ragged one follows."""
        return self[(*[slice(None)] * checked_axis(axis, len(self.shape) + 1), None)]

    def transpose(self, *, pad: bool = False) -> Any:
        """Swap axes 0 and 1. Rows must be equally long, unless `pad` may add empty lists.

        The result has no attributes.
        """
        if pad and self._schema.ragged_axes == 1:
            raise ValueError("Expected two ragged axes to pad with empty lists. See to_padded.")
        return self._transposed(Step(Effect.ROWS, axes.transpose, {"pad": pad}))

    def drop_empty(self, axis: int = 0) -> Any:
        """Drop the items on `axis` that have no children. A list of empty lists has some."""
        axis = self._parent_axis(axis, "Only lists can be empty.")
        return self[self.lengths(axis + 1) > 0]

    def spans(self, rows: ArrayLike, starts: ArrayLike, stops: ArrayLike) -> Any:
        """Return a row for each span: ``x[row, start:stop]``, which must lie within the row.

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

    def windows(self, size: int, *, step: int = 1, partial: bool = False) -> Any:
        """Make a row of every window of `size` along axis 1. Each has its old row's attributes.

        Windows start `step` apart. Items that no whole window reaches are left out, unless
        `partial` allows a last, shorter one.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[1, 2, 3, 4], [5]]).windows(3, step=2, partial=True).tolist()
        [[1, 2, 3], [3, 4], [5]]
        """
        options = {"size": at_least(1, size, "size"), "step": at_least(1, step, "step")}
        return self._apply(Effect.ROWS, framing.windows, **options, partial=partial)

    def splice(self, left: int, right: int, *, step: int = 1) -> Any:
        """Join the channels of `left` earlier and `right` later frames to every `step`-th frame.

        A row's first and last frames stand in for those beyond its ends, as in Kaldi.

        Examples
        --------
        >>> from distrag import Ragged
        >>> Ragged.from_nested([[1, 2, 3]]).splice(1, 1).tolist()
        [[[1, 1, 2], [1, 2, 3], [2, 3, 3]]]
        """
        context = {"left": at_least(0, left, "left"), "right": at_least(0, right, "right")}
        return self._apply(Effect.LISTS, framing.splice, **context, step=at_least(1, step, "step"))

    def to_padded(
        self,
        length: int | None = None,
        *,
        fill_value: Any = 0,
        mode: str = "constant",
        side: str = "right",
        truncate: bool = False,
    ) -> Any:
        """Make the innermost ragged axis dense.

        Parameters
        ----------
        length
            Its new size. In memory, the default is the longest list's.
        fill_value, mode
            ``"constant"`` pads with the value. ``"edge"`` repeats the nearest item, and has the
            value only for empty lists.
        side
            Where the padding goes, ``"right"`` or ``"left"``.
        truncate
            Whether a longer list loses its last items. Otherwise it is an error.
        """
        schema = self._schema
        if length is None and self._is_lazy:
            raise ValueError(
                "Expected a length, which all partitions share. The longest list's is "
                f"max_size({schema.ragged_axes}).compute()."
            )
        return self._apply(
            Effect.ROWWISE,
            padding.to_padded,
            length=at_least(
                0, self.max_size(schema.ragged_axes) if length is None else length, "length"
            ),
            fill_value=checked_scalar(fill_value, schema.dtype, "fill_value"),
            mode=one_of(("constant", "edge"), mode, "mode"),
            side=one_of(padding.SIDES, side, "side"),
            truncate=truncate,
        )

    @abstractmethod
    def max_size(self, axis: int = 1) -> Any:
        """Return the length of the longest list along `axis`, or 0 if there is none."""

    def _ragged_axis(self, axis: int) -> int:
        axis = checked_axis(axis, len(self.shape))
        return axis_between(axis, 1, self._schema.ragged_axes, ONLY_RAGGED_AXES)

    def _parent_axis(self, axis: int, reason: str) -> int:
        axis = checked_axis(axis, len(self.shape))
        return axis_between(axis, 0, self._schema.ragged_axes - 1, reason)
