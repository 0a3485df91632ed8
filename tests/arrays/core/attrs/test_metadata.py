"""Metadata follows the rows, and rows that disagree are not joined."""

import dask
import numpy as np
import pytest
import scipy.sparse

import distrag as dr
from tests.checks import computed
from tests.samples import keyed

FACTS = {"rate": 16000, "source": {"name": "é", "parts": [1, 2.5, True]}}
R = keyed(0, 12, (2,))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x,
        lambda x: x[2:9],
        lambda x: x[[3, 1]][:, 1:],
        lambda x: x[x.lengths() > 2],
        lambda x: 2 * x.standardize() + x.astype("float64"),
        lambda x: x.mean(axis=1, keepdims=True) - x,
        lambda x: x.windows(2).with_row_attrs(key=None),
        lambda x: x.sort_by("key").shuffle(0).unique(by="key"),
        lambda x: x.join({"key": R.row_attrs["key"], "n": np.arange(12)}),
        lambda x: dr.concatenate([x, x]),
        lambda x: dr.concatenate([x, x], axis=1),
        lambda x: dr.table({"a": x, "b": R})["a"],
    ],
)
def test_metadata_follows_the_rows(form, operation):
    result = operation(form(R).with_metadata(**FACTS))
    assert result.metadata == computed(result).metadata == FACTS


def test_a_matrix_keeps_it_through_a_transpose(form):
    m = form(scipy.sparse.eye_array(3).tocsr()).with_metadata(unit="counts")
    for result in m * 2, m[:, :2], m.T.tocsr():
        assert computed(result).metadata == {"unit": "counts"}


def test_a_function_sees_it(device):
    x = dr.from_ragged(R.with_metadata(rate=4), npartitions=2)
    seconds = x.map_partitions(lambda part: part.lengths() / part.metadata["rate"])
    assert seconds.compute().tolist() == (R.lengths() / 4).tolist()


def test_rows_that_disagree_are_not_joined(form):
    x, y = form(R).with_metadata(rate=16000), form(R).with_metadata(rate=8000)
    with pytest.raises(ValueError, match=r"metadata\['rate'\], but source 0 has 16000 and .* 8000"):
        dr.concatenate([x, y])
    with pytest.raises(ValueError, match="source 1 has none"):
        dr.concatenate([x, y.with_metadata(rate=None)])
    with pytest.raises(ValueError, match=r"metadata\['rate'\]"):
        x + y
    assert computed(x.lengths() == y.lengths()).all()
    assert dr.concatenate([x, y.with_metadata(rate=16000.0)]).metadata == {"rate": 16000}


def test_nor_are_partitions_that_disagree(device):
    parts = [dask.delayed(R.with_metadata(rate=rate)) for rate in (8000, 16000)]
    for meta in R, None:
        with pytest.raises(ValueError, match=r"metadata\['rate'\], but meta has"):
            dr.from_delayed(parts, meta=meta).compute()
    x = dr.from_ragged(R.with_metadata(rate=1))
    assert x.map_partitions(lambda part: part * 2, meta=R).compute().metadata == {}


def test_a_replaced_dense_column_keeps_its_own(form):
    t = dr.table({"x": form(R), "d": np.ones(12)}).with_metadata(rate=1)
    assert len(computed(dr.concatenate([t, t.assign(d=t["d"] + 1)]))) == 24


def test_each_column_of_a_table_has_its_own(form):
    x = form(R).with_metadata(corpus="a")
    t = dr.table({"audio": x.with_metadata(shift=1), "feats": x.with_metadata(shift=160)})
    for table in t, computed(t):
        assert table.metadata == {"corpus": "a"}
        assert table["feats"].metadata == {"corpus": "a", "shift": 160}
        assert table.with_metadata(corpus=None, year=1)["audio"].metadata == {"shift": 1, "year": 1}
    with pytest.raises(ValueError, match="'audio' in source 0 has 1"):
        dr.concatenate([t, t.with_metadata(shift=160)])


def test_it_is_read_only_json():
    x = R.with_metadata(rate=np.int64(8), scales=np.ones(2), pair=(1, 2))
    assert x.metadata == {"rate": 8, "scales": [1.0, 1.0], "pair": [1, 2]}
    assert R.metadata == {}
    with pytest.raises(TypeError, match="with_metadata"):
        x.metadata["rate"] = 1
    for value in np.nan, object(), {1: 2}, "x" * 2**20:
        with pytest.raises((TypeError, ValueError), match="metadata"):
            x.with_metadata(value=value)
