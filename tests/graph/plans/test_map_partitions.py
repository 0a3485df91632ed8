"""Users' functions: from_map and map_partitions."""

import collections

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.device import device_of
from tests.samples import assert_same, attrs_of, keyed

R = keyed(0, 20)
X = dr.from_ragged(R, divisions=[0, 6, 6, 20])


def scaled(part, factor, *, shift=0):
    return dr.Ragged(part.values * factor + shift, part.row_splits())


def test_the_function_gets_the_workers_arrays(device):
    seen = set()

    def note(part, weights):
        seen.add((part.device, device_of(weights)))
        return part

    assert_same(X.map_partitions(note, np.ones(3), meta=R).compute(), R)
    assert seen == {(device, device)}


def test_same_rows_keeps_sizes_and_attributes(device):
    y = X.map_partitions(scaled, 2, shift=1, same_rows=True)
    assert y.divisions == X.divisions
    assert_same(y.compute(), dr.Ragged(R.values * 2 + 1, R.row_splits(), row_attrs=R.row_attrs))
    with pytest.raises(ValueError, match="as same_rows=True says"):
        X.map_partitions(lambda part: part[1:], same_rows=True).compute()


def test_unknown_sizes_are_resolved_once_and_never_guessed(device):
    calls = []
    y = X.map_partitions(lambda part: calls.append(len(part)) or part[::2], meta=R)
    assert (y.divisions, y.shape, calls) == ((None,) * 4, (None, None), [])
    with pytest.raises(TypeError, match="resolve_sizes"):
        len(y)
    assert (y.resolve_sizes().divisions, len(y[1:]), len(y[2:])) == ((0, 3, 3, 10), 9, 8)
    assert sorted(calls) == [6, 14]
    assert_same(y[2:5].compute(), R[4:10:2])


def test_collections_are_aligned_and_arrays_make_dense_collections(device):
    other = dr.from_ragged(keyed(1, 20), npartitions=3).lengths().with_row_attrs(key=None)
    total = X.map_partitions(lambda part, lengths: part.lengths() + lengths, other)
    assert isinstance(total, dr.DenseCollection)
    assert total.compute().tolist() == (R.lengths() + keyed(1, 20).lengths()).tolist()
    with pytest.raises(ValueError, match="equally many rows, got 20 and 19"):
        X.map_partitions(lambda part, lengths: part, other[1:])


def test_a_large_operand_enters_the_graph_once(device):
    y = X.map_partitions(lambda part, table: scaled(part, table[-1]), np.ones(10**5, np.float32))
    assert sum(key[0].startswith("operand") for key in y.__dask_graph__()) == 1
    assert y.compute().tolist() == R.tolist()


def test_results_are_held_to_meta():
    with pytest.raises(ValueError, match="dtype of meta, float32, but the result of lambda"):
        X.map_partitions(lambda part: part.astype("int8"), meta=R).compute()
    with pytest.raises(ValueError, match=r"made-up rows.*Pass meta="):
        X.map_partitions(lambda part: part[5])
    with pytest.raises(TypeError, match="got list"):
        X.map_partitions(lambda part: part.tolist())


def test_from_map(device):
    x = dr.from_map(R.__getitem__, range(20), row_attrs=R.row_attrs, npartitions=3)
    assert (len(x), x.npartitions, attrs_of(x)) == (20, 3, attrs_of(R))
    assert_same(x.to_zarr("x.zarr").compute(), R)
    assert dr.from_map(np.ones, [0, 0], npartitions=3).compute().tolist() == [[], []]


def test_from_map_is_sized_by_its_first_item():
    with dask.config.set({"distrag.partition-size": 8100}):
        assert dr.from_map(np.ones, [100] * 40).divisions == (0, 10, 20, 30, 40)


def test_from_map_names_the_item_that_fails():
    x = dr.from_map(np.ones, [(2, 3), (4, 3), (2, 5)])
    with pytest.raises(ValueError, match=r"(?s)but this row has \(5,\).*the item \(2, 5\)"):
        x.compute()


def test_a_function_that_works_in_place_harms_nothing(device):
    def double(part, factor):
        part.values[...] *= factor
        factor += 1
        return part

    source, factor = keyed(0, 20).to(device), np.full(1, 2, np.float32)
    y = dr.from_ragged(source, npartitions=2).map_partitions(double, factor, meta=R)
    factor[0] = 5
    for _ in range(2):
        assert y.compute().values.tolist() == (R.values * 2).tolist()
    assert_same(source, R)


def test_from_map_with_a_loader_that_reuses_its_buffer():
    buffer = np.zeros(2)
    x = dr.from_map(lambda item: np.add(0, item, out=buffer), [1, 2, 3])
    assert x.compute().tolist() == [[1, 1], [2, 2], [3, 3]]


def test_a_dict_among_the_arguments_is_taken_as_it_is_at_the_call(device):
    x, options, jobs = dr.from_ragged(dr.Ragged.from_nested([[1]])), collections.OrderedDict(), []
    for options["gain"] in (2, 3):
        jobs.append(x.map_partitions(lambda part, options: part * options["gain"], options))
    assert dr.concatenate(jobs).compute().tolist() == [[2], [3]]


def test_each_call_gets_its_own_copy_of_a_dict(device):
    x = dr.from_ragged(dr.Ragged.from_nested([[1], [2], [3]]), npartitions=3)
    y = x.map_partitions(lambda part, options: part * options.pop("gain", 1), {"gain": 10})
    assert y.compute().tolist() == [[10], [20], [30]]


def test_buffers_may_be_filled_again_before_the_jobs_run(device):
    buffer, jobs = np.zeros(1), []
    rows, matrix = dr.Ragged(buffer, [0, 1]), dr.CSR(buffer, [0], [0, 1], shape=(1, 1))
    for buffer[0] in (1, 2):
        jobs += [
            dr.concatenate([dr.from_ragged(rows)[:0], rows]),
            dr.concatenate([dr.from_csr(matrix)[:0], matrix]),
            dr.from_map(np.ones, [1], row_attrs={"weight": buffer}),
        ]
    ragged, sparse, loaded = (job.compute() for job in jobs[:3])
    assert [ragged.values[0], sparse.values[0], loaded.row_attrs["weight"][0]] == [1, 1, 1]
