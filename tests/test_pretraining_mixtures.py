"""Replay in pretraining: text and chats by share, from the command line or a recipe, with a score for each set."""

import json
from unittest.mock import patch

import pytest

from llm_foundry.distributed.dataloader.batches import PretrainingDataLoader
from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.tools.pipeline.recipe import read_recipe

from alignment_helpers import chats
from helpers import ENCODE, PACK, TRAIN, manifest, refused, run, write
from training_helpers import metrics, run_flags

TEMPLATE = b"{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += b"{% if add_generation_prompt %}assistant:\n{% endif %}"


def test_text_and_chats_mix_by_share_and_each_set_is_scored_before_and_after(prepared, base_model, tmp_path):
    given = {
        "input": write(tmp_path / "chats.jsonl", chats(40)),
        "chat_template": write(tmp_path / "t.jinja", TEMPLATE),
    }
    run(ENCODE, **given, tokenizer=prepared / "tok", output=tmp_path / "tokens")
    run(PACK, input=tmp_path / "tokens", output=tmp_path / "chats", seq_len=64)
    folders = [prepared / "train", prepared / "validation", tmp_path / "chats"]
    flags = run_flags(
        prepared, tmp_path, {"name_or_path": str(base_model)}, max_steps=10, per_device_train_batch_size=16
    )
    flags |= {"datasets": folders, "validation": folders[1:]}
    assert "--weights has 2 value(s), and --datasets has 3" in refused(TRAIN, **flags, weights=[1, 2])
    batches, get_batch = {}, PretrainingDataLoader.get_batch

    def watched(loader, step):
        batches[step] = loader.stream.get_rows(step), get_batch(loader, step)
        return batches[step][1]

    with patch.object(PretrainingDataLoader, "get_batch", watched):
        printed = run(TRAIN, **flags, weights=[7, "shared", 3])
    datasets, tokens = [open_dataset(str(folder)) for folder in folders], [0, 0, 0]
    for rows, batch in batches.values():
        arrays = [datasets[source].arrays(row) for source, row in rows]
        assert batch.targets == sum((each["labels"][1:] != -100).sum() for each in arrays)
        for (source, _), each in zip(rows, arrays, strict=True):
            tokens[source] += len(each["input_ids"])
            assert source < 2 or (each["labels"] == -100).mean() > 0.4  # the prompts
    sizes = [len(each) * each.tokens_per_row for each in datasets[:2]]
    expected = [*(0.7 * size / sum(sizes) for size in sizes), 0.3]
    assert [count / sum(tokens) for count in tokens] == pytest.approx(expected, abs=0.03)

    run("tools/summarize_run", input=tmp_path / "model", output=tmp_path / "summary")
    (summary,) = json.loads((tmp_path / "summary/summary.json").read_text())["runs"]
    scores = {entry["name"]: entry for entry in manifest(tmp_path / "model")["validation"]}
    assert list(scores) == ["validation", "chats"]
    for name, entry in scores.items():
        first, last = metrics(tmp_path, f"eval_loss/{name}")
        assert (entry["first"]["loss"], entry["last"]["loss"]) == (first, last)
        assert (summary[f"initial_eval_loss/{name}"], summary[f"last_eval_loss/{name}"]) == (first, last)
        assert f"{name}, step 0 -> 10: loss {first:.4f} -> {last:.4f}, bits per byte" in printed
    assert scores["chats"]["last"]["loss"] < scores["chats"]["first"]["loss"]


RECIPE = b"""
[variables]
replay = ""

[steps.old]
script = "data/tokenization/pack.py"
flags = { input = "${replay}", seq_len = 32 }
only_if = "${replay}"

[steps.model]
script = "distributed/train.py"

[steps.model.flags]
set = "model.model_type=llama"
checkpoint = "checkpoints"
datasets = ["new", "${old}", "chats"]
weights = [8, 1.5, 0.5]
validation = ["held-out", "${old}"]
"""


@pytest.mark.parametrize("weights", [[], [3, 1]])
def test_the_first_data_sets_epochs_set_the_runs_length(prepared, tmp_path, weights):
    flags = run_flags(prepared, tmp_path, max_steps=-1, per_device_train_batch_size=2)
    flags |= {"datasets": [prepared / "validation", prepared / "train"][: len(weights) or 1], "epochs": 2}
    run(TRAIN, **flags, **({"weights": weights} if weights else {}))
    first = open_dataset(str(prepared / "validation"))
    expected = 2 * len(first) * first.tokens_per_row / (0.75 if weights else 1)
    assert manifest(tmp_path / "model")["counts"]["tokens"] == pytest.approx(expected, abs=2 * 32)


def test_a_skipped_step_takes_its_weight_and_its_validation_set_with_it(tmp_path):
    recipe, old = write(tmp_path / "recipe.toml", RECIPE), tmp_path / "old"
    (step,) = read_recipe(recipe, tmp_path, {})
    assert "--datasets new chats --weights 8 0.5 --validation held-out --output" in " ".join(step.argv)
    _, step = read_recipe(recipe, tmp_path, {"replay": "tokens"})
    assert f"--datasets new {old} chats --weights 8 1.5 0.5 --validation held-out {old}" in " ".join(step.argv)
    assert step.after == {"old"}
