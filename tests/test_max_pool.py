import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from ppmn_fast.ops.max_pool import Window, frozen_max_pool


@given(
    shape=st.tuples(st.integers(0, 5), st.integers(1, 40), st.integers(4, 11), st.integers(4, 11)),
    window=st.builds(Window, st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.booleans()).filter(
        lambda window: 2 * window.padding <= window.size
    ),
    relu=st.booleans(),
)
@example(shape=(2, 17, 5, 1), window=Window(3, 2, 1, True), relu=False)
@example(shape=(1, 3, 2, 2), window=Window(3, 2, 0, True), relu=True)
def test_equals_pytorchs_and_passes_nan(cpu_kernel, dtype, shape, window, relu):
    x = torch.randn(shape).to(dtype)
    x[x > 2.2], x[x < -2] = torch.nan, -torch.inf
    expected = F.max_pool2d(x, *window[:3], ceil_mode=window.ceil_mode)
    ours = frozen_max_pool(x, window, relu, "cpp")
    torch.testing.assert_close(ours, expected.relu() if relu else expected, rtol=0, atol=0, equal_nan=True)
