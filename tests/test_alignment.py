"""The four trainers on one process, against what transformers computes from their saved models."""

import math
import os
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.alignment.methods.grpo import GrpoTrainer
from llm_foundry.alignment.rollouts.rewards import FunctionReward, GymReward, ModelReward
from llm_foundry.alignment.rollouts.unscored import FAILED
from llm_foundry.alignment.training.checkpoints import CheckpointManager, TrlCheckpoint
from llm_foundry.alignment.training.trainer_mixin import CheckpointingMixin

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
from chat_helpers import STOCK
from helpers import ROOT, call, main, manifest, read_jsonl, records, refused, run, snapshot, words_of, write
from training_helpers import LLAMA, weights

LORA = {"lora": {"r": 4}}


def answer(folder, text):
    """Ask as a user would, with nothing but what was saved."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(turns(text), add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])


@torch.no_grad()
def answer_scores(model, tokenizer, prompt, reply):
    """The log-probability of each of an answer's tokens, with its terminator."""
    start = tokenizer.apply_chat_template(turns(prompt), add_generation_prompt=True)["input_ids"]
    own = tokenizer.encode(f"{reply}<|im_end|>", add_special_tokens=False)
    logits = model(torch.tensor([start + own])).logits[0, len(start) - 1 : -1]
    return logits.log_softmax(-1)[range(len(own)), own]


@pytest.fixture(scope="module")
def assistant(base_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("assistant")
    rows = [{"messages": turns(question(n), "The end.")} for n in range(32)]
    train(SFT, base_model, folder, rows, max_steps=40, learning_rate=1e-2)
    return folder / "model"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """A reward model with absolute positions, for which left padding would shift every score."""
    folder = tmp_path_factory.mktemp("judge")
    base = foreign_model(
        folder / "base", "gpt2", n_embd=32, n_layer=1, n_head=2, n_positions=128, initializer_range=0.2
    )
    train(REWARD, base, folder, max_steps=30, learning_rate=3e-3, flags={"holdout": 0.2})
    return folder / "model"


def test_after_sft_a_pretrained_model_answers_and_stops_by_itself(base_model, assistant):
    assert answer(assistant, "A new question?") == "The end.<|im_end|>"
    assert not answer(base_model, "A new question?").endswith("<|im_end|>")


@pytest.mark.parametrize("sections", [None, LORA], ids=["full", "lora"])
def test_a_model_without_a_template_gets_one_with_embeddings_and_a_stop_token(sections, tmp_path):
    base = foreign_model(tmp_path / "base", tie_word_embeddings=bool(sections))
    rows = [{"messages": turns(question(n), "Yes")} for n in range(16)]
    train(SFT, base, tmp_path, rows, sections, max_steps=50, learning_rate=1e-2)
    assert answer(tmp_path / "model", "What?") == "Yes<|im_end|>"
    assert len(AutoTokenizer.from_pretrained(tmp_path / "model")) == 260
    assert weights(tmp_path)["model.embed_tokens.weight"].shape[0] == 260
    assert not (tmp_path / "model/adapter").exists()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_r1_distill", "Hm\n</think>\n\nNo<｜end▁of▁sentence｜>"),
        pytest.param("glm5", "Hm</think>No<|user|>", marks=pytest.mark.full),
        pytest.param("qwen3", "<think>\nHm\n</think>\n\nNo<|im_end|>", marks=pytest.mark.full),
    ],
)
def test_under_a_template_that_rewrites_history_a_model_learns_its_first_answer_as_it_generates(
    name, expected, tmp_path
):
    base = foreign_model(tmp_path / "base", max_position_embeddings=256)
    rows = [{"messages": turns(question(n), "No", "And?", "Yes")} for n in range(16)]
    for row in rows:
        row["messages"][1]["reasoning_content"] = row["messages"][3]["reasoning_content"] = "Hm"
    template = write(tmp_path / "own.jinja", STOCK[name].read_bytes())
    train(SFT, base, tmp_path, rows, flags={"chat_template": template}, max_steps=80, learning_rate=1e-2)
    assert answer(tmp_path / "model", question(3)) == expected


@pytest.mark.parametrize("options", [{}, {"packing": True, "per_device_train_batch_size": 8}, {"padding_free": True}])
def test_the_first_sft_loss_is_the_mean_over_the_answers_tokens(options, assistant, tmp_path):
    """The token that ends an answer also pads, and the held-out rows come in uneven batches."""
    base = shutil.copytree(assistant, tmp_path / "base", ignore=shutil.ignore_patterns("manifest.json", ".foundry"))
    AutoTokenizer.from_pretrained(base, pad_token="<|im_end|>").save_pretrained(base)
    settings = {"max_steps": 1, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 3} | options
    held = chats(29)[21:]
    train(SFT, base, tmp_path, chats(8), flags={"validation": write(tmp_path / "held.jsonl", held)}, **settings)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(assistant), AutoTokenizer.from_pretrained(assistant)
    before, first = lines(tmp_path)
    for loss, rows in ((before["eval_loss"], held), (first["loss"], chats(8))):
        scores = [answer_scores(model, tokenizer, *(turn["content"] for turn in row["messages"])) for row in rows]
        assert loss == pytest.approx(-torch.cat(scores).mean().item(), abs=1e-5)


def test_packing_is_refused_where_a_recurrent_state_would_cross_conversations(tmp_path):
    base = foreign_model(tmp_path / "base", "mamba", state_size=4)
    assert "affects the next" in refused(SFT, **flags_of(SFT, base, tmp_path, packing=True))


@pytest.mark.parametrize(
    ("sections", "options"),
    [(None, {}), (LORA, {}), (None, {"precompute_ref_log_probs": True}), (None, {"padding_free": True})],
    ids=["full", "lora", "precomputed", "padding-free"],
)
def test_dpo_starts_at_ln_2_and_reports_the_margin_of_its_saved_model(sections, options, assistant, tmp_path):
    flags = {"validation": write(tmp_path / "held.jsonl", held := pairs(20)[16:])}
    train(DPO, assistant, tmp_path, None, sections, flags, loss_type="sigmoid", **options)
    before, first, *_, last = lines(tmp_path)
    assert [before["eval_loss"], first["loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    tokenizer, totals = AutoTokenizer.from_pretrained(assistant), []
    for model in map(AutoModelForCausalLM.from_pretrained, (assistant, tmp_path / "model")):
        totals += [
            sum(answer_scores(model, tokenizer, row["prompt"], row[side]).sum().item() for row in held)
            for side in ("chosen", "rejected")
        ]
    margin = 0.1 * (totals[2] - totals[0] - totals[3] + totals[1]) / len(held)
    assert last["eval_rewards/margins"] == pytest.approx(margin, abs=1e-4)
    assert margin > 0.005


def test_an_adapter_gives_the_merged_model_and_a_reference_may_differ(assistant, base_model, tmp_path):
    train(DPO, assistant, tmp_path, None, LORA, {"reference": base_model})
    assert abs(lines(tmp_path)[0]["rewards/margins"]) > 0.01
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(assistant), tmp_path / "model/adapter")
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), torch.arange(20)[None]
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits)
    assert not torch.allclose(merged(ids).logits, AutoModelForCausalLM.from_pretrained(assistant)(ids).logits)


def test_training_rollouts_and_evaluation_encode_alike_with_one_bos(tmp_path):
    template = (
        "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    base, flags = foreign_model(tmp_path / "base"), {"chat_template": write(tmp_path / "t.jinja", template.encode())}
    row = {"prompt": "Who?", "completion": "Me", "chosen": "Me", "rejected": "You"}
    for script in TRAINERS:
        seen, forward = [], torch.nn.Embedding.forward

        def watched(layer, ids, seen=seen, forward=forward):
            seen.append(ids[0].tolist())
            return forward(layer, ids)

        with patch.object(torch.nn.Embedding, "forward", watched):
            train(
                script,
                base,
                tmp_path / script,
                [row] * 4,
                flags=flags,
                max_steps=1,
                **{"beta": 0.1} if script == GRPO else {},
            )
        saved = AutoTokenizer.from_pretrained(tmp_path / script / "model")
        messages = turns("Who?") if script == GRPO else turns("Who?", "Me")
        expected = saved.apply_chat_template(messages, add_generation_prompt=script == GRPO)["input_ids"]
        assert [token for token in seen[0] if token != saved.pad_token_id] == expected
        assert expected[0] == 0 and expected.count(0) == 1


def test_a_reward_is_the_same_alone_and_batched_and_reads_the_last_answer(judge, assistant):
    """Padding must not move the token at which the score is read."""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(judge), AutoTokenizer.from_pretrained(judge)
    talks = [turns("a?", "b.", "c?", reply) for reply in ("The one", "and one", "and", "a much longer answer")]

    def scores(batch):
        return model(**tokenizer.apply_chat_template(batch, padding=True, return_tensors="pt")).logits[:, 0].tolist()

    alone = [scores([talk])[0] for talk in talks]
    assert scores(talks) == pytest.approx(alone, abs=1e-5)
    assert abs(alone[0] - alone[1]) > 1e-3
    assert lines(judge.parent)[-1]["accuracy"] == 1
    reward = ModelReward(str(judge), BaseModel.open(str(assistant)))
    reward.load(type("Arguments", (), {"bf16": False, "device": "cpu", "per_device_train_batch_size": 3}))
    given, counted = rewarded(reward, assistant, [*(talk[-1]["content"] for talk in talks), "x" * 200], talks[0][:-1])
    assert given[:4] == pytest.approx(alone, abs=1e-5)
    assert (given[4], counted["missing"]) == (FAILED, 0.2)


def test_a_reward_model_of_plain_pairs_is_read_after_an_early_eos(tmp_path):
    train(REWARD, foreign_model(tmp_path / "base"), tmp_path, sections=LORA, flags={"plain": True})
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.chat_template is None
    assert model.config.pad_token_id == tokenizer.pad_token_id != tokenizer.eos_token_id
    texts = ["a</s> yes</s>", "a</s> not at all</s>"]
    together = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0]
    torch.testing.assert_close(together[0], model(**tokenizer(texts[0], return_tensors="pt")).logits[0, 0])
    assert together[0] != together[1]
    assert "generates no text" in refused(SFT, **flags_of(SFT, tmp_path / "model", tmp_path / "sft"))


def rewarded(reward, policy, texts, messages=None, rows=None, prompt=""):
    """Call a reward as TRL does. Returns the rewards, and the shares of errors and the like."""
    encode, counted, count = AutoTokenizer.from_pretrained(policy).encode, {}, len(texts)
    rewards = reward(
        row=rows or [{}] * count,
        chat=[{"messages": messages or turns("a?")}] * count,
        ids=[encode(prompt, add_special_tokens=False)] * count,
        completion_ids=[encode(f"{text}<|im_end|>", add_special_tokens=False) for text in texts],
        log_metric=lambda name, value: counted.update({name.split("/")[-1]: value}),
    )
    return rewards, counted


@pytest.mark.parametrize(
    "source",
    [
        "def reward(row, completion): return eval(completion)",
        "async def reward(completions, **_): return [eval(each[0]['content']) for each in completions]",
    ],
    ids=["each", "batch"],
)
def test_a_failing_reward_shifts_no_other(source, assistant, tmp_path):
    """Error handling must leave one reward for each completion, in order."""
    reward = FunctionReward(write(tmp_path / "r.py", source.encode()), "reward", BaseModel.open(str(assistant)))
    given, counted = rewarded(reward, assistant, ["1", "1/0", "3", "None", "1e999", "float('nan')", "True", "-8"])
    assert given == [1, FAILED, 3, None, None, None, 1, -8]
    assert counted == {"error": 1 / 8, "missing": 3 / 8, "timeout": 0}


def test_groups_with_equal_or_missing_rewards_have_finite_advantages(assistant, tmp_path):
    groups = {"equal": [1, 1, 1, 1], "partly": [2, None, 0, None], "one": [None, 5, None, None], "none": [None] * 4}
    source = b"def reward(completions, given, **_): return [each[n % 4] for n, each in enumerate(given)]"
    rows = [{"prompt": name, "given": rewards} for name, rewards in groups.items()]
    found, generate = {}, GrpoTrainer._generate_and_score_completions

    def watched(trainer, inputs):
        output = generate(trainer, inputs)
        found.update(
            zip([each["row"]["prompt"] for each in inputs[::4]], output["advantages"].view(4, 4).tolist(), strict=True)
        )
        return output

    flags = {"reward": write(tmp_path / "given.py", source)}
    with patch.object(GrpoTrainer, "_generate_and_score_completions", watched):
        train(
            GRPO, assistant, tmp_path, rows, None, flags, num_generations=4, per_device_train_batch_size=16, max_steps=1
        )
    assert found.pop("partly") == pytest.approx([0.5**0.5, 0, -(0.5**0.5), 0], abs=1e-3)
    assert found == dict.fromkeys(["equal", "one", "none"], [0, 0, 0, 0])  # noqa: RUF024
    assert lines(tmp_path)[0]["rewards/reward/missing"] == 9 / 16
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reward(completions, **_): return [1]", "gave 1 rewards for 16 completions"),
        ("def reward(row, completion): return row['answer']", "KeyError: 'answer'. It has failed on every"),
        ("def reward(row, completion): return 'good'", "must give numbers"),
    ],
)
def test_a_broken_reward_ends_the_run(source, message, assistant, tmp_path):
    flags = flags_of(GRPO, assistant, tmp_path, per_device_train_batch_size=16)
    assert message in refused(GRPO, **flags | {"reward": write(tmp_path / "r.py", source.encode())})


def test_grpo_sums_the_gym_a_model_and_a_function(assistant, judge, tmp_path):
    run("alignment/gym/generate", language="en", task="last_digit", difficulty=1, count=8, output=tmp_path / "gym")
    flags = {"input": tmp_path / "gym", "reward": ["gym", judge, tmp_path / "letters.py"]}
    train(GRPO, assistant, tmp_path, flags=flags, max_steps=1, reward_weights=[1, 0.5, 2])
    (line,) = lines(tmp_path)
    gym, model, own = (line[f"rewards/{name}/mean"] for name in ("gym", "model", "reward"))
    assert model != 0 and line["reward"] == pytest.approx(gym + model / 2 + 2 * own, abs=1e-5)
    row, reward = records(tmp_path / "gym")[0], GymReward("gym", BaseModel.open(str(assistant)))
    right = row["solution"]
    given, counted = rewarded(reward, assistant, [right, right, "", "9 " * 30_000], rows=[row, {}, row, row])
    assert (given, counted) == ([1, FAILED, 0, FAILED], {"error": 0.25, "timeout": 0.25, "missing": 0})
    thinking, _ = rewarded(reward, assistant, [right, f"hm</think>{right}"], rows=[row] * 2, prompt="<think>\n")
    assert thinking == [0, 1]


def test_grpo_raises_the_reward(base_model, tmp_path):
    train(
        GRPO, base_model, tmp_path, max_steps=30, learning_rate=2e-2, per_device_train_batch_size=32, num_generations=8
    )
    rewards = [line["reward"] for line in lines(tmp_path)]
    assert sum(rewards[-5:]) > 2 * sum(rewards[:5])


@pytest.mark.parametrize(
    ("script", "sections", "options"),
    [
        (SFT, {"lora": {"r": 2, "lora_dropout": 0.3}}, {"packing": True, "max_length": 48}),
        (DPO, None, {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        (REWARD, LORA, {}),
        (GRPO, None, {"beta": 0.1, "temperature": 3.0}),
    ],
)
def test_a_signalled_run_continues_as_if_unbroken(script, sections, options, assistant, tmp_path):
    """It stops within the first epoch, at its end, and within the second."""
    train(script, assistant, tmp_path / "unbroken", None, sections, **options)
    for step in (3, 4, 5):
        with signalled([step]):
            assert f"Saved step {step} and stopped" in train(script, assistant, tmp_path, None, sections, **options)
        assert not (tmp_path / "model/manifest.json").exists()
    train(script, assistant, tmp_path, None, sections, **options)
    assert_same_run(tmp_path, tmp_path / "unbroken")


def test_experts_continue_as_if_unbroken(tmp_path):
    """transformers saves them under other names than it trains them."""
    base = foreign_model(tmp_path / "base", "mixtral", num_local_experts=4)
    train(SFT, base, tmp_path / "unbroken", max_steps=3)
    with signalled([2]):
        train(SFT, base, tmp_path, max_steps=3)
    train(SFT, base, tmp_path, max_steps=3)
    assert_same_run(tmp_path, tmp_path / "unbroken")


def test_an_unfinished_run_moves_keeps_its_milestones_and_refuses_other_settings(assistant, tmp_path):
    first, moved = tmp_path / "first", tmp_path / "moved"
    assert "because of the time limit" in train(SFT, assistant, first, max_minutes=1e-6, milestone_steps=1)
    shutil.move(first, moved)
    assert "learning_rate: 0.001 -> 0.1" in refused(SFT, **flags_of(SFT, assistant, moved, learning_rate=0.1))
    smaller = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "milestone_steps": 3}
    assert "Continuing from step 1" in train(SFT, assistant, moved, **smaller)
    train(SFT, assistant, tmp_path)
    assert_same_run(moved, tmp_path, 1e-4, ["loss", "tokens"])
    assert sorted(path.name for path in (moved / "model/milestones").iterdir()) == ["step-1", "step-3", "step-6"]
    assert AutoModelForCausalLM.from_pretrained(moved / "model/milestones/step-3").generation_config.eos_token_id
    logged = read_jsonl(moved / "model/metrics.jsonl")
    assert read_jsonl(moved / "model/milestones/step-3/metrics.jsonl") == logged[:3]
    before = snapshot(moved / "model")
    assert "already finished" in train(SFT, assistant, moved)
    assert snapshot(moved / "model") == before
    assert not (moved / "model/.foundry/work").exists()


def test_a_crash_while_saving_or_exporting_loses_no_finished_step(assistant, tmp_path):
    flags = flags_of(SFT, assistant, tmp_path, save_steps=2)
    full, save = OSError(28, "No space left on device"), CheckpointingMixin._save_rng_state

    def fails_at_four(trainer, folder):
        if trainer.state.global_step == 4:
            raise full
        save(trainer, folder)

    with patch.object(CheckpointingMixin, "_save_rng_state", fails_at_four):
        assert call(SFT, **flags)[0] == 1
    with patch.object(BaseModel, "save", side_effect=full):
        assert "Continuing from step 2" in call(SFT, **flags)[1]
    assert "Continuing from step 6" in run(SFT, **flags)
    train(SFT, assistant, tmp_path / "unbroken")
    assert_same_run(tmp_path, tmp_path / "unbroken")


def test_a_checkpoint_holds_no_token_and_is_refused_if_its_optimizer_state_would_be_lost(assistant, tmp_path):
    flags, os.environ["HF_TOKEN"] = flags_of(SFT, assistant, tmp_path), "hf_dummy_token"
    with signalled([1]):
        printed = run(SFT, **flags, dry_run=True) + run(SFT, **flags)
    assert not any(b"dummy_token" in content for content in [printed.encode(), *snapshot(tmp_path).values()])

    (path,) = tmp_path.glob("model/.foundry/work/*/checkpoints/step-1/tensors/.metadata")
    TrlCheckpoint.open(path.parents[1]).update_record(files={}, checksums={})  # as if other libraries had written it
    index = pickle.loads(path.read_bytes())
    whole = index.state_dict_metadata
    without = {key: value for key, value in whole.items() if not key.startswith("optimizer.state.")}
    renamed = {key.replace("lm_head.weight.exp_avg", "head.weight.exp_avg"): value for key, value in whole.items()}
    for index.state_dict_metadata in (without, renamed):
        path.write_bytes(pickle.dumps(index))
        code, printed = call(SFT, **flags)
        assert code == 1 and "does not fit this run's optimizer" in printed


def test_step_1000_is_newer_than_step_900(tmp_path):
    for step in (900, 1000):
        write(tmp_path / f"step-{step}/checkpoint.json", [{"format_version": 1, "step": step}])
    assert CheckpointManager(tmp_path).find_newest().step == 1000


def test_a_step_is_saved_before_its_evaluation_which_does_not_change_the_run(assistant, tmp_path):
    settings = {"flags": {"holdout": 0.4}, "save_steps": 2, "max_steps": 4, "temperature": 3.0}
    evaluate = CheckpointingMixin.evaluate

    def fails_at_two(trainer):
        if trainer.state.global_step == 2:
            raise OSError(28, "No space left on device")
        return evaluate(trainer)

    with (
        patch.object(CheckpointingMixin, "evaluate", lambda trainer, **_: fails_at_two(trainer)),
        pytest.raises(AssertionError),
    ):
        train(GRPO, assistant, tmp_path, **settings)
    assert "Continuing from step 2" in train(GRPO, assistant, tmp_path, **settings)
    train(GRPO, assistant, tmp_path / "unbroken", **settings)
    assert_same_run(tmp_path / "unbroken", tmp_path)
    assert [line["step"] for line in lines(tmp_path) if "eval_reward" in line] == [0, 4]


@pytest.mark.parametrize("case", ["bfloat16", "tied", "pooler", "sampling settings"])
def test_the_saved_model_is_the_trained_one(case, tmp_path):
    base = foreign_model(tmp_path / "base", tie_word_embeddings=case == "tied")
    script, kind, sections, settings = SFT, AutoModelForCausalLM, LORA, {"learning_rate": 1e-2}
    if case == "bfloat16":
        AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
        script, sections, settings = DPO, None, {"learning_rate": 1e-5, "flags": {"plain": True}}
    elif case == "tied":
        sections = {"lora": {"r": 4, "target_modules": ["embed_tokens", "q_proj"], "train_embeddings": False}}
    elif case == "pooler":
        sizes = {key: value for key, value in LLAMA.items() if key != "model_type"}
        AutoModelForMaskedLM.from_config(AutoConfig.for_model("bert", **sizes, vocab_size=258)).save_pretrained(base)
        script, kind, settings = REWARD, AutoModelForSequenceClassification, settings | {"flags": {"plain": True}}
    else:
        write(base / "generation_config.json", b'{"temperature": 0.6, "repetition_penalty": 1.1, "eos_token_id": 1}')
    trainers, start = [], CheckpointingMixin.run
    with patch.object(
        CheckpointingMixin, "run", lambda trainer, harness: trainers.append(trainer) or start(trainer, harness)
    ):
        train(script, base, tmp_path, None, sections, **settings)
    ids, saved = torch.arange(2, 22)[None], kind.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(saved(ids).logits, trainers[0].model.eval()(input_ids=ids).logits, atol=1e-5, rtol=1e-5)
    if case == "sampling settings":
        assert saved.generation_config.repetition_penalty == 1.1


def test_a_diverged_run_fails_and_saves_no_model(assistant, tmp_path):
    code, printed = call(SFT, **flags_of(SFT, assistant, tmp_path, learning_rate=1e30))
    assert code == 1 and "is not finite" in printed
    assert not (tmp_path / "model/model.safetensors").exists()


def test_trackers_and_the_meter_get_every_step_once_over_a_restart(assistant, tmp_path):
    from llm_foundry.shared.training import energy, trackers

    runs = []

    class Tracker(trackers.Tracker):
        def __init__(self, info):
            runs.append(Counter())

        def log(self, step, values):
            runs[-1][step] += "energy_kwh" in values

        def log_model(self, name, folder, files):
            runs[-1][name] += "model.safetensors" in files

    meter = type("Meter", (), {"reading": (2.0, 0.5), "__init__": lambda *_: None, "stop": lambda _: None})
    sections = {"tracking": {"report_to": "trackio", "carbon_country": "DEU"}}
    with patch.object(trackers, "Trackio", Tracker), patch.object(energy, "EnergyMeter", meter), signalled([2]):
        for _ in range(2):
            train(SFT, assistant, tmp_path, None, sections, {"holdout": 0.3}, max_steps=3, eval_steps=1)
    assert runs[1] == {0: 1, 1: 1, 2: 1, 3: 1, "main": 1}
    assert manifest(tmp_path / "model")["energy_kwh"] == 4
    assert {"loss", "eval_loss", "learning_rate", "grad_norm", "tokens"} <= lines(tmp_path)[-1].keys()


def test_bfloat16_trains_in_float32_and_the_model_keeps_its_type(tmp_path):
    base = foreign_model(tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    train(SFT, base, tmp_path, sections=LORA, bf16=True, max_steps=2, gradient_checkpointing=True)
    assert {weight.dtype for weight in weights(tmp_path).values()} == {torch.bfloat16}
    tiny = {"max_steps": 1, "learning_rate": 1e-6, "bf16": True}
    train(SFT, tmp_path / "model", tmp_path / "again", flags={"output_dtype": "float32"}, **tiny)
    change = weights(tmp_path / "again")["model.norm.weight"] - weights(tmp_path)["model.norm.weight"]
    assert 0 < change.abs().max() < 2e-6


@pytest.mark.full
def test_a_run_opens_no_connection(assistant, tmp_path):
    """TRL reports each run to its makers, unless it is told not to or finds the variable CI."""
    source = (
        "import os, runpy, sys\n"
        "for name in ('CI', 'HF_HUB_DISABLE_TELEMETRY'): os.environ.pop(name, None)\n"
        "def refuse(event, arguments):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo'): print(event, arguments, flush=True); os._exit(9)\n"
        "sys.addaudithook(refuse)\n"
        "sys.argv.pop(0)\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')\n"
        "assert os.environ['HF_HUB_DISABLE_TELEMETRY'] == '1'\n"
    )
    script = ROOT / f"{SFT}.py"
    words = words_of(**flags_of(SFT, assistant, tmp_path))
    result = subprocess.run([sys.executable, "-c", source, script, *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert manifest(tmp_path / "model")["step"] == 6


if __name__ == "__main__":
    main(__file__)
