"""What KaldiCodec refuses to keep, because one value would cost all others their precision."""

from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import scipy.special

import distrag as dr

FLOOR = np.log(np.finfo(float).eps)


def log_mel(frames, channels=20, seed=0):
    return np.random.default_rng(seed).normal(0, 3, (frames, channels))


def with_value(matrix, where, value):
    matrix[where] = value
    return matrix


def collection(*matrices):
    keys = {"key": [f"u{row}" for row in range(len(matrices))]}
    return dr.from_ragged(dr.Ragged.from_rows(matrices, dtype="float32", row_attrs=keys))


def test_one_far_value_is_refused_wherever_codes_are_kept(device):
    x, codec = collection(log_mel(50), with_value(log_mel(60), (7, 3), -1e10)), dr.KaldiCodec()
    for keep in (
        lambda: x.to_zarr("s.zarr", codec=codec),
        lambda: x.persist(codec=codec),
        lambda: dr.write_kaldi(x, "s.ark", compression=1),
    ):
        with pytest.raises(ValueError, match=r"row 1 .*has -1e\+10\. .* clip\("):
            keep()
    assert not Path("s.ark").exists()
    clipped = x.clip(-20, 20)
    assert abs(clipped.to_zarr("t.zarr", codec=codec) - clipped).max().compute() < 0.2
    assert codec.encode(x).compute()[1][:3].tobytes() == b"CM "


SPOILED = {
    "above": with_value(log_mel(60), (7, 3), 1e10),
    "nearer": with_value(log_mel(60), (7, 3), -1e5),
    "on both sides": with_value(log_mel(60), (7, slice(2)), [-1e10, 1e10]),
    "of several sizes": with_value(log_mel(60), (7, slice(3)), [-1e10, -1e9, -1e8]),
    "with no wide gap": with_value(log_mel(60), (7, slice(3)), [-1e10, -1e7, -1e5]),
    "of every size": with_value(log_mel(60), (slice(None), 2), np.logspace(0, 10, 60)),
    "in most frames": with_value(log_mel(60), slice(5, None), -1e10),
    "as a channel": with_value(log_mel(60), (slice(None), 0), 1.7e9),
    "among positive values": with_value(abs(log_mel(60)), (7, 3), 1e10),
    "among equal values": with_value(np.full((60, 20), 5.0), (7, 3), -1e10),
    "among tiny values": with_value(log_mel(60) * 1e-10, (7, 3), -1),
    "in a short matrix": with_value(log_mel(4), (2, 3), -1e10),
    "in one frame": with_value(log_mel(1), (0, 3), -1e10),
    "in one channel": np.array([[1], [-1e10], [2]]),
}


@pytest.mark.parametrize("method", [1, 2, 3, 5])
@pytest.mark.parametrize("case", SPOILED)
def test_outliers_are_refused_by_every_method_that_takes_its_range_from_them(device, method, case):
    matrix = SPOILED[case]
    x = collection(matrix[:0], log_mel(9, matrix.shape[1]) * 1e6, matrix)
    with pytest.raises(ValueError, match=r"times the others in its matrix, but row 2 .* clip\("):
        x.persist(codec=dr.KaldiCodec(method))


def test_a_method_with_one_byte_for_the_whole_range_refuses_nearer_outliers(device):
    x = collection(with_value(log_mel(60), (7, 3), -3000))
    with pytest.raises(ValueError, match="over 128 times"):
        x.persist(codec=dr.KaldiCodec(5))
    assert abs(x.persist(codec=dr.KaldiCodec(3)) - x).max().compute() < 0.03


def ordinary_features(frames, seed):
    rng, mel = np.random.default_rng(seed), log_mel(frames, seed=seed)
    silent = with_value(mel.copy(), slice(frames // 10, None), FLOOR)
    jitter = rng.normal(0, 1e-6, mel.shape)
    one_hot = np.eye(20)[rng.integers(0, 20, frames)]
    sparse = np.where(rng.random(mel.shape) < 0.02, mel, 0)
    yield from (mel, mel * 1e-20, mel * 1e20, mel + 1e4, silent, np.full_like(mel, FLOOR), mel * 0)
    for cepstra in (scipy.fft.dct(own, norm="ortho") for own in (silent, mel * 0 + FLOOR + jitter)):
        yield from (cepstra, cepstra * 7)
    yield from (one_hot, one_hot * 1e6, one_hot + 1e-10, sparse, sparse * 1e6, abs(sparse))
    yield from (
        scipy.special.softmax(mel * 10, axis=1),
        scipy.special.log_softmax(mel * 10, axis=1),
    )
    yield with_value(mel.copy(), (slice(None), 0), rng.uniform(60, 400, frames))  # pitch


@pytest.mark.parametrize("method", [1, 2, 3, 5])
def test_ordinary_features_are_never_refused(device, method):
    sizes = [(frames, seed) for frames in (1, 2, 5, 9, 200) for seed in range(8)]
    x = collection(*(matrix for size in sizes for matrix in ordinary_features(*size)))
    codec = dr.KaldiCodec(method)
    assert x.persist(codec=codec).compute().equals(codec.decode(codec.encode(x.compute())))


def test_values_that_lie_near_zero_by_chance_are_no_sign_of_outliers(device):
    values = np.random.default_rng(0).normal(0, 1e6, 300_000)
    x = dr.from_ragged(dr.Ragged(values, np.arange(0, len(values) + 1, 3)))
    assert len(x.persist(codec=dr.KaldiCodec(5)).compute()) == 100_000


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
def test_large_numbers_that_float32_cannot_tell_apart_are_refused(device, dtype):
    rows = [[5, 6], [0, 2**30, 2**30 + 1], [2**30] * 2, [1_700_000_000, 1_700_000_010]]
    x = dr.from_ragged(dr.Ragged.from_nested(rows, dtype=dtype))
    with pytest.raises(ValueError, match=r"row 3 has 1700000010\. Subtract an offset"):
        x.to_zarr("s.zarr", codec=dr.KaldiCodec())
    assert len(x[:3].to_zarr("s.zarr", codec=dr.KaldiCodec())) == 3


def test_the_quiet_stretches_of_a_waveform_are_no_sign_of_outliers(device):
    wave = np.random.default_rng(0).normal(size=4000) * np.geomspace(10, 8000, 4000)
    x = collection(wave[:, None])
    assert abs(x.persist(codec=dr.KaldiCodec(5)) - x).max().compute() < np.ptp(wave) / 255
    assert dr.FixedRange.fit(wave, "int8").range == abs(wave).max()
