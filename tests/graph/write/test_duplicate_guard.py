"""An append with resume=True is refused if it looks like a repeat, though its token differs."""

import os
from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from tests.graph.write.attempts import NEW, OLD, new
from tests.samples import assert_same, keyed

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    "random",
    [
        lambda part: part + np.float32(np.random.default_rng().normal()),
        lambda part: part[np.random.default_rng().permutation(len(part))],
    ],
)
def test_a_random_append_is_not_doubled(random):
    x = dr.from_ragged(rows := keyed(2, 40))
    x.map_partitions(random).to_zarr("s.zarr", mode="a", resume=True)
    with pytest.raises(dr.ConflictError, match=r"differ from run to run.*name the write"):
        x.map_partitions(random).to_zarr("s.zarr", mode="a", resume=True)
    assert len(dr.from_zarr("s.zarr")) == len(rows)


def test_an_append_whose_values_drift_a_little_is_not_doubled(monkeypatch):
    def append(gain):
        monkeypatch.setenv("GAIN", gain)  # as a model's results differ on another GPU
        scaled = x.map_partitions(lambda part: part * float(os.environ["GAIN"]))
        return scaled.to_zarr("s.zarr", mode="a", resume=True)

    x = dr.from_ragged(keyed(2, 40)).astype("float32")
    append("1")
    with pytest.raises(dr.ConflictError, match="name the write"):
        append("1.0005")
    assert len(append("2")) == 2 * len(x)


def test_a_likely_repeat_is_seen_past_a_damaged_version():
    new(4).to_zarr("s.zarr", mode="a", resume=True)
    for _ in range(2):
        dr.from_ragged(OLD).to_zarr("s.zarr", mode="a")
    Path("s.zarr/versions/0000000002/zarr.json").write_text("{")
    dr.Store("s.zarr").vacuum()
    with pytest.raises(dr.ConflictError, match="seems to have appended"):
        new(3).to_zarr("s.zarr", mode="a", resume=True)


def test_rows_that_differ_only_in_their_columns_or_lists_are_no_repeat():
    for url, pair in {
        "sparse.zarr": [dr.from_csr(dr.CSR.from_indices(np.array([c]), 9)) for c in (2, 7)],
        "nested.zarr": [
            dr.from_ragged(dr.Ragged.from_nested([row])) for row in ([[1], []], [[], [1]])
        ],
    }.items():
        assert [len(x.to_zarr(url, mode="a", resume=True)) for x in pair] == [1, 2]


@pytest.mark.parametrize("codec", [None, dr.FixedRange("int16", 8.0)])
def test_an_append_that_is_cut_differently_is_not_doubled(written, codec):
    def append(x, resume=True):
        return len((x - x.mean()).to_zarr("s.zarr", mode="a", codec=codec, resume=resume))

    append(dr.from_ragged(OLD)), append(new(4))
    dr.Store("s.zarr").compact(), dr.Store("s.zarr").vacuum()
    with pytest.raises(dr.ConflictError, match=r"Version 2 .* seems to have appended"):
        append(new(3))
    assert dr.Store("s.zarr").vacuum().parts == 3
    assert append(new(3), "again") == len(OLD) + 2 * len(NEW)
    assert append(new() * 2) == len(OLD) + 3 * len(NEW)  # the same sizes, but other values


def test_a_write_from_its_own_store_needs_a_name():
    new().to_zarr("s.zarr")
    for x in (dr.from_zarr("s.zarr"), (dr.from_zarr("s.zarr").persist() + 1).persist()):
        with pytest.raises(ValueError, match=r"made from .* itself"):
            (x * 2).to_zarr("s.zarr", mode="w", resume=True)
    for _ in range(2):
        stored = (dr.from_zarr("s.zarr") * 2).to_zarr("s.zarr", mode="w", resume="doubled")
        assert_same(stored.compute(), NEW * 2)
