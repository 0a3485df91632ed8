"""`from_long` on Parquet files, against pandas."""

import datetime
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from distrag.formats.long import parquet

pd, pa, pq = map(pytest.importorskip, ["pandas", "pyarrow", "pyarrow.parquet"])

ROLES = {"id": "id", "order": "t", "values": "v"}
NEW_YEAR = pd.Timestamp("2024-01-01")


def write_line(path, value=1, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"id": ["a"], "t": value, "v": value} | columns).to_parquet(path)


def values_at(source):
    return dr.from_long(source, **ROLES)["values"].compute().tolist()[0]


def test_parquet_files_are_those_that_pandas_reads():
    names = "0.parquet", "A.PARQUET", "000000_0", "x [v2]/r[1].parquet", "x [v2]/r1.parquet"
    hidden = "_temporary/0/1.parquet", ".ipynb_checkpoints/1.parquet", "._0.parquet"
    for value, name in enumerate((*names, *hidden)):
        write_line(f"run[1]/{name}", value)
    write_line("run1/0.parquet", 20)
    write_line("old.parquet/0.parquet", 30)
    expected = sorted(pd.read_parquet("run[1]")["v"])
    assert values_at("run[1]") == expected == [0, 1, 2, 3, 4]
    assert values_at(["o*.parquet", "run[1]"]) == [*expected, 30]
    assert values_at("run*/") == [*expected, 20]


@pytest.mark.parametrize(
    ("name", "message"),
    [("_delta_log/0.json", "Delta Lake"), ("notes.txt", "x/notes.txt: "), ("link", "x/link: ")],
)
def test_a_parquet_folder_is_not_read_in_part(name, message):
    write_line("x/0.parquet", 1)
    write_line("y/0.parquet", 2)
    (other := Path("x", name)).parent.mkdir(exist_ok=True)
    other.symlink_to("../y") if name == "link" else other.write_text("{}")
    with pytest.raises((ValueError, OSError), match=message):
        values_at("x")


@pytest.mark.parametrize("ids", [["007", "7", "A1"], [2, 10]])
def test_ids_in_the_names_of_folders(ids):
    pd.DataFrame({"id": ids, "t": 1, "v": 1.0}).to_parquet("a=b", partition_cols=["id"])
    for path in "a=b", "a=b/id=*/*.parquet":
        assert dr.from_long(path, **ROLES).row_attrs["id"].tolist() == ids


def test_a_folders_column_that_the_files_have_too():
    Path("x/id=3").mkdir(parents=True)
    pd.DataFrame({"id": [3], "t": 1, "v": 1.0}).to_parquet("x/id=3/0.parquet")
    assert dr.from_long("x", **ROLES).row_attrs["id"].tolist() == [3]


def test_a_folder_of_missing_ids_is_refused():
    pd.DataFrame({"id": ["a", None], "t": 1, "v": 1}).to_parquet("x", partition_cols=["id"])
    with pytest.raises(ValueError, match="Expected 'id' in every line"):
        values_at("x")


@pytest.mark.parametrize(
    ("ids", "message"), [([1, np.nan], "'id' in every line"), ([[1], [2]], "'id' is lists")]
)
def test_ids_that_name_no_series(ids, message):
    pq.write_table(pa.table({"id": ids, "t": [1, 2], "v": [1, 2]}), "x.parquet")
    with pytest.raises((TypeError, ValueError), match=message):
        values_at("x.parquet")


@pytest.mark.parametrize("first", [[1], np.float32([1]), [None]])
def test_files_keep_their_own_types(first):
    write_line("x/day=1/0.parquet", 1, id=[7], v=first)
    write_line("x/day=2/0.parquet", 2, id=["007"], v=2**24 + 0.5)
    t = dr.from_long("x", **ROLES, row_attrs="day").compute()
    assert (t.row_attrs["id"].tolist(), t.row_attrs["day"].tolist()) == (["007", "7"], [2, 1])
    np.testing.assert_array_equal(t["values"].values, np.float64([2**24 + 0.5, *first]))


def test_files_must_have_the_columns_and_one_kind_of_times():
    day = pd.to_datetime(["2024-01-01"]).as_unit("ms")
    write_line("x/day=1/0.parquet", t=day)
    write_line("x/day=2/0.parquet", t=day.tz_localize("Asia/Tokyo"))
    with pytest.raises(ValueError, match=r"day=1/0.parquet has dates and .*day=2.* with a zone"):
        values_at("x")
    pd.DataFrame({"id": ["a"], "t": day}).to_parquet("x/day=2/0.parquet")
    with pytest.raises(KeyError, match=r"day=2/0.parquet: Expected one column named 'v'"):
        values_at("x")


@pytest.mark.parametrize("index", [pd.RangeIndex(100, 0, -1), pd.timedelta_range(0, periods=100)])
def test_a_file_is_read_in_blocks_by_several_tasks(index, monkeypatch):
    monkeypatch.setattr(parquet, "_BLOCK_LINES", 7)
    monkeypatch.setattr(parquet, "_LINES_PER_TASK", 30)
    columns = {
        "id": pd.Categorical(["b", "a", "c", "a"] * 25),
        "on": datetime.date(2024, 1, 1),
        "note": None,
        "v.1": pd.array([None, *range(99)], "Int16"),
    }
    frame = pd.DataFrame(columns, index.rename("t"))
    frame.to_parquet("x.parquet", row_group_size=20)
    roles = ROLES | {"values": "v.1", "row_attrs": ["on", "note"]}
    found = dr.from_long("x.parquet", **roles).compute().to_long()
    pd.testing.assert_frame_equal(found, dr.from_long(frame, **roles).to_long())


@pytest.mark.parametrize("time", ["2024-01-01T00:00:00.000000001", "9999-12-31T00:00:00.000000"])
def test_times_of_the_type_int96_are_exact(time):
    table = pa.table({"id": [1], "t": np.array([time], "datetime64"), "v": [1]})
    pq.write_table(table, "x.parquet", use_deprecated_int96_timestamps=True)
    assert dr.from_long("x.parquet", **ROLES).compute().to_long()["t"][0] == np.datetime64(time)


@pytest.mark.parametrize("name", ["t", "id"])
def test_periods_are_refused_before_pandas_has_registered_them(name):
    write_line("x.parquet", **{name: pd.period_range("2024-01", periods=1, freq="M")})
    script = f"import distrag; distrag.from_long('x.parquet', **{ROLES})"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert b"got periods" in run.stderr


def test_a_file_that_changes_is_an_error():
    write_line("x.parquet")
    t = dr.from_long("x.parquet", **ROLES)
    write_line("x.parquet", v=0.5, more=1)
    with pytest.raises(OSError, match="has changed"):
        t.compute()


def test_files_of_other_units_and_zones_keep_their_instants():
    times = pd.to_datetime(["2024-01-01 00:00:00.000000001", "2023-06-01 00:00:00.0"], utc=True)
    write_line("x/0.parquet", 1, t=times[:1].tz_convert("Asia/Tokyo"))
    write_line("x/1.parquet", 2, t=times[1:].tz_convert("Europe/Paris").as_unit("ms"))
    found = dr.from_long("x", **ROLES).compute().to_long()
    assert (found["v"].tolist(), str(found["t"].dt.tz)) == ([2, 1], "UTC")
    assert found["t"].tolist() == sorted(times)
    write_line("x/2.parquet", 3, t=pd.DatetimeIndex(np.array(["2300"], "M8[ms]"), tz="UTC"))
    with pytest.raises(ValueError, match=r"fit in datetime64\[ns\].* got 2300"):
        values_at("x")


def attr_of_two_files(first, second):
    for at, attr in enumerate([first, second]):
        pq.write_table(pa.table({"id": [at], "t": [1], "v": [1], "a": attr}), f"{at}.parquet")
    return dr.from_long("*.parquet", **ROLES, row_attrs="a").compute().to_long()["a"]


@pytest.mark.parametrize("value", [5, True, "x", NEW_YEAR, NEW_YEAR.tz_localize("Asia/Tokyo")])
def test_a_file_with_no_value_in_an_attribute_takes_its_type_from_another(value):
    blank, known = attr_of_two_files([None], [value])
    assert known == value  # Times with a zone equal none without.
    assert blank == "" if isinstance(value, str) else pd.isna(blank)


@pytest.mark.parametrize("other", [1, "2024", pd.Timedelta(days=1), NEW_YEAR.tz_localize("UTC")])
def test_an_attribute_with_dates_has_nothing_else(other):
    with pytest.raises(ValueError, match=r"one kind in 'a'.*0.parquet has dates and .*1.parquet"):
        attr_of_two_files([NEW_YEAR], [other])


def test_an_attribute_that_would_overflow_in_a_finer_unit_is_an_error():
    with pytest.raises(ValueError, match=r"fit in datetime64\[ns\].* got 2300"):
        attr_of_two_files(np.array(["2300"], "M8[ms]"), np.array(["2024"], "M8[ns]"))


def test_string_views_are_text():
    pytest.importorskip("pyarrow", minversion="21")  # Older ones cannot write them.
    views = pa.array(["x"], pa.string_view())
    assert attr_of_two_files(views, ["y"]).tolist() == ["x", "y"]


def test_nan_among_text_is_missing():
    assert attr_of_two_files([np.nan], ["x"]).tolist() == ["", "x"]


def test_an_empty_id_stays_text_among_numbers():
    write_line("0.parquet", id=[""])
    write_line("1.parquet", id=[5])
    assert dr.from_long("*.parquet", **ROLES).row_attrs["id"].tolist() == ["", "5"]
