"""A write with a name is published once, until other rows replace those of the store."""

import shutil
from pathlib import Path

import dask
import pytest

import distrag as dr
from tests.graph.write.attempts import NEW, OLD, crash, new
from tests.samples import assert_same

pytestmark = pytest.mark.usefixtures("device")


def test_a_named_append_lands_once_whatever_changes(written):
    crash(written, new(), mode="a", resume="first")
    assert len(new().to_zarr("s.zarr", mode="a", resume="first")) == len(NEW)
    assert written == [2]
    assert len((new(3) * 2).to_zarr("s.zarr", mode="a", resume="first")) == len(NEW)
    assert len(new().to_zarr("s.zarr", mode="a", resume="second")) == 2 * len(NEW)
    for bad in ("", 17):
        with pytest.raises(TypeError, match="True, False or a name"):
            new().to_zarr("s.zarr", mode="a", resume=bad)


def test_a_name_goes_on_from_its_own_attempt_after_another_has_landed(written):
    crash(written, new(), mode="a", resume="monday")
    with pytest.warns(UserWarning, match="another name"):
        new().to_zarr("s.zarr", mode="a", resume="tuesday")
    assert len(written) == 4
    assert len(new().to_zarr("s.zarr", mode="a", resume="monday")) == 2 * len(NEW)
    assert written[4:] == [2]


@pytest.mark.filterwarnings("ignore:.*starts afresh")
def test_the_same_rows_land_once_for_each_name():
    dask.compute([new().to_zarr("s.zarr", mode="a", resume=n, compute=False) for n in "ab"])
    assert len(dr.from_zarr("s.zarr")) == 2 * len(NEW)


@pytest.mark.parametrize(("first", "second"), [("a", "b"), (False, "b"), (True, "b"), ("a", True)])
def test_a_write_takes_nothing_from_an_attempt_of_another_name(written, first, second):
    crash(written, new(), mode="a", resume=first)
    with pytest.warns(UserWarning, match="another name"):
        assert len(new().to_zarr("s.zarr", mode="a", resume=second)) == len(NEW)
    assert len(written) == 4


def test_a_name_before_a_damaged_version_is_neither_doubled_nor_dropped():
    def append(name):
        return len(new().to_zarr("s.zarr", mode="a", resume=name)) // len(NEW)

    assert list(map(append, "abc")) == [1, 2, 3]
    Path("s.zarr/versions/0000000002/zarr.json").write_text("{")
    dr.Store("s.zarr").vacuum()
    with pytest.raises(dr.ConflictError, match="version 2 was damaged"):
        append("b")
    assert list(map(append, "acd")) == [3, 3, 4]


def test_the_names_in_a_store_of_format_1_hold():
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "format-1-names.zarr", "s.zarr")
    x = dr.from_ragged(dr.Ragged.from_nested([[9]]))
    for name in ("expired", "día 2", "new"):
        stored = x.to_zarr("s.zarr", mode="a", resume=name)
    assert stored.compute().tolist() == [[1, 2], [3], [9]]


def test_a_rewrite_in_a_store_of_format_1_keeps_its_names():
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "format-1-rewritten.zarr", "s.zarr")
    x = dr.from_ragged(dr.Ragged.from_nested([[9]]))
    with pytest.warns(UserWarning, match="Version 1 .* rewrite in version 2"):
        assert x.to_zarr("s.zarr", mode="a", resume="first").compute().tolist() == [[11, 21]]


def test_a_program_that_rewrites_its_store_can_be_run_again():
    def program():
        new().to_zarr("s.zarr", mode="a", resume=True)
        dr.from_ragged(OLD).to_zarr("s.zarr", mode="a", resume="old")
        (dr.from_zarr("s.zarr") * 2).to_zarr("s.zarr", mode="w", resume="doubled")
        (dr.from_zarr("s.zarr") + 1).to_zarr("s.zarr", mode="w", resume="shifted")
        dr.Store("s.zarr").vacuum()
        assert_same(dr.from_zarr("s.zarr").compute(), dr.concatenate([NEW, OLD]) * 2 + 1)

    program()
    with pytest.warns(UserWarning, match="still counts as published") as caught:
        program()
    assert [warning.filename for warning in caught] == [__file__] * 3


def test_going_back_forgets_later_names_and_other_rows_forget_all():
    def append(name):
        new().to_zarr("s.zarr", mode="a", resume=name)
        return len(dr.from_zarr("s.zarr")) // len(NEW)

    assert list(map(append, "ab")) == [1, 2]
    dr.from_zarr("s.zarr", version=1).to_zarr("s.zarr", mode="w")
    with pytest.warns(UserWarning, match="rewrite in version 3"):
        assert list(map(append, "ab")) == [1, 2]
    new().to_zarr("s.zarr", mode="w")
    assert list(map(append, "ab")) == [2, 3]
