"""Local files, which must not change while they are read, and their names in errors."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, TypeAlias

from distrag.formats.compression import DAMAGE_ERRORS, decompressing, is_compressed

Location: TypeAlias = str | os.PathLike[str]

_SECOND_NS, _CLOCK_TICK_NS = 10**9, 10**7


def local_path(path: Location) -> Path:
    """Return a path that means the same in a worker's working directory."""
    if isinstance(path, list | tuple):
        raise TypeError("Expected one path, got several. Read each, and concatenate the results.")
    if "://" in os.fspath(path):
        raise ValueError(f"Expected a path, got the URL {path}. Only stores and Parquet take URLs.")
    return Path(path).expanduser().absolute()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort names with their numbers compared by value, so that ``part.2`` precedes ``part.10``."""

    def key(name: str) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", name)  # text and numbers in turn
        return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name

    return sorted(names, key=key)


@dataclass(frozen=True)
class File:
    """A local file as it was when it was opened."""

    path: Path
    size: int
    modified_ns: int
    changed_ns: int
    """Its ``ctime``, which no program can set back, as ``cp -p`` and ``tar`` do the ``mtime``."""
    circumstances: tuple[object, ...] = field(compare=False, repr=False)
    """What else gives it another ``ctime``: being another host's copy, ``chmod`` and the like."""

    @classmethod
    def at(cls, path: Location, **fields: Any) -> Self:
        """Locate a file."""
        status = (located := local_path(path)).stat()
        # File times move in ticks. Once this one is over, any further write will show.
        tick = _CLOCK_TICK_NS if status.st_ctime_ns % _SECOND_NS else _SECOND_NS
        if 0 <= (age := time.time_ns() - status.st_ctime_ns) < tick:
            time.sleep((tick - age) / _SECOND_NS)
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(located, status.st_size, *times, _circumstances(status), **fields)

    def __dask_tokenize__(self) -> object:
        return [str(getattr(self, own.name)) for own in fields(self) if own.compare]

    def require_unchanged(self) -> None:
        """Raise OSError if the file has been written or replaced since it was located."""
        status = self.path.stat()
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns) or (
            status.st_ctime_ns != self.changed_ns and _circumstances(status) == self.circumstances
        ):
            raise OSError(f"{self.path} has changed since it was opened. Open it again.")

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Open it for its bytes, which are decompressed if its name says so.

        It must be unchanged both before the block and after it.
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


def _circumstances(status: os.stat_result) -> tuple[object, ...]:
    return platform.node(), status.st_mode, status.st_uid, status.st_gid, status.st_nlink


@contextlib.contextmanager
def naming_file(path: object) -> Iterator[None]:
    """Put a file's name before what a library says of it."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        kind = next((k for k in (KeyError, OSError, TypeError) if isinstance(error, k)), ValueError)
        raise kind(f"{path}: {error.args[0] if kind is KeyError else error}") from error
