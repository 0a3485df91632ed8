import uuid

import dask
import pytest

from tests.store.places import Place


@pytest.fixture
def place(request, tmp_path):
    """Return a new store's place, of the kind that `tests.store.places.at` names."""
    if request.param == "local":
        yield Place(str(tmp_path / "s.zarr"), {})
    elif request.param == "looking":
        with dask.config.set({"distrag.single-writer": True}):
            yield Place(f"looking://{tmp_path}/s.zarr", {})
    elif request.param == "memory":
        yield Place(f"memory://{uuid.uuid4().hex}/s.zarr", {})
    else:
        fixture = {"moto": "bucket", "seaweedfs": "real_bucket"}[request.param]
        yield Place(*request.getfixturevalue(fixture))
