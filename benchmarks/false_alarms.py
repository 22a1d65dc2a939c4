"""How well `search --false-alarms` holds on cameras that a model has not seen.

Half of a set's people are indexed, and the pictures of the others are the probes, so every match is a false alarm.

usage: python -m benchmarks.false_alarms MODEL DATASET DIR
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import ppmn_fast
from ppmn_fast.data.dataset import shuffled

RATES, PROBES = (0.1, 0.01, 0.001), 200


def main(model, name, data):
    dataset = ppmn_fast.open_dataset(name, data)
    is_indexed = np.isin(dataset.people, shuffled(dataset.people, 0)[::2])
    probes = dataset.pictures(np.random.default_rng(0).choice(np.flatnonzero(~is_indexed), PROBES, replace=False))
    with tempfile.TemporaryDirectory() as pictures, tempfile.TemporaryDirectory() as out:
        for row in np.flatnonzero(is_indexed):
            Image.fromarray(dataset.images[row]).save(Path(pictures, f"{row}.bmp"))
        ppmn_fast.update_index(ppmn_fast.load(model), pictures, out)
        index = ppmn_fast.Index(out)
        scores = np.array([[match.score for match in found] for found in index.search(probes, len(index), None)])
        for rate in RATES:
            print(f"{name}: asked for {rate:.1%}, and {np.mean(scores >= index.threshold_for(rate)):.2%} passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
