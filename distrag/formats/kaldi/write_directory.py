"""Write a table as a Kaldi data directory."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrag.arrays import Table
from distrag.arrays.core.attrs.text import to_text
from distrag.arrays.core.attrs.timing import FRAME_SHIFT, FULL_SCALE, RATE
from distrag.formats.atomic_output import replacing
from distrag.formats.extras import required
from distrag.formats.files import Location, local_path
from distrag.formats.kaldi import writing
from distrag.formats.kaldi.read_directory import SCRIPTS
from distrag.formats.kaldi.reading import read_kaldi
from distrag.formats.writer_input import parts_of
from distrag.graph import TableCollection

_Tables = dict[str, Mapping[str, object]]
"""Each file's values by their keys."""

_SEGMENT = "recording", "start", "end"
_FILES = {"text": "text", "speaker": "utt2spk", "duration": "utt2dur"}
_MAX_UNFRAMED_SECONDS = 0.1
_MAX_OVERSHOOT = 2  # Resampling and lossy codecs go a little past full scale.


def write_kaldi_dir(
    table: Table | TableCollection, path: Location, *, compression: int | None = None
) -> None:
    """Write a table as a new Kaldi data directory, which appears only once it is complete.

    The attributes go to the files from which `read_kaldi_dir` reads them, sorted as Kaldi demands.
    Without ``speaker``, each utterance is its own speaker.

    Parameters
    ----------
    table
        It has the attribute ``key``, and the column ``"feats"``, ``"audio"`` or both. Features go
        to ``feats.ark``. Each row of audio is rounded to 16 bits, and becomes a WAV file.
    path
        The directory, which must not exist. Its scp files refer to it by its absolute path.
    compression
        One of Kaldi's methods, for the features. See `write_kaldi`.
    """
    _require_columns(table, compression)
    if (target := local_path(path)).exists():
        raise FileExistsError(f"{target} exists already. Write to a new path, or remove it first.")
    attrs = {name: to_text(attr).tolist() for name, attr in table.row_attrs.items()}
    tables = _tables_of(attrs, has_own_recordings="audio" in table.columns)
    with replacing(target) as draft:
        draft.mkdir()
        if "feats" in table.columns:
            given = tables.get("utt2dur", {})
            tables |= _write_feats(table["feats"], draft, target, compression, given)
        if "audio" in table.columns:
            tables |= _write_audio(table["audio"], draft, target)
        for name, values in tables.items():
            lines = (f"{key} {values[key]}".rstrip() + "\n" for key in sorted(values))
            (draft / name).write_bytes("".join(lines).encode())


def _require_columns(table: Any, compression: int | None) -> None:
    if not isinstance(table, Table | TableCollection):
        raise TypeError(
            f"Expected a table, got {type(table).__name__}. Make one with dr.table({{'feats': x}})."
        )
    if others := [name for name in table.columns if name not in SCRIPTS]:
        raise ValueError(
            f"Expected only the columns 'feats' and 'audio', got {others}. Drop those, and write "
            "them with write_kaldi."
        )
    if "key" not in table.row_attrs:
        raise KeyError(f"Expected the attribute 'key', but the table has {list(table.row_attrs)}.")
    if "feats" in table.columns and (table["feats"].ndim != 3 or table["feats"].shape[1]):
        raise TypeError(
            f"Expected ragged rows of (frames, channels) as 'feats', got {table['feats']!r}."
        )
    if compression is not None and "feats" not in table.columns:
        raise ValueError("Expected compression only with the column 'feats'.")


def _tables_of(attrs: dict[str, list[str]], *, has_own_recordings: bool) -> _Tables:
    """Return the files that hold the attributes. Raise ValueError if Kaldi would refuse them."""
    keys = attrs.pop("key")
    speakers = attrs.setdefault("speaker", keys)
    _require_words(itertools.chain(keys, speakers, attrs.get("recording", ())))
    tables: _Tables = {"spk2utt": _utterances_by_speaker(keys, speakers)}
    if "gender" in attrs:
        tables["spk2gender"] = _genders(speakers, attrs.pop("gender"))
    # Beside one file for each utterance, Kaldi would apply the segments a second time.
    if not has_own_recordings and attrs.keys() >= set(_SEGMENT):
        fields = zip(*map(attrs.pop, _SEGMENT), strict=True)
        tables["segments"] = dict(zip(keys, map(" ".join, fields), strict=True))
    for name, values in attrs.items():
        if not re.fullmatch(r"\w+", name) or name in ("spk", "dur", "num_frames"):
            raise ValueError(f"The attribute {name!r} cannot be written as utt2{name}. Rename it.")
        lines = (" ".join(value.split()) for value in values)
        tables[_FILES.get(name, f"utt2{name}")] = dict(zip(keys, lines, strict=True))
    return tables


def _require_words(names: Iterable[str]) -> None:
    for name in itertools.filterfalse(writing.KEY.fullmatch, names):
        raise ValueError(
            "Expected keys, speakers and recordings of 1 to 250 characters and no space, got "
            f"{name!r:.200}."
        )


def _utterances_by_speaker(keys: Sequence[str], speakers: Sequence[str]) -> dict[str, str]:
    # Python orders text by code points, as the C locale orders UTF-8.
    pairs = sorted(zip(keys, speakers, strict=True))
    for (key, speaker), (next_key, next_speaker) in itertools.pairwise(pairs):
        if key == next_key:
            raise ValueError(f"Expected each key once, but {key!r} repeats.")
        if speaker > next_speaker:
            raise ValueError(
                f"Kaldi needs keys that sort as their speakers do, but {key!r} of {speaker!r} "
                f"comes before {next_key!r} of {next_speaker!r}. Begin each key with its speaker "
                "and a hyphen, through with_row_attrs."
            )
    groups = itertools.groupby(pairs, lambda pair: pair[1])
    return {speaker: " ".join(key for key, _ in group) for speaker, group in groups}


def _genders(speakers: Sequence[str], genders: Sequence[str]) -> dict[str, str]:
    found = dict(zip(speakers, genders, strict=True))
    for speaker, gender in zip(speakers, genders, strict=True):
        if gender not in ("f", "m") or gender != found[speaker]:
            raise ValueError(
                f"Kaldi needs one gender for each speaker, 'f' or 'm', but {speaker!r} has "
                f"{sorted({gender, found[speaker]})}. Change that attribute, or rename it."
            )
    return found


def _write_feats(
    feats: Any, draft: Path, target: Path, compression: int | None, durations: Mapping[str, Any]
) -> _Tables:
    with (draft / "feats.ark").open("wb") as file:
        offsets = writing.write_records(file, writing.records_of(feats, compression=compression))
    written = read_kaldi(draft / "feats.ark", kind="matrix")  # Its headers spare a second job.
    lengths = dict(zip(offsets, written.lengths().compute().tolist(), strict=True))
    places = {key: f"{target / 'feats.ark'}:{offset}" for key, offset in offsets.items()}
    tables: _Tables = {"feats.scp": places, "utt2num_frames": lengths}
    if shift := feats.metadata.get(FRAME_SHIFT):
        (draft / "frame_shift").write_text(f"{shift}\n")
        tables["utt2dur"] = {
            key: _duration(n * shift, durations.get(key)) for key, n in lengths.items()
        }
    return tables


def _duration(of_frames: float, given: str | None) -> object:
    """Return the attribute, which counts the audio past the last frame, unless rows were cut."""
    is_current = given is not None and abs(float(given) - of_frames) <= _MAX_UNFRAMED_SECONDS
    return given if is_current else round(of_frames, 6)


def _write_audio(waves: Any, draft: Path, target: Path) -> _Tables:
    rate, is_float = waves.metadata.get(RATE), waves.dtype.kind == "f"
    if waves.shape[1:] != (None,) or not (is_float or waves.dtype == np.int16):
        raise TypeError(f"Expected waveforms of one channel, floats or int16, got {waves!r}.")
    if not isinstance(rate, int | float) or rate <= 0 or rate % 1:
        raise ValueError(f"Expected a whole number as metadata['rate'] of 'audio', got {rate}.")
    (draft / "wav").mkdir()
    paths, durations = dict[str, Path](), dict[str, float]()
    for part in parts_of(waves):
        for key, wave in zip(map(str, part.row_attrs["key"]), part, strict=True):
            name = f"wav/{len(paths)}.wav"  # A key may hold a slash.
            samples = _in_16_bits(wave, key) if is_float else wave
            required("soundfile").write(draft / name, samples, int(rate), "PCM_16")
            paths[key], durations[key] = target / name, len(wave) / rate
    return {"wav.scp": paths, "utt2dur": durations, "reco2dur": durations}


def _in_16_bits(wave: Any, key: str) -> Any:
    if not (abs(wave) <= _MAX_OVERSHOOT).all():
        raise ValueError(f"Expected samples from -1 to 1, but {key!r} has {abs(wave).max()}.")
    scaled = np.rint(wave.astype(np.float32) * FULL_SCALE)
    return scaled.clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)
