"""Damage to any file is an error that names the file, and never a result."""

import gc
import json
import re
from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from distrag.kernels.checksum import crc32c
from distrag.store import json_files
from tests.samples import assert_same, keyed
from tests.store.places import write_parts

MANIFEST = Path("s.zarr/versions/0000000002/zarr.json")
WITH_EACH_CODEC = pytest.mark.parametrize(
    "codec", [None, "zstd", dr.KaldiCodec(), dr.FixedRange("int8", 9)], ids=repr
)


@pytest.fixture
def codec():
    return None


@pytest.fixture
def files(ram_disk, set_chunk_bytes, set_piece_bytes, device, codec):
    """Write two versions, and return the files that the second one depends on."""
    set_chunk_bytes(64)
    set_piece_bytes(70)  # so that whole arrays are read as large ones are
    for seed in (0, 1):
        dr.from_ragged(keyed(seed, 9)).to_zarr("s.zarr", mode="a", codec=codec)
    parts = [path for path in Path("s.zarr/parts").glob("*/**/*") if path.is_file()]
    return [Path("s.zarr/zarr.json"), MANIFEST, *parts]


def assert_named(path):
    for rows in (np.s_[:], np.s_[::-1]):  # as one range, and as picks
        with pytest.raises(dr.CorruptStoreError, match=re.escape(str(path))):
            dr.from_zarr("s.zarr")[rows].compute(scheduler="sync")


@WITH_EACH_CODEC
def test_flipped_bits(files):
    rng = np.random.default_rng(0)
    for path in files[1:]:
        content = path.read_bytes()
        for bit in rng.choice(8 * len(content), 4):
            damaged = bytearray(content)
            damaged[bit // 8] ^= 1 << bit % 8
            path.write_bytes(damaged)
            assert_named(path)
        path.write_bytes(content)


@WITH_EACH_CODEC
def test_cut_and_missing_files(files):
    for path in files:
        content = path.read_bytes()
        for size in (len(content) - 1, len(content) // 2, 0):
            path.write_bytes(content[:size])
            assert_named(path)
        path.unlink()
        assert_named(path)
        path.write_bytes(content)


@WITH_EACH_CODEC
@pytest.mark.parametrize(
    ("array", "read"),
    [
        ("values", lambda x: x.persist()),
        ("values", lambda x: x.sum().compute()),
        ("row_splits_1", lambda x: x.lengths().compute()),
        ("row_attr_0", lambda x: x.row_attrs["key"]),
    ],
)
def test_each_way_of_reading(files, array, read):
    shard = next(path for path in files if path.match(f"{array}/c.0"))
    content = bytearray(shard.read_bytes())
    content[content.index(b"\n") + 1] ^= 1
    shard.write_bytes(content)
    with pytest.raises(dr.CorruptStoreError, match=re.escape(str(shard))):
        read(dr.from_zarr("s.zarr"))


def test_another_parts_shard_in_its_place():
    dr.from_ragged(dr.Ragged.from_nested([[1], [2]]), npartitions=2).to_zarr("s.zarr")
    first, second = Path("s.zarr/parts").glob("*/values/c.0")
    first.write_bytes(second.read_bytes())
    assert_named(first)


def test_a_chunk_missing_from_an_intact_index(files):
    shard = next(path for path in files if path.match("values/c.0"))
    metadata = json.loads(shard.with_name("zarr.json").read_text())
    chunk_rows = metadata["codecs"][0]["configuration"]["chunk_shape"][0]
    index_bytes = 16 * -(-metadata["shape"][0] // chunk_rows)
    content = np.fromfile(shard, np.uint8)
    index = content[-4 - index_bytes : -4]
    index[:16] = 0xFF  # how Zarr marks a chunk that it would fill with zeros
    shard.write_bytes(content[:-4].tobytes() + crc32c(index[None]).tobytes())
    assert_named(shard)


@pytest.mark.parametrize(
    ("array", "codec", "start"),
    [
        ("row_attr_0", None, b"\xff\xff\xff\x7f"),  # the number of texts
        ("row_attr_0", None, b"\1\0\0\0\xff\xff"),  # the length of one
        ("row_attr_0", None, b"\1\0\0\0\1\0\0\0\xff"),  # no UTF-8
        (
            "values",
            "zstd",
            b"\x28\xb5\x2f\xfd\xe0" + (2**50).to_bytes(8, "little"),
        ),  # a frame's size
    ],
)
def test_a_chunk_with_a_good_checksum_and_bad_content(array, codec, start):
    rows = dr.Ragged.from_rows([np.arange(9.0)], row_attrs={"key": ["some text"]})
    dr.from_ragged(rows).to_zarr("s.zarr", codec=codec)
    (shard,) = Path("s.zarr/parts").glob(f"*/{array}/c.0")
    label, _, rest = shard.read_bytes().partition(b"\n")
    chunk, index = start + rest[len(start) : -24], rest[-20:]
    checksum = crc32c(np.frombuffer(chunk, np.uint8)[None]).tobytes()
    shard.write_bytes(label + b"\n" + chunk + checksum + index)
    with pytest.raises(dr.CorruptStoreError, match=r"c\.0 (has a chunk that|does not decompress)"):
        dr.from_zarr("s.zarr").compute()


@pytest.mark.filterwarnings("ignore:.*starts afresh")
@pytest.mark.parametrize(
    ("file", "change"),
    [
        *(("0/zarr.json", {"part": entry}) for entry in (0, {}, "text", {"sizes": [1]})),
        *(("zarr.json", {"started": "never"}), ("zarr.json", {"base_version": 7})),
    ],
)
def test_a_record_or_receipt_with_a_good_checksum_and_bad_content_is_passed_over(file, change):
    rows = dr.from_ragged(keyed(0, 3))
    write_parts(rows.to_zarr("s.zarr", compute=False))
    (path,) = Path("s.zarr/writes").glob(f"*/{file}")
    content = json.loads(path.read_text())["attributes"]["distrag"]
    path.write_bytes(json_files.canonical(json_files.sealed(content | change)))
    assert_same(rows.to_zarr("s.zarr", resume=True).compute(), keyed(0, 3))
    assert dr.Store("s.zarr").vacuum(abandon=True).versions == ()


def test_a_manifest_that_another_program_has_laid_out_is_verified_too(files):
    document = json.loads(MANIFEST.read_text())
    MANIFEST.write_text(json.dumps(document, indent=2))
    assert_same(dr.from_zarr("s.zarr")[:9].compute(), keyed(0, 9))
    document["attributes"]["distrag"]["token"] = "another"
    MANIFEST.write_text(json.dumps(document, indent=2))
    assert_named(MANIFEST)
    assert gc.isenabled()


@pytest.mark.parametrize("splits", [[1, 2, 4, 6], [0, 2, 4, 5], [0, 4, 2, 6], [0, 2, 7, 6]])
def test_row_splits_with_a_good_checksum_that_do_not_rise_to_the_size(splits):
    dr.from_ragged(dr.Ragged(np.arange(6.0), [0, 2, 4, 6])).to_zarr("s.zarr")
    (shard,) = Path("s.zarr/parts").glob("*/row_splits_1/c.0")
    label, _, rest = shard.read_bytes().partition(b"\n")
    chunk = np.array(splits, "<i8").view(np.uint8)
    shard.write_bytes(label + b"\n" + chunk.tobytes() + crc32c(chunk[None]).tobytes() + rest[-20:])
    assert_named(shard)


def values_of(manifest):
    return manifest["parts"][0]["arrays"]["values"]


def test_a_damaged_version_can_be_passed_over_or_replaced(files):
    MANIFEST.write_text("{")
    assert_same(dr.from_zarr("s.zarr", version=1).compute(), keyed(0, 9))
    with pytest.raises(dr.CorruptStoreError):
        dr.from_ragged(keyed(2, 3)).to_zarr("s.zarr", mode="a")
    assert_same(dr.from_ragged(keyed(2, 3)).to_zarr("s.zarr", mode="w").compute(), keyed(2, 3))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda m: m.update(format=3), ValueError, "format version 3.*Upgrade"),
        (lambda m: m["schema"].update(kind="coo"), ValueError, "the kind 'coo'"),
        (lambda m: m["parts"][0].update(codec={"name": "new"}), ValueError, "the codec 'new'"),
        (lambda m: m.update(expired=True), FileNotFoundError, "has expired"),
        (lambda m: m.update(version=2.0), dr.CorruptStoreError, "the size 2.0"),
        (lambda m: m.update(parts={}), dr.CorruptStoreError, "not a valid manifest"),
        (lambda m: values_of(m).update(zstd=2**31), dr.CorruptStoreError, "not a valid manifest"),
        (lambda m: values_of(m).update(chunk_rows=2**39), dr.CorruptStoreError, "the size 549"),
        (
            lambda m: values_of(m).update(shape=[float(values_of(m)["shape"][0])]),
            dr.CorruptStoreError,
            "not a valid manifest",
        ),
        (lambda m: m.update(version=1), dr.CorruptStoreError, "manifest of version 1"),
        (lambda m: m["parts"][0].update(sizes=[9, -1]), dr.CorruptStoreError, "size -1"),
        (lambda m: m["parts"][0].update(sizes=[9, 2**60]), dr.CorruptStoreError, "size 1152"),
        (lambda m: m["parts"][0].update(sizes=[9, 2**39]), dr.CorruptStoreError, "bytes in a part"),
        (lambda m: m["schema"].update(ragged_axes=10**9), dr.CorruptStoreError, "at most 32 axes"),
        (lambda m: m["schema"].update(dtype="object"), dr.CorruptStoreError, "dtype object"),
        (
            lambda m: m["parts"][0]["arrays"]["values"].update(path="parts/../../x"),
            dr.CorruptStoreError,
            "not among the store's parts",
        ),
    ],
)
def test_manifests_with_a_good_checksum_and_bad_content(files, change, error, message):
    content = json.loads(MANIFEST.read_text())["attributes"]["distrag"]
    change(content)
    MANIFEST.write_bytes(json_files.canonical(json_files.sealed(content)))
    with pytest.raises(error, match=message):
        dr.from_zarr("s.zarr")
