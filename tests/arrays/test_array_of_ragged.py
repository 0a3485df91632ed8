import numpy as np
import pytest

import distrag as dr
from tests.samples import attrs_of, keyed, nested


def test_offsets_of_three_sources(device):
    first = dr.Ragged.from_nested([[[1, 2], []], [], [[3]]]).to(device)
    last = dr.Ragged.from_nested([[[], [4, 5, 6]], [[7]]]).to(device)
    sources = dr.ArrayOfRagged([first, first[:0], last])
    table = [[0, 3, 3, 5], [0, 3, 3, 6], [0, 3, 3, 7]]
    assert [sources.meta_row_splits(axis).tolist() for axis in range(3)] == table
    assert sources.meta_row_splits().tolist() == table
    assert sources.offsets().tolist() == [[0, 1, 2, 3], *table]
    assert sources.offsets().dtype == np.int64
    assert sources.meta_row_ids(1).tolist() == [0, 0, 0, 2, 2, 2]
    assert [sources.tot_size(axis) for axis in range(3)] == [5, 6, 7]
    assert dr.concatenate(sources).row_splits(2).tolist() == [0, 2, 2, 3, 3, 6, 7]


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
        (dr.Ragged.from_nested([[1]], dtype="float32"), "row_attrs of source 0"),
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
