"""The subcommands ``knn`` and ``search``, which write the nearest matches as CSV."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import dask
import numpy as np
from numpy.typing import NDArray

import distrag as dr
from distrag.arrays.core.attrs.text import is_text, to_text
from distrag.arrays.core.attrs.vocabulary import VOCABULARY
from distrag.arrays.core.validation import positive
from distrag.arrays.methods.backend import refuse_table
from distrag.cli import sources
from distrag.formats.atomic_output import writing
from distrag.formats.spreadsheets import write_csv
from distrag.kernels.dtw.sequences import METRICS
from distrag.metrics.names import MEASURES

_WINDOWS = "a radius in frames, as 10, or a fraction, as 0.1"
_METRICS = f"one of {', '.join(dict.fromkeys([*MEASURES, *METRICS]))}, or as in msm:c=0.5,window=9"


def knn(options: argparse.Namespace) -> None:
    """Write each query's nearest rows as CSV, and the error rate if there are labels."""

    def find(queries: Any, corpus: Any, **exclusions: Any) -> Any:
        measure = _measure(options, queries)
        return dr.knn(queries, corpus, k=options.k, metric=measure, **exclusions)

    _report(find, options)


def _measure(options: argparse.Namespace, queries: Any) -> dr.metrics.Measure:
    """Return the measure of ``--metric`` and the flags. For sequences, a cost's name means DTW."""
    is_ragged = isinstance(queries, dr.RaggedCollection)
    for_sequences = "levenshtein" if VOCABULARY in queries.metadata else "dtw"
    name, given = options.metric or _metric(for_sequences if is_ragged else "euclidean")
    if name in METRICS and (is_ragged or name not in MEASURES):
        if name in MEASURES:
            print(f"the rows are sequences, so this is DTW with the cost {name}", file=sys.stderr)
        name, given = "dtw", {"cost": name, **given}
    flags = {"window": options.window, "root": options.root or None}
    flags["normalize"] = options.normalize or None
    for key, value in flags.items():
        if value is not None and given.setdefault(key, value) is not value:
            raise ValueError(f"Expected {key} in --metric or as --{key}, got both.")
    known = [field.name for field in dataclasses.fields(MEASURES[name])]
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"{name} takes no {unknown[0]}. It takes {', '.join(known) or 'nothing'}.")
    return MEASURES[name](**given)


def _metric(text: str) -> tuple[str, dict[str, Any]]:
    """Parse a name and its parameters, as in ``twe:nu=0.01,lam=2``."""
    name, _, listed = text.partition(":")
    pairs = [pair.strip().partition("=") for pair in listed.split(",") if listed]
    if name not in (*MEASURES, *METRICS) or not all(value for *_, value in pairs):
        raise argparse.ArgumentTypeError(f"expected {_METRICS}, got {text!r}")
    return name, {key: _parameter(value) for key, _, value in pairs}


def _parameter(text: str) -> Any:
    try:
        return _window(text)
    except argparse.ArgumentTypeError:
        return {"true": True, "false": False}.get(text.lower(), text)


def search(options: argparse.Namespace) -> None:
    """Write each query's matches inside rows as CSV, with their starts and stops."""
    k = 1 if options.k is None and options.max_distance is None else options.k
    shared = {"k": k, "limit_slope": not options.free_slope}
    shared |= {name: vars(options)[name] for name in ("metric", "root", "normalize")}
    others = {"max_distance": options.max_distance, "window": options.window}
    if options.frame_shift is not None:
        positive(options.frame_shift, "--frame-shift")
    if not options.once_per_row:
        spans = {"standardize": options.standardize_spans}
        _report(functools.partial(dr.dtw.matches, **shared, **others, **spans), options)
    elif options.standardize_spans or any(value is not None for value in others.values()):
        raise ValueError(
            "--once-per-row does not go with --max-distance, --standardize-spans or --window."
        )
    else:
        _report(functools.partial(dr.dtw.search, **shared), options)


def _report(find: Callable[..., Any], options: argparse.Namespace) -> None:
    """Call `find` on the queries and the corpus, and write a line for each query and rank."""
    with _output(options) as file:
        with sources.with_progress(options):
            sides = sources.open_all([options.queries, options.corpus], options)
            queries, corpus = (_prepared(side, options) for side in sides)
            shift = _frame_shift(queries, corpus, options)
            shared = ("exclude_self", "exclude_same")
            found = find(queries, corpus, **{key: vars(options)[key] for key in shared})
            distances, indices, *span = map(_as_ragged, dask.compute(*found))
            label, numbers = options.label or "label", indices.row_ids()
            ranks = np.arange(len(numbers)) - indices.row_splits()[numbers]
            bounds = {name: at.values for name, at in zip(("start", "stop"), span, strict=False)}
            columns = {
                **_columns("query", queries, numbers, label),
                "rank": ranks + 1,
                **_columns("neighbour", corpus, indices.values, label),
                **bounds,
                "distance": distances.values,
                # Rounding drops the noise of binary fractions, as in 3 * 0.1.
                **{
                    f"{name}_seconds": np.round(at * shift, 9)
                    for name, at in bounds.items()
                    if shift
                },
            }
        write_csv(columns, file)
    if lost := np.count_nonzero(indices.lengths() == 0):
        _print_why_no_hit(f"{lost:,} of {len(indices):,} queries", corpus, options)
    if (label in queries.row_attrs) != (label in corpus.row_attrs):
        print(f"no error rate, since only one side has {label!r}", file=sys.stderr)
    elif label in queries.row_attrs and len(indices):
        nearest = np.full(len(indices), len(corpus))
        nearest[numbers[ranks == 0]] = indices.values[ranks == 0]
        _print_error_rate(queries.row_attrs[label], corpus.row_attrs[label], nearest)


def _as_ragged(field: Any) -> dr.Ragged:
    """Return a result, which is ragged or a matrix, as ragged rows on the host."""
    if isinstance(field, dr.Ragged):
        return field.to("cpu")
    return dr.Ragged(field.ravel(), np.arange(len(field) + 1) * field.shape[1])


def _frame_shift(queries: Any, corpus: Any, options: argparse.Namespace) -> Any:
    """Return the seconds from one frame of the corpus to the next, or None if they are unknown."""
    if options.command != "search":
        return None
    own, other = (side.metadata.get("frame_shift") for side in (queries, corpus))
    if None not in (own, other) and own != other:
        print(f"the queries' frame shift is {own} s, and the corpus's {other} s", file=sys.stderr)
    shift = options.frame_shift or other
    if shift is not None:
        positive(shift, "the corpus's metadata['frame_shift']")
    return shift


def _print_why_no_hit(queries: str, corpus: Any, options: argparse.Namespace) -> None:
    reason = "that near"
    if options.max_distance is None:
        reason = "of enough finite frames"
        if not options.free_slope:
            reason += ": a hit has over half as many as its query"
        reason += f". Each of the corpus's {len(corpus):,} rows is a sequence"
        if options.standardize:
            reason += ", and --standardize makes all of a row NaN if it has a gap"
    print(f"no hit for {queries}, for want of a span {reason}", file=sys.stderr)


def _print_error_rate(truth: NDArray[Any], labels: NDArray[Any], nearest: NDArray[Any]) -> None:
    """Print the share of the queries whose `truth` differs from the label of their nearest row.

    A query with no neighbour has ``len(labels)`` in `nearest`, and counts as wrong.
    """
    if is_text(truth) or is_text(labels):
        truth, labels = to_text(truth), to_text(labels)
    is_found = nearest < len(labels)
    lost = np.count_nonzero(~is_found)
    wrong = lost + np.count_nonzero(truth[is_found] != labels[nearest[is_found]])
    reason = f", {lost:,} of them for want of a finite distance" if lost else ""
    print(f"{wrong:,} of {len(truth):,} wrong ({wrong / len(truth):.2%}){reason}", file=sys.stderr)
    if wrong == len(truth) and set(truth.tolist()).isdisjoint(labels.tolist()):
        print("the two sides share no label; as text, 1 and 1.0 differ", file=sys.stderr)


def add_commands(new_command: Callable[..., argparse.ArgumentParser]) -> None:
    """Register ``knn`` and ``search``, and their options."""
    _add_options(parser := new_command(knn))
    parser.add_argument("-k", type=int, default=1, help="neighbours for each query (default: 1)")
    parser.add_argument("--window", type=_window, help=_WINDOWS)
    about = f"{_METRICS} (default: dtw, levenshtein or euclidean, to suit the rows)"
    parser.add_argument("--metric", type=_metric, help=about)
    _add_options(parser := new_command(search))
    add = parser.add_argument
    add("-k", type=int, help="matches for each query (default: 1, or all up to --max-distance)")
    add("--metric", choices=METRICS, default="sqeuclidean", help="(default: %(default)s)")
    add("--max-distance", type=float, metavar="DISTANCE", help="keep only matches this near")
    add("--free-slope", action="store_true", help="let a match have any length")
    add("--once-per-row", action="store_true", help="keep only the best match in each row")
    about = "give each span of the query's length mean 0 and variance 1, as the UCR suite does"
    add("--standardize-spans", action="store_true", help=about)
    add("--window", type=_window, help=f"with --standardize-spans, {_WINDOWS}")
    about = "for times in seconds (default: the corpus's metadata frame_shift)"
    add("--frame-shift", type=float, metavar="SECONDS", help=about)


def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("queries", help="a store or a file")
    add("corpus", help="the store or file to look in")
    add("-o", "--output", metavar="FILE", help="the default is standard output")
    add("--mode", choices=("w-", "w"), default="w-", help="create (default) or replace that file")
    add("--label", metavar="NAME", help="the attribute that holds the classes (default: label)")
    add("--standardize", action="store_true", help="give each row's channels mean 0, variance 1")
    add("--root", action="store_true", help="take each distance's square root")
    about = "divide each distance by the sum of both lengths, or in a search by the query's length"
    add("--normalize", action="store_true", help=about)
    add("--exclude-self", action="store_true", help="never match query i with row i")
    add("--exclude-same", metavar="NAME", help="never match rows that agree in this attribute")
    sources.add_options(parser)


def _window(text: str) -> float:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected {_WINDOWS}, got {text!r}") from None


def _prepared(rows: Any, options: argparse.Namespace) -> Any:
    """Check the queries or the corpus, and standardize them if the options ask for that."""
    sources.require_array(rows, options.command)
    if options.label:
        rows._require_attr(options.label)
    refuse_table(rows)
    needs_sequences = options.command == "search" or options.standardize
    if needs_sequences and not isinstance(rows, dr.RaggedCollection):
        raise TypeError(f"Expected a sequence in each row, got a {type(rows).__name__}.")
    return rows.standardize() if options.standardize else rows


def _columns(side: str, rows: Any, numbers: NDArray[np.int64], label: str) -> dict[str, Any]:
    """Return the CSV columns of one side: the row numbers, and those rows' keys and labels.

    The number ``len(rows)`` stands for "no neighbour", and gives blank cells.
    """
    names = [name for name in dict.fromkeys(("key", label)) if name in rows.row_attrs]
    attrs = {f"{side}_{name}": np.append(to_text(rows.row_attrs[name]), "") for name in names}
    is_missing = numbers == len(rows)
    cells = np.where(is_missing, "", numbers.astype(str)) if is_missing.any() else numbers
    return {side: cells} | {name: attr[numbers] for name, attr in attrs.items()}


@contextlib.contextmanager
def _output(options: argparse.Namespace) -> Iterator[TextIO]:
    if options.output in (None, "-"):
        yield sys.stdout
        return
    if options.mode == "w-" and Path(options.output).expanduser().exists():
        raise FileExistsError(f"{options.output} exists already. Pass --mode w to replace it.")
    # The byte-order mark tells Excel that the file is UTF-8.
    with writing(options.output) as file, io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
        yield text
