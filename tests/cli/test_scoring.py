"""The command wer."""

from pathlib import Path

import pytest

from distrag.cli import main

REFERENCE = "u1 the cat sat\nu2 a b\nu3 gone for good\nu4\n"


def score(reference, hypothesis, *options):
    Path("ref").write_text(reference)
    Path("hyp").write_text(hypothesis)
    return main(["wer", "ref", "hyp", *options])


def test_lines_are_matched_by_key_and_missing_ones_are_told(capsys):
    assert score(REFERENCE, "\ufeffu2\tb  c\r\n\r\nu9 what\nu4\nu1 the bat sat \n") == 0
    output = capsys.readouterr()
    assert output.out == "%WER 75.00 [ 6 / 8, 1 ins, 4 del, 1 sub ]\n%SER 75.00 [ 3 / 4 ]\n"
    assert output.err.splitlines() == [
        "1 of 4 references have no hypothesis, and count as deletions: u3",
        "1 of 4 hypotheses have no reference, and are not scored: u9",
    ]


def test_accents_are_equal_however_they_are_encoded(capsys):
    assert score("# a comment\nu1 caf\u00e9\n", "u1 cafe\u0301\n") == 0
    assert capsys.readouterr().out.startswith("%WER 0.00 [ 0 / 1,")


def test_a_file_that_only_looks_like_another_format(capsys):
    assert score("A,1 x\n#2,b y\n", "A,1 x\n") == 1
    assert "--no-check-format" in capsys.readouterr().err
    assert score("A,1 x\n#2,b y\n", "A,1 x\n", "--no-check-format") == 0
    assert capsys.readouterr().out.startswith("%WER 50.00 [ 1 / 2,")


def test_characters(capsys):
    assert score("u1 ab  c\n", "u1 abd\n", "--unit", "char") == 0
    assert capsys.readouterr().out.startswith("%CER 50.00 [ 2 / 4, 0 ins, 1 del, 1 sub ]")


@pytest.mark.parametrize(
    ("reference", "hypothesis", "message"),
    [
        (REFERENCE, "the cat sat\n", "share no key"),
        (REFERENCE, "u1 a\nu1 b\n", "hyp, line 2: expected each key once"),
        ("u1,the cat\nu2,a b\n", "u1,the bat\n", "a comma"),
        ("the cat (u1)\n", "the bat (u1)\n", "trn"),
        ("utt_id\ttext\n" + REFERENCE, REFERENCE, "ref, line 1: expected an utterance"),
        ("My test set\n" + REFERENCE, REFERENCE, "got the heading 'My test set'"),
        (REFERENCE, 'u1\t"the ""cat"" sat"\n', "hyp, line 1: the quotation marks"),
        ("u1\n", "u1 a\n", "no words"),
    ],
)
def test_other_files_are_refused(capsys, reference, hypothesis, message):
    assert score(reference, hypothesis) == 1
    assert message in capsys.readouterr().err
