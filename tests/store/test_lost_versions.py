"""A version that is lost with its folder is noticed, its rows are kept, and it can be restored."""

import shutil
from pathlib import Path

import pytest

import distrag as dr
from tests.samples import keyed
from tests.store.places import Place, at, keys_of

A, B, C = keyed(0, 3), keyed(1, 2), keyed(2, 2)
FIXTURES = Path(__file__).parent.parent / "fixtures"


def assert_all_refuse(place, message):
    store, before = place.store, place.files()
    for job in (
        *(place.open, store.versions, store.verify, store.compact, store.vacuum),
        *(lambda: store.vacuum(abandon=True), lambda: place.write(A)),
        *(lambda: place.write(A, "w-"), lambda: place.write(A, resume="name")),
    ):
        with pytest.raises(dr.CorruptStoreError, match=message):
            job()
    assert place.files().items() >= before.items()


@pytest.mark.parametrize(
    ("place", "lost"),
    [
        *(
            (place, lost)
            for place in ("local", "memory")
            for lost in (["0000000003"], ["0000000002", "0000000003"], [""])
        ),
        ("seaweedfs", ["0000000003"]),
    ],
    indirect=["place"],
)
def test_lost_versions_stop_everything_until_they_are_restored_from_their_backups(place, lost):
    place.write(A), place.write(B), place.store.vacuum(), place.write(C)
    for name in lost:
        place.lose(f"versions/{name}")
    assert_all_refuse(place, r"copy the folder backups/\d+ into the store's folder 'versions'")
    for name in lost:
        place.put(place.files(f"backups/{name}"), f"versions/{name}")
    assert (place.store.vacuum().parts, place.store.verify()) == (0, 3)
    assert place.keys() == keys_of(A, B, C)


@at("local", "memory")
def test_lost_versions_can_be_given_up(place):
    place.write(A), place.write(B), place.write(C)
    place.lose("versions/0000000002"), place.lose("versions/0000000003")
    with pytest.raises(dr.CorruptStoreError, match="version=, write that back with mode='w'"):
        place.open()
    place.open(1).to_zarr(place.url, mode="w")
    assert place.store.vacuum().versions == (1, 2, 3)
    assert (place.store.verify(), place.keys()) == (1, keys_of(A))


@at("local")
def test_a_writer_under_way_does_not_take_the_number_of_a_lost_version(place):
    place.write(A)
    slow, _ = place.write(C, compute=False), place.write(B)
    place.lose("versions/0000000002")
    with pytest.raises(dr.CorruptStoreError, match="0000000002"):
        slow.compute()


@at("local")
def test_a_vacuum_does_not_destroy_a_lost_version_that_it_should_keep(place):
    place.write(A), place.write(B, "w"), place.write(C, "w")
    place.lose("versions/0000000002")
    before = place.files()
    with pytest.raises(dr.CorruptStoreError, match="backups/0000000002"):
        place.store.vacuum(keep=2)
    assert place.files() == before


@at("local")
def test_a_copy_that_breaks_off_anywhere_is_never_taken_for_an_earlier_version(place):
    place.write(A), place.write(B)
    files = sorted(place.files().items(), key=lambda file: file[0] != "zarr.json")
    copy = place.beside("copy.zarr")
    for name, content in files[:-1]:
        copy.put({name: content})
        try:
            assert copy.keys() == keys_of(A, B)
        except (dr.CorruptStoreError, FileNotFoundError):
            assert "writes" not in name


@at("local")
def test_a_damaged_backup_is_reported_and_a_vacuum_writes_it_again(place):
    place.write(A), place.write(B)
    place.put({"zarr.json": b"{"}, "backups/0000000002")
    place.lose("backups/0000000001")
    assert place.keys() == keys_of(A, B)
    with pytest.raises(dr.CorruptStoreError, match=r"backups/0000000002.*a vacuum writes again"):
        place.store.verify()
    place.store.vacuum(keep=2)
    assert place.files("backups") == place.files("versions")


@pytest.mark.parametrize("append", [False, True])
@at("local")
def test_without_backups_a_lost_version_shows_by_its_parts(place, append):
    place.write(A), place.write(B)
    place.lose("backups")  # as before stores had them
    assert place.store.vacuum(dry_run=True).versions == (1,)
    place.lose("versions/0000000002")
    if append:
        place.write(C)
    before, store = place.files(), place.store
    for job in (store.verify, store.vacuum, lambda: store.vacuum(abandon=True)):
        with pytest.raises(dr.CorruptStoreError, match="latest versions may be lost") as raised:
            job()
    assert place.files() == before
    pattern = str(raised.value).partition("mentions: ")[2].partition(".")[0]
    (stray,) = Path(place.url).glob(pattern)
    shutil.rmtree(stray)
    store.vacuum(), store.verify()


@pytest.mark.parametrize("name", ["format-1-names.zarr", "format-1-backups.zarr"])
def test_a_vacuum_gives_an_older_store_its_backups(name, tmp_path):
    place = Place(str(shutil.copytree(FIXTURES / name, tmp_path / name)), {})
    latest = place.store.versions()[-1].number
    place.store.vacuum()
    assert place.files("backups") == place.files("versions")
    place.lose(f"versions/{latest:010d}")
    with pytest.raises(dr.CorruptStoreError, match="copy the folder backups"):
        place.open()


def test_the_stored_example_has_backups_and_an_abandoned_first_write():
    store = dr.Store(FIXTURES / "format-1-backups.zarr")
    assert [version.number for version in store.versions()] == [2, 3]
    assert (store.verify(), store.open().compute().tolist()) == (2, [[1, 2], [], [3]])
