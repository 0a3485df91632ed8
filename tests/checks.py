"""Assertions that compare a result, in memory or lazy, with nested lists."""

import dask
import numpy as np

import distrag as dr
from distrag.graph import Collection
from distrag.graph.plans.selection import Selection, Share
from distrag.graph.runtime.lowering import run
from tests.samples import attrs_of

# (ragged axes, dense axes): two to four axes in all.
LAYOUTS = [(1, ()), (1, (3,)), (2, ()), (1, (2, 3)), (2, (2,)), (3, ())]


def computed(result):
    """Return a lazy result computed, and any other unchanged."""
    return result.compute() if dask.is_dask_collection(result) else result


def check(result, expected, attrs=None, dtype=None):
    """Compare values, attributes and dtype. Of a collection, also check some rows alone."""
    whole = computed(result)
    assert_lists_close(whole.tolist(), expected)
    assert whole.dtype == result.dtype == (dtype or whole.dtype)
    if isinstance(whole, dr.Ragged):  # the GPU's tables of addresses rely on this layout
        assert all(s.flags.c_contiguous and s.dtype == np.int64 for s in whole.ragged_shape.layers)
    with dask.config.set(scheduler="sync"):  # threads only slow down such tiny jobs
        if attrs is not None and hasattr(result, "row_attrs"):
            assert attrs_of(result) == attrs
            if isinstance(whole, dr.Ragged):
                assert attrs_of(whole) == attrs
        if isinstance(result, Collection):
            _check_parts(result, whole)
        elif hasattr(result, "chunks"):
            assert np.array_equal(result.shape, whole.shape) or np.isnan(result.shape[0])


def assert_lists_close(actual, expected):
    """Compare nested lists: lengths and integers exactly, and floats within rounding."""
    (lengths, values), (expected_lengths, expected_values) = map(_flattened, (actual, expected))
    assert lengths == expected_lengths
    if all(isinstance(value, int) for value in (*values, *expected_values)):
        assert values == expected_values
    else:
        arrays = (np.array(given, complex) for given in (values, expected_values))
        np.testing.assert_allclose(*arrays, rtol=2e-6, atol=1e-6)


def at_depth(depth, function, *lists):
    """Apply a function to what lies `depth` lists down."""
    if depth == 0:
        return function(*lists)
    return [at_depth(depth - 1, function, *items) for items in zip(*lists, strict=True)]


def leaves(item, depth):
    """List what lies `depth` lists down."""
    return [item] if depth == 0 else [leaf for child in item for leaf in leaves(child, depth - 1)]


def attrs_at(rows, numbers):
    """Return the attributes of the rows with the given numbers, as lists."""
    return {name: [attr[i] for i in numbers] for name, attr in attrs_of(rows).items()}


def _flattened(lists):
    """Return the lengths of the lists at each depth, and the values."""
    lengths, level = [], [lists]
    while level and isinstance(level[0], list):
        lengths.append([len(item) for item in level])
        level = [child for item in level for child in item]
    return lengths, level


def _check_parts(result, whole):
    """Check that computing only some rows of a collection agrees with computing it whole."""
    assert result.shape[1:] == whole.shape[1:]
    result = result.resolve_sizes()
    assert len(result) == len(whole)
    picks = [-1, 0, len(whole) // 2, 0] if len(whole) else []
    for index in (np.s_[1::2], picks):
        assert_lists_close(result[index].compute().tolist(), whole[index].tolist())
    if isinstance(whole, dr.Ragged):
        assert attrs_of(result[picks]) == attrs_of(whole[picks])
        assert result[1::2].lengths().compute().tolist() == whole[1::2].lengths().tolist()
        assert result.meta_row_splits()[:, -1].tolist() == list(whole.ragged_shape.sizes)
        # DTW reads each partition in pieces, called shares.
        shares = [Selection(share=Share(half, 2)) for half in range(2)]
        calls = [result._plan.call(i, s) for i in range(result.npartitions) for s in shares]
        joined = dr.concatenate([share.to("cpu") for share in run(calls)])
        assert_lists_close(joined.tolist(), whole.tolist())
        assert attrs_of(joined) == attrs_of(whole)
