"""The subcommand ``wer``, which scores transcripts."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable

import numpy as np

import distrag as dr
from distrag.cli.terminal import printable
from distrag.formats.kaldi.transcripts import read_transcripts

_KEYS_SHOWN = 3


def wer(options: argparse.Namespace) -> None:
    """Print the word error rate of one Kaldi text file against another, matched by key."""
    references, hypotheses = (
        read_transcripts(re.sub(r"^ark(,\w+)*:", "", path), check_format=options.check_format)
        for path in (options.reference, options.hypothesis)
    )
    if references and hypotheses and references.keys().isdisjoint(hypotheses):
        raise ValueError(
            f"{options.reference} and {options.hypothesis} share no key. Each line must start "
            "with its utterance's key."
        )
    truth, vocabulary = dr.tokenize(list(references.values()), unit=options.unit)
    if not (total := len(truth.values)):
        raise ValueError(f"{options.reference} has no words after its keys, so there is no rate.")
    texts = [hypotheses.get(key, "") for key in references]
    counts = dr.error_counts(truth, dr.tokenize(texts, unit=options.unit, vocabulary=vocabulary)[0])
    substitutions, deletions, insertions = (int(count.sum()) for count in counts)
    errors, wrong = substitutions + deletions + insertions, np.any(counts, axis=0).sum()
    print(
        f"%{options.unit[0].upper()}ER {100 * errors / total:.2f} [ {errors} / {total}, "
        f"{insertions} ins, {deletions} del, {substitutions} sub ]"
    )
    print(f"%SER {100 * wrong / len(truth):.2f} [ {wrong} / {len(truth)} ]")
    _print_unmatched(
        references, hypotheses, "references have no hypothesis, and count as deletions"
    )
    _print_unmatched(hypotheses, references, "hypotheses have no reference, and are not scored")


def _print_unmatched(own: dict[str, str], other: dict[str, str], consequence: str) -> None:
    if keys := [key for key in own if key not in other]:
        shown = ", ".join(map(printable, keys[:_KEYS_SHOWN])) + ", ..." * (len(keys) > _KEYS_SHOWN)
        print(f"{len(keys):,} of {len(own):,} {consequence}: {shown}", file=sys.stderr)


def add_commands(new_command: Callable[..., argparse.ArgumentParser]) -> None:
    """Register ``wer`` and its options."""
    add = new_command(wer).add_argument
    add("reference", help="a file with a key and the true words on each line")
    add("hypothesis", help="the same for the recognised words")
    about = "refuse a file that looks like CSV or trn, or has a heading (default: do)"
    add("--check-format", action=argparse.BooleanOptionalAction, default=True, help=about)
    about = "char gives the character error rate, with one space between words"
    add("--unit", choices=("word", "char"), default="word", help=about)
