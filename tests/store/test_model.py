"""Random sequences of jobs, kills and lost files, against a list of the rows that should be there.

For a longer run, set DISTRAG_MODEL_SEEDS to a number of seeds.
"""

import contextlib
import os
import random
from dataclasses import dataclass

import dask
import numpy as np
import pytest

import distrag as dr
from tests.samples import keyed
from tests.store.places import at, keys_of, killed_at, write_parts

STEPS = 30


def listed(rows):
    return list(zip(keys_of(rows), rows.tolist(), strict=True))


@dataclass(eq=False)
class Job:
    rows: dr.Ragged
    mode: str
    resume: bool | str
    is_in_effect: bool = False
    may_fail: bool = False


class Model:
    """A store, and what it should hold. Each method in `RULES` acts on both."""

    RULES = (
        *["write", "resume"] * 3,
        *["begin", "finish", "vacuum", "lose"] * 2,
        *["relabel"] * 2,
        "compact",
    )

    def __init__(self, place, seed):
        self.place, self.random = place, random.Random(seed)
        self.rows = None  # until there is a version
        self.history = {}
        self.jobs, self.resumable, self.under_way = [], [], {}

    def write(self):
        job = self._new_job()
        self._run(job, job.resume)
        job.resume = job.resume or True
        self.resumable.append(job)

    def resume(self):
        if self.resumable:
            job = self.random.choice(self.resumable[-3:])
            self._run(job, job.resume)

    def begin(self):
        """Start a write that has stored its parts, and pauses before it publishes them."""
        job = self._new_job()
        if job.mode != "w-" or self.rows is None:
            delayed = self.place.write(job.rows, job.mode, 2, compute=False)
            self.under_way[job] = write_parts(delayed)

    def finish(self):
        if self.under_way:
            job = self.random.choice(list(self.under_way))
            try:
                self.under_way.pop(job)()
            except (dr.ConflictError, FileNotFoundError):
                if not job.may_fail:
                    raise
            else:
                self._land(job)

    def relabel(self):
        """Write the rows back with a new attribute, so that the version shares their files."""
        if self.rows is not None:
            x = self.place.open()
            with self._perhaps_killed():
                x = x.with_row_attrs(number=np.arange(len(x)))
                x.to_zarr(self.place.url, mode="w", storage_options=self.place.options)
            for job in self.under_way:
                job.may_fail = True
            for job in self.jobs:  # A repeat of these would now warn, or replace the rows again.
                if job.is_in_effect and job in self.resumable:
                    self.resumable.remove(job)

    def compact(self):
        if self.rows is not None:
            with self._perhaps_killed():
                self.place.store.compact()

    def vacuum(self):
        if not self.place.files():
            return
        keep, abandon = self.random.randint(1, 3), self.random.random() < 0.5
        kept = [v.number for v in self._versions() if v.mode != "vacuum"][1 - keep :]
        for job in self.under_way:
            job.may_fail |= abandon
        with self._perhaps_killed() as kills:
            self.place.store.vacuum(keep=keep, abandon=abandon)
        if keep > 1:
            assert set(kept) <= {version.number for version in self._versions()}
        if abandon and not kills:
            assert list(self.place.files("writes")) in ([], ["zarr.json"])
            assert self.place.store.vacuum(keep=keep).parts == 0

    def lose(self):
        """Delete something, check that nothing takes the loss for the truth, and restore it."""
        if self.rows is None:
            return
        files, latest = self.place.files(), f"{max(self.history):010d}"
        key = self.random.choice(
            [f"versions/{latest}", "versions", *self.random.sample(sorted(files), 2)]
        )
        if key.startswith("writes/") and key != "writes/zarr.json":  # nothing published needs it
            for job in self.under_way:
                job.may_fail = True
            self.place.lose(key)
            return
        if key.startswith("versions") and f"backups/{latest}/zarr.json" not in files:
            return  # its writer was killed in the act, so it may count as unfinished
        self.place.lose(key)
        with contextlib.suppress(dr.CorruptStoreError):
            assert listed(self.place.open().compute()) == self.rows
        with contextlib.suppress(dr.CorruptStoreError):
            self.place.store.vacuum(keep=1000)
        lost = {name: files[name] for name in files if f"{name}/".startswith(f"{key}/")}
        self.place.put(lost)

    def check(self):
        versions = self._versions()
        assert bool(versions) == (self.rows is not None)
        if versions:
            assert self.history.setdefault(versions[-1].number, self.rows) == self.rows
            for version in {versions[-1], self.random.choice(versions)}:
                stored = listed(self.place.open(version.number).compute())
                assert stored == self.history[version.number]

    def _new_job(self):
        mode, number = self.random.choice(["a", "a", "a", "w", "w-"]), len(self.jobs)
        resume = self.random.choice([False, True, f"batch {number}"])
        self.jobs.append(Job(keyed(number, self.random.randint(2, 4)), mode, resume))
        return self.jobs[-1]

    def _run(self, job, resume):
        if job.mode == "w-" and self.rows is not None and not job.is_in_effect:
            with pytest.raises(FileExistsError):
                self.place.write(job.rows, job.mode, 2, resume=resume)
            return
        with self._perhaps_killed() as kills:
            self.place.write(job.rows, job.mode, 2, resume=resume)
        versions = self._versions()
        has_landed = not kills or (versions and versions[-1].number not in self.history)
        if has_landed and not job.is_in_effect:
            self._land(job)

    def _land(self, job):
        if job.mode != "a":
            self.rows = None
            for other in self.jobs:
                other.is_in_effect = False
        self.rows, job.is_in_effect = (self.rows or []) + listed(job.rows), True
        for other in self.under_way:
            other.may_fail |= not other.mode == job.mode == "a"

    def _perhaps_killed(self):
        most = self.random.choice([15, 50, 100, 10**9, 10**9])
        return killed_at(self.random.randrange(most))

    def _versions(self):
        if "zarr.json" in self.place.folder.names():
            with contextlib.suppress(dr.store.errors.NoVersionError):
                return self.place.store.versions()
        return []


@pytest.mark.filterwarnings("ignore:.*starts afresh")
@pytest.mark.parametrize("seed", range(int(os.environ.get("DISTRAG_MODEL_SEEDS", "3"))))
@at("local", "memory")
def test_the_store_holds_what_the_model_does(place, seed, set_page_size):
    set_page_size(3)
    model = Model(place, f"{seed} {'://' in place.url}")
    with dask.config.set(scheduler="sync"):
        for _ in range(STEPS):
            print(rule := model.random.choice(Model.RULES))
            getattr(model, rule)()
            model.check()
        if model.rows is not None:
            place.store.verify()
    place.lose("")
