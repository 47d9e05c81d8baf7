"""Resuming, saving, branching, mixing and going back, on one process."""

import errno
import json
import math
import shutil
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_foundry.distributed.checkpointing.loader import find_checkpoint, find_newest
from llm_foundry.distributed.checkpointing.saver import CheckpointSaver
from llm_foundry.distributed.modeling.architecture import build_model_config
from llm_foundry.distributed.training.loop import Pretrainer, get_training_tensors
from llm_foundry.distributed.training.muon import orthogonalise
from llm_foundry.distributed.training.optimizer import get_hidden_matrix_names
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.shared.utils.config import read_config
from llm_foundry.shared.utils.errors import UserError

from helpers import ENCODE, PACK, ROOT, TRAIN, call, main, read_jsonl, refused, run, snapshot, write
from training_helpers import LLAMA, history, metrics, packed, run_flags, saved, weight_bytes

REWIND, SHOW, VALIDATE = (f"distributed/{name}" for name in ("rewind", "show_batch", "validate"))


def test_stops_in_warmup_at_an_epochs_end_and_in_decay_change_nothing(prepared, tmp_path, watch):
    """An epoch is 5 steps."""
    rows = len(open_dataset(str(prepared / "train")))
    data = {"datasets": f"{prepared}/train:0-{2000 / rows}"}
    settings = {
        "optim": "muon",
        "max_steps": None,
        "num_train_epochs": 3,
        "lr_scheduler_type": "warmup_stable_decay",
        "decay_ratio": 0.3,
    }
    run(TRAIN, **run_flags(prepared, tmp_path / "unbroken", **settings) | data)
    expected, watch.rows, watch.stop_at = watch.rows, {}, (2, 5, 7, 13)
    for _ in range(5):
        run(TRAIN, **run_flags(prepared, tmp_path, **settings) | data)
    assert saved(tmp_path) == [2, 5, 7, 13, 15]
    assert watch.rows == expected
    assert history(tmp_path) == history(tmp_path / "unbroken")
    assert metrics(tmp_path, "phase") == ["warmup"] * 4 + ["stable"] * 7 + ["decay"] * 4
    assert weight_bytes(tmp_path) == weight_bytes(tmp_path / "unbroken")


def test_optimizer_state_is_restored_exactly_and_its_absence_is_an_error(prepared, tmp_path, watch):
    """A distributed load fills only the keys that a fresh optimizer already has."""
    run(TRAIN, **run_flags(prepared, tmp_path, optim="muon", max_steps=3))
    live = get_training_tensors(watch.trainer.objective, watch.trainer.optimizer)
    loaded = {name: torch.zeros_like(value) for name, value in live.items()}
    find_newest(tmp_path / "checkpoints").load(loaded)
    assert {name.rsplit(".")[-1] for name in live} == {"momentum", "exp_avg", "exp_avg_sq", "step"}
    assert all(value.any() and torch.equal(value, live[name]) for name, value in loaded.items())
    assert "training.optim" in refused(TRAIN, **run_flags(prepared, tmp_path, optim="adamw"))
    with pytest.raises(UserError, match="Missing key"):
        find_newest(tmp_path / "checkpoints").load({"optimizer.lm_head.weight.momentum": torch.zeros(400, 32)})


def test_muon_takes_the_hidden_matrices_and_adamw_all_the_rest(prepared, tmp_path, watch):
    run(TRAIN, **run_flags(prepared, tmp_path, optim="muon", max_steps=1))
    state, model = watch.trainer.optimizer.state(), watch.trainer.wrapped.model
    for name, _ in model.named_parameters():
        assert (f"{name}.momentum" in state, f"{name}.exp_avg" in state) == ("_proj" in name, "_proj" not in name)
    encoder = build_empty_model(build_model_config({"model_type": "roberta", "num_hidden_layers": 1}, 100, None))
    assert len(get_hidden_matrix_names(encoder)) == 6


def test_muon_matches_that_of_torch():
    from llm_foundry.distributed.training.muon import Muon
    from llm_foundry.distributed.training.parallelize import ParallelLayout
    from llm_foundry.distributed.training_config import ParallelConfig
    from llm_foundry.shared.training.world import World

    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((24, 8), (8, 24))]
    ours, theirs = ([torch.nn.Parameter(weight.clone()) for weight in start] for _ in range(2))
    muon = Muon(dict(enumerate(ours)), 0.1, ParallelLayout(ParallelConfig(), World(torch.device("cpu"))))
    reference = torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1, momentum=0.95)
    for step in range(301, 306):
        for one, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(one)
            one.grad = other.grad.clone()
        muon.step(step, 0.02, torch.tensor(1.0), torch.tensor(True))
        reference.step()
    for before, one, other in zip(start, ours, theirs, strict=True):
        assert (one - other).norm() < 0.03 * (other - before).norm()  # torch orthogonalises in bfloat16
    experts = torch.randn(3, 8, 4)
    torch.testing.assert_close(orthogonalise(experts)[1], orthogonalise(experts[1]))


def test_a_failed_save_leaves_the_last_checkpoint_and_numbers_sort_as_numbers(prepared, tmp_path, monkeypatch):
    flags, publish = run_flags(prepared, tmp_path, save_steps=4, save_total_limit=1), CheckpointSaver._commit

    def full_disk(saver, folder, record):
        if record["progress"]["step"] == 8:
            raise OSError(errno.ENOSPC, "No space left on device")
        publish(saver, folder, record)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointSaver, "_commit", full_disk)
        code, printed = call(TRAIN, **flags)
    assert (code, saved(tmp_path)) == (1, [4])
    assert "No space left" in printed
    assert "step-00000004" in run(TRAIN, **flags)
    for name in ("step-900", "step-1000"):
        shutil.copytree(tmp_path / "checkpoints/step-00000020", tmp_path / "others" / name)
    (tmp_path / "others/step-1100/state").mkdir(parents=True)
    assert find_newest(tmp_path / "others").folder.name == "step-1000"


def test_training_goes_on_during_a_save_which_still_holds_its_own_step(prepared, tmp_path, watch, monkeypatch):
    from torch.distributed.checkpoint import FileSystemWriter

    run(TRAIN, **run_flags(prepared, tmp_path / "short", max_steps=5, lr_scheduler_type="constant"))
    write_data, ahead, step = FileSystemWriter.write_data, threading.Event(), Pretrainer.train_step

    def slow(*arguments):
        assert ahead.wait(60)
        return write_data(*arguments)

    def stepping(trainer, number, *rest):
        if number == 9:
            ahead.set()
        return step(trainer, number, *rest)

    monkeypatch.setattr(FileSystemWriter, "write_data", slow)
    monkeypatch.setattr(Pretrainer, "train_step", stepping)
    run(TRAIN, **run_flags(prepared, tmp_path, max_steps=10, save_steps=5, lr_scheduler_type="constant"))
    run("distributed/export", checkpoint=tmp_path / "checkpoints", step=5, output=tmp_path / "five/model")
    assert weight_bytes(tmp_path / "five") == weight_bytes(tmp_path / "short")


@pytest.mark.parametrize("tied", [False, True])
def test_exports_and_milestones_give_the_trainers_logits(prepared, tmp_path, watch, tied):
    model = LLAMA | {"rope_theta": 77.0, "tie_word_embeddings": tied}
    run(
        TRAIN, **run_flags(prepared, tmp_path, model, max_steps=12, save_steps=1, save_total_limit=2, milestone_steps=4)
    )
    assert saved(tmp_path) == [4, 8, 11, 12]
    ids = torch.arange(32)[None]
    for folder in ("model", "checkpoints/step-00000012"):
        exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(report.values())
        assert exported.config.rope_parameters["rope_theta"] == 77
        assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == tied
        watch.trainer.objective.patches.redo()  # the run has put back the stock code
        assert torch.equal(exported(ids).logits, watch.trainer.objective.compute_logits(packed(ids[0])))
        assert len(AutoTokenizer.from_pretrained(tmp_path / folder)) == 400


def test_the_time_limit_saves_and_stops(prepared, tmp_path):
    assert "stopped at step 1 for the time limit" in run(TRAIN, **run_flags(prepared, tmp_path, max_minutes=1e-6))
    assert "unfinished" in refused(VALIDATE, model=tmp_path / "model", datasets=prepared / "validation")
    assert "Changed since" not in run(TRAIN, **run_flags(prepared, tmp_path, max_minutes=600))
    assert metrics(tmp_path, "step") == list(range(1, 21))


def test_a_cooldown_branches_from_a_checkpoint_and_leaves_its_origin_alone(prepared, tmp_path):
    run(TRAIN, **run_flags(prepared, tmp_path / "trunk", lr_scheduler_type="constant", save_steps=10))
    before = snapshot(tmp_path / "trunk")
    cooldown = {"lr_scheduler_type": "warmup_stable_decay", "max_steps": 16, "decay_steps": 6, "save_steps": 10}
    origin = tmp_path / "trunk/checkpoints/step-00000010"
    run(TRAIN, **run_flags(prepared, tmp_path / "branch", **cooldown), branch_from=origin)
    run(TRAIN, **run_flags(prepared, tmp_path / "planned", **cooldown))
    assert history(tmp_path / "branch") == history(tmp_path / "planned")
    assert weight_bytes(tmp_path / "branch") == weight_bytes(tmp_path / "planned")
    assert snapshot(tmp_path / "trunk") == before
    assert "no branch" in refused(TRAIN, **run_flags(prepared, tmp_path / "planned", **cooldown), branch_from=origin)
    shutil.rmtree(tmp_path / "trunk")
    assert "already finished" in run(TRAIN, **run_flags(prepared, tmp_path / "branch", **cooldown), branch_from=origin)


def shown(folder, step, **flags):
    return [json.loads(line) for line in run(SHOW, checkpoint=folder / "checkpoints", step=step, **flags).splitlines()]


def test_after_a_spike_a_step_is_shown_and_its_batches_stay_skipped(prepared, tmp_path, watch):
    flags = run_flags(prepared, tmp_path, save_steps=5)
    run(TRAIN, **flags)
    first, losses = dict(watch.rows), metrics(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    texts = [line["text"].replace(tokenizer.eos_token, "") for line in shown(tmp_path, 12)]
    assert "".join(texts) == "".join(tokenizer.decode(row, skip_special_tokens=True) for row in first[12])

    assert "It has: 5, 10, 15, 20" in refused(REWIND, checkpoint=flags["checkpoint"], to_step=7)
    assert "already trained" in refused(REWIND, checkpoint=flags["checkpoint"], to_step=10, skip="9-12")
    run(REWIND, checkpoint=flags["checkpoint"], to_step=10, skip="12-14")
    assert saved(tmp_path) == [5, 10]
    assert len(list((tmp_path / "checkpoints/abandoned-1").iterdir())) == 2
    watch.stop_at = (11, 13)
    for _ in range(3):
        run(TRAIN, **flags)
    assert [watch.rows[step] for step in range(11, 18)] == [first[step] for step in (11, *range(15, 21))]
    assert metrics(tmp_path, "step") == list(range(1, 21))
    assert metrics(tmp_path)[:11] == losses[:11]

    watch.stop_at = ()
    run(REWIND, checkpoint=flags["checkpoint"], to_step=5, skip="7")  # the later skip stays
    run(TRAIN, **flags)
    assert [watch.rows[step] for step in range(6, 14)] == [first[step] for step in (6, 8, 9, 10, 11, 15, 16, 17)]


def test_a_skip_outlasts_another_batch_size_and_a_plain_rewind_trains_again(prepared, tmp_path, watch):
    flags = run_flags(prepared, tmp_path, max_steps=8, save_steps=2)
    run(TRAIN, **flags)
    first, watch.rows = watch.rows, {}
    run(REWIND, checkpoint=flags["checkpoint"], to_step=6)
    run(TRAIN, **flags)
    assert watch.rows == {step: first[step] for step in (7, 8)}
    run(REWIND, checkpoint=flags["checkpoint"], to_step=2, skip="5")
    run(TRAIN, **flags, set="training.gradient_accumulation_steps=2")
    assert watch.rows[3] + watch.rows[4] == first[3] + first[4] + first[6] + first[7]


def test_a_step_is_saved_before_its_validation_which_a_restart_makes_up_for(prepared, tmp_path, monkeypatch, watch):
    from llm_foundry.distributed.training.validation import Validator

    run(TRAIN, **run_flags(prepared, tmp_path / "unbroken", save_steps=5))
    flags = run_flags(prepared, tmp_path, save_steps=5)
    with monkeypatch.context() as patch:
        patch.setattr(Validator, "__call__", lambda *_: {"eval_loss": math.nan})
        code, printed = call(TRAIN, **flags)
    assert (code, saved(tmp_path)) == (1, [5])
    assert "validation loss of step 5 is not finite" in printed
    watch.stop_at = (10,)
    assert "step 10: validation" not in run(TRAIN, **flags)
    run(TRAIN, **flags)
    assert history(tmp_path) == history(tmp_path / "unbroken")


@pytest.fixture
def sources(prepared, tmp_path):
    """Two sources whose rows differ in fill: 32 tokens and 8."""
    run(PACK, input=prepared / "split/validation", output=tmp_path / "short", seq_len=8, strategy="concat")
    return str(prepared / "train"), str(tmp_path / "short")


def mixed(prepared, folder, listed, **training):
    return run_flags(prepared, folder, sections={"data": {"sources": listed}}, **training) | {"datasets": None}


def test_weights_are_shares_of_tokens_as_the_dry_run_says(prepared, tmp_path, sources):
    flags = mixed(
        prepared, tmp_path, [{"path": sources[0], "weight": 3}, {"path": sources[1], "weight": 1}], max_steps=35
    )
    printed = run(TRAIN, **flags, dry_run=True)
    assert not (tmp_path / "checkpoints").exists()
    run(TRAIN, **flags | {"validation": [prepared / "validation", sources[1]]})
    stream, datasets = find_checkpoint(flags["checkpoint"]).streams[0], [open_dataset(path) for path in sources]
    pairs = [pair for step in range(1, 36) for pair in stream.get_rows(step)]
    rows = [row for source, row in pairs if source == 1]
    tokens = sum(len(piece) for row in rows for piece in datasets[1].row(row))
    assert tokens / metrics(tmp_path, "tokens")[-1] == pytest.approx(0.25, abs=0.01)
    assert f"(25.0%), {len(rows) / len(datasets[1]):.2f} epochs" in printed.replace("24.9", "25.0").replace(
        "25.1", "25.0"
    )
    last = read_jsonl(tmp_path / "model/metrics.jsonl")[-1]
    assert (
        min(last["eval_loss/short"], last["eval_loss/validation"])
        < last["eval_loss"]
        < max(last["eval_loss/short"], last["eval_loss/validation"])
    )


def test_epochs_set_the_length_of_a_run_or_their_part_of_it(prepared, tmp_path, sources):
    both = [{"path": sources[0], "epochs": 2}, {"path": sources[1], "epochs": 3}]
    one_row = {"per_device_train_batch_size": 1}
    lines = run(TRAIN, **mixed(prepared, tmp_path, both, max_steps=None, **one_row), dry_run=True).splitlines()
    assert [line.split(", ")[-1] for line in lines[:2]] == ["2.00 epochs", "3.00 epochs"]
    rest = [{"path": sources[0], "weight": 1}, both[1]]
    assert "3.00 epochs" in run(TRAIN, **mixed(prepared, tmp_path, rest, max_steps=1000), dry_run=True)
    assert "the epochs alone" in refused(TRAIN, **mixed(prepared, tmp_path, rest))
    assert "needs a weight" in refused(TRAIN, **mixed(prepared, tmp_path, [{"path": sources[0]}, both[1]]))


def test_epochs_in_a_branch_fit_into_the_steps_that_are_left(prepared, tmp_path, sources):
    run(TRAIN, **run_flags(prepared, tmp_path / "trunk"))
    listed = [{"path": sources[0], "weight": 1}, {"path": sources[1], "epochs": 1}]
    flags = mixed(prepared, tmp_path, listed, max_steps=60) | {"branch_from": tmp_path / "trunk/checkpoints"}
    assert run(TRAIN, **flags, dry_run=True).splitlines()[1].endswith("1.00 epochs")


def test_a_new_mixture_takes_each_source_up_where_it_was(prepared, tmp_path, sources):
    run(TRAIN, **mixed(prepared, tmp_path, [{"path": sources[0]}], max_steps=5))
    run(
        TRAIN,
        **mixed(
            prepared, tmp_path, [{"path": sources[1], "weight": 1}, {"path": sources[0], "weight": 4}], max_steps=10
        ),
    )
    old, new = find_checkpoint(tmp_path / "checkpoints").streams
    rows = [row for step in range(1, 6) for _, row in old.get_rows(step)]
    rows += [row for step in range(6, 11) for source, row in new.get_rows(step) if source == 1]
    assert rows == [row for step in range(1, 11) for _, row in old.get_rows(step)][: len(rows)]
    assert 25 < len(rows) < 40
    assert {Path(line["source"]).name for line in shown(tmp_path, 6)} == {"train", "short"}
    moved = Path(sources[1]).rename(tmp_path / "moved")
    assert "--datasets" in refused(SHOW, checkpoint=tmp_path / "checkpoints", step=6)
    assert shown(tmp_path, 6, datasets=moved)


def test_listed_ids_are_not_trained_on(prepared, tmp_path, watch):
    run(TRAIN, **run_flags(prepared, tmp_path, max_steps=1, ignore_token_ids=[0]))
    batches = [watch.trainer.dataloader.get_batch(step).micro_batches[0] for step in range(1, 9)]
    assert not any((batch.targets == 0).any() for batch in batches)
    assert any(((batch.input_ids == 0) & (batch.documents.positions > 8)).any() for batch in batches)


def test_validate_gives_loss_perplexity_and_bits_per_byte(prepared, tmp_path):
    run(TRAIN, **run_flags(prepared, tmp_path))
    texts = ["The café 中文 ends.", "The second 🙂"]
    run(
        ENCODE,
        input=write(tmp_path / "a.jsonl", [{"text": text} for text in texts]),
        output=tmp_path / "tokens",
        tokenizer=prepared / "tok",
        bos=True,
    )
    run(PACK, input=tmp_path / "tokens", output=tmp_path / "rows", seq_len=64)
    for model in ("model", "checkpoints"):
        printed = run(VALIDATE, model=tmp_path / model, datasets=[prepared / "validation", tmp_path / "rows"])
        held_out, own = map(json.loads, printed.splitlines()[-2:])
        assert held_out["loss"] == pytest.approx(metrics(tmp_path, "eval_loss")[-1], abs=1e-5)
        assert held_out["perplexity"] == pytest.approx(math.exp(held_out["loss"]))
        assert own["bytes"] == len("".join(texts).encode())
        assert own["bits_per_byte"] == pytest.approx(own["loss"] * own["tokens"] / math.log(2) / own["bytes"])


def test_a_pretrained_model_continues_with_a_longer_context(prepared, tmp_path):
    run(TRAIN, **run_flags(prepared, tmp_path / "base", LLAMA | {"max_position_embeddings": 32}, max_steps=40))
    run(PACK, input=prepared / "split/train", output=tmp_path / "long", seq_len=128)
    base = {"name_or_path": str(tmp_path / "base/model")}
    assert "positions for 32" in refused(TRAIN, **run_flags(prepared, tmp_path, base) | {"datasets": tmp_path / "long"})
    longer = base | {"max_position_embeddings": 128, "rope_theta": 50_000}
    run(TRAIN, **run_flags(prepared, tmp_path, longer, max_steps=3) | {"datasets": tmp_path / "long"})
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "model").config
    assert (config.max_position_embeddings, config.rope_parameters["rope_theta"]) == (128, 50_000)
    assert metrics(tmp_path)[0] < metrics(tmp_path / "base")[0] - 0.5


def test_a_longer_context_keeps_the_rope_settings_that_are_not_given(tmp_path):
    build_model_config(LLAMA | {"rope_theta": 1e6}, 100, None).save_pretrained(tmp_path / "llama")
    scaled = {"name_or_path": str(tmp_path / "llama"), "rope_scaling": {"type": "linear", "factor": 4.0}}
    assert build_model_config(scaled, 100, None).rope_parameters == {
        "rope_type": "linear",
        "factor": 4,
        "rope_theta": 1e6,
    }
    assert build_model_config(scaled | {"rope_theta": 5e6}, 100, None).rope_parameters["rope_theta"] == 5e6
    build_model_config({"model_type": "gemma3_text"}, 100, None).save_pretrained(tmp_path / "gemma")
    gemma = {"name_or_path": str(tmp_path / "gemma")}
    with pytest.raises(UserError, match="per kind of layer"):
        build_model_config(gemma | {"rope_theta": 5e6}, 100, None)
    rope = build_model_config(
        gemma | {"rope_parameters": {"full_attention": {"rope_theta": 5e6}}}, 100, None
    ).rope_parameters
    assert [rope[kind]["rope_theta"] for kind in ("full_attention", "sliding_attention")] == [5e6, 1e4]


def test_dummy_data_never_continues_a_real_run(prepared, tmp_path):
    run(TRAIN, **run_flags(prepared, tmp_path, max_steps=2))
    assert "would spoil" in refused(TRAIN, **run_flags(prepared, tmp_path), dummy_data=32)


def test_a_sanity_run_needs_no_data_and_no_tokenizer(prepared, tmp_path):
    nothing = dict.fromkeys(("datasets", "validation", "tokenizer"))
    run(TRAIN, **run_flags(prepared, tmp_path, LLAMA | {"vocab_size": 50}, max_steps=2) | nothing, dummy_data=16)
    assert metrics(tmp_path) == pytest.approx([math.log(50)] * 2, abs=0.05)


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("tiny", 4.7),
        ("llama-50m", 52),
        ("qwen3-600m", 600),
        ("llama-1b", 1000),
        ("qwen3-8b", 7600),
        ("phi3-3b", 3800),
        ("phi3-small", 20),
        ("roberta", 110),
        ("roberta-3-layer", 47),
    ],
)
def test_shipped_configs_are_valid_and_of_their_size(prepared, tmp_path, name, millions):
    config = ROOT / f"distributed/configs/{name}.toml"
    flags = {"config": config, "tokenizer": prepared / "tok", "checkpoint": tmp_path / "c", "output": tmp_path / "m"}
    assert '"action": "run"' in run(
        TRAIN, **flags, dummy_data=512, dry_run=True, set="model.max_position_embeddings=4096"
    )
    model = build_empty_model(
        build_model_config({"model_type": "roberta"} | read_config(config)["model"], 32_000, None)
    )
    assert model.num_parameters() / 1e6 == pytest.approx(millions, rel=0.05)


if __name__ == "__main__":
    main(__file__)
