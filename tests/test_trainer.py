"""distributed/train.py on one process."""

import json
import os
import random
import shutil
import signal
import subprocess
import time

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

from llm_foundry.distributed.modeling.weights import iter_initial_weights
from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.shared.training.stream import DataStream

from helpers import (
    BPE,
    ENCODE,
    PACK,
    TRAIN,
    command,
    documents,
    main,
    read_jsonl,
    refused,
    run,
    snapshot,
    start,
    wait_for,
    write,
)
from training_helpers import LLAMA, history, metrics, run_flags, saved, weight_bytes, weights


def summed_loss(model, documents):
    """transformers' own loss, one document at a time: no packing, no padding and no fused operation."""
    tensors = [torch.tensor(document.tolist())[None] for document in documents if len(document) > 1]
    return sum(model(input_ids=ids, labels=ids).loss * (ids.shape[1] - 1) for ids in tensors)


def mean_loss(model, dataset, rows):
    documents = [piece for row in rows for piece in dataset.row(row)]
    return summed_loss(model, documents) / sum(len(document) - 1 for document in documents)


@pytest.fixture(scope="module")
def reference(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    run(TRAIN, **run_flags(prepared, folder, save_steps=10))
    return folder


@pytest.mark.parametrize("tied", [False, True])
def test_twenty_steps_match_a_plain_transformers_loop(prepared, tmp_path, tied):
    run(TRAIN, **run_flags(prepared, tmp_path, LLAMA | {"tie_word_embeddings": tied}, max_grad_norm=0.9))
    model = AutoModelForCausalLM.from_config(config := AutoConfig.from_pretrained(tmp_path / "model"))
    model.load_state_dict(dict(iter_initial_weights(config, 0)), strict=False)
    decayed = {name for name, _ in model.named_parameters() if "proj" in name or "lm_head" in name}
    groups = [
        {"params": [weight], "weight_decay": 0.1 * (name in decayed)} for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    schedule = get_cosine_schedule_with_warmup(optimizer, 4, 20)
    record = json.loads((tmp_path / "checkpoints/step-00000020/trainer.json").read_text())
    stream, dataset = DataStream(**record["streams"][0]), open_dataset(str(prepared / "train"))
    losses, norms = [], []
    for step in range(1, 21):
        loss = mean_loss(model, dataset, [row for _, row in stream.get_rows(step)])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.9).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"largest difference in loss: {max(abs(a - b) for a, b in zip(metrics(tmp_path), losses, strict=True)):.1e}")
    assert metrics(tmp_path) == pytest.approx(losses, abs=1e-4)
    assert metrics(tmp_path, "grad_norm") == pytest.approx(norms, abs=1e-4)
    assert max(norms) > 0.9
    assert losses[-1] < losses[0] - 0.3
    for name, value in weights(tmp_path).items():
        torch.testing.assert_close(value, model.get_parameter(name), atol=1e-4, rtol=0)


def test_the_export_loads_whole_generates_and_gives_the_validation_loss(prepared, reference):
    model, report = AutoModelForCausalLM.from_pretrained(reference / "model", output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(reference / "model")
    assert model.config.vocab_size == len(tokenizer)
    for each in (tokenizer, model.config, model.generation_config):
        assert (each.eos_token_id, each.bos_token_id, each.pad_token_id) == (0, 1, 2)
    assert model.generate(**tokenizer("The", return_tensors="pt"), min_new_tokens=5, max_new_tokens=5).shape[1] > 5
    held_out = open_dataset(str(prepared / "validation"))
    assert metrics(reference, "eval_loss")[-1] == pytest.approx(
        mean_loss(model, held_out, range(len(held_out))).item(), abs=1e-5
    )


def test_metrics_have_each_step_once(reference):
    lines = read_jsonl(reference / "model/metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 21))
    assert all(line.keys() >= {"loss", "learning_rate", "grad_norm", "tokens", "tokens_per_second"} for line in lines)
    assert [line["step"] for line in lines if "eval_loss" in line] == [10, 20]
    assert 0.9 * 20 * 4 * 32 < lines[-1]["tokens"] <= 20 * 4 * 32


@pytest.mark.parametrize(
    "change",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"per_device_train_batch_size": 2, "global_batch_tokens": 128},
        {"gradient_checkpointing": True},
    ],
)
def test_how_a_batch_is_computed_does_not_change_the_run(prepared, reference, tmp_path, change):
    run(TRAIN, **run_flags(prepared, tmp_path, **change))
    for key in ("loss", "grad_norm", "tokens"):
        assert metrics(tmp_path, key) == pytest.approx(metrics(reference, key), rel=1e-5, abs=1e-5)
    assert metrics(tmp_path, "eval_loss")[-1] == pytest.approx(metrics(reference, "eval_loss")[-1], abs=1e-5)


def test_bf16_stays_near_float32_and_the_seed_matters(prepared, reference, tmp_path):
    run(TRAIN, **run_flags(prepared, tmp_path / "bf16", bf16=True))
    assert metrics(reference) != metrics(tmp_path / "bf16") == pytest.approx(metrics(reference), abs=0.01)
    run(TRAIN, **run_flags(prepared, tmp_path / "seed"), seed=1)
    assert metrics(tmp_path / "seed") != pytest.approx(metrics(reference), abs=0.01)


def test_eos_is_learned_when_it_is_also_the_pad_token(prepared, tmp_path):
    """A model whose EOS is masked as padding never learns to stop."""
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok", pad_token="<|endoftext|>")
    tokenizer.save_pretrained(tmp_path / "tok")
    run(
        ENCODE,
        input=write(tmp_path / "a.jsonl", [{"text": "The end."}] * 40),
        output=tmp_path / "tokens",
        tokenizer=tmp_path / "tok",
    )
    run(PACK, input=tmp_path / "tokens", output=tmp_path / "train", seq_len=17)
    run(TRAIN, **run_flags(tmp_path, tmp_path, max_steps=40, learning_rate=1e-2) | {"validation": None})
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model(torch.tensor([tokenizer.encode("The end.")])).logits[0, -1].argmax() == tokenizer.eos_token_id
    assert model.get_input_embeddings().padding_idx is None


def test_kills_and_signals_end_in_the_unbroken_run_bit_for_bit(prepared, tmp_path, full):
    """With dropout, over several epochs, and with a save at every third step so that kills hit saves."""
    settings = {
        "model": LLAMA | {"attention_dropout": 0.1},
        "save_steps": 3,
        "save_total_limit": 2,
        "max_steps": 600 if full else 120,
    }
    run(TRAIN, **run_flags(prepared, tmp_path / "unbroken", **settings))
    flags, rng = run_flags(prepared, tmp_path, **settings), random.Random(0)
    for number in [signal.SIGKILL, signal.SIGUSR1, signal.SIGTERM, *[signal.SIGKILL] * (10 if full else 1)]:
        goal, process = max(saved(tmp_path), default=0) + 5, start(TRAIN, **flags)
        assert wait_for(lambda goal=goal: max(saved(tmp_path), default=0) > goal, process), process.communicate()[0]
        time.sleep(rng.uniform(0, 0.1))
        process.send_signal(number)
        printed = process.communicate()[0]
        if number != signal.SIGKILL:
            assert process.returncode == 0, printed
            assert not (tmp_path / "model/manifest.json").exists()
            assert f"stopped at step {saved(tmp_path)[-1]}" in printed
            assert saved(tmp_path)[-1] > goal
    assert "Continuing from" in run(TRAIN, **flags, resume=True)
    assert history(tmp_path) == history(tmp_path / "unbroken")
    assert weight_bytes(tmp_path) == weight_bytes(tmp_path / "unbroken")
    assert saved(tmp_path) == [settings["max_steps"] - 3, settings["max_steps"]]


def test_a_finished_run_does_nothing_and_can_be_extended(prepared, reference, tmp_path):
    folder = shutil.copytree(reference, tmp_path / "moved")
    assert "already finished" in run(TRAIN, **run_flags(prepared, folder, save_steps=10))
    printed = run(
        TRAIN,
        **run_flags(prepared, folder, save_steps=10),
        set=["training.max_steps=25", "training.learning_rate=1e-4"],
    )
    assert "training.max_steps: 20 -> 25" in printed
    assert "training.learning_rate: 0.003 -> 0.0001" in printed
    assert metrics(folder, "step") == list(range(1, 26))
    assert max(metrics(folder, "learning_rate")[20:]) < 1e-4
    assert weight_bytes(folder) != weight_bytes(reference)


def test_another_model_is_refused_and_overwrite_never_removes_checkpoints(prepared, reference, tmp_path):
    folder = shutil.copytree(reference, tmp_path / "copy")
    flags = run_flags(prepared, folder, save_steps=10)
    before = snapshot(folder)
    assert "hidden_size: 32 -> 64" in refused(TRAIN, **flags, set="model.hidden_size=64", overwrite=True)
    assert "past the run's last step" in refused(TRAIN, **flags, set="training.max_steps=5", overwrite=True)
    assert "--overwrite" in refused(TRAIN, **flags | {"checkpoint": tmp_path / "new"}, seed=5)

    other = tmp_path / "other"
    run(BPE, input=write(other / "a.jsonl", documents(30)), output=other / "tok", vocab_size=400)
    assert "encoded with another tokenizer" in refused(TRAIN, **flags | {"tokenizer": other / "tok"})
    run(ENCODE, input=other / "a.jsonl", output=other / "tokens", tokenizer=other / "tok")
    run(PACK, input=other / "tokens", output=other / "train", seq_len=32)
    changed = {"tokenizer": other / "tok", "datasets": other / "train", "validation": None}
    assert "belongs to another tokenizer" in refused(TRAIN, **flags | changed)
    assert snapshot(folder) == before

    inside = flags | {"checkpoint": folder / "model/checkpoints", "overwrite": True, "seed": 5}
    run(TRAIN, **inside)
    run(TRAIN, **inside | {"checkpoint": tmp_path / "new", "seed": 6})
    assert saved(folder) == saved(folder / "model") == [10, 20]


def test_training_can_start_from_a_pretrained_model(prepared, reference, tmp_path):
    base = shutil.copytree(reference / "model", tmp_path / "base")
    (base / "generation_config.json").write_text(settings := '{"eos_token_id": [1, 6], "temperature": 0.6}')
    flags = run_flags(prepared, tmp_path, {"name_or_path": str(base)}, max_steps=1) | {"tokenizer": None}
    run(TRAIN, **flags)  # the first step of a warmup has a rate of 0
    assert weight_bytes(tmp_path) == weight_bytes(reference)
    assert (tmp_path / "model/tokenizer.json").exists()
    assert json.loads((tmp_path / "model/generation_config.json").read_text()) == json.loads(settings)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("training.learning_rat=1", "Did you mean 'learning_rate'?"),
        ("model.hiden_size=64", "Did you mean 'hidden_size'?"),
        ("trainig.max_steps=1", "Did you mean 'training'?"),
        ("model.model_type=lama", "Did you mean 'llama'?"),
        ("training.lr_scheduler_type=cosin", "Did you mean 'cosine'?"),
        ("training.max_steps=many", "must be a whole number"),
        ("training.save_steps=0", "must be above 0"),
        ("training.global_batch_tokens=100", "must be a multiple of"),
        ("model.hidden_size=30", "not a multiple of the number of attention heads"),
        ("model.num_key_value_heads=3", "cannot run"),
        ("model.vocab_size=100", "the tokenizer has 400"),
        ("model.max_position_embeddings=16", "The rows have 32 tokens"),
        ("max_steps=3", "section.key=value"),
    ],
)
def test_a_wrong_setting_is_named(prepared, tmp_path, assignment, message):
    assert message in refused(TRAIN, **run_flags(prepared, tmp_path), set=assignment)
    assert not saved(tmp_path)


def test_a_mistake_on_a_restart_keeps_the_log_and_the_metrics(prepared, tmp_path):
    run(TRAIN, **run_flags(prepared, tmp_path, max_minutes=1e-6))
    flags = run_flags(prepared, tmp_path, torch_compile=True, torch_compile_backend="inducter")
    assert "Did you mean 'inductor'?" in refused(TRAIN, **flags)
    assert "step-00000001 in" in (tmp_path / "model/logs/stage.log").read_text()
    assert (tmp_path / "model/metrics.jsonl").exists()


def test_unpacked_data_is_refused(prepared, tmp_path):
    assert "Run pack.py" in refused(TRAIN, **run_flags(prepared, tmp_path) | {"datasets": prepared / "tokens"})


def test_the_core_runs_without_the_other_libraries(prepared, tmp_path):
    absent = ["datatrove", "datasets", "accelerate", "orjson", "spacy", "scipy", "pandas", "xxhash", "psutil", "loguru"]
    absent += ["wandb", "trackio", "codecarbon"]
    write(tmp_path / "sitecustomize.py", f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n".encode())
    words = command(TRAIN, **run_flags(prepared, tmp_path, max_steps=2))
    result = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert metrics(tmp_path, "step") == [1, 2]


if __name__ == "__main__":
    main(__file__)
