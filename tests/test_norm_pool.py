import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast import explain, set_backend
from ppmn_fast.models.embedding import peaks
from ppmn_fast.ops.norm_peaks import norm_peaks
from ppmn_fast.ops.norm_pool import Norm, norm_pool
from tests.checks import assert_as_accurate, plain_pool


def running(channels, like):
    return torch.zeros(channels).to(like), torch.ones(channels).to(like)


def ours(x, gain, shift, size=3, averages=None):
    return norm_pool(x, Norm(*(averages or running(len(gain), gain)), gain, shift, 0.1, 1e-5), size, "cpp")


def plain(x, gain, shift, size=3, averages=None):
    return plain_pool(F.batch_norm(x, *(averages or running(len(gain), gain)), gain, shift, True), size).relu()


@given(
    images=st.integers(2, 4),
    channels=st.integers(1, 70),
    height=st.integers(2, 9),
    width=st.integers(2, 9),
    size=st.integers(1, 4),
)
def test_value_gradients_and_running_averages(cpu_kernel, images, channels, height, width, size):
    torch.manual_seed(0)
    inputs = [3 * torch.randn(images, channels, height, width) + 1, torch.randn(channels), torch.randn(channels)]
    averages = running(channels, inputs[0]), running(channels, inputs[0])
    out = plain(*inputs, size, averages[0])
    ours(*inputs, size, averages[1])
    torch.testing.assert_close(*averages)
    assert_as_accurate(lambda *x: ours(*x, size), lambda *x: plain(*x, size), inputs, torch.randn_like(out), 4)


def test_half_precision(cpu_kernel, dtype):
    inputs = [torch.randn(4, 48, 20, 10).to(dtype), torch.randn(48).to(dtype), torch.randn(48).to(dtype)]
    assert_as_accurate(ours, plain, inputs, torch.randn(4, 48, 10, 5))


def test_a_large_mean_does_not_cancel_the_variance(cpu_kernel):
    x, gain, shift = torch.randn(8, 16, 20, 10) + 1000, torch.ones(16), torch.zeros(16)
    assert (ours(x, gain, shift) - plain(x.double(), gain.double(), shift.double())).abs().max() < 1e-3


def test_a_norm_of_the_wrong_width_is_refused():
    with pytest.raises(ValueError, match="has 4 channels"):
        ours(torch.zeros(2, 16, 4, 4), torch.ones(4), torch.zeros(4))


def test_it_is_a_proper_operator():
    x, gain, shift = (torch.randn(shape, requires_grad=True) for shape in ((2, 6, 4, 8), 8, 8))
    torch.library.opcheck(torch.ops.ppmn_fast.norm_pool, (x, gain, shift, 1e-5, 3))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x.movedim(3, 1), gain, shift), plain(x.movedim(3, 1), gain, shift))
    (grad,) = torch.autograd.grad(ours(x.movedim(3, 1), gain, shift).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        grad.sum().backward()


def our_peaks(x, weight, gain, shift, size=10, averages=None):
    return norm_peaks(x, weight, Norm(*(averages or running(len(gain), gain)), gain, shift, 0.1, 1e-5), size, "cpp")


def plain_peaks(x, weight, *others):
    return plain(F.conv2d(x, weight), *(others if others[2:] else (*others, 10)))


def peaks_inputs(images, channels, outputs, height, width):
    torch.manual_seed(0)
    x = (torch.randn(images, channels, height, width) + 1).relu()
    return [x, torch.randn(outputs, channels, 1, 1), torch.randn(outputs), torch.randn(outputs)]


@given(
    images=st.integers(2, 4),
    channels=st.integers(4, 20),
    outputs=st.integers(1, 70),
    height=st.integers(2, 12),
    width=st.integers(2, 6),
)
def test_peaks_value_gradients_and_running_averages(cpu_kernel, images, channels, outputs, height, width):
    inputs = peaks_inputs(images, channels, outputs, height, width)
    averages = running(outputs, inputs[0]), running(outputs, inputs[0])
    out = plain_peaks(*inputs, 10, averages[0])
    our_peaks(*inputs, 10, averages[1])
    torch.testing.assert_close(*averages)
    assert_as_accurate(our_peaks, plain_peaks, inputs, torch.randn_like(out), 4)


def test_peaks_in_half_precision(cpu_kernel, dtype):
    inputs = [x.to(dtype) for x in peaks_inputs(8, 16, 48, 10, 5)]
    assert_as_accurate(our_peaks, plain_peaks, inputs, torch.randn(8, 48, 1, 1))


def test_peaks_is_a_proper_operator():
    x, weight, gain, shift = (torch.randn(size, requires_grad=True) for size in ((2, 6, 4, 3), (8, 3), 8, 8))
    torch.library.opcheck(torch.ops.ppmn_fast.norm_peaks, (x, weight, gain, shift, 1e-5, 10))
    inputs = peaks_inputs(2, 4, 8, 10, 5)
    compiled = torch.compile(our_peaks, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), plain_peaks(*inputs))


def test_peaks_of_a_large_float16_batch_have_finite_gradients(cpu_kernel):
    x, *others = peaks_inputs(64, 8, 16, 10, 5)
    inputs = [one.half() for one in (8 * x, *others)]
    assert_as_accurate(our_peaks, plain_peaks, inputs, torch.randn(64, 16, 1, 1))


class Unused(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda *_: None)


def test_a_result_without_a_gradient_passes_none_on():
    x, weight, gain, shift = (one.requires_grad_() for one in peaks_inputs(2, 8, 8, 10, 5))
    sum(Unused.apply(out).sum() for out in (our_peaks(x, weight, gain, shift), ours(x, gain, shift))).backward()
    assert x.grad is None


@pytest.mark.parametrize("hooked", range(4))
def test_a_hooked_layer_is_called_and_explain_changes_no_route(hooked):
    layers, x, called = set_backend(peaks(8), "cpp"), torch.randn(2, 8, 10, 5), []
    with explain(layers) as choices:
        expected = layers(x)
    assert [(choice.op, choice.backend) for choice in choices] == [("norm_peaks", "cpp")]
    layers[hooked].register_forward_hook(lambda *_: called.append(hooked))
    torch.testing.assert_close(layers(x), expected)
    assert called == [hooked]
