"""Seeded inputs for the tests, and assertions that compare results."""

import numpy as np

import distrag as dr
from distrag.device import to_host


def series(seed, lengths, frame=(), dtype="float32"):
    """Return an array of standard normal values for each length, with `frame` as its other axes."""
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((length, *frame)).astype(dtype) for length in lengths]


def with_ties(seed, lengths, frame=(), dtype="float32"):
    """Return series of a few small whole numbers, whose costs are exact and often equal."""
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 4, (length, *frame)).astype(dtype) for length in lengths]


def keyed(seed, rows, frame=(), longest=12, dtype="float32"):
    """Return a Ragged with some empty rows, and a text and an integer attribute."""
    lengths = np.random.default_rng(seed).integers(-2, longest + 1, rows).clip(0)
    attrs = {"key": [f"clé {seed}/{row}" for row in range(rows)], "number": np.arange(rows)}
    return dr.Ragged.from_rows(series(seed, lengths, frame, dtype), row_attrs=attrs)


def nested(seed, ragged_axes, rows):
    """Return nested lists of distinct integers, with empty lists at every depth."""
    rng, numbers = np.random.default_rng(seed), iter(range(10**6))

    def make(depth, length):
        if depth == 0:
            return next(numbers)
        return [make(depth - 1, rng.integers(0, 4)) for _ in range(length)]

    full = next(numbers)
    for _ in range(ragged_axes):
        full = [full]
    return [full, *make(ragged_axes + 1, rows - 1)]


def ragged(seed, ragged_axes=1, frame=(), dtype="float32", rows=9):
    """Return keyed rows with empty lists at every depth, a huge list among tiny ones, and ties."""
    rng, layers, size = np.random.default_rng(seed), [], rows
    for axis in range(1, ragged_axes + 1):
        lengths = rng.integers(-1, 5, size).clip(0)
        lengths[rng.integers(size)] = 70 if axis == ragged_axes else 6
        layers.append(np.cumsum([0, *lengths]))
        size = layers[-1][-1]
    values = rng.integers(-20, 20, (size, *frame))
    values = values / 4 if np.dtype(dtype).kind in "fc" else values
    attrs = {"key": [f"row {row}" for row in range(rows)], "speaker": rng.integers(0, 3, rows)}
    return dr.Ragged(values.astype(dtype), layers, row_attrs=attrs)


def uneven_lengths(rng):
    """Return tiny, medium and huge lengths, with runs of empty rows about as long as a warp."""
    runs = [[1] * 140, [1500], [130] * 5, *([0] * n for n in (31, 32, 33, 64, 200))]
    runs += np.split(rng.integers(0, 7, 300), 10)
    return np.concatenate([[0] * 40, *(runs[i] for i in rng.permutation(len(runs))), [0] * 40])


def smallest_positive(dtype, device):
    """Return the least positive float. CuPy compiles kernels to flush subnormal float32 to 0."""
    limits = np.finfo(dtype)
    is_flushed = device == "cuda" and limits.dtype == np.float32
    return limits.smallest_normal if is_flushed else limits.smallest_subnormal


def attrs_of(rows):
    return {name: attr.tolist() for name, attr in rows.row_attrs.items()}


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tolist() == expected.tolist()
    assert attrs_of(actual) == attrs_of(expected)


def assert_close(actual, expected, atol=0.0):
    actual = to_host(actual)
    assert actual.shape == np.shape(expected)
    rtol = 1e-12 if actual.dtype == np.float64 else 2e-5
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
