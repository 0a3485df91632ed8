"""The arrays and containers of other libraries: padded, channels first, lazy or foreign."""

import dask
import dask.array as da
import numpy as np
import pytest

import distrag as dr
from distrag.device import to_device
from tests import oracles
from tests.dtw.expected import computed, nearest
from tests.samples import assert_close, series

LENGTHS = [7, 3, 9, 0, 5, 9]


def padded(rows):
    return dr.Ragged.from_rows(rows).to_padded(9, fill_value=np.nan)


def dense_collection(array):
    return dr.from_ragged(dr.Ragged.from_rows(array), npartitions=2).to_padded(array.shape[1])


FORMS = {
    "array": lambda array, device: to_device(array, device),
    "list of rows": lambda array, device: list(to_device(array, device)),
    "nested lists": lambda array, device: array.tolist(),
    "DenseCollection": lambda array, device: dense_collection(array),
    "Dask array": lambda array, device: da.from_array(array, chunks=2),
    "filtered Dask array": lambda array, device: da.from_array(array, chunks=4)[
        da.ones(len(array), dtype=bool, chunks=4)
    ],
}


@pytest.mark.parametrize("frame", [(), (1,), (3,)])
@pytest.mark.parametrize("as_form", FORMS.values(), ids=FORMS)
def test_nan_at_the_end_of_an_arrays_rows_is_padding(device, as_form, frame):
    x, y = series(0, LENGTHS, frame, "float64"), series(1, LENGTHS[::-1], frame, "float64")
    a, b, matrix = as_form(padded(x), device), as_form(padded(y), device), oracles.cdist(x, y)
    found = computed(dr.dtw.cdist(a, b), dr.dtw.pairs(a, y), dr.dtw.knn(x, b, k=2)[1])
    assert_close(found[0], matrix)
    assert_close(found[1], matrix.diagonal())
    assert found[2].tolist() == nearest(matrix, 2)[1].tolist()


def test_one_sequence_and_first_centres_may_be_padded_too(device):
    x = series(0, [7, 3, 9, 5], (1,), "float64")
    array = padded(x)
    assert dr.dtw.distance(array[0], array[1]) == pytest.approx(oracles.dtw(x[0], x[1]))
    assert_close(dr.dtw.barycenter(array, init=array[1]), dr.dtw.barycenter(x, init=x[1]))
    expected = dr.dtw.kmeans(x, 2, init=x[:2]).centres
    for form in (array, da.from_array(array, chunks=3)):
        centres = dr.dtw.kmeans(form, 2, init=form[:2]).centres
        assert centres.lengths().tolist() == [7, 3]
        assert_close(centres.values, expected.values)


def test_other_nan_is_no_padding(device):
    inside, in_one_channel = [[1, np.nan, 2]], [[[1, 1], [1, 1], [2, np.nan]]]
    for x in (inside, in_one_channel, dr.Ragged.from_rows([[1, np.nan]])):
        assert np.isnan(dr.dtw.cdist(x)).all()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("frame", [(), (3,), (2, 4)])
def test_from_padded_finds_the_lengths_in_either_layout(device, frame, side):
    rows = series(0, LENGTHS, frame)
    rows[0][2] = rows[2].flat[-1 if frame else 1] = np.nan
    x = dr.Ragged.from_rows(rows)
    array = x.to_padded(9, fill_value=np.nan, side=side)
    for given, flag in ((array, False), (np.moveaxis(array, 1, -1), True)):
        options = {"side": side, "channels_first": flag}
        assert dr.Ragged.from_padded(to_device(given, device), **options).equals(x)
        assert dr.Ragged.from_padded(to_device(given, device), LENGTHS, **options).equals(x)
        for lazy in (dense_collection(given), da.from_array(given, chunks=4)):
            assert dr.RaggedCollection.from_padded(lazy, **options).compute().equals(x)


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0), (2, 0, 4)])
def test_from_padded_keeps_all_of_an_array_of_integers(device, shape):
    array = np.ones(shape, np.int16)
    assert dr.Ragged.from_padded(to_device(array, device)).tolist() == array.tolist()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("as_form", FORMS.values(), ids=FORMS)
def test_fewer_frames_than_channels_on_every_side_is_refused(as_form, channels):
    x = as_form(np.ones((4, channels, 20)), "cpu")
    for call in (
        lambda: dr.dtw.cdist(x),
        lambda: dr.dtw.knn(np.ones((1, channels, 20)), x),
        lambda: dr.dtw.knn(np.ones((1, 20)), x),
        lambda: dr.dtw.paths(x, x),
        lambda: dr.dtw.kmeans(x, 2),
        lambda: dr.dtw.barycenter(x, init=np.ones((channels, 20))),
        lambda: dr.dtw.knn(np.ones((2, channels, 30)), x),
    ):
        with pytest.raises(ValueError, match=r"from_padded\(X, channels_first=True\)"):
            call()


def test_two_sequences_of_one_frame_are_refused():
    with pytest.raises(ValueError, match=r"\(1, 20\).*transpose.*from_padded"):
        dr.dtw.distance(np.ones((1, 20)), np.zeros((1, 20)))


def test_a_batch_axis_that_was_left_on_is_refused():
    a, b = np.ones((2, 1, 20, 3))
    for x, y in (a, b), (a, b[:, :9]), (a[0], b):
        with pytest.raises(ValueError, match=r"got \(1, \d+, 3\).*batch axis"):
            dr.dtw.distance(x, y)
    with pytest.raises(ValueError, match="batch axis"):
        dr.dtw.cdist(dr.from_ragged(dr.Ragged.from_rows([a, b])))
    assert dr.dtw.distance(a, np.zeros((2, 20, 3))) == 120


def test_either_reading_of_a_wide_array_can_be_asked_for(device):
    array = np.stack(series(0, [2] * 4, (13,)))
    for make, given in ((dr.Ragged, array), (dr.RaggedCollection, da.from_array(array))):
        with pytest.raises(ValueError, match="Pass channels_first=True"):
            make.from_padded(given)
    for flag, rows in ((False, array), (True, array.swapaxes(1, 2))):
        x = dr.Ragged.from_padded(array, channels_first=flag)
        assert_close(dr.dtw.cdist(x, rows), oracles.cdist(rows, rows))


def test_wide_frames_are_taken_where_something_tells_the_layout(device):
    a, b, c = series(0, [2, 5, 20], (13,))
    for x, y in (([a], [b]), ([a, b], [a, b]), (a[None], c[None]), (a[:1], a[1:])):
        assert_close(dr.dtw.cdist(x, y), oracles.cdist(x, y))
    assert dr.dtw.distance(b, b[::-1]) == pytest.approx(oracles.dtw(b, b[::-1]))


def test_a_lazy_array_is_cut_by_its_frames_and_computed_later():
    def count_tasks(x):
        return len(dr.dtw.knn(x, x).indices.__dask_graph__())

    def refuse(*arguments, **options):
        pytest.fail("work was scheduled")

    with dask.config.set(scheduler=refuse, num_workers=4):
        short, long = (count_tasks(da.ones((20, frames), chunks=-1)) for frames in (5, 500))
    assert long >= short + 7


def test_containers_of_pandas_are_batches(device):
    pd, rows = pytest.importorskip("pandas"), series(0, [7, 3, 9], dtype="float64")
    objects = np.array(rows, object)
    for x in (
        pd.DataFrame(padded(rows)).to_numpy(),
        objects,
        pd.Series(objects, index=[5, 1, 9]),
    ):
        assert_close(dr.dtw.cdist(x), oracles.cdist(rows, rows))
    for label in (["a", "b", "c"], [1.0, 2.0, 3.0]):
        for call in (dr.dtw.cdist, dr.Ragged.from_padded, dr.Ragged.from_rows):
            with pytest.raises(TypeError, match=r"got a DataFrame.*drop the columns.*to_numpy"):
                call(pd.DataFrame(padded(rows)).assign(label=label))
    with pytest.raises(TypeError, match="pass that column"):
        dr.dtw.cdist(pd.DataFrame({"series": objects}))
    stamps = pd.DataFrame({"time": [2**60 + 1] * 3, "value": 0.5})
    with pytest.raises(ValueError, match="float64 holds exactly"):
        dr.dtw.distance(stamps, stamps)


def test_a_tensor_is_a_batch_or_the_error_names_the_conversion(device):
    torch, rows = pytest.importorskip("torch"), series(0, [7, 3, 9])
    assert_close(dr.dtw.cdist(torch.tensor(padded(rows))), oracles.cdist(rows, rows))
    tracked = torch.tensor(padded(rows), requires_grad=True)
    with pytest.raises(TypeError, match=r"distrag\.torch\.from_torch"):
        dr.dtw.cdist(tracked)
    assert_close(dr.dtw.cdist(dr.torch.from_torch(tracked)), oracles.cdist(rows, rows))


def test_an_awkward_array_is_a_batch_or_the_error_names_the_conversion(device):
    ak = pytest.importorskip("awkward")
    assert dr.dtw.cdist(ak.Array([[1, 2], [1, 4]])).tolist() == [[0, 4], [4, 0]]
    with pytest.raises(TypeError, match=r"distrag\.from_awkward"):
        dr.dtw.cdist(ak.Array([[1, 2], [1]]))


def test_two_ragged_axes_name_the_ways_to_make_frames_dense(device):
    x = dr.Ragged.from_nested([[[1, 2], [3, 4]], [[1, 2]]])
    with pytest.raises(ValueError, match=r"read_parquet\(\.\.\., frame_shape=.*to_padded"):
        dr.dtw.cdist(x)
    assert dr.dtw.cdist(x.to_padded(2)).tolist() == [[0, 8], [8, 0]]
