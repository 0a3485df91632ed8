"""A user's program whose types mypy checks: inspecting and maintaining a store."""

import datetime
from typing import assert_type

import distrag as dr


def maintain(url: str) -> None:
    store = dr.Store(url, storage_options={"profile": "speech"})
    latest = store.versions()[-1]
    assert_type(latest, dr.Version)
    assert_type(latest.published, datetime.datetime | None)
    assert_type(store.verify(latest.number), int)
    assert_type(store.vacuum(keep=2), dr.Vacuumed)
    assert_type(store.vacuum(dry_run=True).versions, tuple[int, ...])
