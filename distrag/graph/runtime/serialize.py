"""Register chunks with Dask and dask-cuda, so that they can be measured, sent and spilled.

A worker that unpickles one of our tasks imports distrag, so no plugin is needed.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from distributed.protocol import dask_deserialize, dask_serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

from distrag.arrays import Chunk, Schema, Table, assemble_as
from distrag.arrays.core.attrs import text
from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.arrays.core.attrs.metadata import Metadata
from distrag.arrays.core.chunk import KINDS
from distrag.device import Array, gpu_problem, namespace, to_device, to_host

_Message = tuple[dict[str, Any], list[Any]]


def register() -> None:
    """Register each kind of chunk."""
    for kind in KINDS.values():
        sizeof.register(kind)(sys.getsizeof)
        dask_serialize.register(kind)(_to_host_frames)
        dask_deserialize.register(kind)(_from_frames)
        cuda_serialize.register(kind)(_to_frames)
        cuda_deserialize.register(kind)(_from_frames)
    sizeof.register(Table)(sys.getsizeof)  # A table is pickled, with its chunks inside.
    with contextlib.suppress(ImportError):
        from dask_cuda.is_device_object import is_device_object

        is_device_object.register((Chunk, Table))(lambda rows: rows.device == "cuda")


def _to_frames(chunk: Chunk) -> _Message:
    """Flatten a chunk into byte arrays, each on the device where its data is."""
    schema = chunk.schema
    attrs = [*chunk.row_attrs.values(), *schema.col_attrs.values()]
    flat = (text.encoded(attr) if attr.dtype.kind == "O" else [attr] for attr in attrs)
    arrays: list[Array] = [*itertools.chain(*flat), *chunk._item_arrays, *chunk.ragged_shape.layers]
    header = {
        "device": chunk.device,
        "schema": (schema.dtype.str, schema.ragged_axes, schema.columns, str(schema.metadata)),
        "attrs": [
            [(name, attr.dtype.kind == "O") for name, attr in of_axis.items()]
            for of_axis in (chunk.row_attrs, schema.col_attrs)
        ],
        "arrays": [(array.dtype.str, array.shape) for array in arrays],
    }
    return header, [_as_bytes(array) for array in arrays]


def _to_host_frames(chunk: Chunk) -> _Message:
    header, frames = _to_frames(chunk)
    return header, [to_host(frame).data for frame in frames]


def _from_frames(header: dict[str, Any], frames: list[Any]) -> Chunk:
    """Rebuild a chunk on the kind of device that it came from, if this process has one."""
    arrays = (
        _from_bytes(frame, dtype, shape)
        for frame, (dtype, shape) in zip(frames, header["arrays"], strict=True)
    )

    def next_attr(is_encoded: bool) -> Array:
        return text.decoded(next(arrays), next(arrays)) if is_encoded else next(arrays)

    row_attrs, col_attrs = (
        {name: next_attr(is_encoded) for name, is_encoded in names} for names in header["attrs"]
    )
    device = "cuda" if header["device"] == "cuda" and gpu_problem() is None else "cpu"
    dtype, depth, columns, metadata = header["schema"]
    schema = Schema(
        np.dtype(dtype), depth, (), (), columns, ColAttrs(col_attrs), Metadata(metadata)
    )
    items = [next(arrays) for _ in schema.item_dtypes]
    return assemble_as(schema, items, list(arrays), row_attrs).to(device)


def _as_bytes(array: Array) -> Array:
    if not array.size:
        return np.empty(0, np.uint8)
    return namespace(array).ascontiguousarray(array).reshape(-1).view(np.uint8)


def _from_bytes(frame: Any, dtype: str, shape: tuple[int, ...]) -> Array:
    if hasattr(frame, "__cuda_array_interface__"):
        data = to_device(frame, "cuda")
    else:
        data = np.frombuffer(frame, np.uint8)
    return data.view(dtype).reshape(shape) if data.size else np.empty(shape, dtype)
