import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from ppmn_fast.metrics import evaluate


@given(seed=st.integers(0, 1000), levels=st.sampled_from([3, 1000]), with_cameras=st.booleans())
def test_against_a_loop_and_scikit_learn(seed, levels, with_cameras):
    rng = np.random.default_rng(seed)
    scores, queries, gallery = rng.integers(levels, size=(12, 20)), rng.integers(8, size=12), rng.integers(6, size=20)
    cameras = (rng.integers(2, size=12), rng.integers(2, size=20)) if with_cameras else ()
    ranks, precisions = [], []
    for q, row in enumerate(scores):
        kept = [g for g in range(20) if not (cameras and gallery[g] == queries[q] and cameras[1][g] == cameras[0][q])]
        right = [gallery[g] == queries[q] for g in sorted(kept, key=lambda g: (-row[g], gallery[g] == queries[q]))]
        if any(right):
            ranks.append(right.index(True))
            precisions.append(average_precision_score(gallery[kept] == queries[q], row[kept]))
    result = evaluate(scores, queries, gallery, *cameras)
    assert result["cmc"] == pytest.approx([100 * np.mean(np.array(ranks) <= k) for k in range(20)])
    assert result["mAP"] == pytest.approx(100 * np.mean(precisions))
    assert (result["queries"], result["skipped"], result["gallery"]) == (len(ranks), 12 - len(ranks), 20)


def test_single_shot_is_the_mean_over_all_galleries_in_any_order():
    rng = np.random.default_rng(0)
    scores, queries, gallery = rng.random((60, 9)), np.arange(60) % 3, np.arange(9) // 3
    every = [
        evaluate(scores[:, pick], queries, [0, 1, 2])["rank1"]
        for pick in itertools.product(range(3), range(3, 6), range(6, 9))
    ]
    result, order = evaluate(scores, queries, gallery, single_shot=True), rng.permutation(9)
    assert result["rank1"] == pytest.approx(np.mean(every), abs=1.5)  # three standard errors of 6,000 draws
    assert evaluate(scores[:, order], queries, gallery[order], single_shot=True) == result


@pytest.mark.parametrize("single_shot", [False, True])
def test_ties_earn_nothing_and_a_small_gallery_has_a_full_curve(single_shot):
    result = evaluate(
        torch.zeros(2, 3, dtype=torch.bfloat16), ["ann", "cy"], ["ann", "bo", "cy"], single_shot=single_shot
    )
    assert result["cmc"] == [0, 0] + [100] * 8
    assert result["mAP"] == pytest.approx(100 / 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[np.nan, 1]], [0], [0, 1]), "NaN"),
        (([[0, 1]], [5], [0, 1]), "in the gallery$"),
        (([[0, 1]], [0], [0, 1], [7], [7, 8]), "camera filter"),
        (([[0, 1]], [0], [0, 1], [7]), "both"),
        (([[0, 1]], [0, 1], [0]), "as many"),
    ],
)
def test_bad_input_is_a_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*arguments)


def test_memory_does_not_grow_with_the_queries():
    scores = np.broadcast_to(np.random.default_rng(0).random(50_000, np.float32), (300, 50_000))
    tracemalloc.start()
    evaluate(scores, np.arange(300), np.arange(50_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scores.size * 4 / 10
