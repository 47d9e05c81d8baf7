"""What the trainers make of records and settings, before any weights load."""

import json
import random
import shutil

import pytest
from datasets import Dataset
from transformers import AutoTokenizer

from alignment_helpers import DPO, GRPO, REWARD, SFT, TRAINERS, chats, flags_of, pairs, turns
from chat_helpers import STOCK
from helpers import BPE, ENCODE, EXPORT, PACK, ROOT, WORDS, main, read_jsonl, records, refused, run, write
from model_helpers import change


@pytest.fixture(scope="module")
def weightless(base_model, tmp_path_factory):
    """A model whose weights cannot load, so whatever a test sees has happened before they do."""
    folder = tmp_path_factory.mktemp("weightless") / "model"
    shutil.copytree(base_model, folder, ignore=shutil.ignore_patterns("manifest.json", ".foundry"))
    (folder / "model.safetensors").write_bytes(b"none")
    return folder


@pytest.fixture(scope="module")
def tokenizer(base_model):
    return AutoTokenizer.from_pretrained(base_model)


@pytest.fixture
def prepare(weightless, tmp_path):
    def prepared(script, rows=None, training=None, call=run, **flags):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        given = flags_of(script, weightless, tmp_path, rows, **training or {})
        printed = call(script, **given | {"prepare_only": True, "max_rejected": 1} | flags)
        return examples(tmp_path) if call is run else printed

    return prepared


def examples(folder, name="train"):
    return Dataset.from_file(str(folder / f"model/.foundry/work/examples/{name}.arrow")).to_list()


def reasons(folder):
    return {row["id"]: row["metadata"]["reason"] for row in records(folder / "model", "rejected")}


def trained(tokenizer, example):
    return tokenizer.decode([label for label in example["labels"] if label != -100])


def named(**rows):
    return [{"id": name, **row} for name, row in rows.items()]


def test_sft_trains_on_the_answers_in_every_shape_of_record(prepare, tokenizer):
    rows = [
        {"messages": turns("a?", "b.", "c?", "d.")},
        {"conversations": [{"from": "human", "value": "a?"}, {"from": "gpt", "value": "e."}]},
        {"Instruction": "a?", "Output ": "f."},
        {"prompt": turns("a?", "earlier", "c?"), "completion": "g."},
    ]
    found = prepare(SFT, rows)
    answers = ["b.<|im_end|>d.", "e.", "f.", "g."]
    assert [trained(tokenizer, each) for each in found] == [f"{answer}<|im_end|>" for answer in answers]
    assert found[0]["input_ids"] == tokenizer.apply_chat_template(rows[0]["messages"])["input_ids"]
    everything = prepare(SFT, rows, {"assistant_only_loss": False})
    assert [each["labels"] for each in everything] == [[-100, *each["input_ids"][1:]] for each in found]


def test_stores_packed_rows_and_exports_have_the_masks_of_raw_conversations(prepare, prepared, tmp_path):
    rng = random.Random(0)
    rows = [{"messages": turns(*rng.choices([*WORDS[:9], "<|im_end|>"], k=2 * rng.randint(1, 3)))} for _ in range(40)]
    run(ENCODE, input=write(tmp_path / "raw.jsonl", rows), output=tmp_path / "tokens", tokenizer=prepared / "tok")
    run(PACK, input=tmp_path / "tokens", output=tmp_path / "packed", seq_len=200)
    run(EXPORT, input=tmp_path / "packed", output=tmp_path / "exported.jsonl")
    raw = sorted(map(json.dumps, prepare(SFT, rows)))
    assert len(raw) == 40
    for name in ("tokens", "packed", "exported.jsonl"):
        assert sorted(map(json.dumps, prepare(SFT, input=tmp_path / name))) == raw
    assert "another chat template" in prepare(SFT, input=tmp_path / "packed", chat_template="bare", call=refused)
    assert "holds no conversation" in prepare(SFT, input=prepared / "tokens", call=refused)
    assert "only sft.py takes" in prepare(DPO, input=tmp_path / "tokens", call=refused)
    run(BPE, input=prepared / "raw", output=tmp_path / "other", vocab_size=390)
    run(ENCODE, input=tmp_path / "raw.jsonl", output=tmp_path / "foreign", tokenizer=tmp_path / "other")
    assert "another tokenizer" in prepare(SFT, input=tmp_path / "foreign", call=refused)


def test_bad_conversations_are_counted_with_their_reasons(prepare, tmp_path):
    user, assistant = turns("a?", "b.")
    rows = named(
        good={"messages": [user, assistant]},
        masked={"input_ids": [9, 10, 11], "assistant_masks": [0, 1, 1]},
        swapped={"messages": [assistant, user]},
        doubled={"messages": [user, assistant, assistant]},
        unknown={"messages": [user, {"role": "narrator", "content": "c"}]},
        unanswered={"messages": [user]},
        silent={"messages": turns("a?", " ")},
        long={"messages": turns("a?", "b. " * 50)},
        text={"text": "no conversation"},
        shifted={"input_ids": [9, 10, 11], "labels": [10, 11, -100]},
        foreign={"input_ids": [9, 4000], "labels": [-100, 4000]},
        unmasked={"input_ids": [9, 10]},
    )
    assert len(prepare(SFT, rows, {"max_length": 40})) == 2
    assert reasons(tmp_path) == {
        **dict.fromkeys(["swapped", "doubled", "unknown"], "wrong_roles"),
        **dict.fromkeys(["text", "unmasked"], "wrong_fields"),
        **dict.fromkeys(["shifted", "foreign"], "wrong_ids"),
        "unanswered": "no_answer",
        "silent": "empty_turn",
        "long": "too_long",
    }
    message = prepare(SFT, rows, call=refused, max_rejected=None)
    assert "Record swapped is rejected as wrong_roles: message 1 is the assistant's, and comes first" in message
    assert "--max-rejected" in message
    assert not (tmp_path / "model").exists()


def test_truncation_that_leaves_no_answer_is_rejected(prepare, tmp_path):
    rows = named(answer={"messages": turns("a?", "b. " * 50)}, prompt={"messages": turns("a? " * 50, "b.")})
    (kept,) = prepare(SFT, rows, {"max_length": 40}, overlong="truncate")
    assert len(kept["input_ids"]) == len(kept["labels"]) == 40
    assert reasons(tmp_path) == {"prompt": "answer_cut_off"}
    assert "truncated 1" in (tmp_path / "model/logs/stage.log").read_text()


@pytest.mark.parametrize("script", TRAINERS)
def test_an_input_with_nothing_to_train_on_is_refused(script, prepare, tmp_path):
    assert "nothing to train on" in prepare(script, [{"text": "plain"}], call=refused, prepare_only=False)
    assert "holds no records" in prepare(script, input=write(tmp_path / "empty.jsonl", b""), call=refused)


@pytest.mark.parametrize("script", [DPO, REWARD])
def test_pairs_that_a_cut_would_spoil_are_counted(script, prepare, tmp_path):
    """A cut can remove the answers, or all that tells them apart."""
    long = "b. " * 50
    rows = named(
        good={"prompt": "a?", "chosen": "b.", "rejected": "c."},
        early={"prompt": "a?", "chosen": f"yes {long}", "rejected": f"no {long}"},
        late={"prompt": "a?", "chosen": f"{long} yes", "rejected": f"{long} no"},
        prompt={"prompt": long, "chosen": "b.", "rejected": "c."},
        same={"prompt": "a?", "chosen": "b.", "rejected": [{"role": "assistant", "content": "b."}]},
        apart={"chosen": turns("a?", "b."), "rejected": turns("c?", "b.")},
        user={"prompt": turns("a?", "b."), "chosen": "c.", "rejected": "d."},
        empty={"prompt": "a?", "chosen": "", "rejected": "c."},
    )
    always = {"same": "identical", "apart": "different_prompts", "user": "wrong_roles", "empty": "empty_turn"}
    assert len(prepare(script, rows, {"max_length": 40})) == 1
    assert reasons(tmp_path) == always | dict.fromkeys(["early", "late", "prompt"], "too_long")
    _, cut = prepare(script, rows, {"max_length": 40}, overlong="truncate")
    assert reasons(tmp_path) == always | {"late": "difference_cut_off", "prompt": "answer_cut_off"}
    assert len(cut.get("prompt_ids", []) + cut["chosen_ids"]) == 40


def test_a_missing_prompt_is_the_pairs_shared_beginning(prepare, tokenizer):
    history = turns("a?", "b.", "c?")
    whole = {"chosen": turns("a?", "b.", "c?", "yes"), "rejected": turns("a?", "b.", "c?", "no")}
    apart = {"prompt": history, "chosen": "yes", "rejected": "no"}
    first, *others = prepare(DPO, [whole, apart, whole | {"prompt": "c?"}])
    assert others == [first, first]
    assert first["prompt_ids"] == tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(first["rejected_ids"]) == "no<|im_end|>"
    plain = [{"chosen": "The sky is blue", "rejected": "The sky is black"}]
    assert "--plain" in prepare(DPO, plain, call=refused)
    (found,) = prepare(DPO, plain, plain=True)
    assert [tokenizer.decode(ids, skip_special_tokens=True) for ids in found.values()] == [
        "The sky is",
        " blue",
        " black",
    ]
    assert found["chosen_ids"][-1] == tokenizer.eos_token_id


def test_pairs_in_every_form_give_the_same_example(prepare, tmp_path):
    system, (user, good), (_, bad) = {"role": "system", "content": "s"}, turns("a?", "b."), turns("a?", "c.")
    parts = lambda *messages: [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in messages]  # noqa: E731
    answers = {"chosen": "b.", "rejected": "c.", "system": "s"}
    rows = [
        {"prompt": [system, user], "chosen": [good], "rejected": [bad]},
        {"conversations": [{"from": "human", "value": "a?"}]} | answers | {"chosen": {"from": "gpt", "value": "b."}},
        {"instruction": "a?", "input": ""} | answers,
        {"question": "a?"} | answers,
        {"messages": [user, good]} | answers,
        {"chosen_messages": parts(system, user, good), "rejected_messages": parts(system, user, bad)},
        {"input": {"messages": [system, user]}, "preferred_output": [good], "non_preferred_output": [bad]},
        {"chosen": "\n\nHuman: a?\n\nAssistant: b.", "rejected": "\n\nHuman: a?\n\nAssistant: c.", "system": "s"},
    ]
    for script in (REWARD, DPO):
        first, *others = prepare(script, rows)
        assert others == [first] * 7
    run("data/filters/conversations", input=write(tmp_path / "all.jsonl", rows), output=tmp_path / "tidy")
    assert prepare(DPO, input=tmp_path / "tidy") == [first] * 8
    assert "it is a preference pair" in prepare(SFT, rows[:3], call=refused)


def test_both_answers_of_a_pair_follow_one_prompt_under_a_template_with_modes(prepare, tokenizer):
    thinking = [{"role": "assistant", "content": "b.", "reasoning_content": "Hm."}]
    rows = [{"prompt": turns("a?", "b.", "c?"), "chosen": chosen, "rejected": "c."} for chosen in (thinking, "b.")]
    mixed, plain = (
        [tokenizer.decode(ids) for ids in each.values()]
        for each in prepare(DPO, rows, chat_template=STOCK["qwen3_5_think"])
    )
    assert mixed[0].endswith("assistant\n<think>\n") and plain[0] == mixed[0] + "\n</think>\n\n"
    assert mixed[1:] == ["Hm.\n</think>\n\nb.<|im_end|>", "\n</think>\n\nc.<|im_end|>"]
    assert plain[1:] == ["b.<|im_end|>", "c.<|im_end|>"]


def test_sft_makes_an_example_for_each_answer_and_holds_them_out_together(prepare, tokenizer, tmp_path):
    rows = [{"messages": turns(f"{word}?", "b.", "c?", "d.")} for word in WORDS[:20]]
    training = {"chat_template_kwargs": {"enable_thinking": False}}
    kept = prepare(SFT, rows, training, chat_template=STOCK["qwen3"], holdout=0.3)
    held = examples(tmp_path, "held-out")
    assert [trained(tokenizer, each) for each in kept + held] == ["b.<|im_end|>", "d.<|im_end|>"] * 20
    assert len(held) == 2 * len(read_jsonl(tmp_path / "model/holdout.jsonl.gz")) > 0


def test_a_marked_answer_is_not_learnt_when_all_tokens_are(prepare, tokenizer):
    messages = turns("a?", "wrong", "c?", "d.")
    messages[1]["loss"] = False
    (found,) = prepare(SFT, [{"messages": messages}], {"assistant_only_loss": False})
    assert trained(tokenizer, found) == "d.<|im_end|>"


@pytest.mark.parametrize("script", TRAINERS)
def test_tools_that_the_template_drops_stop_every_trainer(script, prepare):
    row = {"prompt": "a?", "tools": '[{"name": "search"}]'}
    row |= {"completion": "b."} if script == SFT else {"chosen": "b.", "rejected": "c."}
    assert "The input has tools, " in prepare(script, [row], chat_template=STOCK["smollm2"], call=refused)


def test_a_saved_holdout_shares_no_prompt_with_training_and_is_a_valid_input(prepare, tmp_path):
    rows = [{"messages": turns(f"{WORDS[n % 30]}?", WORDS[n])} for n in range(120)]
    kept, held = prepare(SFT, rows, holdout=0.3), examples(tmp_path, "held-out")
    saved = shutil.copy(tmp_path / "model/holdout.jsonl.gz", tmp_path)
    asked = {row["messages"][0]["content"] for row in read_jsonl(tmp_path / "holdout.jsonl.gz")}
    assert (len(held), len(kept)) == (4 * len(asked), 120 - 4 * len(asked))
    assert 3 <= len(asked) <= 15
    assert "Every prompt of --validation is also in --input" in prepare(SFT, rows, validation=saved, call=refused)
    prepare(SFT, rows, validation=[saved, write(tmp_path / "new.jsonl", [{"messages": turns("New?", "Yes")}])])
    assert examples(tmp_path, "held-out")[:-1] == held
    assert f"{len(held)} examples share their prompt" in (tmp_path / "model/logs/stage.log").read_text()
    assert "Change the share" in prepare(SFT, chats(2), holdout=1e-9, call=refused)


def test_a_spreadsheet_gives_the_examples_of_the_clean_file(prepare, tmp_path):
    table = "\ufeffPrompt;Chosen;Rejected\r\n" + "".join(
        "{prompt};{chosen};{rejected}\r\n\r\n".format(**row) for row in pairs(5)
    )
    assert prepare(DPO, input=write(tmp_path / "pairs.csv", table.encode())) == prepare(DPO, pairs(5))


def test_prompts_that_grpo_cannot_use_are_counted(prepare, tmp_path):
    rows = named(
        good={"messages": turns("a?", "left out")},
        long={"prompt": "a? " * 50},
        answered={"prompt": turns("a?", "b.")},
    )
    (kept,) = prepare(GRPO, rows, {"max_prompt_length": 40})
    assert json.loads(kept["chat"])["messages"] == turns("a?")
    assert reasons(tmp_path) == {"long": "too_long", "answered": "wrong_roles"}
    assert "give --reward" in prepare(GRPO, reward="gym", call=refused)


@pytest.mark.parametrize(
    ("script", "assignment", "message"),
    [
        (SFT, "training.lerning_rate=1", "Did you mean 'learning_rate'?"),
        (SFT, "training.learning_rate=fast", "must be a number"),
        (SFT, "training.per_device_train_batch_size=0", "must be above 0"),
        (SFT, "training.lr_scheduler_type=cosin", "Did you mean 'cosine'?"),
        (SFT, "training.report_to=wandb", "Use [tracking]"),
        (SFT, "training.max_length=9999", "the model has 256 positions"),
        (SFT, "training.packing_strategy=wrapped", "see another"),
        (SFT, "training.model_init_kwargs.token=secret", "cannot hold 'token'"),
        (SFT, "training.model_init_kwargs.dtype=bfloat16", "round small updates away"),
        (SFT, "training.train_sampling_strategy=group_by_length", "another order"),
        (SFT, "lora.lora_bias=true", "cannot be merged"),
        (SFT, "lora.rank=4", "unknown key 'rank'"),
        (SFT, "lora.init_lora_weights=pissa", "leave the model as it is"),
        (SFT, "parallel.strategy=zero", "cannot be 'zero'"),
        (SFT, "trainig.seed=1", "Did you mean 'training'?"),
        (DPO, "training.loss_type=['sigmoid','hnge']", "Did you mean 'hinge'?"),
        (DPO, "lora.train_embeddings=true", "change the reference"),
        (GRPO, "training.max_completion_length=256", "256 of them"),
        (GRPO, "training.use_vllm=true", "Give --rollouts"),
        (GRPO, "training.scale_rewards=groop", "Did you mean 'group'?"),
        (GRPO, "training.reward_weights=[1,2]", "one weight for each"),
    ],
)
def test_a_wrong_setting_is_refused_by_a_dry_run(script, assignment, message, prepare):
    assert message in prepare(script, call=refused, set=assignment, dry_run=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("alignment/configs/*.toml")), ids=lambda path: path.stem)
def test_the_shipped_configs_pass_a_dry_run_that_writes_nothing(path, weightless, tokenizer, tmp_path):
    script = f"alignment/{path.stem.removeprefix('tiny-').split('-')[0]}"
    flags = flags_of(script, weightless, tmp_path) | {"config": path, "dry_run": True}
    if "distill" in script:
        flags["teacher"] = shutil.copytree(weightless, tmp_path / "teacher")
        change(flags["teacher"], "generation_config", eos_token_id=tokenizer.convert_tokens_to_ids("<|im_end|>"))
    printed = run(script, **flags, set="training.model_init_kwargs.max_position_embeddings=8192")
    assert json.loads(printed[printed.index("{\n") :])["action"] == "run"
    assert not (tmp_path / "model").exists()


def test_wrong_models_templates_and_rewards_are_named(prepare, prepared, weightless, tmp_path):
    assert "holds no model" in prepare(SFT, model=prepared / "tok", call=refused)
    assert "cannot be loaded" in prepare(SFT, prepare_only=False, call=refused)
    assert "Did you mean 'chatml'?" in prepare(SFT, chat_template="chatlm", call=refused)
    endless = write(tmp_path / "t.jinja", b"{% for m in messages %}{{ m.content }}\n{% endfor %}")
    assert "would not learn to stop" in prepare(SFT, chat_template=endless, call=refused)
    assert "is no reward model" in prepare(GRPO, reward=weightless, call=refused)
    assert "Did you mean 'reward'?" in prepare(GRPO, reward=f"{tmp_path}/letters.py:rewrd", call=refused)
    lone = write(tmp_path / "lone.py", b"def reward(text): return 1")
    assert "must take (row, completion)" in prepare(GRPO, reward=lone, call=refused)
    assert "divisible by num_generations" in prepare(GRPO, None, {"num_generations": 3}, refused, prepare_only=False)


if __name__ == "__main__":
    main(__file__)
