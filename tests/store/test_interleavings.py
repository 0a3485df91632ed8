"""A job is killed, or overtaken by another job, before each of its file operations in turn."""

import itertools
import os
import shutil

import dask
import pytest

import distrag as dr
from distrag.store.folders.local import LocalFolder
from tests.samples import keyed
from tests.store.places import Killed, keys_of

A, B, C = keyed(0, 6), keyed(1, 4), keyed(2, 3)


def write(r, mode="a", npartitions=2, **options):
    return dr.from_ragged(r, npartitions=npartitions).to_zarr("s.zarr", mode=mode, **options)


def kill():
    raise Killed


def vacuum(**options):
    return lambda: dr.Store("s.zarr").vacuum(**options)


# Each job, and the store's rows after it, given those before.
JOBS = {
    "append": (lambda: write(B, npartitions=1, resume=True), lambda rows: [*rows, B]),
    "append-other": (lambda: (write(C, npartitions=1), vacuum()()), lambda rows: [*rows, C]),
    "replace": (lambda: (write(C, "w", npartitions=1), vacuum()()), lambda rows: [C]),
    "compact": (lambda: (dr.Store("s.zarr").compact(), vacuum()()), list),
    "vacuum": (vacuum(), list),
    "abandon": (vacuum(abandon=True), list),
}


@pytest.fixture
def at_every_step(monkeypatch, ram_disk):
    """Run a job many times, with an intruder before its first file operation, its second, ..."""
    write(C), write(A, "w")
    shutil.copytree("s.zarr", "start")
    countdown, intruders = [-1], []

    def watched(original):
        def operation(*arguments, **options):
            countdown[0] -= 1
            if not countdown[0]:
                intruders[-1]()
            return original(*arguments, **options)

        return operation

    for name in ("names", "read", "replace", "create_if_absent", "remove"):
        monkeypatch.setattr(LocalFolder, name, watched(getattr(LocalFolder, name)))

    def outcomes(job, intruder):
        intruders.append(intruder)
        for step in itertools.count(1):
            shutil.rmtree("s.zarr")
            shutil.copytree("start", "s.zarr", copy_function=os.link)  # no file is changed in place
            countdown[0], error = step, None
            try:
                job()
            except (Killed, dr.ConflictError, FileNotFoundError) as raised:
                error = raised
            if countdown[0] > 0:
                assert step > 5
                return
            yield error

    with dask.config.set(scheduler="sync"):
        yield outcomes


def keys_now():
    dr.Store("s.zarr").verify()
    return dr.from_zarr("s.zarr").row_attrs["key"].tolist()


def keys_after(*names):
    rows = [A]
    for name in names:
        rows = JOBS[name][1](rows)
    return keys_of(*rows)


@pytest.mark.parametrize("name", ["append", "replace", "compact", "abandon"])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_and_the_job_can_be_repeated(
    at_every_step, name
):
    for _ in at_every_step(job := JOBS[name][0], kill):
        assert keys_now() in (keys_after(), keys_after(name))
        job()
        assert keys_now() == keys_after(name)


@pytest.mark.parametrize(
    ("slow", "quick"),
    [
        *(("append", name) for name in JOBS),
        *(("vacuum", name) for name in ("append-other", "replace", "compact")),
        ("abandon", "append-other"),
        ("abandon", "abandon"),
        ("vacuum", "vacuum"),
        ("replace", "abandon"),
        ("compact", "append-other"),
    ],
)
def test_a_job_that_pauses_at_any_step_loses_nothing_to_another(at_every_step, slow, quick):
    may_lose = quick in ("replace", "abandon") or slow == "compact"
    for error in at_every_step(JOBS[slow][0], JOBS[quick][0]):
        if error:
            assert may_lose and slow != "vacuum", error  # noqa: PT018
            assert keys_now() == keys_after(quick)
        elif slow == quick:
            assert keys_now() == keys_after(slow)
        else:
            assert keys_now() in (keys_after(slow, quick), keys_after(quick, slow))
