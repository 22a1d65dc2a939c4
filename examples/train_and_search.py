"""Train on a folder of people, measure the model, and look someone up.

usage: python train_and_search.py PEOPLE OUT [STEPS]
"""

import sys
from pathlib import Path

import ppmn_fast

people, out, steps = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else None

dataset = ppmn_fast.open_dataset("folder", people)
model = ppmn_fast.train(dataset, out / "run", streams="ctm", steps=steps, resume=True)
print("rank-1 on unseen people:", ppmn_fast.evaluate(model, dataset)["rank1"])

ppmn_fast.update_index(model, people, out / "index")
probe = dataset.pictures(dataset.test.probes[:1])
(matches,) = ppmn_fast.Index(out / "index").search(probe, top=3)
print("best matches:", *matches, sep="\n  ")
