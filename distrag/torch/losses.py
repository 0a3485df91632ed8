"""The soft-DTW loss, as a custom operator of PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrag.device import Array, from_pointer, on_stream
from distrag.formats.extras import required
from distrag.kernels.dtw.sequences import LONGEST_ROW, rounded_down
from distrag.kernels.soft_dtw import Problem, values_and_gradients
from distrag.metrics import SoftDTW

if TYPE_CHECKING:
    from torch import Tensor


torch = required("torch")

_NAME = "distrag::soft_dtw"
_DTYPES = {
    getattr(torch, name): np.dtype(name) for name in ("float32", "float64", "int64", "uint8")
}


def soft_dtw(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | Sequence[int] | None = None,
    y_lengths: Tensor | Sequence[int] | None = None,
    *,
    gamma: float = 1.0,
    window: float | None = None,
    divergence: bool = False,
) -> Tensor:
    """Return the soft-DTW value of each pair of sequences, with gradients: shape (batch,).

    It equals `distrag.pairs` under `distrag.metrics.SoftDTW`, whose options it takes. The result is
    float64 if `x` or `y` is, and otherwise float32. There are no second derivatives.

    Parameters
    ----------
    x, y
        Padded tensors of the shape (batch, time, channels) or (batch, time), or jagged ones.
    x_lengths, y_lengths
        The frames in each row of a padded tensor; by default, all. Padding never counts, even if it
        is NaN, and its gradient is 0. Lengths out of range raise `ValueError`. If they are on a
        GPU, where a check would have to wait, they give that pair NaN instead.

    Examples
    --------
    >>> x = torch.tensor([[0.0, 1.0, 2.0]], requires_grad=True)
    >>> loss = soft_dtw(x, torch.tensor([[0.0, 2.0]])).sum()
    >>> loss.backward()
    >>> round(loss.item(), 4), [round(slope, 4) + 0 for slope in x.grad[0].tolist()]
    (0.1227, [-0.0305, 0.0, 0.0305])
    """
    if not torch.compiler.is_compiling():  # The operator checks them too, once it has them.
        _require_plain_backward(x, y, gamma)
        measure = SoftDTW(gamma, divergence, window=window)
        gamma, window = measure.gamma, measure.window
    (x, x_lengths), (y, y_lengths) = _padded(x, x_lengths, "x"), _padded(y, y_lengths, "y")
    if (x.shape[0], x.shape[2], x.device) != (y.shape[0], y.shape[2], y.device):
        raise ValueError(
            "Expected x and y as (batch, time, channels), with the same batch, channels and "
            f"device, got {tuple(x.shape)} on {x.device} and {tuple(y.shape)} on {y.device}."
        )
    if not x.shape[2]:
        raise ValueError("Expected at least one channel, got none.")
    dtype = torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32
    x, y = x.to(dtype), y.to(dtype)

    def value(a: Tensor, b: Tensor, a_lengths: Tensor | None, b_lengths: Tensor | None) -> Tensor:
        needs = [torch.is_grad_enabled() and side.requires_grad for side in (a, b)]
        return torch.ops.distrag.soft_dtw.default(
            a, b, a_lengths, b_lengths, gamma, window, *needs
        )[0]

    across = value(x, y, x_lengths, y_lengths)
    if not divergence:
        return across
    return across - (value(x, x, x_lengths, x_lengths) + value(y, y, y_lengths, y_lengths)) / 2


def _require_plain_backward(x: Any, y: Any, gamma: Any) -> None:
    """Raise where PyTorch would take a derivative that the operator lacks to be 0."""
    if getattr(gamma, "requires_grad", False):
        raise TypeError("Expected gamma as a number, since soft_dtw has no derivative by it.")
    for side in filter(torch.is_tensor, (x, y)):
        is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(side)
        if is_transformed or torch.autograd.forward_ad.unpack_dual(side).tangent is not None:
            raise NotImplementedError(
                "soft_dtw takes neither the transforms of torch.func, such as vmap, nor "
                "forward-mode derivatives. Pass a batch, and call backward."
            )


def _padded(rows: Tensor, lengths: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """Return one side as (batch, time, channels), and its lengths."""
    if not torch.is_tensor(rows) or rows.is_complex() or rows.ndim not in (2, 3):
        got = (
            f"{rows.dtype} of the shape {tuple(rows.shape)}"
            if torch.is_tensor(rows)
            else type(rows)
        )
        raise TypeError(f"Expected {name} as a real tensor of (batch, time, channels), got {got}.")
    if rows.is_nested:
        if rows.layout != torch.jagged or rows._ragged_idx != 1:
            raise ValueError(
                f"Expected a nested {name} with layout=torch.jagged, ragged on axis 1."
            )
        if lengths is not None:
            raise ValueError(f"Expected no {name}_lengths, since a jagged {name} has its own.")
        rows, lengths = _from_jagged(rows)
    rows = rows if rows.ndim == 3 else rows[..., None]
    if lengths is None:
        return rows, None
    if not torch.is_tensor(lengths):
        lengths = torch.tensor(lengths, dtype=None if len(lengths) else torch.int64, device="cpu")
    if (
        lengths.shape != rows.shape[:1]
        or lengths.is_floating_point()
        or lengths.dtype == torch.bool
    ):
        raise ValueError(
            f"Expected {name}_lengths to be {rows.shape[0]} integers, got {lengths.dtype} of the "
            f"shape {tuple(lengths.shape)}."
        )
    return rows, lengths


def _from_jagged(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Pad a jagged tensor. If it does not know its longest row, this waits for its device."""
    values, offsets = rows.values(), rows.offsets()
    lengths = offsets.diff() if rows.lengths() is None else rows.lengths()
    frames = torch.arange(rows._get_max_seqlen(), device=offsets.device)
    # The padding repeats real frames, but is never read, and its gradient is exactly 0.
    return values[(offsets[:-1, None] + frames).clamp(max=values.shape[0] - 1)], lengths


def _values_and_gradients(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    gamma: float,
    window: float | None,
    *needs: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values, and their gradients by `x` and by `y`, or empty tensors for those.

    Gradients are computed now, so that the tables need not be kept until the backward pass.
    """
    lengths, surplus = _lengths(x, y, x_lengths, y_lengths)
    problem = _problem(SoftDTW(gamma, window=window), x.shape[1], y.shape[1], surplus)
    values, x_gradients, y_gradients = _empty_results(x, y, *needs)
    if not (x.numel() and y.numel()):  # The kernels need a table, and here no pair has one.
        totals = torch.tensor(x.shape[1] + y.shape[1]) if lengths is None else lengths.sum(dim=1)
        values.copy_(torch.where(totals == 0, 0, math.inf))
        return values, x_gradients.zero_(), y_gradients.zero_()

    def allocate(size: int) -> Array:
        return _view(x.new_empty(size, dtype=torch.uint8))

    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else None
    with torch.cuda.device_of(x), on_stream(stream):
        given = _view(x), _view(y), None if lengths is None else _view(lengths)
        results = _view(values), _view(x_gradients), _view(y_gradients)
        values_and_gradients(*given, problem, results, allocate)
    return values, x_gradients, y_gradients


def _view(tensor: Tensor) -> Array:
    """Return a contiguous array that shares a tensor's memory, if that is contiguous."""
    tensor = tensor.contiguous()
    if tensor.is_cpu:
        return tensor.detach().numpy()
    dtype, gpu = _DTYPES[tensor.dtype], tensor.get_device()
    return from_pointer(tensor.data_ptr(), tuple(tensor.shape), dtype, gpu, tensor)


def _lengths(x: Tensor, y: Tensor, *given: Tensor | None) -> tuple[Tensor | None, int]:
    """Return the lengths as (pairs, 2) on the device, and a bound on how far a pair's two differ.

    Those on the host are checked.
    """
    if given[0] is None and given[1] is None:
        return None, abs(x.shape[1] - y.shape[1])
    sides = []
    for name, rows, lengths in zip("xy", (x, y), given, strict=True):
        frames = rows.shape[1]
        lengths = torch.full((len(x),), frames, device="cpu") if lengths is None else lengths.long()
        if lengths.is_cpu and (outside := [n for n in lengths.tolist() if not 0 <= n <= frames]):
            raise ValueError(
                f"Expected {name}_lengths from 0 to the {frames} frames of {name}, which is "
                f"(batch, time, channels), got {outside[0]}."
            )
        sides.append(lengths)
    if sides[0].is_cpu and sides[1].is_cpu:
        both = np.stack([side.numpy() for side in sides], axis=1)
        surplus = int(abs(np.diff(both)).max(initial=0))
        return torch.from_numpy(both).to(x.device, non_blocking=True), surplus
    on_device = [side.to(x.device, non_blocking=x.is_cuda) for side in sides]
    return torch.stack(on_device, dim=1), max(x.shape[1], y.shape[1])


def _problem(measure: SoftDTW, x_frames: int, y_frames: int, surplus: int) -> Problem:
    radius, fraction = 0, 1.0 if measure.window is None else rounded_down(measure.window)
    if isinstance(measure.window, int):
        radius, fraction = min(measure.window, LONGEST_ROW), 0.0
    widest = radius + math.ceil(fraction * max(x_frames, y_frames))
    return Problem(measure.gamma, radius, fraction, min(2 * widest + surplus + 1, y_frames))


def _empty_results(x: Tensor, y: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    x_shape, y_shape = (
        side.shape if needs else (0, 0, 0) for side, needs in zip((x, y), others[-2:], strict=True)
    )
    return x.new_empty(x.shape[:1]), x.new_empty(x_shape), y.new_empty(y_shape)


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.needs, ctx.is_padded = inputs[-2:], [lengths is not None for lengths in inputs[2:4]]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # The kept gradients would pass for constants.
        raise RuntimeError(
            "soft_dtw has no second derivative, so it cannot take create_graph=True."
        )
    results: list[Tensor | None] = [None] * 8
    for side, gradients in enumerate(ctx.saved_tensors):
        if upstream is not None and ctx.needs[side]:
            results[side] = scaled = upstream.reshape(-1, 1, 1) * gradients
            if ctx.is_padded[side]:  # A NaN from upstream must not reach the padding.
                scaled.masked_fill_(gradients == 0, 0)
    return tuple(results)


# These calls give the operator less overhead than `torch.library.custom_op` does.
torch.library.define(
    _NAME,
    "(Tensor x, Tensor y, Tensor? x_lengths, Tensor? y_lengths, float gamma, Scalar? window, "
    "bool needs_x, bool needs_y) -> (Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl(_NAME, ["cpu", "cuda"], torch._disable_dynamo(_values_and_gradients))
torch.library.register_fake(_NAME, _empty_results)
torch.library.register_autograd(_NAME, _backward, setup_context=_keep_gradients)
