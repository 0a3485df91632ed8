"""Text attributes take memory in proportion to their length."""

import dask
import numpy as np
import pandas as pd
import pytest

import distrag as dr
from tests.checks import computed

TEXTS = [f"é{n % 7}" for n in range(1999)] + ["x" * 50_000]
R = dr.Ragged(np.arange(2000), np.arange(2001), row_attrs={"text": TEXTS})


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, lambda t: np.array(t, "T")])
def test_one_long_text_does_not_widen_the_others(convert):
    rows = R.with_row_attrs(text=convert(TEXTS))
    assert rows.row_attrs["text"].tolist() == TEXTS
    assert 50_000 < rows.nbytes < 300_000


def test_nor_does_it_in_any_operation(form):
    x = form(R)
    for result, texts in [
        (x[::-1], TEXTS[::-1]),
        (dr.concatenate([x[:-1], x[-1:]]), TEXTS),
        (x.sort_by("text"), sorted(TEXTS)),
        (x.take([-1, *range(2000)], allow_fill=True), ["", *TEXTS]),
    ]:
        for attr in result.row_attrs["text"], computed(result).row_attrs["text"]:
            assert attr.tolist() == texts
            assert attr.nbytes < 100_000
    assert computed(x.groupby("text").count()).tolist() == [1] + [286] * 4 + [285] * 3


def test_long_text_serves_as_labels():
    metrics = pytest.importorskip("sklearn.metrics")
    labels = R.row_attrs["text"]
    assert metrics.accuracy_score(labels, labels) == 1
    assert len(np.unique(labels)) == pd.Series(labels).nunique() == 8
    assert (labels == "é1").sum() == 286


def test_text_counts_towards_a_partitions_size():
    rows = R.with_row_attrs(text=["y" * 250] * 2000)
    with dask.config.set({"distrag.partition-size": 200_000}):
        whole = dr.from_ragged(rows, npartitions=1)
        loaded = dr.from_map(np.ones, [1] * 2000, row_attrs=rows.row_attrs)
        for x in dr.from_ragged(rows), whole.repartition(), whole[np.arange(2000)[::-1]], loaded:
            assert 150_000 < max(part.nbytes for part in x.iter_partitions()) < 220_000


def test_texts_that_are_cut_differently_are_different_rows():
    a, b = ([*pair, *TEXTS[2:]] for pair in (["a-b", "c"], ["a", "b-c"]))
    x, y = (dr.from_ragged(R.with_row_attrs(text=texts)) for texts in (a, b))
    assert [r.row_attrs["text"][0] for r in dask.compute(x, y)] == ["a-b", "a"]
