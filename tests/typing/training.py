"""A user's program whose types mypy checks: a local cluster, tensors and training batches."""

from typing import assert_type

from distributed import Client
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

import distrag as dr
from distrag.torch import Batch, Batches, from_torch, to_torch


def start_workers() -> None:
    assert_type(dr.local_cluster(n_workers=2), Client)


def tensors(r: dr.Ragged, m: dr.CSR) -> None:
    padded, _ = assert_type(to_torch(r, fill_value=-1), tuple[Tensor, Tensor])
    packed = assert_type(to_torch(r, layout="packed"), PackedSequence)
    assert_type(to_torch(r, layout="jagged"), Tensor)
    assert_type(to_torch(m), Tensor)
    assert_type(from_torch(padded, [2, 1]), dr.Ragged)
    assert_type(from_torch(packed), dr.Ragged)


def batches(x: dr.RaggedCollection) -> None:
    for batch in Batches(x, frames=20_000):
        assert_type(batch, Batch)
        assert_type(batch.values, Tensor)


def batches_of_a_table(t: dr.TableCollection) -> None:
    for batch in Batches(t, frames=20_000, max_rows=64):
        assert_type(batch["tokens"], Batch)


def speech(r: dr.Ragged) -> None:
    feats = assert_type(dr.speech.fbank(dr.read_audio("wav.scp"), dither=1), dr.RaggedCollection)
    assert_type(dr.speech.deltas(dr.speech.mfcc(r)), dr.Ragged)
    assert_type(dr.kmeans(feats, 500).predict(feats).run_lengths().counts, dr.RaggedCollection)
    assert_type(dr.read_kaldi_dir("train", rate=8000), dr.TableCollection)


def aligning(r: dr.Ragged, x: dr.RaggedCollection) -> None:
    assert_type(dr.ctc.align(r, [[1, 2]]).spans, dr.Ragged)
    assert_type(dr.ctc.align(x, r, blank=3).scores, dr.DenseCollection)
    assert_type(dr.ctc.span_scores(x, dr.ctc.align(x, x)), dr.RaggedCollection)
