import awkward as ak
import numpy as np
import pytest

import distrag as dr
from distrag.device import to_device, to_host
from tests.checks import LAYOUTS, at_depth, attrs_at, check, computed
from tests.samples import attrs_of, ragged, uneven_lengths


def indexed(item, index):
    if not index:
        return item
    entry, *rest = index
    if entry is None:
        return [indexed(item, rest)]
    if isinstance(entry, int):
        return indexed(item[entry], rest)
    children = item[entry] if isinstance(entry, slice) else [item[i] for i in entry]
    return [indexed(child, rest) for child in children]


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
def test_take_and_row_masks(form, device, depth, frame):
    r = ragged(1, depth, frame)
    x, rows = form(r), r.tolist()
    for numbers in ([8, 0, 0, -1, 3, -9], [1, 4, 5], [2, 2], []):
        check(x[numbers], [rows[i] for i in numbers], attrs_at(r, numbers))
    check(x[to_device(np.array([3, 1], "uint8"), device)], [rows[3], rows[1]])
    filled = {"key": ["", "row 8", ""], "speaker": [0, r.row_attrs["speaker"][8], 0]}
    check(x.take([-1, 8, -1], allow_fill=True), [[], rows[8], []], filled)
    check(x[:0].take([-1], allow_fill=True), [[]])
    kept = [i for i, row in enumerate(rows) if len(row) > 1]
    for mask in (x.lengths() > 1, r.lengths() > 1):
        check(x[mask], [rows[i] for i in kept], attrs_at(r, kept))
    check(x[x.lengths() < 0], [])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex128"])
@pytest.mark.parametrize("frame", [(), (3,), (4,), (80,)])
def test_gathering_many_rows_of_every_width(device, long_spans, dtype, frame):
    rng = np.random.default_rng(0)
    lengths = uneven_lengths(rng)
    values = rng.integers(0, 99, (lengths.sum(), *frame)).astype(dtype)
    rows = np.split(values, np.cumsum(lengths)[:-1])
    numbers = np.concatenate([rng.integers(0, len(rows), 300), np.arange(len(rows))])
    r = dr.Ragged(values, dr.RaggedShape.from_lengths(lengths)).to(device)
    for index in (np.s_[:,], np.s_[::-2,], *([np.s_[1:, 1:], np.s_[:, ::2]] if frame else [])):
        expected = np.concatenate([rows[i][index] for i in numbers])
        np.testing.assert_array_equal(to_host(r[:, *index][numbers].values), expected, strict=True)
        np.testing.assert_array_equal(to_host(r[numbers, *index].values), expected, strict=True)


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
def test_an_entry_for_each_axis(form, depth, frame):
    r, rng = ragged(2, depth, frame), np.random.default_rng(depth)
    x = form(r)

    def any_slice():
        start, stop = (
            [None, int(rng.integers(-5, 6)), 10**30][rng.choice(3, p=[0.5, 0.45, 0.05])]
            for _ in "ab"
        )
        return slice(start, stop, [None, 2, -1, -3][rng.integers(4)])

    for _ in range(10):
        index = [any_slice() for _ in range(depth + 1)]
        index += [[any_slice(), -1, [1, 0, 1]][rng.integers(3)] for _ in frame]
        if rng.random() < 0.4:
            index.insert(rng.integers(1, len(index) + 1), None)
        check(x[tuple(index)], indexed(r.tolist(), index), attrs_at(r, range(len(r))[index[0]]))
    check(x[..., ::-1], indexed(r.tolist(), [*[slice(None)] * (r.ndim - 1), np.s_[::-1]]))
    check(computed(x[-2, 1:]), r.tolist()[-2][1:])


def test_an_integer_along_a_ragged_axis(form):
    x = form(dr.Ragged.from_nested([[[1, 2], [3]], [[4, 5, 6]]]))
    check(x[:, 0], [[1, 2], [4, 5, 6]])
    check(x[:, :, -1], [[2, 3], [6]])
    check(x[:, -1, 0], [3, 4])
    assert computed(x[1, 0, 2]) == 6


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_ragged_masks_and_indices_agree_with_awkward(form, depth):
    r = ragged(3, depth)
    x, theirs = form(r), ak.Array(r.tolist())
    check(x[x > 0], theirs[theirs > 0].tolist(), attrs_of(r))
    check(x[r > 0], theirs[theirs > 0].tolist())
    for axis in range(1, depth + 1):
        if axis < depth:
            check(x[x.lengths(axis + 1) > 1], theirs[ak.num(theirs, axis + 1) > 1].tolist())
        index = at_depth(axis, lambda items: [-1, 0, len(items) // 2] * bool(items), r.tolist())
        expected = theirs[ak.Array(index)].tolist()
        check(x[form(dr.Ragged.from_nested(index, dtype="int32"))], expected, attrs_of(r))


def test_a_mask_on_frames_keeps_their_channels(form):
    r = ragged(4, 1, (3,))
    x = form(r)
    check(x[x[..., 0] > 0], [[frame for frame in row if frame[0] > 0] for row in r.tolist()])


def test_each_ragged_index_is_replaced_by_a_row(form):
    lexicon = ragged(5, 1, (2,))
    words = dr.Ragged.from_nested([[[8, 0], []], [], [[-1, 3]]], row_attrs={"id": [7, 8, 9]})
    expected = at_depth(3, lambda word: lexicon.tolist()[word] if word >= 0 else [], words.tolist())
    check(form(lexicon).take(words, allow_fill=True), expected, attrs_of(words))
    check(dr.take(lexicon, form(words), allow_fill=True), expected, attrs_of(words))
    table = np.arange(18.0).reshape(9, 2)
    check(dr.take(table, form(words)), at_depth(3, lambda i: table[i].tolist(), words.tolist()))
    filled = dr.take(table[:, 0], form(words), allow_fill=True, fill_value=0.5)
    check(filled, [[[16, 0], []], [], [[0.5, 6]]])


def test_rows_by_key(form):
    r = ragged(6)
    x, rows = form(r), r.tolist()
    check(
        x.select(["row 7", "row 0", "row 7"]), [rows[7], rows[0], rows[7]], attrs_at(r, [7, 0, 7])
    )
    check(x.select([]), [])
    left, right = dr.align(x, form(r[::-1] * 2))
    check(right - left, rows, attrs_of(r))
    for side in dr.align(x[:6], form(r[:3:-1]), join="inner"):
        check(side, rows[4:6], attrs_at(r, [4, 5]))
    report = dr.compare_keys(x[[0, 1, 1]], x[1:3])
    assert (report.only_left.tolist(), report.only_right.tolist()) == (["row 0"], ["row 2"])
    assert (report.repeated_left.tolist(), report.matches) == (["row 1"], False)


def test_sample_head_and_attributes(form):
    r = ragged(7, rows=40).with_row_attrs(number=range(40))
    x = form(r)
    numbers = r.sample(10, seed=3).row_attrs["number"].tolist()
    assert numbers == sorted(set(numbers)) != attrs_of(r.sample(10, seed=4))["number"]
    check(x.sample(frac=0.25, seed=3), [r.tolist()[i] for i in numbers], attrs_at(r, numbers))
    assert len(x.sample(99, replace=True, seed=0)) == 99
    for n in (0, 7, 99):
        check(x.head(n), r.tolist()[:n], attrs_at(r, range(40)[:n]))
    labelled = x.with_row_attrs(key=None, speaker=["é"] * 40, number=x.lengths())
    check(labelled, r.tolist(), {"speaker": ["é"] * 40, "number": r.lengths().tolist()})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x[[0, 9]], IndexError, "Row 9 is out of range for 9 rows"),
        (lambda x: x[[-10]], IndexError, "Row -10 is out of range for 9 rows"),
        (lambda x: x[np.array([2**64 - 1], "uint64")], IndexError, r"below 2\*\*63"),
        (lambda x: x.take([-2], allow_fill=True), IndexError, "below -1"),
        (lambda x: x[[True, False]], IndexError, r"mask of 9 rows, got the shape \(2,\)"),
        (lambda x: x[[0.0]], TypeError, "integers or booleans"),
        (lambda x: x[[[0]]], ValueError, "1-D"),
        (lambda x: x[:, 0], IndexError, r"Index 0 is out of range for row \d.*, which has 0 items"),
        (lambda x: x[:, :, 2], IndexError, "Index 2 is out of range for axis 2"),
        (lambda x: x[:, :, [2]], IndexError, "2 is out of bounds"),
        (lambda x: x[:, :, :, 0], IndexError, "at most 3 axes"),
        (lambda x: x[:, ::0], ValueError, "step cannot be zero"),
        (lambda x: x[:, [0]], IndexError, "ragged index or spans"),
        (
            lambda x: x[x > 0],
            IndexError,
            r"\(., ragged, 2\), which has one for each channel.*all\(axis=-1\)",
        ),
        (lambda x: x[x[:, 1:, 0] > 0], ValueError, "items in one and"),
        (lambda x: x[x.argsort() + 1], IndexError, "out of range for row"),
        (lambda x: x.select(["row 1", "x"]), KeyError, r"1 missing \('x'\)"),
        (lambda x: x.select([1], by="speaker"), KeyError, r"1 repeated \(1\)"),
        (lambda x: x.select([1]), TypeError, "keys of one kind"),
        (lambda x: dr.align(x, x[1:]), KeyError, r"1 only on the left \('row 0'\)"),
        (lambda x: dr.align(x, x[[0, 0]], join="inner"), KeyError, "1 repeated on the right"),
        (lambda x: x.sample(10), ValueError, "at most the 9 rows"),
        (lambda x: x.with_row_attrs(a=[1]), ValueError, r"shape \(9,\), got shape \(1,\)"),
    ],
)
def test_bad_input(form, call, error, message):
    with pytest.raises(error, match=message):
        computed(call(form(ragged(1, 1, (2,)))))


@pytest.mark.parametrize("match", [dr.compare_keys, dr.align])
def test_only_rows_have_keys_to_match(match):
    with pytest.raises(TypeError, match="attribute 'key', got list"):
        match([1], [2])
