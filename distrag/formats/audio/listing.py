"""Find the audio files that a ``wav.scp``, a folder, a glob or a list names, and their keys."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from distrag.formats.compression import format_ending
from distrag.formats.files import (
    Location,
    Locations,
    expanded,
    local_path,
    natural_order,
    require_each_once,
)
from distrag.formats.kaldi.locations import candidates, is_pipe, locate
from distrag.formats.kaldi.tables import table_lines
from distrag.formats.lines import TextFile

# soundfile cannot read those of the last line. They are listed so that none is left out unseen.
ENDINGS = (
    *(".wav", ".flac", ".sph", ".opus", ".mp3", ".ogg", ".oga", ".nist", ".w64", ".rf64"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf"),
    *(".m4a", ".aac", ".wma", ".webm", ".amr", ".shn", ".wv1", ".wv2"),
)
_OFFSET = re.compile(r":\d+$")


def audio_files(source: Locations) -> dict[str, str]:
    """Return each file's absolute path by its key."""
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    if scripts := list(filter(is_script, given)):
        if len(given) > 1:
            raise ValueError(
                f"Expected {scripts[0]} alone. Read each, and concatenate the results."
            )
        files = _in_script(TextFile.at(os.fspath(scripts[0]).removeprefix("scp:")))
    else:
        files = _by_key([path for name in given for path in _expanded(name)])
    if not files:
        raise ValueError(f"Expected one or more audio files in {source!s:.200}, got none.")
    return files


def is_script(name: Location) -> bool:
    """Tell whether a name is that of an scp."""
    return os.fspath(name).startswith("scp:") or format_ending(name) == ".scp"


def _in_script(script: TextFile) -> dict[str, str]:
    files = {}
    for line, key, location in table_lines(script):
        with script.parsing(line):
            if not location:
                raise ValueError("expected a key, a space and a path.")
            if is_pipe(location):
                raise ValueError(
                    f"expected a path, got the pipe {location!r:.200}, which is never run. Put the "
                    "file's path in its place: WAV, FLAC, SPHERE, Opus and MP3 are read as they "
                    "are, and rate= resamples. For the two sides of a call, end each line of "
                    "segments with its channel, A or B. Run any other command yourself, and list "
                    "the files that it writes."
                )
            if _OFFSET.search(location) and not candidates(Path(location), script.path.parent):
                raise ValueError(
                    f"expected an audio file, got {location!r:.200}, which is an offset into an "
                    "ark. Audio in an ark is not read. Write each recording to a file of its own, "
                    "as with kaldiio.load_scp and soundfile.write, and list those."
                )
            is_absolute = location.startswith(os.sep)  # The workers then look for it, side by side.
            files[key] = (
                location if is_absolute else str(locate(Path(location), script.path.parent))
            )
    return files


def _expanded(name: Location) -> list[str]:
    """Return the audio in a folder and below it, the files that a glob matches, or one file."""
    if (folder := local_path(name)).is_dir():
        found, is_open = natural_order(_files_below(str(folder))), True
    else:
        found, is_open = expanded(name), os.fspath(name).endswith("*")  # or it tells the ending
    return [path for path in found if not is_open or path.lower().endswith(ENDINGS)]


def _files_below(folder: str) -> Iterator[str]:
    """Yield the files outside hidden folders. Unlike a glob, raise if a folder cannot be read."""
    for entry in list(os.scandir(folder)):
        if not entry.name.startswith(".") and entry.name != "lost+found":  # Only root reads that.
            is_folder = Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()
            yield from _files_below(entry.path) if is_folder else [entry.path]


def _by_key(paths: list[str]) -> dict[str, str]:
    """Name files by the shortest of three forms that tells them all apart."""
    bare = [os.path.splitext(path)[0] for path in paths]  # noqa: PTH122, since Path is slow
    if len(set(names := list(map(os.path.basename, bare)))) == len(paths):
        return dict(zip(names, paths, strict=True))
    require_each_once(paths)
    root = os.path.commonpath(list(map(os.path.dirname, paths)))
    names = bare if len(set(bare)) == len(paths) else paths
    return {os.path.relpath(name, root): path for name, path in zip(names, paths, strict=True)}
