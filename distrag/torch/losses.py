"""The soft-DTW loss, as a custom operator of PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distrag.device import Array, from_dlpack, on_stream
from distrag.formats.extras import required
from distrag.kernels.dtw.sequences import LONGEST_ROW, rounded_down
from distrag.kernels.soft_dtw import Problem, values_and_gradients
from distrag.metrics import SoftDTW

if TYPE_CHECKING:
    from torch import Tensor

torch = required("torch")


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
        measure = SoftDTW(gamma, divergence, window=window)
        gamma, window = measure.gamma, measure.window
    (x, x_lengths), (y, y_lengths) = _padded(x, x_lengths, "x"), _padded(y, y_lengths, "y")
    if (x.shape[0], x.shape[2], x.device) != (y.shape[0], y.shape[2], y.device):
        raise ValueError(
            "Expected x and y as (batch, time, channels), with the same batch, channels and "
            f"device, got {tuple(x.shape)} on {x.device} and {tuple(y.shape)} on {y.device}."
        )
    dtype = torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32
    x, y = x.to(dtype), y.to(dtype)

    def value(a: Tensor, b: Tensor, a_lengths: Tensor, b_lengths: Tensor) -> Tensor:
        needs = [torch.is_grad_enabled() and side.requires_grad for side in (a, b)]
        return _operator(a, b, a_lengths, b_lengths, gamma, window, *needs)[0]

    across = value(x, y, x_lengths, y_lengths)
    if not divergence:
        return across
    return across - (value(x, x, x_lengths, x_lengths) + value(y, y, y_lengths, y_lengths)) / 2


def _padded(rows: Tensor, lengths: Any, name: str) -> tuple[Tensor, Tensor]:
    """Return one side as (batch, time, channels), and its lengths."""
    if not torch.is_tensor(rows) or rows.is_complex() or rows.ndim not in (2, 3):
        got = (
            f"{rows.dtype} of the shape {tuple(rows.shape)}"
            if torch.is_tensor(rows)
            else type(rows)
        )
        raise TypeError(f"Expected {name} as a real tensor of (batch, time, channels), got {got}.")
    if rows.is_nested:
        if lengths is not None or rows.layout != torch.jagged or rows._ragged_idx != 1:
            raise ValueError(f"Expected a nested {name} to be jagged on axis 1, with no lengths.")
        rows, lengths = _from_jagged(rows)
    rows = rows if rows.ndim == 3 else rows[..., None]
    if lengths is None:
        return rows, torch.full(rows.shape[:1], rows.shape[1], device="cpu")
    lengths = lengths if torch.is_tensor(lengths) else torch.tensor(lengths, device="cpu")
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
    # The padding repeats real frames, which is harmless since it is never read.
    return values[(offsets[:-1, None] + frames).clamp(max=values.shape[0] - 1)], lengths


@torch.library.custom_op(
    "distrag::soft_dtw",
    mutates_args=(),
    schema="(Tensor x, Tensor y, Tensor x_lengths, Tensor y_lengths, float gamma, "
    "Scalar? window, bool needs_x, bool needs_y) -> (Tensor, Tensor, Tensor)",
)
def _operator(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor,
    y_lengths: Tensor,
    gamma: float,
    window: float | None,
    needs_x: bool,
    needs_y: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values, and their gradients by `x` and by `y`, or empty tensors for those.

    Gradients are computed now, so that the tables need not be kept until the backward pass.
    """
    problem = _problem(x, y, x_lengths, y_lengths, SoftDTW(gamma, window=window))
    results: tuple[Tensor, Tensor, Tensor] = _empty_results(x, y, needs_x, needs_y)
    sides = [side.to(x.device, torch.int64, non_blocking=True) for side in (x_lengths, y_lengths)]
    if not (x.numel() and y.numel()):  # The kernels need a table, and here no pair has one.
        results[0].copy_(torch.where(sides[0] + sides[1] == 0, 0, math.inf))
        return results[0], results[1].zero_(), results[2].zero_()

    def view(tensor: Tensor) -> Array:
        return from_dlpack(tensor.detach().contiguous())

    def allocate(size: int) -> Array:
        return view(torch.empty(size, dtype=torch.uint8, device=x.device))

    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else None
    with torch.cuda.device_of(x), on_stream(stream):
        given = view(x), view(y), view(torch.stack(sides, dim=1))
        values, x_gradients, y_gradients = map(view, results)
        values_and_gradients(*given, problem, (values, x_gradients, y_gradients), allocate)
    return results


def _problem(
    x: Tensor, y: Tensor, x_lengths: Tensor, y_lengths: Tensor, measure: SoftDTW
) -> Problem:
    """Check the lengths that are on the host, and describe the pairs to the kernels."""
    for name, rows, lengths in ("x", x, x_lengths), ("y", y, y_lengths):
        if lengths.is_cpu and (outside := (lengths < 0) | (lengths > rows.shape[1])).any():
            raise ValueError(
                f"Expected {name}_lengths from 0 to the {rows.shape[1]} frames of {name}, which is "
                f"(batch, time, channels), got {lengths[outside][0]}."
            )
    radius, fraction = 0, 1.0 if measure.window is None else rounded_down(measure.window)
    if isinstance(measure.window, int):
        radius, fraction = min(measure.window, LONGEST_ROW), 0.0
    longer = max(x.shape[1], y.shape[1])
    is_known = x_lengths.is_cpu and y_lengths.is_cpu and len(x)
    surplus = int((x_lengths.long() - y_lengths.long()).abs().max()) if is_known else longer
    band = min(2 * (radius + math.ceil(fraction * longer)) + surplus + 1, y.shape[1])
    return Problem(measure.gamma, radius, fraction, band)


@_operator.register_fake
def _empty_results(x: Tensor, y: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    x_shape, y_shape = (
        side.shape if needs else (0, 0, 0) for side, needs in zip((x, y), others[-2:], strict=True)
    )
    return x.new_empty(x.shape[:1]), x.new_empty(x_shape), y.new_empty(y_shape)


@torch.library.custom_op(
    "distrag::soft_dtw_backward",
    mutates_args=(),
    schema="(Tensor upstream, Tensor gradients, Tensor values) -> Tensor",
)
def _scaled(upstream: Tensor, gradients: Tensor, values: Tensor) -> Tensor:
    """Apply the chain rule. It takes `values` only so that a second derivative is an error."""
    # A gradient of 0, as of padding, stays 0 whatever comes from upstream.
    return torch.where(gradients == 0, 0, upstream[:, None, None] * gradients)


@_scaled.register_fake
def _empty_gradients(upstream: Tensor, gradients: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(gradients)


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.needs = inputs[-2:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output)


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    values, *gradients = ctx.saved_tensors
    sides = (
        _scaled(upstream, own, values) if needs and upstream is not None else None
        for own, needs in zip(gradients, ctx.needs, strict=True)
    )
    return *sides, *[None] * 6


_operator.register_autograd(_backward, setup_context=_keep_gradients)
