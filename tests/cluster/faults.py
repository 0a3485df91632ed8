"""Kill workers and clients at random, and hold a store to a list of what it must contain.

``python -m tests.cluster.faults 200`` makes a long run, and prints what it did.
"""

import collections
import contextlib
import faulthandler
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import dask
import numpy as np
from distributed import Client

import distrag as dr

ROWS, PARTITIONS = 24, 6


def rows_of(batch):
    return [np.arange(row % 7 * 500, dtype="float32") + 100 * batch + row for row in range(ROWS)]


def keys_of(batches):
    return [f"{batch}-{row}" for batch in batches for row in range(ROWS)]


def slowly(part):
    time.sleep(0.02)
    return part


def act(address, url, job, batch, has_begun):
    """Be a client."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(100)  # to show where it hangs
    warnings.filterwarnings("ignore", ".*starts afresh")  # some killed writes are never resumed
    with Client(address), dask.config.set({"distrag.device": "cpu"}):
        r = dr.Ragged.from_rows(rows_of(batch), row_attrs={"key": keys_of([batch])})
        x = dr.from_ragged(r, npartitions=PARTITIONS).map_partitions(slowly, meta=r)
        has_begun.send(True)
        if job == "compact":
            dr.Store(url).compact(partition_size=100_000)
        elif job == "vacuum":
            dr.Store(url).vacuum(abandon=batch % 2 == 0)
        else:
            x.to_zarr(url, mode="w" if "write" in job else "a", resume="resume" in job)
        has_begun.send(True)


class Run:
    def __init__(self, client, folder, seed):
        self.client, self.url, self.random = client, Path(folder, "s.zarr"), random.Random(seed)
        self.batches, self.last_batch = [], 0
        self.seconds, self.faults = collections.defaultdict(lambda: 0.2), collections.Counter()

    def attempt(self, job, batch, victims):
        """Run a job, and kill some processes in the middle of it. Return whether it finished."""
        self.client.wait_for_workers(2, timeout=120)
        context, workers = multiprocessing.get_context("forkserver"), self.client.run(os.getpid)
        signals, sender = context.Pipe(duplex=False)
        arguments = self.client.scheduler.address, self.url, job, batch, sender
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

    def check(self, *allowed):
        """Hold the store to one of some lists of batches, row for row."""
        stored = (store := dr.Store(self.url)).open().compute(scheduler="sync")
        keys = stored.row_attrs["key"].tolist()
        self.batches = next((own for own in allowed if keys_of(own) == keys), None)
        assert self.batches, (keys, allowed)
        assert stored.equals(dr.Ragged.from_rows(row for b in self.batches for row in rows_of(b)))
        with dask.config.set(scheduler="sync"):
            store.verify()

    def step(self, job, may_fail=True):
        self.last_batch = batch = self.last_batch + 1
        old = self.batches
        new = {"write": [batch], "append": [*old, batch]}.get(job, old)
        while True:
            choices = [["worker"], ["client"], ["client"], ["worker", "client"]]
            victims = self.random.choice(choices[1:3] if job == "vacuum" else choices)
            has_finished = self.attempt(job, batch, victims * may_fail)
            self.check(new, *[old] * (not has_finished))
            if has_finished or new is old or self.random.random() < 0.2:
                return
            job, old = f"resumed {job.split()[-1]}", self.batches


def run(faults, seed):
    """Return how many faults struck each kind of job."""
    multiprocessing.set_forkserver_preload(["distrag", "distributed.worker", __name__])
    quick = {"distributed.worker.multiprocessing-method": "forkserver", "distrag.device": "cpu"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask.config.set(quick))
        client = dr.local_cluster(n_workers=2, threads_per_worker=1, silence_logs=50)
        own = Run(
            stack.enter_context(client), stack.enter_context(tempfile.TemporaryDirectory()), seed
        )
        own.step("write", may_fail=False)
        while own.faults.total() < faults:
            for job in own.random.sample(["write", "append", "append", "compact", "vacuum"], 5):
                own.step(job)
        for _ in range(2):  # one of which abandons
            own.step("vacuum", may_fail=False)
        parts = len(list(own.url.glob("parts/*/")))
        assert parts == dr.from_zarr(own.url).npartitions, "the last vacuum has left orphans"
    return own.faults


if __name__ == "__main__":
    counts = run(int(sys.argv[1]), seed=1)
    for (job, victims), count in sorted(counts.items()):
        print(f"{job:15} {victims:18} {count}")
    print(f"{counts.total()} faults, and after each the store was the old or the new version")
