import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast import last_backends
from ppmn_fast.ops.code_products import code_products
from ppmn_fast.retrieval import nearest


@given(rows=st.sampled_from([0, 1, 7, 4097]), length=st.integers(1, 70))
def test_code_products_are_exact(cpu_kernel, rows, length):
    codes = torch.randint(-128, 128, (length, rows), dtype=torch.int8).T
    vector = torch.randint(-(2**15), 2**15, (length,), dtype=torch.int16)
    for backend in ("cpp", "reference"):
        assert torch.equal(code_products(codes, vector, backend).long(), codes.long() @ vector.long())


def test_code_products_refuse_other_shapes():
    with pytest.raises(ValueError, match="int8 codes"):
        code_products(torch.zeros(3, 8, dtype=torch.int8), torch.zeros(9, dtype=torch.int16))


@given(spread=st.sampled_from([0, 0.01, 0.1, 100]), count=st.integers(1, 320), has_signs_only=st.booleans())
def test_the_rough_pass_changes_no_result(monkeypatch, spread, count, has_signs_only):
    monkeypatch.setattr(nearest, "CODED_ROWS", 64)
    values = torch.randn(512) + spread * torch.randn(301, 512)
    values = F.normalize(values.sign() if has_signs_only else values)  # equal sizes give the largest sums
    probe, values = values[:1], values[1:].half()
    values[5] = 0
    expected = torch.mv(values, probe[0].half()).sort(descending=True, stable=True).indices[:count]
    assert torch.equal(nearest.Resident(values, "cpp").nearest(probe, count)[0], expected)


def test_a_row_is_kept_when_all_its_values_round_against_it():
    step = 0.25 / 127
    values = torch.full((2, 512), 20.49 * step)
    values[1, :500], values[1, 500:] = 20.51 * step, 10 * step  # lower in truth, and higher once rounded
    values[:, 0] = 0.25
    probe = F.normalize(torch.ones(512), dim=0)
    assert nearest.Resident(values.half(), "cpp").contenders(probe, 1).tolist() == [0, 1]
    assert (values.half().float() @ probe).argmax() == 0


def test_the_rough_pass_rules_out_most_strangers():
    values = F.normalize(torch.randn(5000, 512))
    assert 10 <= len(nearest.Resident(values[1:].half(), "cpp").contenders(values[0], 10)) < 200


@pytest.mark.parametrize(("rows", "expected"), [(65_536, "reference"), (65_537, "cpp")])
def test_only_repeated_searches_among_many_take_the_rough_pass(rows, expected):
    values = F.normalize(torch.randn(rows, 16))
    resident = nearest.Resident(values.half(), "auto")
    for backend in ("reference", expected):
        assert 7 in resident.nearest(values[7:8], 3)
        assert last_backends()["code_products"] == backend
