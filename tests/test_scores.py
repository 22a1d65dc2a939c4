import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast.ops.scores import UNDECIDED, log_odds


@given(count=st.integers(0, 40), ceiling=st.sampled_from([1.1, 4.0, math.inf]), has_cosines=st.booleans())
def test_log_odds_equal_the_reference_and_pass_nan(cpu_kernel, count, ceiling, has_cosines):
    logits, cosines = 5 * torch.randn(count, 3).T, torch.rand(3, count) if has_cosines else None
    logits[logits > 9] = torch.nan
    inputs = logits, cosines, torch.rand(3, count), torch.tensor([0.5, 7, -1]), ceiling
    torch.testing.assert_close(log_odds(*inputs, "cpp"), log_odds(*inputs, "reference"), equal_nan=True)


def test_full_evidence_keeps_a_score_and_none_leaves_it_undecided(cpu_kernel):
    logits, weights = torch.tensor([-3.0, 0.3, 8.0]), torch.tensor([1.0, 0.0, 0.0])
    assert torch.equal(log_odds(logits, None, torch.ones(3), weights, math.inf, "cpp"), logits)
    blank = log_odds(logits, None, torch.zeros(3), weights, math.inf, "cpp")
    torch.testing.assert_close(blank, torch.tensor([-3.0, UNDECIDED, UNDECIDED]))
