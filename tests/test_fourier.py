import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast.kernels.fourier import cost, transforms
from ppmn_fast.kernels.geometry import Branch, Pooling
from tests.checks import plain_pool


@given(height=st.integers(1, 12), width=st.integers(1, 9), rate=st.integers(1, 5))
def test_the_transforms_make_the_convolution(height, width, rate):
    x, w, steps = torch.randn(height, width).double(), torch.randn(3, 3).double(), transforms(height, width, rate)
    products = (steps.input.dense() @ x.numpy().ravel()) * (steps.weight.dense() @ w.numpy().ravel())
    expected = F.conv2d(x[None, None], w[None, None], padding=rate, dilation=rate)
    np.testing.assert_allclose(steps.output.dense() @ products, expected.flatten(), atol=1e-11)
    assert len(products) == cost(height, width, rate)[0]
    assert max(steps.input.gain(), steps.output_grad.gain()) <= 1


@pytest.mark.parametrize(("rate", "taps", "products"), [(1, 364, 98), (2, 286, 120), (3, 216, 129)])
def test_work_on_the_papers_map(rate, taps, products):
    assert (Branch(rate, 3, 0, 1).real_taps(10, 5), cost(10, 5, rate)[0]) == (taps, products)


@given(height=st.integers(1, 12), width=st.integers(1, 12), size=st.integers(1, 6))
def test_pooled_size_is_pytorchs(height, width, size):
    assert Pooling.of(height, width, size)[3:] == plain_pool(torch.zeros(1, 1, height, width), size).shape[2:]
