"""A long pair on the CPU, which is cut among lanes and cores."""

import dask
import numpy as np
import pytest

import distrag as dr
from distrag.device import cores
from distrag.kernels.dtw import cpu_long
from distrag.metrics import DTW, MSM, TWE, SoftDTW
from tests import oracles


@pytest.fixture(autouse=True)
def on_the_cpu():
    with dask.config.set({"distrag.device": "cpu"}):
        yield


@pytest.fixture
def cut(monkeypatch):
    """Return a function after which short pairs count as long. It returns the list of those cut."""

    def from_now_on(core_count):
        monkeypatch.setattr(cores, "machine_cores", lambda: core_count)
        for name in ("_MIN_CELLS", "_MIN_CELLS_PER_BLOCK", "_MIN_BLOCK_ROWS", "_MIN_COLUMNS"):
            monkeypatch.setattr(cpu_long, name, 1)
        tables, table = [], cpu_long._Table
        monkeypatch.setattr(
            cpu_long, "_Table", lambda *a, **k: tables.append(table(*a, **k)) or tables[-1]
        )
        return tables

    return from_now_on


def rows(lengths, channels=1, dtype=np.float32):
    rng = np.random.default_rng(lengths)
    return [rng.standard_normal((length, channels)).astype(dtype) for length in lengths]


@pytest.mark.parametrize("core_count", [1, 5])
@pytest.mark.parametrize("window", [None, 0, 3, 300])
def test_lengths_at_every_boundary(cut, core_count, window):
    lengths = [(1, 1), (2, 700), (61, 17), (256, 256), (257, 257), (1026, 1023), (1301, 1299)]
    pairs = [rows(both) for both in lengths]
    whole = [dr.dtw.distance(a, b, window=window) for a, b in pairs]
    tables = cut(core_count)
    assert [dr.dtw.distance(a, b, window=window) for a, b in pairs] == whole
    assert len(tables) == len(pairs)
    np.testing.assert_allclose(whole, [oracles.dtw(*p, window=window) for p in pairs], rtol=1e-4)


@pytest.mark.parametrize("window", [1, 2, 3, 4, 70, None])
@pytest.mark.parametrize("shift", [-400, 400])
def test_a_path_along_the_edge_of_the_window(cut, window, shift):
    a, b = np.arange(1100.0), np.arange(1100.0) + shift
    tables = cut(3)
    assert dr.dtw.distance(a, b, window=window) == oracles.dtw(a, b, window=window)
    assert len(tables[0].progress) >= 3


@pytest.mark.parametrize(
    ("measure", "channels", "dtype"),
    [
        (DTW(), 3, np.float64),
        (DTW(window=40), 200, np.float32),
        (DTW(cost="cosine"), 64, np.float32),
        (DTW(penalty=1), 1, np.float32),
        (SoftDTW(window=40), 1, np.float32),
        (MSM(), 1, np.float32),
        (TWE(), 3, np.float32),
    ],
)
def test_every_kind_has_the_bits_of_the_uncut_table(cut, measure, channels, dtype):
    x, y = rows([701, 530], channels, dtype), rows([610, 643], channels, dtype)
    whole = dr.cdist(x, y, metric=measure)
    tables = cut(3)
    np.testing.assert_array_equal(dr.cdist(x, y, metric=measure), whole)
    assert len(tables) == whole.size


def test_long_pairs_among_short_and_special_ones(cut):
    x, y = rows([5, 900, 0, 30, 800, 850]), rows([7, 700, 9, 20, 950, 850])
    x[5][400] = np.nan
    tables = cut(4)
    expected = [oracles.dtw(a, b) for a, b in zip(x, y, strict=True)]
    np.testing.assert_allclose(dr.dtw.pairs(x, y), expected, rtol=1e-4)
    assert len(tables) == 3


def test_an_error_in_one_slab_leaves_no_other_waiting(cut, monkeypatch):
    lanes = cpu_long._Table._lanes
    monkeypatch.setattr(cpu_long._Table, "_lanes", lambda t, at: lanes(t, at) if at else 1 / 0)
    cut(4)
    with pytest.raises(ZeroDivisionError):
        dr.dtw.distance(*rows([1100, 1100]))


def test_a_pair_of_the_real_size_is_cut(monkeypatch):
    a, b = rows([9001, 8200])
    monkeypatch.setattr("distrag.kernels.dtw.cpu._run", None)
    value = dr.dtw.distance(a, b)
    monkeypatch.undo()
    monkeypatch.setattr(cpu_long, "_MIN_CELLS", np.inf)
    assert value == dr.dtw.distance(a, b)
