"""Local input files: resolve their paths, detect changes to them, and name them in errors."""

from __future__ import annotations

import collections
import contextlib
import glob
import os
import platform
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, TypeAlias

from distrag.formats.compression import DAMAGE_ERRORS, decompressing, is_compressed

Location: TypeAlias = str | os.PathLike[str]
Locations: TypeAlias = Location | Sequence[Location]

_SECOND_NS, _CLOCK_TICK_NS = 10**9, 10**7


def local_path(path: Location) -> Path:
    """Return an absolute path, which is valid whatever a worker's working directory is.

    Raises TypeError for a list of paths, and ValueError for a URL.
    """
    if isinstance(path, list | tuple):
        raise TypeError("Expected one path, got several. Read each, and concatenate the results.")
    if "://" in os.fspath(path):
        raise ValueError(f"Expected a path, got the URL {path}. Only stores and Parquet take URLs.")
    return Path(path).expanduser().absolute()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort names with their numbers compared by value, so that ``part.2`` precedes ``part.10``."""

    def key(name: str) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", name)  # text and numbers alternate
        return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name

    return sorted(names, key=key)


def expanded(name: Location) -> list[str]:
    """Return the paths that a glob matches, in order. Any other name is returned as one path."""
    path = local_path(name)
    pattern = str(Path(name).expanduser())  # The working directory's own name is no pattern.
    matches = [] if path.exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    here = "" if pattern.startswith(os.sep) else f"{Path.cwd()}".rstrip(os.sep) + os.sep
    return [here + match.removesuffix(os.sep) for match in natural_order(matches)] or [str(path)]


def require_each_once(paths: Sequence[str]) -> None:
    """Raise ValueError if a path is repeated, as when two globs overlap."""
    if len(set(paths)) < len(paths):
        ((twice, _),) = collections.Counter(paths).most_common(1)
        raise ValueError(f"Expected each file once, but {twice} is repeated.")


@dataclass(frozen=True)
class File:
    """A local file's path, size and times, recorded so that tasks can detect a later change."""

    path: Path
    size: int
    modified_ns: int
    changed_ns: int
    """The ``ctime``. Programs such as ``cp -p`` can set back the ``mtime``, but not this."""
    ctime_causes: tuple[object, ...] = field(compare=False, repr=False)
    """The host, mode, owner, group and link count. If they differ, so may ``ctime``, harmlessly."""

    @classmethod
    def at(cls, path: Location, **fields: Any) -> Self:
        """Record the current state of the file at `path`. `fields` are those of a subclass."""
        status = (located := local_path(path)).stat()
        # File times advance in ticks. Wait out the current tick, so a later write changes them.
        tick = _CLOCK_TICK_NS if status.st_ctime_ns % _SECOND_NS else _SECOND_NS
        if 0 <= (age := time.time_ns() - status.st_ctime_ns) < tick:
            time.sleep((tick - age) / _SECOND_NS)
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(located, status.st_size, *times, _ctime_causes(status), **fields)

    def __dask_tokenize__(self) -> object:
        return [str(getattr(self, f.name)) for f in fields(self) if f.compare]

    def require_unchanged(self) -> None:
        """Raise OSError if the file has been written or replaced since its state was recorded."""
        status = self.path.stat()
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns) or (
            status.st_ctime_ns != self.changed_ns and _ctime_causes(status) == self.ctime_causes
        ):
            raise OSError(f"{self.path} has changed since it was opened. Open it again.")

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Yield a binary stream of the file's content, decompressed if the name calls for it.

        Raises OSError if the file has changed before or during the block, and ValueError if it
        cannot be decompressed.
        """
        self.require_unchanged()
        with self.path.open("rb") as raw, decompressing(raw, self.path) as stream:
            try:
                yield stream
            except Exception as error:
                self.require_unchanged()
                is_damage = is_compressed(self.path) and isinstance(error, DAMAGE_ERRORS)
                if is_damage and str(self.path) not in str(error):
                    raise ValueError(f"{self.path} cannot be decompressed: {error}") from None
                raise
        self.require_unchanged()


def _ctime_causes(status: os.stat_result) -> tuple[object, ...]:
    return platform.node(), status.st_mode, status.st_uid, status.st_gid, status.st_nlink


@contextlib.contextmanager
def naming_errors(path: object) -> Iterator[None]:
    """Put `path` before the message of any error in the block.

    KeyError, OSError and TypeError keep their base type, and other errors become ValueError.
    ImportError and MemoryError pass through unchanged.
    """
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each library and decompressor has its own exception types
        kind = next((k for k in (KeyError, OSError, TypeError) if isinstance(error, k)), ValueError)
        raise kind(f"{path}: {error.args[0] if kind is KeyError else error}") from error
