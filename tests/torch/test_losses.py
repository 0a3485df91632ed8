"""The soft-DTW loss."""

import numpy as np
import pytest

import distrag as dr
from tests import oracles, samples

torch = pytest.importorskip("torch")


def padded(rows, device, dtype=torch.float32):
    """Return rows padded with NaN, and their lengths."""
    tensors = [torch.as_tensor(row, dtype=dtype) for row in rows]
    batch = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=np.nan)
    return batch.to(device).requires_grad_(), torch.tensor(list(map(len, rows)))


def assert_right(x_rows, y_rows, device, dtype, tolerance, lengths_on="cpu", **options):
    (x, x_lengths), (y, y_lengths) = (padded(rows, device, dtype) for rows in (x_rows, y_rows))
    values = dr.torch.soft_dtw(x, y, x_lengths.to(lengths_on), y_lengths.to(lengths_on), **options)
    factors = torch.arange(1, len(x) + 1, device=device)
    (values * factors).sum().backward()
    for i, pair in enumerate(zip(x_rows, y_rows, strict=True)):
        value, *gradients = oracles.soft_dtw_gradients(*pair, **options)
        assert values[i].item() == pytest.approx(value, rel=tolerance / 100, abs=tolerance)
        for side, gradient in zip((x, y), gradients, strict=True):
            found = side.grad[i].cpu().numpy() / (i + 1)
            assert abs(found[: len(gradient)] - gradient).max() <= tolerance * abs(gradient).max()
            assert not found[len(gradient) :].any()


@pytest.mark.parametrize("window", [None, 0, 3, 0.2])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-9)])
@pytest.mark.parametrize("channels", [1, 19, 100])
def test_values_and_gradients(device, window, dtype, tolerance, channels):
    x = samples.series(0, [1, 1, 7, 33, 64, 130, 90], (channels,))
    y = samples.series(1, [1, 9, 1, 33, 65, 70, 100], (channels,))
    assert_right(x, y, device, dtype, tolerance, device, gamma=channels / 2, window=window)


@pytest.mark.parametrize("window", [None, 0, 20])
def test_rows_of_several_strips_in_several_batches(device, window, set_working_bytes):
    set_working_bytes(1 << 20)
    x, y = samples.series(0, [1100, 513, 512], (2,)), samples.series(1, [1100, 520, 500], (2,))
    assert_right(x, y, device, torch.float32, 5e-4, gamma=2.0, window=window)


def test_float32_at_a_small_gamma(device):
    x, y = samples.series(0, [150] * 8, (80,)), samples.series(1, [170] * 8, (80,))
    assert_right(x, y, device, torch.float32, 0.01, gamma=0.01)


def test_a_large_offset_costs_no_digits(device):
    x, y = ([row + 1000 for row in samples.series(seed, [40], (3,))] for seed in (0, 1))
    assert_right(x, y, device, torch.float32, 1e-4, gamma=1.0)


@pytest.mark.parametrize("gamma", [0, 0.5])
@pytest.mark.parametrize("divergence", [False, True])
def test_it_equals_pairs_also_for_special_rows(device, gamma, divergence):
    x, y = samples.series(0, [9, 0, 0, 5, 20], (2,)), samples.series(1, [14, 0, 3, 6, 11], (2,))
    x[3][2, 1] = np.nan
    (a, a_lengths), (b, b_lengths) = padded(x, device), padded(y, device)
    options = {"gamma": gamma, "divergence": divergence, "window": 2}
    values = dr.torch.soft_dtw(a, b, a_lengths, b_lengths.tolist(), **options)
    reference = dr.pairs(x, y, metric=dr.metrics.SoftDTW(**options))
    np.testing.assert_allclose(values.tolist(), reference, rtol=1e-5)
    values.sum().backward()
    assert a.grad.isnan().flatten(1).any(dim=1).tolist() == [False, False, False, True, False]
    assert not b.grad[1 : 2 if divergence else 3].any()


@pytest.mark.parametrize("shape", [(0, 4, 2), (2, 0, 2)])
def test_no_pairs_or_no_frames(device, shape):
    x = torch.zeros(shape, device=device, requires_grad=True)
    values = dr.torch.soft_dtw(x, torch.ones(shape[0], 3, 2, device=device))
    values.sum().backward()
    assert (values.tolist(), x.grad.shape) == ([np.inf] * shape[0], shape)


@pytest.mark.parametrize("options", [{}, {"divergence": True, "window": 1}])
def test_gradcheck(device, options):
    x, y = (torch.randn(2, n, 2, dtype=torch.float64, device=device) for n in (5, 4))

    def loss(x, y):
        return dr.torch.soft_dtw(x, y, [5, 3], [2, 4], gamma=0.7, **options)

    assert torch.autograd.gradcheck(loss, (x.requires_grad_(), y.requires_grad_()))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss(x, y).sum(), x, create_graph=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")  # PyTorch's own
def test_opcheck_compile_and_autocast(device):
    (x, x_lengths), (y, y_lengths) = (
        padded(samples.series(n, [n, 4], (3,)), device) for n in (6, 9)
    )
    loss = dr.torch.soft_dtw
    given = x.nan_to_num().detach().requires_grad_(), y.nan_to_num().detach(), x_lengths, y_lengths
    torch.library.opcheck(torch.ops.distrag.soft_dtw, (*given, 1.0, 2, True, False))

    def step(x, y, gamma):
        return loss(2 * x, y, x_lengths, y_lengths, gamma=gamma, window=3, divergence=True).sum()

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for frames, gamma in (6, 0.5), (7, 0.25), (8, 2.0):
        longer = torch.nn.functional.pad(x, (0, 0, 0, frames - 6))
        results = [run(longer, y, gamma) for run in (step, compiled)]
        torch.testing.assert_close(*((r, torch.autograd.grad(r, (longer, y))) for r in results))

    layer = torch.nn.Linear(3, 3, device=device)
    with torch.autocast(device, torch.bfloat16):
        value = loss(hidden := layer(given[0]), given[1]).sum()
    value.backward()
    assert (hidden.dtype, value.dtype) == (torch.bfloat16, torch.float32)
    assert value == loss(hidden.float(), given[1]).sum()
    assert layer.weight.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # PyTorch's own
def test_derivatives_that_it_lacks_are_refused():
    x, loss = torch.zeros(2, 3, 4), dr.torch.soft_dtw
    with pytest.raises(NotImplementedError, match="vmap"):
        torch.vmap(loss)(x[None], x[None])
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward"),
    ):
        loss(torch.autograd.forward_ad.make_dual(x, x), x)
    with pytest.raises(TypeError, match="no derivative by it"):
        loss(x, x, gamma=torch.ones((), requires_grad=True))


def test_a_nan_from_upstream_stays_out_of_the_padding(device):
    (x, lengths), (y, _) = (padded(samples.series(0, n, (2,)), device) for n in ([1, 4], [5, 5]))
    dr.torch.soft_dtw(x + 1, y, lengths).backward(torch.tensor([np.nan, 1], device=device))
    assert x.grad[0, :, 0].isnan().tolist() == [True, False, False, False]
    assert x.grad[1].isfinite().all()


def test_jagged_and_strided_tensors(device):
    x_rows, y_rows = samples.series(0, [3, 8, 5], (2,)), samples.series(1, [6, 6, 6], (2,))
    (x, lengths), (y, _) = padded(x_rows, device), padded(y_rows, device)
    (reference := dr.torch.soft_dtw(x, y, lengths)).sum().backward()
    frames = torch.tensor(np.concatenate(x_rows), device=device, requires_grad=True)
    jagged = torch.nested.nested_tensor_from_jagged(frames, torch.tensor([0, 3, 11, 16]).to(device))
    values = dr.torch.soft_dtw(jagged, y.detach().mT.contiguous().mT)
    values.sum().backward()
    torch.testing.assert_close((values, frames.grad), (reference, x.grad[~x[..., 0].isnan()]))


@pytest.mark.gpu
def test_it_queues_on_the_current_stream_with_pytorchs_memory():
    import cupy

    x, y = (torch.randn(4, 70, 5, device="cuda") for _ in range(2))
    lengths, late = torch.tensor([70, 9, 71, 1], device="cuda"), torch.zeros_like(x)

    def run(x):
        values = dr.torch.soft_dtw(x.requires_grad_(), y, lengths, [70, 3, 5, 70], divergence=True)
        return values, torch.autograd.grad(values.sum(), x)

    reference, stream = run(x.clone()), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        run(x.clone())  # PyTorch's first allocations on a stream may wait.
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        with cupy.cuda.using_allocator(lambda size: pytest.fail("CuPy allocated memory")):
            found = run(late.copy_(x))
        assert not stream.query()
    torch.cuda.synchronize()
    torch.testing.assert_close(found, reference, equal_nan=True)
    assert found[0].isnan().tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_lengths": [3, 6]}, "x_lengths from 0 to the 5 frames"),
        ({"y_lengths": [1]}, "y_lengths to be 2 integers"),
        ({"y_lengths": [0.5, 1.0]}, "y_lengths to be 2 integers"),
        ({"y": torch.zeros(2, 3, 5)}, "same batch, channels"),
        ({"x": np.zeros((2, 5, 3))}, "real tensor"),
        ({"gamma": -1}, "gamma"),
        ({"window": -1}, "window"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dr.torch.soft_dtw(**{"x": torch.zeros(2, 5, 3), "y": torch.zeros(2, 4, 3)} | changes)
