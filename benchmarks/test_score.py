"""Scoring encoded pictures through the whole head, FC layers included."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from benchmarks import peers
from benchmarks.cases import DTYPES, GPU, calls, long, maps, model, placed
from ppmn_fast.models.encoding import Encoding

TILES = (4096, 16384) if GPU else (128, 512)  # pairs at once


def race_scores(race, variants, table, kind, probes, gallery, dtype):
    net = model(streams=["ctm"], head=kind)
    frozen, head = net.freeze(getattr(torch, dtype)), placed(net.each_stream()[0].matching, dtype)
    a, b = (maps(count, frozen.channels[0], dtype) for count in (probes, gallery))
    encodings = [Encoding((x,), (x,), x.new_empty(len(x), 0)) for x in (a, b)]
    # The peers' time is linear in the probes, so on a CPU they score a part.
    part = probes if GPU else min(probes, max(4, (512 if kind == "paper" else 4096) // gallery))
    part = part if GPU or part < 8 else part // 8 * 8  # whole tiles, so that each peer compiles once

    def forms(*convs):
        matchers = [form for conv in convs for form in variants(peers.Matcher(net, getattr(torch, dtype), conv))]
        if probes > 1:
            return [partial(peers.in_tiles, matcher, [a[:part]], [b], tile) for matcher in matchers for tile in TILES]
        return calls(matchers, [a], [b])

    others = {"tuned": forms(*peers.CONVS)} | ({"our_algorithm": forms(None)} if kind == "paper" else {})
    share = dict.fromkeys(others, part / probes)
    if probes > 1:
        trunk_maps = maps(min(gallery, 4096 if GPU else 64), 512, dtype)
        others["as_written"] = calls([peers.head_as_written], head, trunk_maps[:1], trunk_maps)
        share["as_written"] = len(trunk_maps) / (probes * gallery)
    with torch.no_grad():
        ours, plain = (
            frozen.score(encodings[0][:1], encodings[1][:20]),
            peers.Matcher(net, torch.float32, peers.library_conv)([a[:1].float()], [b[:20].float()]),
        )
        assert (ours - plain).abs().max() < 0.2
        race(table, f"{kind} head, {probes} x {gallery}, {dtype}", lambda: frozen.score(*encodings), share, **others)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "probes", "gallery"), [("paper", 37, 61), ("light", 37, 61), ("light", 316, 316)])
def test_all_pairs(race, variants, kind, probes, gallery, dtype):
    race_scores(race, variants, "`score`, all pairs", kind, probes, gallery, dtype)


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES)
def test_many_pairs_through_the_papers_head(race, variants, dtype):
    race_scores(race, variants, "`score`, all pairs", "paper", *((316, 316) if GPU else (64, 128)), dtype)


@pytest.mark.parametrize("kind", ["paper", "light"])
@pytest.mark.parametrize(
    ("gallery", "dtype"), [*((100, dtype) for dtype in DTYPES), *(long(n, DTYPES[0]) for n in (1, 10, 400))]
)
def test_one_probe(race, variants, kind, gallery, dtype):
    race_scores(race, variants, "One probe, frozen", kind, 1, gallery, dtype)


FROM_PIXELS = """
import sys, time, torch
from benchmarks.cases import DTYPE, GPU, model, pictures
from benchmarks.cases import peak_resident_bytes
used = torch.cuda.max_memory_allocated if GPU else peak_resident_bytes
net, images = model(streams=["ctm"], head=sys.argv[1]), pictures(int(sys.argv[2]))
before, start = used(), time.perf_counter()
with torch.autocast(images.device.type, DTYPE, DTYPE != torch.float32):
    scores = net.score(images, images).cpu()
seconds = time.perf_counter() - start
print(f"{seconds:.1f} s, {scores.numel() / seconds:,.0f} pairs/s, {(used() - before) / 2**20:,.0f} MB of memory")
"""


@pytest.mark.long
@pytest.mark.parametrize(("kind", "side"), [("light", 316), ("light", 1000), ("paper", 316), ("paper", 1000)])
def test_time_and_memory_at_ten_times_viper(note, kind, side):
    printed = subprocess.check_output([sys.executable, "-c", FROM_PIXELS, kind, str(side)], text=True)
    note(f"`model.score` from pixels: CTM stream, {kind} head, {side} x {side}, {DTYPES[0]}", printed.strip())
