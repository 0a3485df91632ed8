import awkward as ak
import dask
import numpy as np
import pytest

import distrag as dr
from tests.checks import LAYOUTS, at_depth, check, computed
from tests.samples import attrs_of, ragged


@pytest.mark.parametrize(("depth", "frame"), LAYOUTS)
def test_stack_and_concatenate(form, depth, frame):
    given = [ragged(seed, depth, frame) for seed in range(3)]
    given.insert(1, given[0][:, :0])
    sources, lists = [form(r) for r in given], [r.tolist() for r in given]
    by_row = [list(rows) for rows in zip(*lists, strict=True)]
    check(dr.stack([*sources, sources[0][:0]]), [*lists, []], {})
    check(dr.stack(sources, axis=1), by_row, attrs_of(given[0]))
    keys = {name: [v for r in given for v in attrs_of(r)[name]] for name in given[0].row_attrs}
    check(dr.concatenate([sources[0][:0], *sources]), [row for rows in lists for row in rows], keys)
    joined = ak.concatenate([ak.Array(rows) for rows in lists], axis=1).tolist()
    check(dr.concatenate(sources, axis=1), joined, attrs_of(given[0]))
    for axis, parts in enumerate([dr.unstack(dr.stack(sources, axis=a), axis=a) for a in (0, 1)]):
        assert [computed(part).tolist() for part in parts] == lists, axis


def test_channels(form):
    r = ragged(0, 2, (3,))
    x = form(r)
    expected = at_depth(3, lambda frame: frame + frame[:1], r.tolist())
    check(dr.concatenate([x, form(r)[..., :1]], axis=-1), expected, attrs_of(r))
    check(dr.stack([x[..., channel] for channel in range(3)], axis=-1), r.tolist())


@pytest.mark.parametrize("align", ["left", "right"])
def test_unstack_uneven_lists(form, align):
    r = ragged(1, 2)[:, :3, :3]
    x, rows = form(r), r.tolist()

    def child(items, k):
        at = k if align == "left" else k - 3 + len(items)
        return items[at : at + 1] if at >= 0 else []

    for k, part in enumerate(dr.unstack(x, axis=1, align=align)):
        check(part, [(child(row, k) or [[]])[0] for row in rows], attrs_of(r))
    for k, part in enumerate(dr.unstack(x, axis=2, align=align)):
        check(part, [[v for items in row for v in child(items, k)] for row in rows])
    parts = dr.unstack(x.remove_axis(0), axis=1, align=align)
    assert len(parts) == 3
    for k, part in enumerate(parts):
        check(part, [v for row in rows for items in row for v in child(items, k)])


def test_shapes_unstack(device):
    sources = [ragged(seed, 2).to(device) for seed in range(3)]
    shapes = [source.ragged_shape for source in sources]
    assert dr.unstack(dr.stack(shapes, axis=1), axis=1) == shapes
    assert dr.ArrayOfRagged(sources).values[1] is sources[1].values


def test_merge(form):
    given = [ragged(seed, 2, rows=rows) for seed, rows in enumerate([3, 1, 5])]
    codes = [row * 3 + source for source, r in enumerate(given) for row in range(len(r))]
    codes = np.random.default_rng(0).permutation(codes)
    expected = [given[code % 3].tolist()[code // 3] for code in codes]
    check(dr.merge([form(r) for r in given], codes), expected)


@pytest.mark.parametrize("depth", [1, 3])
def test_merge_maps_lead_back_to_each_value_and_shapes_stack_alike(device, depth):
    given = [ragged(seed, depth, rows=4) for seed in range(3)]
    sources = dr.ArrayOfRagged(r.to(device) for r in given)
    shapes = dr.ArrayOfRagged(r.ragged_shape for r in sources)
    calls = [
        (function, {"axis": axis}) for function in (dr.stack, dr.concatenate) for axis in (0, 1)
    ]
    for function, options in [*calls, (dr.merge, {"merge_map": np.arange(12)[::-1]})]:
        result, codes = function(sources, return_merge_map=True, **options)
        assert result.values.tolist() == [given[c % 3].values[c // 3] for c in codes.tolist()]
        shape, same_codes = function(shapes, return_merge_map=True, **options)
        assert (shape, same_codes.tolist()) == (result.ragged_shape, codes.tolist())


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_many_unaligned_and_strided_sources(device, long_spans, dtype):
    r = ragged(2, 1, (4,), dtype, rows=900).to(device)
    for view in (r, r[..., 1:], r[..., 2]):
        parts = [view[start : start + 3] for start in range(0, 900, 3)]
        assert dr.stack(parts).tolist() == [part.tolist() for part in parts]


@pytest.mark.gpu
def test_launches_do_not_grow_with_the_sources():
    import cupy

    def allocations(count, **options):
        sources = dr.ArrayOfRagged([ragged(0, 2).to("cuda")] * count)
        sizes, pool = [], cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(lambda size: sizes.append(size) or pool.malloc(size)):
            dr.stack(sources, return_merge_map=True, **options)
        return len(sizes)

    for axis in (0, 1):
        assert allocations(300, axis=axis) < allocations(3, axis=axis) + 10


def test_a_lazy_row_must_fit_a_partition():
    x = dr.from_ragged(ragged(0, 1, (8,)), npartitions=3)
    with dask.config.set({"distrag.partition-size": 1000}):
        with pytest.raises(ValueError, match=r"concatenate and its meta_row_splits"):
            dr.stack([x, x])
        assert len(dr.stack([x[x.lengths() < 5], x[:0]]).compute()) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dr.merge([x[:2], x[:1]], [0, 0, 1]), ValueError, "lacks row 1 of source 0"),
        (lambda x: dr.stack([x, x[1:]], axis=1), ValueError, "9 rows of source 0.*8|9 and 8"),
        (lambda x: dr.stack([x, x > 0]), ValueError, "float32, but source 1 has bool"),
        (lambda x: dr.stack([x, x[..., :1]], axis=-1), ValueError, r"\(2,\), but source 1 has"),
        (lambda x: dr.concatenate([x, x[:, 1:]], axis=3), ValueError, "items in one and"),
        (lambda x: dr.concatenate([x, x], axis=2), ValueError, "from 0 to 1, got 2"),
        (lambda x: dr.concatenate([x, np.ones(2)]), TypeError, "source 1 is ndarray"),
        (lambda x: dr.concatenate(x), TypeError, "list of sources"),
        (lambda x: dr.stack([]), ValueError, "at least one source"),
        (lambda x: dr.merge([x, x], [0]), ValueError, "18 rows, got 1"),
        (lambda x: dr.merge([x, x[:1]], [3] * 10), IndexError, "row 1 of source 1, which has 1"),
    ],
)
def test_bad_input(form, call, error, message):
    with pytest.raises(error, match=message):
        computed(call(form(ragged(0, 2, (2,)))))
