"""A score is no surer than its evidence."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast import load, open_dataset, read_pictures, train
from ppmn_fast.data.synthetic import draw_person, write_people
from ppmn_fast.models.certainty import Calibration
from ppmn_fast.ops.pixels import measures
from ppmn_fast.ops.scores import log_odds
from ppmn_fast.training.calibration import fit_log_odds, fit_mixture
from tests.checks import pictures


def people(camera, numbers=range(100, 160)):
    return read_pictures([draw_person(number, camera, 0) for number in numbers])


EMPTY = {
    "black": lambda: torch.zeros(2, 3, 160, 80),
    "one_colour": lambda: torch.tensor([200, 30, 90]).view(3, 1, 1).expand(2, 3, 160, 80),
    "gradient": lambda: torch.linspace(0, 255, 160).view(160, 1).expand(2, 3, 160, 80),
    "noise": lambda: torch.randint(256, (2, 3, 160, 80)),
    "dark": lambda: people("east", range(2)) // 6,
    "dark_with_a_lamp": lambda: torch.maximum(
        people("east", range(2)) // 6, F.pad(torch.full((16, 16), 255), (8, 56, 8, 136))
    ),
    "coarse_noise": lambda: read_pictures(torch.randint(256, (2, 32, 16, 3), dtype=torch.uint8).numpy()),
    "a_bar": lambda: F.pad(torch.full((2, 3, 160, 70), 128), (10, 0)),
}


@pytest.mark.parametrize("kind", EMPTY)
def test_a_picture_with_nothing_to_compare_matches_nobody(trained, kind):
    images = EMPTY[kind]().byte()
    assert trained.score(images, torch.cat([images, people("east", range(2))])).max() < 0


def test_an_ordinary_picture_has_full_evidence(trained):
    assert trained.encode(people("west")).evidence.tolist() == [1] * 60


def test_the_kernel_measures_a_picture_as_the_reference_does(cpu_kernel):
    images = torch.cat([pictures(3), *(make().byte() for make in EMPTY.values())])
    torch.testing.assert_close(measures(images, "cpp"), measures(images, "reference"), rtol=0, atol=0.02)


def test_a_pair_has_one_score_in_either_order(trained):
    a, b = people("east", range(4)), people("west", range(5))
    torch.testing.assert_close(trained.score(a, b), trained.score(b, a).T)


def test_a_model_of_six_people_is_modest_and_no_worse_than_a_coin(tmp_path):
    write_people(tmp_path / "six", range(6))
    model = train(open_dataset("folder", tmp_path / "six"), tmp_path / "run", streams="ctm", steps=30, device="cpu")
    scores, same = model.score(people("east"), people("west")), torch.eye(60, dtype=torch.bool)
    assert scores.abs().max() < math.log(3)  # what two validation people can show
    assert (F.softplus(-scores[same]).mean() + F.softplus(scores[~same]).mean()) / 2 < math.log(2)


def test_weights_of_nan_are_an_error(run):
    model = load(run)
    model.score_weights[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        model.score(pictures(1), pictures(1))


@given(count=st.integers(1, 1000))
def test_the_ceiling_keeps_the_order_of_scores(count):
    capped = log_odds(torch.linspace(-30, 30, 200), None, torch.ones(200), torch.eye(3)[0], Calibration(count).ceiling)
    assert (capped.diff() > 0).all()
    assert capped.abs().max() < math.log(count + 1)


def test_the_fit_recovers_known_log_odds_and_shrinks_them_for_few_people():
    true, strangers = 3 * torch.randn(4000) + 6, 3 * torch.randn(40_000)  # so the log-odds are 2x / 3 - 2
    assert fit_log_odds(true, strangers, 4000).tolist() == pytest.approx([2 / 3, -2], abs=0.1)
    scales = [fit_log_odds(true, strangers, count)[0].item() for count in (2, 10, 100)]
    assert 0 < scales[0] < 0.1 < scales[1] < scales[2] < 2 / 3


@pytest.mark.parametrize(("signals", "ratio"), [((1.0, 3.0), 3), ((2.0, 2.0), 1), ((3.0, 1.0), 1 / 3)])
def test_the_mixture_weighs_each_score_by_its_worth_in_any_units(signals, ratio):
    same = torch.eye(500, dtype=torch.bool)
    parts = torch.randn(2, 500, 500) + same * torch.tensor(signals)[:, None, None]
    first, second = fit_mixture(parts * torch.tensor([10.0, 1])[:, None, None], same, ~same).tolist()
    assert abs(np.log(second / (10 * first) / ratio)) < 0.4
