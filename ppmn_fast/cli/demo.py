"""`ppmn demo`: the main job on made-up people, and the kernels' speed on this machine."""

import os
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch

from ppmn_fast import Index, PyramidMatching, evaluate, functional, open_dataset, train, update_index
from ppmn_fast.data.synthetic import draw_person, write_people
from ppmn_fast.devices import pick_dtype
from ppmn_fast.ops.backend import share
from ppmn_fast.retrieval.drawing import draw_matches

PEOPLE, STRANGERS, STEPS = 250, 50, 100


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    return min(timeit.repeat(lambda: work().flatten()[0].item(), number=1, repeat=3))  # item() waits for a GPU


@torch.no_grad()
def _print_speeds(device: torch.device, backend: str) -> None:
    dtype = pick_dtype(device)
    pictures, side = (1024, 96) if device.type == "cuda" else (64, 16)
    images = torch.randint(256, (pictures, 3, 160, 80), dtype=torch.uint8, device=device)
    maps = torch.randn(side, 512, 10, 5).to(device, dtype, memory_format=torch.channels_last)
    head = PyramidMatching(512).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def matching(name: str) -> torch.Tensor:
        head.backend = share(name, "fuse_pairs")
        return head.all_pairs(maps, maps)

    def histograms(name: str) -> torch.Tensor:
        return functional.color_texture_maps(images, backend=share(name, "color_texture_maps"))

    print(f"\nSpeed beside eager PyTorch, on {device} in {dtype}:")
    for title, work in {
        f"colour-texture maps of {pictures} pictures": histograms,
        f"the paper's head on {side} x {side} pairs": matching,
    }.items():
        ours, plain = _seconds(lambda: work(backend)), _seconds(lambda: work("reference"))  # noqa: B023
        print(f"  {title}: {1e3 * ours:.1f} ms against {1e3 * plain:.1f} ms, {plain / ours:.1f}x")


def run_demo(out: Path, device: torch.device, backend: str, seed: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    dtype = pick_dtype(device)
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, PPMN_CACHE=name):
        work = Path(name)
        write_people(work / "people", range(PEOPLE), seed=seed)
        dataset = open_dataset("folder", work / "people")
        model = train(
            dataset, work / "run", streams="ctm", steps=STEPS, people=16, seed=seed, device=device, backend=backend
        )
        result, people = evaluate(model, dataset, dtype=dtype), len(dataset.names(dataset.test.probes))
        print(f"\nOn {people} unseen people, rank-1 is {result['rank1']:.1f}%; chance is {100 / people:.1f}%.")

        strangers = range(PEOPLE, PEOPLE + STRANGERS)
        write_people(work / "gallery", strangers, shots=1, seed=seed)
        update_index(model, work / "gallery", work / "index", dtype)
        probes = [work / f"{person}.png" for person in strangers[:4]]
        for person, path in zip(strangers, probes):
            draw_person(person, "east", 1, seed).save(path)
        draw_matches(probes, Index(work / "index", device, backend, dtype).search(probes, top=8), out / "matches.png")
    print(f"Four more, each beside its best matches (two pictures in the gallery are right): {out / 'matches.png'}")
    _print_speeds(device, backend)
