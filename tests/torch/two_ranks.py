"""A training script for test_torch.py, whose ranks get no environment variables."""

import itertools
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import distrag as dr

OPTIONS = {"frames": 200, "block_size": 2000, "buffer_size": 20_000}


def rows_of(batches):
    return sorted(batch.rows.tolist() for batch in batches)


def from_every_rank(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def loader(batches, start):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    return DataLoader(batches, batch_size=None, **options)


def assert_shared(batches):
    shares = from_every_rank(rows_of(batches))
    assert sorted(itertools.chain(*shares[0], *shares[1])) == list(range(205))
    assert len(shares[0]) == len(shares[1])


def assert_refused(batches):
    """At least one rank must raise, which ends a job."""
    try:
        rows_of(batches)
        problem = ""
    except ValueError as error:
        problem = str(error)
    assert any("ranks made different Batches" in own for own in from_every_rank(problem))


def train(rank, inherited):
    def make(source="x.zarr", **options):
        return dr.torch.Batches(source, **OPTIONS | options)

    forked_or_spawned = loader(make(), "spawn" if rank else "fork")
    started_early, seeded_early = loader(make(), "fork"), loader(make(seed=rank), "fork")
    next(iter(started_early))
    meeting = {"init_method": Path("group").absolute().as_uri(), "timeout": timedelta(minutes=2)}
    dist.init_process_group("gloo", rank=rank, world_size=2, **meeting)

    started_early.dataset.set_epoch(0)
    passed_on = loader(inherited, "fork")
    for batches in forked_or_spawned, started_early, passed_on:
        assert_shared(batches)

    # One rank may be an epoch ahead of the other.
    inherited.set_epoch(rank + 1)
    dist.barrier()
    expected = make(rank=rank, world_size=2)
    expected.set_epoch(rank + 1)
    assert rows_of(passed_on) == rows_of(expected)

    if rank == 0:
        assert sum(map(len, rows_of(make(frames=99, rank=0, world_size=1)))) == 205
    assert_shared(make())
    assert_refused(seeded_early)
    assert_refused(make(dr.from_zarr("x.zarr", version=rank + 1)))
    assert_refused(make(rank=0, world_size=2))
    dist.barrier()  # and no destroy_process_group, which can deadlock in PyTorch 2.6


if __name__ == "__main__":
    batches = dr.torch.Batches("x.zarr", **OPTIONS)
    torch.multiprocessing.start_processes(train, (batches,), 2, daemon=False, start_method="fork")
