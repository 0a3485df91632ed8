"""Draw docs/speed.svg from the tables of docs/benchmarks.md: ``python -m benchmarks.chart``."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
N = r"([\d,.]+)"

# Each pattern finds our figure and the peer's. They are rates, but for those in TIMES.
RATES = {
    "DTW on one CPU core / aeon": rf"\| 1 channel \| {N} \|.*\| {N} \|",
    "Store to GPU / zarr-python": rf"4.1 GB of float32 \| {N} \|.*: {N} \|",
    "Row sums, tiny rows / PyTorch": rf"\| Row sum \| {N}, \d+% \({N}\)",
    "DTW, 13 channels / torch.cdist alone": rf"\| 13, 50-300 \| {N} \|.*: {N} TCUPS",
    "standardize / PyTorch": rf"\| `standardize` [| ]*{N}, \d+% \({N}\)",
    "Row sums, long rows / PyTorch": rf"\| Row sum \|[^|]*\| {N}, \d+% \({N}\)",
}
TIMES = {
    "Sparse m.T @ dense / CuPy": rf"\| `m.T @ dense` \| {N} \| {N} \|",
    "Sparse transpose / CuPy": rf"\| `m.T.tocsr\(\)`[^|]*\| {N} \| {N} \|",
    "Sparse m @ dense / PyTorch": rf"\| `m @ dense` \| {N} \|[^|]*\| {N} \|",
    "Stack from a list / torch.cat": rf"\| From a list[^|]*\| {N} ms \|\n[^|]*\|[^|]*\| {N} ms",
}


def ratio(pattern: str) -> float:
    """Divide the first figure that a pattern finds by the second."""
    (found,) = re.findall(pattern, (DOCS / "benchmarks.md").read_text(encoding="utf-8"))
    ours, theirs = (float(figure.replace(",", "")) for figure in found)
    return ours / theirs


if __name__ == "__main__":
    gains = {name: ratio(pattern) for name, pattern in RATES.items()}
    gains |= {name: 1 / ratio(pattern) for name, pattern in TIMES.items()}
    names = sorted(gains, key=gains.get)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "distrag"}
    figure, axes = plt.subplots(figsize=(7.5, 3.4), layout="constrained")
    bars = axes.barh(names, [gains[name] - 1 for name in names], left=1, color="#2a7f9e")
    axes.bar_label(bars, [f"{gains[name]:.2g}x" for name in names], padding=3)
    axes.set(xscale="log", xlim=(0.2, 120), xlabel="times as fast as the peer")
    axes.set_xticks([1, 10, 100], ["1", "10", "100"])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
