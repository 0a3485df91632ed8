"""Stores at URLs: on an S3 server of our own, and on a file system that is not asynchronous."""

import asyncio
import re
import shutil
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import zarr
from distributed import Client

import distrag as dr
from distrag.store import folder_at
from distrag.store.folders import remote
from tests.s3_servers import SECRET
from tests.samples import assert_same, keyed
from tests.store.places import Place, at

OLD, NEW = keyed(0, 20, (3,)), keyed(1, 5, (3,))


EVERYWHERE = at("moto", "seaweedfs", "memory")


@pytest.fixture(autouse=True)
def _small_requests(monkeypatch, set_chunk_bytes, set_piece_bytes):
    set_chunk_bytes(200)
    monkeypatch.setattr(remote, "_MAX_BYTES_TO_FETCH_WHOLE", 300)
    set_piece_bytes(500)


def write(r, place, **options):
    return dr.from_ragged(r).to_zarr(place[0], storage_options=place[1], **options)


def latest(place):
    return dr.from_zarr(place[0], storage_options=place[1])


@EVERYWHERE
def test_create_append_read_and_replace(device, place):
    with pytest.raises(FileNotFoundError, match="nothing is there"):
        latest(place)
    reader = write(OLD, place, codec="zstd")
    with pytest.raises(FileExistsError, match="exists already"):
        write(NEW, place)
    write(NEW, place, mode="a")
    both = dr.concatenate([OLD, NEW])
    assert_same(latest(place).compute(), both)
    assert_same(latest(place)[[22, 1, 19]].compute(), both[[22, 1, 19]])
    codec = dr.KaldiCodec()
    assert_same(write(NEW, place, mode="w", codec=codec).compute(), codec.decode(codec.encode(NEW)))
    assert_same(reader.compute(), OLD)


def test_zarr_alone_reads_it_and_finds_nothing_foreign():
    write(OLD, (url := f"memory://{uuid.uuid4().hex}/s.zarr", {}))
    members = zarr.open_group(zarr.storage.FsspecStore.from_url(url), mode="r").members(None)
    arrays = {name.split("/")[-1]: node for name, node in members}
    assert arrays["values"][:].tolist() == OLD.values.tolist()


@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
@at("memory", "moto")
def test_a_cache_shows_nothing_of_an_earlier_store_at_the_same_url(place, cache):
    protocol = place.url.partition(":")[0]
    cached = f"{cache}::{place.url}", {protocol: place.options, "cache_storage": "cache"}
    for rows in (OLD[:2], NEW[:2]):
        place.lose("")
        write(rows, place)
        assert_same(latest(cached).compute(), rows)
    assert list(Path("cache").iterdir())


@pytest.mark.cluster
def test_credentials_show_in_no_key_message_or_file(bucket):
    place = Place(*bucket)
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, **loopback) as client:
        stored, delayed = place.write(NEW), place.write(NEW, compute=False)
        held = stored.persist()
        held.compute()
        tasks = client.cluster.scheduler.tasks.values()
        shown = [(task.key, task.run_spec, task.annotations) for task in tasks]
    shown += [stored, stored._repr_html_(), stored.name, place.store, place.files()]
    shown += [*dict(stored.__dask_graph__()).items(), *dict(delayed.dask).items()]
    place.lose("parts")
    with pytest.raises(dr.CorruptStoreError) as raised:
        stored.compute()
    assert SECRET not in repr(shown) + "".join(traceback.format_exception(raised.value))


def test_a_store_is_the_same_under_another_name_of_its_protocol(bucket):
    opened = write(NEW[:1], bucket)
    write(NEW[1:2], bucket, mode="a")
    with pytest.raises(dr.ConflictError, match="made from version 1"):
        opened.to_zarr(bucket[0].replace("s3:", "s3a:"), mode="w", storage_options=bucket[1])


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_store_is_read_from_an_archive_by_many_threads(kind):
    dr.from_ragged(OLD, npartitions=8).to_zarr("s.zarr")
    archive = shutil.make_archive("archive", kind, ".", "s.zarr")
    assert_same(
        dr.from_zarr(f"{kind}://s.zarr::file://{Path(archive).resolve()}").compute(num_workers=8),
        OLD,
    )


def test_a_password_in_a_url_is_not_shown():
    folder = folder_at("sftp://me:p@ss:word@127.0.0.1/s.zarr")
    assert str(folder) == "sftp://me@127.0.0.1/s.zarr"
    assert "word" not in repr(folder)


def test_a_cache_hides_no_later_version(bucket):
    cached = f"simplecache::{bucket[0]}", {"s3": bucket[1], "cache_storage": "cache"}
    write(OLD, bucket)
    assert_same(latest(cached).compute(), OLD)
    write(NEW, bucket, mode="a")
    with pytest.raises(ValueError, match="no cache in it to write to"):
        write(NEW, cached, mode="a")
    assert_same(latest(cached).compute(), dr.concatenate([OLD, NEW]))
    opened = latest(cached)
    write(NEW, bucket, mode="a")
    with pytest.raises(dr.ConflictError, match="made from version 2"):
        opened.to_zarr(bucket[0], mode="w", storage_options=bucket[1])


@at("moto", "seaweedfs")
def test_two_writers_race_to_commit(place, monkeypatch):
    import s3fs

    both_ready, pipe_file = asyncio.Barrier(2), s3fs.S3FileSystem._pipe_file

    async def at_the_same_moment(fs, path, *arguments, **options):
        if re.search(r"versions/0+[12]/zarr.json", path):
            await asyncio.wait_for(both_ready.wait(), 60)
        return await pipe_file(fs, path, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_pipe_file", at_the_same_moment)

    def commit(delayed):
        try:
            return len(delayed.compute())
        except dr.ConflictError:
            return 0

    with ThreadPoolExecutor(2) as pool:
        racing = [write(r, place, mode="w", compute=False) for r in (OLD, NEW)]
        rows = list(pool.map(commit, racing))
        assert rows in ([20, 0], [0, 5])
        assert_same(latest(place).compute(), winner := OLD if rows[0] else NEW)
        list(pool.map(commit, [write(r, place, mode="a", compute=False) for r in (OLD, NEW)]))
    keys = [key for r in (winner, OLD, NEW) for key in r.row_attrs["key"]]
    assert sorted(latest(place).row_attrs["key"]) == sorted(keys)


@pytest.mark.parametrize(
    ("key", "lands"),
    [("2/zarr.json", False), ("2/zarr.json", True), ("published/zarr.json", False)],
)
def test_an_append_lands_once_though_a_request_fails(bucket, monkeypatch, key, lands):
    import s3fs

    write(OLD, bucket)
    errors, pipe_file = [OSError(5, "ConditionalRequestConflict")], s3fs.S3FileSystem._pipe_file

    async def failing_once(fs, path, *arguments, **options):
        fails = errors and "/versions/" in path and path.endswith(key)
        if lands or not fails:
            await pipe_file(fs, path, *arguments, **options)
        if fails:
            raise errors.pop()

    monkeypatch.setattr(s3fs.S3FileSystem, "_pipe_file", failing_once)
    write(NEW, bucket, mode="a")
    assert not errors
    assert_same(latest(bucket).compute(), dr.concatenate([OLD, NEW]))


@EVERYWHERE
def test_damage_is_named(place):
    write(NEW, place), write(NEW, place, mode="a")
    fs, root = fsspec.url_to_fs(place[0], use_listings_cache=False, **place[1])
    shard = fs.glob(f"{root}/parts/*/values/c.*")[0]
    for path in (shard, f"{root}/versions/0000000002/zarr.json"):
        content = fs.cat_file(path)
        flipped = content[:99] + bytes([content[99] ^ 1]) + content[100:]
        for damaged in (flipped, content[:-1], content[:5], None):
            fs.rm_file(path) if damaged is None else fs.pipe_file(path, damaged)
            with pytest.raises(dr.CorruptStoreError, match=re.escape(path.lstrip("/"))):
                latest(place).compute()
        fs.pipe_file(path, content)


@EVERYWHERE
@pytest.mark.parametrize("key", ["", "/thesis.tex"])
def test_nothing_but_a_store_is_touched(place, key):
    fs, root = fsspec.url_to_fs(place[0], use_listings_cache=False, **place[1])
    fs.pipe_file(root + key, b"precious")
    with pytest.raises(FileExistsError, match="not a distrag store"):
        write(OLD, place, mode="w")
    assert fs.find(root) == [root + key]
