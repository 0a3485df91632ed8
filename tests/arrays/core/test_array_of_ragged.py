"""ArrayOfRagged: its offsets, and the sources that it refuses."""

import pickle

import numpy as np
import pytest

import distrag as dr
from tests.samples import attrs_of, keyed, nested


@pytest.mark.parametrize("shapes_alone", [False, True])
def test_three_sources(device, shapes_alone):
    first = dr.Ragged.from_nested([[[1, 2], []], [], [[3]]]).to(device)
    last = dr.Ragged.from_nested([[[], [4, 5, 6]], [[7]]]).to(device)
    sources = dr.ArrayOfRagged(
        r.ragged_shape if shapes_alone else r for r in (first, first[:0], last)
    )

    def lists(arrays):
        return [array.tolist() for array in arrays]

    assert lists(sources.row_splits(1)) == [[0, 2, 2, 3], [0], [0, 2, 3]]
    assert lists(sources.row_splits(2)) == [[0, 2, 2, 3], [0], [0, 0, 3, 4]]
    assert lists(sources.row_ids(1)) == [[0, 0, 2], [], [0, 0, 1]]
    assert lists(sources.row_ids(2)) == [[0, 0, 2], [], [1, 1, 1, 2]]
    table = [[0, 3, 3, 5], [0, 3, 3, 6], [0, 3, 3, 7]]
    assert (
        lists(map(sources.meta_row_splits, range(3))) == sources.meta_row_splits().tolist() == table
    )
    assert (sources.offsets().tolist(), sources.offsets().dtype) == (
        [[0, 1, 2, 3], *table],
        np.int64,
    )
    assert lists(map(sources.meta_row_ids, range(3))) == [[0, 0, 0, *[2] * n] for n in (2, 3, 4)]
    assert [sources.tot_size(axis) for axis in range(3)] == [5, 6, 7]

    layers = [[0, 2, 2, 3, 5, 6], [0, 2, 2, 3, 3, 6, 7]]
    joined, joined_map = dr.concatenate(sources, return_merge_map=True)
    stacked, stacked_map = dr.stack(pickle.loads(pickle.dumps(sources)), return_merge_map=True)
    assert lists(map(joined.row_splits, (1, 2))) == layers
    assert lists(map(joined.row_ids, (1, 2))) == [[0, 0, 2, 3, 3, 4], [0, 0, 2, 4, 4, 4, 5]]
    assert lists(map(stacked.row_splits, (1, 2, 3))) == [table[0], *layers]
    assert joined_map.tolist() == stacked_map.tolist() == [0, 3, 6, 2, 5, 8, 11]
    assert shapes_alone or joined.values.tolist() == stacked.values.tolist() == list(range(1, 8))


@pytest.mark.parametrize("ragged_axes", [1, 2, 3])
def test_concatenate_agrees_with_lists(device, ragged_axes):
    lists = [nested(seed, ragged_axes, rows=1 + 3 * seed) for seed in range(4)]
    joined = dr.concatenate([dr.Ragged.from_nested(rows).to(device) for rows in lists])
    assert joined.tolist() == [row for rows in lists for row in rows]
    assert joined.device == device


def test_concatenate_widens_text_attributes():
    a, b = (dr.Ragged([1], [0, 1], row_attrs={"key": [key]}) for key in ("a", "long key"))
    assert attrs_of(dr.concatenate([a, b])) == {"key": ["a", "long key"]}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (keyed(0, 2, dtype="float64"), "dtype of source 0, float32, but source 1 has float64"),
        (keyed(0, 2, frame=(3,)), r"dense axes of source 0, \(\), but source 1 has \(3,\)"),
        (dr.Ragged.from_nested([[[1.0]]]), "ragged axes of source 0, 1, but source 1 has 2"),
        (dr.Ragged.from_nested([[1]], dtype="float32"), "in source 1, 'key' is missing instead of"),
        (keyed(0, 2).with_row_attrs(key=[0.5, 1]), "'key' is float64 instead of string. Add"),
    ],
)
def test_unlike_sources_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        dr.concatenate([keyed(0, 2), other])
    with pytest.raises(ValueError, match=message):
        dr.concatenate([dr.from_ragged(keyed(0, 2)), other])


@pytest.mark.gpu
def test_sources_on_different_devices_are_refused():
    with pytest.raises(ValueError, match="source 1 is on cuda"):
        dr.concatenate([keyed(0, 2), keyed(0, 2).to("cuda")])
