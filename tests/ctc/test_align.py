"""CTC forced alignment."""

import importlib
import itertools

import dask
import numpy as np
import pytest
from scipy.special import log_softmax

import distrag as dr
from distrag.kernels import ctc
from tests import oracles


def random_case(seed, shapes, classes=6, dtype="f4", blank=0, ties=False):
    """Return log-probabilities and tokens for each (frames, tokens)."""
    rng, others = np.random.default_rng(seed), np.delete(np.arange(classes), blank)
    rows = [log_softmax(3 * rng.standard_normal((n, classes)), axis=1) for n, _ in shapes]
    rows = [(row // 3 if ties else row).astype(dtype) for row in rows]
    return rows, [rng.choice(others, length) for _, length in shapes]


def assert_best_paths(rows, tokens, found, blank=0):
    labels, spans, scores = (field.tolist() for field in dask.compute(*found))
    for i, (row, own) in enumerate(zip(rows, tokens, strict=True)):
        states, score = oracles.ctc_path(row, own, blank)
        assert scores[i] == score
        assert labels[i] == [own[state // 2] if state % 2 else blank for state in states or []]
        odd = np.arange(1, 2 * len(own), 2) if states else []
        ends = (np.searchsorted(states or [], odd, side).tolist() for side in ("left", "right"))
        assert spans[i] == list(map(list, zip(*ends, strict=True)))


@pytest.mark.parametrize("ties", [False, True])
def test_any_mix_of_lengths(form, ties):
    shapes = [(0, 0), (0, 2), (1, 0), (1, 1), (5, 0), (3, 4), (4, 4), (40, 7), (40, 8), (70, 33)]
    rows, tokens = random_case(0, [*shapes, (400, 255), (400, 256), (900, 600)], ties=ties)
    for row in rows[7:10]:
        row[np.random.default_rng(0).random(row.shape) < 0.15] = -np.inf
    rows[8][20] = -np.inf
    found = dr.ctc.align(*(form(dr.Ragged.from_rows(side)) for side in (rows, tokens)))
    assert_best_paths(rows, tokens, found)


def test_the_oracle_agrees_with_enumeration():
    for row, own in zip(*random_case(0, [(5, 1), (5, 2), (5, 3), (4, 3)] * 3, 3), strict=True):
        spells = (
            (path, [label for label, _ in itertools.groupby(path) if label])
            for path in itertools.product(range(3), repeat=len(row))
        )
        sums = [row[range(len(row)), path].sum() for path, word in spells if word == list(own)]
        assert oracles.ctc_path(row, own)[1] == pytest.approx(max(sums, default=-np.inf))


def test_ties_stay_then_step_and_end_in_the_token(device):
    found = dr.ctc.align(dr.Ragged.from_rows([np.zeros((5, 3))]).to(device), [[1, 2]])
    assert found.labels.tolist() == [[1, 2, 2, 2, 2]]


@pytest.mark.parametrize(("dtype", "classes", "blank"), [("f2", 10_000, 9_999), ("f8", 32, 5)])
def test_types_vocabularies_and_blanks(device, dtype, classes, blank):
    rows, tokens = random_case(1, [(60, 20), (9, 3)], classes, dtype, blank)
    found = dr.ctc.align(dr.Ragged.from_rows(rows).to(device), tokens, blank=blank)
    assert_best_paths(rows, tokens, found, blank)


@pytest.mark.parametrize("ties", [False, True])
def test_long_rows_in_small_chunks_and_batches(device, monkeypatch, set_working_bytes, ties):
    monkeypatch.setattr(ctc, "CHUNK_FRAMES", 16)
    monkeypatch.setattr(importlib.import_module(f"{ctc.__name__}.{device}"), "MAX_PAIRS", 40)
    set_working_bytes(60_000)
    shapes = [(300, 100), (20, 5), (128, 39), (128, 40), (129, 90), (17, 60), (0, 50), (150, 150)]
    rows, tokens = random_case(2, [*shapes, (151, 150), (330, 45)], ties=ties)
    tokens[-3] = tokens[-2] = np.arange(150) % 5 + 1  # With no repeats, no frame is spare.
    assert_best_paths(rows, tokens, dr.ctc.align(dr.Ragged.from_rows(rows).to(device), tokens))


def test_a_row_of_several_real_chunks(device):
    rows, tokens = random_case(3, [(11_000, 8200), (2500, 2047), (1800, 1100)], 30)
    assert_best_paths(rows, tokens, dr.ctc.align(dr.Ragged.from_rows(rows).to(device), tokens))


def test_span_scores_and_the_frames_of_the_path(form):
    rows, tokens = random_case(4, [(30, 6), (2, 5), (4, 0), (12, 3)])
    log_probs = form(dr.Ragged.from_rows(rows))
    found = dr.ctc.align(log_probs, tokens)
    means, spans = dask.compute(dr.ctc.span_scores(log_probs, found), found.spans)
    for row, own, own_spans, own_means in zip(
        rows, tokens, spans.tolist(), means.tolist(), strict=True
    ):
        expected = [row[a:b, own[i]].mean(dtype="f8") for i, (a, b) in enumerate(own_spans)]
        np.testing.assert_allclose(own_means, expected)
    is_aligned = found.scores > -np.inf
    picked = np.take_along_axis(log_probs[is_aligned], found.labels[is_aligned][..., None], axis=2)
    sums, scores = dask.compute(picked.sum(axis=(1, 2)), found.scores[is_aligned])
    np.testing.assert_allclose(sums.tolist(), scores.tolist(), rtol=1e-6)
    with pytest.raises(ValueError, match=r"does not fit the \d+ frames of row"):
        dask.compute(dr.ctc.span_scores(log_probs[:, 1:], found))


def test_the_frame_shift_reaches_the_spans(form):
    rows, tokens = map(dr.Ragged.from_rows, random_case(5, [(9, 2)]))
    found = dr.ctc.align(form(rows.with_metadata(frame_shift=0.02)), tokens)
    assert found.spans.metadata == {"frame_shift": 0.02}


def test_columns_of_a_table_are_aligned_once_and_keep_their_keys(device, monkeypatch):
    rows, tokens = map(dr.Ragged.from_rows, random_case(5, [(9, 2), (7, 3), (8, 1)]))
    table = dr.table({"log_probs": rows, "tokens": tokens}).with_row_attrs(key=list("abc"))
    stored = dr.from_table(table, npartitions=3).to_zarr("in.zarr")
    calls, best_paths = [], ctc.best_paths
    monkeypatch.setattr(ctc, "best_paths", lambda *given: calls.append(1) or best_paths(*given))
    found = dr.ctc.align(stored["log_probs"], stored["tokens"])
    assert_best_paths(rows, tokens, found)
    assert len(calls) == 3
    out = dr.table(found._asdict()).to_zarr("out.zarr").compute()
    assert (len(calls), out.row_attrs["key"].tolist()) == (6, list("abc"))
    assert out["spans"].tolist() == dr.ctc.align(rows, tokens).spans.tolist()
    means = (dr.ctc.span_scores(rows, given) for given in (out, dr.ctc.align(rows, tokens)))
    assert next(means).tolist() == next(means).tolist()
    with pytest.raises(ValueError, match="classes from 0 to 0"):
        dr.ctc.span_scores(rows[..., :1], out)
    with pytest.raises(ValueError, match="would be paired with"):
        dr.ctc.align(table["log_probs"], table["tokens"][::-1])


@pytest.mark.parametrize(
    ("value", "token", "message"),
    [
        (-1, 0, "without the blank, 0, but row 2 has 0"),
        (-1, 6, "from 0 to 5 .* row 2 has 6"),
        (-1, -100, "row 2 has -100"),
        (0.9, 1, "log-probabilities.* row 2 has 0.9"),
        (np.nan, 1, "row 2 has nan"),
        (-np.nan, 1, "row 2 has nan"),
    ],
)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_errors_name_the_row(device, is_lazy, value, token, message):
    rows, tokens = random_case(6, [(4, 1), (0, 0), (5, 2), (3, 1)])
    rows[2][0, 3], tokens[2][0] = value, token
    rows = dr.Ragged.from_rows(rows).to(device)
    with pytest.raises(ValueError, match=message):
        dask.compute(
            *dr.ctc.align(dr.from_ragged(rows, npartitions=2) if is_lazy else rows, tokens)
        )


@pytest.mark.parametrize(
    ("log_probs", "tokens", "blank", "message"),
    [
        (np.zeros((1, 4, 3)), [[1]], 0, "with its lengths"),
        ([np.zeros((1, 4, 3))], [[1]], 0, "batch axis"),
        ([np.log([[0.3, 0.7], [1, 1]])], [[1]], 0, "row 0 ends in a frame of zeros"),
        ([np.zeros((4, 3))], [1, 2], 0, "single row in a list"),
        ([np.zeros((4, 3))], [[1.5]], 0, "integers as tokens"),
        ([np.zeros((4, 3))], [[1]], 3, "blank below the 3 classes"),
        ([np.zeros((4, 3))], [[1], [2]], 0, "equally many rows"),
    ],
)
def test_bad_arguments(log_probs, tokens, blank, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dr.ctc.align(log_probs, tokens, blank=blank)
