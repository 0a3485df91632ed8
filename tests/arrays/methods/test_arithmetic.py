import gc
import itertools
import operator
import tracemalloc
import weakref

import awkward as ak
import numpy as np
import pytest

import distrag as dr
from distrag.device import single_core, to_device, to_host
from distrag.kernels.broadcast.constant_shape import ConstantShape
from tests.checks import LAYOUTS, at_depth, check, computed
from tests.samples import attrs_of, ragged, uneven_lengths


def expanded(r, per_row):
    """Repeat one entry per row for each value, with Python's lists."""
    depth = r.shape.count(None)
    rows = zip(r.tolist(), per_row.tolist(), strict=True)
    return [at_depth(depth, lambda _, entry=entry: entry, row) for row, entry in rows]


def combined(function, depth, *lists):
    return at_depth(depth + 1, lambda *frames: function(*map(np.array, frames)).tolist(), *lists)


@pytest.mark.parametrize(
    ("function", "layout"),
    [
        *itertools.product([operator.sub, np.hypot], LAYOUTS),
        *itertools.product([np.maximum, operator.lt], LAYOUTS[::4]),
    ],
)
def test_every_kind_of_operand_on_either_side(form, function, layout):
    depth, frame = layout
    r, rng = ragged(1, depth, frame), np.random.default_rng(0)
    x, ones = form(r), (1,) * depth
    per_row = rng.integers(-9, 9, (len(r), *frame)).astype("float32")
    other = dr.Ragged(r.values[::-1], r.ragged_shape)
    operands = [
        (2.5, expanded(r, np.full(len(r), 2.5))),
        (per_row[0], expanded(r, per_row[[0] * len(r)])),
        (per_row.reshape(len(r), *ones, *frame), expanded(r, per_row)),
        (x.lengths()[:, *[None] * (r.ndim - 1)], expanded(r, r.lengths())),
        (form(other), other.tolist()),
    ]
    for operand, lists in operands:
        check(function(x, operand), combined(function, depth, r.tolist(), lists), attrs_of(r))
        result = computed(function(operand, x))
        check(result, combined(function, depth, lists, r.tolist()))


@pytest.mark.parametrize("frame", [(), (1,), (3,), (80,), (4, 1, 2), (2, 2, 2, 2)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_many_rows_and_strided_operands(device, long_spans, frame, dtype):
    rng = np.random.default_rng(2)
    lengths = uneven_lengths(rng)
    values = rng.integers(1, 99, (lengths.sum() + 1, *frame)).astype(dtype)
    per_row = rng.integers(1, 99, (len(lengths), 1, *frame)).astype(dtype)
    shape, there = dr.RaggedShape.from_lengths(lengths), to_device(values, device)
    repeated = np.repeat(per_row[:, 0], lengths, axis=0)
    for index in (np.s_[:-1], np.s_[1:], np.s_[:0:-1]):
        r = dr.Ragged(there[index], shape)
        for result, expected in [
            (r - to_device(per_row, device), values[index] - repeated),
            (to_device(per_row, device) / r, repeated / values[index]),
            (r * r + values[0], values[index] ** 2 + values[0]),
        ]:
            np.testing.assert_array_equal(to_host(result.values), expected, strict=True)


def test_fewer_ragged_axes_agree_with_awkward(form):
    r = ragged(2, 3)
    x, theirs = form(r), ak.Array(r.tolist())
    check(x - x.sum(axis=3), (theirs - ak.sum(theirs, axis=3)).tolist())
    check(x.sum(axis=3, keepdims=True) - x, (ak.sum(theirs, axis=3) - theirs).tolist())
    check(x * x.lengths(2), (theirs * ak.num(theirs, 2)).tolist())


def test_reductions_as_operands(form):
    r = ragged(3, 1, (3,))
    x, frames = form(r), r.values.astype(float)
    result = (x - x.mean(axis=(0, 1))) / (x.std(axis=(0, 1)) + 1)
    expected = dr.Ragged((frames - frames.mean(0)) / (frames.std(0) + 1), r.ragged_shape)
    check(result, expected.tolist(), attrs_of(r), "float32")
    check(x.max() - x, (frames.max() - r).tolist())
    check(
        x - x.mean(axis=1, keepdims=True),
        [(row - row.sum(0) / max(len(row), 1)).tolist() for row in r],
    )


def test_types_outputs_and_attributes(form):
    r = ragged(4, dtype="int16")
    x = form(r)
    assert [
        y.dtype for y in (x + 1, x * 0.5, x + np.int32(1), x / 2, np.sqrt(abs(x)), ~(x > 0))
    ] == ["int16", "float64", "int32", "float64", "float32", "bool"]
    for result, expected in zip(divmod(x, 3), divmod(r.values, 3), strict=True):
        check(result, dr.Ragged(expected, r.ragged_shape).tolist())
    renamed = form(r.with_row_attrs(key=None, speaker=None, other=range(len(r))))
    assert attrs_of(renamed + x) == {"other": list(range(len(r)))}
    y = x
    y += 1
    check(y - x, at_depth(2, lambda _: 1, r.tolist()))


def test_the_first_operand_with_rows_gives_the_attributes(form):
    r = ragged(4)
    x, weights = form(r), np.arange(9.0)[:, None]
    expected = [[i - value for value in row] for i, row in enumerate(r.tolist())]
    check(weights - x, expected, attrs_of(r))
    assert attrs_of(x.max(axis=1, keepdims=True) - x) == attrs_of(r)


def test_where_and_clip(form):
    r = ragged(4, 1, (2,))
    x, per_row = form(r), np.arange(9, dtype="float32")[:, None, None]
    for result, expected in [
        (dr.where(x > 0, x, 0), np.where(r.values > 0, r.values, 0)),
        (dr.where([True, False], per_row, x), np.where([1, 0], per_row[r.row_ids(), 0], r.values)),
        (np.clip(x, -1, 2), r.values.clip(-1, 2)),
    ]:
        check(result, dr.Ragged(expected, r.ragged_shape).tolist(), attrs_of(r), "float32")
    with pytest.raises(TypeError, match="distrag's where"):
        np.where(x > 0, x, 0)


def test_matmul(form):
    r, matrix = ragged(5, 2, (3,)), np.arange(6, dtype="float32").reshape(3, 2)
    for right in (matrix, matrix[:, 0]):
        expected = at_depth(3, lambda frame, right=right: (frame @ right).tolist(), r.tolist())
        check(form(r) @ right, expected, attrs_of(r), "float32")


def test_a_result_is_freed_without_the_garbage_collector(device, pytestconfig):
    if pytestconfig.option.no_pool:
        pytest.skip("under the sanitizer, arrays outlive their last reference")
    r = ragged(0, 1, (2,)).to(device)
    r - r.mean(axis=1, keepdims=True)  # a compiler may leave cycles of its own
    gc.disable()
    try:
        values = weakref.ref((r - r.mean(axis=1, keepdims=True)).values)
        assert values() is None
    finally:
        gc.enable()


def test_the_smaller_operand_is_not_expanded(device):
    r = dr.Ragged(np.ones((1 << 18, 64), "float32"), [0, 5, 1 << 18]).to(device)
    per_row = to_device(np.ones((2, 1, 64), "float32"), device)
    r[:1] - per_row[:1]
    if device == "cuda":
        import cupy

        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            r - per_row
        peak = pool.total_bytes()
    else:
        with single_core():
            tracemalloc.start()
            r - per_row
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    assert r.values.nbytes <= peak < 1.1 * r.values.nbytes


def test_constant_shape():
    view = ConstantShape.of((4, 6))[1:4:2, 2:6:3]
    assert (view.shape, view.stride, view.offset) == ((1, 1, 2, 2), (24, 24, 12, 3), 8)
    assert [view.index(view.dims(k)) for k in range(4)] == [8, 11, 20, 23]
    small, full = ConstantShape.of((2, 1, 3)), ConstantShape.of((2, 4, 3))
    assert (small.stride, small.bstride) == ((6, 3, 3, 1), (0, 3, 0, 1))
    assert (full.dims(17), small.bindex(full.dims(17))) == ((0, 1, 1, 2), 5)
    numbers = np.arange(24).reshape(1, 2, 4, 3)
    sliced, expected = full[1:, ::-2, 2:], np.broadcast_to(numbers[:, 1:, ::-2, 2:], (1, 2, 2, 3))
    assert [sliced.bindex(dims) for dims in np.ndindex(expected.shape)] == expected.ravel().tolist()
    with pytest.raises(ValueError, match="at most 4 axes"):
        ConstantShape.of((1,) * 5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + np.ones(4), ValueError, r"ragged, 3\) and \(4,\) do not broadcast"),
        (lambda x: x + np.ones((9, 3)), ValueError, r"the shape \(rows, 1, 1\)"),
        (lambda x: x - x.mean(axis=1), ValueError, "keepdims=True"),
        (lambda x: x + np.ones((1, 1, 1, 3)), ValueError, "do not broadcast"),
        (lambda x: x + np.ones((8, 1, 3)), ValueError, "equally many rows, got 9 and 8"),
        (lambda x: x + x[1:], ValueError, "equally many rows, got 9 and 8"),
        (lambda x: x + x[:, 1:], ValueError, r"row \d.* has \d+ items in one and \d+ in the other"),
        (lambda x: x @ np.ones((4, 2)), ValueError, r"ragged, 3\) and \(4, 2\)"),
        (lambda x: x + "a", TypeError, "booleans or numbers"),
        (lambda x: np.add(x, 1, out=x), TypeError, "plain call"),
        (lambda x: bool(x), ValueError, "neither true nor false"),
    ],
)
def test_bad_input(form, call, error, message):
    with pytest.raises(error, match=message):
        computed(call(form(ragged(0, 1, (3,)))))


@pytest.mark.gpu
def test_operands_on_different_devices_are_refused():
    r = ragged(0)
    for other in (r.to("cuda"), to_device(np.ones(1), "cuda")):
        with pytest.raises(ValueError, match="one on cpu and one on cuda"):
            r + other
