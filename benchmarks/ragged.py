"""Ragged operations on the GPU, beside PyTorch and a plain copy.

An operation's bytes are its inputs and outputs, row splits included, each counted once.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import distrag as dr
from benchmarks.measure import Row, copy_rate, gigabytes, if_installed, rows_on_gpu, timed_on_gpu
from distrag.device import to_host

SHAPES = {
    "16 M rows of 0-16": lambda rng: (rng.integers(0, 17, 16_000_000), ()),
    "160,000 rows of 100-1,500": lambda rng: (rng.integers(100, 1501, 160_000), ()),
    "400,000 Zipf(1.7) rows, up to 5 M": lambda rng: (
        rng.zipf(1.7, 400_000).clip(0, 5 * 10**6),
        (),
    ),
    "4,000 rows of 100-1,500 by 80": lambda rng: (rng.integers(100, 1501, 4000), (80,)),
}
*_, SPEECH = SHAPES


def on_the_gpu() -> Iterator[Row]:
    """Time each operation on rows that are on the GPU already."""
    limit = copy_rate()
    for shape in SHAPES:
        x = random_rows(shape)
        cases = (
            [_reduction(x, "sum"), _reduction(x, "max")] if shape != SPEECH else [_standardize(x)]
        )
        for name, size, seconds, peer in [*cases, _gather(x), _broadcast(x)]:
            rates = size / seconds, "PyTorch", peer and size / peer
            yield Row(f"{name}, {shape}", seconds, *rates, limit, gigabytes)
    yield from _stack(limit)


def ordering() -> Iterator[Row]:
    """Time sorting, selection and a mask, in multiples of a copy of the values."""
    x, limit = random_rows("160,000 rows of 100-1,500"), copy_rate()
    cases = {
        "`sort`": (x.sort, np.sort),
        "`topk(10)`": (lambda: x.topk(10), lambda row: np.sort(row)[::-1][:10]),
        "`r[r > 0]`": (lambda: x[x > 0], lambda row: row[row > 0]),
    }
    for work, (run, oracle) in cases.items():
        seconds, result = timed_on_gpu(run)
        _check_rows(x, result, lambda i, oracle=oracle: oracle(_row(x, i)))
        yield Row(
            work, seconds, seconds * limit / (2 * x.values.nbytes), unit="{:.1f} copies".format
        )


def random_rows(shape: str) -> dr.Ragged:
    """Return normal float32 rows of one of the `SHAPES`."""
    return rows_on_gpu(*SHAPES[shape](np.random.default_rng(0)))


# Each case returns its name, its bytes, our seconds and PyTorch's.
Case = tuple[str, int, float, float | None]


def _reduction(x: dr.Ragged, name: str) -> Case:
    seconds, result = timed_on_gpu(lambda: getattr(x, name)(axis=1))
    nothing = {"sum": 0, "max": -np.inf}[name]
    _check_rows(x, result, lambda i: getattr(_row(x, i), name)(initial=nothing))

    def peer(torch: Any, values: Any, splits: Any) -> Any:
        return torch.segment_reduce(values, name, offsets=splits, unsafe=True)

    return f"Row {name}", x.nbytes + result.nbytes, seconds, _torch(peer, x, result)


def _standardize(x: dr.Ragged) -> Case:
    seconds, result = timed_on_gpu(x.standardize)
    _check_rows(x, result, lambda i: ((row := _row(x, i)) - row.mean(0)) / row.std(0))

    def peer(torch: Any, values: Any, splits: Any) -> Any:
        def row_means(of: Any) -> Any:
            means = torch.segment_reduce(of, "mean", offsets=splits, unsafe=True)
            return means.repeat_interleave(splits.diff(), 0, output_size=len(of))

        centred = values - row_means(values)
        return centred * row_means(centred.square()).rsqrt()

    return "`standardize`", x.nbytes + x.values.nbytes, seconds, _torch(peer, x, result.values)


def _gather(x: dr.Ragged) -> Case:
    import cupy

    order = cupy.asarray(np.random.default_rng(1).permutation(len(x)))
    seconds, result = timed_on_gpu(lambda: x[order])
    _check_rows(x, result, lambda i: _row(x, int(order[i])))

    def peer(torch: Any, values: Any, splits: Any) -> Any:
        rows = torch.from_dlpack(order)
        lengths = splits.diff()[rows]
        shifts = splits[rows] - (lengths.cumsum(0) - lengths)
        items = shifts.repeat_interleave(lengths, output_size=len(values))
        return values[items + torch.arange(len(values), device="cuda")]

    return "Shuffle rows", 2 * x.nbytes + order.nbytes, seconds, _torch(peer, x, result.values)


def _broadcast(x: dr.Ragged) -> Case:
    import cupy

    per_row = cupy.random.default_rng(1).standard_normal((len(x), 1, *x.shape[2:]), np.float32)
    seconds, result = timed_on_gpu(lambda: x - per_row)
    _check_rows(x, result, lambda i: _row(x, i) - to_host(per_row[i]))

    def peer(torch: Any, values: Any, splits: Any) -> Any:
        operand = torch.from_dlpack(per_row)[:, 0]
        return values - operand.repeat_interleave(splits.diff(), 0, output_size=len(values))

    size = x.nbytes + per_row.nbytes + x.values.nbytes
    return "`x - per_row`", size, seconds, _torch(peer, x, result.values)


def _stack(limit: float) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    shapes = [dr.RaggedShape.from_lengths(rng.integers(0, 211, 100)) for _ in range(10_000)]
    on_host = [dr.Ragged(rng.standard_normal(s.sizes[1], np.float32), s) for s in shapes]
    sources = [source.to("cuda") for source in on_host]
    size = 2 * sum(source.nbytes for source in sources)

    @if_installed
    def cat() -> float:
        import torch

        tensors = [torch.from_dlpack(source.values) for source in sources]
        return size / timed_on_gpu(lambda: torch.cat(tensors))[0]

    peer = "`torch.cat`, values alone", cat()
    for name, given in ("a list", sources), ("an `ArrayOfRagged`", dr.ArrayOfRagged(sources)):
        seconds, result = timed_on_gpu(lambda given=given: dr.stack(given))
        assert all(
            mine.equals(known) for mine, known in zip(result.to("cpu"), on_host, strict=True)
        )
        work = f"`stack` 10,000 sources, {result.values.nbytes / 1e6:.0f} MB, from {name}"
        yield Row(work, seconds, size / seconds, *peer, limit, gigabytes)


def _row(x: dr.Ragged, number: int) -> Any:
    start, stop = x.row_splits()[number : number + 2].tolist()
    return to_host(x.values[start:stop]).astype(np.float64)


def _check_rows(x: dr.Ragged, result: Any, expected: Callable[[int], Any]) -> None:
    """Hold the first, last, longest and some random rows to NumPy."""
    some = np.random.default_rng(0).integers(len(x), size=200).tolist()
    for number in [0, len(x) - 1, int(x.lengths().argmax()), *some]:
        np.testing.assert_allclose(to_host(result[number]), expected(number), rtol=1e-6, atol=1e-6)


@if_installed
def _torch(peer: Callable[..., Any], x: dr.Ragged, ours: Any) -> float:
    """Return PyTorch's seconds, and hold all of our result to its own."""
    import torch

    arrays = torch.from_dlpack(x.values), torch.from_dlpack(x.row_splits())
    seconds, theirs = timed_on_gpu(lambda: peer(torch, *arrays))
    torch.testing.assert_close(torch.from_dlpack(ours), theirs, rtol=1e-3, atol=1e-2)
    return seconds
