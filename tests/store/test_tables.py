"""Tables in a store, and versions that share the files of unchanged columns."""

import shutil
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import zarr

import distrag as dr
from tests.graph.shuffle.frames import check_rows, contents, rows_of
from tests.graph.write.attempts import crash
from tests.store.places import at, write_parts

pytestmark = pytest.mark.usefixtures("device")

NUMBERS = np.arange(30)
FRAME = pd.DataFrame({"number": NUMBERS, "key": [f"k{n}" for n in NUMBERS]})
T = rows_of("table", NUMBERS, key=FRAME["key"])
T = T.assign(sparse=T["sparse"].with_col_attrs(gene=list("abcdefg")).with_metadata(unit="counts"))
LOSSY = {"ragged": dr.KaldiCodec(), "dense": dr.FixedRange("int16", 100), "sparse": "zstd"}


def lazy(table=T):
    first = dr.table({"ragged": dr.from_ragged(table["ragged"], npartitions=3)})
    return first.assign(sparse=table["sparse"], dense=table["dense"])


def shards():
    return {path: path.stat().st_size for path in Path("s.zarr").glob("parts/*/*/c*")}


def roles(paths):
    return sorted({path.parent.name for path in paths})


@at("local", "memory")
def test_round_trip_append_and_compact(place):
    lazy().to_zarr(place.url, codec="zstd")
    stored = lazy()[["dense", "sparse", "ragged"]].to_zarr(place.url, mode="a", codec="zstd")
    for table in stored, place.store.compact(), place.open():
        assert table.columns == T.columns
        check_rows(table, "table", pd.concat([FRAME, FRAME]))
        assert table["sparse"].col_attrs["gene"].tolist() == list("abcdefg")
        assert (table["sparse"].metadata, table["ragged"].metadata) == ({"unit": "counts"}, {})
    assert table.npartitions == 1
    assert (place.store.vacuum().parts, place.store.verify()) == (6, 1)
    assert lazy()[:0].to_zarr(place.url, mode="w").compute().columns == T.columns


def test_each_column_has_its_codec():
    stored = lazy().to_zarr("s.zarr", codec=LOSSY)
    assert set(dr.Store("s.zarr").versions()[0].codecs) == set(LOSSY.values())
    for table in (
        stored.compute(),
        stored.persist().compute(),
        lazy().persist(codec=LOSSY | {"sparse": None}).compute(),
    ):
        for name in "ragged", "dense":
            expected = LOSSY[name].decode(LOSSY[name].encode(T[name]))
            assert contents(table[name]) == contents(expected)
    with pytest.raises(ValueError, match=r"codec=\{'ragged': KaldiCodec"):
        lazy().to_zarr("t.zarr", codec=dr.KaldiCodec())
    with pytest.raises(KeyError, match="got one for 'feats'"):
        lazy().to_zarr("t.zarr", codec={"feats": "zstd"})
    with pytest.raises(ValueError, match="no table"):
        lazy()["ragged"].to_zarr("t.zarr", codec={"ragged": "zstd"})


def test_codes_pass_through_a_shuffle_unchanged(scratch):
    stored = lazy().to_zarr("s.zarr", codec=LOSSY)
    with dask.config.set({"distrag.partition-size": 500}):
        shuffled = stored.shuffle(0).to_zarr("t.zarr", codec=LOSSY)
    assert contents(shuffled.compute()) == contents(stored.compute().shuffle(0))


def test_an_append_must_have_the_columns_and_their_metadata():
    lazy().to_zarr("s.zarr")
    for other, message in [
        (lazy().drop("dense"), "table columns"),
        (lazy()["ragged"], "table columns"),
        (lazy().with_metadata(unit="log"), r"metadata\['unit'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.to_zarr("s.zarr", mode="a")
    lazy()["ragged"].with_metadata(rate=8000).to_zarr("x.zarr")
    with pytest.raises(ValueError, match="has 8000 and the appended data has 16000"):
        lazy()["ragged"].with_metadata(rate=16000).to_zarr("x.zarr", mode="a")


@pytest.mark.parametrize(
    "pick",
    [
        lambda t: t,
        lambda t: t[t.row_attrs["number"] % 2 == 0],
        lambda t: t[t["dense"][:, 0] > 3].repartition(npartitions=2),
        lambda t: t.sort_by("key"),
        lambda t: t.shuffle(0),
        lambda t: t.join({"key": FRAME["key"][5:]}, how="inner"),
    ],
)
def test_a_job_reads_only_the_columns_that_it_uses(read, scratch, pick):
    stored = lazy().to_zarr("s.zarr")
    with dask.config.set({"distrag.partition-size": 500}):
        sizes = read(lambda: pick(stored)["dense"].sum().compute())
    assert sizes["column_2_values"] >= T["dense"].nbytes
    assert set(sizes) <= {
        "column_2_values",
        "row_attr",
        "column_0_row_splits",
        "column_1_row_splits",
    }


def test_a_new_label_or_column_costs_only_itself(read):
    stored = lazy().to_zarr("s.zarr", codec=LOSSY)
    expected, before = stored.compute(), shards()
    with_label = stored.with_row_attrs(label=NUMBERS % 3).with_metadata(rate=1)
    assert not read(lambda: with_label.to_zarr("s.zarr", mode="w"))
    assert roles(shards().keys() - before) == ["column_0_col_attr_0", "row_attr_0"]

    stored, before = dr.from_zarr("s.zarr"), shards()
    extra = rows_of("nested", NUMBERS[::-1], key=FRAME["key"][::-1].to_numpy())
    result = stored.assign(n=stored["ragged"].lengths(), extra=extra.with_row_attrs(number=None))
    result = result.to_zarr("s.zarr", mode="w")
    added = ["column_3_values", "column_4_row_splits_1", "column_4_row_splits_2", "column_4_values"]
    assert roles(shards().keys() - before) == ["column_0_col_attr_0", *added]

    assert dr.Store("s.zarr").vacuum().parts == 2  # the older copies of the genes' names
    assert dr.Store("s.zarr").verify() == 3
    assert contents(result[T.columns].compute()) == contents(expected)
    check_rows(result["extra"], "nested", FRAME.assign(label=NUMBERS % 3))
    assert set(LOSSY.values()) < set(dr.Store("s.zarr").versions()[-1].codecs)


def test_an_array_shares_its_files_too_and_a_vacuum_frees_the_rest():
    x = lazy()["ragged"].to_zarr("s.zarr", codec=dr.KaldiCodec())
    expected, before = x.compute().tolist(), shards()
    x = x.join({"key": FRAME["key"], "label": NUMBERS}).with_row_attrs(number=None)
    x = x.to_zarr("s.zarr", mode="w")
    assert roles(shards().keys() - before) == ["row_attr_0"]
    gone = dr.Store("s.zarr").vacuum()
    assert (gone.parts, roles(before.keys() - shards())) == (0, ["row_attr_1"])
    assert gone.nbytes > 3 * 80
    assert x.compute().tolist() == expected

    before = shards()
    assert x.to_zarr("s.zarr", mode="w", codec="zstd").compute().tolist() == expected
    assert roles(shards().keys() - before) == ["row_splits_1", "values"]


def test_changed_rows_are_written_anew():
    stored = lazy().to_zarr("s.zarr")
    for changed, frame in (stored[::-1], FRAME[::-1]), (stored[1:], FRAME[1:]):
        pinned = dr.from_zarr("s.zarr", version=1)[frame.index.to_numpy()]
        check_rows(pinned.to_zarr("s.zarr", mode="w"), "table", frame)
        check_rows(changed, "table", frame)
    dr.Store("s.zarr").vacuum()
    check_rows(dr.from_zarr("s.zarr"), "table", FRAME[1:])


@pytest.mark.parametrize("vacuums", [False, True])
def test_a_write_that_shares_files_outlives_a_compaction_or_fails_cleanly(vacuums):
    stored, store = lazy().to_zarr("s.zarr"), dr.Store("s.zarr")
    commit = write_parts(
        stored.with_row_attrs(n=NUMBERS).to_zarr("s.zarr", mode="w", compute=False)
    )
    store.compact()
    if vacuums:
        store.vacuum()
        with pytest.raises(dr.ConflictError):
            commit()
    else:
        commit()
    assert store.vacuum().spared == 0
    check_rows(dr.from_zarr("s.zarr"), "table", FRAME if vacuums else FRAME.assign(n=NUMBERS))


def test_a_write_of_a_table_resumes(written):
    def job():
        return lazy().map_partitions(lambda part: part.drop("sparse"))

    codec = {"ragged": dr.KaldiCodec()}
    crash(written, job(), at=(1,), mode="a", codec=codec)
    for _ in range(2):
        stored = job().to_zarr("s.zarr", mode="a", codec=codec, resume=True)
    assert (written, stored["dense"].compute().tolist()) == ([1], T["dense"].tolist())
    with pytest.raises(dr.ConflictError, match="seems to have appended"):
        job().repartition(npartitions=2).to_zarr("s.zarr", mode="a", codec=codec, resume=True)


def test_damage_to_one_column_spares_the_others():
    stored = lazy().to_zarr("s.zarr")
    next(Path("s.zarr").glob("parts/*/column_1_indices/c.0")).unlink()
    check_rows(stored["ragged"], "ragged", FRAME)
    for job in stored.compute, dr.Store("s.zarr").verify:
        with pytest.raises(dr.CorruptStoreError, match="column_1_indices"):
            job()


def test_zarr_alone_reads_every_column():
    lazy().to_zarr("s.zarr")
    root = zarr.open_group("s.zarr", mode="r")
    manifest = root["versions/0000000001"].attrs["distrag"]
    assert [column["name"] for column in manifest["schema"]["columns"]] == T.columns
    for name, values in (
        ("ragged", T["ragged"].values),
        ("sparse", T["sparse"].data),
        ("dense", T["dense"]),
    ):
        paths = [part["columns"][name]["arrays"]["values"]["path"] for part in manifest["parts"]]
        assert np.array_equal(np.concatenate([root[path][:] for path in paths]), values)


def test_the_fixture_of_format_2_opens_whole():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-2-table.zarr", "s.zarr")
    store = dr.Store("s.zarr")
    assert [(v.mode, v.rows) for v in store.versions()] == [("w-", 2), ("w", 2), ("a", 3)]
    assert store.verify() == 5
    t = dr.from_zarr("s.zarr").compute()
    assert t["tokens"].tolist() == [[], [1], [2, 2]]
    assert t.row_attrs["key"].tolist() == ["é0", "é1", "é2"]
    assert (t["weight"].tolist(), t.metadata) == ([0, 0.5, 1], {"rate": 8000})
    assert store.open(1).columns == ["tokens"]
    assert len(store.open()[:1].to_zarr("s.zarr", mode="a", resume="last")) == 3
