"""`from_long`, `to_long` and `to_pandas`, against pandas."""

import datetime
import gzip
from pathlib import Path

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.formats.long import delimited

pd, dd = map(pytest.importorskip, ["pandas", "dask.dataframe"])

pytestmark = pytest.mark.filterwarnings("ignore:The inplace keyword")  # in Dask's to_parquet

ROLES = {"id": ["site", "unit"], "order": "when", "values": ["a", "b"]}


def lines(count=400, zone="Europe/Paris"):
    """Return shuffled lines around a change of the clocks, with some values missing."""
    rng = np.random.default_rng(0)
    minutes = pd.to_timedelta(rng.permutation(count), "min")
    frame = pd.DataFrame(
        {
            "site": rng.choice(["NA", "zürich", "b", "007", 'say "x",\ny'], count),
            "unit": rng.choice([2, 10, -1], count),
            "when": pd.Timestamp("2024-10-26 23:00", tz=zone) + minutes,
            "a": np.where(rng.random(count) < 0.1, np.nan, rng.normal(size=count)),
            "b": rng.normal(size=count),
        }
    )
    return frame.assign(when=frame["when"].dt.as_unit("ns"))


def assert_same_lines(ours, theirs):
    (ours,) = dask.compute(ours)
    plain = (frame.reset_index(drop=True) for frame in (ours, theirs))
    pd.testing.assert_frame_equal(
        *(f.astype({f.columns[0]: object}) for f in plain), check_exact=True
    )


@pytest.fixture(params=["pandas", "dask", "parquet", "csv"])
def source(request, device, monkeypatch):
    """Return a function that puts a DataFrame into one of the forms that are read."""
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 4000)

    def convert(frame):
        if request.param == "csv":
            frame.to_csv("x.csv")
            return "x.csv"
        if request.param == "parquet":
            dd.from_pandas(frame, npartitions=3).to_parquet("x", overwrite=True)
            return Path("x")
        return frame if request.param == "pandas" else dd.from_pandas(frame, npartitions=4)

    convert.is_text = request.param == "csv"
    return convert


@pytest.mark.parametrize("size", [10**6, 2000])
def test_there_and_back(source, size, scratch):
    frame = lines()
    with dask.config.set({"distrag.partition-size": size}):
        t = dr.from_long(source(frame), **ROLES)
        t = t.to_zarr("t.zarr") if isinstance(t, dr.TableCollection) else t
    assert getattr(t, "npartitions", 1) == 1 or size == 2000
    groups = frame.sort_values("when").groupby(ROLES["id"])
    (rows,) = dask.compute(t)
    assert list(zip(*map(rows.row_attrs.get, ROLES["id"]), strict=True)) == list(groups.groups)
    for values, ticks, (_, group) in zip(rows["values"], rows["time"], groups, strict=True):
        np.testing.assert_array_equal(values, group[["a", "b"]])
        assert ticks.tolist() == [time.value for time in group["when"]]
    if source.is_text:  # Text has offsets, and no zone.
        frame["when"] = frame["when"].dt.tz_convert("UTC")
    assert_same_lines(t.to_long(), frame.sort_values(["site", "unit", "when"]))
    assert not list(scratch.iterdir())


def test_results_go_to_pandas_under_their_ids(source):
    frame = lines().assign(label=lambda f: f["unit"] > 0)
    t = dr.from_long(source(frame.astype({"label": int})), **ROLES, row_attrs="label")
    x, groups = t["values"], frame.groupby(ROLES["id"])
    ours = t.to_pandas(mean=x.mean(axis=1, skipna=True), n=x.lengths(), q=x.quantile([0, 1], 1))
    assert list(ours) == ["label", "mean_0", "mean_1", "n", "q_0_0", "q_0_1", "q_1_0", "q_1_1"]
    theirs = groups.agg(
        label=("label", "max"), mean_0=("a", "mean"), n=("b", "size"), q_1_1=("b", "max")
    )
    assert (ours.index.names, ours.index.tolist()) == (ROLES["id"], theirs.index.tolist())
    np.testing.assert_allclose(ours[list(theirs)], theirs.astype(float))


@pytest.mark.parametrize("how", ["raise", "first", "last", "mean", "sum", "keep"])
def test_a_repeated_time(source, how):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 9, (900, 3)), columns=["id", "day", "v"])
    given = source(frame)
    options = {} if isinstance(given, pd.DataFrame) else {"npartitions": 3}

    def job():
        t = dr.from_long(given, id="id", order="day", values="v", duplicates=how, **options)
        assert t["values"].dtype == (np.float64 if how == "mean" else np.int64)
        return dask.compute(t)[0].to_long()

    if how == "raise":
        with pytest.raises(ValueError, match=r"id=\d has 0 again.*duplicates="):
            job()
    elif how == "keep":
        assert_same_lines(job(), frame.sort_values(["id", "day"], kind="stable"))
    else:
        assert_same_lines(job(), frame.groupby(["id", "day"], as_index=False).agg(how))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([10.5, 2], [2, 10.5]),
        (["10", "9"], [9, 10]),
        (pd.to_timedelta([5, 1], "s"), pd.to_timedelta([1, 5], "s")),
        (["2024-10", "2024-09"], pd.to_datetime(["2024-09-01", "2024-10-01"])),
        (
            [datetime.date(9999, 1, 1), datetime.date(1500, 1, 1)],
            np.array(["1500", "9999"], "M8[ms]"),
        ),
    ],
)
def test_kinds_of_time(times, expected):
    frame = pd.DataFrame({"id": pd.Categorical(["u", "u"], ["z", "u"]), "t": times, "v": [1, 2]})
    back = dr.from_long(frame.set_index(["id", "t"]), id="id", order="t", values=["v"]).to_long()
    assert back.to_dict("list") == {
        "id": ["u", "u"],
        "t": pd.Series(expected).tolist(),
        "v": [2, 1],
    }


def test_types_that_show_only_in_a_later_block(monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 100)
    early = "".join(f"{n % 3 + 9},{n},{n}\n" for n in range(60))
    for last, ids, dtype in (
        ("7,0,1", [7, 9, 10, 11], "i8"),
        ("09,0.5,NA", ["09", "10", "11", "9"], "f8"),
    ):
        Path("x.csv").write_text(f"id,t,v\n{early}{last}\n")
        t = dr.from_long("x.csv", id="id", order="t", values="v", npartitions=2).compute()
        assert (t.row_attrs["id"].tolist(), t["values"].dtype) == (ids, dtype)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffid;t;v\r\nb;2;5.5\r\n;;\r\na;1;\r\nb;1;6\r\n;;;;\r\n",
        'A title, of sorts\n\n"id"\t"x"\t"t"\t"v"\n"b"\t\t2\t5.5\na\t\t1\t#N/A\nb\t\t1\t6',
        "id,t,v\n b ,2,5.5\na ,1,\nb,1,6\n",
        'v, t, id\n5.5, 2, b\nNaN, 1, a\n   \n6, 1, "b"\n',
    ],
)
def test_text_as_people_save_it(text):
    Path("x1.csv.gz").write_bytes(gzip.compress(text.encode()))
    Path("x2.csv.gz").write_bytes(gzip.compress(b"id,t,v\n"))
    t = dr.from_long("x*.csv.gz", id="id", order="t", values="v").compute()
    assert t.row_attrs["id"].tolist() == ["a", "b"]
    np.testing.assert_array_equal(t["values"].values, [np.nan, 6, 5.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id;t;v\na;1;2\na;2;1,5", "x.csv, line 3: Expected numbers in 'v', got '1,5'"),
        ("id,t,v\na,1,2\na,2,1,5", "x.csv, line 3: .*Expected 3 columns, got 4"),
        ('Title\nid,t,v,n\n\na,1,2,"x\ny"\na,2, ERR,', "x.csv, line 6: .*got 'ERR'"),
        ("t,id,v\n1,a,2\n\ufefft,id,v\n2,a,3", "x.csv, line 3: the header repeats"),
        ('id,t,v,n\na,1,1,"\na,2,2,y\n\na,3,3,"\na,4,4,', "line 2: .* line 5, such as ditto"),
        ('id,n,t,v\na,",1,1\na,",2,2\n', "line 2: .* line 3, such as ditto"),
        ("id,t,v\na,01/02/2024,2", "got '01/02/2024'.*to_datetime"),
        ("id,t,v\na,2024-01-01,2\na,2024-01-02T00:00Z,2", "all with or without an offset"),
        ("id,t,v\na,1,2\nTotal,,2", "Expected 't' in every line.*Total"),
        ("id,t,v\n,1,2", "x.csv, line 2: Expected 'id' in every line"),
        ("id,time,v\na,1,2", r"likeliest line has \['id', 'time', 'v'\]"),
        ("id,t,v,v\na,1,2,3", "one column named 'v'"),
        ("id,t,v\n", "in x.csv, got none"),
        ('id,t,v\n"A",1,2\n"A ",2,3', "x.csv: only spaces tell the ids 'A' and 'A ' apart"),
        ('t, v, id\n1, 2, "5"" pipe"\n2, 3, "5"" pipe "', "only spaces tell the ids"),
        ('id,t,v,note\na,1,2,"big leak\na,2,3,\n', "never closed"),
        ('id,t,v,note\na,1,1,"x\na,2,2,y\nb,1,3,"z\nb,2,4,w', "line 2: .* is never closed"),
        ("id,t,v\na,1,2\ncaf\udce9,1,2\n", "as UTF-8"),
        (f"id,t,v\na,1,{2**53 + 1}\na,2,", "would change a value"),
    ],
)
def test_text_that_is_not_clear(text, message):
    Path("x.csv").write_text(text, errors="surrogateescape")
    with pytest.raises((KeyError, ValueError), match=message):
        dr.from_long("x.csv", id="id", order="t", values="v")


def test_a_note_of_two_lines_may_have_as_many_commas_as_the_table():
    Path("x.csv").write_text('id,t,v,note\na,1,2,"seen:\nrust, oil, dust, ice"\na,2,3,\n')
    assert dr.from_long("x.csv", id="id", order="t", values="v")["values"].compute().tolist() == [
        [2, 3]
    ]


@pytest.mark.parametrize(
    ("path", "message"),
    [("x", r"glob such as '.*x/\*.csv.gz'"), ("x.csv.zip", ".zip files are not")],
)
def test_a_folder_or_an_archive_of_text(path, message):
    Path("x").mkdir()
    for name in "x/a.1.csv.gz", "x.csv.zip":
        lines().to_csv(name)
    with pytest.raises(ValueError, match=message):
        dr.from_long(path, **ROLES)


def test_an_attribute_must_be_constant(source):
    frame = lines().assign(kind=lambda f: (f.index == 7).astype(int))
    with pytest.raises(ValueError, match=r"one 'kind' for each series, but site=.* has \[\d, \d\]"):
        dask.compute(dr.from_long(source(frame), **ROLES, row_attrs=["kind"]))


@pytest.mark.parametrize("form", [lambda t: t, dr.from_table])
def test_predicted_labels_and_dates_go_to_pandas(form):
    r = dr.Ragged.from_nested([[1], [2, 3]], row_attrs={"key": ["a", "b"]})
    t, days = form(dr.table({"x": r})), np.array(["2024-01-01", "2024-01-02"], "M8[s]")
    assert t.to_pandas(guess=["up", "down"]).to_dict() == {"guess": {"a": "up", "b": "down"}}
    expected = pd.DataFrame(
        {"guess": ["u", "d"], "n": [1, 2], "day": days}, pd.Index(["a", "b"], name="key")
    )
    ours = t.to_pandas(guess=np.array(["u", "d"]), n=t["x"].lengths(), day=days)
    pd.testing.assert_frame_equal(ours, expected, check_dtype=False)
    with pytest.raises(ValueError, match="both be named 'key'"):
        t.to_pandas(key=["up", "down"])
    with pytest.raises(ValueError, match="order"):
        t.to_pandas(guess=pd.Series({"b": "down", "a": "up"}))


def test_labels_go_to_pandas_beside_other_results(source):
    frame = lines()
    t, last = dr.from_long(source(frame), **ROLES), frame.groupby(ROLES["id"])["when"].max()
    for with_zone in last, pd.Index(last):
        assert t.to_pandas(last=with_zone)["last"].equals(last)
    t = t.assign(p=t["values"].lengths(), q=t["values"].lengths())
    assert list(t.to_pandas(guess=["up"] * len(last), p=np.ones(len(last)))) == ["p", "q", "guess"]


def test_later_readings_extend_stored_series():
    frame = lines().sort_values("when")
    for at, part in enumerate([frame[:200], frame[200:]]):
        store = dr.from_long(part, **ROLES).to_zarr("x.zarr", mode="a" if at else "w-")
    assert_same_lines(
        dr.from_long(store.to_long(), **ROLES).to_long(),
        frame.sort_values(["site", "unit", "when"]),
    )


def test_no_lines_give_no_rows():
    t = dr.from_long(lines()[:0], **ROLES)
    assert (len(t), t["values"].shape, list(t.to_long())) == (0, (0, None, 2), list(lines()))


def test_any_table_goes_to_long():
    r = dr.Ragged.from_rows([[[1, 2]], [[3, 4], [5, 6]]], row_attrs={"key": ["a", "b"]})
    t = dr.table({"x": r, "weight": [0.5, 2]})
    expected = {"x_0": [1, 3, 5], "x_1": [2, 4, 6], "weight": [0.5, 2, 2], "key": ["a", "b", "b"]}
    assert t.to_long().to_dict("list") == expected
    assert t.to_pandas().to_dict() == {"weight": {"a": 0.5, "b": 2}}
    with pytest.raises(ValueError, match="length"):
        t.assign(y=r[:, :1]).to_long()
    with pytest.raises(ValueError, match="both be named 'key'"):
        t.to_pandas(key=[1, 2])


@pytest.mark.parametrize("how", ["first", "last", "mean", "sum"])
def test_repeated_times_are_combined_without_their_missing_values(source, how):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((60, 2)) < 0.6, np.nan, rng.integers(9, size=(60, 2)))
    frame = pd.DataFrame(values, columns=["a", "b"]).assign(id=1, day=rng.integers(20, size=60))
    t = dr.from_long(source(frame), id="id", order="day", values=["a", "b"], duplicates=how)
    options = {"min_count": 1} if how == "sum" else {}
    assert_same_lines(t.to_long(), frame.groupby(["id", "day"], as_index=False).agg(how, **options))


@pytest.mark.parametrize("ids", [["unit"], ROLES["id"]])
def test_results_in_another_order_go_to_their_own_ids(ids):
    t = dr.from_long(dd.from_pandas(lines(), npartitions=2), **{**ROLES, "id": ids})
    ours = t.to_pandas(b=t["values"][::-1].mean(axis=1)[:, 1])
    np.testing.assert_allclose(ours["b"], lines().groupby(ids)["b"].mean())


def test_attributes_in_text_are_numbers_unless_that_would_change_them():
    Path("x.csv").write_text(
        f"id,t,v,y,zip,n\n1.5,1,0,1,01,{2**60}\n1.5,2,0,1,01,{2**60}\n2,1,0,,2,\n"
    )
    t = dr.from_long("x.csv", id="id", order="t", values="v", row_attrs=["y", "zip", "n"]).compute()
    np.testing.assert_array_equal(t.row_attrs["y"], [1, np.nan])
    found = [t.row_attrs[name].tolist() for name in ("id", "zip", "n")]
    assert found == [["1.5", "2"], ["01", "2"], [str(2**60), ""]]


@pytest.mark.parametrize("files", ["aa", "ab"])
@pytest.mark.parametrize(
    ("texts", "kept"),
    [
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1.10", "1.2"], [1.1, 1.2]),
        (["-0.0", "0.0"], [0, 0]),
        (["0.5", "True"], ["0.5", "True"]),
        (["1", "True"], ["1", "True"]),
    ],
)
def test_distinct_texts_stay_distinct(files, texts, kept):
    for name in files:
        own = [f"{text},1,0,{text}\n" for at, text in enumerate(texts) if files[at] == name]
        Path(f"{name}.csv").write_text("".join(["id,t,v,code\n", *own]))
    t = dr.from_long("*.csv", id="id", order="t", values="v", row_attrs="code").compute()
    assert (t.row_attrs["id"].tolist(), t.row_attrs["code"].tolist()) == (texts, kept)


@pytest.mark.parametrize("flags", [[True, False, True], [True, None, False], [None, None, True]])
def test_booleans_in_text_are_those_of_the_frame(flags):
    frame = pd.DataFrame(
        {"id": [1, 2, 3], "odd": [True, False, True], "t": 0, "v": 1, "bad": flags}
    )
    frame[:2].to_csv("a.csv")
    frame[2:].to_csv("b.csv")
    frame.to_parquet("folders", partition_cols=["odd"])
    frame.to_parquet("a.parquet.gzip", compression="gzip")
    roles = {"id": ["id", "odd"], "order": "t", "values": "v", "row_attrs": "bad"}
    expected = dr.from_long(frame, **roles).row_attrs
    for source in "*.csv", "folders", "a.parquet.gzip":
        found = dr.from_long(source, **roles).compute().row_attrs
        for name in "odd", "bad":
            np.testing.assert_array_equal(found[name], expected[name], strict=True)


@pytest.mark.parametrize("ids", [["TRUE"], ["False", "True", "true"]])
def test_ids_are_booleans_only_if_there_are_two_of_one_spelling(ids):
    Path("a.csv").write_text("".join(["id,t,v,flag\n", *(f"{text},1,0,{text}\n" for text in ids)]))
    t = dr.from_long("a.csv", id="id", order="t", values="v", row_attrs="flag").compute()
    assert t.row_attrs["id"].tolist() == ids
    assert t.row_attrs["flag"].tolist() == [text != "False" for text in ids]


@pytest.mark.parametrize(
    ("others", "expected"), [("", [7, 250]), ("250.1,2,0,250.1", ["250", "250.0", "250.1", "7"])]
)
def test_a_point_zero_tells_codes_apart_only_among_fractions(others, expected):
    Path("a.csv").write_text("id,t,v,code\n250,1,0,250\n7,1,0,7\n")
    Path("b.csv").write_text(f"id,t,v,code\n250.0,2,0,250.0\n{others}")
    t = dr.from_long(["a.csv", "b.csv"], id="id", order="t", values="v", row_attrs="code").compute()
    assert t.row_attrs["id"].tolist() == t.row_attrs["code"].tolist() == expected


@pytest.mark.parametrize("folders", [None, ["unit"]])
def test_a_list_of_parquet_folders(folders):
    frame = lines()
    for name, part in ("a", frame[:100]), ("b", frame[100:]), ("all", frame):
        dd.from_pandas(part, 2).to_parquet(name, partition_on=folders, write_metadata_file=True)
    for source in ["a", Path("b")], "all":
        found = dr.from_long(source, **ROLES).compute()
        assert found.to_long().equals(dr.from_long(frame, **ROLES).to_long())
    with pytest.raises(FileNotFoundError, match="typo"):
        dr.from_long(["a", "typo*.parquet"], **ROLES)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_file_that_is_named_twice_is_not_summed_twice(kind):
    getattr(lines(), f"to_{kind}")(f"a.{kind}")
    Path("sub").mkdir()
    for again in f"*.{kind}", f"sub/../a.{kind}":
        with pytest.raises(ValueError, match="is repeated"):
            dr.from_long([f"a.{kind}", again], **ROLES, duplicates="sum")


@pytest.mark.parametrize("is_lazy", [False, True])
def test_channels_in_another_order_are_refused(is_lazy):
    frame = lines().fillna({"a": 0, "b": 0}).assign(c=lambda f: f["a"], d=lambda f: f["b"])
    source = dd.from_pandas(frame, 2) if is_lazy else frame
    ab, ba, cd = (
        dr.from_long(source, **ROLES | {"values": list(names)})["values"].standardize()
        for names in ("ab", "ba", "cd")
    )
    for combine in dr.dtw.cdist, np.subtract, lambda *sides: dr.concatenate(sides):
        with pytest.raises(ValueError, match=r"same order .* \['a', 'b'\] and \['b', 'a'\]"):
            combine(ab, ba)
    for first in cd, cd.with_metadata(channel_names=None):
        for combine in (
            lambda *sides: dr.where(sides[0] > 0, *sides[1:]),
            lambda *sides: dr.concatenate(sides),
            lambda *sides: dr.concatenate(sides, axis=1),
            lambda *sides: dr.concatenate([dr.table({"x": side}) for side in sides]),
        ):
            with pytest.raises(ValueError, match="same order"):
                combine(first, ab, ba)
    for same in cd, ba[..., ::-1]:
        assert not dask.compute(dr.dtw.pairs(ab, same))[0].any()
        assert not dask.compute((ab - same).any())[0]
        assert dr.concatenate([ab, same]).metadata == {"channel_names": ["a", "b"]}
    assert dr.concatenate([ab, cd], axis=2).metadata == ab.sum(axis=2).metadata == {}


def test_channels_keep_their_own_names_in_another_table():
    ab, ba = (dr.from_long(lines(), **ROLES | {"values": list(names)}) for names in ("ab", "ba"))
    assert ab.assign(values=ba["values"]).to_long().equals(ba.to_long())
    values = ab["values"]
    swapped = ab.assign(values=values[..., [1, 0]]).to_long()
    assert swapped["values_0"].equals(ab.to_long()["b"].rename("values_0"))
    assert "a" not in swapped
    taken = np.take_along_axis(values, values.argsort(axis=2), axis=2)
    for mixed in values.sort(axis=2), taken, values.cumsum(axis=2), values @ np.eye(2)[::-1]:
        assert "a" not in ab.assign(values=mixed).to_long()
    assert "a" in ab.assign(values=values.sort(axis=1)).to_long()


def test_a_store_takes_the_first_names_of_channels_that_it_is_given():
    ab, ba = (dr.from_long(lines(), **ROLES | {"values": list(names)}) for names in ("ab", "ba"))
    ab.with_metadata(channel_names=None).to_zarr("x.zarr")
    ab.to_zarr("x.zarr", mode="a")
    with pytest.raises(ValueError, match="same order"):
        ba.to_zarr("x.zarr", mode="a")


def test_times_in_another_unit_are_not_appended():
    in_ns, in_us = (
        dr.from_long(frame.assign(when=frame["when"].dt.as_unit(unit)), **ROLES)
        for frame in [lines()]
        for unit in ("ns", "us")
    )
    with pytest.raises(ValueError, match=r"\['long'\]\['type'\].* Convert the values"):
        dr.concatenate([in_ns, in_us])


def test_named_channels_are_appended_to_others_but_not_in_another_order():
    ab, ba = (
        dr.from_long(lines(), **ROLES | {"values": list(names)})["values"] for names in ("ab", "ba")
    )
    ab.to_zarr("x.zarr")
    assert len(ba[..., ::-1].to_zarr("x.zarr", mode="a")) == 2 * len(ab)
    with pytest.raises(ValueError, match="same order"):
        ba.to_zarr("x.zarr", mode="a")


def test_ids_with_slashes_have_distinct_keys():
    frame = pd.DataFrame({"a": ["x/y", "x"], "b": ["z", "y/z"], "t": 1, "v": 1.0})
    assert len(set(dr.from_long(frame, id=["a", "b"], order="t", values="v").row_attrs["key"])) == 2


def test_an_id_keeps_its_zone():
    frame = lines(5, "Asia/Tokyo").sort_values("when")[["when", "unit", "b"]]
    t = dr.from_long(frame, id="when", order="unit", values="b")
    assert_same_lines(t.to_long(), frame)
    assert t.to_pandas(n=t["values"].lengths()).index.equals(pd.Index(frame["when"]))


@pytest.mark.parametrize("unit", ["us", "ns"])
def test_a_date_as_an_operand_names_the_unit_of_the_ticks(unit):
    days = pd.date_range("2024-01-01", periods=3, unit=unit)
    t = dr.from_long(pd.DataFrame({"id": 1, "t": days, "v": 1}), id="id", order="t", values="v")
    with pytest.raises(TypeError, match=rf"np.datetime64\(date, '{unit}'\)"):
        t["values"][t["time"] > days[1]]
    assert (t["time"] > np.datetime64(days[1], unit).astype(int)).tolist() == [[False, False, True]]


@pytest.mark.parametrize("form", [lambda t: t, dr.from_table])
def test_ragged_results_are_led_to_to_long(form):
    t = form(dr.table({"x": dr.Ragged.from_nested([[1, 2], [3]])}))
    with pytest.raises(ValueError, match=r"'twice' has a list.*assign\(twice=...\).to_long"):
        t.to_pandas(n=t["x"].lengths(), twice=t["x"] * 2)
    with pytest.raises(AttributeError, match=r"Only a table.*to_long\(\)"):
        t["x"].to_pandas()
