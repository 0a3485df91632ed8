"""The text tables of a data folder, such as ``utt2spk`` and ``segments``."""

from __future__ import annotations

import math
from typing import Any

import dask
import numpy as np

from distrag.arrays.indices import first_true, real_number
from distrag.arrays.keys import find_keys
from distrag.arrays.methods.indexing import keys_of
from distrag.formats.files import Location
from distrag.formats.lines import TextFile

_MOST_SECONDS_PAST_THE_END = 0.5  # as in Kaldi's extract-segments


def with_tables(rows: Any, /, **tables: Location) -> Any:
    """Add an attribute from each table, as in ``with_tables(x, speaker="utt2spk")``.

    A line is a key, a space and the text of its value. Every row's key must be there, once.
    """
    keys, places = np.unique(keys_of(rows, "key"), return_inverse=True)
    attrs = {}
    for name, path in tables.items():
        file = TextFile.at(path)
        lines = [[*file.text(line).split(None, 1), "", ""] for line in file.lines()]
        own, values = (np.array([line[at].strip() for line in lines], str) for at in (0, 1))
        attrs[name] = values[find_keys(own, keys, f"the first words of {file.path}")][places]
    return rows.with_row_attrs(**attrs)


def cut_segments(recordings: Any, path: Location, *, frame_shift: float = 0.01) -> Any:
    """Return a row for each line of ``segments``: an utterance, its recording, its start and end.

    Times are seconds, rounded to frames that start `frame_shift` seconds apart: for a waveform, one
    over its sample rate. An end of -1 is the recording's. The result has the utterances as ``key``,
    and the old keys as ``recording``. Lazy recordings are measured first.
    """
    if not (frame_shift := real_number(frame_shift, "frame_shift")) > 0:
        raise ValueError(f"Expected frame_shift to be seconds above 0, got {frame_shift!r}.")
    file, names, times = TextFile.at(path), [], []
    if not (lines := list(file.lines())):
        raise ValueError(f"Expected segments in {file.path}, but it is empty.")
    for line in lines:
        words = file.text(line).split()
        try:
            start, end = map(float, words[2:4])
        except ValueError:
            start = end = math.nan
        if len(words) > 5 or not (0 <= start < math.inf and (start <= end < math.inf or end == -1)):
            raise file.error(
                line, "expected an utterance, a recording, a start and a later end, between spaces."
            )
        names.append(words[:2])
        times.append((start, end))
    utterances, sources = np.array(names, str).T
    rows = find_keys(keys_of(recordings, "key"), sources, "the recordings")
    lengths = np.array(dask.compute(recordings.lengths())[0].tolist(), np.int64)[rows]
    starts, stops = np.floor(np.transpose(times) / frame_shift + 0.5)
    stops = np.where([end == -1 for _, end in times], lengths, stops)
    is_outside = (starts > lengths) | (stops > lengths + _MOST_SECONDS_PAST_THE_END / frame_shift)
    if (at := first_true(is_outside)) is not None:
        raise file.error(
            lines[at], f"the recording has only {lengths[at]} frames of {frame_shift} s."
        )
    spans = recordings.spans(
        rows, starts.astype(np.int64), np.minimum(stops, lengths).astype(np.int64)
    )
    return spans.with_row_attrs(key=utterances, recording=sources)
