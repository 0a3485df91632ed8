"""From a folder of English speech to a store, word times, a keyword search and some training.

The folder has audio files, and Kaldi's file `text`: a line with each file's name, without its
ending, and then its words in capitals. It needs the extras audio and torch, and transformers.
"""

import argparse
import itertools
from pathlib import Path

import dask
import numpy as np
import torch
from transformers import AutoTokenizer, Wav2Vec2ForCTC

import distrag as dr

MODEL = "facebook/wav2vec2-base-960h"

acoustic_model = dr.per_worker(Wav2Vec2ForCTC.from_pretrained, MODEL)


def store(folder: Path, letters: list[str], url: Path) -> dr.TableCollection:
    """Store each utterance's waveform, features and letters."""
    audio = dr.with_tables(dr.read_audio(folder, rate=16000, channel="mean"), text=folder / "text")
    tokens, _ = dr.tokenize(audio, unit="char", vocabulary=letters)
    corpus = dr.table({"audio": audio, "feats": dr.speech.fbank(audio), "tokens": tokens})
    return corpus.to_zarr(url, codec={"feats": dr.KaldiCodec()}, resume=True)


@torch.inference_mode()
def log_probabilities(waves: dr.Ragged) -> dr.Ragged:
    """Run the model on one partition, on the worker's device."""
    model = acoustic_model().to(waves.device)
    logits = (model(dr.torch.to_torch(wave)[None]).logits[0] for wave in waves.standardize())
    return dr.Ragged.from_rows([dr.torch.from_torch(row.log_softmax(-1)) for row in logits])


def write_word_times(corpus: dr.TableCollection, letters: list[str], path: Path) -> None:
    """Align each transcript with its audio."""
    meta = dr.Ragged.from_rows([np.zeros((1, len(letters)), "float32")])
    log_probs = corpus["audio"].map_partitions(log_probabilities, meta=meta, same_rows=True)
    found = dr.ctc.align(log_probs, corpus["tokens"])
    dr.write_ctm(found.spans, corpus["tokens"], letters, path, frame_shift=0.02)


def search(corpus: dr.TableCollection, word: str, word_times: Path) -> None:
    """Print the places that sound most like the first time that a word is said."""
    lines = (line.split() for line in word_times.read_text().splitlines())
    if not (first := next((line for line in lines if line[4] == word), None)):
        raise SystemExit(f"error: no transcript has the word {word}")
    feats, shift = corpus["feats"].standardize(), corpus["feats"].metadata["frame_shift"]
    start, length = (round(float(seconds) / shift) for seconds in first[2:4])
    query = feats.select([first[0]])[:, start : start + length]
    found = dask.compute(*dr.dtw.matches(query, feats, k=3, metric="cosine"))
    for _, row, start, stop in zip(*(field[0] for field in found), strict=True):
        print(
            f"{word}: {corpus.row_attrs['key'][row]}, {start * shift:.2f} to {stop * shift:.2f} s"
        )


def train(corpus: dr.TableCollection, classes: int, steps: int = 10) -> None:
    """Train a small CTC model for a few steps."""
    examples = dr.table({"feats": corpus["feats"].standardize(), "tokens": corpus["tokens"]})
    batches = dr.torch.Batches(examples, frames=10_000, drop_longer=True)
    model = torch.nn.Conv1d(80, classes, kernel_size=9, padding="same")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    epochs = itertools.chain.from_iterable(itertools.repeat(batches, steps))
    for step, batch in enumerate(itertools.islice(epochs, steps)):
        feats, tokens = batch["feats"], batch["tokens"]
        log_probs = model(feats.values.mT).permute(2, 0, 1).log_softmax(-1)
        loss = torch.nn.functional.ctc_loss(log_probs, tokens.values, feats.lengths, tokens.lengths)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("word", help="a word of the transcripts, to search for")
    options = parser.parse_args()
    classes = AutoTokenizer.from_pretrained(MODEL).get_vocab()
    letters = [name.replace("|", " ") for name in sorted(classes, key=classes.get)]
    with dr.local_cluster():
        corpus = store(options.folder, letters, Path("corpus.zarr"))
        write_word_times(corpus, letters, Path("words.ctm"))
        search(corpus, options.word.upper(), Path("words.ctm"))
    train(corpus, len(letters))
