"""Read a Kaldi data directory as a table."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.text import as_text
from distrag.arrays.core.validation import one_of, positive
from distrag.formats.audio.reading import AudioOptions, read_audio
from distrag.formats.files import Location, local_path
from distrag.formats.kaldi.reading import read_kaldi
from distrag.formats.kaldi.segments import Segment, Segments
from distrag.formats.kaldi.tables import table_lines
from distrag.formats.lines import TextFile
from distrag.graph import TableCollection

SCRIPTS = {"feats": "feats.scp", "audio": "wav.scp"}
"""The file behind each column, in the order of preference."""

_OTHER_TABLE = re.compile(r"utt2(?!(?:spk|dur|num_frames|key)$)(\w+)")


def read_kaldi_dir(
    path: Location,
    *,
    column: Literal["feats", "audio"] | None = None,
    **options: Unpack[AudioOptions],
) -> TableCollection:
    """Read a Kaldi data directory as a table, with a row for each utterance.

    The attributes are ``key`` and, as far as their files are there, ``text``, ``speaker``,
    ``gender``, ``duration``, and ``recording``, ``start`` and ``end`` from ``segments``. Any other
    file ``utt2NAME`` gives the attribute ``NAME``, as text. Each file must have every utterance.

    Parameters
    ----------
    path
        The directory.
    column
        The table's column: ``"feats"``, from ``feats.scp``, or ``"audio"``, from ``wav.scp`` and
        any ``segments``. The default is the first of those that the directory has.
    **options
        For audio: `rate`, `channel` and `on_error`, as in `read_audio`.
    """
    folder = local_path(path)
    if not (found := columns_in(folder)):
        folder.stat()  # raises if nothing is there
        raise FileNotFoundError(f"Expected a folder with feats.scp or wav.scp, got {folder}.")
    name = found[0] if column is None else one_of(tuple(SCRIPTS), column, "column")
    segments = folder / "segments" if (folder / "segments").exists() else None
    rows: Any
    if name == "audio":
        rows = read_audio(folder / "wav.scp", segments=segments, **options)
    elif given := [option for option, value in options.items() if value is not None]:
        raise ValueError(f"Expected {given[0]}= only with column='audio', since feats.scp is read.")
    else:
        rows = read_kaldi(folder / "feats.scp").with_metadata(frame_shift=_frame_shift(folder))

    keys = rows.row_attrs["key"].tolist()
    attrs = _of_utterances(folder, keys) | (_of_segments(segments, keys) if segments else {})
    if name == "audio":
        attrs["duration"] = rows.lengths().compute() / rows.metadata["rate"]
    elif (folder / "utt2dur").exists():
        attrs["duration"] = np.array(_looked_up(folder / "utt2dur", keys, _seconds))
    return rows.with_row_attrs(**attrs)._as_table(name)  # type: ignore[no-any-return]


def columns_in(folder: Path) -> list[str]:
    """Return the columns that a folder could give. There are none unless it is a data directory."""
    return [name for name, script in SCRIPTS.items() if (folder / script).is_file()]


def _of_utterances(folder: Path, keys: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Return the attributes that are text."""
    matches = filter(None, (_OTHER_TABLE.fullmatch(path.name) for path in sorted(folder.iterdir())))
    files = {match[1]: match[0] for match in matches} | {"text": "text", "speaker": "utt2spk"}
    attrs = {
        name: _looked_up(folder / file, keys, _word if name == "speaker" else str)
        for name, file in files.items()
        if (folder / file).is_file()
    }
    if (lists := folder / "spk2utt").exists():
        speakers = _picked(_speakers_by_utterance(TextFile.at(lists)), keys, lists)
        for key, one, other in zip(
            keys, attrs.setdefault("speaker", speakers), speakers, strict=True
        ):
            if one != other:
                raise ValueError(
                    f"Expected utt2spk and spk2utt in {folder} to agree, but they give {key!r} the "
                    f"speakers {one!r} and {other!r}. Remove the one that is out of date."
                )
    if "speaker" in attrs and (folder / "spk2gender").exists():
        attrs["gender"] = _looked_up(folder / "spk2gender", attrs["speaker"], _word)
    return {name: as_text(values) for name, values in attrs.items()}


def _of_segments(path: Path, keys: Sequence[str]) -> dict[str, NDArray[Any]]:
    segments = Segments.read(path)
    by_key: dict[str, Segment] = {}
    for segment in segments.lines:
        if by_key.setdefault(segment.utterance, segment) is not segment:
            raise segments.error(
                segment, f"expected each key once, got {segment.utterance!r} again."
            )
    own = Segments(segments.file, _picked(by_key, keys, path))
    starts, ends = own.times
    return {"recording": own.attrs["recording"], "start": starts, "end": ends}


def _speakers_by_utterance(file: TextFile) -> dict[str, str]:
    return {key: speaker for _, speaker, keys in table_lines(file) for key in keys.split()}


def _looked_up(path: Path, keys: Sequence[str], parse: Any) -> list[Any]:
    """Return the parsed value that a table has for each key."""
    file, values = TextFile.at(path), []
    lines = {key: (line, value) for line, key, value in table_lines(file)}
    for line, value in _picked(lines, keys, path):
        try:
            values.append(parse(value))
        except ValueError as error:
            raise file.error(line, error) from None
    return values


def _picked(table: Mapping[str, Any], keys: Sequence[str], path: Path) -> list[Any]:
    if missing := [key for key in keys if key not in table]:
        raise KeyError(
            f"Expected a key and a space to begin a line of {path} for each of {len(keys):,} keys, "
            f"but it lacks {len(missing):,}, such as {missing[0]!r}. Kaldi's utils/fix_data_dir.sh "
            "keeps the utterances that all files have."
        )
    return [table[key] for key in keys]


def _word(text: str) -> str:
    if len(text.split()) != 1:
        raise ValueError(f"expected one word after the key, got {text!r:.200}.")
    return text


def _seconds(text: str) -> float:
    try:
        if 0 <= (seconds := float(text)) < np.inf and "_" not in text:
            return seconds
    except ValueError:
        pass
    raise ValueError(f"expected seconds such as 1.5, got {text!r:.200}.")


def _frame_shift(folder: Path) -> float | None:
    if not (folder / "frame_shift").exists():
        return None
    file = TextFile.at(folder / "frame_shift")
    if len(lines := list(file.lines())) != 1:
        raise ValueError(f"Expected one line in {file.path}, got {len(lines)}.")
    with file.parsing(lines[0]) as text:
        return positive(_seconds(text), "the frame shift")
