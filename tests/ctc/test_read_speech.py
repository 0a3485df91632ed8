"""Word times of real speech, from a real model."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.signal

import distrag as dr

MODEL, RATE, HOP = "facebook/wav2vec2-base-960h", 16_000, 320


def test_words_are_in_order_and_inside_the_speech(real_data):
    soundfile, torch, transformers = map(
        pytest.importorskip, ("soundfile", "torch", "transformers")
    )
    processor = transformers.Wav2Vec2Processor.from_pretrained(MODEL)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(MODEL).eval()
    folder, texts, rows, speech = real_data / "audio" / "read", {}, [], {}
    for key, text in (line.split(None, 1) for line in (folder / "text").read_text().splitlines()):
        samples, rate = soundfile.read(next(folder.glob(f"{key}.*")))
        samples = scipy.signal.resample_poly(samples, RATE, rate)
        loud = np.flatnonzero(abs(samples) > 0.05 * abs(samples).max())
        # A second of faint noise on each side gives a wrong alignment somewhere to go.
        noise = 1e-4 * np.random.default_rng(0).standard_normal(RATE)
        inputs = processor(np.r_[noise, samples, noise], sampling_rate=RATE, return_tensors="pt")
        with torch.no_grad():
            rows.append(model(**inputs).logits[0].log_softmax(dim=1).numpy())
        texts[key], speech[key] = re.findall(r"[A-Z']+", text.upper()), 1 + loud[[0, -1]] / RATE

    log_probs = dr.Ragged.from_rows(rows, row_attrs={"key": list(texts)})
    tokens = dr.Ragged.from_rows(
        [processor.tokenizer(" ".join(t)).input_ids for t in texts.values()]
    )
    found = dr.ctc.align(log_probs, tokens)
    options = {"frame_shift": HOP / RATE, "scores": dr.ctc.span_scores(log_probs, found)}
    dr.write_ctm(found.spans, tokens, processor.tokenizer.get_vocab(), "words.ctm", **options)

    lines = [line.split() for line in Path("words.ctm").read_text().splitlines()]
    assert len(texts) == 3
    for key, words in texts.items():
        own = [line for line in lines if line[0] == key]
        assert [line[4] for line in own] == words
        starts, durations, confidences = np.float64([[*line[2:4], line[5]] for line in own]).T
        stops, (begin, end) = starts + durations, speech[key]
        assert (durations > 0).all()
        assert (stops[:-1] <= starts[1:] + 1e-9).all()
        assert begin - 0.1 < starts[0] < begin + 0.3
        assert end - 0.4 < stops[-1] < end + 0.1
        assert np.median(confidences) > 0.8
