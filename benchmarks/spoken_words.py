"""Measure how many of the hits of `matches` are right, in recordings of spoken digits.

Give a folder of the Free Spoken Digit Dataset's files, which are named as ``7_jackson_0.wav``. This
needs kaldi-native-fbank, PyTorch and transformers, and downloads facebook/wav2vec2-base-960h.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import kaldi_native_fbank
import numpy as np
import scipy.io.wavfile
import scipy.signal
import torch
from transformers import Wav2Vec2Model

import distrag as dr

RATE = 8000


def main(folder: Path) -> None:
    """Join each speaker's digits into a recording, and search the others' for each digit."""
    files = np.random.default_rng(0).permutation(sorted(folder.glob("*.wav")))
    digits, speakers = np.array([file.stem.split("_")[:2] for file in files]).T
    order = np.argsort(speakers, kind="stable")
    digits, speakers = digits[order], speakers[order]
    words = dr.Ragged.from_rows([scipy.io.wavfile.read(file)[1] for file in files[order]])
    names, firsts, recordings = np.unique(speakers, return_index=True, return_inverse=True)
    edges = words.row_splits()  # in samples, through all recordings
    waves = dr.Ragged(words.values.astype(np.float32), [*edges[firsts], edges[-1]])
    origins = edges[firsts]

    print("| Frames | Slope | Best hit right | Hits right | Hits under half the query's length |")
    print("|---|---|---|---|---|")
    for name, frames, hop in features(waves):
        corpus = frames.with_row_attrs(speaker=names)
        starts, stops = ((at - origins[recordings]) // hop for at in (edges[:-1], edges[1:]))
        stops = np.minimum(stops, corpus.lengths()[recordings])
        queries = corpus.spans(recordings, starts, stops)
        k = len(words) * (len(names) - 1) // len(names) // len(set(digits))
        for slope, limit_slope in ("Limited", True), ("Free", False):
            options = {"metric": "cosine", "limit_slope": limit_slope, "exclude_same": "speaker"}
            found = dr.dtw.matches(queries, corpus, k=k, **options)
            _, rows, starts, stops = (field.values.reshape(-1, k) for field in found)
            middles = origins[rows] + (starts + stops) * hop // 2
            hits = np.searchsorted(edges, middles, side="right") - 1
            is_right = digits[hits] == digits[:, None]
            # A word that is hit twice counts once.
            right = sum(len(set(own[mask])) for own, mask in zip(hits, is_right, strict=True))
            is_short = 2 * (stops - starts) < queries.lengths()[:, None]
            shares = is_right[:, 0].mean(), right / hits.size, is_short.mean()
            print(f"| {name} | {slope} |", *(f"{share:.3f} |" for share in shares), flush=True)


def features(waves: dr.Ragged) -> Iterator[tuple[str, dr.Ragged, int]]:
    """Yield the name of each kind of frames, the recordings' frames, and the samples in a hop."""
    yield "13 MFCCs", dr.Ragged.from_rows(list(map(mfcc, waves))).standardize(), RATE // 100
    model, layers = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h").eval(), []
    for wave in waves.standardize():
        samples = torch.from_numpy(scipy.signal.resample_poly(wave, 16_000 // RATE, 1))
        with torch.inference_mode():
            layers.append(model(samples[None], output_hidden_states=True).hidden_states)
    for layer in (6, 12):
        frames = dr.Ragged.from_rows([own[layer][0].numpy() for own in layers])
        yield f"wav2vec2, layer {layer}", frames, RATE // 50


def mfcc(wave: np.ndarray) -> np.ndarray:
    """Return Kaldi's MFCCs, with no dither."""
    options = kaldi_native_fbank.MfccOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither = RATE, 0
    computer = kaldi_native_fbank.OnlineMfcc(options)
    computer.accept_waveform(RATE, wave.tolist())
    computer.input_finished()
    return np.array(list(map(computer.get_frame, range(computer.num_frames_ready))), np.float32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spoken_words", description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
