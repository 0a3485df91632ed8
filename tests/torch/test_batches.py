"""Batches of tables, batches on a GPU, and resuming inside an epoch."""

import itertools
import json

import numpy as np
import pytest

import distrag as dr

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*fork:DeprecationWarning")

SMALL = {"frames": 200, "block_size": 2000, "buffer_size": 20_000}
SOME_WORKERS = [0, pytest.param(3, marks=pytest.mark.cluster)]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 60, 150)
    columns = {
        "tokens": dr.Ragged.from_rows([np.arange(n // 9) for n in lengths]),
        "feats": dr.Ragged.from_rows([rng.standard_normal((n, 3), "float32") for n in lengths]),
        "ivector": rng.standard_normal((150, 2)),
    }
    t = dr.table(columns).with_row_attrs(key=[f"u{n}" for n in range(150)])
    return dr.from_table(t, npartitions=4).to_zarr("t.zarr", codec={"feats": dr.KaldiCodec()})


def loader(batches, workers, kind=DataLoader, **options):
    start = {"multiprocessing_context": "fork", **options} if workers else {}
    return kind(batches, batch_size=None, num_workers=workers, **start)


def numbers(batches, count=None):
    return [batch["feats"].rows.tolist() for batch in itertools.islice(batches, count)]


def test_columns_come_padded_together_after_a_filter(table, device):
    kept = table[table["tokens"].lengths() > 0]
    expected, fills = kept.compute(), {"tokens": -100, "feats": 0}
    options = {"max_rows": 6, "fill_value": {"tokens": -100}, "device": device}
    batches = list(dr.torch.Batches(kept, **SMALL, **options))
    assert sorted(itertools.chain(*numbers(batches))) == list(range(len(expected)))
    assert max(map(len, numbers(batches))) == 6
    for batch in batches:
        rows = batch["feats"].rows.tolist()
        assert batch["feats"].values[..., 0].numel() <= 200
        assert batch["tokens"].row_attrs["key"].tolist() == expected.row_attrs["key"][rows].tolist()
        assert batch["ivector"].values.tolist() == expected["ivector"][rows].tolist()
        for name, fill in fills.items():
            own = [torch.from_numpy(expected[name][row]) for row in rows]
            padded = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=fill)
            assert batch[name].values.device.type == device
            assert torch.equal(batch[name].values.cpu(), padded)
            assert batch[name].lengths.tolist() == list(map(len, own))


def test_the_constructor_reads_no_values(table, read):
    kept = table[table["feats"].lengths() > 9]
    for source in "t.zarr", kept.assign(feats=dr.speech.deltas(kept["feats"].standardize())):
        assert not read(lambda source=source: dr.torch.Batches(source, **SMALL))["values"]


def test_what_cannot_be_padded_is_refused(table):
    for source, options, message in [
        (table.assign(lists=table["tokens"][:, None]), {}, r"drop\('lists'\)"),
        (table[["ivector"]], {}, "one ragged axis"),
        (table, {"fill_value": {"token": 1}}, "'token'"),
        (table, {"fill_value": 0.5}, "int64"),
    ]:
        with pytest.raises((KeyError, TypeError, ValueError), match=message):
            dr.torch.Batches(source, **SMALL, **options)


@pytest.mark.parametrize("epoch", [None, 2])
@pytest.mark.parametrize("later_workers", [0, pytest.param(2, marks=pytest.mark.cluster)])
@pytest.mark.parametrize("workers", SOME_WORKERS)
def test_an_epoch_resumes_twice_in_the_same_order(table, workers, later_workers, epoch):
    def started(state=None):
        batches = dr.torch.Batches(table, **SMALL)
        if state:
            batches.load_state_dict(json.loads(json.dumps(state)))
        if epoch is not None:
            batches.set_epoch(epoch)
        if not state:
            numbers(loader(batches, workers), 1)  # Without an epoch, the next pass differs.
        return batches

    expected, batches = numbers(loader(started(), workers)), started()
    seen = numbers(loader(batches, workers), 7)
    for own_workers, count in (later_workers, 4), (workers, None):
        batches = started(batches.state_dict())
        seen += numbers(loader(batches, own_workers), count)
    assert seen == expected
    assert sorted(numbers(loader(batches, workers))) == sorted(expected)


@pytest.mark.parametrize("workers", SOME_WORKERS)
def test_the_state_follows_the_loop_through_epochs(table, workers):
    batches, resumed = (dr.torch.Batches(table, **SMALL) for _ in range(2))
    persistent = loader(batches, workers, persistent_workers=True)
    for epoch in 0, 1:
        batches.set_epoch(epoch)
        states, seen = [batches.state_dict()], []
        for batch in persistent:
            seen += numbers([batch])
            states.append(batches.state_dict())
        for step in 0, 1, len(seen) - 1, len(seen):
            resumed.load_state_dict(states[step])
            assert states[step]["epoch"] == epoch
            assert sorted(numbers(resumed)) == sorted(seen[step:])
    batches.set_epoch(2)
    numbers(loader(batches, workers), 1)
    numbers(persistent, 3)
    assert batches.state_dict()["done"] == 3
    batches.load_state_dict(states[-1])
    assert (batches.state_dict()["epoch"], numbers(persistent)) == (1, [])
    resumed.load_state_dict(states[3])
    numbers(loader(resumed, workers), 1)
    resumed.set_epoch(1)
    assert sorted(numbers(resumed)) == sorted(seen[3:])
    resumed.load_state_dict(states[3])
    resumed.set_epoch(5)
    assert sum(map(len, numbers(resumed))) == 150


def test_one_ranks_state_serves_all(table):
    def ranks():
        return [dr.torch.Batches(table, **SMALL, rank=rank, world_size=2) for rank in (0, 1)]

    expected, first = [numbers(rank) for rank in ranks()], ranks()[0]
    numbers(first, 5)
    for rank, own in zip(ranks(), expected, strict=True):
        rank.load_state_dict(first.state_dict())
        assert numbers(rank) == own[5:]
    for other in {"rank": 0, "world_size": 3}, {"rank": 0, "world_size": 2, "seed": 1}:
        with pytest.raises(ValueError, match="same rows, options and number of ranks"):
            dr.torch.Batches(table, **SMALL, **other).load_state_dict(first.state_dict())


@pytest.mark.parametrize("workers", SOME_WORKERS)
def test_torchdatas_loader_resumes_too(table, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def started(epoch, state=None):
        result = loader(dr.torch.Batches(table, **SMALL), workers, stateful)
        result.load_state_dict(state or {})
        result.dataset.set_epoch(epoch)
        return result

    expected, first = [numbers(started(epoch)) for epoch in (0, 1)], started(0)
    assert numbers(first, 7) + numbers(rest := started(0, first.state_dict())) == expected[0]
    assert numbers(started(1, rest.state_dict())) == expected[1]


@pytest.mark.cluster
def test_a_loader_that_hides_its_count_is_an_error(table):
    batches = dr.torch.Batches(table, **SMALL)
    numbers(loader(torch.utils.data.ChainDataset([batches]), 2), 3)
    with pytest.raises(RuntimeError, match="cannot tell how many batches"):
        batches.state_dict()


@pytest.mark.parametrize("workers", SOME_WORKERS)
def test_a_loader_needs_no_batch_size(table, workers):
    batches = dr.torch.Batches(table, **SMALL)
    start = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    expected = numbers(loader(dr.torch.Batches(table, **SMALL), workers), 3)
    assert numbers(DataLoader(batches, **start), 3) == expected
    assert batches.state_dict()["done"] == 3
    with pytest.raises(ValueError, match=r"batch_size=None.*max_rows="):
        numbers(DataLoader(batches, batch_size=2))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_rows_of_one_length_do_not_resume_in_another_order(dtype):
    packed = np.random.default_rng(0).integers(0, 1000, (80, 16)).astype(dtype)
    if dtype == "int32":
        packed[:, 0] = 1000  # The token that begins each text may have the greatest id.
    x = dr.Ragged.from_rows(packed).to_zarr("x.zarr")
    state = dr.torch.Batches(x.shuffle(1), frames=64).state_dict()
    dr.torch.Batches(x.shuffle(1).to_zarr("copy.zarr"), frames=64).load_state_dict(state)
    with pytest.raises(ValueError, match="same rows"):
        dr.torch.Batches(x.shuffle(2), frames=64).load_state_dict(state)


def test_rows_with_random_noise_are_known_by_their_keys():
    def noisy(x):
        def with_noise(rows):
            return rows + dr.Ragged.from_rows(np.random.default_rng().random((len(rows), 16)))

        source = x.map_partitions(with_noise, same_rows=True, meta=x[:0].compute())
        return dr.torch.Batches(source, frames=64)

    x = dr.Ragged.from_rows(np.zeros((80, 16))).with_row_attrs(key=np.arange(80)).to_zarr("x.zarr")
    noisy(x).load_state_dict(state := noisy(x).state_dict())
    with pytest.raises(ValueError, match="same rows"):
        noisy(x[::-1]).load_state_dict(state)


def test_keys_that_only_number_the_rows_do_not_hide_their_order():
    x = dr.from_ragged(dr.Ragged.from_rows(np.arange(640).reshape(80, 8)))
    a, b = (
        dr.torch.Batches(x.shuffle(seed).with_row_attrs(key=np.arange(80)), frames=64)
        for seed in (1, 2)
    )
    with pytest.raises(ValueError, match="same rows"):
        b.load_state_dict(a.state_dict())


@pytest.mark.cluster
def test_forked_workers_leave_an_open_client_alone(table):
    with dr.local_cluster(n_workers=1, processes=False):
        for source, rows in (table, 150), (table.shuffle(0)[:100], 100):
            seen = numbers(loader(dr.torch.Batches(source, **SMALL), 2, timeout=60))
            assert sorted(itertools.chain(*seen)) == list(range(rows))
        with pytest.raises(ValueError, match="persisted on a cluster"):
            dr.torch.Batches(table.persist()[:100], **SMALL)
