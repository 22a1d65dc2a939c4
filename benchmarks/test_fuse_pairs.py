"""The head alone, through `PyramidMatching.all_pairs`."""

import pytest
import torch

from benchmarks import peers
from benchmarks.cases import DTYPES, HEADS, calls, maps, on_each_backend, peak_bytes, placed, with_backward
from ppmn_fast import PyramidMatching


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "channels", "side"), [("light", 512, 32), ("paper", 512, 8)])
def test_all_pairs_forward_and_backward(race, variants, note, kind, channels, side, dtype):
    head = placed(PyramidMatching(channels, **HEADS[kind]), dtype)
    a, b = (maps(side, channels, dtype).requires_grad_() for _ in range(2))
    inputs, case = [a, b, *head.parameters()], f"{kind} head, {side} x {side} of {channels}, {dtype}"
    forms = {
        "ours": [lambda: head.all_pairs(a, b).flatten(0, 1)],
        "tuned": [form for conv in peers.CONVS for form in calls(variants(peers.head_factored), head, a, b, conv)],
        "as_written": [lambda: peers.head_as_written(head, a[:2], b)],
    }
    if kind == "paper":
        fusion = peers.SpectralFusion(a)
        forms["our_algorithm"] = [
            lambda: fusion(
                *peers.project(head, a, b, peers.library_conv), fusion.transform(head.fuse.weight), head.fuse.bias, 3
            )
        ]
    trained = {name: [with_backward(form, inputs) for form in some] for name, some in forms.items()}
    race("`all_pairs`, forward and backward", case, precision=dtype, share={"as_written": 2 / side}, **trained)
    if kind == "light":
        ours, tuned = (min(map(peak_bytes, trained[name])) / 2**20 for name in ("ours", "tuned"))
        note(
            f"Peak memory of `all_pairs`, forward and backward: {case}", f"{ours:.0f} MB; tuned PyTorch {tuned:.0f} MB"
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "count"), [("paper", 1), ("paper", 100), ("light", 1), ("light", 100)])
def test_explicit_pairs(race, kind, count, dtype):
    heads = on_each_backend(placed(PyramidMatching(512, **HEADS[kind]), dtype))
    a, b = maps(count, 512, dtype), maps(count, 512, dtype)
    ours, plain = (torch.no_grad()(lambda head=head: head(a, b)) for head in heads)
    race("`head(a, b)`, forward", f"{kind} head, {count} of 512, {dtype}", ours, dtype, reference=plain)
