import dask
import numpy as np
import pytest

import distrag as dr
from tests.samples import keyed


def refuse_to_run(graph, keys, **options):
    raise AssertionError("work was scheduled")


@pytest.mark.parametrize("wrap", [lambda rows: rows, dr.from_ragged], ids=["in memory", "lazy"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: dr.dtw.cdist(x, x, metric="l2"),
            ValueError,
            "cityblock, cosine, hypot, got 'l2'",
        ),
        (lambda x: dr.dtw.knn(x, x, k=6), ValueError, "corpus's 5 rows, got 6"),
        (lambda x: dr.dtw.knn(x, x, k=2.0), TypeError, "k to be an integer"),
        (lambda x: dr.dtw.radius_neighbors(x, x, "a"), TypeError, "radius to be a real number"),
        (lambda x: dr.dtw.distance(x, x), TypeError, "use pairs or cdist"),
        (lambda x: dr.dtw.knn(x, x, k=0), ValueError, "at least 1"),
        (lambda x: dr.dtw.cdist(x, x, window=-1), ValueError, "0 or more.*got -1"),
        (lambda x: dr.dtw.cdist(x, x, window=10.0), ValueError, "float from 0 to 1.*got 10.0"),
        (lambda x: dr.dtw.cdist(x, x, window=True), ValueError, "got True"),
        (lambda x: dr.dtw.pairs(x, x[1:]), ValueError, "got 5 and 4.*use cdist"),
        (lambda x: dr.dtw.cdist(x, keyed(0, 2, (3,))), ValueError, "channels.*got 2 and 3"),
        (lambda x: dr.dtw.cdist(x, x.astype("complex64")), TypeError, "real values"),
        (lambda x: dr.dtw.cdist(x, np.ones(4)), TypeError, "use distance"),
        (lambda x: dr.dtw.cdist(x, dr.Ragged.from_nested([[[1]]])), ValueError, "one ragged axis"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(wrap, call, error, message):
    with dask.config.set(scheduler=refuse_to_run), pytest.raises(error, match=message):
        call(wrap(keyed(0, 5, (2,))))


def test_channels_first_is_suggested_only_when_likely():
    with pytest.raises(ValueError, match=r"got 50 and 60.*\(channel, time\)"):
        dr.dtw.distance(np.ones((3, 50)), np.ones((3, 60)))
    with pytest.raises(ValueError, match=r"got 50 and 1.*\(channel, time\)"):
        dr.dtw.knn(np.ones((4, 1, 50)), [np.ones(60), np.ones(70)])
    with pytest.raises(ValueError, match=r"got 1 and 2.*Put one sequence in a list"):
        dr.dtw.search(np.ones((3, 2)), [np.ones((9, 2))])
    with pytest.raises(ValueError, match="got 2 and 3") as raised:
        dr.dtw.distance(np.ones((50, 2)), np.ones((60, 3)))
    assert "(channel, time)" not in str(raised.value)
