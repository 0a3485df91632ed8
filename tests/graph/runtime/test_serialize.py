import numpy as np
import pytest
from dask.sizeof import sizeof
from distributed.protocol import deserialize, serialize

import distrag as dr
from distrag.arrays import Dense
from tests.samples import attrs_of, keyed, nested

CHUNKS = [
    keyed(0, 300, frame=(4,)),
    keyed(0, 3)[:0],
    dr.Ragged.from_nested(nested(1, ragged_axes=3, rows=5)),
    Dense(np.arange(12).reshape(3, 4).T, row_attrs={"day": np.arange(4).astype("datetime64[D]")}),
]


@pytest.mark.parametrize("family", ["dask", "cuda"])
@pytest.mark.parametrize("chunk", CHUNKS, ids=repr)
def test_chunks_are_counted_and_sent(device, chunk, family):
    chunk = chunk.to(device)
    assert chunk.nbytes <= sizeof(chunk) < chunk.nbytes + 200
    header, frames = serialize(chunk, serializers=[family], on_error="raise")
    received = deserialize(header, frames)
    assert (type(received), received.schema, received.device) == (type(chunk), chunk.schema, device)
    assert (received.values.tolist(), attrs_of(received)) == (
        chunk.values.tolist(),
        attrs_of(chunk),
    )
    for sent, got in zip(chunk.ragged_shape.layers, received.ragged_shape.layers, strict=True):
        assert got.tolist() == sent.tolist()


@pytest.mark.gpu
def test_dask_cuda_spills_chunks_and_brings_them_back(tmp_path):
    from dask_cuda.device_host_file import DeviceHostFile

    chunks = [keyed(seed, 300, frame=(4,)).to("cuda") for seed in range(4)]
    data = DeviceHostFile(tmp_path, device_memory_limit=int(1.5 * chunks[0].nbytes))
    data.update(enumerate(chunks))
    data["on the host"] = chunks[0].to("cpu")
    assert (set(data.device), set(data.host)) == ({3}, {0, 1, 2, "on the host"})
    assert (data[0].device, data[0].tolist()) == ("cuda", chunks[0].tolist())
