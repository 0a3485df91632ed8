"""Convert between distrag's arrays and PyTorch's tensors through DLPack, on the same device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays import CSR, Ragged
from distrag.arrays.core.validation import first_true, one_of
from distrag.device import Array, from_dlpack, is_array, to_device, to_host, using_device_of
from distrag.formats.extras import required

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn.utils.rnn import PackedSequence

torch = required("torch")


@overload
def to_torch(
    rows: Ragged, *, layout: Literal["padded"] = ..., **padding: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def to_torch(rows: Ragged, *, layout: Literal["packed"]) -> PackedSequence: ...
@overload
def to_torch(rows: Ragged, *, layout: Literal["jagged"]) -> Tensor: ...
@overload
def to_torch(rows: CSR | NDArray[Any]) -> Tensor: ...
def to_torch(rows: Any, *, layout: str = "padded", **padding: Any) -> Any:
    """Convert a `Ragged`, a `CSR` or an array to PyTorch, on its device. Attributes are dropped.

    A plain, sparse or jagged tensor shares its values with `rows`, unless those are read-only.
    Padding and packing copy the values once.

    Parameters
    ----------
    rows
        A `CSR` gives a sparse CSR tensor, and a NumPy or CuPy array a plain tensor. A `Ragged` must
        have one ragged axis.
    layout
        What a `Ragged` becomes. ``"padded"`` gives a pair: the padded values, and the lengths on
        the host, where PyTorch wants them. ``"packed"`` gives a ``PackedSequence``, and raises
        `ValueError` if a row is empty. ``"jagged"`` gives a nested tensor.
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
        # PyTorch wants indptr and indices to have the same type.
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
        raise ValueError("Expected some rows, and no empty one, to pack. Filter the rows first.")
    return torch.nn.utils.rnn.PackedSequence(*map(_tensor, rows.to_packed()))


@overload
def from_torch(tensor: Tensor, lengths: Tensor | ArrayLike, *, side: str = ...) -> Ragged: ...
@overload
def from_torch(tensor: PackedSequence) -> Ragged: ...
@overload
def from_torch(tensor: Tensor, lengths: None = ..., *, side: str = ...) -> Any: ...
def from_torch(tensor: Any, lengths: Any = None, *, side: str = "right") -> Any:
    """Convert any result of `to_torch` back, on the tensor's device and without gradients.

    A ``PackedSequence``, a jagged tensor, or a padded tensor with `lengths` gives a `Ragged`. A
    sparse tensor gives a `CSR`, and any other tensor a NumPy or CuPy array.

    Parameters
    ----------
    tensor
        A tensor or a ``PackedSequence``. The type bfloat16, which NumPy lacks, is an error.
    lengths
        The length of each row of a padded tensor, whose shape is (rows, length, ...).
    side
        The side on which that tensor is padded, ``"right"`` or ``"left"``.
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
        fields: list[Any] = [None if field is None else _array(field) for field in tensor]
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
