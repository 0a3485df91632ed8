"""What lazy operations read, compute and hold."""

import functools
import operator

import dask
import dask.array as da
import numpy as np
import pytest

import distrag as dr
from distrag.device import namespace, to_device
from distrag.graph.runtime import lowering
from tests.samples import assert_same, keyed, ragged

R = keyed(0, 400, frame=(4,), longest=200).with_row_attrs(speaker=np.arange(400) % 7)


@pytest.fixture
def x(device, set_chunk_bytes):
    set_chunk_bytes(1024)
    return dr.from_ragged(R, npartitions=4).to_zarr("x.zarr")


def test_building_a_graph_computes_nothing(x, read):
    def refuse(*arguments, **options):
        raise AssertionError("computed")

    def build():
        y = x[x.max(axis=(1, 2)) > 0]
        y = (
            (y - y.mean(axis=1, keepdims=True))
            .standardize(by="speaker")
            .with_row_attrs(n=y.lengths())
        )
        y = dr.concatenate([y.windows(3).unique(), y.prune(1, axis=0).sort()[:, ::2]])
        z = dr.stack([x, x[::-1]], axis=1)[[5, 1]]
        for result in (y / y.std(), z, y.partitions[1], x.spans([1], [0], [0]), x.sample(3)):
            assert len(result.__dask_graph__())
        y.groupby("key").var(), y.to_delayed(), y.to_dask_array()
        assert y.divisions[-1] is None

    with dask.config.set(scheduler=refuse):
        assert not read(build)


@pytest.mark.parametrize(
    "job",
    [
        lambda x: x[x.max(axis=(1, 2)) > 2.5].compute(),
        lambda x: (x - x.mean(axis=1, keepdims=True)).to_zarr("y.zarr"),
        lambda x: dask.compute(x.sum(), x.max(axis=(0, 1)), x.var(), x.argmax()),
        lambda x: dask.compute(x.sum(), x.mean(axis=1), x.max(axis=1) > 0, (x * x).sum(axis=2)),
        lambda x: dask.compute((g := x.groupby("speaker")).keys, g.mean(), g.var(), g.count()),
        lambda x: x.with_row_attrs(peak=x.max(axis=(1, 2))).compute(),
        lambda x: dask.compute((y := x[:].map_partitions(abs)).sum(), y.min(axis=1)),
    ],
)
def test_every_partition_is_read_once(x, read, job):
    once, used = read(x.compute), read(lambda: job(x))
    assert (used["values"], used["row_splits"]) == (once["values"], once["row_splits"])


def test_a_chain_is_one_task_for_each_partition(x):
    y = x[x.max(axis=(1, 2)) > 0]
    assert len((y - y.mean(axis=1, keepdims=True))[:, ::2].__dask_graph__()) == x.npartitions


def test_two_passes_read_twice_and_hold_no_partition(x, read):
    once = read(x.compute)["values"]
    assert read(lambda: dask.compute((x - x.mean()).max()))["values"] == 2 * once
    assert read(lambda: list(x.standardize(by="speaker")))["values"] == 2 * once


def test_lengths_and_attributes_read_no_values(x, read):
    y = (x * 2)[x.lengths() > 100][:, 10:].windows(50, step=50)
    assert set(read(y.lengths().compute)) == set(read(y.resolve_sizes)) == {"row_splits"}
    assert set(read(lambda: y.row_attrs["key"])) == {"row_splits", "row_attr"}
    assert set(read(lambda: x.standardize().sum(axis=1).row_attrs["key"])) == {"row_attr"}
    assert not read(x.meta_row_splits)
    for joined in x.splice(1, 1), dr.concatenate([x, x], axis=1), dr.stack([x, x * 2], axis=1):
        assert set(read(joined.lengths().compute)) == {"row_splits"}


def test_a_take_reads_only_the_chunks_of_its_rows(x, read):
    for index in ([399, 3, 3, 200], np.s_[::150]):
        wanted = R[np.unique(np.arange(400)[index])]
        used = read((x * 2)[index].compute)["values"]
        assert wanted.values.nbytes <= used <= wanted.values.nbytes + 2 * 1024 * len(wanted)


def test_a_scattered_take_reads_the_store_once(x, read):
    order = np.random.default_rng(0).permutation(400)
    with dask.config.set({"distrag.partition-size": R.values.nbytes // 5}):
        y = x[order]
    assert y.npartitions > 4
    assert read(y.compute) == read(x.compute)
    assert_same(y.compute(), R[order])
    assert_same(y[order].compute(), R[order[order]])


def test_unknown_sizes_are_never_guessed(x):
    y, expected = x[x.lengths() > 100], R[R.lengths() > 100]
    with pytest.raises(TypeError, match="resolve_sizes"):
        len(y)
    assert len(y.resolve_sizes()) == len(expected)
    assert_same((y + dr.from_ragged(expected, npartitions=3)).compute(), expected * 2)
    assert y.tot_size(1) == len(expected.values)


def test_iteration_is_in_order_and_runs_ahead_no_further_than_asked(device):
    started = []

    def load(item):
        started.append(item)
        return np.full(2, item)

    x = dr.from_map(load, range(20), meta=dr.Ragged.from_nested([[0]]), npartitions=20)
    for number, partition in enumerate(x.iter_partitions(prefetch=2)):
        assert partition.tolist() == [[number] * 2]
        assert max(started) <= number + 2
    assert [row.tolist() for row in x] == [[number] * 2 for number in range(20)]
    started.clear()
    assert x[x.sum(axis=1) > 2].head(2).tolist() == [[2, 2], [3, 3]]
    assert started == [0, 1, 2, 3]


def test_partitions_delayed_and_dask_arrays(x):
    _, a, b, *_ = x.divisions
    assert_same(x.partitions[1].compute(), R[a:b])
    assert_same(x.partitions[[1, 0]].compute(), dr.concatenate([R[a:b], R[:a]]))
    assert [len(part) for part in x.partitions] == np.diff(x.divisions).tolist()
    for options in ({}, {"meta": R, "divisions": x.divisions}):
        y = dr.from_delayed(x.to_delayed(), **options)
        assert y.known_divisions == bool(options)
        assert_same(y.compute(), R)
    with pytest.raises(ValueError, match=f"Expected 1 rows in part 0, as divisions say, got {a}"):
        dr.from_delayed(x.to_delayed()[:1], divisions=[0, 1]).compute()
    for lazy, expected in (x, R.values), (x.sum(axis=1), R.sum(axis=1)):
        array = lazy.to_dask_array()
        assert isinstance(array, da.Array)
        assert array.shape == expected.shape
        np.testing.assert_allclose(array[1:].compute(), expected[1:], rtol=1e-6)
    unknown = x[x.lengths() > 100].to_dask_array()
    assert np.isnan(unknown.shape[0])
    assert unknown.max().compute() == R[R.lengths() > 100].max()


def test_operands_are_taken_as_they_are_when_the_graph_is_built(device):
    r = ragged(0, 1, (2,))
    x, vector, per_row, index = dr.from_ragged(r), np.ones(2), np.ones((9, 1, 1)), np.arange(9)
    y = (x * vector * per_row)[index]
    vector[:] = per_row[:] = index[:] = 0
    assert y.compute().equals(r)


def test_a_table_is_taken_as_it_is_and_the_indices_keep_their_attributes(device):
    table = dr.Ragged.from_nested([[10], [11, 11], [12]], row_attrs={"other": list("XYZ")})
    x = dr.from_ragged(dr.Ragged.from_nested([[0, 0], [0]], row_attrs={"key": ["a", "b"]}))
    taken = dr.take(table, x.lengths())
    table.values[:] = 0
    expected = dr.Ragged.from_nested([[12], [11, 11]], row_attrs={"key": ["a", "b"]})
    assert_same(taken.to_zarr("y.zarr").compute(), expected)
    with pytest.raises(IndexError, match=r"below 2\*\*63"):
        dr.take(table, dr.Ragged(np.array([2**64 - 1], "uint64"), [0, 1]))


def test_attributes_cannot_be_shuffled_in_place(x):
    for rows in (x, R):
        with pytest.raises(ValueError, match="read-only"):
            rows.row_attrs["key"].sort()


def test_errors_name_a_row_by_its_number_in_the_collection(device):
    x = dr.from_ragged(dr.Ragged.from_nested([[1]] * 93 + [[]] + [[1]] * 6), npartitions=10)
    for y in (x[:, 0], x[:, 0][91::2], x[:, 0][[2, 92, 93]]):
        with pytest.raises(IndexError, match="for row 93,"):
            y.compute()
    with pytest.raises(IndexError, match=r"for row \d of partition 9,"):
        x[x.lengths() < 2][:, 0].compute()


def test_a_measured_operand_beside_an_unmeasured_one(x):
    y, expected = dr.concatenate([x[x.lengths() > 9]] * 2), R[R.lengths() > 9][1:2] * 2
    assert_same((y.resolve_sizes() + y)[1:2].compute(), expected)


def test_a_key_stands_for_one_recipe(device):
    rows, counts = dr.from_ragged(R, npartitions=2).unique(return_counts=True)
    first, second = (dict(y.__dask_graph__()) for y in (rows, counts))
    assert all(first[key].dependencies == second[key].dependencies for key in first.keys() & second)


def test_a_long_chain_of_steps(device):
    x = dr.from_ragged(dr.Ragged.from_nested([[0], [1]], row_attrs={"key": ["a", "b"]}))
    assert functools.reduce(operator.add, [1] * 1000, x).compute().tolist() == [[1000], [1001]]


def test_a_collection_with_more_than_2_to_the_31_values(device):
    size, copies = 2**24 + 1, 129
    block = dr.from_ragged(dr.Ragged(np.ones(size, "uint8"), [0, 1, size])).to_zarr("x.zarr")
    last = dr.Ragged.from_nested([[1, 9, 1]], dtype="uint8")
    x = dr.concatenate([*[block] * copies, last])
    assert x.meta_row_splits(1)[-2:].tolist() == [size * copies, size * copies + 3]
    assert dask.compute(x.argmax(), x.sum()) == (size * copies + 1, size * copies + 11)
    assert x.to_dask_array()[size * copies + 1].compute() == 9
    assert x[[-1, 0]].compute().tolist() == [[1, 9, 1], [1]]


@pytest.mark.gpu
def test_an_array_with_more_than_2_to_the_31_values():
    size = 2**31 + 2**20
    values = namespace(to_device(np.empty(0), "cuda")).ones(size, "uint8")
    values[-2] = 9
    r = dr.Ragged(values, [0, 5, size - 3, size])
    assert r.sum(axis=1).tolist() == [5, size - 8, 11]
    assert (int(r.argmax()), r.max(axis=1).tolist()) == (size - 2, [1, 1, 9])
    assert r[[2, 0]].tolist() == [[1, 9, 1], [1] * 5]
    assert r[:, -2:].tolist() == [[1, 1], [1, 1], [9, 1]]
    assert r[[1, 0, 2]][2].tolist() == [1, 9, 1]
    joined = dr.concatenate([r, r[2:]])
    assert (joined.row_splits().tolist()[-2:], joined[3].tolist()) == ([size, size + 3], [1, 9, 1])
    del joined
    shifted = r.astype("float32") - np.array([[0], [1], [2]], "float32")
    assert (shifted[2].tolist(), shifted.sum(axis=1).tolist()) == ([-1, 7, -1], [5, 0, 5])


def test_equal_concatenations_of_unknown_sizes_are_aligned_without_a_read(x, read):
    y = x[x.max(axis=(1, 2)) > 2.5]
    assert not read(lambda: dr.concatenate([y, y]) + dr.concatenate([y, y * 2]))


def test_a_result_is_lowered_once(x, monkeypatch):
    lowered, lower = [], lowering._lower
    monkeypatch.setattr(lowering, "_lower", lambda *job: lowered.append(job) or lower(*job))
    x.sum().compute()
    dr.dtw.knn(R[:2], x[:4]).indices.compute()
    assert len(lowered) == 2
