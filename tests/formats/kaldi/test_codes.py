"""Matrices that are compressed already are not compressed again."""

from pathlib import Path

import kaldi_native_io as kaldi
import numpy as np
import pytest

import distrag as dr

METHODS = [2, 3, None, 5, 2, 2, None, 1]  # None is a plain matrix


@pytest.fixture
def archive():
    """Write a mixed archive with the peer, and return what it reads from a compressed copy."""
    rng = np.random.default_rng(0)
    matrices = [rng.standard_normal((10 + 7 * n, 4), "float32") for n in range(len(METHODS))]
    with Path("mixed.ark").open("wb") as mixed, Path("coded.ark").open("wb") as coded:
        for number, (matrix, method) in enumerate(zip(matrices, METHODS, strict=True)):
            with kaldi.CompressedMatrixWriter("ark:one.ark") as writer:
                writer.write(f"u{number}", matrix, kaldi.CompressionMethod(method or 1))
            coded.write(Path("one.ark").read_bytes())
            if method is None:
                with kaldi.FloatMatrixWriter("ark:one.ark") as writer:
                    writer.write(f"u{number}", matrix)
            mixed.write(Path("one.ark").read_bytes())
    with kaldi.SequentialFloatMatrixReader("ark:coded.ark") as reader:
        return dr.Ragged.from_rows([np.array(matrix) for _, matrix in reader])


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x,
        lambda x: x[::-3],
        lambda x: (
            x.persist(codec=dr.KaldiCodec())[::-3]
            if isinstance(x, dr.RaggedCollection)
            else x[::-3]
        ),
        lambda x: x[[6, 0, 0, 3]],
        lambda x: x[x.lengths() > 20][1:],
        lambda x: x[x.max(axis=(1, 2)) > -9],
        lambda x: x.with_row_attrs(n=np.arange(8)),
        lambda x: dr.concatenate([x[5:], x[:0], x[:2]]),
    ],
)
def test_an_archive_enters_a_store_as_it_is(archive, pick, device):
    x = pick(dr.read_kaldi("mixed.ark", npartitions=3))
    stored = x.repartition(npartitions=2).to_zarr("x.zarr", codec=dr.KaldiCodec())
    assert stored.compute().equals(pick(archive))
    assert stored.row_attrs["key"].tolist() == x.row_attrs["key"].tolist()


def test_the_bytes_come_back_out_of_a_store(archive, device):
    x = dr.read_kaldi("mixed.ark", npartitions=11)
    x[:6].to_zarr("x.zarr", codec=dr.KaldiCodec())
    stored = x[6:7].to_zarr("x.zarr", mode="a")  # plain, so it is compressed on its way out
    stored = x[7:].to_zarr("x.zarr", mode="a", codec=dr.KaldiCodec())
    copy = stored.persist().to_zarr("y.zarr", codec=dr.KaldiCodec())
    dr.write_kaldi(copy, "out.ark", compression=1)
    assert Path("out.ark").read_bytes() == Path("coded.ark").read_bytes()


def test_changed_values_and_other_methods_are_compressed_anew(archive, device):
    x = dr.read_kaldi("coded.ark")
    for name, change, codec in (("a", abs, dr.KaldiCodec()), ("b", lambda x: x, dr.KaldiCodec(5))):
        stored = change(x).to_zarr(name, codec=codec)
        assert stored.compute().equals(codec.decode(codec.encode(change(archive))))
