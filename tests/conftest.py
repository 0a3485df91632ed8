"""Fixtures that several test folders share: storage forms, small sizes, and S3 servers."""

import collections
import functools
import itertools
import os
import re
import uuid

import dask
import fsspec
import numpy as np
import pytest
import scipy.sparse

import distrag as dr
from distrag.device import placement, staging
from distrag.kernels import spans
from distrag.pairwise import symmetric, tiles, tiling
from distrag.store import pages, stored_array
from tests import s3_servers
from tests.matrices import labelled


@pytest.fixture(scope="session", autouse=True)
def _environment():
    with pytest.MonkeyPatch.context() as patch:
        # No test cuts the power, so none need wait for the disk. Worker processes still do.
        patch.setattr(os, "fsync", os.fstat)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(params=["memory", "store", "filtered"])
def form(request, device):
    """Return a function that puts rows or a matrix in memory, in a store, or behind a filter.

    The lazy forms are partitioned at random, and their first partition is always empty.
    """
    rng, numbers = np.random.default_rng(0), itertools.count()

    def convert(rows):
        is_sparse = scipy.sparse.issparse(rows) or isinstance(rows, np.ndarray)
        if is_sparse:
            rows = labelled(rows)
        if request.param == "memory":
            return rows.to(device)
        cuts = sorted(rng.integers(0, len(rows) + 1, 2 if is_sparse else 3))
        lazy = dr.from_csr if is_sparse else dr.from_ragged
        x = lazy(rows, divisions=[0, 0, *cuts, len(rows)])
        if request.param == "store":
            return x.to_zarr(f"{next(numbers)}.zarr")
        twice = dr.concatenate(
            [x.with_row_attrs(kept=1), lazy(rows, npartitions=1).with_row_attrs(kept=0)]
        )
        mask = twice.map_partitions(lambda part: part.row_attrs["kept"] > 0, same_rows=True)
        return twice[mask].with_row_attrs(kept=None)

    convert.is_lazy = request.param != "memory"
    return convert


@pytest.fixture
def scratch(tmp_path):
    """Return an empty folder to which `distrag.scratch` is set."""
    (folder := tmp_path / "scratch").mkdir()
    with dask.config.set({"distrag.scratch": folder}):
        yield folder


# No public setting changes the sizes below, which only a huge job would otherwise exceed.


@pytest.fixture
def set_working_bytes(monkeypatch):
    """Return a function that limits temporary arrays, so that a small job takes several blocks."""
    return lambda size: monkeypatch.setattr(placement, "memory_bytes", lambda device: 64 * size)


@pytest.fixture
def set_tile_count(monkeypatch):
    """Return a function that sets the number of tasks into which a job over all pairs is cut."""

    def set_count(count):
        for module in (symmetric, tiles, tiling):
            monkeypatch.setattr(module, "tile_count", lambda *_: count)

    return set_count


@pytest.fixture
def long_spans(monkeypatch):
    """Make each warp take many steps, as it does in a large job."""
    monkeypatch.setattr(spans, "_ENOUGH_WARPS", 1)


@pytest.fixture
def set_piece_bytes(monkeypatch):
    """Return a function that sets the size of a transfer's pieces, with a fresh pool of buffers."""
    monkeypatch.setattr(staging, "_idle_buffers", collections.defaultdict(list))
    return lambda size: monkeypatch.setattr(staging, "PIECE_BYTES", size)


@pytest.fixture
def set_chunk_bytes(monkeypatch):
    """Return a function that sets the size of Zarr chunks, so that small arrays have several."""
    return functools.partial(monkeypatch.setattr, stored_array, "CHUNK_BYTES")


@pytest.fixture
def set_page_size(monkeypatch):
    """Return a function that sets how many entries fill a manifest or a page."""

    def set_size(count):
        monkeypatch.setattr(pages, "_MAX_PARTS_IN_A_MANIFEST", count)
        monkeypatch.setattr(pages, "_MAX_PAGES_IN_A_PAGE", count)

    return set_size


@pytest.fixture(scope="session")
def _s3_client():
    """Make all S3 clients share botocore's description of the API, which is slow to parse."""
    pytest.importorskip("s3fs")
    import botocore.session

    with pytest.MonkeyPatch.context() as patch:
        shared = functools.cache(botocore.session.create_loader)
        patch.setattr(botocore.session, "create_loader", shared)
        yield


@pytest.fixture(scope="session")
def moto_server(_s3_client):
    """Run an imitation of S3 on loopback, into which tests can inject faults."""
    pytest.importorskip("moto.moto_server.werkzeug_app")
    with s3_servers.moto() as server:
        yield server


@pytest.fixture(scope="session")
def s3_options(moto_server):
    return moto_server.options


@pytest.fixture
def s3_faults(moto_server):
    """Return a list of functions, each of which may change or answer a request to `bucket`."""
    yield moto_server.faults
    moto_server.faults.clear()


@pytest.fixture(scope="session")
def real_s3_options(request, tmp_path_factory, _s3_client):
    """Run SeaweedFS on loopback, and return the options that reach it."""
    if not (program := s3_servers.find_seaweedfs()):
        end = pytest.fail if request.config.option.require_s3 else pytest.skip
        end("SeaweedFS is missing. .ci/run shows how to install it.")
    with s3_servers.seaweedfs(program, tmp_path_factory.mktemp("seaweedfs")) as options:
        yield options


@pytest.fixture(scope="session", autouse=True)
def _start_seaweedfs_early(request):
    """Start the server before its tests come up, since it blocks writes for its first 15 s."""
    is_needed = any("seaweedfs" in item.name for item in request.session.items)
    if is_needed and s3_servers.find_seaweedfs():
        request.getfixturevalue("real_s3_options")


def _in_new_bucket(options):
    name = uuid.uuid4().hex
    fsspec.filesystem("s3", **options).call_s3("create_bucket", Bucket=name)
    return f"s3://{name}/s.zarr", options


@pytest.fixture
def bucket(s3_options):
    """Return the URL of a store in a new bucket, and its options."""
    return _in_new_bucket(s3_options)


@pytest.fixture
def real_bucket(real_s3_options):
    """Return the URL of a store in a new bucket on SeaweedFS, and its options."""
    return _in_new_bucket(real_s3_options)


@pytest.fixture
def read(monkeypatch):
    """Return a function that runs `work`, and counts the bytes it reads from each kind of array."""
    sizes, original = [], stored_array.Shard._fetch

    def counted(shard, chunks, targets, checksums):
        original(shard, chunks, targets, checksums)
        sizes.append((shard._key.split("/")[2].rstrip("_0123456789"), sum(map(len, targets))))

    def bytes_read(work):
        sizes.clear()
        work()
        return sum((collections.Counter({kind: n}) for kind, n in sizes), collections.Counter())

    monkeypatch.setattr(stored_array.Shard, "_fetch", counted)
    return bytes_read


@pytest.fixture
def written(monkeypatch):
    """List the numbers of the partitions that are written, as their receipts are put in place."""

    def watched(source, target):
        if receipt := re.search(r"/writes/\w+/(\d+)$", str(target)):
            indices.append(int(receipt[1]))
        rename(source, target)

    indices, rename = [], os.rename
    monkeypatch.setattr(os, "rename", watched)
    with dask.config.set(scheduler="sync"):
        yield indices
