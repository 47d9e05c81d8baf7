"""Shortening a run that would overfit its text."""

import json
import tomllib
from dataclasses import replace

import pytest

from llm_foundry.distributed.dataloader.mixture import open_row_datasets
from llm_foundry.distributed.planner.epoch_limit import limit_epochs
from llm_foundry.distributed.run_config import resolve_config
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.pipeline.recipe import read_recipe
from llm_foundry.tools.pipeline.scripts import Script

from helpers import ROOT, main, manifest, run


def limit(prepared, config, *settings):
    words = ["--config", config, "--datasets", prepared / "train", "--checkpoint", "unused", "--output", "unused/model"]
    words += ["--set", "training.seed=0", *settings]
    given = resolve_config(Script("distributed/train.py").parser().parse(list(map(str, words))))
    return given.training, limit_epochs(given, open_row_datasets([str(prepared / "train")]), 1).training


def test_a_long_run_ends_where_plan_pys_does_and_that_one_is_left_alone(prepared, tmp_path):
    flags = {"datasets": prepared / "train", "gpu_hours": 1, "card": "A100", "gpus": 1, "output": tmp_path / "run.toml"}
    config, batch = ROOT / "distributed/configs/tiny.toml", "training.global_batch_tokens=128"
    printed = run("distributed/plan", config=config, set=batch, json=True, **flags)
    assert "More would overfit" in json.loads(printed[printed.index("{") :])["reasons"]["Epochs"]
    steps = tomllib.loads(flags["output"].read_text())["training"]["max_steps"]
    given, limited = limit(prepared, flags["output"])
    assert limited == given

    long = [f"training.max_steps={100 * steps}", f"training.warmup_steps={steps}", "training.decay_steps=1000"]
    given, limited = limit(prepared, flags["output"], *long)
    assert limited.max_steps == pytest.approx(steps, abs=1)
    assert limited.decay_steps == pytest.approx(10, abs=1)
    assert limited == replace(
        given, max_steps=limited.max_steps, warmup_steps=limited.max_steps // 10, decay_steps=limited.decay_steps
    )


def test_the_new_language_recipe_trains_on_little_text_for_few_steps(prepared, tmp_path):
    small = ["training.global_batch_tokens=512", "training.use_cpu=true", "model.hidden_size=32"]
    given = {"language": "de", "config": str(ROOT / "distributed/configs/tiny.toml"), "set": small}
    steps = read_recipe(ROOT / "tools/recipes/new-language.toml", tmp_path, given)
    (trainer,) = [step for step in steps if step.name == "base"]
    for name, own in {"tokenizer": "tok", "packed/train": "train", "packed/validation": "validation"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(prepared / own)
    assert "20,000 steps would overfit" in run("distributed/train", *trainer.argv)
    trained = manifest(tmp_path / "base")
    assert 1 <= trained["mixture"][0]["epochs"] < 4
    assert trained["settings"]["training"]["warmup_steps"] <= trained["counts"]["steps"] / 10


def test_a_length_that_would_depend_on_the_ranks_is_refused(prepared):
    with pytest.raises(UserError, match=r"Take at most \d+, or set training.global_batch_tokens"):
        limit(prepared, ROOT / "distributed/configs/tiny.toml", "training.max_steps=100000")


if __name__ == "__main__":
    main(__file__)
