"""What a job takes from the client when it is submitted, and what the client learns from it."""

import contextlib
import threading

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

import distrag as dr
from distrag.graph.runtime import workers
from tests.graph.runtime import test_jobs as jobs
from tests.graph.udf import test_determinism as functions
from tests.samples import assert_same, keyed

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(
    "check",
    [
        lambda: functions.check_one_draw_in_a_job(same_rows=True),
        functions.check_a_second_draw_is_refused,
        functions.check_a_shuffle_of_a_shuffle,
        functions.check_a_loop_variable,
        functions.check_each_partition_draws_other_noise,
        jobs.check_the_device_is_read_at_submission,
    ],
)
def test_as_on_threads(client, check):
    check()


def test_a_split_by_two_persists_is_one_draw_or_an_error(client):
    for _ in range(3):
        y = functions.X.map_partitions(functions.noisy, same_rows=True).max(axis=1)
        above, below = functions.X[y > 0].persist(), functions.X[y <= 0].persist()
        with contextlib.suppress(ValueError):
            numbers = functions.numbers(above.compute()) + functions.numbers(below.compute())
            assert sorted(numbers) == list(range(functions.ROWS))


def fails_twice(part, folder):
    marks = list(folder.iterdir())
    (folder / str(len(marks))).touch()
    if len(marks) < 2:
        raise OSError("the server is busy")
    return part


@pytest.mark.parametrize("compute", [lambda x: x.compute(), lambda x: dask.compute(x)[0]])
def test_a_step_keeps_its_retries(client, tmp_path, compute):
    with dask.annotate(retries=2):
        y = dr.from_ragged(rows := keyed(0, 5)).map_partitions(fails_twice, tmp_path, meta=rows)
    assert_same(compute(y * 2), rows * 2)


@pytest.mark.parametrize("compute", [lambda x: x.compute(), dask.compute])
def test_a_scratch_folder_that_is_not_shared_is_named(client, unshared_folder, compute):
    with dask.config.set({"distrag.scratch": unshared_folder, "distrag.partition-size": 40}):
        turned = dr.from_csr(dr.CSR.from_dense(np.eye(4)), npartitions=2).T.tocsr()
        with pytest.raises(
            FileNotFoundError, match=r"cannot see the scratch.*Set distrag\.scratch"
        ):
            compute(turned)


def test_planning_waits_for_a_worker(caplog):
    options = {"processes": False, "dashboard_address": "127.0.0.1:0", "threads_per_worker": 3}
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", protocol="tcp", **options) as cluster,
        Client(cluster),
    ):
        (starter := threading.Timer(0.3, cluster.scale, [1])).start()
        assert workers.thread_count() == 3
        starter.join()
    assert "no worker yet" in caplog.text
