"""The public feature functions, which run the steps of `steps.py` in memory or lazily."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, Unpack

import numpy as np

from distrag.arrays import Chunk, Ragged
from distrag.arrays.core.attrs.timing import RATE
from distrag.arrays.core.validation import at_least, real_number
from distrag.arrays.methods.backend import refuse_table, run
from distrag.arrays.steps import Effect, Step
from distrag.graph import RaggedCollection
from distrag.speech import steps
from distrag.speech.options import Keywords, Options

Rows = TypeVar("Rows", Ragged, RaggedCollection)


def fbank(
    waves: Rows, bins: int = 80, *, use_energy: bool = False, **options: Unpack[Keywords]
) -> Rows:
    """Return log mel filterbank energies, as Kaldi's ``compute-fbank-feats`` gives for those files.

    The result has rows of (frames, `bins`) in float32, and ``metadata["frame_shift"]``.

    Parameters
    ----------
    waves
        A waveform in each row: floats from -1 to 1, as from `distrag.read_audio`, or int16.
    bins
        The number of mel filters.
    use_energy
        Whether each frame's log energy comes first, as one more channel.
    rate
        The samples a second. The default is ``waves.metadata["rate"]``.
    frame_length, frame_shift
        In seconds, by default 0.025 and 0.01. Both are cut to whole samples.
    snip_edges
        If true, the default, there are only frames that fit in the row. If false, there is one for
        each shift, and the row is mirrored at its ends.
    dither, seed
        The deviation of Gaussian noise on the scale of int16. The default is 0, where Kaldi's is 1.
        The noise follows from `seed` and the row's samples.
    remove_dc_offset, preemphasis
        Whether each frame's mean is subtracted, by default true; and the coefficient, 0.97.
    window
        ``"povey"``, the default, ``"hanning"``, ``"hamming"``, ``"blackman"`` or ``"rectangular"``.
    low_freq, high_freq
        The filters' range in hertz, by default 20 and 0. A `high_freq` of 0 or less counts from
        half the rate.
    energy_floor
        The least energy of a whole frame, by default 0.

    Examples
    --------
    >>> second = Ragged.from_rows([np.zeros(16000, "int16")]).with_metadata(rate=16000)
    >>> feats = fbank(second, bins=40)
    >>> feats[0].shape, feats.metadata
    ((98, 40), {'audio_rate': 16000, 'frame_shift': 0.01})
    """
    return _features(waves, steps.fbank, bins, options, use_energy=bool(use_energy))  # type: ignore[no-any-return]


def mfcc(
    waves: Rows,
    bins: int = 23,
    *,
    ceps: int = 13,
    lifter: float = 22.0,
    use_energy: bool = True,
    **options: Unpack[Keywords],
) -> Rows:
    """Return `ceps` mel cepstral coefficients for each frame, as ``compute-mfcc-feats`` does.

    With `use_energy`, the frame's log energy replaces the first. A `lifter` of 0 turns liftering
    off. The other arguments are those of `fbank`.
    """
    if at_least(1, ceps, "ceps") > at_least(1, bins, "bins"):
        raise ValueError(f"Expected no more ceps than the {bins} bins, got {ceps}. Raise bins too.")
    if not 0 <= real_number(lifter, "lifter") < np.inf:
        raise ValueError(f"Expected lifter to be 0 or more, got {lifter!r}.")
    own = {"ceps": int(ceps), "lifter": float(lifter), "use_energy": bool(use_energy)}
    return _features(waves, steps.mfcc, bins, options, **own)  # type: ignore[no-any-return]


def deltas(feats: Rows, *, order: int = 2, window: int = 2) -> Rows:
    """Follow each frame's channels by their differences up to `order`, as ``add-deltas`` does.

    A first difference is the slope over `window` frames on each side. A row's first and last frames
    are repeated beyond its ends. The result is float32, or float64 for values that need it.

    Examples
    --------
    >>> deltas(Ragged.from_nested([[0.0, 2.0, 4.0]]), order=1, window=1).tolist()
    [[[0.0, 1.0], [2.0, 2.0], [4.0, 1.0]]]
    """
    schema = _checked_rows(feats, "feats")._schema
    if schema.ragged_axes != 1 or len(schema.dense_shape) > 1 or schema.dtype.kind == "c":
        raise TypeError(f"Expected real rows of (frames, channels), got {schema.describe_row()}.")
    options = {"order": at_least(0, order, "order"), "window": at_least(1, window, "window")}
    return feats._apply(Effect.VALUES, steps.deltas, **options)  # type: ignore[no-any-return]


def _checked_rows(rows: Any, name: str) -> Any:
    refuse_table(rows)
    if not isinstance(rows, Ragged | RaggedCollection):
        raise TypeError(
            f"Expected {name} as a Ragged or a RaggedCollection, got {type(rows).__name__}. Make "
            "one with Ragged.from_rows."
        )
    return rows


def _features(
    waves: Any, step: Callable[..., Chunk], bins: int, keywords: Keywords, **own: Any
) -> Any:
    schema, known = _checked_rows(waves, "waves")._schema, waves.metadata.get(RATE)
    if waves.ndim != 2:
        raise TypeError(
            f"Expected waveforms of one channel, got rows of {schema.describe_row()}. Pick a "
            "channel with waves[..., 0]."
        )
    if schema.dtype.kind != "f" and schema.dtype != np.int16:
        raise TypeError(
            f"Expected waveforms as floats or int16, got {schema.dtype}. Scale the samples to the "
            "range from -1 to 1."
        )
    rate = known if keywords.get("rate") is None else keywords["rate"]
    if rate is None:
        raise ValueError("Expected rate=, the samples a second, since the metadata has none.")
    if known not in (None, rate):
        raise ValueError(
            f"Expected the waveforms' own rate, {known}, got {rate}. To resample them, pass rate= "
            "to read_audio."
        )
    if unknown := keywords.keys() - Keywords.__optional_keys__:
        names = ", ".join(["bins", *own, *Keywords.__annotations__])
        raise TypeError(f"Expected options among {names}; got {', '.join(sorted(unknown))}.")
    given: Any = {**keywords, "rate": rate}
    options = Options(bins=bins, **given)
    feats = run(Step(Effect.LISTS, step, {"options": options, **own}, 1 / options.shift), waves)
    return feats.with_metadata(rate=None, audio_rate=rate, frame_shift=options.shift / rate)
