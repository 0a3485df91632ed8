"""Kill workers and clients at random, and check after each kill that a store has the right rows.

``python -m tests.cluster.faults 200`` makes a long run, and prints what it did. See ``--help``.
"""

import argparse
import collections
import contextlib
import faulthandler
import multiprocessing
import os
import random
import signal
import tempfile
import time
import warnings
from pathlib import Path

import dask
import fsspec
import numpy as np
from distributed import Client

import distrag as dr
from tests import s3_servers
from tests.cluster.forking import quick_workers

ROWS, PARTITIONS = 24, 6
JOBS = "write", "append", "append", "retag", "shuffle", "compact", "vacuum"


def rows_of(batch):
    return [np.arange(row % 7 * 500, dtype="float32") + 100 * batch + row for row in range(ROWS)]


def keys_of(batches):
    return [f"{batch:06}-{row:02}" for batch in batches for row in range(ROWS)]


def slowly(part):
    time.sleep(0.02)
    return part


def act(address, settings, url, options, job, batch, has_begun):
    """Run one job as a client, in a process that may be killed. Signal its start and its end."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(100)  # to show where it hangs
    warnings.filterwarnings("ignore", ".*starts afresh")  # some killed writes are never resumed
    with Client(address), dask.config.set(settings):
        r = dr.Ragged.from_rows(rows_of(batch), row_attrs={"key": keys_of([batch])})
        t = dr.table({"values": r, "tag": np.zeros(ROWS)})
        x = dr.table({"values": dr.from_ragged(r, npartitions=PARTITIONS)}).assign(tag=t["tag"])
        x = x.map_partitions(slowly, meta=t)
        store = None if "write" in job else dr.Store(url, storage_options=options)
        has_begun.send(True)
        if job == "compact":
            store.compact(partition_size=100_000)
        elif job == "retag":  # which shares the files of the column "values"
            x = store.open()
            tags = x["tag"].map_partitions(slowly, same_rows=True) * 0 + batch
            x.assign(tag=tags).to_zarr(url, mode="w", storage_options=options)
        elif job == "shuffle":  # which passes all rows through two exchanges, and back into order
            with dask.config.set({"distrag.partition-size": "30 kB"}):
                x = store.open().shuffle(seed=batch).sort_by("key")
                x.to_zarr(url, mode="w", storage_options=options)
        elif job == "vacuum":
            store.vacuum(abandon=batch % 2 == 0)
        else:
            mode = "w" if "write" in job else "a"
            x.to_zarr(url, mode=mode, resume="resume" in job, storage_options=options)
        has_begun.send(True)


class Run:
    def __init__(self, client, settings, url, options, seed):
        self.client, self.settings, self.random = client, settings, random.Random(seed)
        self.url, self.options = url, options
        self.batches, self.last_batch = [], 0
        self.seconds, self.faults = collections.defaultdict(lambda: 0.2), collections.Counter()

    def attempt(self, job, batch, victims):
        """Run a job, and kill some processes in the middle of it. Return whether it finished."""
        self.client.wait_for_workers(2, timeout=120)
        context, workers = multiprocessing.get_context("forkserver"), self.client.run(os.getpid)
        signals, sender = context.Pipe(duplex=False)
        place = self.client.scheduler.address, self.settings, self.url, self.options
        arguments = *place, job, batch, sender
        (process := context.Process(target=act, args=arguments)).start()
        sender.close()  # so that a client's failure shows at once
        assert signals.poll(120)
        signals.recv()
        began, is_killed = time.monotonic(), False
        if victims and not signals.poll(self.random.uniform(0, self.seconds[job])):
            if "worker" in victims:
                os.kill(workers[address := self.random.choice(list(workers))], signal.SIGKILL)
            if is_killed := "client" in victims:
                process.kill()
            self.faults[job, " and ".join(victims)] += 1
            while "worker" in victims and address in self.client.nthreads():
                time.sleep(0.01)
        elif signals.poll(120):
            self.seconds[job] = time.monotonic() - began
        process.join(120)
        # 255 stands for any code that was read by a nanny's thread, as it started a worker.
        assert process.exitcode in (0, 255, -signal.SIGKILL), (job, victims, process.exitcode)
        assert is_killed or signals.recv()
        return not is_killed

    def check(self, allowed):
        """Check that the store holds one of the allowed lists of batches, row for row."""
        store = dr.Store(self.url, storage_options=self.options)
        with dask.config.set({"scheduler": "sync", "distrag.device": "cpu"}):
            stored = store.open().compute()
            store.verify()
        keys = stored.row_attrs["key"].tolist()
        self.batches = next((batches for batches in allowed if keys_of(batches) == keys), None)
        assert self.batches, (keys, allowed)
        assert stored["values"].equals(
            dr.Ragged.from_rows(row for b in self.batches for row in rows_of(b))
        )

    def step(self, job, may_fail=True):
        self.last_batch = batch = self.last_batch + 1
        old = self.batches
        new = {"write": [batch], "append": [*old, batch]}.get(job, old)
        while True:
            choices = [["worker"], ["client"], ["client"], ["worker", "client"]]
            victims = self.random.choice(choices[1:3] if job == "vacuum" else choices)
            has_finished = self.attempt(job, batch, victims if may_fail else [])
            self.check([new] if has_finished else [new, old])
            if has_finished or new is old or self.random.random() < 0.2:
                return
            job, old = f"resumed {job.split()[-1]}", self.batches


def run(faults, url, options=None, *, device="cpu", seed=1):
    """Return how many faults struck each kind of job."""
    with (
        quick_workers(device),
        dr.local_cluster(n_workers=2, threads_per_worker=1, silence_logs=50) as client,
        tempfile.TemporaryDirectory() as scratch,
    ):
        settings = {"distrag.device": device, "distrag.scratch": scratch}
        trial = Run(client, settings, url, options, seed)
        trial.step("write", may_fail=False)
        while trial.faults.total() < faults:
            for job in trial.random.sample(JOBS, len(JOBS)):
                trial.step(job, may_fail=trial.faults.total() < faults)
        for _ in range(2):  # one of which abandons
            trial.step("vacuum", may_fail=False)
        files, root = fsspec.url_to_fs(url, **options or {})
        files.invalidate_cache()
        arrays = len(files.glob(f"{root}/parts/*/*/c.0"))
        partitions = dr.from_zarr(url, storage_options=options).npartitions
        assert arrays == 4 * partitions, "the last vacuum left orphans"
    return trial.faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int)
    parser.add_argument("--s3", action="store_true", help="keep the store on SeaweedFS")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        url, options = f"{folder}/s.zarr", None
        if given.s3:
            server = s3_servers.seaweedfs(s3_servers.find_seaweedfs(), Path(folder))
            url, options = "s3://ready/s.zarr", stack.enter_context(server)
        counts = run(given.faults, url, options, device=given.device, seed=given.seed)
    for (job, victims), count in sorted(counts.items()):
        print(f"{job:15} {victims:18} {count}")
    print(f"{counts.total()} faults, and after each the store was the old or the new version")


if __name__ == "__main__":
    main()
