"""Kaldi data directories, in and out, and dense rows in an archive."""

from pathlib import Path

import numpy as np
import pytest

import distrag as dr

soundfile, kio = map(pytest.importorskip, ["soundfile", "kaldi_native_io"])

FILES = {
    "wav.scp": "r1 r1.wav\nr2 r2.flac\n",
    "segments": "a-1 r2 0 0.5\na-2 r1 0.25 1\nb-1 r1 0 0.25\n",
    "text": "a-1 zwölf  Uhr\na-2\nb-1 # one\nunused words\n",
    "utt2spk": "a-1 a\na-2 a\nb-1 b\n",
    "spk2utt": "a a-1 a-2\nb b-1\n",
    "spk2gender": "a f\nb m\n",
    "utt2lang": "a-1 de\na-2 de\nb-1 en\n",
    "utt2spk.bak": "old\n",
}


@pytest.fixture
def waves():
    """Write the directory ``in``, and return its utterances."""
    Path("in").mkdir()
    one, two = np.random.default_rng(0).integers(-9999, 9999, (2, 8000), np.int16)
    soundfile.write("in/r1.wav", one, 8000)
    soundfile.write("in/r2.flac", two, 8000)
    for name, text in FILES.items():
        Path("in", name).write_text(text, encoding="utf-8")
    return [two[:4000], one[2000:], one[:2000]]


def attrs_of(table):
    return {name: attr.tolist() for name, attr in table.row_attrs.items()}


def text_of(name):
    return Path("out", name).read_text(encoding="utf-8")


def test_a_directory_of_audio(waves):
    t = dr.read_kaldi_dir("in")
    assert (t.columns, t.metadata) == (["audio"], {"rate": 8000})
    assert (t["audio"].compute() * 32768).tolist() == [wave.tolist() for wave in waves]
    assert attrs_of(t) == {
        "key": ["a-1", "a-2", "b-1"],
        "text": ["zwölf  Uhr", "", "# one"],
        "speaker": ["a", "a", "b"],
        "gender": ["f", "f", "m"],
        "lang": ["de", "de", "en"],
        "duration": [0.5, 0.75, 0.25],
        "recording": ["r2", "r1", "r1"],
        "start": [0, 0.25, 0],
        "end": [0.5, 1, 0.25],
    }
    Path("in/utt2spk").unlink()
    assert attrs_of(dr.read_kaldi_dir("in", rate=16000)) == attrs_of(t)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("compression", [None, 1])
def test_features_are_written_sorted_and_come_back(waves, device, is_lazy, compression):
    t = dr.read_kaldi_dir("in")
    t = t.assign(feats=dr.speech.mfcc(t["audio"])).drop("audio")
    feats = t["feats"].compute()
    dr.write_kaldi_dir(t[::-1] if is_lazy else t[::-1].compute(), "out", compression=compression)
    for name in "utt2spk", "spk2utt", "spk2gender", "utt2lang":
        assert text_of(name) == FILES[name]
    assert text_of("text") == "a-1 zwölf Uhr\na-2\nb-1 # one\n"
    assert text_of("segments") == "a-1 r2 0.0 0.5\na-2 r1 0.25 1.0\nb-1 r1 0.0 0.25\n"
    assert text_of("utt2num_frames") == "a-1 48\na-2 73\nb-1 23\n"
    with kio.SequentialFloatMatrixReader("scp:out/feats.scp") as reader:
        theirs = np.concatenate([matrix.copy() for _, matrix in reader])
    np.testing.assert_allclose(theirs, feats.values, atol=0.5 if compression else 1e-3)
    back = dr.read_kaldi_dir("out")
    assert (back.columns, back.metadata) == (["feats"], {"frame_shift": 0.01})
    assert attrs_of(back) == attrs_of(t) | {"text": ["zwölf Uhr", "", "# one"]}
    np.testing.assert_array_equal(back["feats"].compute().values, theirs)


def test_a_source_runs_once_and_cut_rows_get_their_own_durations():
    loads = []

    def load(length):
        loads.append(length)
        return np.ones((length, 2), "float32")

    attrs = {"key": ["a", "b"], "duration": [0.52, 9.0]}
    feats = dr.from_map(load, [50, 900], row_attrs=attrs).with_metadata(frame_shift=0.01)
    dr.write_kaldi_dir(dr.table({"feats": feats[:, :60]}), "out")
    assert (text_of("utt2dur"), loads.count(900)) == ("a 0.52\nb 0.6\n", 1)


def test_audio_is_written_as_16_bits(waves):
    t = dr.read_kaldi_dir("in").with_row_attrs(speaker=None, gender=None, key=["é", "../b", "Z"])
    dr.write_kaldi_dir(t.assign(feats=dr.speech.mfcc(t["audio"])), "out")
    assert text_of("utt2spk") == "../b ../b\nZ Z\né é\n"
    assert text_of("utt2dur") == "../b 0.75\nZ 0.25\né 0.5\n"
    assert not Path("out/segments").exists()
    with kio.RandomAccessWaveReader("scp:out/wav.scp") as reader:
        assert reader["Z"].data.numpy()[0].tolist() == waves[2].tolist()
    back = dr.read_kaldi_dir("out", column="audio").select(t.row_attrs["key"])
    assert back["audio"].compute().tolist() == t["audio"].compute().tolist()
    assert dr.read_kaldi_dir("out").columns == ["feats"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("text", "a-1 x\n", r"in/text for each of 3 keys, but it lacks 2, such as 'a-2'"),
        ("utt2spk", "a-1,a\na-2,a\nb-1,b\n", "a key and a space"),
        ("utt2spk", "a-1 a\na-2 b\nb-1 b\n", "give 'a-2' the speakers 'b' and 'a'"),
        ("utt2spk", "a-1 a\na-2\nb-1 b\n", "line 2: expected one word"),
        ("spk2gender", "a f\na m\nb m\n", "line 2: expected each key once"),
        ("segments", "a-1 r3 0 1\n", "line 1: there is no recording 'r3'"),
        ("segments", "a-1 r1 0 1\na-1 r2 0 1\n", "line 2: expected each key once"),
    ],
)
def test_files_that_disagree(waves, name, text, message):
    Path("in", name).write_text(text)
    with pytest.raises((KeyError, ValueError), match=message):
        dr.read_kaldi_dir("in")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.with_row_attrs(key=["3", "2", "1"]), "Begin each key with its speaker"),
        (lambda t: t.with_row_attrs(key=["a", "a", "b"]), "'a' repeats"),
        (lambda t: t.with_row_attrs(speaker=["a", "a", "b c"]), "no space, got 'b c'"),
        (lambda t: t.with_row_attrs(gender=["f", "m", "m"]), "one gender for each speaker"),
        (lambda t: t.with_row_attrs(**{"../x": [1, 2, 3]}), "Rename it"),
        (lambda t: t.assign(more=t["audio"]), r"got \['more'\]"),
        (lambda t: t.assign(audio=t["audio"] * 32768), "from -1 to 1"),
        (lambda t: t["audio"], "Expected a table"),
    ],
)
def test_what_kaldi_would_refuse_is_not_written(waves, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dr.write_kaldi_dir(change(dr.read_kaldi_dir("in")), "out")
    assert [path.name for path in Path().iterdir()] == ["in"]


def test_a_directory_is_not_replaced(waves):
    with pytest.raises(FileExistsError, match="exists already"):
        dr.write_kaldi_dir(dr.read_kaldi_dir("in"), "in")


def test_a_real_directory(real_data):
    folder = real_data / "audio" / "kaldi-dir"
    t = dr.read_kaldi_dir(folder)
    assert t["feats"].lengths().compute().tolist() == [1987, 693, 969]
    dr.write_kaldi_dir(t, "out", compression=1)
    for name in (
        "text",
        "utt2spk",
        "spk2utt",
        "spk2gender",
        "utt2dur",
        "utt2num_frames",
        "frame_shift",
    ):
        assert text_of(name) == (folder / name).read_text()
    assert dr.read_kaldi_dir("out")["feats"].compute().equals(t["feats"].compute())
    with pytest.raises(ValueError, match=r"wav.scp, line 1: .*never run"):
        dr.read_kaldi_dir(folder, column="audio")


def test_dense_rows_become_vectors_or_matrices(device):
    values = np.arange(24, dtype="float32").reshape(3, 4, 2)
    for dense, reader in (values[..., 0], "Vector"), (values, "Matrix"):
        t = dr.table({"ivector": dense}).with_row_attrs(key=list("abc"))
        for rows in t.to(device), dr.from_table(t, npartitions=2)["ivector"]:
            dr.write_kaldi(rows, "x.ark")
            with getattr(kio, f"SequentialFloat{reader}Reader")("ark:x.ark") as records:
                found = {key: row.tolist() for key, row in records}
            assert found == dict(zip("abc", dense.tolist(), strict=True))
    with pytest.raises(TypeError, match="Give an array its keys"):
        dr.write_kaldi(values, "x.ark")
