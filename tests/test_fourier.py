import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast.kernels.geometry import Branch, Pooling
from ppmn_fast.kernels.spectrum import cost, form
from tests.checks import plain_pool


@given(height=st.integers(1, 12), width=st.integers(1, 9), rate=st.integers(1, 5))
def test_the_form_is_the_convolution(height, width, rate):
    x, w, transforms = torch.randn(height, width).double(), torch.randn(3, 3).double(), form(height, width, rate)
    products = (transforms.input.dense() @ x.numpy().ravel()) * (transforms.weight.dense() @ w.numpy().ravel())
    expected = F.conv2d(x[None, None], w[None, None], padding=rate, dilation=rate)
    np.testing.assert_allclose(transforms.output.dense() @ products, expected.flatten(), atol=1e-11)
    assert len(products) == cost(height, width, rate)[0]
    assert max(transforms.input.gain(), transforms.output_grad.gain()) <= 1


@pytest.mark.parametrize(("rate", "taps", "products"), [(1, 364, 98), (2, 286, 120), (3, 216, 129)])
def test_work_on_the_papers_map(rate, taps, products):
    assert (Branch(rate, 3, 0, 1).real_taps(10, 5), cost(10, 5, rate)[0]) == (taps, products)


@given(height=st.integers(1, 12), width=st.integers(1, 12), size=st.integers(1, 6))
def test_pooled_size_is_pytorchs(height, width, size):
    assert Pooling.of(height, width, size)[3:] == plain_pool(torch.zeros(1, 1, height, width), size).shape[2:]
