"""Pages: immutable files that list parts, so that an append need not repeat all earlier ones.

A manifest lists a few parts itself. When an append finds it full, those parts move to a new page,
and a second new page lists all such pages. So a manifest stays small, and opening a version reads
about one file for every 16 appends. A page belongs to the write that made it, as a part does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from distrag.store import json_files
from distrag.store.errors import CorruptStoreError, NewerFormatError
from distrag.store.folders.base import ADVICE_ON_DAMAGE, Folder
from distrag.store.manifest import Manifest, Page, entries_from_json
from distrag.store.part import MALFORMED, Part
from distrag.store.versions import reading_version

GROUP_SUFFIX = "-pages"
_BACKUP_SUFFIX = "_backup"
_MAX_PARTS_IN_A_MANIFEST = 16
_MAX_PAGES_IN_A_PAGE = 64
_THREADS = 16

_Entries = tuple[Part | Page, ...]


def parts_of(folder: Folder, manifest: Manifest, seen: set[str] | None = None) -> list[Part]:
    """Return a version's parts in order. Raises `ExpiredVersionError` or `CorruptStoreError`.

    `seen` collects the paths of pages. The parts behind a page that it has already are left out.
    """
    contents, level = dict[str, _Entries](), manifest.entries
    skipped = set[str]() if seen is None else seen
    with reading_version(folder, manifest.version), ThreadPoolExecutor(_THREADS) as pool:
        read_all: Callable[..., Iterator[_Entries]] = pool.map if folder.is_remote else map
        while pages := [e for e in level if isinstance(e, Page) and e.path not in skipped]:
            for page in pages:
                if page.path in contents:
                    raise folder.damaged(json_files.key_of(page.path), "is listed twice")
                contents[page.path] = ()
            found = read_all(lambda page: _read(folder, page, manifest), pages)
            contents |= zip((page.path for page in pages), found, strict=True)
            level = tuple(entry for page in pages for entry in contents[page.path])
    skipped.update(contents)
    parts, pending = [], list(reversed(manifest.entries))
    while pending:
        if isinstance(entry := pending.pop(), Part):
            parts.append(entry)
        else:
            pending += reversed(contents.get(entry.path, ()))
    return parts


def extended(folder: Folder, last: Manifest, added: Sequence[Part], group: str) -> _Entries:
    """Return the entries of a version that appends parts. Any new pages go to `group`."""
    parts = tuple(entry for entry in last.entries if isinstance(entry, Part))
    if len(parts) < _MAX_PARTS_IN_A_MANIFEST:
        return *last.entries, *added
    pages, group = last.entries[: -len(parts)], group + GROUP_SUFFIX
    if len(pages) == 1 and isinstance(pages[0], Page):
        with reading_version(folder, last.version):
            listed = _read(folder, pages[0], last)
        pages = listed if len(listed) < _MAX_PAGES_IN_A_PAGE else pages
    json_files.write(folder, group, json_files.group())
    newest = _write(folder, f"{group}/parts", parts)
    return _write(folder, f"{group}/pages", (*pages, newest)), *added


def nodes_of(path: str) -> tuple[str, str]:
    """Return the paths of a page and of its backup."""
    return path, path + _BACKUP_SUFFIX


def check_backup(folder: Folder, path: str, version: int) -> None:
    """Raise `CorruptStoreError` if the backup of one of a version's pages is missing or damaged."""
    with reading_version(folder, version):
        json_files.read_sealed(folder, path + _BACKUP_SUFFIX)


def _write(folder: Folder, path: str, entries: _Entries) -> Page:
    document = json_files.sealed({"page": path, "parts": [entry.to_json() for entry in entries]})
    for node in nodes_of(path):
        json_files.write(folder, node, document)
    return Page.of(path, entries)


def _read(folder: Folder, page: Page, manifest: Manifest) -> _Entries:
    key = json_files.key_of(page.path)
    try:
        content = json_files.read_sealed(folder, page.path)
    except CorruptStoreError as error:
        with contextlib.suppress(CorruptStoreError):
            json_files.read_sealed(folder, page.path + _BACKUP_SUFFIX)
            advice = f"To restore it, copy {json_files.key_of(page.path + _BACKUP_SUFFIX)} there."
            error = CorruptStoreError(str(error).removesuffix(ADVICE_ON_DAMAGE) + advice)
        raise error from None
    try:
        entries = entries_from_json(content["parts"], manifest.schema)
        if Page.of(content["page"], entries) != page:
            raise ValueError("it is not the page that was referred to")
    except (NewerFormatError, *MALFORMED) as error:
        raise folder.damaged(key, f"is not a valid page ({error})") from None
    return entries
