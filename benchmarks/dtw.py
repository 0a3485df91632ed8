"""All pairs of two batches in memory, and one long pair."""

from collections.abc import Iterator

import distrag as dr
from benchmarks import dtw_peers as peers
from benchmarks.measure import (
    Row,
    cells,
    check_entries,
    gpu_limit,
    random_rows,
    tensor_core_limit,
    timed,
)
from distrag.device import core_count, single_core
from distrag.kernels.dtw.sequences import MIN_TENSOR_CORE_CHANNELS

# (rows on each side, shortest and longest length, channels), sized to take half a second or more.
GPU_CASES = [
    (7000, (100, 500), 1),
    (16_000, (128, 128), 1),
    (8000, (256, 256), 1),
    (4000, (512, 512), 1),
    (2000, (1024, 1024), 1),
    (1000, (2048, 2048), 1),
    (500, (4096, 4096), 1),
    (125, (16_384, 16_384), 1),
    (220, (2048, 16_384), 1),
    (4000, (50, 300), 13),
    (2500, (50, 300), 40),
    (1800, (50, 300), 80),
]
CPU_CASES = [(400, (100, 500), 1), (128, (100, 500), 13)]


def time_cdist(x: dr.Ragged, y: dr.Ragged, window: float | None = None) -> float:
    """Return the seconds that a checked `cdist` takes."""

    def run() -> object:
        matrix = dr.dtw.cdist(x, y, window=window)
        float(matrix[-1, -1])  # waits for the GPU
        return matrix

    seconds, matrix = timed(run)
    check_entries(matrix, x, y, window)
    return seconds


def on_the_gpu() -> Iterator[Row]:
    """Time batches that are on the GPU already."""
    for rows, lengths, channels in GPU_CASES:
        x, y = (random_rows(seed, rows, lengths, channels) for seed in (0, 1))
        seconds = time_cdist(x.to("cuda"), y.to("cuda"))
        if lengths[1] > 1024:  # a peer would take minutes
            peer = "", None
        elif channels == 1:
            few = 20_000 // lengths[1]
            peer = "dtaidistance, all cores", peers.dtaidistance(x[:few], y[:few], parallel=True)
        else:
            peer = "torch.cdist, costs alone", peers.torch_costs(x, y)
        work = f"GPU, {describe(lengths, channels)}"
        limit = (tensor_core_limit if channels >= MIN_TENSOR_CORE_CHANNELS else gpu_limit)(channels)
        yield Row(work, seconds, cells(x, y) / seconds, *peer, limit)


def on_one_core() -> Iterator[Row]:
    """Time one core beside two peers, which get a part of the same rows."""
    for rows, lengths, channels in CPU_CASES:
        x, y = (random_rows(seed, rows, lengths, channels) for seed in (0, 1))
        with single_core():
            seconds = time_cdist(x, y)
        for peer in (peers.dtaidistance, peers.aeon):
            work = f"One core, {describe(lengths, channels)}"
            rate = peer(x[: rows // 8], y[: rows // 8])
            yield Row(work, seconds, cells(x, y) / seconds, peer.__name__, rate)


def long_pair() -> Iterator[Row]:
    """Time one pair on all cores, beside the same on one."""
    x, y = (random_rows(seed, 1, (100_000, 100_000)) for seed in (0, 1))
    seconds, value = timed(lambda: dr.dtw.pairs(x, y))
    with single_core():
        alone, same = timed(lambda: dr.dtw.cdist(x, y))
    assert value[0] == same[0, 0]
    check_entries(same, x, y)
    work = f"One pair of 100,000 by 100,000, {core_count()} cores"
    yield Row(work, seconds, cells(x, y) / seconds, "One core", cells(x, y) / alone)


def describe(lengths: tuple[int, int], channels: int) -> str:
    """Name a kind of rows."""
    span = "-".join(map(str, sorted(set(lengths))))
    return f"{channels} channel{'s' * (channels > 1)}, length {span}"
