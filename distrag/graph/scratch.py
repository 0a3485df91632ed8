"""Temporary files through which tasks pass rows to each other."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from distrag.graph import settings
from distrag.store import Folder, folder_at
from distrag.store.folder import random_id

_SIGN = "in-use"


@dataclass(frozen=True)
class Scratch:
    """A new folder under ``distrag.scratch``, as the first argument of calls.

    A job that distrag runs itself replaces it by one that is `in_use` for just that job. Where Dask
    runs the graph, there is no telling when the job ends, so the folder lasts as long as the
    object that the client made.
    """

    root: Folder
    name: str
    has_sign: bool = False

    @classmethod
    def lasting(cls) -> Scratch:
        """Name a folder, which goes when the result does or the process ends."""
        scratch = cls(folder_at(settings.scratch()), _new_name())
        weakref.finalize(scratch, scratch.root.remove, scratch.name)
        return scratch

    @classmethod
    @contextlib.contextmanager
    def in_use(cls) -> Iterator[Scratch]:
        """Make a folder, and remove it afterwards."""
        scratch = cls(folder_at(settings.scratch()), _new_name(), has_sign=True)
        try:
            scratch.root.write(f"{scratch._sign}/{_SIGN}", b"")
            yield scratch
        finally:
            scratch.root.remove(scratch._sign)  # first, for tasks that are still running to see
            scratch.root.remove(scratch.name)

    @contextlib.contextmanager
    def new_group(self) -> Iterator[str]:
        """Give a task a path to write under. One that outlives a failed job cleans up itself."""
        if self._is_gone:
            raise FileNotFoundError(
                f"This worker cannot see the scratch folder {self.root}/{self.name}. Set "
                "distrag.scratch to a path or a URL that the client and all workers share."
            )
        try:
            yield f"{self.name}/{random_id()}"
        finally:
            if self._is_gone:
                self.root.remove(self.name)

    @property
    def _sign(self) -> str:
        return f"{self.name}/{_SIGN}"

    @property
    def _is_gone(self) -> bool:
        return self.has_sign and not self.root.exists(f"{self._sign}/{_SIGN}")


def _new_name() -> str:
    return f"distrag-scratch-{random_id()}"
