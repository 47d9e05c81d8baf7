"""RoBERTa and Phi-3, through the flags that their users know, and models from the Hub."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, pipeline

from llm_foundry.distributed.dataloader.masking import MlmMasker
from llm_foundry.shared.tokens.dataset import open_dataset

from helpers import ENCODE, ROOT, TRAIN, documents, main, manifest, refused, run, write
from training_helpers import metrics, run_flags

ROBERTA = "FacebookAI/roberta-base"
TWO_SECTIONS = b"""
[model]
hidden_size = 32
intermediate_size = 64
num_hidden_layers = 1
num_attention_heads = 2
max_position_embeddings = 66

[training]
per_device_train_batch_size = 8
max_steps = -1
num_train_epochs = 2
learning_rate = 1e-2
logging_steps = 1
use_cpu = true
"""


def from_hub(name):
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")


def prepare(tmp_path, tokenizer, max_length):
    source = write(tmp_path / "texts.jsonl", documents(20, sentences=4))
    output = tmp_path / f"windows-{max_length}"
    run(
        ENCODE,
        dataset_with_range=f"{source}:0-50",
        tokenizer=tokenizer,
        output_dir=output,
        max_length=max_length,
        stride=8,
    )
    assert manifest(output)["counts"]["read"] == 10
    config = write(tmp_path / "config.toml", TWO_SECTIONS)
    return {
        "config": config,
        "tokenizer": tokenizer,
        "datasets": output,
        "checkpoint": tmp_path / "checkpoints",
        "output": tmp_path / "model",
        "seed": 1,
    }


def test_the_two_roberta_commands_end_in_a_fill_mask_model(tmp_path):
    tokenizer = from_hub(ROBERTA)
    assert "positions for 64 (they start after the pad id, 1)" in refused(TRAIN, **prepare(tmp_path, ROBERTA, 65))
    flags = prepare(tmp_path, ROBERTA, 64)
    assert "fused loss" not in run(TRAIN, **flags, validation=flags["datasets"], masking_prob=0.3)
    dataset = open_dataset(str(flags["datasets"]))
    assert len(metrics(tmp_path)) == -(-2 * len(dataset) // 8)
    assert metrics(tmp_path)[-1] < metrics(tmp_path)[0] - 0.5
    assert len(pipeline("fill-mask", model=str(tmp_path / "model"))("The <mask> of it.")) == 5

    # The loss of transformers' own model, on unpadded rows with the same masks.
    model, masking = (
        AutoModelForMaskedLM.from_pretrained(tmp_path / "model"),
        MlmMasker.from_tokenizer(tokenizer, 0.3, 1),
    )
    total = count = 0
    for index, (row,) in enumerate(dataset.rows()):
        assert (row[0], row[-1]) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
        inputs, labels = (torch.from_numpy(array)[None] for array in masking(row.astype(np.int64), 0, 0, index))
        if targets := int((labels != -100).sum()):
            total, count = total + model(inputs, labels=labels).loss.item() * targets, count + targets
    assert metrics(tmp_path, "eval_loss")[-1] == pytest.approx(total / count, abs=1e-4)


def test_the_same_config_trains_phi3_with_its_flag(prepared, tmp_path):
    run(TRAIN, **prepare(tmp_path, prepared / "tok", 64), is_phi3=True)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.model_type == "phi3"
    assert metrics(tmp_path)[-1] < metrics(tmp_path)[0] - 0.5


def test_the_shipped_small_phi3_trains(prepared, tmp_path):
    flags = run_flags(prepared, tmp_path) | {"config": ROOT / "distributed/configs/phi3-small.toml"}
    run(TRAIN, **flags, is_phi3=True, set=["training.warmup_steps=2", "training.logging_steps=1"])
    assert metrics(tmp_path)[-1] < metrics(tmp_path)[0] - 0.5


def test_masks_spare_special_tokens_and_follow_the_rates(prepared):
    """The ids 0 to 6 are special."""
    masking = MlmMasker.from_tokenizer(AutoTokenizer.from_pretrained(prepared / "tok"), 0.15, 0)
    ids = np.arange(400_000) % 400
    inputs, targets = masking(ids, 1, 0, 0)
    chosen = targets != -100
    assert not chosen[ids < 7].any()
    assert (inputs[~chosen] == ids[~chosen]).all()
    assert (targets[chosen] == ids[chosen]).all()
    assert set(inputs[chosen]) == {masking.mask_id, *range(7, 400)}
    assert chosen[ids >= 7].mean() == pytest.approx(0.15, abs=0.003)
    assert (inputs[chosen] == masking.mask_id).mean() == pytest.approx(0.8, abs=0.01)
    assert (inputs[chosen] == ids[chosen]).mean() == pytest.approx(0.1, abs=0.01)
    assert (masking(ids, 1, 0, 0)[0] == inputs).all()
    assert (masking(ids, 2, 0, 0)[0] != inputs).any()


def test_a_batch_of_one_word_has_a_finite_loss(prepared, tmp_path):
    run(
        ENCODE,
        input=write(tmp_path / "a.jsonl", [{"text": "a"}]),
        output=tmp_path / "word",
        tokenizer=prepared / "tok",
        max_length=8,
    )
    model = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    flags = run_flags(prepared, tmp_path, model, per_device_train_batch_size=1)
    assert "is packed" in refused(TRAIN, **flags)
    run(TRAIN, **flags | {"datasets": tmp_path / "word", "validation": tmp_path / "word"})
    assert 0 == min(metrics(tmp_path)) < max(metrics(tmp_path)) < 10
    assert metrics(tmp_path, "skipped_steps")[-1] == 0


def test_a_hub_name_in_dataset_with_range_is_a_data_set(tmp_path, monkeypatch):
    from llm_foundry.data.tokenization.encode import path_or_hub_name

    monkeypatch.chdir(tmp_path)
    (tmp_path / "local").mkdir()
    assert path_or_hub_name("org/set:0-50") == "hf://datasets/org/set:0-50"
    assert path_or_hub_name("local/misspelt:0-50") == "local/misspelt:0-50"


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.full)]
)
def test_training_continues_from_a_hub_model(prepared, tmp_path, name):
    from_hub(name)
    text = "The cat sat on the mat, and the dog slept by the door."
    run(
        ENCODE,
        input=write(tmp_path / "a.jsonl", [{"text": text}]),
        output=tmp_path / "rows",
        tokenizer=name,
        max_length=32,
    )
    flags = run_flags(prepared, tmp_path, {"name_or_path": name}, max_steps=1, per_device_train_batch_size=1)
    printed = run(TRAIN, **flags | {"tokenizer": None, "datasets": tmp_path / "rows", "validation": tmp_path / "rows"})
    assert printed.count("WARNING") == printed.count("WARNING training.warmup_steps")
    ids = torch.tensor(open_dataset(str(tmp_path / "rows")).row(0)[0].tolist())[None]
    expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids, labels=ids).loss.item()
    assert metrics(tmp_path, "eval_loss") == pytest.approx([expected] * 2, abs=1e-4)  # the first step's rate is 0


if __name__ == "__main__":
    main(__file__)
