"""Word times as CTM."""

from pathlib import Path

import numpy as np
import pytest

import distrag as dr

SPANS = dr.Ragged(
    np.array([[1, 2], [3, 6], [6, 7], [9, 10]]), [0, 0, 4], row_attrs={"key": ["a", "b"]}
)
TOKENS = dr.Ragged.from_rows([[1], [1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("vocabulary", "unit", "lines"),
    [
        ("-hi|o", "word", ["0.100 0.500 hi", "0.900 0.100 o"]),
        (["", "▁h", "i", "▁o", "h"], "word", ["0.100 0.500 hi", "0.600 0.400 oh"]),
        (["", "h", "##i", "o", "##h"], "word", ["0.100 0.500 hi", "0.600 0.400 oh"]),
        (["", "h", "##i", "|", "##h"], "word", ["0.100 0.500 hi", "0.600 0.400 |h"]),
        (["", "▁h", "|", "▁", "o"], "word", ["0.100 0.500 h|", "0.900 0.100 o"]),
        (["", "Ġh", "Ã©", "ĠÐ", "ĸ"], "word", ["0.100 0.500 hé", "0.600 0.400 \u0416"]),
        ("-hi o", "token", ["0.100 0.100 h", "0.300 0.300 i", "0.900 0.100 o"]),
    ],
)
def test_tokens_are_joined_into_words(form, vocabulary, unit, lines):
    spans = form(SPANS.with_metadata(frame_shift=0.1))
    dr.write_ctm(spans, TOKENS, list(vocabulary), "out.ctm", unit=unit)
    assert Path("out.ctm").read_text("utf-8").splitlines() == [f"b 1 {line}" for line in lines]


def test_a_confidence_weighs_tokens_by_their_frames():
    scores = dr.Ragged(np.log([0.0625, 1, 0.1, 0.9]), SPANS.ragged_shape)
    vocabulary = {"h": 1, "i": 2, "|": 3, "o": 4}
    dr.write_ctm(SPANS, TOKENS.tolist(), vocabulary, "out.ctm", frame_shift=0.02, scores=scores)
    assert Path("out.ctm").read_text() == "b 1 0.020 0.100 hi 0.500\nb 1 0.180 0.020 o 0.900\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frame_shift": None}, "frame_shift"),
        ({"vocabulary": list("-abcd")}, "unit='token'"),
        ({"vocabulary": list("-a|")}, "'b' has the token 3"),
        ({"scores": dr.Ragged(np.full(4, 0.9), SPANS.ragged_shape)}, "logarithms"),
        ({"scores": np.zeros(2)}, "span_scores"),
        ({"tokens": TOKENS[:, :3]}, "'b' differs"),
        ({"spans": SPANS.with_row_attrs(key=["a", "b c"])}, "white space"),
        ({"spans": SPANS.with_row_attrs(key=None)}, "key"),
    ],
)
def test_an_error_leaves_the_old_file(changes, message):
    Path("out.ctm").write_text("old")
    given = {"spans": SPANS, "tokens": TOKENS, "vocabulary": list("-hi|o"), "frame_shift": 0.1}
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        dr.write_ctm(**given | changes, path="out.ctm")
    assert Path("out.ctm").read_text() == "old"
