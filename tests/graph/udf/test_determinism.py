"""Users' functions that are random, that reorder rows, or whose variables change."""

import functools
import itertools
import random
import types
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.sparse

import distrag as dr
from distrag.device import namespace, to_host
from tests.samples import assert_same, keyed

ROWS = 120
# Row i is [i, i], under the key "i".
R = dr.Ragged.from_rows(
    np.arange(ROWS, dtype="float32").repeat(2).reshape(-1, 2),
    row_attrs={"key": np.arange(ROWS).astype(str)},
)
X = dr.from_ragged(R, npartitions=4)


def noisy(part):
    noise = np.random.default_rng().normal(size=(len(part), 1)) * 1000
    return part + noise.astype("float32")


def shuffled(part):
    return part[np.random.default_rng().permutation(len(part))]


def numbers(rows):
    """Return the number in each key, having checked that the values belong to it."""
    found = rows.row_attrs["key"].astype(int)
    assert to_host(rows.values[::2]).tolist() == found.tolist()
    return found.tolist()


def check_one_draw_in_a_job(same_rows):
    y = X.map_partitions(noisy, same_rows=same_rows).max(axis=1)
    above, below = dask.compute(X[y > 0], X[y <= 0])
    assert sorted(numbers(above) + numbers(below)) == list(range(ROWS))


def check_a_second_draw_is_refused():
    y = X.map_partitions(shuffled)
    dask.compute(y)
    with pytest.raises(ValueError, match=r"shuffled gave other rows.*persist\(\)"):
        y.row_attrs["key"]


def check_a_shuffle_of_a_shuffle():
    order = np.random.default_rng(0).permutation(ROWS)
    with dask.config.set({"distrag.partition-size": 500}):
        parts = list(X.map_partitions(shuffled)[order].iter_partitions())
        assert sorted(numbers(dr.concatenate(parts))) == list(range(ROWS))
        parts = list(X.map_partitions(noisy, same_rows=True)[order.repeat(2)].iter_partitions())
    assert len(parts) > X.npartitions
    values = dr.concatenate(parts).values.reshape(ROWS, 4)
    assert (values == values[:, :1]).all()


def check_a_loop_variable():
    jobs = [X.map_partitions(lambda part: part * gain) for gain in (1, 2)]  # noqa: B023
    for run in (jobs[0].compute, (jobs[0].sum() + 1).compute, lambda: list(jobs[0])):
        with pytest.raises(RuntimeError, match=r"lambda reads 'gain', which has changed"):
            run()
    assert_same(jobs[1].compute(), R * 2)


@pytest.mark.parametrize("same_rows", [True, False])
def test_a_function_runs_once_in_a_job(device, same_rows):
    check_one_draw_in_a_job(same_rows)


def test_any_mix_of_results_shares_one_draw(device):
    for y in (
        X.map_partitions(noisy, same_rows=True),
        dr.from_map(lambda n: np.random.default_rng().normal(size=2), range(8), npartitions=1),
    ):
        others = y.sum() * 2, y.to_dask_array().sum(), y.to_delayed()[0], y.sum(axis=1)
        rows, twice, total, first, sums = dask.compute(y, *others)
        np.testing.assert_allclose([twice / 2, total, sums.sum()], rows.sum(), atol=0.1)
        assert first.equals(rows[: len(first)])
        assert not (y - dr.from_delayed(y.to_delayed(), meta=y._meta)).compute().values.any()
        assert abs(dr.concatenate(list((y - y.mean()).iter_partitions())).mean()) < 1e-3


def test_two_uses_of_a_function_are_two_draws(device):
    both = dr.concatenate([X.map_partitions(noisy) for _ in range(2)]).compute()
    assert not both[:ROWS].equals(both[ROWS:])


def test_a_split_by_two_jobs_is_refused_unless_the_draw_is_kept(device):
    y = X.map_partitions(noisy, same_rows=True).max(axis=1)
    X[y > 0].to_zarr("train.zarr")
    with pytest.raises(ValueError, match="noisy gave other values, on which a filter"):
        X[y <= 0].to_zarr("test.zarr")
    y = X.map_partitions(noisy, same_rows=True).max(axis=1).persist()
    assert sorted(numbers(X[y > 0].compute()) + numbers(X[y <= 0].compute())) == list(range(ROWS))


def test_a_rare_mask_is_one_draw_too(device):
    runs = itertools.count()
    x = dr.from_ragged(R)
    held = x.map_partitions(
        lambda part: np.arange(ROWS) == 1 + next(runs), meta=np.ones(1, bool), same_rows=True
    )
    assert numbers(x[held].compute()) == [1]
    with pytest.raises(ValueError, match="gave other values"):
        x[~held].compute()


@pytest.mark.parametrize(
    "job",
    [
        lambda y: [(z := X.with_row_attrs(peak=y.max(axis=1))).row_attrs["peak"], z.compute()],
        lambda y: dr.dtw.kmeans(y, 2),
    ],
)
def test_attributes_and_fits_need_one_draw(device, job):
    with pytest.raises(ValueError, match="noisy gave other values"):
        job(X.map_partitions(noisy, same_rows=True))


def test_a_shuffle_of_bare_rows_of_one_length_shows_by_their_values(device):
    y = dr.from_ragged(R.with_row_attrs(key=None)).map_partitions(shuffled)
    with pytest.raises(ValueError, match="gave other rows"):
        y[:90].compute(), y[90:].compute()


@pytest.mark.parametrize("same_rows", [False, True])
def test_a_preview_does_not_fix_the_draw(device, same_rows):
    lengths = itertools.cycle([1, 2])
    y = dr.from_ragged(R).map_partitions(
        lambda part: part[:, : next(lengths)], meta=R, same_rows=same_rows
    )
    assert y.head(2).tolist() == [[0], [1]]
    assert_same(y.persist().compute(), R)


def check_each_partition_draws_other_noise():
    x = dr.from_ragged(dr.Ragged.from_rows(np.zeros((4, 1))), npartitions=4)
    new, old, own = np.random.default_rng(0), np.random.RandomState(0), {"rng": random.Random(0)}
    results = [
        result
        for _ in range(2)
        for result in (
            x.map_partitions(lambda part: part + old.random(), meta=x._meta),
            x.map_partitions(lambda part: part + own["rng"].random(), meta=x._meta),
            x.map_partitions(lambda part, rng: part + rng.random(), new, meta=x._meta),
            dr.from_map(lambda _: new.random(1), range(4), meta=x._meta, npartitions=4),
        )
    ]
    assert len({value for result in results for value in result.compute().values.tolist()}) == 32


def test_each_partition_draws_other_noise():
    check_each_partition_draws_other_noise()


def test_noise_may_differ_from_job_to_job(device):
    y = X.map_partitions(noisy)
    assert len(y[y.lengths() > 1].resolve_sizes().compute()) == ROWS
    assert y.select(["7", "3"]).compute().row_attrs["key"].tolist() == ["7", "3"]
    assert not y.compute().equals(y.compute())


@pytest.mark.parametrize(
    "job",
    [
        lambda y: y.select(["3", "70"]).compute(),
        lambda y: (y.row_attrs["key"], y.compute()),
        lambda y: (y[:50].compute(), y[50:].compute()),
        lambda y: dr.align(X, y)[1].compute(),
    ],
)
@pytest.mark.parametrize("source", ["function", "delayed"])
def test_a_second_run_that_gives_other_rows_is_an_error(device, job, source):
    y = X.map_partitions(shuffled)
    if source == "delayed":
        y = dr.from_delayed(map(dask.delayed(shuffled), X.to_delayed()), meta=R)
    with pytest.raises(ValueError, match="gave other rows"):
        job(y)


def test_so_is_one_that_gives_other_sizes_than_were_counted(device):
    rows, items = itertools.count(1), itertools.count(1)
    for cut in (lambda part: part[: next(rows)], lambda part: part[:, : next(items)]):
        y = dr.from_ragged(R).map_partitions(cut, meta=R)
        with pytest.raises(ValueError, match="other rows than when they were counted"):
            y.resolve_sizes().compute()


def test_a_file_gets_each_row_of_a_shuffle_once(device):
    pytest.importorskip("pyarrow")
    with dask.config.set({"distrag.partition-size": 500}):
        y = X.map_partitions(shuffled)[np.random.default_rng(0).permutation(ROWS)]
    dr.write_parquet(y, "y.parquet")
    assert sorted(numbers(dr.read_parquet("y.parquet").compute())) == list(range(ROWS))


def test_a_kept_shuffle_gives_the_right_rows(device):
    y = X.map_partitions(shuffled).persist()
    assert numbers(y.select(["3", "70"]).compute()) == [3, 70]
    assert numbers(y.compute()) == y.row_attrs["key"].astype(int).tolist()
    check_a_second_draw_is_refused()


def test_iteration_runs_a_function_once_and_leaves_no_files(device, tmp_path):
    with dask.config.set({"distrag.scratch": tmp_path}):
        check_a_shuffle_of_a_shuffle()
        runs = []
        y = X.map_partitions(lambda part: runs.append(1) or part, meta=R, same_rows=True)
        for _ in y.repartition(npartitions=7).iter_partitions(prefetch=0):
            assert len(list(tmp_path.glob("*/parts/*"))) <= 2
    assert (len(runs), list(tmp_path.iterdir())) == (X.npartitions, [])


def by_length(part):
    return part[namespace(part.values).argsort(part.lengths())]


def bare(part):
    return dr.Ragged(part.values, part.row_splits())


@pytest.mark.parametrize(
    "reorder",
    [
        lambda part: part[::-1],
        lambda part: bare(shuffled(part)),
        lambda part: bare(by_length(part) * 2),
        lambda part: by_length(part).sum(axis=1),
        lambda part: by_length(part)[::-1].to_padded(40),
        lambda part: part[::-1].max(axis=1, initial=0) + 1,
    ],
)
def test_same_rows_refuses_a_function_that_reorders(device, reorder):
    with pytest.raises(ValueError, match="to keep its rows in their order"):
        dr.from_ragged(keyed(0, 30)).map_partitions(reorder, same_rows=True).compute()


@pytest.mark.parametrize("rows", [R, R.with_row_attrs(key=None), keyed(0, 9)])
def test_a_reordering_shows_in_real_rows_too(device, rows):
    y = dr.from_ragged(rows).map_partitions(lambda p: bare(p[::-1]), meta=bare(R), same_rows=True)
    with pytest.raises(ValueError, match="to keep its rows in their order"):
        y.compute()


@pytest.mark.parametrize(
    "keep",
    [
        lambda part: np.arange(len(part)) == 0,
        lambda part: np.random.default_rng().random(len(part)) < 0.75,
        lambda part: np.random.default_rng(0).random(len(part)) < 0.75,
        lambda part: part.with_row_attrs(key=np.char.add(part.row_attrs["key"], "-sp")),
        lambda part: part[::-1].sum(axis=1)[::-1],
        lambda part: bare(part[:, ::-1]),
    ],
)
def test_same_rows_takes_any_function_that_keeps_the_order(device, keep):
    assert len(dr.from_ragged(keyed(0, 30)).map_partitions(keep, same_rows=True).compute()) == 30


def test_a_loop_variable_is_not_read_late(device):
    check_a_loop_variable()


GAIN = 1


def gain():
    return GAIN


class Scaler:
    factor = 1

    def __init__(self):
        self.options, self.result = {"scale": [1]}, None

    def scale(self, part):
        return part * self.options["scale"][0] * self.factor

    def plan(self):
        self.result = X.map_partitions(self.scale)
        return self.result


def test_nor_is_any_other_variable(monkeypatch):
    scaler, config, table = Scaler(), types.SimpleNamespace(gain=1, note=""), np.ones(10**5)
    state, weights = {"level": 1, "done": 0}, np.ones((40_000, 80))
    whole, matrix = types.SimpleNamespace(x2=1), scipy.sparse.eye_array(3).tocsr()

    def counting(part):
        state["done"] += 1
        return part * state["level"]

    cases = {
        "GAIN": (lambda part: part * gain(), lambda: monkeypatch.setitem(globals(), "GAIN", 2)),
        "level": (counting, lambda: state.update(level=2)),
        "weights": (lambda part: part * weights[0, 1], lambda: weights[:, 1].fill(2)),
        "x2": (lambda part: part * sum(vars(whole).values()), lambda: setattr(whole, "x2", 2)),
        "matrix": (lambda part: part * matrix[0, 0], lambda: matrix.data.fill(2)),
        "scale": (scaler.scale, lambda: scaler.options["scale"].insert(0, 2)),
        "factor": (Scaler().scale, lambda: monkeypatch.setattr(Scaler, "factor", 2)),
        "gain": (lambda part: part * config.gain, lambda: setattr(config, "gain", 2)),
        "ndarray": (functools.partial(lambda t, part: part * t[0], table), lambda: table.fill(2)),
    }
    for name, (function, change) in cases.items():
        y, loaded = X.map_partitions(function), dr.from_map(function, [np.ones(1)])
        assert y.compute().tolist() == R.tolist()
        change()
        for lazy in (y, loaded):
            with pytest.raises(RuntimeError, match=f"reads '.*{name}', which has changed"):
                lazy.compute()
    y = X.map_partitions(lambda part, config: part * config.gain, config)
    config.note = "the function does not read this"
    assert_same(y.compute(), R * 2)
    config.gain = 3
    with pytest.raises(RuntimeError, match="reads 'gain'"):
        y.compute()


def test_a_variable_may_not_change_during_an_iteration():
    level = 1
    partitions = X.map_partitions(lambda part: part * level).iter_partitions(prefetch=1)
    next(partitions)
    level = 2
    with pytest.raises(RuntimeError, match="reads 'level'"):
        list(partitions)


def test_loading_other_weights_is_a_change():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1, bias=False)

        def forward(self, values):
            return self.layer(values)

    net = Net()
    y = X.map_partitions(lambda part: part * net(torch.ones(1)).item())
    assert len(y.compute()) == ROWS
    net.load_state_dict({"layer.weight": torch.tensor([[2.0]])})
    with pytest.raises(RuntimeError, match="has changed"):
        y.compute()


def test_what_leaves_the_values_alone_is_no_change():
    matrix = scipy.sparse.csr_array(([2, 1], [1, 0], [0, 2]))
    words, model = dict.fromkeys(map(str, range(-1000, 60))), None

    def get_model():
        nonlocal model
        model = model or [1]
        return model

    def new_helper():
        return lambda part: part * get_model()[0]

    def apply(part):
        words.update(dict.fromkeys(part.row_attrs["key"].tolist()))  # grows in later partitions
        return helper(part) * matrix.shape[0]

    helper = new_helper()
    y = X.map_partitions(apply, meta=R)
    helper = new_helper()
    matrix.sort_indices()
    get_model()
    assert sum(map(len, y.iter_partitions(prefetch=0))) == len(y.compute()) == ROWS


def test_balanced_classes_may_be_renamed(device):
    labels, table = np.arange(ROWS) % 10, np.array([3, 1, 4, 0, 5, 9, 2, 6, 8, 7])
    y = X.with_row_attrs(key=None, label=labels).map_partitions(
        lambda part: part.with_row_attrs(label=table[part.row_attrs["label"]]), same_rows=True
    )
    assert y.compute().row_attrs["label"].tolist() == table[labels].tolist()


def test_an_array_that_many_items_share_is_copied_once():
    signal, seen = np.arange(10.0), []

    def load(item):
        seen.append(item[0])
        return item[0][item[1] :]

    meta = dr.Ragged.from_nested([[0.0]])
    x = dr.from_map(load, [(signal, start) for start in range(10)], meta=meta, npartitions=1)
    assert x.compute().lengths().tolist() == list(range(10, 0, -1))
    assert len(set(map(id, seen))) == 1


def test_a_function_may_keep_caches_and_counts():
    cache, model, count, rng = {}, None, 0, np.random.default_rng(0)

    def load(item):
        nonlocal model, count
        model, count = model or [rng.random()], count + 1
        return cache.setdefault(item, [item])

    meta = dr.Ragged.from_nested([[0]])
    first, second = (dr.from_map(load, items, meta=meta, npartitions=2) for items in ([1, 2], [3]))
    rng.random()
    for _ in range(2):
        assert (first.compute().tolist(), second.compute().tolist()) == ([[1], [2]], [[3]])
    assert count == 6
    assert_same(Scaler().plan().compute(), R)


def test_nested_arguments_and_items_are_taken_as_they_are_at_the_call(device):
    options, items = {"gains": [np.ones(1, "float32")]}, [{"values": np.ones(2)}]
    y = X.map_partitions(lambda part, own: part * own["gains"].pop(), options)
    loaded = dr.from_map(lambda item: item.pop("values"), items)
    options["gains"][0][:] = items[0]["values"][:] = 5
    for _ in range(2):
        assert_same(y.compute(), R)
        assert loaded.compute().tolist() == [[1, 1]]


def test_a_relative_path_does_not_lead_to_another_file(monkeypatch):
    Path("other").mkdir()
    np.save("a.npy", [1])
    np.save("other/a.npy", [2, 3])
    x = dr.from_map(lambda item: np.load(item[0]), [("a.npy", "label")])
    assert x.compute().tolist() == [[1]]
    monkeypatch.chdir("other")
    with pytest.raises(OSError, match=r"'a\.npy' named a file in .* absolute paths"):
        x.compute()


@pytest.mark.parametrize("mask_of", [lambda n: n > 1, lambda n: n[:] > n.mean()])
def test_lengths_that_depend_on_random_values_are_checked(device, mask_of):
    y = X.map_partitions(noisy, same_rows=True)
    kept = X[mask_of(y[y > 0].lengths())]
    kept.row_attrs["key"]
    with pytest.raises(ValueError, match="noisy gave other values"):
        kept.compute()


def test_lengths_that_do_not_may_filter_a_random_function(device):
    y = X.map_partitions(noisy, same_rows=True)
    kept = y[(2 * y)[:, 1:].lengths()[:] == 1]
    assert len(kept.compute()) == len(kept.compute()) == ROWS
