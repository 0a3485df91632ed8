import collections
import threading
import uuid

import fsspec
import pytest

from distrag.device import staging
from distrag.store import stored_array


@pytest.fixture
def set_piece_bytes(monkeypatch):
    """Return a function that shrinks the pieces of transfers, whose buffers no other test gets."""
    monkeypatch.setattr(staging, "_idle_buffers", collections.defaultdict(list))
    return lambda size: monkeypatch.setattr(staging, "PIECE_BYTES", size)


@pytest.fixture(scope="session")
def s3_options():
    """Run an S3 server on loopback, and return the options that reach it."""
    pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.moto_server.werkzeug_app")
    from werkzeug.serving import make_server

    # One request at a time, which makes a conditional write atomic, as it is on S3.
    server = make_server("127.0.0.1", 0, moto.create_backend_app("s3"), threaded=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    # With keys and a region given, the client looks for neither elsewhere.
    region = {"region_name": "us-east-1"}
    yield {"endpoint_url": endpoint, "key": "test", "secret": "test", "client_kwargs": region}
    server.shutdown()
    server.server_close()


@pytest.fixture
def bucket(s3_options, monkeypatch):
    """Return the URL of a store in a new bucket, and its options."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    name = uuid.uuid4().hex
    fsspec.filesystem("s3", **s3_options).call_s3("create_bucket", Bucket=name)
    return f"s3://{name}/s.zarr", s3_options


@pytest.fixture
def read(monkeypatch):
    """Count the bytes read from each kind of array."""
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
