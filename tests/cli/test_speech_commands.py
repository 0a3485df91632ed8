"""``distrag convert`` on audio and Kaldi data directories."""

from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from distrag.cli import main

soundfile = pytest.importorskip("soundfile")


@pytest.fixture(autouse=True)
def _corpus():
    Path("train").mkdir()
    for seed, name in enumerate("ab"):
        samples = np.random.default_rng(seed).normal(0, 0.1, (8000, 2))
        soundfile.write(f"train/{name}.flac", samples, 8000)
    files = {
        "wav.scp": "a a.flac\nb b.flac",
        "segments": "u a 0 0.5 A\nv b 0.2 1 B",
        "text": "u x\nv y",
    }
    for name, text in files.items():
        Path("train", name).write_text(text)


def convert(line):
    return main(["convert", *line.split()])


def test_a_data_directory_becomes_a_store_of_features_and_back(device):
    assert convert("train train.zarr --features fbank:40 --codec kaldi --rate 16000") == 0
    t = dr.from_zarr("train.zarr")
    assert (t.columns, t.metadata) == (["feats"], {"audio_rate": 16000, "frame_shift": 0.01})
    assert t.row_attrs["text"].tolist() == ["x", "y"]
    expected = dr.speech.fbank(dr.read_kaldi_dir("train", rate=16000)["audio"], 40).compute()
    np.testing.assert_allclose(t["feats"].compute().values, expected.values, atol=0.1)
    assert convert("train.zarr out --to kaldi-dir --codec kaldi") == 0
    assert convert("out again.zarr --codec kaldi") == 0
    assert dr.from_zarr("again.zarr")["feats"].compute().tolist() == t["feats"].compute().tolist()
    assert convert("out x.ark") == 0
    assert dr.read_kaldi("x.ark").shape == (2, None, 40)


@pytest.mark.parametrize(
    ("arguments", "keys", "shape"),
    [
        ("train/a.flac train/b.flac --channel mean", "ab", (2, None)),
        ("train --from audio --channel 1 --features mfcc", "ab", (2, None, 13)),
        ("train/wav.scp --segments train/segments --features mfcc:30", "uv", (2, None, 30)),
    ],
)
def test_audio(arguments, keys, shape):
    sources, _, options = arguments.partition(" --")
    assert convert(f"{sources} x.zarr --{options}") == 0
    x = dr.from_zarr("x.zarr")
    assert (x.row_attrs["key"].tolist(), x.shape) == (list(keys), shape)


def test_errors_name_the_flags(capsys):
    Path("train/wav.scp").unlink()
    assert convert("train x.zarr") == 1
    assert "--channel" in capsys.readouterr().err
    Path("train/c.wav").touch()
    assert convert("train x.zarr --channel 0") == 1
    assert "--skip-damaged" in capsys.readouterr().err
    assert convert("train x.zarr --channel 0 --skip-damaged") == 0
    assert "c.wav: it is empty" in capsys.readouterr().err
    assert convert("x.zarr y.zarr --rate 100") == 1
    assert "--rate does not apply" in capsys.readouterr().err
