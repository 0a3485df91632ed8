import itertools

import awkward as ak
import dask
import numpy as np
import pytest

import distrag as dr
from distrag.device import to_host
from tests.checks import LAYOUTS, at_depth, attrs_at, check, computed, leaves
from tests.samples import assert_same, attrs_of, ragged


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
def test_axes_agree_with_lists_and_awkward(form, depth, frame):
    r = ragged(1, depth, frame)
    x, rows = form(r), r.tolist()
    theirs = ak.Array(rows)
    for axis in range(depth):
        lengths = ak.num(theirs, axis + 1)
        check(x.lengths(axis + 1), lengths.tolist(), attrs_of(r))
        check(np.asarray(x.max_size(axis + 1)), ak.max(lengths))
        owners = [i for i, row in enumerate(rows) for _ in (row if axis == 0 else [row])]
        check(x.remove_axis(axis), ak.flatten(theirs, axis + 1).tolist(), attrs_at(r, owners))
        check(x.drop_empty(axis), at_depth(axis, lambda items: [i for i in items if i], rows))
    for axis in range(r.ndim + 1):
        check(x.expand_dims(axis), at_depth(axis, lambda item: [item], rows))


@pytest.mark.parametrize("partition_size", ["1 MB", 700])
def test_transpose(form, partition_size):
    r = ragged(2, 2)
    x, columns = form(r), itertools.zip_longest(*r.tolist(), fillvalue=[])
    with dask.config.set({"distrag.partition-size": partition_size}):
        check(x.transpose(pad=True), [list(column) for column in columns], {})
        check(form(dr.Ragged.from_nested([[1, 2], [3, 4]])).transpose(), [[1, 3], [2, 4]])
        check(x[:0].transpose(), [])
        with pytest.raises(ValueError, match=r"rows of equal length.*pad=True"):
            computed(x.transpose())


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
def test_spans(form, depth, frame):
    r, rng = ragged(3, depth, frame), np.random.default_rng(0)
    rows, numbers = r.tolist(), rng.integers(-9, 9, 20)
    starts, stops = np.sort([rng.integers(0, len(rows[i]) + 1, 2) for i in numbers]).T
    expected = [rows[i][a:b] for i, a, b in zip(numbers, starts, stops, strict=True)]
    with dask.config.set({"distrag.partition-size": 300}):
        check(form(r).spans(numbers, starts, stops), expected, attrs_at(r, numbers))
    check(form(r).spans([], [], []), [])


@pytest.mark.parametrize(("size", "step"), [(1, 1), (3, 1), (3, 2), (2, 3), (99, 4)])
@pytest.mark.parametrize("partial", [False, True])
def test_windows(form, size, step, partial):
    r = ragged(4, 1, (2,), rows=20)
    windows = []
    for number, row in enumerate(r.tolist()):
        for start in range(0, len(row), step):
            if partial or start + size <= len(row):
                windows.append((number, row[start : start + size]))
            if start + size >= len(row):
                break
    result = form(r).windows(size, step=step, partial=partial)
    check(result, [window for _, window in windows], attrs_at(r, [n for n, _ in windows]))


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
def test_splice(form, depth, frame):
    def spliced(frames):
        around = [
            np.clip(range(t - 2, t + 2), 0, len(frames) - 1) for t in range(0, len(frames), 3)
        ]
        return [leaves([frames[i] for i in near], len(frame) + 1) for near in around]

    r = ragged(5, depth, frame)
    check(form(r).splice(2, 1, step=3), at_depth(depth, spliced, r.tolist()), attrs_of(r))


@pytest.mark.parametrize(("depth", "frame"), [(1, ()), (1, (2,)), (2, ())])
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding(form, depth, frame, side):
    r = ragged(6, depth, frame)
    x = form(r)
    for mode, length in ("constant", 71), ("edge", 3), ("constant", 0):

        def padded(frames, mode=mode, length=length):
            if not frames[:length]:
                return np.full((length, *frame), -7).tolist()
            missing = max(length - len(frames), 0)
            widths = [(0, missing) if side == "right" else (missing, 0), *[(0, 0)] * len(frame)]
            options = {"constant_values": -7} if mode == "constant" else {}
            return np.pad(frames[:length], widths, mode, **options).tolist()

        result = x.to_padded(length, fill_value=-7, mode=mode, side=side, truncate=length < 70)
        check(result, at_depth(depth, padded, r.tolist()), attrs_of(r), "float32")
    if depth == 1:
        for lengths in (x.lengths(), r.lengths()):
            check(type(x).from_padded(x.to_padded(70, side=side), lengths, side=side), r.tolist())


def test_packing(device):
    r = dr.Ragged.from_nested([[1, 5], [], [3], [0, 4, 8], [2, 6]]).to(device)
    packed = r.to_packed()
    assert [field.tolist() for field in packed] == [
        [0, 1, 2, 3, 4, 5, 6, 8],
        [4, 3, 1],
        [3, 0, 4, 2, 1],
        [1, 4, 3, 0, 2],
    ]
    assert packed.lengths().tolist() == [2, 0, 1, 3, 2]
    assert_same(dr.Ragged.from_packed(*packed), r)
    assert dr.Ragged.from_packed(*packed[:2]).tolist() == [[0, 4, 8], [1, 5], [2, 6], [3]]
    assert_same(dr.Ragged.from_packed(*r[:0].to_packed()), r[:0])
    batches = dask.compute(*dr.from_ragged(r, npartitions=2).to_packed())
    assert_same(dr.concatenate([dr.Ragged.from_packed(*batch) for batch in batches]), r)


def test_packing_agrees_with_pytorch(device):
    rnn = pytest.importorskip("torch.nn.utils.rnn")
    r = ragged(7, 1, (3,), rows=30).drop_empty()
    ours = r.to(device).to_packed()
    tensors = [rnn.torch.tensor(row) for row in r]
    theirs = rnn.pack_sequence([tensors[i] for i in ours.sorted_indices.tolist()])
    assert (ours.data.tolist(), ours.batch_sizes.tolist()) == (
        theirs[0].tolist(),
        theirs[1].tolist(),
    )
    rebuilt = rnn.PackedSequence(*(rnn.torch.tensor(to_host(field)) for field in ours))
    assert rnn.pad_packed_sequence(rebuilt, True)[0].tolist() == r.to_padded().tolist()
    assert dr.Ragged.from_packed(*rnn.pack_sequence(tensors, enforce_sorted=False)).equals(r)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.spans([1], [0], [99]), IndexError, r"row's length, in .* \(1, 0, 99\)"),
        (lambda x: x.spans([9], [0], [0]), IndexError, "Row 9 is out of range for 9 rows"),
        (lambda x: x.spans([1], [0], []), ValueError, "equally many rows, starts and stops"),
        (lambda x: x.to_padded(5), ValueError, "has 70. Pass truncate=True"),
        (lambda x: x.astype("uint8").to_padded(70, fill_value=-1), ValueError, "uint8 holds"),
        (lambda x: type(x).from_padded(x.to_padded(70), [71] * 9), ValueError, r"row \d.* has 71"),
        (lambda x: x.remove_axis(1), ValueError, "Expected axis 0, got 1"),
        (lambda x: x.windows(0), ValueError, "size to be at least 1"),
        (lambda x: dr.Ragged.from_packed([1, 2, 3], [1, 2]), ValueError, "never rise"),
        (lambda x: dr.Ragged.from_packed([1, 2], [2], [0, 0]), ValueError, "sorted_indices"),
    ],
)
def test_bad_input(form, call, error, message):
    with pytest.raises(error, match=message):
        computed(call(form(ragged(0))))
