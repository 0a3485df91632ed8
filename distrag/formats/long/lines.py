"""Group the lines of an Arrow table into a row for each id."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Table, assemble, assemble_table
from distrag.arrays.core.attrs.channel_names import CHANNEL_NAMES
from distrag.arrays.core.attrs.metadata import Metadata
from distrag.arrays.core.exact_integers import require_exact
from distrag.arrays.steps.long_format import LAYOUT, TIME, VALUES
from distrag.formats.arrow.columns import columns_of
from distrag.formats.arrow.values import attr_of
from distrag.formats.extras import required
from distrag.formats.lines import MISSING
from distrag.kernels import csr
from distrag.kernels.gather import Runs

_ROUNDS = "Read that column on its own, or convert it to floats first."


class FieldError(ValueError):
    """A column has a bad value. With its text, a file's reader can find the line."""

    def __init__(self, message: str, column: str = "", text: str = "") -> None:
        super().__init__(message)
        self.column, self.text = column, text


@dataclass(frozen=True)
class Roles:
    """The names of the columns to read. One name as `values` gives no channel axis."""

    ids: tuple[str, ...]
    order: str
    values: tuple[str, ...] | str
    attrs: tuple[str, ...]

    @property
    def channels(self) -> tuple[str, ...]:
        """The columns of values."""
        return (self.values,) if isinstance(self.values, str) else self.values

    @property
    def names(self) -> tuple[str, ...]:
        """All the columns."""
        return *self.ids, self.order, *self.channels, *self.attrs

    def require_among(self, columns: Sequence[Any]) -> None:
        """Raise unless each name is that of exactly one of `columns`."""
        for name in self.names:
            if list(columns).count(name) != 1:
                raise KeyError(f"Expected one column named {name!r} among {list(columns)!r:.500}.")


def as_arrow(frame: Any, roles: Roles) -> Any:
    """Return the wanted columns of a pandas DataFrame, or of its index, as an Arrow table."""
    pa, frame = required("pyarrow"), with_index(frame, roles)
    columns = {}
    for name in roles.names:
        try:
            columns[name] = pa.array(frame[name], from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise TypeError(
                f"Expected values of one type in the column {name!r}: {error}"
            ) from None
    return pa.table(columns)


def with_index(frame: Any, roles: Roles) -> Any:
    """Return a pandas or Dask DataFrame in which the wanted levels of the index are columns."""
    levels = getattr(frame, "_meta", frame).index.names
    if any(name in levels and name not in frame.columns for name in roles.names):
        frame = frame.reset_index()
    roles.require_among(frame.columns)
    return frame[list(roles.names)]


def grouped(lines: Any, roles: Roles) -> Table:
    """Return a row for each distinct id with its attributes. It has its lines in their order."""
    lines = _without_blanks(_in_plain_types(lines, roles), roles)
    codes, count = _codes([lines[name] for name in (*roles.ids, *roles.attrs)])
    # As a sparse matrix of lines by ids, whose transpose is a counting sort.
    one_hot = np.ones(len(codes), bool), codes, np.arange(len(codes) + 1), count
    _, order, splits, _ = csr.transpose(csr.Matrix(*one_hot))
    runs, firsts = Runs.single(order.astype(np.int64)), order[splits[:-1]]
    attrs = {n: attr_of(lines[n].take(firsts), n) for n in (*roles.ids, *roles.attrs)}

    clock = _parsed_times(lines[roles.order], roles.order)
    times, unit = _ticks(clock, roles.order)
    types = {**dict(zip(roles.names, lines.schema.types, strict=True)), roles.order: clock.type}
    types = {name: getattr(kind, "value_type", kind) for name, kind in types.items()}  # categories
    zones = {name: kind.tz for name, kind in types.items() if getattr(kind, "tz", None)}
    channels = [_numbers(lines[name], name) for name in roles.channels]
    dtype = np.result_type(*channels)
    for channel in channels:
        require_exact(channel, dtype, _ROUNDS)
    values = channels[0] if isinstance(roles.values, str) else np.stack(channels, 1, dtype=dtype)
    layout = {
        "id": roles.ids,
        "order": roles.order,
        "values": roles.values,
        "row_attrs": roles.attrs,
        "zones": zones,
        **unit,
    }
    names = {} if isinstance(roles.values, str) else {CHANNEL_NAMES: roles.values}
    columns = {
        VALUES: assemble(runs.gather(values), [splits], {})._with_metadata(Metadata.of(names)),
        TIME: assemble(runs.gather(times), [splits], {})._with_metadata(
            Metadata.of({LAYOUT: layout})
        ),
    }
    return assemble_table(attrs, columns)  # type: ignore[no-any-return]


def _in_plain_types(lines: Any, roles: Roles) -> Any:
    """Convert what only some writers produce, and refuse a type that cannot fill its role."""
    pa, compute = required("pyarrow"), required("pyarrow.compute")
    for leaf in columns_of(lines.schema):
        if leaf.extension == "pandas.period":
            raise TypeError(f"Expected times in {leaf.name!r}, got periods. Use dt.to_timestamp().")
    columns = {}
    for name in roles.names:
        column, is_attr = lines[name], name in (*roles.ids, *roles.attrs)
        if pa.types.is_string_view(column.type) or (is_attr and pa.types.is_null(column.type)):
            column = column.cast(pa.large_string())
        elif name in roles.ids and pa.types.is_floating(column.type):
            column = compute.if_else(compute.is_nan(column), None, column)
        if is_attr:
            attr_of(column[:0], name)  # Grouping would fail on lists or UUIDs with no word why.
        columns[name] = column
    return pa.table(columns)


def _without_blanks(lines: Any, roles: Roles) -> Any:
    """Drop the lines that are empty in every column. Raise if another lacks an id or a time."""
    compute = required("pyarrow.compute")
    if all(column.null_count for column in lines.columns):
        lines = lines.filter(np.any([column.is_valid() for column in lines.columns], axis=0))
    for name in (*roles.ids, roles.order):
        if lines[name].null_count:
            line = lines.filter(compute.is_null(lines[name]))[:1].to_pylist()[0]
            raise FieldError(
                f"Expected {name!r} in every line, but it is missing in {line!r:.300}. Drop such "
                "lines, as with dropna, or fill it in.",
                name,
            )
    return lines


def _codes(columns: Sequence[Any]) -> tuple[NDArray[Any], int]:
    """Return a number for each line, equal where all the columns are, and how many differ."""
    pa, codes, count = required("pyarrow"), None, 1
    for column in columns:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        own, own_count = _encoded(column)
        if codes is not None:
            own, own_count = _encoded(pa.chunked_array([codes.astype(np.int64) * own_count + own]))
        codes, count = own, own_count
    return np.asarray(codes, csr.index_type(count)), count


def _encoded(column: Any) -> tuple[NDArray[Any], int]:
    if not len(column):  # pyarrow 17 cannot combine an empty dictionary of large strings.
        return np.empty(0, np.int32), 0
    encoded = column.dictionary_encode("encode").combine_chunks()
    return encoded.indices.to_numpy(), len(encoded.dictionary)


def _parsed_times(column: Any, name: str) -> Any:
    """Return a column of times as numbers, timestamps or durations."""
    pa, compute = required("pyarrow"), required("pyarrow.compute")
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if _is_text(column):
        expected = "numbers, or ISO times such as 2024-01-31 23:59, all with or without an offset"
        advice = "Read other forms with pandas.to_datetime(..., format=...) or to_timedelta."
        types = pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")
        days = compute.replace_substring_regex(column, r"^(\d{4}-(0[1-9]|1[0-2]))$", r"\1-01")
        column = _parsed(days, name, types, f"Expected {expected} in {name!r}, got {{}}. {advice}")
    return column.cast(pa.timestamp("ms")) if pa.types.is_date(column.type) else column


def _ticks(column: Any, name: str) -> tuple[NDArray[Any], dict[str, str]]:
    """Return times as numbers. If they count ticks, also return their NumPy type."""
    pa = required("pyarrow")
    if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
        return column.cast(pa.int64()).to_numpy(), {"type": str(column[:0].to_numpy().dtype)}
    if np.isnan(times := _numbers(column, name)).any():
        raise ValueError(f"Expected {name!r} in every line, but some have NaN.")
    return times, {}


def _numbers(column: Any, name: str) -> NDArray[Any]:
    """Return a column as numbers, with NaN for any that is missing."""
    pa, compute = required("pyarrow"), required("pyarrow.compute")
    if _is_text(column):
        column = compute.if_else(compute.is_in(column, pa.array(MISSING)), None, column)
        advice = (
            "Numbers have a decimal point, and no other separator or unit. If that marks a missing "
            "value, read the file with pandas' or Dask's read_csv(na_values=...)."
        )
        types = pa.int64(), pa.float64(), pa.bool_()
        column = _parsed(column, name, types, f"Expected numbers in {name!r}, got {{}}. {advice}")
    elif pa.types.is_null(column.type) or pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    is_plain = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
    if not (is_plain or pa.types.is_boolean(column.type)):
        raise TypeError(f"Expected numbers in the column {name!r}, got {column.type}. Convert it.")
    is_as_it_is = not column.null_count or pa.types.is_floating(column.type)
    return column.to_numpy() if is_as_it_is else attr_of(column, name)


def _is_text(column: Any) -> bool:
    types = required("pyarrow").types
    return bool(types.is_string(column.type) or types.is_large_string(column.type))


def _parsed(text: Any, name: str, types: Sequence[Any], complaint: str) -> Any:
    """Cast text to the first type that holds all of it. Otherwise name a value that stands out."""

    def cast(some: Any) -> Any:
        for kind in types:
            with contextlib.suppress(ValueError):
                some[:16].cast(kind)  # A cast that fails is slow, so a few values go first.
                return some.cast(kind)
        return None

    if (parsed := cast(text)) is not None:
        return parsed
    good, bad = 0, len(text)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if cast(text[:middle]) is None else (middle, bad)
    value = text[good].as_py()
    raise FieldError(complaint.replace("{}", f"{value!r:.100}"), name, value)
