"""CTC forced alignment, and the soft-DTW loss."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import distrag as dr
from benchmarks.measure import Row, if_installed, timed, timed_on_gpu
from benchmarks.measures import has_gpu, on_the_cpu, per_second
from distrag.device import namespace, to_device, to_host
from tests import oracles

CLASSES = 32


def utterances(rows: int, frames: int, tokens: int, device: str) -> tuple[dr.Ragged, dr.Ragged]:
    """Return random log-probabilities and tokens."""
    xp = namespace(to_device(np.empty(0), device))
    logits = 3 * xp.random.default_rng(0).standard_normal((rows * frames, CLASSES), np.float32)
    logits -= xp.log(xp.exp(logits).sum(axis=1, keepdims=True))
    labels = np.random.default_rng(0).integers(1, CLASSES, rows * tokens, np.int32)
    ends = np.arange(rows + 1)
    return dr.Ragged(logits, ends * frames), dr.Ragged(labels, ends * tokens).to(device)


def check_alignment(found: Any, log_probs: dr.Ragged, tokens: dr.Ragged) -> None:
    """Hold the last row's path to its tokens and its score, and a short row's to the best score."""
    row, own, labels = (to_host(rows[-1]) for rows in (log_probs, tokens, found.labels))
    said = labels[np.append(True, labels[1:] != labels[:-1])]
    np.testing.assert_array_equal(said[said > 0], own)
    np.testing.assert_allclose(
        row[range(len(row)), labels].sum(dtype="f8"), float(found.scores[-1])
    )
    if len(row) < 10_000:
        assert float(found.scores[-1]) == oracles.ctc_path(row, own)[1]


def forced_alignment() -> Iterator[Row]:
    """Time rows of 600 frames by 180 tokens, and one of an hour."""
    unit = per_second("rows")
    if has_gpu():
        import cupy

        sides = utterances(50_000, 600, 180, "cuda")
        seconds, found = timed_on_gpu(lambda: dr.ctc.align(*sides))
        check_alignment(found, *sides)
        yield Row("`ctc.align`, GPU", seconds, 50_000 / seconds, unit=unit)
        sides, pool = utterances(1, 180_000, 50_000, "cuda"), cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            seconds, found = timed(lambda: dr.ctc.align(*sides))
        check_alignment(found, *sides)
        work = f"`ctc.align`, GPU, 180,000 by 50,000, in {pool.total_bytes() / 1e9:.2f} GB"
        yield Row(work, seconds, 180_000 * 100_001 / seconds)
    sides = utterances(2000, 600, 180, "cpu")
    with on_the_cpu(one_core=True):
        seconds, found = timed(lambda: dr.ctc.align(*sides))
    check_alignment(found, *sides)
    peer = "hirschberg-viterbi", hirschberg_viterbi(*(side[:300] for side in sides))
    yield Row("`ctc.align`, one core", seconds, 2000 / seconds, *peer, unit=unit)


@if_installed
def hirschberg_viterbi(log_probs: dr.Ragged, tokens: dr.Ragged) -> float:
    """Time its plain Viterbi search, which is faster than its Hirschberg's on short rows."""
    import torch
    from hirschberg_viterbi import viterbi

    pairs = [[torch.tensor(a)[None] for a in pair] for pair in zip(log_probs, tokens, strict=True)]
    return len(pairs) / timed(lambda: [viterbi(*pair) for pair in pairs])[0]


def soft_dtw_loss() -> Iterator[Row]:
    """Time the loss and its backward pass to both sides, on frames of 80 channels.

    Under a large gamma, the alignment is spread over the whole table, which is the worst case.
    """
    import torch

    for pairs, frames, gamma in (32, 512, 1.0), (256, 1024, 1.0), (256, 1024, 1e5):
        x, y = (torch.randn(pairs, frames, 80, device="cuda", requires_grad=True) for _ in range(2))

        def step(x: Any = x, y: Any = y, gamma: float = gamma) -> Any:
            values = dr.torch.soft_dtw(x, y, gamma=gamma)
            return values, torch.autograd.grad(values.sum(), (x, y))

        torch.cuda.reset_peak_memory_stats()
        seconds, (values, (of_x, _)) = timed_on_gpu(step)
        a, b = (side[-1].detach().cpu().numpy() for side in (x, y))
        value, gradient, _ = oracles.soft_dtw_gradients(a, b, gamma)
        np.testing.assert_allclose(values[-1].item(), value, rtol=1e-5)
        np.testing.assert_allclose(of_x[-1].cpu(), gradient, atol=1e-3 * abs(gradient).max())
        peak = torch.cuda.max_memory_allocated() / 1e9
        work = f"`soft_dtw`, {pairs} pairs of {frames}, gamma {gamma:g}, in {peak:.2f} GB"
        yield Row(work, seconds, pairs * frames**2 / seconds)
