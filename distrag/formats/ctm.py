"""Write word times as CTM, the format of NIST's scoring tools and of Kaldi."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distrag.arrays.core.validation import one_of, real_number
from distrag.arrays.methods.rows import require_keyed
from distrag.arrays.methods.tables import table_of, with_column
from distrag.formats.atomic_output import writing
from distrag.formats.files import Location
from distrag.formats.writer_input import parts_of

_SEPARATORS = ("|", " ", "<space>")
# SentencePiece and byte-level BPE put these before a word's first piece.
_WORD_MARKS = "\N{LOWER ONE EIGHTH BLOCK}\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
_CONTINUATION = "##"  # WordPiece puts this before the others.


@dataclass
class _Word:
    text: str = ""
    start: int = 0
    stop: int = 0
    frames: int = 0
    log_probability: float = 0.0


def write_ctm(
    spans: Any,
    tokens: Any,
    vocabulary: Sequence[str] | Mapping[str, int],
    path: Location,
    *,
    frame_shift: float | None = None,
    scores: Any = None,
    unit: str = "word",
) -> None:
    """Write a line for each word: its row's key, the channel 1, its start and duration, and itself.

    Parameters
    ----------
    spans, tokens
        A result of `ctc.align`, and the tokens that it aligned. A row with no spans has no lines.
    vocabulary
        The text of each class: a list, or a dict from text to class, as a tokenizer's ``get_vocab``
        gives.
    path
        The file, which is replaced once it is complete.
    frame_shift
        The seconds from one frame to the next. The default is ``spans.metadata["frame_shift"]``.
    scores
        The result of `ctc.span_scores`. A sixth field then has the word's confidence: the geometric
        mean of its frames' probabilities.
    unit
        ``"word"`` joins tokens up to a separator, ``|`` or a space, or by the marks of
        SentencePiece, byte-level BPE or WordPiece. ``"token"`` writes a line for each token.
    """
    shift = spans.metadata.get("frame_shift") if frame_shift is None else frame_shift
    if shift is None or not 0 < real_number(shift, "frame_shift") < math.inf:
        raise ValueError(
            f"Expected frame_shift, the seconds from one frame to the next, got {shift}. For "
            "wav2vec2 it is 0.02."
        )
    names = _names(vocabulary)
    is_whole_word = one_of(("word", "token"), unit, "unit") == "token"
    is_piece = _has_word_marks(names)
    if not (is_whole_word or is_piece or any(n.startswith(_CONTINUATION) for n in names.values())):
        raise ValueError(
            "Expected a vocabulary that shows where words begin, by a separator such as '|' or by "
            "marks. If each token is a word, or to write tokens, pass unit='token'."
        )
    rows = table_of("spans", spans, {})
    for name, column in {"tokens": tokens, "scores": scores}.items():
        rows = rows if column is None else with_column(rows, name, column, None)
    require_keyed(rows, "key")
    with writing(path) as file:
        for part in parts_of(rows):
            columns = [part[name].tolist() for name in part.columns]
            for key, *row in zip(part.row_attrs["key"].tolist(), *columns, strict=True):
                for word in _words(key, names, is_whole_word, is_piece, *row):
                    file.write(_line(key, word, shift, scores is not None).encode())


def _names(vocabulary: Sequence[str] | Mapping[str, int]) -> dict[int, str]:
    is_mapping = isinstance(vocabulary, Mapping)
    pairs = vocabulary.items() if is_mapping else ((t, n) for n, t in enumerate(vocabulary))  # type: ignore[union-attr]
    names = {number: text for text, number in pairs}
    if not all(isinstance(text, str) for text in names.values()):
        raise TypeError("Expected the vocabulary as a list of texts, or a dict from text to class.")
    return names


def _has_word_marks(names: Mapping[int, str]) -> bool:
    """Tell whether a token continues a word unless something says that one begins."""
    return any(
        name in _SEPARATORS or name.startswith(tuple(_WORD_MARKS)) for name in names.values()
    )


def _words(
    key: Any,
    names: Mapping[int, str],
    is_whole_word: bool,
    is_piece: bool,
    spans: list[list[int]],
    tokens: list[int],
    scores: list[float] | None = None,
) -> Iterator[_Word]:
    """Yield the words of one row."""
    if len(spans) not in (0, len(tokens)) or (scores is not None and len(scores) != len(spans)):
        raise ValueError(f"Expected a span and any score for each token, but {key!r} differs.")
    word = _Word()
    for at, (start, stop) in enumerate(spans):
        if (name := names.get(tokens[at])) is None:
            raise ValueError(f"{key!r} has the token {tokens[at]}, which the vocabulary lacks.")
        if is_whole_word:
            begins, text = True, name if name.strip() else ""
        elif is_piece:
            text = "" if name in _SEPARATORS else name.lstrip(_WORD_MARKS)
            begins = text != name
        else:
            text = name.removeprefix(_CONTINUATION)
            begins = text == name
        if begins and word.text:
            yield word
            word = _Word()
        if text:
            word.start, word.stop = word.start if word.text else start, stop
            word.text, word.frames = word.text + text, word.frames + stop - start
            word.log_probability += (stop - start) * (scores[at] if scores else 0)
    if word.text:
        yield word


def _line(key: Any, word: _Word, shift: float, has_score: bool) -> str:
    for field in str(key), word.text:
        if field.split() != [field]:
            raise ValueError(f"Expected keys and words with no white space in CTM, got {field!r}.")
    times = f"{word.start * shift:.3f} {(word.stop - word.start) * shift:.3f}"
    confidence = f" {math.exp(word.log_probability / word.frames):.3f}" if has_score else ""
    return f"{key} 1 {times} {word.text}{confidence}\n"
