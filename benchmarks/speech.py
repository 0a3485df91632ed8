"""The way in for speech: loading, decoding and features; and k-means over frames."""

import multiprocessing
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import scipy.signal
import scipy.spatial
from dask.system import CPU_COUNT

import distrag as dr
from benchmarks.measure import Row, forget, gigabytes, rows_on_gpu, timed, timed_on_gpu
from benchmarks.measures import has_gpu, on_the_cpu, per_second
from distrag.device import to_host

RATE = 16000
ITEM_FRAMES = 3125  # by 80 channels of float32, which is 1 MB


def real_time(rate: float) -> str:
    """Write seconds of audio a second."""
    return f"{rate:,.0f}x real time"


def utterance_lengths(rows: int) -> np.ndarray:
    """Return lengths of 2 to 20 seconds."""
    return np.random.default_rng(0).integers(2 * RATE, 20 * RATE, rows)


def kaldi_fbank(wave: np.ndarray, *, collects: bool = True) -> Any:
    """Return kaldi-native-fbank's 80 bins. Collecting its frames is left out of its time."""
    import kaldi_native_fbank as knf

    options = knf.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    computer = knf.OnlineFbank(options)
    computer.accept_waveform(RATE, wave * 32768)
    computer.input_finished()
    return np.array([computer.get_frame(n) for n in range(computer.num_frames_ready * collects)])


def filterbanks() -> Iterator[Row]:
    """Time 80 bins of noise, in GPU memory and on one core."""
    if has_gpu():
        waves = (rows_on_gpu(utterance_lengths(5000), ()) / 10).with_metadata(rate=RATE)
        seconds, feats = timed_on_gpu(lambda: dr.speech.fbank(waves))
        np.testing.assert_allclose(to_host(feats[-1]), kaldi_fbank(to_host(waves[-1])), atol=0.02)
        yield Row("`fbank`, GPU", seconds, len(waves.values) / RATE / seconds, unit=real_time)
    rng = np.random.default_rng(0)
    rows = [rng.standard_normal(length, np.float32) / 10 for length in utterance_lengths(50)]
    waves = dr.Ragged.from_rows(rows).with_metadata(rate=RATE)
    with on_the_cpu(one_core=True):
        seconds, feats = timed(lambda: dr.speech.fbank(waves))
    np.testing.assert_allclose(feats[-1], kaldi_fbank(rows[-1]), atol=0.02)
    duration = len(waves.values) / RATE
    peer = duration / timed(lambda: [kaldi_fbank(row, collects=False) for row in rows])[0]
    yield Row(
        "`fbank`, one core", seconds, duration / seconds, "kaldi-native-fbank", peer, unit=real_time
    )


def unpack(path: Path) -> np.ndarray:
    """Load a compressed matrix. zlib releases the GIL."""
    return np.frombuffer(zlib.decompress(path.read_bytes()), np.float32).reshape(-1, 80)


def loading() -> Iterator[Row]:
    """Time 2,000 compressed files of 1 MB, summed or stored, beside threads that only load them."""
    matrix = np.random.default_rng(0).standard_normal((ITEM_FRAMES, 80), np.float32).round(2)
    with tempfile.TemporaryDirectory() as folder:
        paths, target = [Path(folder, f"{n}.z") for n in range(2000)], Path(folder, "x.zarr")
        content = zlib.compress(matrix.tobytes())
        for path in paths:
            path.write_bytes(content)
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            threads, _ = timed(lambda: list(pool.map(unpack, paths)))
        with dr.local_cluster() as client:
            summing, total = timed(
                lambda: dr.from_map(unpack, paths).sum().compute(), lambda: forget(client)
            )
            np.testing.assert_allclose(total, len(paths) * matrix.sum(dtype=float), rtol=1e-5)
            storing, stored = timed(
                lambda: dr.from_map(unpack, paths).to_zarr(target), lambda: shutil.rmtree(target)
            )
            np.testing.assert_array_equal(stored[-1].compute(), matrix)
    size, peer = len(paths) * matrix.nbytes, f"{CPU_COUNT} threads, loading only"
    for work, seconds in ("and a sum", summing), ("to a store", storing):
        rates = size / seconds, peer, size / threads
        yield Row(f"`from_map` {work}, 2 GB", seconds, *rates, unit=gigabytes)


def write_flac(path: Path, length: int) -> None:
    """Write noise in a resonance, which FLAC packs about as tightly as speech."""
    import soundfile

    noise = np.random.default_rng(length).normal(0, 0.003, length)
    soundfile.write(path, scipy.signal.lfilter([1], [1, -1.6, 0.8], noise), RATE)


def decode(paths: list[Path]) -> int:
    """Decode files, keep nothing, and return their samples."""
    import soundfile

    return sum(len(soundfile.read(path, dtype="float32")[0]) for path in paths)


def flac_to_a_store() -> Iterator[Row]:
    """Time a folder of FLAC to Kaldi's codes of 80 bins, beside a process for each core."""
    lengths = utterance_lengths(500 * CPU_COUNT)
    with tempfile.TemporaryDirectory() as folder:
        (audio := Path(folder, "audio")).mkdir()
        paths, target = [audio / f"{n}.flac" for n in range(len(lengths))], Path(folder, "x.zarr")
        runs = [paths[start : start + 50] for start in range(0, len(paths), 50)]
        with ProcessPoolExecutor(CPU_COUNT, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(write_flac, paths, lengths, chunksize=50))
            processes, _ = timed(lambda: sum(pool.map(decode, runs)), runs=3)

        def job() -> dr.RaggedCollection:
            return dr.speech.fbank(dr.read_audio(audio)).to_zarr(target, codec=dr.KaldiCodec())

        with dr.local_cluster():
            seconds, stored = timed(job, lambda: shutil.rmtree(target), runs=3)
            expected = kaldi_fbank(dr.read_audio(paths[-1]).compute()[0])
            np.testing.assert_allclose(stored[-1].compute(), expected, atol=0.15)
    duration = lengths.sum() / RATE
    work, peer = (
        f"FLAC to a store, {duration / 3600:.0f} hours",
        f"{CPU_COUNT} processes, decoding only",
    )
    yield Row(work, seconds, duration / seconds, peer, duration / processes, unit=real_time)


def units() -> Iterator[Row]:
    """Time the nearest of 500 centres for frames of 768 channels, and an iteration of k-means."""
    frames = rows_on_gpu(np.full(2000, 500), (768,))
    model, unit = dr.KMeans(to_host(frames.values[:500])), per_second("frames")
    seconds, labels = timed_on_gpu(lambda: model.predict(frames))
    distances = scipy.spatial.distance.cdist(to_host(frames[-1]), model.centres)
    np.testing.assert_allclose(distances[range(500), to_host(labels[-1])], distances.min(1), 1e-5)
    yield Row("`predict`, 500 centres of 768", seconds, len(frames.values) / seconds, unit=unit)
    seconds, fitted = timed(lambda: dr.kmeans(frames, 500, max_iter=20, tol=0), runs=1)
    assert fitted.inertia < (distances.min(1) ** 2).mean()
    passes = fitted.iterations + 1
    yield Row(
        f"`kmeans`, {passes} passes and seeding",
        seconds,
        passes * len(frames.values) / seconds,
        unit=unit,
    )
