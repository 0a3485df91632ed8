"""Conversion to and from tensors, and training batches on one or several ranks."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from distrag.device import to_host
from tests.samples import keyed

torch = pytest.importorskip("torch")
rnn, DataLoader = torch.nn.utils.rnn, torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, on sparse tensors


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def utterances(count=200, seed=0):
    rng = np.random.default_rng(seed)
    rows = [rng.standard_normal((n, 3), "float32") for n in rng.integers(0, 60, count)]
    attrs = {"key": [f"u{n}" for n in range(count)], "speaker": np.arange(count) % 7}
    return dr.Ragged.from_rows(rows, row_attrs=attrs)


def test_importing_distrag_does_not_import_torch():
    code = "import sys, distrag.cli; assert not {'torch', 'anndata', 'h5py'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_ragged_layouts_are_pytorchs_own(device):
    r = utterances(20)
    r = r[r.lengths() > 0].to(device)
    rows = [torch.tensor(to_host(row), device=device) for row in r]
    padded, lengths = dr.torch.to_torch(r, fill_value=9)
    assert torch.equal(padded, rnn.pad_sequence(rows, batch_first=True, padding_value=9))
    assert dr.torch.from_torch(padded.requires_grad_(), lengths).equals(r)
    assert dr.torch.to_torch(r, length=2, truncate=True)[1].max() == 2

    packed, jagged = (dr.torch.to_torch(r, layout=layout) for layout in ("packed", "jagged"))
    assert all(map(torch.equal, rnn.unpack_sequence(packed), rows))
    assert all(map(torch.equal, jagged.unbind(), rows))
    assert jagged.values().data_ptr() == address(r.values)
    for theirs in (
        rnn.pack_sequence(rows, enforce_sorted=False),
        torch.nested.nested_tensor(rows, layout=torch.jagged),
    ):
        assert (ours := dr.torch.from_torch(theirs)).equals(r)
        assert ours.device == device


def test_arrays_and_matrices_share_their_memory(device):
    m = dr.CSR.random((9, 5), 0.4, seed=0).to(device)
    tensor = dr.torch.to_torch(m)
    np.testing.assert_array_equal(tensor.to_dense().cpu(), to_host(m.toarray()))
    back = dr.torch.from_torch(tensor)
    assert tensor.values().data_ptr() == address(m.data) == address(back.data)
    assert tensor.col_indices().data_ptr() == address(m.indices) == address(back.indices)
    assert dr.torch.from_torch(tensor.to_sparse_coo()).toarray().tolist() == m.toarray().tolist()
    assert address(dr.torch.from_torch(dr.torch.to_torch(m.data))) == address(m.data)
    assert dr.torch.to_torch(m.data[::-1]).tolist() == m.data.tolist()[::-1]


def test_what_has_no_tensor_is_refused():
    with pytest.raises(ValueError, match="no empty one"):
        dr.torch.to_torch(dr.Ragged.from_nested([[1], []]), layout="packed")
    with pytest.raises(TypeError, match="see Batches"):
        dr.torch.to_torch(dr.from_ragged(keyed(0, 3)))
    with pytest.raises(TypeError, match="bfloat16"):
        dr.torch.from_torch(torch.zeros(2, dtype=torch.bfloat16))


def numbers(batches):
    return [batch.rows.tolist() for batch in batches]


SMALL = {"frames": 200, "block_size": 2000, "buffer_size": 20_000}


@pytest.mark.parametrize("world_size", [1, 2, 3, 7, 50])
def test_ranks_get_equally_many_batches_and_each_row_once(world_size, device):
    r = utterances()
    dr.from_ragged(r, npartitions=5).to_zarr("x.zarr")
    ranks = [
        dr.torch.Batches("x.zarr", **SMALL, rank=rank, world_size=world_size, fill_value=-9)
        for rank in range(world_size)
    ]
    epochs = [list(rank) for rank in ranks]
    assert len({*map(len, epochs), *map(len, ranks)}) == 1
    batches = [batch for epoch in epochs for batch in epoch]
    assert sorted(row for own in numbers(batches) for row in own) == list(range(len(r)))
    for values, lengths, rows, attrs in batches:
        theirs = [torch.from_numpy(r[row]) for row in rows.tolist()]
        assert torch.equal(values, rnn.pad_sequence(theirs, batch_first=True, padding_value=-9))
        assert lengths.tolist() == list(map(len, theirs))
        assert values[..., 0].numel() <= 200
        assert attrs["key"].tolist() == [f"u{row}" for row in rows.tolist()]
        assert torch.equal(attrs["speaker"], rows % 7)
    assert sum(batch.values.numel() for batch in batches) < 1.25 * r.values.size


def test_too_few_rows_repeat_and_none_give_nothing():
    x = dr.from_ragged(utterances(2))
    ranks = [numbers(dr.torch.Batches(x, frames=99, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(ranks) in ([[[0]], [[0]], [[1]]], [[[0]], [[1]], [[1]]])
    assert list(dr.torch.Batches(x[:0], frames=99)) == []
    with pytest.raises(ValueError, match="at most frames=5, but row 0"):
        dr.torch.Batches(x, frames=5)


def test_the_order_follows_from_the_seed_and_the_epoch():
    x = dr.from_ragged(utterances(), npartitions=3).to_zarr("x.zarr")

    def order(epoch=0, **options):
        batches = dr.torch.Batches(x, **SMALL, **options)
        batches.set_epoch(epoch)
        return numbers(batches)

    assert order() == order()
    assert len({str(own) for own in (order(), order(1), order(seed=1), order(1, seed=1))}) == 4
    assert order(shuffle=False) == order(1, shuffle=False, seed=1)
    assert np.ptp([row for own in order()[:8] for row in own]) > 100  # from blocks far apart


@pytest.mark.cluster
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])  # spawning is slow
def test_a_loaders_workers_share_an_epoch(start, workers):
    x = dr.from_ragged(utterances(), npartitions=3).to_zarr("x.zarr", codec=dr.KaldiCodec())
    source = x[x.lengths() > 5].map_partitions(lambda part: part.standardize())
    batches = dr.torch.Batches(source, **SMALL)
    options = {"num_workers": workers, "multiprocessing_context": start}
    loader = DataLoader(batches, batch_size=None, persistent_workers=True, **options)
    for epoch in (0, 1):
        batches.set_epoch(epoch)
        ours, alone = (sorted(own, key=lambda b: b.rows[0]) for own in (loader, batches))
        assert numbers(ours) == numbers(alone)
        assert all(torch.equal(a.values, b.values) for a, b in zip(ours, alone, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.cluster)])
def test_without_set_epoch_each_pass_has_the_same_share_in_a_new_order(workers):
    x = dr.from_ragged(utterances(), npartitions=3)

    def passes(epoch=None, **options):
        batches = dr.torch.Batches(x, **SMALL, rank=1, world_size=2, **options)
        if epoch is not None:
            batches.set_epoch(epoch)
        start = {"multiprocessing_context": "fork"} if workers else {}
        loader = DataLoader(batches, batch_size=None, num_workers=workers, **start)
        return [numbers(loader) for _ in range(3)]

    first, second, third = passes()
    assert first != second != third
    assert sorted(first) == sorted(second) == sorted(third)
    assert passes() == [first, second, third]
    assert passes(epoch=0) == [first] * 3
    assert len(set(map(str, passes(shuffle=False)))) == 1


def test_before_the_group_starts_torchruns_variables_give_the_share(monkeypatch):
    x = dr.from_ragged(utterances())
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        share = dr.torch.Batches(x, **SMALL, rank=rank, world_size=2)
        assert numbers(dr.torch.Batches(x, **SMALL)) == numbers(share)


@pytest.mark.parametrize("name", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_one_of_several_processes_must_know_its_rank(name, monkeypatch):
    x = dr.from_ragged(utterances(5))
    monkeypatch.setenv("SLURM_NTASKS", "2")  # as in a batch script, which is one process
    assert numbers(dr.torch.Batches(x, frames=999))
    monkeypatch.setenv(name, "2")
    batches = dr.torch.Batches(x, frames=999)  # the group may yet start
    for use in (len, numbers):
        with pytest.raises(RuntimeError, match=f"{name}=2.*init_process_group"):
            use(batches)
    assert numbers(dr.torch.Batches(x, frames=999, rank=0, world_size=1))


@pytest.mark.cluster
def test_two_ranks_of_a_real_group():
    x = dr.from_ragged(utterances(), npartitions=3).to_zarr("x.zarr")
    x[:5].to_zarr("x.zarr", mode="a")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    script = Path(__file__).with_name("two_ranks.py")
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()


def test_a_source_whose_lengths_change_is_an_error():
    def cropped(part):
        rng = np.random.default_rng()
        return dr.Ragged.from_rows([row[: rng.integers(60)] for row in part])

    def noisy(part):
        return part + np.float32(np.random.default_rng().random())

    x = dr.from_ragged(utterances(), npartitions=3)
    with pytest.raises(ValueError, match=r"to_zarr|persist"):
        list(dr.torch.Batches(x.map_partitions(cropped, same_rows=True), **SMALL))
    batches = dr.torch.Batches(x.map_partitions(noisy, same_rows=True), **SMALL)
    assert sorted(row for own in numbers(batches) for row in own) == list(range(200))


def test_changing_a_batch_changes_no_later_one():
    r = dr.Ragged.from_rows([[1.0, 2.0], [3.0, 4.0]], row_attrs={"speaker": [5, 6]})
    batches = dr.torch.Batches(dr.from_ragged(r), frames=4, shuffle=False)
    for _ in range(2):
        ((values, lengths, rows, attrs),) = batches
        tensors = values, lengths, rows, attrs["speaker"]
        assert [own.tolist() for own in tensors] == [r.tolist(), [2, 2], [0, 1], [5, 6]]
        for tensor in tensors:
            tensor.zero_()


def test_an_epoch_reads_each_partition_about_once(read):
    r = utterances(2000).with_row_attrs(day=np.zeros(2000, "datetime64[D]"))
    x = dr.from_ragged(r, npartitions=20).to_zarr("x.zarr")
    batches = dr.torch.Batches(x[x.lengths() > 1], **SMALL | {"buffer_size": r.nbytes // 5})
    assert (
        read(lambda: list(DataLoader(batches, batch_size=None)))["values"] < 1.5 * r.values.nbytes
    )
    kept = numbers(dr.torch.Batches(x, frames=30, drop_longer=True))
    assert sorted(row for own in kept for row in own) == np.flatnonzero(r.lengths() <= 30).tolist()


@pytest.mark.parametrize("options", [{"bogus": 1}, {"layout": "packed"}])
def test_only_ragged_rows_take_options(options):
    for rows in (np.eye(2), dr.CSR.from_dense(np.eye(2))):
        with pytest.raises(TypeError, match=f"no options.*{next(iter(options))}"):
            dr.torch.to_torch(rows, **options)
