"""The scaling law for repeated data, and the file that holds a fit of it."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest

from llm_foundry.shared.training.scaling_law import LADDER_FORMAT, PUBLISHED_LAW, read_ladder
from llm_foundry.shared.utils.errors import UserError

LADDER = LADDER_FORMAT | {"law": asdict(PUBLISHED_LAW), "rungs": []}


def test_the_published_law_gives_its_authors_two_examples():
    losses = PUBLISHED_LAW.predict_loss([6.34e9, 8.67e9], [242e9, 178e9], 25e9)
    assert losses == pytest.approx([2.225644, 2.226963], abs=2e-6)


def test_fresh_tokens_and_a_small_model_follow_the_plain_law():
    law = replace(PUBLISHED_LAW, alpha=0.4, beta=0.3)
    assert law.predict_loss(1e6, 1e10, 1e12) == pytest.approx(law.E + law.A / 1e6**0.4 + law.B / 1e10**0.3)


@pytest.mark.parametrize("gamma", [1, 0.5])
def test_the_optimal_size_has_the_lowest_loss_at_its_compute(gamma):
    law = replace(PUBLISHED_LAW, alpha=0.4, beta=0.3, gamma=gamma)
    shifts = np.array([0.9, 1, 1.1])
    assert law.predict_loss(law.get_optimal_parameters(1e10) * shifts, 1e10 / shifts, np.inf).argmin() == 1


def test_a_law_is_read_from_the_file_or_its_folder(tmp_path):
    (tmp_path / "ladder.json").write_text(json.dumps(LADDER))
    assert read_ladder(tmp_path)[0] == read_ladder(tmp_path / "ladder.json")[0] == PUBLISHED_LAW


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "is no ladder"),
        ({"version": 2}, "newer"),
        ({"law": {"E": 1}}, "'A' is missing"),
        ({"law": LADDER["law"] | {"beta": 0}}, "beta must be above 0"),
        ({"law": LADDER["law"] | {"A": float("nan")}}, "A must be a number"),
    ],
)
def test_a_bad_ladder_is_refused(tmp_path, change, message):
    (tmp_path / "ladder.json").write_text(json.dumps(LADDER | change))
    with pytest.raises(UserError, match=message):
        read_ladder(tmp_path)
