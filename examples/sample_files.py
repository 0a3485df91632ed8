"""Write made-up files for a tutorial into the working directory."""

import argparse
from pathlib import Path

import numpy as np
import scipy.io
import scipy.signal
import scipy.sparse

RATE = 16_000


def speech() -> None:
    """Write recordings of random vowels, and a keyword that three of them hold at other speeds."""
    import soundfile

    rng = np.random.default_rng(0)

    def vowels(count: int) -> np.ndarray:
        return rng.uniform((300, 900, 2400), (800, 2200, 3600), (count, 3))

    def spoken(formants: np.ndarray) -> list[np.ndarray]:
        sounds = []
        for peaks in formants:
            noise = rng.normal(0, 0.1, int(RATE * rng.uniform(0.08, 0.14)))
            filters = (scipy.signal.iirpeak(peak, 10, fs=RATE) for peak in peaks)
            sounds.append(sum(scipy.signal.lfilter(*resonance, noise) for resonance in filters))
        return sounds

    Path("recordings").mkdir(exist_ok=True)
    soundfile.write("keyword.flac", np.concatenate(spoken(keyword := vowels(8))), RATE)
    for number in range(20):
        parts = [vowels(rng.integers(5, 30)), vowels(rng.integers(5, 30))]
        if number in (3, 11, 16):
            parts.insert(1, keyword)
        wave = np.concatenate(spoken(np.concatenate(parts)))
        soundfile.write(f"recordings/call{number:02}.flac", wave, RATE)


def series() -> None:
    """Write the pressure of pumps during one cycle, in shuffled lines with some values missing."""
    import pandas as pd

    rng, cycles = np.random.default_rng(0), []
    for number in range(90):
        state = ("sound", "leaking", "clogged")[number % 3]
        phase = np.linspace(0, 1, rng.integers(50, 100)) ** rng.uniform(0.6, 1.6)
        dip, spike = -0.6 * (abs(phase - 0.5) < 0.08), 0.6 * (abs(phase - 0.7) < 0.05)
        shape = np.sin(np.pi * phase) + {"leaking": dip, "clogged": spike}.get(state, 0)
        bar = (rng.uniform(2, 4) * (shape + rng.normal(0, 0.15, len(phase)))).round(2)
        bar[rng.random(len(bar)) < 0.03] = np.nan
        times = pd.date_range("2024-05-01", periods=len(bar), freq="s")
        cycles.append(pd.DataFrame({"pump": number, "at": times, "bar": bar, "state": state}))
    pd.concat(cycles).sample(frac=1, random_state=0).to_csv("pumps.csv", index=False)


def cells() -> None:
    """Write the counts of three types of cell and of some empty droplets, as Cell Ranger does."""
    rng, count, genes = np.random.default_rng(0), 1200, 1500
    profiles = rng.gamma(0.4, 1, genes) * rng.lognormal(0, 0.5, (3, genes))
    depths = rng.lognormal(0, 0.2, (count, 1)) * np.where(rng.random((count, 1)) < 0.1, 0.05, 1)
    counts = rng.poisson(profiles[rng.integers(3, size=count)] * depths)
    Path("counts").mkdir(exist_ok=True)
    scipy.io.mmwrite("counts/matrix.mtx", scipy.sparse.coo_array(counts.T))
    Path("counts/barcodes.tsv").write_text("".join(f"cell{n}-1\n" for n in range(count)))
    lines = (f"G{n}\tgene{n}\tGene Expression\n" for n in range(genes))
    Path("counts/features.tsv").write_text("".join(lines))


TUTORIALS = {write.__name__: write for write in (speech, series, cells)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tutorial", choices=TUTORIALS)
    TUTORIALS[parser.parse_args().tutorial]()
