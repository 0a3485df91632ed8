"""A store's path is a name, and never a pattern that also matches its neighbours."""

import dask
import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

import distrag as dr
from tests.samples import keyed
from tests.store.places import at, keys_of

A, B = keyed(0, 3), keyed(1, 2)


@pytest.mark.parametrize(
    ("place", "name", "neighbour"),
    [
        *((place, "x[1].zarr", "x1.zarr") for place in ("local", "looking", "memory", "moto")),
        *((place, "x* ?#%41.zarr", "xy z#%41.zarr") for place in ("local", "memory", "seaweedfs")),
        ("memory", "x%41#1", "xA"),
    ],
    indirect=["place"],
)
def test_a_vacuum_frees_its_own_store_and_not_a_copy_beside_it(place, name, neighbour):
    original, copy = place.beside(name), place.beside(neighbour)
    original.write(A), original.write(B, "w")
    copy.put(before := original.files())
    gone = original.store.vacuum()
    assert copy.files() == before
    removed = before.keys() - original.files().keys()
    assert (gone.parts, gone.nbytes) == (1, sum(len(before[key]) for key in removed))
    assert removed
    assert original.store.vacuum().parts == 0
    assert original.keys() == keys_of(B)


@at("local", "memory")
def test_scratch_files_are_removed_from_a_folder_with_a_pattern_in_its_name(place):
    scratch, m = place.beside("scratch[1] *"), dr.CSR.random((9, 7), 0.5, seed=0)
    with dask.config.set({"distrag.scratch": scratch.url}):
        transposed = dr.from_csr(m, npartitions=3).T.tocsr().compute()
    np.testing.assert_array_equal(transposed.toarray(), m.toarray().T)
    assert not scratch.files()


def test_a_name_that_fsspec_would_cut_short_is_refused(bucket):
    class ParsingUrls(MemoryFileSystem):  # as SFTP and FTP do
        protocol = "parsing"
        _strip_protocol = classmethod(lambda cls, url: infer_storage_options(url)["path"])

    fsspec.register_implementation("parsing", ParsingUrls, clobber=True)
    for url, options in [("parsing:///x?1.zarr", {}), (f"{bucket[0]}?versionId=1", bucket[1])]:
        with pytest.raises(ValueError, match=r"a name without '\?'"):
            dr.from_ragged(A).to_zarr(url, storage_options=options)
