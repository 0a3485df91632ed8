"""A user's program whose types mypy checks: codecs, shapes and the parts of a container."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import distrag as dr


def codecs(array: NDArray[np.float32], r: dr.Ragged, x: dr.RaggedCollection) -> None:
    fixed, kaldi = dr.FixedRange.fit(x), dr.KaldiCodec()
    assert_type(fixed, dr.FixedRange)
    assert_type(fixed.encode(array), NDArray[Any])
    assert_type(fixed.decode(fixed.encode(r)), dr.Ragged)
    assert_type(kaldi.encode(array), NDArray[np.uint8])
    assert_type(kaldi.decode(b"CM3 "), NDArray[np.float32])
    assert_type(kaldi.decode(kaldi.encode(x), frame_shape=(80,)), dr.RaggedCollection)


def parts(r: dr.Ragged, m: dr.CSR) -> None:
    assert_type(r.to("cuda"), dr.Ragged)
    assert_type(r.values, NDArray[Any])
    assert_type(r.ragged_shape.remove_axis(0), dr.RaggedShape)
    assert_type(r.ragged_shape.row_ids(), NDArray[Any])
    assert_type(r.to_packed().data, NDArray[Any])
    assert_type(m.col_attrs["gene"], NDArray[Any])
    assert_type(dr.ArrayOfRagged([r, r]).meta_row_splits(0), NDArray[Any])
