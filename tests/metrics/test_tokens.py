"""Levenshtein distances, error counts and `tokenize`."""

import json
import pickle

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.device import placement
from distrag.kernels import edits
from tests.dtw.expected import computed
from tests.metrics.agreement import assert_all_agree

EDGES = [0, 1, 2, 31, 32, 33, 63, 64, 65, 128, 129, 200, 255, 256, 257, 511, 513, 700]


def token_rows(seed, lengths, symbols):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, symbols, length) for length in rng.permutation(lengths)]


def distances(x, y):
    rapidfuzz = pytest.importorskip("rapidfuzz")
    sides = ([row.tolist() for row in side] for side in (x, y))
    return rapidfuzz.process.cdist(*sides, scorer=rapidfuzz.distance.Levenshtein.distance)


@pytest.mark.parametrize("symbols", [2, 30, 3000])
def test_every_function_under_any_partitioning(form, symbols):
    x = token_rows(0, EDGES, symbols)
    y = token_rows(1, EDGES[:12], symbols) + [np.delete(row, slice(5, None, 9)) for row in x]
    sides = (form(dr.Ragged.from_rows(rows)) for rows in (x, y))
    assert assert_all_agree(*sides, "levenshtein", distances(x, y), rtol=0).dtype == np.float64


def test_many_texts_on_either_side(device):
    x, y = token_rows(0, [0, 40, 300], 5), token_rows(1, np.arange(600) % 70, 5)
    np.testing.assert_array_equal(dr.cdist(x, y, metric="levenshtein"), distances(x, y))
    np.testing.assert_array_equal(dr.cdist(y, x, metric="levenshtein"), distances(y, x))


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8"])
def test_any_integer_type_to_its_ends(device, dtype):
    limits, x = np.iinfo(dtype), token_rows(0, [9, 70, 300], 6)
    alphabet = np.array([limits.max, limits.max - 1, limits.min, 1, 2, limits.max // 2], dtype)
    renamed = [alphabet[row] for row in x]
    np.testing.assert_array_equal(dr.cdist(renamed, metric="levenshtein"), distances(x, x))


def test_tokens_of_two_types_are_compared_by_value(device):
    x, y = np.int64([[-1, -2, 7]]), np.uint64([[2**64 - 1, 2**64 - 2, 7]])
    assert dr.cdist(x, y, metric="levenshtein").item() == 2
    assert dr.error_counts(x, y).substitutions.item() == 2


def test_errors_are_split_as_in_kaldi(form):
    kaldialign = pytest.importorskip("kaldialign")
    lengths = [*EDGES, *np.arange(200) % 11]
    x, y = token_rows(0, lengths, 3), token_rows(1, lengths, 3)
    x, y = x + token_rows(2, [600, 257], 3), y + token_rows(3, [580, 300], 3)
    found = computed(*dr.error_counts(*(form(dr.Ragged.from_rows(rows)) for rows in (x, y))))
    splits = [kaldialign.edit_distance(a.tolist(), b.tolist()) for a, b in zip(x, y, strict=True)]
    assert np.transpose(found).tolist() == [[s["sub"], s["del"], s["ins"]] for s in splits]


def test_error_counts_checks_keys_and_rows(form):
    rows = dr.Ragged.from_rows([[1], [2, 3]])
    with pytest.raises(ValueError, match=r"'[ab]' would be paired with '[ab]'.*dr.align"):
        computed(*dr.error_counts(form(rows, key=["a", "b"]), form(rows, key=["b", "a"])))
    with pytest.raises(ValueError, match="equally many rows"):
        dr.error_counts(form(rows), form(rows[:1]))
    assert not np.any(computed(*dr.error_counts(form(rows, key=["a", "b"]), rows)))


def test_lazy_counts_are_planned_without_a_gpu_and_share_their_work(monkeypatch):
    x, calls, count = dr.from_ragged(dr.Ragged.from_rows([[1], [2]])), [], edits.error_counts
    monkeypatch.setattr(placement, "gpu_problem", lambda: "this client has none")
    with dask.config.set({"distrag.device": "cuda"}):
        counts = dr.error_counts(x, x)
    monkeypatch.setattr(edits, "error_counts", lambda *rows: calls.append(1) or count(*rows))
    assert not np.any(dask.compute(*counts))
    assert len(calls) == 1


def test_words_and_characters():
    texts = ["Der  Bär\tder", "", " 你 好 "]
    tokens, vocabulary = dr.tokenize(texts)
    assert [[vocabulary[i] for i in row] for row in tokens.tolist()] == list(map(str.split, texts))
    assert vocabulary == ["Der", "Bär", "der", "你", "好"]
    tokens, vocabulary = dr.tokenize(np.array(texts), unit="char")
    assert ["".join(vocabulary[i] for i in row) for row in tokens.tolist()] == texts
    assert dr.tokenize([]).tokens.shape == (0, None)


def test_a_given_vocabulary_keeps_its_ids_and_is_not_changed():
    given = ["<eps>", "b"]
    tokens, vocabulary = dr.tokenize(["a b a"], vocabulary=given)
    assert (tokens.tolist(), vocabulary, len(given)) == ([[2, 1, 2]], ["<eps>", "b", "a"], 2)


def test_keys_come_from_a_dict_or_a_series():
    import pandas as pd

    for texts in {"u1": "a", "u2": "b a"}, pd.Series(["a", "b a"], ["u1", "u2"]):
        tokens = dr.tokenize(texts).tokens
        assert (tokens.tolist(), tokens.row_attrs["key"].tolist()) == ([[0], [1, 0]], ["u1", "u2"])
    assert not dr.tokenize(pd.Series(["a"])).tokens.row_attrs


@pytest.mark.parametrize("unit", ["word", "char"])
def test_a_text_attribute_gives_the_same_ids_under_any_partitioning(form, unit):
    texts = [" ".join(map(str, row)) for row in token_rows(0, range(30), 200)]
    x = form(dr.Ragged.from_rows([[0]] * 30), said=texts, key=list(map(str, range(30))))
    expected, words = dr.tokenize(texts, unit=unit, vocabulary=["7", "x"])
    for source in x, dr.table({"audio": x}):
        tokens, vocabulary = dr.tokenize(source, unit=unit, attr="said", vocabulary=["7", "x"])
        assert (vocabulary, tokens.metadata) == (words, expected.metadata)
        assert dask.compute(tokens)[0].tolist() == expected.tolist()
        assert dask.compute(tokens[tokens.lengths() > 0][3:5])[0].row_attrs["key"].size == 2


def test_two_sides_never_have_different_ids_for_one_word():
    reference, first = dr.tokenize(["a b c"])
    second = dr.tokenize(["a d"], vocabulary=first)
    third = dr.tokenize(["e b c"], vocabulary=pickle.loads(pickle.dumps(second.vocabulary)))
    reloaded = dr.tokenize(["f"], vocabulary=json.loads(json.dumps(first))).tokens
    stored = dr.from_ragged(reference).to_zarr("reference.zarr")
    assert dr.error_counts(stored, third.tokens).substitutions.compute().tolist() == [1]
    assert dr.pairs(reloaded, reference, metric="levenshtein").tolist() == [3]
    alone = dr.tokenize(["a b d e"]).tokens
    for sides in (stored, alone), (second.tokens, reloaded), (third.tokens, reloaded):
        for call in dr.error_counts, lambda x, y: dr.knn(x, y, metric="levenshtein"):
            with pytest.raises(ValueError, match="one vocabulary"):
                call(*sides)


def test_tokens_of_a_grown_vocabulary_follow_earlier_ones():
    first = dr.tokenize(["a b"])
    second = dr.tokenize(["c a"], vocabulary=list(first.vocabulary))
    third = dr.tokenize(["d"], vocabulary=list(second.vocabulary))
    rival = dr.tokenize(["x a"], vocabulary=first.vocabulary).tokens
    batches = [first.tokens, third.tokens, second.tokens]
    for at in 0, 2, 1, 0:
        stored = batches[at].to_zarr("tokens.zarr", mode="a")
    assert stored.compute().tolist() == [[0, 1], [2, 0], [3], [0, 1]]
    lazy = dr.concatenate(list(map(dr.from_ragged, batches))).repartition(npartitions=2)
    tables = dr.concatenate([dr.table({"ids": batch}) for batch in batches])
    for joined in dr.concatenate(batches), lazy.compute(), tables["ids"]:
        assert (joined.tolist(), joined.metadata) == ([[0, 1], [3], [2, 0]], stored.metadata)
        with pytest.raises(ValueError, match="one vocabulary"):
            dr.concatenate([joined, rival])
    with pytest.raises(ValueError, match="one vocabulary"):
        rival.to_zarr("tokens.zarr", mode="a")


def test_a_daily_job_appends_with_a_vocabulary_that_it_loads():
    saved = []
    for day in range(3):
        texts = {"said": [f"a said{day}"], "heard": [f"a heard{day}"]}
        words = dr.tokenize(texts["said"] + texts["heard"], vocabulary=saved).vocabulary
        columns = {name: dr.tokenize(own, vocabulary=words).tokens for name, own in texts.items()}
        store = dr.table(columns).to_zarr("days.zarr", mode="a" if day else "w")
        saved = list(words)
    assert store["heard"].compute().tolist() == [[0, 2], [0, 4], [0, 6]]


def test_arithmetic_keeps_the_marks_of_the_longer_vocabulary():
    first, words = dr.tokenize(["a b"])
    second = dr.tokenize(["c a"], vocabulary=words).tokens
    assert dr.where(first > 0, first, second).metadata == second.metadata


def test_the_error_for_two_vocabularies_has_a_remedy_that_works():
    stored = dr.tokenize(["a b"]).tokens.to_zarr("tokens.zarr")
    more = dr.tokenize(["a b c"]).tokens
    with pytest.raises(ValueError, match=r"vocabulary=other.metadata\['vocabulary'\]"):
        more.to_zarr("tokens.zarr", mode="a")
    vouched = more.with_metadata(vocabulary=stored.metadata["vocabulary"])
    assert len(vouched.to_zarr("tokens.zarr", mode="a")) == 2


def test_a_users_words_by_id_are_not_taken_for_marks():
    words = {str(number): f"w{number}" for number in range(1, 1000)}
    tokens = dr.tokenize(["a b"]).tokens.with_metadata(vocabulary=words)
    assert (tokens * tokens.with_metadata(source="x")).metadata["vocabulary"] == words
    with pytest.raises(ValueError, match=r"metadata\['vocabulary'\]\['1'\]"):
        dr.concatenate([tokens, tokens.with_metadata(vocabulary=words | {"1": "other"})])


def test_the_lengths_of_runs_are_no_tokens():
    values, counts = dr.tokenize(["a a b", "a b b"]).tokens.run_lengths()
    assert dr.dtw.cdist(counts).tolist() == [[0, 2], [2, 0]]
    with pytest.raises(TypeError, match="ids from tokenize"):
        dr.dtw.barycenter(values)


def test_of_two_appends_that_extend_a_vocabulary_only_one_is_published():
    first, words = dr.tokenize(["a b"])
    first.to_zarr("tokens.zarr")
    slow, quick = (dr.from_ragged(dr.tokenize([new], vocabulary=words).tokens) for new in "cd")
    pending = slow.to_zarr("tokens.zarr", mode="a", compute=False)
    quick.to_zarr("tokens.zarr", mode="a")
    with pytest.raises(dr.ConflictError):
        pending.compute()
    stored = dr.from_zarr("tokens.zarr")
    assert (len(stored), stored.metadata) == (2, quick.metadata)


def test_arrow_strings_are_texts():
    pa = pytest.importorskip("pyarrow")
    for texts in pa.array(["a b", "b"]), pa.chunked_array([["a b"], ["b"]], pa.large_string()):
        assert dr.tokenize(texts).tokens.tolist() == [[0, 1], [1]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dr.tokenize("a b"), TypeError, "in a list"),
        (lambda: dr.tokenize(["a", None]), TypeError, "text 1 is None"),
        (lambda: dr.tokenize(["a"], unit="byte"), ValueError, "unit"),
        (lambda: dr.tokenize(["a"], vocabulary={"a": 3}), TypeError, "as a list"),
        (lambda: dr.tokenize(["a"], vocabulary=["b", "b"]), ValueError, "'b' is repeated"),
        (lambda: dr.tokenize(dr.Ragged.from_rows([[1]])), KeyError, "text"),
        (lambda: dr.dtw.cdist(dr.tokenize(["a"]).tokens), TypeError, "metric='levenshtein'"),
        (lambda: dr.cdist(["kitten"], metric="levenshtein"), TypeError, "tokenize"),
        (lambda: dr.error_counts(*[dr.tokenize(["a"])] * 2), TypeError, "both results"),
        (
            lambda: dr.error_counts(*(dr.tokenize(["a"], unit=u)[0] for u in ("word", "char"))),
            ValueError,
            "one unit, got char and word",
        ),
        (lambda: dr.error_counts([["a"]], [["b"]]), TypeError, "tokenize"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
