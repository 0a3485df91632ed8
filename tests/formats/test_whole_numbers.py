"""No reader or writer rounds a whole number, and measurements still read as float32."""

from pathlib import Path

import numpy as np
import pytest

import distrag as dr
from distrag.cli import main

T = 1_700_000_001
# Each has a small row first, so that the type cannot be told from the first one.
FORMS = {
    "a.csv": "a,1,0\nb,{},{}\n",
    "a.ts": "@data\n1,0\n{},{}\n",
    "a.ark": "a [\n 1 0 ]\nb [\n {} {} ]\n",
}


def read(name, words, **options):
    Path(name).write_text(FORMS[name].format(*words))
    return (dr.read_kaldi if name == "a.ark" else dr.read_ucr)(name, **options).compute()


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("spelling", ["{}", "{}.0", "{:.18e}", "{:.9E}"])
@pytest.mark.parametrize("numbers", [(T, T + 49), (3, -(2**24) - 1), (T + 49, T + 59)])
def test_text_is_read_exactly_or_refused(name, spelling, numbers):
    words = [spelling.format(number) for number in numbers]
    assert read(name, words).values.ravel().tolist() == [1, 0, *numbers]
    with pytest.raises(ValueError, match=rf"{name}.*whole number.*dtype='float64'"):
        read(name, words, dtype="float32")


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    "word",
    [
        "1.2345678e+08",
        "9.8765433e+08",
        "3.000000000000000000e+10",
        "1.234567890123456717e+08",
        "1.234567902e+13",
        "1e20",
        "1.2345678901234567e+20",
        "1700000000",
        "0.123456789012",
    ],
)
def test_measurements_stay_float32(name, word):
    values = read(name, [word, word]).values
    assert (values.dtype, values.ravel()[-1]) == (np.float32, np.float32(word))


@pytest.mark.parametrize("name", FORMS)
def test_times_with_fractions_keep_their_seconds(name):
    assert read(name, [T + 0.25, T + 0.5]).values.ravel()[2:].tolist() == [T + 0.25, T + 0.5]


@pytest.mark.parametrize("number", [2**53 + 1, -(2**63) + 1, 2**63 - 1, 2**63 + 1, 2**64 - 1])
def test_whole_numbers_past_float64(number):
    for name in ("a.csv", "a.ts"):
        r = read(name, [number, "NaN"])
        assert r.tolist() == [[1, 0], [number]]
        dr.write_ucr(r, f"{name}.ts")
        assert dr.read_ucr(f"{name}.ts").compute().tolist() == r.tolist()
        with pytest.raises(ValueError, match=r"dtype .* cannot hold '0\.5'"):
            read(name, [number, 0.5])
    Path("a.mtx").write_text(f"%%MatrixMarket matrix array real general\n1 1\n{number}\n")
    for call in (
        lambda: read("a.ark", [number, 1]),
        lambda: read("a.csv", [number, 1], dtype="float64"),
        lambda: dr.read_mtx("a.mtx"),
        lambda: dr.write_kaldi(r[:, :, None].with_row_attrs(key=["a", "b"]), "b.ark"),
    ):
        with pytest.raises(ValueError, match=f"whole number {number} exactly.*dtype"):
            call()
    dr.write_mtx(dr.CSR.from_dense(np.array([[number]], r.dtype)), "b.mtx")
    assert dr.read_mtx("b.mtx").compute().data.tolist() == [number]


def test_integers_in_a_text_archive_may_pass_int32():
    Path("a.ark").write_text("a 1\nb 3000000000\n")
    assert dr.read_kaldi("a.ark").compute().tolist() == [[1], [3_000_000_000]]
    with pytest.raises(ValueError, match="dtype='int64'"):
        dr.read_kaldi("a.ark", dtype="int32").compute()


@pytest.mark.parametrize(("number", "dtype"), [(T + 127, "float32"), (2**60 + 256, "float64")])
def test_writers_give_every_digit_of_a_whole_number(number, dtype):
    rows = dr.Ragged.from_rows([np.array([number], dtype)], row_attrs={"key": ["k"]})
    dr.write_ucr(rows, "a.ts")
    dr.write_kaldi(rows, "a.ark", text=True)
    assert dr.read_ucr("a.ts", dtype="float64").compute().tolist() == [[number]]
    assert dr.read_kaldi("a.ark", kind="vector", dtype="float64").compute().tolist() == [[number]]


@pytest.mark.parametrize("make", [dr.Ragged.from_rows, dr.CSR.from_dense])
@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_the_option_dtype_rounds_no_whole_number(make, dtype, device, capsys):
    rows = make(np.array([[5, T]], dtype))
    (dr.from_csr if isinstance(rows, dr.CSR) else dr.from_ragged)(rows).to_zarr("a")
    assert main(["convert", "a", "b", "--dtype", "float32"]) == 1
    assert f"{T} exactly. Pass dtype='float64'" in capsys.readouterr().err
    assert main(["convert", "a", "c", "--dtype", "float64"]) == 0
    assert dr.from_zarr("c").max().compute() == T


def test_convert_joins_files_of_which_only_one_needs_float64():
    Path("a.csv").write_text("a,0.5\n")
    Path("b.csv").write_text(f"b,{T},{T + 49}\n")
    assert main(["convert", "a.csv", "b.csv", "c"]) == 0
    assert dr.from_zarr("c").compute().tolist() == [[0.5], [T, T + 49]]
