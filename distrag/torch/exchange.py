"""Between arrays and tensors through DLPack, on the device where they are."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.arrays import CSR, Ragged
from distrag.arrays.core.validation import first_true, one_of
from distrag.device import Array, from_dlpack, is_array, to_device, to_host, using_device_of
from distrag.formats.extras import required

torch = required("torch")


def to_torch(rows: Any, *, layout: str = "padded", **padding: Any) -> Any:
    """Convert a `Ragged`, a `CSR` or an array. Attributes are left behind.

    An array, a sparse matrix and a jagged tensor share their values with `rows`, unless those are
    read-only. Padding and packing copy them once.

    Parameters
    ----------
    rows
        A `CSR` gives a sparse CSR tensor, and an array a plain one.
    layout
        For a `Ragged`. ``"padded"`` gives the values and the lengths, which are on the host, where
        PyTorch wants them; ``"packed"`` a ``PackedSequence``; and ``"jagged"`` a nested tensor.
    **padding
        Passed to `Ragged.to_padded`.
    """
    if one_of(("padded", "packed", "jagged"), layout, "layout") != "padded" and padding:
        raise TypeError(f"Expected no options for the layout {layout!r}, got {list(padding)}.")
    if (is_array(rows) or isinstance(rows, CSR)) and (padding or layout != "padded"):
        raise TypeError(
            f"Expected no options for an array or a CSR, got {list(padding) or ['layout']}. They "
            "are for a Ragged."
        )
    if is_array(rows):
        return _tensor(rows)
    if isinstance(rows, CSR):
        # PyTorch wants one type for both.
        index_type = rows.indices.dtype if rows.nnz < 2**31 else np.int64
        with using_device_of(rows.data):
            indices = (
                _tensor(a.astype(index_type, copy=False)) for a in (rows.indptr, rows.indices)
            )
            return torch.sparse_csr_tensor(
                *indices, _tensor(rows.data), rows.shape, check_invariants=False
            )
    if not isinstance(rows, Ragged) or rows.ragged_axes != 1:
        raise TypeError(
            "Expected an array, a CSR or a Ragged with one ragged axis, in memory, got "
            f"{rows!r:.200}. For a collection, see Batches and iter_partitions."
        )
    if layout == "jagged":
        return torch.nested.nested_tensor_from_jagged(
            _tensor(rows.values), _tensor(rows.row_splits()), max_seqlen=rows.max_size()
        )
    lengths = to_host(rows.lengths())
    if layout == "padded":
        padded = rows.to_padded(**padding)
        return _tensor(padded), _tensor(lengths.clip(max=padded.shape[1]))
    if not len(rows) or first_true(lengths == 0) is not None:
        raise ValueError(
            "Expected rows, and no empty one, as PyTorch packs them. Filter them first."
        )
    return torch.nn.utils.rnn.PackedSequence(*map(_tensor, rows.to_packed()))


def from_torch(tensor: Any, lengths: Any = None, *, side: str = "right") -> Any:
    """Invert `to_torch`, for any of its results. The result takes no part in gradients.

    With `lengths`, the tensor is (rows, length, ...), and has its padding on `side`.
    """
    is_packed = isinstance(tensor, torch.nn.utils.rnn.PackedSequence)
    if not (is_packed or torch.is_tensor(tensor)):
        raise TypeError(f"Expected a tensor or a PackedSequence, got {type(tensor).__name__}.")
    if not (is_packed or tensor.is_nested) and tensor.layout == torch.strided:
        if lengths is None:
            return _array(tensor)
        return Ragged.from_padded(_array(tensor), _array(torch.as_tensor(lengths)), side=side)
    if lengths is not None:
        raise ValueError("Expected lengths only beside a padded tensor.")
    if is_packed:
        fields: list[Any] = [None if own is None else _array(own) for own in tensor]
        return Ragged.from_packed(*fields)
    if tensor.is_nested:
        if tensor.layout != torch.jagged or not isinstance(tensor.shape[1], torch.SymInt):
            raise TypeError("Expected a nested tensor with the jagged layout, ragged on axis 1.")
        splits = _array((tensor := tensor.contiguous()).offsets())
        values = _array(tensor.values())[int(splits[0]) : int(splits[-1])]
        return Ragged(values, to_device(splits, "cpu") - int(splits[0]))
    if tensor.ndim != 2 or tensor.dense_dim():
        raise ValueError(f"Expected two sparse axes, got the shape {tuple(tensor.shape)}.")
    matrix = tensor.detach().to_sparse_csr()
    arrays = map(_array, (matrix.values(), matrix.col_indices(), matrix.crow_indices()))
    return CSR(*arrays, shape=tuple(matrix.shape))


def _tensor(array: Array) -> Any:
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    # A tensor is always writable, and a negative stride would abort the process.
    is_shareable = getattr(array.flags, "writeable", True) and min(array.strides, default=0) >= 0
    with using_device_of(array):
        return torch.from_dlpack(array if is_shareable else array.copy())


def _array(tensor: Any) -> Array:
    if tensor.dtype == torch.bfloat16:
        raise TypeError("Expected a type that NumPy has, got bfloat16. Convert it with float().")
    return from_dlpack(tensor.detach().resolve_conj().resolve_neg())
