"""The lossy codecs on the GPU. An operation's bytes are its values plus its codes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import distrag as dr
from benchmarks.measure import Row, copy_rate, gigabytes, speech_on_gpu, timed, timed_on_gpu

ROWS = 16_000
RANGE = 4.0


def on_the_gpu() -> Iterator[Row]:
    """Time both directions of each codec on rows that are on the GPU already."""
    limit, x = copy_rate(), speech_on_gpu(ROWS)
    for dtype in ("int8", "int16"):
        yield from _fixed_range(x.values, dtype, limit)
    yield from _kaldi(x, limit)


def _fixed_range(values: np.ndarray, dtype: str, limit: float) -> Iterator[Row]:
    import cupy

    codec, bounds = dr.FixedRange(dtype, RANGE), np.iinfo(dtype)
    scale = np.float32(RANGE) / np.float32(bounds.max)
    inverse, codes = np.float32(1 / float(scale)), codec.encode(values)
    encode = cupy.ElementwiseKernel(
        "float32 x, float32 inverse, float32 low, float32 high",
        f"{dtype} code",
        "code = fminf(fmaxf(rintf(x * inverse), low), high)",
    )
    decode = cupy.ElementwiseKernel(f"{dtype} code, float32 scale", "float32 x", "x = code * scale")
    cases = {
        "encode": (
            lambda: codec.encode(values),
            lambda: encode(values, inverse, *np.float32([bounds.min, bounds.max])),
        ),
        "decode": (lambda: codec.decode(codes), lambda: decode(codes, scale)),
    }
    size = values.nbytes + codes.nbytes
    for name, (ours, theirs) in cases.items():
        (seconds, result), (peer_seconds, expected) = timed_on_gpu(ours), timed_on_gpu(theirs)
        assert cupy.array_equal(result, expected)
        rates = size / seconds, "`cupy.ElementwiseKernel`", size / peer_seconds
        yield Row(f"`FixedRange` {name}, {dtype}", seconds, *rates, limit, gigabytes)


def _kaldi(x: dr.Ragged, limit: float) -> Iterator[Row]:
    import kaldi_native_io as kaldi

    codec, step = dr.KaldiCodec(), len(x) // 100
    encoding, codes = timed_on_gpu(lambda: codec.encode(x))
    decoding, decoded = timed_on_gpu(lambda: codec.decode(codes))

    rows, sample = (list(y[::step].to("cpu")) for y in (x, codes))
    with tempfile.TemporaryDirectory() as folder:
        ark = Path(folder, "sample.ark")

        def write() -> None:
            with kaldi.CompressedMatrixWriter(f"ark:{ark}") as writer:
                for row in rows:
                    writer.write("k", row, kaldi.CompressionMethod(codec.method))

        def read() -> list[np.ndarray]:
            with kaldi.SequentialFloatMatrixReader(f"ark:{ark}") as reader:
                return [matrix.copy() for _, matrix in reader]

        (writing, _), (reading, expected) = timed(write), timed(read)
        assert ark.read_bytes() == b"".join(b"k \0B" + row.tobytes() for row in sample)
    assert decoded[::step].to("cpu").equals(dr.Ragged.from_rows(expected))

    size, sample_size = x.nbytes + codes.nbytes, sum(row.nbytes for row in rows + sample)
    for name, seconds, peer in ("encode", encoding, writing), ("decode", decoding, reading):
        rates = size / seconds, "kaldi_native_io, one core, through a file", sample_size / peer
        yield Row(f"`KaldiCodec` {name}", seconds, *rates, limit, gigabytes)
