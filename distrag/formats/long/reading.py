"""`from_long`, which gathers the lines of a long table into a row for each series.

A lazy source is read once at the call, for its types and a sample of its ids. *Splitters* from the
sample cut the sorted ids into partitions, and an exchange brings each id's lines to its partition.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import dask
import numpy as np

from distrag.arrays import Chunk, Schema, Table, assemble_table, attrs_only, empty_rows, join
from distrag.arrays.core.attrs.pandas_input import is_pandas
from distrag.arrays.core.attrs.text import is_text, to_text
from distrag.arrays.core.exact_integers import require_exact
from distrag.arrays.core.schema import TEXT, dtype_name, named_dtype, table_schema
from distrag.arrays.core.validation import at_least, one_of
from distrag.arrays.steps.long_format import DUPLICATES, LAYOUT, TIME, id_order, in_order, layout_of
from distrag.device import phase
from distrag.formats.arrow.schema import nullable_dtype
from distrag.formats.files import expanded, require_each_once
from distrag.formats.lines import MISSING
from distrag.formats.long.delimited import Delimited
from distrag.formats.long.lines import Roles, as_arrow, grouped, with_index
from distrag.formats.long.parquet import RowGroups, is_parquet, row_groups_at
from distrag.formats.long.times import common_layout, in_unit, require_one_kind
from distrag.graph import TableCollection
from distrag.graph.plans.base import Sizes
from distrag.graph.plans.provenance import provenances_in
from distrag.graph.plans.recipes import FromRecipes
from distrag.graph.runtime import config, lowering
from distrag.graph.runtime.calls import Call, External, Fusion
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange

_SAMPLES_PER_BLOCK = 1024
_CODE = re.compile(r"-?0\d|\+|.*_|-?\d{16,}$")  # It would not survive as a float.
_TRUE, _FALSE = ("True", "TRUE", "true"), ("False", "FALSE", "false")


def from_long(
    frame: Any,
    *,
    id: str | Sequence[str],  # noqa: A002, as tsfresh and others call it
    order: str,
    values: str | Sequence[str],
    row_attrs: str | Sequence[str] = (),
    duplicates: str = "raise",
    npartitions: int | None = None,
    partition_size: int | str | None = None,
) -> Table | TableCollection | Any:
    """Make a row of each series in a table that has one line for each observation, in any order.

    The result has the ragged columns ``"values"`` and ``"time"``. Its rows are sorted by their ids,
    which are attributes, and each row is in the order of time. Dates become int64 ticks, whose type
    and zone ``to_long`` restores.

    Parameters
    ----------
    frame
        A pandas DataFrame, which gives a `Table`. A Dask DataFrame, or paths or globs of CSV or
        Parquet, give a `TableCollection`. This call then reads it once, and so does each job.
    id
        The column, or columns, that tell the series apart. Levels of an index count as columns.
    order
        The column of times: numbers, dates, durations, or text in ISO form.
    values
        A list of columns, which become channels; or one name, for no channel axis.
    row_attrs
        Further columns that are constant within each series, such as its label.
    duplicates
        What to do with lines that have the same id and time: ``"raise"``; take the ``"first"`` or
        the ``"last"``; take their ``"mean"`` or ``"sum"``, without NaN; or ``"keep"`` all.
    npartitions, partition_size
        For a lazy result, the number of partitions or the size of each. Give at most one.

    Examples
    --------
    >>> import pandas as pd
    >>> frame = pd.DataFrame({"shop": ["b", "a", "b"], "day": [2, 1, 1], "sold": [5, 7, 6]})
    >>> t = from_long(frame, id="shop", order="day", values="sold")
    >>> t.row_attrs["shop"].tolist(), t["values"].tolist(), t["time"].tolist()
    (['a', 'b'], [[7], [6, 5]], [[1], [1, 2]])
    """
    channels = values if isinstance(values, str) else _names(values)
    roles = Roles(_names(id), order, channels, _names(row_attrs))
    if not (roles.ids and roles.channels and all(isinstance(name, str) for name in roles.names)):
        raise TypeError(
            f"Expected names of columns, and just one as order, got {id=}, {order=} and {values=}. "
            "If the date and the time are in two columns, join them first."
        )
    if len(set(roles.names)) < len(roles.names):
        raise ValueError(f"Expected each column in one role, got {list(roles.names)}.")
    if "key" in roles.ids and len(roles.ids) > 1:
        raise ValueError(
            "Expected 'key' to be the only id, as it names each row. Rename that column."
        )
    one_of(DUPLICATES, duplicates, "duplicates")
    if npartitions is not None and (partition_size is not None or is_pandas(frame)):
        raise ValueError("Expected npartitions only for a lazy source, and without partition_size.")
    if is_pandas(frame, "DataFrame"):
        rows = grouped(as_arrow(frame, roles), roles)
        return in_order(rows, layout_of(rows), duplicates)
    return _lazily(_Source.of(frame, roles), duplicates, npartitions, partition_size)


def _names(given: Any) -> tuple[str, ...]:
    return tuple(given) if np.iterable(given) and not isinstance(given, str) else (given,)


class _Source(NamedTuple):
    """Lazy lines. Each stream is a `Delimited` file, `RowGroups` or an `External` DataFrame."""

    name: str
    roles: Roles
    streams: list[Any]
    identity: object
    inputs: list[Any]
    untyped: Sequence[str] = ()
    """The columns that are text because their source has no types, and so may be numbers."""

    @classmethod
    def of(cls, given: Any, roles: Roles) -> _Source:
        names = given if isinstance(given, list | tuple) else [given]
        if names and all(isinstance(name, str | os.PathLike) for name in names):
            where = f"{', '.join(map(str, names)):.300}"
            if not any(map(is_parquet, names)):
                paths = [path for name in names for path in expanded(name)]
                require_each_once(list(map(os.path.realpath, paths)))
                files = [Delimited.at(path, roles) for path in paths]
                return cls(where, roles, list(files), files, [], roles.names)
            pieces = row_groups_at(names, roles)
            in_folders = {name for piece in pieces for name, _ in piece.shard.hive_columns}
            return cls(where, roles, list(pieces), pieces, [], sorted(in_folders))
        if not (dask.is_dask_collection(given) and hasattr(given, "reset_index")):
            raise TypeError(
                f"Expected a pandas or Dask DataFrame, or paths, got {type(given).__name__}. "
                "Convert another library's table with its to_pandas()."
            )
        parts = (frame := with_index(given, roles)).to_delayed()
        streams = [External(part.key, part.dask) for part in parts]
        inputs = list(provenances_in(parts[0].dask))
        return cls("the DataFrame", roles, streams, dask.base.tokenize(frame), inputs)


class _Survey(NamedTuple):
    """What one block of lines holds."""

    where: str
    """The file or the partition, for error messages."""
    schema: Schema
    spelt: dict[str, str]
    """For each attribute, the type that its text spells."""
    spellings: dict[str, set[str]]
    """For each attribute, the texts that spell booleans or, but for ids, numbers.

    A stream's blocks share it.
    """
    blank: set[str]
    """The attributes but the ids that are text, all of it empty."""
    sample: Chunk
    """The attributes of some evenly spaced lines."""
    lines: int
    nbytes: int


def _lazily(
    source: _Source, duplicates: str, count: int | None, size: int | str | None
) -> TableCollection:
    roles, token = source.roles, uuid.uuid4().hex
    calls = [
        Call(("long-survey", token, at), _surveys, (stream, roles, at))
        for at, stream in enumerate(source.streams)
    ]
    if not (surveys := list(itertools.chain(*lowering.run(calls, action="from_long")))):
        raise ValueError(f"Expected one or more lines with values in {source.name}, got none.")
    schema, nbytes = _common_schema(surveys, source), sum(s.nbytes for s in surveys)
    count = -(-nbytes // config.partition_bytes(size)) if count is None else count
    count = at_least(1, count, "npartitions")
    splitters = _splitters(surveys, schema, roles, count)

    token = token_of(identity := (source.identity, roles, duplicates, count))
    sends = [
        Call(("from-long", token, "lines", at), _by_partition, (stream, roles, schema, splitters))
        for at, stream in enumerate(source.streams)
    ]
    exchange = Exchange("from-long", token, sends, is_small=nbytes <= config.partition_bytes())
    layout = layout_of(samples := empty_rows(schema))
    received = (exchange.received(index, on_device=True) for index in range(count))
    recipes = [(in_order, rows, layout, duplicates) for rows in received]
    schema = in_order(samples, layout, duplicates).schema  # A mean or a sum may have another type.
    sizes = Sizes(None, np.full(count, -(-sum(survey.lines for survey in surveys) // count)))
    fusion, inputs = Fusion.UNLESS_SHARED, source.inputs
    return TableCollection(
        FromRecipes("from-long", identity, schema, sizes, recipes, fusion, inputs=inputs)
    )


def _blocks(stream: Any, roles: Roles) -> Iterator[Table]:
    """Yield each block of a stream that has lines, with a row for each of its ids."""
    is_file = isinstance(stream, Delimited | RowGroups)
    for lines in filter(len, stream() if is_file else [as_arrow(stream, roles)]):
        with stream.naming_lines() if is_file else contextlib.nullcontext():
            rows = grouped(lines, roles)
        if len(rows):
            yield rows


@phase("read")
def _surveys(stream: Any, roles: Roles, index: int) -> list[_Survey]:
    where = stream.path if isinstance(stream, Delimited | RowGroups) else f"partition {index}"
    spellings: dict[str, set[str]] = {name: set() for name in (*roles.ids, *roles.attrs)}

    def survey(rows: Table) -> _Survey:
        splits = rows[TIME].row_splits()
        marks = np.linspace(0, splits[-1], _SAMPLES_PER_BLOCK, endpoint=False)
        sample = rows._labels._take_rows(np.searchsorted(splits, marks, "right") - 1)
        spelt = {
            name: _spelt_type(_without_point_zero(attr) if name in roles.ids else attr)
            for name, attr in rows.row_attrs.items()
        }
        for name, kind in spelt.items():
            if kind == "bool" or (kind != TEXT and name in roles.attrs):
                spellings[name].update(rows.row_attrs[name].tolist())
        blank = {name for name in roles.attrs if _is_blank(rows.row_attrs[name])}
        lines = int(splits[-1])
        return _Survey(where, rows.schema, spelt, spellings, blank, sample, lines, rows.nbytes)

    return list(map(survey, _blocks(stream, roles)))


def _is_blank(attr: Any) -> bool:
    return is_text(attr) and bool((attr == "").all())


def _spelt_type(attr: Any) -> str:
    """Return the type of the values that text spells, or `TEXT`. A code such as 007 is text."""
    if not is_text(attr):
        return TEXT
    if np.isin(attr, _TRUE + _FALSE).all():
        return "bool"
    with contextlib.suppress(OverflowError, ValueError):
        if (attr.astype(np.int64).astype(str) == attr).all():
            return "int64"
    with contextlib.suppress(ValueError):
        _as_floats(attr)
        return TEXT if any(map(_CODE.match, attr.tolist())) else "float64"
    return TEXT


def _without_point_zero(attr: Any) -> Any:
    """Spell whole numbers plainly. pandas writes them as 1.0 from a column that had a gap."""
    if not is_text(attr):
        return attr
    return np.where(np.strings.endswith(attr, ".0"), np.strings.slice(attr, -2), attr)


def _as_floats(text: Any) -> Any:
    for spellings, number in (("", *MISSING), "nan"), (_TRUE, "1"), (_FALSE, "0"):
        text = np.where(np.isin(text, spellings), number, text)
    return text.astype(float)


def _spellings(surveys: Sequence[_Survey], name: str) -> set[str]:
    by_stream = {id(survey.spellings): survey.spellings[name] for survey in surveys}
    return set[str]().union(*by_stream.values()) - {"", *MISSING}


def _would_merge(texts: set[str]) -> bool:
    """Tell whether two of an attribute's texts spell the same float, as 1.1 and 1.10 do."""
    if booleans := texts.intersection(_TRUE + _FALSE):
        return booleans != texts  # Among numbers, they would pass for 1 and 0.
    if all(text.removesuffix(".0").lstrip("-").isdigit() for text in texts):
        return False  # Among whole numbers alone, 1 and 1.0 are no two codes.
    bits = np.fromiter(map(float, texts), np.float64).view(np.int64)  # so that -0.0 is not 0.0
    return len(np.unique(bits)) < len(texts)


def _common_schema(surveys: Sequence[_Survey], source: _Source) -> Schema:
    """Return a schema that holds every block."""
    first, fields = surveys[0].schema, {}
    for name, schema in first.fields:
        others = [dict(survey.schema.fields)[name] for survey in surveys]
        fields[name] = replace(schema, dtype=np.result_type(*(other.dtype for other in others)))
    layout = common_layout([(survey.where, _layout_in(survey.schema)) for survey in surveys])
    fields[TIME] = fields[TIME].with_metadata({LAYOUT: layout})
    attrs = [(name, _attr_type(name, surveys, source)) for name, _ in first.row_attrs]
    return table_schema(tuple(attrs), fields)


def _attr_type(name: str, surveys: Sequence[_Survey], source: _Source) -> str:
    """Return the name of a type that holds an attribute of every block."""
    if name in source.untyped:
        spelt = {survey.spelt[name] for survey in surveys}
        if name in source.roles.ids and spelt != {"int64"}:
            # The ids True and true are two series, and TRUE alone may be a name.
            is_flag = _spellings(surveys, name) in map(set, zip(_TRUE, _FALSE, strict=True))
            return "bool" if is_flag and spelt == {"bool"} else TEXT
        if spelt in ({"int64"}, {"bool"}):
            return spelt.pop()
        return TEXT if TEXT in spelt or _would_merge(_spellings(surveys, name)) else "float64"
    # A file in which the attribute has no value does not show its type.
    typed = [survey for survey in surveys if name not in survey.blank]
    dtypes = [named_dtype(dict(survey.schema.row_attrs)[name]) for survey in typed]
    require_one_kind(
        name, [(s.where, _layout_in(s.schema), d) for s, d in zip(typed, dtypes, strict=True)]
    )
    dtype = np.result_type(*set(dtypes) or [str])
    return dtype_name(dtype if len(typed) == len(surveys) else nullable_dtype(dtype))


def _layout_in(schema: Schema) -> Any:
    return schema.by_column[TIME].metadata.entries[LAYOUT]


def _attrs_as(schema: Schema, rows: Chunk | Table) -> Chunk:
    attrs = {
        name: _converted(rows.row_attrs[name], named_dtype(kind)) for name, kind in schema.row_attrs
    }
    return attrs_only(attrs, len(rows))


def _converted(values: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "U":
        text = to_text(values)
        return np.where(np.isnan(values), "", text) if values.dtype.kind == "f" else text
    if is_text(values) and dtype.kind == "b":
        return np.isin(values, _TRUE)
    if is_text(values) and dtype.kind == "f":
        values = values.astype(np.int64) if _spelt_type(values) == "int64" else _as_floats(values)
    elif dtype.kind == "i":
        values = _without_point_zero(values)
    elif dtype.kind in "Mm":  # Text among times is blank.
        return np.full(len(values), "NaT", dtype) if is_text(values) else in_unit(values, dtype)
    require_exact(values, dtype, "Other lines of that column need floats. Convert it first.")
    return values.astype(dtype, copy=False)


def _splitters(surveys: Sequence[_Survey], schema: Schema, roles: Roles, count: int) -> Chunk:
    """Pick the id at which each partition but the first begins."""
    sample = join([_attrs_as(schema, survey.sample) for survey in surveys])
    order = id_order(sample, roles.ids)
    ends = np.cumsum(np.repeat([survey.lines for survey in surveys], _SAMPLES_PER_BLOCK)[order])
    return sample._take_rows(order[np.searchsorted(ends, np.arange(1, count) * (ends[-1] / count))])


def _by_partition(stream: Any, roles: Roles, schema: Schema, splitters: Chunk) -> Iterator[Pieces]:
    """Yield each block's rows in the order of their ids, cut at the splitters."""
    yield Pieces.whole(empty_rows(schema.for_tasks))
    for rows in _blocks(stream, roles):
        labels = _attrs_as(schema, rows)
        arrays = {name: column.values for name, column in rows._chunks.items()}
        if unit := _layout_in(schema).get("type"):
            times = arrays[TIME].view(layout_of(rows)["type"])
            arrays[TIME] = in_unit(times, np.dtype(unit)).view(np.int64)
        columns = {
            name: rows._chunks[name]._like(_converted(arrays[name], field.dtype))
            for name, field in schema.fields
        }
        # A splitter comes before the rows of its own id, since the sort is stable.
        order = id_order(join([splitters, labels]), roles.ids) - len(splitters)
        cuts = np.flatnonzero(order < 0) - np.arange(len(splitters))
        table = assemble_table(labels.row_attrs, columns)._take_rows(order[order >= 0])
        yield Pieces(table, np.concatenate([[0], cuts, [len(rows)]]))
