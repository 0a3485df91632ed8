"""Loading one partition on several threads, and objects that are made once for each worker."""

import io
import threading
import time
from pathlib import Path

import cloudpickle
import dask
import numpy as np
import pytest

import distrag as dr

META = dr.Ragged.from_nested([[0]])


@pytest.fixture(autouse=True)
def _four_cores():
    with dask.config.set(num_workers=4):
        yield


def test_one_partition_is_loaded_on_several_threads_in_order(device):
    meeting = threading.Barrier(3, timeout=60)

    def load(item):
        if 1 <= item <= 3:
            meeting.wait()
        return np.arange(item % 5)

    x = dr.from_map(load, range(30), meta=META, npartitions=1)
    assert x.compute().tolist() == [list(range(item % 5)) for item in range(30)]


def test_the_first_item_that_fails_is_named():
    x = dr.from_map(lambda item: [1 // (item % 40 - 39)], range(99), npartitions=1)
    with pytest.raises(ZeroDivisionError, match="the item 39"):
        x.compute()


def test_a_loader_that_is_not_safe_for_threads_gets_one_item_at_a_time():
    def load(item):
        Path("scratch").write_text(str(item))
        time.sleep(0.001)
        return [int(Path("scratch").read_text())]

    x = dr.from_map(load, range(40), npartitions=4, thread_safe=False)
    assert x.compute().values.tolist() == list(range(40))


def test_so_does_one_that_holds_an_open_file_or_fills_an_array():
    file, buffer = io.BytesIO(bytes(range(41))), np.zeros(1)

    def from_file(item):
        file.seek(item)
        time.sleep(0.001)
        return list(file.read(1))

    def through_buffer(item):
        buffer[0] = item
        time.sleep(0.001)
        return buffer * 1

    for load in from_file, through_buffer:
        x = dr.from_map(load, range(1, 41), npartitions=4)
        assert x.compute().values.tolist() == list(range(1, 41))


def test_an_array_that_is_filled_only_later_is_an_error():
    buffer = np.zeros(1, np.int64)
    x = dr.from_map(lambda item: np.add(item, 0, out=buffer), range(40), meta=META, npartitions=1)
    with pytest.raises(RuntimeError, match="Pass thread_safe=False"):
        x.compute()


def test_a_seeded_loader_draws_in_order():
    rng = np.random.default_rng(0)

    def load(item):
        time.sleep(0.002 * (item % 2))
        return rng.integers(1000, size=1)

    x = dr.from_map(load, range(20), meta=META, npartitions=1)
    assert x.compute().values.tolist() == np.random.default_rng(0).integers(1000, size=20).tolist()


def test_a_loader_may_run_a_job_of_its_own(device):
    def load(item):
        return dr.from_map(np.arange, [item] * 8, npartitions=1).sum(axis=1).compute()

    x = dr.from_map(load, range(12), npartitions=1)
    assert x.compute().tolist() == [[item * (item - 1) // 2] * 8 for item in range(12)]


def load_model(path):
    with Path("loads").open("a") as log:
        log.write("x")
    time.sleep(0.01)
    return {"gain": int(Path(path).read_text()), "lock": threading.Lock()}


def amplified():
    model = dr.per_worker(load_model, str(Path("weights").absolute()))
    copy = cloudpickle.loads(cloudpickle.dumps(model))  # as each task on a cluster has
    return dr.from_map(
        lambda item: [item * (copy if item % 2 else model)()["gain"]],
        range(8),
        meta=META,
        npartitions=4,
    )


def test_a_model_is_loaded_once_and_again_if_its_file_changes():
    for loads, gain in enumerate(("2", "30"), 1):
        Path("weights").write_text(gain)
        for _ in range(2):
            assert amplified().compute().values.tolist() == [n * int(gain) for n in range(8)]
        assert Path("loads").read_text() == "x" * loads


def test_a_write_that_uses_a_model_resumes(written):
    Path("weights").write_text("2")
    for _ in range(2):
        amplified().to_zarr("x.zarr", mode="a", resume=True)
    assert sorted(written) == [0, 1, 2, 3]
    assert len(dr.from_zarr("x.zarr")) == 8


def test_a_recipe_keeps_to_what_it_was_given():
    Path("model").mkdir()
    settings, recipes = {"gain": 1}, []
    for text in "a", "bc":
        Path("model/weights").write_text(text)
        recipes.append(
            dr.per_worker(lambda folder: (folder / "weights").read_text(), Path("model"))
        )
        assert recipes[-1]() == text
    gain, late = dr.per_worker(dict, settings), [dr.per_worker(lambda: n) for n in (1, 2)]  # noqa: B023
    settings["gain"] = 5
    assert (gain(), late[1]()) == ({"gain": 1}, 2)
    with pytest.raises(RuntimeError, match="reads 'n', which has changed"):
        late[0]()


def test_each_thread_gets_its_own_open_file():
    file = dr.per_worker(io.BytesIO, bytes(range(40)))

    def load(item):
        file().seek(item)
        time.sleep(0.001)
        return list(file().read(1))

    assert dr.from_map(load, range(40)).compute().values.tolist() == list(range(40))
