"""Stores and persisted partitions under a codec."""

import tracemalloc
from pathlib import Path

import dask
import numpy as np
import pytest
import zarr

import distrag as dr
from tests.checks import check
from tests.samples import assert_same, keyed, ragged

LOSSY = [dr.KaldiCodec(), dr.KaldiCodec(5), dr.FixedRange("int8", 6), dr.FixedRange("int16", 6)]
FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1-codecs.zarr"


@pytest.fixture(autouse=True)
def _several_chunks_and_pieces(set_chunk_bytes, set_piece_bytes):
    set_chunk_bytes(101)
    set_piece_bytes(300)


def through(codec, r):
    if not isinstance(codec, dr.FixedRange | dr.KaldiCodec):
        return r
    options = {"frame_shape": r.values.shape[1:]} if isinstance(codec, dr.KaldiCodec) else {}
    return codec.decode(codec.encode(r), **options)


def size_of(path):
    return sum(file.stat().st_size for file in Path(path).glob("parts/*/values/c.*"))


@pytest.mark.parametrize("codec", [None, "zstd", *LOSSY], ids=repr)
@pytest.mark.parametrize(("depth", "frame"), [(1, ()), (1, (5,)), (2, (2, 3))])
def test_whole_and_ranged_reads(device, codec, depth, frame):
    r = ragged(0, depth, frame, "float64", rows=20)
    dr.from_ragged(r, divisions=[0, 0, 7, 20]).to_zarr("s.zarr", codec=codec)
    x, expected = dr.from_zarr("s.zarr"), through(codec, r)
    assert_same(x.compute(), expected)
    assert_same(x[5:11].compute(), expected[5:11])
    assert_same(x[3:3].compute(), expected[3:3])
    check(x, expected.tolist())


def test_each_append_has_its_own_codec(device):
    parts = [keyed(seed, 6, (3,)) for seed in range(6)]
    codecs = [*LOSSY, None, "zstd"]
    for part, codec in zip(parts, codecs, strict=True):
        x = dr.from_ragged(part).to_zarr("s.zarr", mode="a", codec=codec)
    expected = dr.concatenate(list(map(through, codecs, parts)))
    for rows in (x, x.persist(), x.repartition(npartitions=2)):
        assert_same(rows.compute(), expected)


def test_the_fixture_with_every_codec_opens(device):
    rows = [[[0, 1], [2, 3]], [], [[4, 5]] * 9]
    x = dr.from_zarr(FIXTURE)
    assert x.row_attrs["codec"][::3].tolist() == ["fixed-range", "kaldi", "zstd"]
    assert x.compute().tolist() == rows * 3


def test_lossy_rows_cannot_join_a_store_of_another_type():
    x = dr.from_ragged(dr.Ragged.from_nested([[1.0]]))
    x.to_zarr("s.zarr")
    with pytest.raises(ValueError, match="holds float64, since such codecs give float32"):
        x.to_zarr("s.zarr", mode="a", codec=dr.KaldiCodec())


def test_dense_rows(device):
    matrix = np.random.default_rng(0).random((50, 7), "float32")
    x, codec = dr.from_delayed([dask.delayed(matrix)]), dr.FixedRange("uint8", 1)
    stored = x.to_zarr("s.zarr", codec=codec)
    assert np.array_equal(stored[[40, 2]].compute(), codec.decode(codec.encode(matrix))[[40, 2]])
    with pytest.raises(ValueError, match=r"Expected ragged rows.*Use FixedRange"):
        x.to_zarr("t.zarr", codec=dr.KaldiCodec())
    assert not Path("t.zarr").exists()


def test_zstd_shrinks_tokens_and_zarr_alone_reads_them(device, set_chunk_bytes):
    set_chunk_bytes(4096)
    tokens = dr.Ragged(np.random.default_rng(0).integers(0, 200, 5000), [0, 10, 5000])
    assert_same(dr.from_ragged(tokens.to(device)).to_zarr("s.zarr", codec="zstd").compute(), tokens)
    assert size_of("s.zarr") < tokens.nbytes / 3
    (path,) = Path("s.zarr").glob("parts/*/values")
    assert np.array_equal(zarr.open_array(path, mode="r")[:], tokens.values)


@pytest.mark.parametrize("codec", [*LOSSY, dr.FixedRange("uint8", 0)], ids=repr)
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e300])
def test_what_is_not_finite_is_refused_by_its_row(device, codec, bad):
    r = dr.Ragged.from_nested([[1], [], [2], [], [3, bad]], row_attrs={"key": list("abcde")})
    x = dr.from_ragged(r, divisions=[0, 2, 5])
    x[:2].to_zarr("s.zarr", codec=codec)
    with pytest.raises(ValueError, match=r"finite in float32, but row 4 \(key='e'\) has"):
        x.to_zarr("s.zarr", mode="a", codec=codec)
    with pytest.raises(ValueError, match=r"row 1 of partition 1 \(key='e'\) has"):
        x[x.lengths() > 0].persist(codec=codec)
    assert len(dr.from_zarr("s.zarr")) == 2


@pytest.mark.parametrize("codec", [dr.FixedRange("uint8", 255), dr.KaldiCodec(6)], ids=repr)
def test_clamped_values_are_counted(device, codec):
    x = dr.from_ragged(dr.Ragged.from_nested([[-1, 0, 255], [256, 1000, 7]]), npartitions=2)
    with pytest.warns(dr.ClampingWarning, match=r"^3 value\(s\) in .*s.zarr") as caught:
        stored = x.to_zarr("s.zarr", codec=codec)
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert stored.compute().tolist() == [[0, 0, 255], [255, 255, 7]]


def test_a_clamping_warning_that_is_made_an_error_publishes_nothing(device):
    x = dr.from_ragged(dr.Ragged.from_nested([[1, 500]]))
    x.to_zarr("s.zarr")
    with pytest.raises(dr.ClampingWarning):
        x.to_zarr("s.zarr", mode="w", codec=dr.FixedRange("int8", 1))
    assert dr.from_zarr("s.zarr").compute().tolist() == [[1, 500]]


@pytest.mark.parametrize("method", [1, 2, 3, 5])
def test_finite_values_never_come_back_infinite(device, method):
    def stored(size):
        rows = np.float32([[1] * 12, [size] * 12, [-size] * 6 + [size] * 6])
        x = dr.from_ragged(dr.Ragged.from_rows(rows))
        return x.to_zarr("s.zarr", mode="w", codec=dr.KaldiCodec(method)).compute()

    assert np.isfinite(stored(1e36).values).all()
    with pytest.raises(ValueError, match=r"up to 1e\+36 in size, but row 1 has 2e\+36"):
        stored(2e36)


def test_values_that_would_wrap_are_refused(device):
    x = dr.from_ragged(dr.Ragged.from_nested([[1.0, -1.007], [0, 1.01]]), npartitions=2)
    codec = dr.FixedRange("int8", 1, truncate=False)
    with pytest.raises(ValueError, match=r"row 1 has 1.01. Its code would wrap"):
        x.to_zarr("s.zarr", codec=codec)
    assert len(x[:1].to_zarr("s.zarr", codec=codec)) == 1


@pytest.mark.parametrize("codec", [dr.KaldiCodec(), dr.FixedRange("int8", 6)], ids=repr)
def test_persisted_codes_take_a_quarter_of_the_memory(device, codec, set_chunk_bytes):
    set_chunk_bytes(4096)
    r = keyed(0, 6, (8,), longest=2000)
    x, expected = dr.from_ragged(r, npartitions=2), through(codec, r)
    stored = x.to_zarr("s.zarr", codec=codec)
    for kept in x.persist(codec=codec), stored.persist(), stored.persist().persist():
        held = [part for part in kept.__dask_graph__().values() if isinstance(part, dr.Ragged)]
        assert [part.device for part in held] == [device] * 2
        assert sum(part.nbytes for part in held) < r.nbytes / 3.8
        assert_same(kept.compute(), expected)
        check(kept[1:].max(axis=1), expected[1:].max(axis=1).tolist())


@pytest.mark.parametrize("codec", [None, dr.KaldiCodec()], ids=repr)
def test_a_scan_of_ten_times_the_store_needs_no_more_memory(
    device, codec, set_chunk_bytes, set_piece_bytes
):
    set_chunk_bytes(1 << 18)
    set_piece_bytes(1 << 19)
    block = dr.from_ragged(dr.Ragged(np.ones((1 << 14, 32), "float32"), [0, 1 << 14]))

    def peak(partitions):
        x = dr.concatenate([block] * partitions).to_zarr(f"{partitions}.zarr", codec=codec)
        assert x.sum().compute(scheduler="sync") == partitions << 19
        if device == "cuda":
            import cupy

            with cupy.cuda.using_allocator((pool := cupy.cuda.MemoryPool()).malloc):
                dask.compute(x.sum(), x.max(axis=1), scheduler="sync")
            return pool.total_bytes()
        tracemalloc.start()
        try:
            dask.compute(x.sum(), x.max(axis=1), scheduler="sync")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert 1 << 21 <= peak(30) < 1.3 * peak(3)
