"""No integer is rounded unless the caller names a type."""

import numpy as np
import pytest

import distrag as dr

ODD = 2**60 + 1


@pytest.mark.parametrize("make", [dr.Ragged.from_rows, dr.Ragged.from_nested])
@pytest.mark.parametrize(
    "rows",
    [
        [[ODD, 0.5]],
        [[-ODD], [0.5]],
        [np.array([ODD]), np.float32([1])],
        [np.uint64([ODD]), np.int64([1])],
        [[2**63 - 1], [0.5]],
        [[2**64 - 1, -1]],
    ],
)
def test_rows_of_mixed_types_are_refused_if_an_integer_would_change(make, rows):
    with pytest.raises(
        ValueError, match=r"float64 holds exactly, but -?\d+ would become .* dtype="
    ):
        make(rows)
    assert make(rows, dtype="float64").dtype == np.float64


@pytest.mark.parametrize("make", [dr.Ragged.from_rows, dr.Ragged.from_nested])
def test_rows_of_mixed_types_are_exact_where_they_can_be(make):
    assert make([[2**60, 0.5], np.array([-(2**63), 3])]).tolist() == [[2**60, 0.5], [-(2**63), 3]]
    assert make([[ODD, 2.0], []], dtype="int64").tolist() == [[ODD, 2], []]
    with pytest.raises(OverflowError):
        make([[300]], dtype="int8")


def test_where_does_not_round_or_wrap_what_it_chooses(device):
    ids = dr.Ragged.from_nested([[ODD, 5]]).to(device)
    assert dr.where(ids < 9, ids, 0.5).tolist() == [[0.5, 5]]
    for choices in ((ids > 9, ids, np.nan), (ids < 9, ids.astype("uint64"), ids)):
        with pytest.raises(ValueError, match=f"{ODD} would become"):
            dr.where(*choices)
    with pytest.raises(ValueError, match="16777217 would become 16777216"):
        dr.where(ids > 9, ids.astype("float32"), 2**24 + 1)
    with pytest.raises((ValueError, OverflowError), match="uint8"):
        dr.where(ids > 9, ids.astype("uint8"), -1)


def test_a_fill_value_is_not_rounded_if_it_is_an_integer():
    r = dr.Ragged.from_nested([[1], []], dtype="float32")
    with pytest.raises(ValueError, match=r"16777217 would become 16777216. Give fill_value as a"):
        r.to_padded(fill_value=2**24 + 1)
    with pytest.raises(ValueError, match="one value that float16 holds"):
        r.astype("float16").to_padded(fill_value=-1e10)
    assert r.to_padded(fill_value=-(10**10)).tolist() == [[1], [-1e10]]
