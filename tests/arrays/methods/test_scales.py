"""Statistics give the same answer at any offset and scale, and keep channels apart."""

import numpy as np
import pytest

import distrag as dr
from tests.checks import check, computed

ROWS = [[0, 10, 20], [], [7, 7], [-5, 5], [0], [1, 2, 90, 4]]
GROUPS = {"speaker": [0, 1, 1, 0, 2, 1]}


def results_of(x):
    """Return those that grow with the values, and those that do not."""
    sized = x.std(axis=1), x.std(), x.groupby("speaker").std()
    centred = x.standardize(scale=False), x.standardize(by="speaker", scale=False)
    unit = x.standardize(), x.standardize(by="speaker")
    flat = [computed(own).to("cpu").values for own in (*centred, *unit)]
    return np.hstack([*(computed(own).tolist() for own in sized), *flat[:2]]), np.hstack(flat[2:])


def expected_results():
    rows, groups = list(map(np.array, ROWS)), GROUPS["speaker"]
    pools = [
        np.hstack([r for r, own in zip(rows, groups, strict=True) if own == g]) for g in range(3)
    ]
    pairs = [(row, row) for row in rows if len(row)]
    pairs += [(row, pools[group]) for row, group in zip(rows, groups, strict=True)]
    stds = [own.std() if len(own) else np.nan for own in (*rows, np.hstack(rows), *pools)]
    centred = [row - pool.mean() for row, pool in pairs]
    unit = [(row - pool.mean()) / (pool.std() or 1) for row, pool in pairs]
    return np.hstack([*stds, *centred]), np.hstack(unit)


@pytest.mark.parametrize(
    ("offset", "dtype"), [(1_700_000_000 * 10**9, "int64"), (9 - 2**63, "int64"), (2**63, "uint64")]
)
def test_large_integers_are_not_rounded(form, offset, dtype):
    rows = [[value + offset for value in row] for row in ROWS]
    x = form(dr.Ragged.from_nested(rows, dtype=dtype, row_attrs=GROUPS))
    for actual, expected in zip(results_of(x), expected_results(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)
    check(x.groupby("speaker").mean(), [float(offset)] * 3)


def test_integers_may_span_their_whole_type(form):
    check(form(dr.Ragged.from_nested([[-(2**63), 2**63 - 1]])).std(axis=1), [2.0**63])


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e160, 1e300])
def test_floats_whose_squares_do_not_fit(form, scale):
    x = form(dr.Ragged.from_nested(ROWS, row_attrs=GROUPS) * scale)
    (sized, unit), expected = results_of(x), expected_results()
    np.testing.assert_allclose(sized / scale, expected[0], atol=1e-12)
    np.testing.assert_allclose(unit, expected[1], atol=1e-12)


def test_frames_that_are_lists_are_not_pooled(form):
    frames = [[[0, 100], [2, 300]], [[1, 500], [3, 700]]]
    x = form(dr.Ragged.from_nested(frames, row_attrs={"speaker": [0, 0]}))
    for by in (None, "speaker"):
        with pytest.raises(ValueError, match=r"to_padded.*frame_shape=.*x\[\.\.\., None\]"):
            x[:, :1].standardize(by=by)
    check(x.to_padded(2).standardize(), [[[-1, -1], [1, 1]]] * 2)
    check(x.groupby("speaker").mean(), [1606 / 8])


def test_nested_lists_are_pooled_once_they_have_a_channel(form):
    x = form(dr.Ragged.from_nested([[[0.0], [4, 4, 0]], [[1, 1], [3, 3]], [[5]]]))
    check(x[..., None].standardize()[..., 0], [[[-1], [1, 1, -1]], [[-1, -1], [1, 1]], [[0]]])
