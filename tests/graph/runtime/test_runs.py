"""Jobs of many partitions, of which a task takes a run."""

import pickle
import weakref

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.graph.plans import read_store
from distrag.graph.runtime import runs
from distrag.graph.runtime.calls import Call, Entry
from distrag.graph.runtime.fused_task import run_here

COUNT = 70
RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.standard_normal(length) for length in RANDOM.integers(1, 9, 3 * COUNT)]
CUTS = [0, *sorted(RANDOM.choice(np.arange(1, len(ROWS)), COUNT - 1, replace=False)), len(ROWS)]
NUMBERS, FLAT = np.arange(len(ROWS)), np.concatenate(ROWS)
PEAKS, LENGTHS = np.array(list(map(max, ROWS))), np.array(list(map(len, ROWS)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    rows = dr.Ragged.from_rows(ROWS, row_attrs={"n": NUMBERS, "key": NUMBERS.astype(str)})
    lazy = dr.from_ragged(rows, divisions=CUTS)
    lazy.to_zarr(folder / "x")
    dr.from_table(dr.table({"a": rows, "peak": PEAKS}), divisions=CUTS).to_zarr(folder / "table")
    lazy.partitions[:9].to_zarr(folder / "mixed", codec=dr.FixedRange("int16", 8.0))
    lazy.partitions[9:30].to_zarr(folder / "mixed", mode="a", codec=dr.FixedRange("int16", 5.0))
    lazy.partitions[30:].astype("float32").to_zarr(folder / "mixed", mode="a")
    return folder


@pytest.fixture
def x(device, folder, monkeypatch):
    monkeypatch.setattr(runs, "_MIN_RUNS", 1)
    monkeypatch.setattr(runs, "_MIN_RUNS_PER_THREAD", 1)
    return dr.from_zarr(folder / "x")


def counted(job, threads=2):
    """Return a job's result, and its number of tasks. These are pickled twice, as on a cluster."""
    sizes = []

    def get(graph, keys, **options):
        graph = dict(graph if hasattr(graph, "keys") else graph.__dask_graph__())
        sizes.append(len(graph))
        for _ in range(2):
            graph = pickle.loads(pickle.dumps(graph))
        return dask.get(graph, keys)

    with dask.config.set(scheduler=get, num_workers=threads):
        return job(), sum(sizes)


def flat(numbers):
    return np.concatenate([ROWS[number] for number in numbers])


KEPT = np.flatnonzero(PEAKS > 1)
JOBS = {
    "fold": (lambda x: (x * 2).var().compute(), 4 * FLAT.var()),
    "ordered fold": (lambda x: x.max(axis=1).argmax().compute(), PEAKS.argmax()),
    "rows": (lambda x: x.max(axis=1).compute(), PEAKS),
    "attribute": (lambda x: x[x.max(axis=1) > 1].row_attrs["n"], KEPT),
    "sizes": (lambda x: x[x.max(axis=1) > 1].resolve_sizes().sum().compute(), flat(KEPT).sum()),
    "lazy operand": (lambda x: (x - x.mean()).max().compute(), FLAT.max() - FLAT.mean()),
    "passes": (lambda x: x.median().compute(), np.median(FLAT)),
    "slice": (lambda x: x[7:-9].max(axis=1).compute(), PEAKS[7:-9]),
    "reversed": (lambda x: x[::-2].max(axis=1).compute(), PEAKS[::-2]),
    "joined": (
        lambda x: dr.concatenate([x[5:], x * 2, x]).max(axis=1).compute(),
        [*PEAKS[5:], *2 * PEAKS, *PEAKS],
    ),
    "picked": (
        lambda x: x.partitions[np.r_[20:50, 0:30, 29, 60:COUNT]].row_attrs["n"],
        np.r_[CUTS[20] : CUTS[50], : CUTS[30], CUTS[29] : CUTS[30], CUTS[60] : len(ROWS)],
    ),
    "new attribute": (
        lambda x: x.with_metadata(a=1).with_row_attrs(p=x.max(axis=1)).row_attrs["p"],
        PEAKS,
    ),
    "groups": (
        lambda x: x.with_row_attrs(k=x.lengths()).groupby("k").sum().compute(),
        [flat(np.flatnonzero(length == LENGTHS)).sum() for length in np.unique(LENGTHS)],
    ),
    "shuffled": (lambda x: x.shuffle(seed=0).min().compute(), FLAT.min()),
}


@pytest.mark.parametrize(("job", "expected"), JOBS.values(), ids=JOBS)
def test_runs_give_the_same_bits_from_fewer_tasks(x, job, expected):
    plain, many = counted(lambda: job(x), threads=1000)
    np.testing.assert_allclose(plain, expected)
    for threads in (1, 2, 4, 13):
        result, few = counted(lambda: job(x), threads)
        np.testing.assert_array_equal(result, plain)
        assert few < many or job is JOBS["shuffled"][0]


def test_runs_of_tables_and_of_several_codecs(x, folder):
    table, mixed = dr.from_zarr(folder / "table"), dr.from_zarr(folder / "mixed")
    kept, tasks = counted(table[table["peak"] > 1].compute)
    assert kept["a"].tolist() == [ROWS[number].tolist() for number in KEPT]
    assert (kept.row_attrs["n"].tolist(), tasks) == (KEPT.tolist(), 3)
    errors, tasks = counted(abs(mixed - x).max(axis=1).compute)  # This compares their keys too.
    assert (len(errors), errors.max() < 1e-3, tasks) == (len(ROWS), True, 3)


@pytest.mark.parametrize("count", [2, 16, 17, 33, 256, 257, 300, 513, 4097])
def test_a_run_merges_as_the_tree_would(count, monkeypatch):
    monkeypatch.setattr(runs, "_MIN_RUNS", 1)

    def call(index):
        return Call(("leaf", "", index), int, (Entry(int, (range(count),), index),))

    tree = list(range(count))
    while len(tree) > 1:
        tree = [tuple(tree[at : at + 16]) for at in range(0, len(tree), 16)]
    deferred = runs.Scan(call, np.ones(count, bool)).merged(("merge", ""), lambda *states: states)
    for length in (2**power for power in range(9) if 2**power < count):
        assert run_here(deferred.function(length)) == tree[0]


def test_the_client_makes_the_calls_of_one_partition(x, monkeypatch):
    made, make = [], read_store.Stored._make_call
    monkeypatch.setattr(
        read_store.Stored, "_make_call", lambda *given: made.append(given[1]) or make(*given)
    )
    assert counted(lambda: (x * 2).max().compute())[0] == 2 * FLAT.max()
    assert made == [0]


def test_a_run_holds_one_partition_at_a_time(x, monkeypatch):
    held, read = [], read_store.read_partition

    def watched(*arguments):
        assert not any(values() is not None for values in held)
        chunk = read(*arguments)
        held.append(weakref.ref(chunk.values))
        return chunk

    monkeypatch.setattr(read_store, "read_partition", watched)
    counted((x * 2).sum().compute)
    assert len(held) == COUNT


def test_what_is_not_run_in_runs(x):
    with dask.config.set({"distrag.partition-size": 100}):
        assert counted(x.compute)[1] == COUNT
    assert counted(x.map_partitions(np.abs).max().compute)[1] > COUNT
    assert counted(x.persist().max().compute)[1] > COUNT
    with dask.annotate(retries=2):
        annotated = (x * 2).max()
    assert counted(annotated.compute)[1] > COUNT


def test_reductions_that_dask_merges_still_share_their_reads(x, read):
    once = read(x.compute)
    assert read(lambda: dask.compute(x.sum(), x.var()))["values"] == once["values"]
    np.testing.assert_allclose(
        dask.compute(x.sum(), (x - x.mean()).std()), (FLAT.sum(), FLAT.std())
    )


@pytest.mark.parametrize("threads", [2, 1000])
def test_a_pass_before_a_fold_runs_once_while_rows_are_streamed(x, read, threads):
    y, once = x / (x - x.mean()).max(), read(x.compute)["values"]
    with dask.config.set(num_workers=threads):
        assert read(lambda: list(y))["values"] == 3 * once
        np.testing.assert_allclose(np.concatenate(list(y)), FLAT / (FLAT.max() - FLAT.mean()))


def test_an_error_in_a_run_names_its_row(x):
    shortest = int(np.flatnonzero(LENGTHS[100:] == 1)[0]) + 100
    y = dr.concatenate([x[x.lengths() > 1].resolve_sizes(), x[100:]])
    number = (LENGTHS > 1).sum() + shortest - 100
    with pytest.raises(IndexError, match=rf"row {number}\b"):
        counted(y[:, 1].compute, threads=1)


def test_the_workers_read_many_row_splits_in_one_job(x, read):
    even, tasks = counted(lambda: x.repartition(npartitions=5))
    sizes = np.add.reduceat(LENGTHS + 1, even.divisions[:-1])
    assert (tasks, np.ptp(sizes) <= 2 * LENGTHS.max()) == (3, True)
    assert set(read(lambda: x.repartition(npartitions=5))) == {"row_splits"}
    assert counted(lambda: x.partitions[:5].repartition(npartitions=2))[1] == 0
    assert counted(lambda: even.repartition(npartitions=2))[1] > 0
