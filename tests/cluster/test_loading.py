"""Loading on two worker processes of one host."""

import os
import threading

import numpy as np
import pytest
from distributed import get_worker

import distrag as dr
from distrag.graph.runtime import workers

pytestmark = pytest.mark.cluster


def test_each_worker_loads_on_half_the_cores_with_one_model(client):
    def pretend_cores(count):
        os.cpu_count, workers.CPU_COUNT = lambda: count, count

    def load(item):
        assert get_worker().state.nthreads == 1
        process, meeting = model()
        if item % 10 in (1, 2, 3):
            meeting.wait()
        return [item, workers.core_share(), process, id(meeting)]

    model = dr.per_worker(lambda: (os.getpid(), threading.Barrier(3, timeout=60)))
    client.run(pretend_cores, 8)
    try:
        x = dr.from_map(load, range(60), meta=dr.Ragged.from_nested([[0]]), npartitions=6)
        items, shares, processes, models = x.compute().to_padded().T.tolist()
    finally:
        client.run(pretend_cores, os.cpu_count())
    assert (items, set(shares)) == (list(range(60)), {4})
    assert len(set(zip(processes, models, strict=True))) == len(set(processes))


def test_audio_to_units(client):
    soundfile, rng = pytest.importorskip("soundfile"), np.random.default_rng(0)
    for number in range(6):
        soundfile.write(f"{number}.flac", rng.normal(0, 0.1 ** (1 + number % 2), 4000), 16000)
    os.truncate("5.flac", 999)
    errors = []
    waves = dr.read_audio(".", on_error=errors.append, npartitions=3)
    assert [error.path for error in errors] == [f"{os.getcwd()}/5.flac"]  # noqa: PTH109
    feats = dr.speech.fbank(waves).to_zarr("x.zarr", codec=dr.KaldiCodec())
    units, counts = dr.kmeans(feats, 2).predict(feats).run_lengths()
    assert counts.compute().tolist() == [[23]] * 5
    assert units.compute().values.tolist() in ([0, 1, 0, 1, 0], [1, 0, 1, 0, 1])
