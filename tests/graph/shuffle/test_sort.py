"""Sorting, shuffling and `unique`, against pandas, under any partitioning."""

import dask
import numpy as np
import pandas as pd
import pytest

import distrag as dr
from tests.checks import computed
from tests.graph.shuffle.frames import KEY_TYPES, KINDS, check_rows, random_keys, rows_of


def random_case(seed):
    rng = np.random.default_rng(seed)
    kind, key_type = KINDS[seed % len(KINDS)], KEY_TYPES[seed // 2 % len(KEY_TYPES)]
    count = (0, 1)[seed % 2] if seed >= 12 else rng.integers(10, 25)
    keys = random_keys(rng, key_type, rng.integers(0, rng.choice([1, 4, 30]) + 1, count))
    attrs = {"k": keys, "other": rng.integers(0, 3, count)}
    frame = pd.DataFrame({"number": np.arange(count), **attrs})
    return rng, kind, rows_of(kind, frame["number"], **attrs), frame


@pytest.mark.parametrize("seed", range(14))
def test_sort_by_an_attribute(place, seed):
    rng, kind, rows, frame = random_case(seed)
    by, descending = ("k", ["k", "other"], ["other", "k"])[seed % 3], bool(rng.integers(2))
    expected = frame.sort_values(by, ascending=not descending, kind="stable")
    check_rows(place(rows, rng).sort_by(by, descending=descending), kind, expected)


@pytest.mark.parametrize("descending", [False, True])
def test_sort_by_computed_keys_and_arrays(place, descending):
    rng, frame = np.random.default_rng(0), pd.DataFrame({"number": np.arange(30)})
    x, noise = place(rows_of("ragged", frame["number"]), rng), rng.integers(0, 3, 30)
    keyed = frame.assign(length=frame["number"] * 5 % 7, noise=noise)
    for by, names in [
        (x.lengths(), ["length"]),
        (-x.lengths() / -2, ["length"]),
        (noise.tolist(), ["noise"]),
        ([noise, x.lengths()], ["noise", "length"]),
    ]:
        expected = keyed.sort_values(names, ascending=not descending, kind="stable")[["number"]]
        check_rows(x.sort_by(by, descending=descending), "ragged", expected)


def test_each_key_has_its_direction_and_may_be_a_column_or_categories(place):
    rng, grades = np.random.default_rng(0), ["low", "middle", "high"]
    frame = pd.DataFrame({"number": np.arange(30), "k": rng.integers(0, 3, 30)})
    grade = pd.Series(pd.Categorical.from_codes(rng.integers(-1, 3, 30), grades, ordered=True))
    t = place(rows_of("table", frame["number"], k=frame["k"]), rng)
    t = t.assign(late=frame["number"].to_numpy() // 20)
    expected = frame.assign(grade=grade, late=frame["number"] // 20)
    expected = expected.sort_values(["late", "grade", "k"], ascending=[False, True, False])
    result = t.sort_by(["late", grade, "k"], descending=[True, False, True])
    check_rows(result.drop(["late"]), "table", expected[["number", "k"]])
    with pytest.raises(ValueError, match="each of the 2 keys"):
        t.sort_by(["late", "k"], descending=[True] * 3)
    with pytest.raises(ValueError, match="Both a column and an attribute"):
        t.with_row_attrs(late=frame["k"]).sort_by("late")


def test_sort_by_refuses_what_is_no_key(place):
    x = place(rows_of("ragged", range(5)), np.random.default_rng(0))
    with pytest.raises(KeyError, match="row_attrs"):
        x.sort_by("speaker")
    with pytest.raises(ValueError, match="one value per row"):
        x.sort_by([1, 2])
    with pytest.raises((TypeError, ValueError), match=r"one (real )?value"):
        x.sort_by(x.sum(axis=1))


def test_a_sort_cuts_by_bytes_even_among_equal_keys(device):
    lengths = np.random.default_rng(0).permutation(np.repeat([1, 100], [4000, 400]))
    rows = dr.Ragged(np.zeros(lengths.sum()), np.cumsum([0, *lengths]))
    x = dr.from_ragged(rows, npartitions=8)
    result = x.sort_by(x.lengths())
    assert len(result) == len(rows)
    sizes = [part.nbytes for part in result.iter_partitions()]
    assert len(sizes) == 8
    assert max(sizes) < 1.3 * rows.nbytes / 8


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 12, 13])
def test_a_shuffle_depends_on_its_seed_alone(place, seed):
    rng, kind, rows, frame = random_case(seed)
    order = np.random.default_rng(seed).permutation(len(frame))
    check_rows(place(rows, rng).shuffle(seed), kind, frame.iloc[order])


def test_a_long_shuffle_is_a_well_mixed_permutation(device):
    size = 70_001
    rows = dr.Ragged(np.arange(size), np.arange(size + 1))
    order = rows.shuffle(seed=5).values
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(dr.from_ragged(rows, npartitions=3).shuffle(5).compute().values, order)
    assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    assert not np.array_equal(rows.shuffle().values, rows.shuffle().values)


@pytest.mark.parametrize("seed", range(14))
def test_unique_by_an_attribute(place, seed):
    rng, kind, rows, frame = random_case(seed)
    options = {"return_index": True, "return_inverse": True, "return_counts": True}
    kept, *others = place(rows, rng).unique(by="k", **options)
    check_rows(kept, kind, expected := frame.drop_duplicates("k"))
    codes = pd.factorize(frame["k"], use_na_sentinel=False)[0]
    wanted = expected.index, codes, np.bincount(codes)
    assert [computed(other).tolist() for other in others] == [array.tolist() for array in wanted]


@pytest.mark.parametrize("kind", ["ragged", "nested"])
def test_unique_by_content(place, kind):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"number": rng.integers(1, 7, 40), "at": np.arange(40)})
    x = place(rows_of(kind, frame["number"], at=frame["at"]), rng)
    check_rows(x.unique(), kind, frame.drop_duplicates("number"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_scattered_take(place, kind):
    rng, frame = np.random.default_rng(0), pd.DataFrame({"number": np.arange(60)})
    x, index = place(rows_of(kind, frame["number"]), rng), rng.integers(-50, 50, 70)
    check_rows(x[index], kind, frame.iloc[index])
    check_rows(x[index][5:40:2], kind, frame.iloc[index[5:40:2]])


def test_many_small_partitions_are_joined_first(device):
    x = dr.from_ragged(rows_of("ragged", range(600)), npartitions=300)
    with dask.config.set(scheduler="sync"):
        result = x.sort_by("number", descending=True)
        assert result.npartitions < 100
        check_rows(result, "ragged", pd.DataFrame({"number": np.arange(600)[::-1]}))
