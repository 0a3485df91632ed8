"""Filterbanks, MFCCs and deltas, against kaldi-native-fbank."""

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.device import to_host

knf = pytest.importorskip("kaldi_native_fbank")

LENGTHS = [4000, 0, 399, 400, 1, 559, 560, 90, 16001, 0]
FRAME_OPTIONS = {"window": "window_type", "preemphasis": "preemph_coeff"}


def kaldi(kind, wave, rate, bins=None, **given):
    """Return what Kaldi gives for floats from -1 to 1, under distrag's names for the options."""
    options = knf.FbankOptions() if kind == "fbank" else knf.MfccOptions()
    frame, mel = options.frame_opts, options.mel_opts
    frame.samp_freq, frame.dither, mel.num_bins = rate, 0, bins or {"fbank": 80, "mfcc": 23}[kind]
    for name, value in given.items():
        if name in ("frame_length", "frame_shift"):
            setattr(frame, f"{name}_ms", 1000 * value)
        else:
            name = (FRAME_OPTIONS | {"ceps": "num_ceps", "lifter": "cepstral_lifter"}).get(
                name, name
            )
            setattr(next(own for own in (frame, mel, options) if hasattr(own, name)), name, value)
    computer = (knf.OnlineFbank if kind == "fbank" else knf.OnlineMfcc)(options)
    computer.accept_waveform(rate, wave * 32768)
    computer.input_finished()
    return np.array([computer.get_frame(at) for at in range(computer.num_frames_ready)])


def noise(lengths=LENGTHS, rate=16000):
    rng = np.random.default_rng(0)
    rows = [(rng.normal(0.02, 0.1, n)).astype("float32") for n in lengths]
    keys = {"key": [f"u{n}" for n in range(len(rows))]}
    return dr.Ragged.from_rows(rows, row_attrs=keys).with_metadata(rate=rate, corpus="noise")


def in_memory(rows):
    return dask.compute(rows)[0].to("cpu")


def assert_kaldis(kind, feats, waves, tolerance=2e-3, **options):
    for ours, wave in zip(feats, waves, strict=True):
        theirs = kaldi(kind, wave, waves.metadata["rate"], **options)
        assert len(ours) == len(theirs)
        np.testing.assert_allclose(ours, theirs.reshape(ours.shape), atol=tolerance)


@pytest.mark.parametrize(("kind", "channels"), [("fbank", 80), ("mfcc", 13)])
def test_the_defaults(form, kind, channels):
    waves = noise()
    feats = getattr(dr.speech, kind)(form(waves))
    assert feats.metadata == {"corpus": "noise", "audio_rate": 16000, "frame_shift": 0.01}
    assert (feats.dtype, feats.shape[2]) == (np.float32, channels)
    assert feats.row_attrs["key"].tolist() == waves.row_attrs["key"].tolist()
    assert dask.compute(feats.lengths())[0].tolist() == [23, 0, 0, 1, 0, 1, 2, 0, 98, 0]
    assert_kaldis(kind, in_memory(feats), waves)


@pytest.mark.parametrize("kind", ["fbank", "mfcc"])
@pytest.mark.parametrize(
    ("rate", "options"),
    [
        (8000, {"bins": 40, "low_freq": 64, "high_freq": -200}),
        (22050, {"use_energy": True, "energy_floor": 6e9}),
        (44100, {"use_energy": False, "high_freq": 7600, "window": "hamming"}),
        (16000, {"snip_edges": False}),
        (11025, {"snip_edges": False, "bins": 23, "frame_shift": 0.0125, "frame_length": 0.05}),
        (16000, {"frame_length": 0.032, "frame_shift": 0.04, "window": "hanning"}),
        (16000, {"remove_dc_offset": False, "preemphasis": 0, "window": "rectangular"}),
        (16000, {"window": "blackman", "preemphasis": 1.0, "bins": 13}),
    ],
)
def test_kaldis_options(device, kind, rate, options):
    waves = noise(rate=rate)
    feats = getattr(dr.speech, kind)(waves.to(device), **options)
    assert feats.device == device
    assert feats.metadata["frame_shift"] == int(rate * options.get("frame_shift", 0.01)) / rate
    assert_kaldis(kind, feats.to("cpu"), waves, 1e-2, **options)


def test_more_cepstra_without_liftering(device):
    options, waves = {"bins": 40, "ceps": 40, "lifter": 0}, noise()
    assert_kaldis("mfcc", dr.speech.mfcc(waves.to(device), **options).to("cpu"), waves, **options)


def test_many_blocks(device, set_working_bytes):
    set_working_bytes(100 * 2048)
    waves = noise([300_000, 5, 123_456])
    assert_kaldis("fbank", dr.speech.fbank(waves.to(device)).to("cpu"), waves, 1e-2)


@pytest.mark.parametrize("folder", ["digits", "read", "containers"])
def test_real_speech(device, real_data, folder):
    soundfile = pytest.importorskip("soundfile")
    paths = [path for path in sorted((real_data / "audio" / folder).iterdir()) if path.suffix]
    for rate in {soundfile.info(path).samplerate for path in paths}:
        own = [path for path in paths if soundfile.info(path).samplerate == rate]
        waves = dr.read_audio(own, channel=0)
        kinds = dr.speech.fbank(waves).compute(), dr.speech.mfcc(waves).compute()
        for wave, fbank, mfcc in zip(waves.compute(), *kinds, strict=True):
            theirs = kaldi("fbank", wave, rate)
            # Both sides' float32 transforms round by a share of a frame's peak. At this depth, that
            # reaches a few thousandths, and far below it a bin is only noise.
            is_strong = theirs > theirs.max(axis=1, keepdims=True) - 15
            np.testing.assert_allclose(fbank[is_strong], theirs[is_strong], atol=5e-3)
            np.testing.assert_allclose(mfcc, kaldi("mfcc", wave, rate), atol=0.05)


def test_int16_is_on_kaldis_scale_and_floats_must_not_be(device):
    waves = (noise() * 32768).astype("int16").to(device)
    assert dr.speech.fbank(waves).equals(dr.speech.fbank(waves / 32768))
    with pytest.raises(ValueError, match=r"row 0 goes far beyond.*divide them by 32768"):
        dr.speech.fbank(waves.astype("float32"))


def test_a_nan_spoils_only_its_frames_and_silence_is_finite(device):
    samples = np.zeros(1600, "float32")
    samples[500] = np.nan
    waves = dr.Ragged.from_rows([samples]).to(device)
    feats = to_host(dr.speech.fbank(waves, rate=16000, use_energy=True).values)
    assert np.isnan(feats[1:4]).all()
    np.testing.assert_allclose(feats[[0, 4, 5, 6, 7]], -15.942385, rtol=1e-6)


def test_dither_follows_from_the_seed_and_the_row(form):
    waves = noise() / 3000
    expected = dr.speech.fbank(waves, dither=1, seed=3).values
    assert abs(expected - dr.speech.fbank(waves, dither=1, seed=4).values).mean() > 0.3
    feats = in_memory(dr.speech.fbank(form(waves[::-1]), dither=1, seed=3))
    np.testing.assert_allclose(feats[::-1].values, expected, atol=5e-3)


def test_dither_is_white_and_has_its_deviation(device):
    silence = dr.Ragged.from_rows([np.zeros(320_000, "int16")]).with_metadata(rate=16000).to(device)
    ours = to_host(dr.speech.fbank(silence, 23, dither=2, use_energy=True).values)
    wave = np.random.default_rng(0).normal(0, 2 / 32768, 320_000)
    theirs = kaldi("fbank", wave, 16000, 23, use_energy=True)
    np.testing.assert_allclose(ours.mean(axis=0), theirs.mean(axis=0), atol=0.1)
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), rtol=0.15)


@pytest.mark.parametrize(("order", "window"), [(2, 2), (1, 3), (3, 1), (0, 2)])
def test_deltas(form, order, window):
    rng = np.random.default_rng(0)
    rows = [rng.standard_normal((n, 5), "float32") for n in (30, 0, 1, 2, 9)]
    feats = form(dr.Ragged.from_rows(rows).with_metadata(frame_shift=0.01))
    result = in_memory(dr.speech.deltas(feats, order=order, window=window))
    assert result.metadata == {"frame_shift": 0.01}
    assert result.shape == (5, None, 5 * (order + 1))
    options = knf.DeltaOptions()
    options.order, options.window = order, window
    for ours, row in zip(result, rows, strict=True):
        if len(row):
            np.testing.assert_allclose(ours, knf.compute_deltas(options, row), atol=1e-6)


def test_deltas_keep_float64_and_the_frames_themselves(device):
    rows = dr.Ragged.from_rows([[1e-300, np.nan, 3.0]]).to(device)
    result = to_host(dr.speech.deltas(rows, order=1, window=1).values)
    np.testing.assert_array_equal(result, [[1e-300, np.nan], [np.nan, 1.5], [3.0, np.nan]])


def test_lengths_need_no_samples(read):
    feats = dr.speech.deltas(dr.speech.mfcc(dr.from_ragged(noise()).to_zarr("x.zarr")))
    assert not read(feats.lengths().compute)["values"]


def test_subsampling_corrects_the_timing(form):
    waves = form(noise())
    feats = dr.speech.fbank(waves)
    assert feats[:, ::2].metadata["frame_shift"] == 0.02
    assert feats[:, : feats.lengths() : 3].metadata["frame_shift"] == 0.03
    assert feats.splice(1, 1, step=4).metadata["frame_shift"] == 0.04
    assert feats[::2, 1:, ::2].metadata["frame_shift"] == 0.01
    assert waves[:, ::2].metadata["rate"] == 8000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: dr.speech.fbank(w.with_metadata(rate=None)), "Expected rate="),
        (lambda w: dr.speech.fbank(w, rate=8000), "own rate, 16000"),
        (lambda w: dr.speech.fbank(w, frame_shift=10), "frame_shift in seconds"),
        (lambda w: dr.speech.fbank(w, 200), "fewer bins"),
        (lambda w: dr.speech.fbank(w, high_freq=9000), "<= 8000 Hz"),
        (lambda w: dr.speech.fbank(w, dither=-1), "dither from 0"),
        (lambda w: dr.speech.fbank(w, num_mel_bins=40), "got num_mel_bins"),
        (lambda w: dr.speech.mfcc(w, ceps=40), "Raise bins"),
        (lambda w: dr.speech.fbank(w[..., None]), "one channel"),
        (lambda w: dr.speech.fbank(w.astype("int32")), "floats or int16, got int32. Scale"),
        (lambda w: dr.speech.fbank(dr.table({"audio": w})), "Pick one of its columns"),
        (lambda w: dr.speech.deltas(w.values), "Ragged.from_rows"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(noise())


def test_features_of_two_sample_rates_are_not_compared(form):
    wide, narrow = (dr.speech.mfcc(form(noise([4000], rate))) for rate in (16000, 8000))
    for call in dr.dtw.cdist, dr.dtw.search, lambda x, y: dr.dtw.matches(x, y, k=1):
        with pytest.raises(ValueError, match=r"16000 Hz and 8000 Hz.*rate=8000"):
            call(wide, narrow)
