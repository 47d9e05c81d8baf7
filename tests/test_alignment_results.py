"""Post-training's results can be trusted: unscored completions, held-out figures, divergence, extensions and damage."""

import json
import math
import random
import shutil
import statistics
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from llm_foundry.alignment.methods.grpo import GrpoTrainer
from llm_foundry.alignment.methods.sft import SftMethod
from llm_foundry.alignment.rollouts.unscored import FAILED, rank_unscored_last
from llm_foundry.alignment.training.checkpoints import TrlCheckpoint
from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin
from llm_foundry.shared.models.tokenizer import pin_tokenizer
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.hashes import hash_file

from alignment_helpers import (
    DPO,
    GRPO,
    REWARD,
    SFT,
    TRAINERS,
    assert_same_run,
    chats,
    flags_of,
    foreign_model,
    lines,
    pairs,
    question,
    signalled,
    train,
    turns,
)
from helpers import ENCODE, call, main, manifest, refused, results, run, write
from training_helpers import weights

CONSTANT = {"lr_scheduler_type": "constant"}


def only_first(*cases):
    return [cases[0], *(pytest.param(case, marks=pytest.mark.full) for case in cases[1:])]


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("model/.foundry/work/*/checkpoints/step-*"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


# Completions without a score


def test_an_unscored_completion_is_below_all_scored_ones_of_its_group():
    rng, compared = random.Random(0), 0
    for _ in range(300):
        weights = [rng.choice([-2.0, 0.5, 1.0]) for _ in range(rng.randint(1, 3))]
        group = [[rng.choice([FAILED, math.nan, -5.0, -5.0, -4.0, 0.0, 3.0]) for _ in weights] for _ in range(4)]
        spoken = [column for column in range(len(weights)) if any(math.isfinite(row[column]) for row in group)]
        whole = [FAILED not in row and all(math.isfinite(row[column]) for column in spoken) for row in group]
        ranked = rank_unscored_last(torch.tensor([group]), torch.tensor(weights))[0]
        totals = (ranked * torch.tensor(weights)).nansum(1)
        for row, after, total, is_whole in zip(group, ranked, totals, whole, strict=True):
            if is_whole:
                torch.testing.assert_close(after, torch.tensor(row), equal_nan=True)
            elif not (spoken and any(whole)) or all(map(math.isnan, row)):
                assert after.isnan().all()
            else:
                assert total < totals[whole].min()
                compared += 1
    assert compared > 100


def scripted(completions):
    """Let the policy write these texts, in turn for each prompt."""

    def generate(trainer, prompts, *_, **__):
        texts = [completions(trainer.processing_class.decode(ids), place % 4) for place, ids in enumerate(prompts)]
        return [trainer.processing_class.encode(f"{text}<|im_end|>", add_special_tokens=False) for text in texts]

    real = GrpoTrainer._generate_single_turn

    def replaced(trainer, prompts, *arguments, **named):
        return generate(trainer, prompts), *real(trainer, prompts, *arguments, **named)[1:]

    return patch.object(GrpoTrainer, "_generate_single_turn", replaced)


def test_too_long_for_a_reward_model_an_error_and_a_gap_all_come_last(base_model, tmp_path):
    judge = AutoModelForSequenceClassification.from_pretrained(base_model, num_labels=1, max_position_embeddings=48)
    with torch.no_grad():  # every text scores about -5
        for weight in judge.parameters():
            weight.zero_()
        judge.model.embed_tokens.weight.fill_(1)
        judge.model.norm.weight.fill_(1)
        judge.score.weight.fill_(-5 / judge.config.hidden_size)
    judge.save_pretrained(tmp_path / "judge")
    AutoTokenizer.from_pretrained(base_model).save_pretrained(tmp_path / "judge")
    source = b"def reward(row, completion): return {'x': -3, 'n': None, '9': 100}[completion[0]]"
    flags = {"reward": [tmp_path / "judge", write(tmp_path / "own.py", source)]}
    settings = {"num_generations": 4, "max_steps": 1, "max_completion_length": 2}
    found, generate = [], GrpoTrainer._generate_and_score_completions

    def watched(trainer, inputs):
        found.append(output := generate(trainer, inputs))
        return output

    writing = scripted(lambda _, place: ["x", "9" * 60, "error", "none"][place])
    with writing, patch.object(GrpoTrainer, "_generate_and_score_completions", watched):
        train(GRPO, base_model, tmp_path, [{"prompt": "a"}], None, flags, **settings)
    scored, *others = found[0]["advantages"].tolist()
    assert scored > 0 > max(others)
    assert lines(tmp_path)[0]["reward"] < -8
    with scripted(lambda *_: "9" * 60):
        hopeless = flags_of(GRPO, base_model, tmp_path / "never", **settings | {"max_steps": 9})
        assert "It reads 48 tokens" in refused(GRPO, **hopeless | flags)


# Held-out figures


def held_out(folder):
    return {key: value for key, value in lines(folder)[-1].items() if key.startswith("eval_")}


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (DPO, {}),
        (REWARD, {}),
        pytest.param(SFT, {}, marks=pytest.mark.full),
        pytest.param(DPO, {"loss_type": ["sigmoid", "sft"]}, marks=pytest.mark.full),
    ],
)
def test_held_out_figures_do_not_depend_on_the_batch_size(script, options, base_model, tmp_path):
    rows = (chats(28) if script == SFT else pairs(28))[21:]
    flags = {"validation": write(tmp_path / "held.jsonl", rows)}
    for size in (3, 7):  # one batch of all is the plain mean
        settings = {"max_steps": 2, "per_device_eval_batch_size": size} | options
        train(script, base_model, tmp_path / str(size), flags=flags, **settings)
    assert len(held_out(tmp_path / "7")) >= 3
    assert held_out(tmp_path / "3") == pytest.approx(held_out(tmp_path / "7"), abs=1e-4)


def test_validation_leaves_out_the_prompts_that_are_trained_on(base_model, tmp_path):
    new = [{"messages": turns(f"New {number}?", "Yes")} for number in range(3)]
    for name, rows in {"mixed": [*chats(2), *new], "new": new}.items():
        flags = {"validation": write(tmp_path / f"{name}.jsonl", rows)}
        train(SFT, base_model, tmp_path / name, flags=flags, max_steps=1, packing=True)
    assert held_out(tmp_path / "mixed") == pytest.approx(held_out(tmp_path / "new"))
    assert manifest(tmp_path / "mixed/model")["validation"]["left_out"] == 2


def test_grpos_held_out_figures_are_those_of_all_completions(base_model, tmp_path):
    held = [{"prompt": "q" * count} for count in (1, 2, 7)]
    source = b"def reward(row, completion): return len(completion) if len(completion) != 2 else None"
    flags = {"validation": write(tmp_path / "held.jsonl", held), "reward": write(tmp_path / "own.py", source)}
    with scripted(lambda prompt, place: "9" * (prompt.count("q") + place)):
        settings = {"num_generations": 4, "max_steps": 1, "per_device_eval_batch_size": 8}
        train(GRPO, base_model, tmp_path, flags=flags, **settings)
    lengths = [count + place for count in (1, 2, 7) for place in range(4)]
    rewards = [length for length in lengths if length != 2]
    expected = {"reward": statistics.mean(rewards), "reward_std": statistics.pstdev(rewards)}
    expected |= {"rewards/reward/std": statistics.pstdev(rewards), "rewards/reward/missing": 2 / 12}
    expected |= {"completions/mean_length": statistics.mean(lengths) + 1, "completions/max_length": 11}
    assert {key: held_out(tmp_path)[f"eval_{key}"] for key in expected} == pytest.approx(expected, abs=1e-4)


# Divergence and extensions


def wrecked(at):
    """Let one update ruin the weights, with finite numbers."""
    after_step = CheckpointingMixin._maybe_log_save_evaluate

    def ruin(trainer, *arguments, **named):
        if trainer.state.global_step == at:
            for weight in trainer.model.parameters():
                weight.data.normal_(std=2.0)
        after_step(trainer, *arguments, **named)

    return patch.object(CheckpointingMixin, "_maybe_log_save_evaluate", ruin)


@pytest.mark.parametrize("script", only_first(GRPO, SFT, DPO, REWARD))
def test_a_diverged_run_fails_and_goes_on_from_its_last_good_checkpoint(script, base_model, tmp_path):
    settings = {"max_steps": 10, "save_steps": 2, "save_total_limit": 1, "milestone_steps": 4}
    flags = flags_of(script, base_model, tmp_path, **settings)
    with wrecked(at=6), signalled([7]):  # a restart forgets nothing
        run(script, **flags)
    for _ in range(2):
        code, printed = call(script, **flags)
        assert code == 1 and "has diverged after step 6" in printed and "continues from step 4" in printed
    assert saved_steps(tmp_path) == [4, 10]
    assert not {"manifest.json", "model.safetensors"} & {path.name for path in (tmp_path / "model").iterdir()}
    assert "Continuing from step 4" in train(script, base_model, tmp_path, **settings, learning_rate=1e-4)
    stretches = manifest(tmp_path / "model")["stretches"]
    found = [(each["first_step"], each["last_step"], each["training"]["learning_rate"]) for each in stretches]
    assert found == [(1, 4, 1e-3), (5, 10, 1e-4)]
    assert [line["learning_rate"] for line in lines(tmp_path)[3:5]] == pytest.approx([7e-4, 6e-5])
    milestone = AutoModelForCausalLM.from_pretrained(tmp_path / "model/milestones/step-8")
    assert milestone.model.embed_tokens.weight.std() < 1 and (tmp_path / "model/milestones/step-4/config.json").exists()


@pytest.mark.full
@pytest.mark.parametrize("script", TRAINERS)
def test_a_rate_that_is_far_too_high_fails_and_a_lower_one_starts_anew(script, base_model, tmp_path):
    flags = flags_of(script, base_model, tmp_path, max_steps=12, learning_rate=3.0, **CONSTANT)
    code, printed = call(script, **flags)
    assert code == 1 and "starts anew" in printed
    train(script, base_model, tmp_path)
    train(script, base_model, tmp_path / "fresh")
    assert_same_run(tmp_path, tmp_path / "fresh")


@pytest.mark.full
def test_a_rise_that_the_user_accepts_gives_a_model(base_model, tmp_path):
    with wrecked(at=2):
        assert call(SFT, **flags_of(SFT, base_model, tmp_path))[0] == 1
    assert "Continuing from step 6" in train(SFT, base_model, tmp_path, max_loss_rise=1e6)


@pytest.mark.parametrize("script", only_first(*TRAINERS))
def test_a_finished_run_is_extended_as_if_it_had_been_longer(script, base_model, tmp_path):
    def flags(epochs, folder=tmp_path, **more):
        return flags_of(script, base_model, folder, max_steps=None, num_train_epochs=epochs, **CONSTANT | more)

    run(script, **flags(1))
    for other in ({"learning_rate": 0.1}, {"seed": 1}):
        assert "another job" in refused(script, **flags(1, **other))
    assert "seed: 0 -> 1" in refused(script, **flags(2, seed=1))
    with signalled([5]):
        assert "Continuing from step 4" in run(script, **flags(1.5))
    assert "has reached step 5" in refused(script, **flags(1))
    assert "Continuing from step 5" in run(script, **flags(2))
    run(script, **flags(2, tmp_path / "whole"))
    assert_same_run(tmp_path, tmp_path / "whole")
    stretches = manifest(tmp_path / "model")["stretches"]
    found = [(each["last_step"], each["training"]["num_train_epochs"]) for each in stretches]
    assert found == [(4, 1), (5, 1.5), (8, 2)]
    assert [path.name for path in tmp_path.glob("model/.foundry/*/*/checkpoints/step-*")] == ["step-8"]
    assert "already finished" in run(script, **flags(2))
    assert "another job" in refused(script, **flags(1))


def test_a_diverged_extension_leaves_the_finished_model(base_model, tmp_path):
    train(SFT, base_model, tmp_path, max_steps=4)
    before = results(tmp_path / "model")
    with wrecked(at=5):
        code, printed = call(SFT, **flags_of(SFT, base_model, tmp_path, max_steps=9))
    assert code == 1 and "continues from step 4" in printed
    train(SFT, base_model, tmp_path, max_steps=4)
    assert results(tmp_path / "model") == before
    assert "Continuing" not in train(SFT, base_model, tmp_path, max_steps=5, flags={"overwrite": True})
    assert [each["first_step"] for each in manifest(tmp_path / "model")["stretches"]] == [1]


# Damage, and changed inputs


@pytest.mark.parametrize("name", only_first("tensors/__0_0.distcp", "checkpoint.json", "scheduler.pt", "rng_state.pth"))
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, base_model, tmp_path):
    flags = flags_of(SFT, base_model, tmp_path, save_steps=2, max_steps=5)
    with signalled([4]):
        run(SFT, **flags)
    older, newest = sorted(tmp_path.glob("model/.foundry/work/*/checkpoints/step-*"))
    for folder in (older, newest):
        flip_a_bit(folder / name)
    assert "No earlier one is left" in refused(SFT, **flags)
    flip_a_bit(older / name)
    printed = run(SFT, **flags)
    assert f"step-4/{name} is missing or damaged" in printed and "Continuing from step 2" in printed
    train(SFT, base_model, tmp_path / "whole", max_steps=5)
    assert_same_run(tmp_path, tmp_path / "whole")
    flip_a_bit(next(tmp_path.glob(f"model/.foundry/finished/*/checkpoints/step-5/{name}")))
    refused(SFT, **flags_of(SFT, base_model, tmp_path, max_steps=6))
    assert manifest(tmp_path / "model")["step"] == 5


def test_a_run_of_the_first_release_continues_and_then_stays_finished(base_model, tmp_path):
    old_name = digest([hash_file(base_model / name) for name in ("model.safetensors", "config.json")])
    with signalled([2]), patch("llm_foundry.alignment.base_model.identify_model", return_value=old_name):
        train(SFT, base_model, tmp_path, max_steps=3)
    (folder,) = tmp_path.glob("model/.foundry/work/*/checkpoints/step-2")
    record = TrlCheckpoint.open(folder).record
    kept = "format_version step last global_batch slowest tokens counters trained"
    write(folder / "checkpoint.json", [{key: record[key] for key in kept.split()}])
    assert "Continuing from step 2" in train(SFT, base_model, tmp_path, max_steps=3)
    assert [(each["first_step"], each["last_step"]) for each in manifest(tmp_path / "model")["stretches"]] == [(1, 3)]
    assert "already finished" in train(SFT, base_model, tmp_path, max_steps=3)


def test_any_change_to_an_input_is_noticed(base_model, tmp_path):
    model, reference = (shutil.copytree(base_model, tmp_path / name) for name in ("start", "reference"))
    rows = [row | {"note": "plain " * 60_000} for row in pairs(16)]  # too large to be known by its samples
    flags = flags_of(DPO, model, tmp_path, rows, max_steps=1) | {"reference": reference}
    run(DPO, **flags)
    edits = {
        flags["input"]: lambda old: old[:1_234_567] + old[1_234_567:].replace(b"plain", b"short", 1),
        model / "generation_config.json": lambda old: json.dumps(json.loads(old) | {"eos_token_id": 7}).encode(),
        reference / "model.safetensors": lambda old: old[:-1] + bytes([old[-1] ^ 1]),
    }
    for path, edit in edits.items():
        path.write_bytes(edit(before := path.read_bytes()))
        assert "another job" in refused(DPO, **flags)
        assert "another job" in refused(DPO, **flags, set="training.max_steps=2")
        path.write_bytes(before)
    assert "already finished" in run(DPO, **flags)


def test_a_new_default_changes_no_fingerprint_until_it_is_set(base_model, tmp_path):
    def planned(**training):
        printed = run(SFT, **flags_of(SFT, base_model, tmp_path, **training), dry_run=True)
        return json.loads(printed[printed.index("{\n") :])["settings"]

    before = planned()
    with patch.dict(SftMethod.defaults, weight_decay=0.0):
        assert planned() == planned(weight_decay=0.0) == before != planned(weight_decay=0.1)


# Experts and tokenizers

DEEPSEEK = {"first_k_dense_replace": 0, "moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
DEEPSEEK |= {"n_group": 1, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8}
DEEPSEEK |= {"qk_nope_head_dim": 8, "v_head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}


@pytest.mark.parametrize(
    ("script", "kind", "sections", "is_frozen"),
    [
        (SFT, "deepseek_v3", None, True),
        (REWARD, "mixtral", None, True),
        pytest.param(DPO, "deepseek_v3", {"lora": {"r": 2}}, True, marks=pytest.mark.full),
        *(pytest.param(script, "mixtral", None, False, marks=pytest.mark.full) for script in (SFT, DPO, GRPO)),
    ],
)
def test_routers_train_under_a_balance_loss_or_not_at_all(script, kind, sections, is_frozen, tmp_path):
    base = foreign_model(tmp_path / "base/model", kind, **{"num_local_experts": 4} if kind == "mixtral" else DEEPSEEK)
    train(script, base, tmp_path, None, sections, max_steps=2)
    before, after = weights(tmp_path / "base"), weights(tmp_path)
    changed = {name for name in before if name in after and not torch.equal(before[name], after[name])}
    assert any("experts" in name for name in changed)
    assert any(".gate." in name for name in changed) == ("aux_loss" in lines(tmp_path)[0]) == (not is_frozen)


def test_a_saved_model_encodes_as_in_training_and_has_no_foreign_ids(tmp_path):
    base = foreign_model(tmp_path / "base", "qwen2", sep_token_id=50282, cls_token_id=77)
    text, own = (
        "e\u0301 12345, it's",
        AutoTokenizer.from_pretrained(foreign_model(tmp_path / "llama"), sep_token="</s>"),
    )
    assert pin_tokenizer(own, AutoConfig.from_pretrained(base))
    own.save_pretrained(base)
    train(SFT, base, tmp_path, max_steps=1)
    assert AutoTokenizer.from_pretrained(tmp_path / "model").encode(text) == own.encode(text)
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert [config[f"{role}_token_id"] for role in ("bos", "eos", "sep", "cls")] == [0, 1, 1, None]


def test_a_store_is_refused_if_the_model_would_split_its_text_differently(base_model, tmp_path):
    model = foreign_model(tmp_path / "qwen", "qwen2")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(base_model / name, model / name)
    run(ENCODE, input=write(tmp_path / "chats.jsonl", chats(4)), tokenizer=base_model, output=tmp_path / "tokens")
    assert "with other rules" in refused(SFT, model=model, input=tmp_path / "tokens", output=tmp_path / "out")


@pytest.mark.parametrize("script", only_first(REWARD, GRPO))
def test_a_typed_tag_stays_text_in_plain_pairs_and_prompts(script, base_model, tmp_path):
    rows = [{"prompt": f"<think>{question(n)}", "chosen": "<tool_response>", "rejected": "no"} for n in range(4)]
    tags = set(AutoTokenizer.from_pretrained(base_model).convert_tokens_to_ids(["<think>", "<tool_response>"]))
    seen, forward = [], torch.nn.Embedding.forward
    with patch.object(torch.nn.Embedding, "forward", lambda layer, ids: seen.append(ids) or forward(layer, ids)):
        train(script, base_model, tmp_path, rows, flags={"plain": script == REWARD}, max_steps=1)
    assert len(tags) == 2 and tags.isdisjoint(seen[0].flatten().tolist())


@pytest.mark.parametrize("speaker", [0, 1], ids=["user", "assistant"])
def test_a_model_of_the_first_release_stays_finished_unless_a_user_typed_a_tag(speaker, base_model, tmp_path):
    contents = ["Why?", "So."]
    contents[speaker] = "<think>hm</think>" + contents[speaker]
    flags = flags_of(SFT, base_model, tmp_path, [{"messages": turns(*contents)}], max_steps=1)
    run(SFT, **flags)
    released = {key: value for key, value in manifest(tmp_path / "model").items() if key != "contents"}
    write(tmp_path / "model/manifest.json", [released])
    assert "already finished" in run(SFT, **flags) if speaker else "typed_tags" in refused(SFT, **flags)


if __name__ == "__main__":
    main(__file__)
