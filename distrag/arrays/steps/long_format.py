"""Tables of series, and the long format, which has one line for each observation."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.channel_names import channel_names_in
from distrag.arrays.core.attrs.text import to_text
from distrag.arrays.core.chunk import Chunk, assemble
from distrag.arrays.core.table_chunk import TableChunk, assemble_table
from distrag.arrays.core.validation import first_true
from distrag.arrays.steps.checks import require_same_lists
from distrag.arrays.steps.missing import statistic_of
from distrag.arrays.steps.ordering import run_starts
from distrag.arrays.steps.row_order import stable_order
from distrag.device import Array, namespace, to_device, to_host, using_device_of
from distrag.kernels import segments
from distrag.kernels.gather import Runs

VALUES, TIME = "values", "time"
LAYOUT = "long"
"""The entry in the metadata of the column of times that has the long table's names and types."""
DUPLICATES = "raise", "first", "last", "mean", "sum", "keep"


def in_order(rows: Any, layout: Mapping[str, Any], duplicates: str) -> Any:
    """Sort rows by their ids, join those with equal ids, and sort each by its times."""
    order = id_order(rows, layout["id"])
    labels, firsts = _merged(rows._labels._take_rows(order), layout["id"])
    values, times = rows._chunks[VALUES], rows._chunks[TIME]
    with using_device_of(times.values):
        order, splits = to_device(order, rows.device), times._value_splits()
        by_id = Runs.of(splits[order], splits[order + 1] - splits[order])
        splits, ticks = by_id.splits[to_device(firsts, rows.device)], by_id.gather(times.values)
        by_time = Runs.single(segments.argsort(ticks[:, None], splits, descending=False)[:, 0])
        ticks, frames = by_time.gather(ticks), by_time.gather(by_id.gather(values.values))
        if duplicates != "keep":
            series = assemble(ticks, [splits], labels.row_attrs)
            starts, (splits,) = run_starts(series)
            if duplicates == "raise" and len(starts) <= len(ticks):
                raise _repeated(series, starts, layout)
            if duplicates != "raise":
                ticks, frames = ticks[starts[:-1]], _combined(frames, starts, duplicates)
    times = assemble(ticks, [splits], {})._with_metadata(times._metadata)
    values = assemble(frames, [splits], {})._with_metadata(values._metadata)
    attrs = {**labels.row_attrs}
    attrs.setdefault("key", _key_of(attrs, layout["id"]))  # By it, other calls check their pairing.
    return assemble_table(attrs, {VALUES: values, TIME: times})


def id_order(rows: Any, ids: Sequence[str]) -> Any:
    """Return the stable order of rows by the attributes `ids`."""
    keys = [rows.row_attrs[name] for name in ids]
    return stable_order(keys, descending=[False] * len(keys), device="cpu")


def _key_of(attrs: Mapping[str, Any], ids: Sequence[str]) -> Any:
    """Return the only id, or else the ids as text between slashes."""
    if len(ids) == 1:
        return attrs[ids[0]]
    parts = zip(*(to_text(attrs[name]).tolist() for name in ids), strict=True)
    keys = ("/".join(text.replace("%", "%25").replace("/", "%2F") for text in row) for row in parts)
    return np.array(list(keys), object)


def _merged(labels: Chunk, ids: Sequence[str]) -> tuple[Chunk, NDArray[np.int64]]:
    """Keep one of each run of equal ids. Also return where the runs start, and the last ends."""
    attrs, is_first = labels.row_attrs, np.ones(len(labels) + 1, bool)
    is_first[1:-1] = np.any([attrs[name][1:] != attrs[name][:-1] for name in ids], axis=0)
    for name, attr in attrs.items():
        is_known = attr == attr
        differs = (attr[1:] != attr[:-1]) & (is_known[1:] | is_known[:-1])
        if (at := first_true(differs & ~is_first[1:-1])) is not None:
            raise ValueError(
                f"Expected one {name!r} for each series, but {_id_of(labels, at, ids)} has "
                f"{attr[at : at + 2].tolist()}. If it changes with time, it belongs in values."
            )
    firsts = np.flatnonzero(is_first)
    return labels._take_rows(firsts[:-1]), firsts


def _combined(frames: Array, starts: Array, how: str) -> Array:
    """Combine the frames of each run. A channel is NaN only if it is in all of them."""
    xp, flat = namespace(frames), frames.reshape(len(frames), math.prod(frames.shape[1:]))
    is_known = flat == flat
    if how in ("first", "last"):
        places = xp.where(is_known, xp.arange(len(flat))[:, None], len(flat) * (how == "first") - 1)
        results = flat[
            segments.extreme(places, starts, largest=how == "last"), xp.arange(flat.shape[1])
        ]
    else:
        results = statistic_of(how, flat.dtype, skipna=True).of(flat, starts)
    if flat.dtype.kind == "f":
        results = xp.where(segments.total(is_known, starts) > 0, results, np.nan)
    return results.reshape(len(results), *frames.shape[1:])


def _repeated(series: Chunk, starts: Array, layout: Mapping[str, Any]) -> ValueError:
    frame = int(starts[(starts[1:] - starts[:-1] > 1).argmax()])
    row = int((series._value_splits() <= frame).sum()) - 1
    (time,) = _as_times(to_host(series.values[frame : frame + 1]), layout)
    return ValueError(
        f"Expected each time once in a series, but {_id_of(series, row, layout['id'])} has {time} "
        "again. If more columns tell series apart, add them to id. Otherwise pass duplicates= as "
        f"one of {', '.join(map(repr, DUPLICATES[1:]))}."
    )


def _id_of(rows: Chunk, row: int, ids: Sequence[str]) -> str:
    return ", ".join(
        f"{name}={rows.row_attrs[name][row : row + 1].tolist()[0]!r:.200}" for name in ids
    )


def layout_of(table: Any) -> Mapping[str, Any]:
    """Return what `from_long` noted of the table that it read, or nothing."""
    times = table._schema.by_column.get(TIME)
    return times.metadata.entries.get(LAYOUT, {}) if times else {}


def not_ticks(metadata: Mapping[str, Any]) -> TypeError:
    """Return the error for a date or a duration as an operand of rows with this metadata."""
    if not (kind := metadata.get(LAYOUT, {}).get("type")):
        return TypeError("Expected numbers as operands, got a date or a duration.")
    unit = np.datetime_data(kind)[0]
    return TypeError(
        f"Expected ticks of {kind}, got a date or a duration. Convert a date, in UTC if the times "
        f"have a zone, with np.datetime64(date, {unit!r}).astype(int), or a duration with "
        f"np.timedelta64(duration, {unit!r}).astype(int)."
    )


def to_long(table: Any) -> Any:
    """Return a pandas DataFrame with a line for each frame of a table's ragged columns."""
    import pandas as pd

    layout, chunks = layout_of(table), table.to("cpu")._chunks
    ragged = [column for column in chunks.values() if column.ragged_axes]
    if not ragged or any(c.ragged_axes > 1 or c.schema.is_sparse for c in ragged):
        raise TypeError("Expected columns with one ragged axis, and dense ones. See to_pandas.")
    for column in ragged[1:]:
        require_same_lists(ragged[0], column, 1)
    rows, ids = ragged[0].ragged_shape.row_ids(1), layout.get("id", [])
    attrs = {name: _in_zone(attr[rows], name, layout) for name, attr in _attrs_of(table, layout)}
    lines = [(name, attrs[name]) for name in ids if name in attrs]
    for name, column in sorted(chunks.items(), key=lambda item: item[0] != TIME):
        values = column.values if column.ragged_axes else column.values[rows]
        names = channel_names_in(column._metadata.entries)
        if name == TIME and layout:
            lines.append((layout["order"], _as_times(values, layout)))
        elif name == VALUES and values.ndim == 1 and isinstance(layout.get("values"), str):
            lines.append((layout["values"], values))
        elif name == VALUES and values.ndim == 2 and len(names) == values.shape[1] > 0:
            lines += zip(names, values.T, strict=True)
        else:
            lines += _numbered(name, values)
    lines += [(name, attr) for name, attr in attrs.items() if name not in ids]
    return pd.DataFrame(_by_name(lines))


def to_pandas(table: TableChunk, results: Mapping[str, Any], layout: Mapping[str, Any]) -> Any:
    """Return a pandas DataFrame with a line for each row: its attributes, then its `results`."""
    import pandas as pd

    columns = [(name, _in_zone(attr, name, layout)) for name, attr in _attrs_of(table, layout)]
    for name, result in results.items():
        columns += _numbered(name, result) if result.ndim > 1 else [(name, result)]
    frame = pd.DataFrame(_by_name(columns), index=range(len(table)))
    for index in layout.get("id", []), ["key"], ["obs_names"]:
        if index and all(name in table.row_attrs for name in index):
            return frame.set_index(index)
    return frame


def _attrs_of(table: TableChunk, layout: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the attributes, except a key that only repeats the ids."""
    attrs, ids = dict(table.row_attrs), layout.get("id", ["key"])
    has_both = "key" not in (*ids, *layout.get("row_attrs", ())) and {"key", *ids} <= attrs.keys()
    if has_both and np.array_equal(attrs["key"], _key_of(attrs, ids)):
        del attrs["key"]
    # A collection sorts its attributes by name, so the order that was asked for is restored.
    asked = [name for name in layout.get("row_attrs", ()) if name in attrs]
    return [(name, attrs[name]) for name in dict.fromkeys([*asked, *attrs])]


def _numbered(name: str, values: NDArray[Any]) -> list[tuple[str, Any]]:
    """Return a column for each channel, whose name ends in its index."""
    return [
        ("_".join(map(str, [name, *at])), values[:, *at]) for at in np.ndindex(values.shape[1:])
    ]


def _as_times(ticks: NDArray[Any], layout: Mapping[str, Any]) -> Any:
    if "type" not in layout or ticks.dtype != np.int64:
        return ticks
    return _in_zone(ticks.view(layout["type"]), layout["order"], layout)


def _in_zone(column: NDArray[Any], name: str, layout: Mapping[str, Any]) -> Any:
    """Give a column of times the zone that it was read with, if any."""
    import pandas as pd

    zone = layout.get("zones", {}).get(name)
    return (
        pd.DatetimeIndex(column, tz="UTC").tz_convert(zone)
        if zone and column.dtype.kind == "M"
        else column
    )


def _by_name(columns: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in columns]
    if len(set(names)) < len(names):
        name = collections.Counter(names).most_common(1)[0][0]
        raise ValueError(f"Two columns or attributes would both be named {name!r}. Rename one.")
    return dict(columns)
