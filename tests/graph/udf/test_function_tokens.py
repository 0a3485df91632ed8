import functools
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import toolz

import distrag as dr
from distrag.graph.udf.function_tokens import fingerprint, is_users_code

SCRIPT = """
import dataclasses, enum, functools, numba
from distrag.graph.udf.function_tokens import fingerprint

@dataclasses.dataclass
class Options:
    gain: float = 1000
    def __call__(self, x): return self.gain * x + 1001
class Kind(enum.Enum):
    A = 1002
@numba.njit
def compiled(x): return x + 1003
@functools.cache
def cached(x): return x and cached(x - 1) + 1004
OPTIONS, WORDS = Options(), {"a", "b", "c", "d", "1005"}
def job(x):
    return OPTIONS(compiled(cached(x))), x in {"e", "f", "g", "1006"}, WORDS, Kind.A
print(fingerprint(job))
"""


def test_a_scripts_function_is_known_in_any_process_and_place():
    def of(script, seed):
        Path("job.py").write_text(script)
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "job.py"], env=environment)

    assert of(SCRIPT, "1") == of("# moved down\n" + SCRIPT, "2")


def test_distrag_is_a_library_wherever_it_is_installed():
    assert not any(map(is_users_code, [dr, dr.Ragged, dr.from_zarr, dr.dtw.knn, toolz.merge]))
    assert is_users_code(lambda: None)


def test_every_edit_to_a_script_shows(capsys):
    for number in range(999, 1007):
        exec(SCRIPT.replace(str(number), "7"), {"__name__": "__main__"})
    assert len(set(capsys.readouterr().out.split())) == 8


def times(x, m):
    return x @ m


def wrapped(m):
    return functools.wraps(times)(lambda x: x @ m)


def beside_a_cycle(m):
    (cycle := [m]).append(cycle)
    return functools.partial(times, m=cycle)


@pytest.mark.parametrize(
    "bind",
    [
        lambda m: functools.partial(times, m=m),
        lambda m: toolz.curry(times, m=m),
        wrapped,
        beside_a_cycle,
    ],
)
def test_bound_arrays_show(bind):
    m = np.arange(4).reshape(2, 2)
    assert len({fingerprint(bind(own)) for own in (m, m.copy(), m.T, m + 1)}) == 3


OPTIONS = {"gain": 1}


def gained(x):
    return x * OPTIONS["gain"]


def test_a_modules_globals_show(monkeypatch):
    before = fingerprint(gained)
    assert fingerprint(gained) == before
    monkeypatch.setitem(OPTIONS, "gain", 2)
    assert fingerprint(gained) != before


def test_a_lock_does_not_hide_what_is_beside_it():
    for lock in (threading.Lock, multiprocessing.Lock):
        assert fingerprint((lock(), 1)) == fingerprint((lock(), 1)) != fingerprint((lock(), 2))


def test_arrays_that_dask_confuses_differ():
    np.arange(6, dtype=np.int32).tofile("m.bin")
    mapped = np.memmap("m.bin", np.int32, "r")
    words = [np.array(own, object) for own in (["a-b", "c"], ["a", "b-c"])]
    arrays = *words, mapped.reshape(2, 3), mapped.reshape(3, 2), mapped, mapped.view(np.float32)
    assert len(set(map(fingerprint, arrays))) == len(arrays)
    assert fingerprint(words[0]) == fingerprint(words[0].copy())


LOCK = multiprocessing.Lock()


class Loader:
    def __call__(self, item):
        return [gained(item)]

    lock = threading.Lock()

    def unused(self):
        return LOCK


@pytest.mark.parametrize("bind", [lambda own: own, lambda own: own.__call__, functools.partial])
def test_an_object_is_known_by_its_code_and_not_its_address(monkeypatch, bind):
    *equal, last = [Loader() for _ in range(20)]
    (before,) = {fingerprint(bind(loader)) for loader in equal}
    monkeypatch.setitem(OPTIONS, "gain", 2)
    assert fingerprint(bind(last)) != before


def test_a_classs_settings_show(monkeypatch):
    values = False, True, (0, 1), (0, 2), [0, 1], {"a": 1}, Path("a"), np.float32(1), np.ones(1)
    seen = set()
    for value in values * 2:
        monkeypatch.setattr(Loader, "setting", value, raising=False)
        seen.add(fingerprint(Loader))
    assert len(seen) == len(values)


class Step:
    registry = frozenset()


def test_sets_that_lead_back_to_themselves(monkeypatch):
    steps = [Step() for _ in range(30)]
    kinds = {type(f"Step{number}", (Step,), {}) for number in range(30)}
    monkeypatch.setattr(Step, "registry", kinds)
    for number, step in enumerate(steps):
        step.number, step.others = number, set(steps[:3])
    before = fingerprint(steps)
    assert fingerprint(steps) == before
    kinds.pop()
    assert fingerprint(steps) != before


def test_a_model_is_known_by_its_weights():
    torch = pytest.importorskip("torch")

    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(3, 2, dtype=torch.bfloat16)

    first, same, other = [model(seed) for seed in (0, 0, 1)]
    assert fingerprint(first) == fingerprint(same) != fingerprint(other)
