"""`read_audio`, against soundfile and SciPy on whole files."""

import io
import os
import pickle
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.signal

import distrag as dr

soundfile, flac = map(pytest.importorskip, ["soundfile", "distrag.formats.audio.flac"])

FORMATS = {
    "wav": {},
    "flac": {},
    "sph": {"format": "NIST"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "mp3": {},
    "ogg": {},
    "au": {},
}


def write(name, seconds=1.0, rate=16000, channels=1):
    """Write a file, and return what soundfile reads from it."""
    rng, count = np.random.default_rng(list(str(name).encode())), int(seconds * rate)
    tone = 0.3 * np.sin(np.arange(count)[:, None] * rng.uniform(0.05, 0.3, channels))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    options = FORMATS[Path(name).suffix[1:].lower()]
    soundfile.write(name, tone + rng.normal(0, 0.02, tone.shape), rate, **options)
    return soundfile.read(name, dtype="float32")[0]


def assert_rows(x, expected):
    rows = x.compute()
    assert rows.row_attrs["key"].tolist() == list(expected)
    assert x.lengths().compute().tolist() == list(map(len, expected.values()))
    for ours, theirs in zip(rows, expected.values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.fixture
def decoded(monkeypatch):
    """List the number of frames in each read, by soundfile or of a whole FLAC file."""

    def counted(*arguments, **options):
        counts.append(len(frames := read(*arguments, **options)))
        return frames

    def counted_whole(paths, spans, values):
        counts.extend(spans[:, 2].tolist())
        return decode(paths, spans, values)

    counts, read, decode = [], soundfile.SoundFile.read, flac.decode_each
    monkeypatch.setattr(flac, "decode_each", counted_whole)
    monkeypatch.setattr(soundfile.SoundFile, "read", counted)
    return counts


@pytest.mark.parametrize("npartitions", [1, 3, 9])
def test_every_format(device, npartitions):
    expected = {end: write(f"a/{end}.{end}", 0.5 + len(end)) for end in sorted(FORMATS)}
    expected["zero"] = write("a/zero.wav", 0)
    x = dr.read_audio("a", npartitions=npartitions)
    assert (x.dtype, x.metadata, x.npartitions) == (np.float32, {"rate": 16000}, npartitions)
    assert_rows(x, expected)
    assert_rows(x[::-2].to_zarr("x.zarr"), dict(list(expected.items())[::-2]))
    assert_rows(x.repartition(npartitions=4), expected)


def test_sources_and_their_keys():
    rows = {name: write(f"c [1]/{name}.WAV", 0.1) for name in ("a/2", "a/10", "b/3")}
    Path("c [1]/a/notes.txt").write_text("no audio")
    Path("c [1]/a/._2.WAV").write_text("what macOS leaves")
    by_name = {name[2:]: row for name, row in rows.items()}
    for source in "c [1]", Path("c [1]"), "c*/*/*.WAV", "c*/**", ["c [1]/a", "c [1]/b/3.WAV"]:
        assert_rows(dr.read_audio(source), by_name)
    rows["b/10"] = write("c [1]/b/10.wav", 0.1)
    assert_rows(dr.read_audio("c [1]"), rows)
    Path("c [1]/wav.scp").write_bytes(f"y\tb/3.WAV\r\n\nx  {Path.cwd()}/c [1]/a/2.WAV \n".encode())
    for source in "c [1]/wav.scp", "scp:c [1]/wav.scp":
        assert_rows(dr.read_audio(source), {"y": rows["b/3"], "x": rows["a/2"]})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("a touch ran; flac -cds a.flac |", "line 1: .*never run. Put the file's path"),
        ("a a.wav\na a.wav", "line 2: .*'a' is repeated"),
        ("a", "line 1: expected a key, a space and a path"),
        ("a b.wav", "line 1: there is no file b.wav"),
        ("a w.ark:2", "line 1: .*offset into an ark.*file of its own"),
        ("a /data/w.ark:2", "line 1: .*offset into an ark"),
        ("", "one or more audio files"),
    ],
)
def test_a_bad_script(lines, message):
    write("a.wav")
    Path("wav.scp").write_text(lines)
    with pytest.raises(ValueError, match=message):
        dr.read_audio("wav.scp")
    assert not Path("ran").exists()


def test_a_name_may_end_like_an_offset():
    expected = write("a/a.wav")
    Path("a/a.wav").rename("a/12:30")
    Path("a/wav.scp").write_text("a 12:30")
    assert_rows(dr.read_audio("a/wav.scp"), {"a": expected})


def test_mixed_rates_need_a_rate():
    rows = {str(rate): write(f"a/{rate}.flac", 0.77, rate) for rate in (8000, 16000, 44100)}
    with pytest.raises(ValueError, match=r"8000.flac has 8000 Hz .* pass rate="):
        dr.read_audio("a")
    x = dr.read_audio("a", rate=16000)
    assert x.metadata == {"rate": 16000}
    assert_rows(x, {k: scipy.signal.resample_poly(row, 16000, int(k)) for k, row in rows.items()})


def test_several_channels_need_a_channel():
    mono, stereo = write("a/mono.wav"), write("a/stereo.wav", channels=2)
    with pytest.raises(ValueError, match=r"stereo.wav has 2. Pass channel=0"):
        dr.read_audio("a")
    with pytest.raises(ValueError, match=r"channel 1, counted from 0, but .*mono.wav has 1"):
        dr.read_audio("a", channel=1)
    assert_rows(dr.read_audio("a/stereo.wav", channel=1), {"stereo": stereo[:, 1]})
    assert_rows(dr.read_audio("a", channel=0), {"mono": mono, "stereo": stereo[:, 0]})
    assert_rows(dr.read_audio("a", channel="mean"), {"mono": mono, "stereo": stereo.mean(axis=1)})


def test_two_keys_of_one_call_need_their_own_channels():
    sides = write("call.sph", channels=2)
    Path("wav.scp").write_text("call-A call.sph\ncall-B call.sph\n")
    with pytest.raises(ValueError, match="would get the same channel"):
        dr.read_audio("wav.scp", channel=0)
    Path("segments").write_text("u call-A 0 -1 A\nv call-B 0 -1 B\n")
    assert_rows(dr.read_audio("wav.scp", segments="segments"), {"u": sides[:, 0], "v": sides[:, 1]})


def test_transcripts_in_several_files():
    for name in "ab":
        write(f"{name}/{name}-1.flac", 0.1)
        Path(f"{name}/{name}.trans.txt").write_text(f"{name}-1 SAY {name}\n")
    for text in "*/*.trans.txt", ["b/b.trans.txt", "a/a.trans.txt"]:
        x = dr.with_tables(dr.read_audio("."), text=text)
        assert x.row_attrs["text"].tolist() == ["SAY a", "SAY b"]


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize(("own_rate", "rate"), [(16000, 16000), (48000, 22050), (8000, 16000)])
def test_only_the_segments_are_decoded(ending, own_rate, rate, decoded):
    whole = write(f"call.{ending}", 20, own_rate, channels=2)
    whole = scipy.signal.resample_poly(whole, rate, own_rate)
    Path("wav.scp").write_text(f"call call.{ending}\nunused /nowhere.wav\n")
    Path("segments").write_text(
        "c call 19.5 -1 B\na call 0 0.26 A\nb call 7.02 7.5\nnone call 3 3\nd call 19.9 20.3\n"
    )
    spans = {"c": (19.5, 20, 1), "a": (0, 0.26, 0), "b": (7.02, 7.5, 0), "none": (3, 3, 0)}
    expected = {
        key: whole[round(start * rate) : round(end * rate), channel]
        for key, (start, end, channel) in (spans | {"d": (19.9, 20, 0)}).items()
    }
    decoded.clear()
    x = dr.read_audio("wav.scp", segments="segments", rate=rate, channel=0)
    assert x.row_attrs["recording"].tolist() == ["call"] * 5
    rows = x.compute()
    extra = {"mp3": 1 << 14, "opus": 1 << 14, "ogg": 1 << 18}.get(ending, 0)
    assert sum(decoded) < 1.5 * own_rate + 3 * extra + (ending == "ogg") * (3 << 14)
    for ours, theirs in zip(rows, expected.values(), strict=True):
        # A lossy decoder that has sought a place has not quite the state of one that got there.
        np.testing.assert_allclose(ours, theirs, atol=2e-3 if ending == "opus" else 1e-6)


@pytest.mark.parametrize("ending", ["ogg", "opus", "mp3"])
def test_segments_do_not_depend_on_those_read_before(ending):
    whole = write(f"a.{ending}", 17.3, 8000)
    Path("segments").write_text("".join(f"u{n} a {0.7 * n} {0.7 * n + 0.4}\n" for n in range(25)))
    with dask.config.set(num_workers=1):
        together, apart = (
            dr.read_audio(f"a.{ending}", segments="segments", npartitions=count).compute()
            for count in (1, 25)
        )
    np.testing.assert_allclose(together.values, apart.values, atol=1e-6)
    spans = [whole[5600 * n : 5600 * n + 3200] for n in range(25)]
    np.testing.assert_allclose(together.to_padded(), spans, atol=2e-3 if ending == "opus" else 1e-6)


def test_segments_of_a_file_that_cannot_seek():
    soundfile.write("a.wav", write("a.wav", 2, 8000), 8000, "GSM610")
    Path("segments").write_text("u a 1 1.5\nv a 0.5 1.25\n")
    whole = soundfile.read("a.wav", 16000, dtype="float32")[0]
    with dask.config.set(num_workers=1):
        x = dr.read_audio("a.wav", segments="segments")
        assert_rows(x, {"u": whole[8000:12000], "v": whole[4000:10000]})


@pytest.mark.parametrize("ending", ["opus", "mp3", "flac"])
def test_streams_that_were_joined_are_refused(ending):
    for name in "ab":
        write(f"{name}.{ending}", 3)
    Path(f"c.{ending}").write_bytes(b"".join(Path(f"{n}.{ending}").read_bytes() for n in "ab"))
    with pytest.raises(dr.AudioFileError, match="several streams"):
        dr.read_audio(f"c.{ending}").compute()


def test_cut_segments_decodes_only_the_segments_too(decoded):
    whole = write("long.flac", 30)
    Path("segments").write_text("a long 2 3\nb long 1.5 2.25\n")
    x = dr.read_audio("long.flac").with_row_attrs(room=[7]).with_metadata(corpus="c")
    decoded.clear()
    cut = dr.cut_segments(x, "segments")
    assert_rows(cut, {"a": whole[32000:48000], "b": whole[24000:36000]})
    assert sum(decoded) == 28000
    assert cut.compute().equals(dr.cut_segments(x * 1, "segments").compute())
    assert (cut.row_attrs["room"].tolist(), cut.metadata) == ([7, 7], x.metadata)
    Path("segments").write_text("a long 2 3 B\n")
    with pytest.raises(ValueError, match="line 1: channel 1 was not read"):
        dr.cut_segments(x, "segments")


def test_lengths_keys_and_some_rows_need_no_other_file(decoded):
    for number in range(6):
        write(f"a/{number}.flac", 1)
    decoded.clear()
    x = dr.read_audio("a", npartitions=2)
    assert dr.speech.fbank(x).lengths().compute().tolist() == [98] * 6
    assert not decoded
    assert x.select(["4", "1"]).compute().lengths().tolist() == decoded == [16000] * 2


@pytest.mark.parametrize("ending", FORMATS)
def test_a_file_that_is_cut_short(ending):
    good, path = write("a/good.wav"), Path(f"a/bad.{ending}").absolute()
    write(path, 6)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(dr.AudioFileError, match=f"bad.{ending}: ") as caught:
        dr.read_audio("a").compute()
    assert pickle.loads(pickle.dumps(caught.value)).path == str(path)
    errors = []
    assert_rows(dr.read_audio("a", on_error=errors.append), {"good": good})
    assert [error.path for error in errors] == [str(path)]


@pytest.mark.parametrize("ending", ["flac", "opus", "mp3"])
def test_damage_inside_a_segment(ending):
    write(path := Path(f"a.{ending}"), 9)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 500] = bytes(500)
    path.write_bytes(content)
    Path("segments").write_text("u a 2 7\n")
    with pytest.raises(dr.AudioFileError, match=f"a.{ending}: "):
        dr.read_audio(path, segments="segments").compute()


def flac_frames(samples, sizes):
    """Return the header and the frames of a FLAC file without an MD5, which packs nothing."""

    def sealed(data, bits, polynomial):
        crc = 0
        for bit in np.unpackbits(np.frombuffer(data, np.uint8)).tolist():
            crc = (crc << 1 ^ (crc >> bits - 1 ^ bit) * polynomial) % 2**bits
        return data + crc.to_bytes(bits // 8)

    varies, frames, start = min(sizes) < max(sizes), [], 0
    for number, size in enumerate(sizes):
        head = bytes([0xFF, 0xF8 + varies, 0x7D, 0x08]) + chr(start if varies else number).encode()
        head = sealed(head + (size - 1).to_bytes(2) + (1000).to_bytes(2), 8, 0x07)
        body = samples[start : (start := start + size)].astype(">i2").tobytes()
        frames.append(sealed(head + b"\2" + body, 16, 0x8005))
    info = min(sizes).to_bytes(2) + max(sizes).to_bytes(2) + bytes(6)
    return b"fLaC\x80\0\0\x22" + info + (1000 << 44 | 15 << 36 | start).to_bytes(8) + bytes(
        16
    ), frames


@pytest.mark.parametrize("sizes", [[100] * 200, [80, 120] * 100], ids=["fixed", "varying"])
def test_flac_frames_must_be_consecutive(sizes, monkeypatch):
    monkeypatch.setattr("distrag.formats.audio.flac._WINDOW_BYTES", 10_000)
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, 20_000)
    samples[520:526] = np.frombuffer(flac_frames(samples, sizes)[1][1][:12], ">i2")  # no header
    head, frames = flac_frames(samples, sizes)
    Path("segments").write_text("u a 14.5 15.5\n")
    Path("a.flac").write_bytes(head + b"".join(frames))
    assert_rows(dr.read_audio("a.flac"), {"a": samples / 2**15})
    assert_rows(dr.read_audio("a.flac", segments="segments"), {"u": samples[14500:15500] / 2**15})
    for numbers in [151], [150, 150, 151], [151, 150]:
        middle = [frames[number] for number in numbers]
        Path("a.flac").write_bytes(b"".join([head, *frames[:150], *middle, *frames[152:]]))
        for options in {}, {"segments": "segments"}, {"on_error": print}:
            with pytest.raises(ValueError, match=r"a.flac: it is .*damaged"):
                dr.read_audio("a.flac", **options).compute()


@pytest.mark.parametrize("start", range(0, 30, 2))
def test_no_segment_comes_from_the_second_of_two_joined_flac_files(start):
    streams = [io.BytesIO(), io.BytesIO()]
    for seed, stream in enumerate(streams):
        noise = np.random.default_rng(seed).normal(0, 0.1, 30 * 8000)
        soundfile.write(stream, noise, 8000, format="FLAC")
    Path("a.flac").write_bytes(b"".join(stream.getvalue() for stream in streams))
    Path("segments").write_text(f"u a {start} {start + 1}\n")
    with pytest.raises(dr.AudioFileError, match=r"several streams|a seek failed"):
        dr.read_audio("a.flac", segments="segments").compute()


def test_short_flac_files_are_decoded_once_and_must_not_change(decoded):
    expected = {str(number): write(f"a/{number}.flac", 0.1 + number / 10) for number in range(5)}
    decoded.clear()
    assert_rows(x := dr.read_audio("a"), expected)
    assert sorted(decoded) == list(map(len, expected.values()))
    os.utime("a/3.flac", (0, 0))
    with pytest.raises(OSError, match=r"3\.flac has changed"):
        x.compute()


def test_flac_that_was_cut_and_kept_its_header():
    head, frames = flac_frames(np.arange(1000), [100] * 10)
    Path("a.flac").write_bytes(b"".join([head, *frames[2:5]]))
    Path("segments").write_text("u a 0.22 0.28\n")  # Its frames' numbers would place this wrongly.
    for options in {}, {"segments": "segments"}, {"segments": "segments", "rate": 2000}:
        with pytest.raises(dr.AudioFileError, match=r"old length.*ffmpeg -i FILE new\.flac"):
            dr.read_audio("a.flac", **options).compute()


def test_a_tag_before_flac_may_look_like_a_frame():
    samples = np.arange(1000)
    head, frames = flac_frames(samples, [100] * 10)
    tag = b"ID3\3\0\0\0\0\0\x20" + frames[5][:0x20]
    Path("a.flac").write_bytes(b"".join([tag, head, *frames]))
    assert_rows(dr.read_audio("a.flac"), {"a": samples / 2**15})


def test_files_that_are_no_audio_are_listed_with_their_segments():
    good = write("a/good.wav")
    Path("a/empty.flac").touch()
    Path("a/phone.m4a").write_bytes(b"\0\0\0 ftypM4A " * 9)
    Path("a/wsj.sph").write_bytes(
        b"NIST_1A\n   1024\nsample_coding -s26 pcm,embedded-shorten-v2.00"
    )
    with pytest.raises(dr.AudioFileError, match=r"(?s)empty.flac: it is empty.*3 of 4.*on_error="):
        dr.read_audio("a")
    Path("segments").write_text("x wsj 0 1\ny good 0 0.5\nz phone 0 1\nw gone 0 1\n")
    errors = []
    x = dr.read_audio(["a", "gone.wav"], segments="segments", on_error=errors.append)
    assert_rows(x, {"y": good[:8000]})
    for error, advice in zip(errors, ["sph2pipe", "ffmpeg", "No such file"], strict=True):
        assert advice in str(error)


def test_headers_as_programs_leave_them_in_a_pipe():
    expected, content = write("a.wav"), bytearray(Path("a.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    Path("a.wav").write_bytes(content)
    assert_rows(dr.read_audio("a.wav"), {"a": expected})
    write("a.flac")
    content = bytearray(Path("a.flac").read_bytes())
    content[22:26] = bytes(4)
    for tag in b"", b"ID3\3\0\0\0\0\1\0" + bytes(128):
        Path("a.flac").write_bytes(tag + content)
        with pytest.raises(dr.AudioFileError, match="gives no length"):
            dr.read_audio("a.flac")


def test_flac_of_32_bits_is_not_called_damaged():
    write("a.flac")
    content = bytearray(Path("a.flac").read_bytes())
    content[20:22] = (int.from_bytes(content[20:22]) | 31 << 4).to_bytes(2)
    Path("a.flac").write_bytes(content)
    with pytest.raises(dr.AudioFileError, match="If it is sound, convert it"):
        dr.read_audio("a.flac")


@pytest.mark.parametrize("starts_loud", [False, True])
def test_an_mp3_without_its_length_is_whole_or_refused(starts_loud):
    """Its length is then estimated from the size of its first frame."""
    parts = [np.random.default_rng(0).normal(0, 0.2, 32000), np.zeros(64000)]
    samples = np.concatenate(parts if starts_loud else parts[::-1])
    soundfile.write("a.mp3", samples, 16000, bitrate_mode="VARIABLE", compression_level=0)
    content = Path("a.mp3").read_bytes()
    Path("a.mp3").write_bytes(content[content.index(content[:2], content.index(b"LAME")) :])
    if starts_loud:
        with pytest.raises(dr.AudioFileError, match="variable bit rate and no length"):
            dr.read_audio("a.mp3")
    else:
        assert soundfile.info("a.mp3").frames > 2 * len(samples)
        assert len(samples) <= len(dr.read_audio("a.mp3")[0].compute()) < len(samples) + 3000


def test_a_file_that_changes_is_an_error():
    write("a.wav")
    x = dr.read_audio("a.wav")
    write("a.wav", 2)
    with pytest.raises(OSError, match=r"a.wav has changed since it was opened"):
        x.compute()


def test_a_write_resumes(written):
    for number in range(4):
        write(f"a/{number}.wav", 0.1)
    for _ in range(2):
        dr.speech.fbank(dr.read_audio("a", npartitions=2)).to_zarr("x.zarr", resume=True)
    assert sorted(written) == [0, 1]


def test_a_folder_with_broken_links_and_a_tagged_file_is_read_whole():
    for folder in "corpus/a", "corpus/lost+found":
        Path(folder).mkdir(parents=True)
        soundfile.write(f"{folder}/x.flac", np.sin(np.arange(9000)) / 2, 8000)
    with Path("corpus/a/x.flac").open("ab") as file:
        file.write(b"TAG".ljust(128, b" "))
    Path("corpus/notes").symlink_to("notes")
    errors = []
    assert dr.read_audio("corpus", on_error=errors.append).compute().lengths().tolist() == [9000]
    assert not errors
