"""Tables, in memory and lazy."""

import pickle

import dask
import numpy as np
import pandas as pd
import pytest

import distrag as dr
from tests.checks import computed
from tests.graph.shuffle.frames import check_rows, contents, lazily, rows_of

NUMBERS = np.arange(20)
KEYS = [f"k{n}" for n in NUMBERS]
FRAME = pd.DataFrame({"number": NUMBERS, "key": KEYS})
T = rows_of("table", NUMBERS, key=KEYS)


@pytest.fixture(params=["memory", "lazy", "filtered", "mapped", "persisted"])
def t(request, device):
    if request.param == "memory":
        return T.to(device)
    lazy = dr.table({"ragged": dr.from_ragged(T["ragged"], divisions=[0, 0, 7, 9, 20])})
    lazy = lazy.assign(sparse=T["sparse"], dense=T["dense"])
    if request.param == "filtered":
        return lazy[lazy["dense"][:, 0] >= 0]
    if request.param == "mapped":
        return lazy.map_partitions(lambda part: part)
    return lazy.persist() if request.param == "persisted" else lazy


def test_columns_have_their_kinds_and_the_tables_attributes(t):
    assert t.columns == ["ragged", "sparse", "dense"]
    assert "dense" in t
    check_rows(t["ragged"], "ragged", FRAME)
    check_rows(t["sparse"], "sparse", FRAME)
    assert computed(t["dense"]).tolist() == T["dense"].tolist()
    assert t[["dense", "ragged"]].columns == ["dense", "ragged"]
    assert t.drop("ragged", "dense").columns == ["sparse"]
    assert "'sparse': sparse float64[7]" in repr(t)
    assert "float64[ragged, 2]" in t._repr_html_()


@pytest.mark.parametrize("index", [np.s_[3:15:2], np.s_[::-1], np.s_[:0], [7, -1, 7], NUMBERS > 11])
def test_rows_are_picked_together(t, index):
    check_rows(t[index], "table", FRAME.iloc[index])


def test_rows_are_filtered_by_a_column(t):
    kept, expected = t[t["ragged"].lengths() > 3], FRAME[NUMBERS * 5 % 7 > 3]
    check_rows(kept, "table", expected)
    check_rows(kept[1:], "table", expected[1:])
    check_rows(kept.head(2), "table", expected[:2])
    assert computed(kept["dense"][:, 0] * kept["ragged"].lengths())[0] == 5


def test_one_row_is_a_dict(t):
    row = computed(t[-3])
    assert {name: value.tolist() for name, value in row.items()} == {
        name: column[17] for name, column in contents(T).items()
    }


def test_concatenation_goes_by_the_columns_names(t):
    twice = dr.concatenate([t, T[["dense", "sparse", "ragged"]].to(getattr(t, "device", "cpu"))])
    check_rows(twice, "table", pd.concat([FRAME, FRAME]))
    with pytest.raises(ValueError, match="table columns of source 0"):
        dr.concatenate([t, t.drop("dense")])
    with pytest.raises(ValueError, match="dtype of 'dense' in source 0"):
        dr.concatenate([t, t.assign(dense=t["dense"].astype("float32"))])
    with pytest.raises(TypeError, match="only tables"):
        dr.concatenate([t, t["ragged"]])


def test_assign_adds_and_replaces(t):
    backwards = rows_of("nested", NUMBERS[::-1], key=KEYS[::-1], extra=NUMBERS[::-1] * 2)
    result = t.assign(ragged=t["ragged"] * 2, by_key=backwards, by_position=NUMBERS + 1)
    assert result.columns == ["ragged", "sparse", "dense", "by_key", "by_position"]
    check_rows(result["by_key"], "nested", FRAME.assign(extra=NUMBERS * 2))
    assert computed(result["ragged"]).tolist() == (T["ragged"] * 2).tolist()
    assert computed(result["by_position"]).tolist() == (NUMBERS + 1).tolist()
    with pytest.raises(ValueError, match="20 rows in the column 'short', got 2"):
        t.assign(short=[1, 2])
    with pytest.raises(KeyError, match=r"once in the column 'part', but: 15 missing"):
        t.assign(part=T["ragged"][:5])
    relabelled = t["ragged"].with_row_attrs(number=NUMBERS + 1)
    with pytest.raises(ValueError, match=r"agree on row_attrs\['number'\]"):
        computed(dr.table({"a": t["ragged"], "b": relabelled}))
    check_rows(t.assign(other=relabelled)["other"], "ragged", FRAME)


def test_attributes_belong_to_the_table(t):
    result = t.with_row_attrs(key=None, length=t["ragged"].lengths(), flag=NUMBERS > 3)
    expected = FRAME[["number"]].assign(length=NUMBERS * 5 % 7, flag=NUMBERS > 3)
    check_rows(result, "table", expected)
    check_rows(result["sparse"], "sparse", expected)


def test_misuse_is_explained(t):
    with pytest.raises(KeyError, match=r"one of the columns .* That is in row_attrs"):
        t["key"]
    with pytest.raises(KeyError, match=r"row_attrs .* call with_row_attrs\(name=t\['sparse'\]\)"):
        t.unique(by="sparse")
    with pytest.raises(ValueError, match="keep a column"):
        t.drop(*t.columns)
    with pytest.raises(TypeError, match="cannot be iterated"):
        list(t)
    for call in (
        np.asarray,
        dr.dtw.cdist,
        lambda t: dr.pca(t, 1),
        lambda t: dr.write_kaldi(t, "x.ark"),
        lambda t: dr.cut_segments(t, "segments"),
    ):
        with pytest.raises(TypeError, match="Pick one of its columns"):
            call(t)
    with pytest.raises(ValueError, match=r"both sides have \['dense'\]"):
        t.join(t[["dense"]])


@pytest.mark.parametrize("lazy_sides", [(), (0,), (1,), (0, 1)])
def test_table_pairs_rows_by_key(device, lazy_sides):
    def table(first, second, **options):
        rng = np.random.default_rng(0)
        sides = [lazily(s, rng) if i in lazy_sides else s for i, s in enumerate([first, second])]
        return dr.table(dict(zip("ab", sides, strict=True)), **options)

    a, b = T["ragged"], T["sparse"].shuffle(0)
    assert isinstance(table(a, b), dr.TableCollection if lazy_sides else dr.Table)
    check_rows(table(a, b)["b"], "sparse", FRAME)
    check_rows(table(a[[1, 1]], T["sparse"][[1, 1]])["b"], "sparse", FRAME.iloc[[1, 1]])
    with pytest.raises(KeyError, match=r"1 only on the right \('k0'\).*how='inner'"):
        table(a[1:], b)
    with pytest.raises(KeyError, match=r"1 repeated on the left \('k0'\)"):
        table(a[[0, *NUMBERS]], b)
    with pytest.raises(KeyError, match=r"\['b'\] lack it.*on=None"):
        table(a, b.with_row_attrs(key=None))
    with pytest.raises(ValueError, match="would be paired with"):
        table(a, b, on=None)


def test_a_function_maps_whole_tables_once_for_each_partition(device):
    calls = []

    def longest(part):
        calls.append(len(part))
        part = part.sort_by(part["ragged"].lengths(), descending=True).head(1)
        return part.assign(twice=part["dense"] * 2).drop("sparse")

    mapped = dr.table({"ragged": dr.from_ragged(T["ragged"], npartitions=2)})
    mapped = mapped.assign(sparse=T["sparse"], dense=T["dense"]).map_partitions(longest)
    calls.clear()
    assert mapped.compute()["twice"].tolist() == [[8, 16], [22, 44]]
    assert len(calls) == 2
    sums = mapped.map_partitions(lambda part: part["twice"].sum(axis=1), same_rows=True)
    assert sums.compute().tolist() == [24, 66]
    assert sums.row_attrs["key"].tolist() == ["k4", "k11"]


def test_dask_computes_and_persists_a_table(device):
    lazy = lazily(T, np.random.default_rng(0))
    check_rows(dask.compute(lazy)[0], "table", FRAME)
    check_rows(dask.persist(lazy)[0], "table", FRAME)
    check_rows(dr.concatenate(list(lazy.iter_partitions())), "table", FRAME)
    check_rows(dr.from_delayed(lazy.to_delayed()), "table", FRAME)
    check_rows(lazy.repartition(npartitions=3).partitions[:], "table", FRAME)
    check_rows(pickle.loads(pickle.dumps(T)), "table", FRAME)
