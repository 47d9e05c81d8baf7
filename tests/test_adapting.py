"""adapt.toml's laptop preset, on a tiny instructed model and a made-up second language."""

import csv
import json
from functools import partial
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from llm_foundry.tools.pipeline.recipe import read_recipe

from adaptation_helpers import build_originals, foreign
from alignment_helpers import chats, question, turns
from helpers import ROOT, WORDS, documents, main, manifest, records, refused, run, write
from model_helpers import TRANSPLANT, loaded

pytestmark = pytest.mark.xdist_group("adapting")
RUN, ADAPT = "tools/run", ROOT / "tools/recipes/adapt.toml"


@pytest.fixture(scope="module")
def originals(prepared, build_once):
    return build_once("originals", partial(build_originals, prepared))


def settings(originals, **changes):
    sizes = {"add": 150, "passages": 160, "max_new_tokens": 64, "seq_len": 128, "own_texts": 100, "own_chats": 48}
    values = {"model": originals / "instruct", "language": "el", "input": originals / "text.jsonl", "own_prompts": 8}
    values |= sizes | {"steps": 80, "set": "training.learning_rate=3e-3"} | changes
    return ["--preset", "laptop", "--set", *(f"{name}={value}" for name, value in values.items())]


def figures(folder):
    steps = json.loads((folder / "comparison/adaptation.json").read_text())["steps"]
    return {step["model"]: step["figures"] for step in steps}


def assert_adapted(folder, originals):
    found, original = figures(folder)["adapted"], figures(folder)["original"]
    assert found["new_tokens"]["change"] > 0.5 and found["new_bits_per_byte"]["change"] < -0.5
    assert found["old_bits_per_byte"]["change"] < 0.02
    assert found["old_ended"]["value"] >= original["old_ended"]["value"] - 0.15 > 0.5
    old, new = (AutoTokenizer.from_pretrained(each) for each in (originals / "instruct", folder / "adapted"))
    assert new.chat_template == old.chat_template and old.get_vocab().items() < new.get_vocab().items()
    prompt = new.apply_chat_template(turns(question(5000)), add_generation_prompt=True, return_tensors="pt")
    reply = loaded(folder / "adapted").generate(**prompt, max_new_tokens=30)[0, prompt.input_ids.shape[1] :]
    assert new.decode(reply).startswith("The end") and new.decode(reply[-1]) == "<|im_end|>"


def test_the_laptop_preset_teaches_a_language_and_keeps_the_old_one(originals, tmp_path):
    words = [ADAPT, *settings(originals, chats=originals / "chats.jsonl"), "--output", tmp_path]
    run(RUN, *words)
    assert_adapted(tmp_path, originals)
    assert list(figures(tmp_path)) == ["original", "transplanted", "trained", "sft", "adapted"]
    for held_out, clean in (("held-out", "clean"), ("old-held-out", "old-clean")):
        unseen, trained = ({row["text"] for row in records(tmp_path / name)} for name in (held_out, clean))
        assert unseen and not unseen & trained
    assert "Tokens saved" in (tmp_path / "report/report.html").read_text()
    before = manifest(tmp_path / "adapted")
    run(RUN, *words)
    assert manifest(tmp_path / "adapted") == before


@pytest.mark.full
def test_with_a_base_model_the_chat_vector_brings_the_answers_back(originals, tmp_path):
    replay = write(tmp_path / "old.jsonl", documents(200, "old", 1))
    given = {"base": originals / "base", "replay": replay, "replay_chats": write(tmp_path / "own.jsonl", chats(200))}
    run(RUN, ADAPT, *settings(originals, **given), output=tmp_path / "run")
    assert_adapted(tmp_path / "run", originals)
    assert list(figures(tmp_path / "run")) == ["original", "transplanted", "trained", "merged", "adapted"]


def test_a_base_that_does_not_fit_the_model_is_refused_before_any_step(originals, tmp_path):
    config = AutoConfig.from_pretrained(originals / "base")
    config.intermediate_size *= 2
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "wider")
    AutoTokenizer.from_pretrained(originals / "base").save_pretrained(tmp_path / "wider")
    for base, cause in ((tmp_path / "wider", "cannot be merged"), (originals / "instruct", "the base model too")):
        message = refused(RUN, ADAPT, *settings(originals, base=base), output=tmp_path / "run")
        assert "merged: the chat vector needs" in message and cause in message
        assert not (tmp_path / "run/held-out").exists()
    run(RUN, ADAPT, *settings(originals, base=originals / "base"), "--dry-run", output=tmp_path / "run")


@pytest.mark.full
def test_the_laptop_preset_runs_on_slurm(originals, cluster, tmp_path):
    words = [ADAPT, *settings(originals, chats=originals / "chats.jsonl"), "--output", tmp_path / "run"]
    result = cluster.foundry(RUN, *words, "--executor", "slurm", "--wait")
    assert result.returncode == 0, result.stderr
    assert_adapted(tmp_path / "run", originals)


@pytest.mark.full
def test_the_benchmark_compares_variants_at_equal_tokens(originals, tmp_path):
    flags = {"model": originals / "instruct", "input": originals / "text.jsonl", "language": "el", "vocab_size": 400}
    old_text = write(tmp_path / "old.jsonl", documents(20, "old", 1))
    variables = settings(originals)[6:]  # those after the model, the language and the input
    printed = run("tools/benchmarks/adaptation", old_text=old_text, output=tmp_path / "out", set=variables, **flags)
    found = json.JSONDecoder().raw_decode(printed, printed.index('{\n  "machine"'))[0]
    tokens, models = found["trained_on_tokens"], found["models"]
    assert len(tokens) == 5 and max(tokens.values()) < 1.15 * min(tokens.values())
    assert models["no-extension"]["new_tokens"][1] == 0 < models["adapted"]["new_tokens"][1]
    assert models["adapted"]["old"][0] < models["no-replay"]["old"][0] < models["continued-pretraining"]["old"][0]


def test_learned_rows_predict_the_language_better_than_the_mean(originals, tmp_path):
    flags = {"input": write(tmp_path / "text.jsonl", documents(300, sentences=2)), "tokenizer": originals / "base"}
    run("tokenizer/extend", add=100, output=tmp_path / "tok", **flags)
    run(TRANSPLANT, model=originals / "base", tokenizer=tmp_path / "tok", output=tmp_path / "mean")
    run(TRANSPLANT, model=originals / "base", output=tmp_path / "learned", **flags | {"tokenizer": tmp_path / "tok"})
    ids = AutoTokenizer.from_pretrained(tmp_path / "tok")(" ".join(WORDS[::40]), return_tensors="pt").input_ids
    learned, mean = (loaded(tmp_path / name)(ids, labels=ids).loss for name in ("learned", "mean"))
    assert learned < mean - 0.05


@pytest.mark.parametrize(
    ("given", "gone"),
    [
        ({"replay": "old", "replay_chats": "own", "prompts": "own"}, {"own/text", "own/chats", "own/prompts"}),
        ({"add": "0"}, {"tokenizer", "transplanted"}),
        ({"replay_weight": "0"}, {"tokens/replay", "packed/replay"}),
        ({"base": "base"}, {"tokens/chats", "packed/chats"}),
    ],
)
def test_steps_are_left_out_and_later_ones_take_what_came_before(tmp_path, given, gone):
    usual = {"model": "model", "language": "pt", "input": "text"}
    whole, part = ({step.name: step for step in read_recipe(ADAPT, tmp_path, usual | each)} for each in ({}, given))
    assert whole.keys() - part.keys() == gone
    assert not any(str(tmp_path / name) in word for name in gone for step in part.values() for word in step.argv)
    assert f"model.name_or_path={'model' if 'add' in given else tmp_path / 'transplanted'}" in part["trained"].argv
    assert str(tmp_path / ("merged" if "base" in given else "trained")) in part["adapted"].argv


def test_a_table_and_a_few_long_files_are_held_out_by_document(tmp_path):
    new, old = [foreign(seed) for seed in range(200)], [row["text"] for row in documents(200, sentences=1)]
    with (tmp_path / "new.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows([("number", "body"), *enumerate(new)])
    for number in range(12):
        write(tmp_path / f"old books/{number}.txt", "\n\n".join(old[number::12]).encode())
    given = ["language=el", f"input={tmp_path}/new.csv", "text_key=body", f"replay={tmp_path}/old books"]
    words = [
        ADAPT,
        "--output",
        tmp_path / "run",
        "--preset",
        "laptop",
        "--until",
        "clean",
        "old-clean",
        "--set",
        *given,
    ]
    assert "12 document(s), too few" in refused(RUN, *words, "--dry-run")
    run(RUN, *words, "replay_split_text=paragraph")
    for texts, names in ((new, ("held-out", "clean")), (old, ("old-held-out", "old-clean"))):
        unseen, trained = ({row["text"] for row in records(tmp_path / "run" / name)} for name in names)
        assert unseen and not unseen & trained and unseen | trained == set(texts)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["language=pt"], "--set model=VALUE"),
        (["model=model"], "--set language=VALUE"),
        (["model=model", "language=hindi"], "Unknown language 'hindi'"),
    ],
)
def test_a_missing_variable_or_an_unknown_language_is_refused_at_the_start(tmp_path, given, message):
    assert message in refused(RUN, ADAPT, "--output", tmp_path / "a=b", "--set", "input=text", *given)


def test_no_chat_that_is_trained_on_quotes_what_is_scored(tmp_path):
    def talks(name, questions):
        return write(tmp_path / name, [{"messages": turns(each, "Yes.")} for each in questions])

    texts, old = [foreign(seed) for seed in range(200)], [row["text"] for row in documents(3, sentences=3)]
    given = {"model": "model", "language": "el", "input": write(tmp_path / "a.jsonl", [{"text": it} for it in texts])}
    given |= {"chats": talks("new.jsonl", texts), "replay_chats": talks("old.jsonl", old)}
    given |= {"prompts": write(tmp_path / "prompts.csv", f'instruction\n"{old[0]}"\n'.encode())}
    given |= {"test_sets": write(tmp_path / "quiz.jsonl", [{"question": old[1]}])}
    assignments = [f"{name}={value}" for name, value in given.items()]
    run(RUN, ADAPT, "--output", tmp_path / "run", "--until", "clean-chats", "old-clean-chats", "--set", *assignments)
    steps = {step.name: step for step in read_recipe(ADAPT, tmp_path / "run", {k: str(v) for k, v in given.items()})}
    unseen = {row["text"] for row in records(tmp_path / "run/held-out")}
    for name, wanted in {"sft": {*texts, old[2]} - unseen, "adapted": {old[2]}, "tokens/chats": {old[2]}}.items():
        inputs = steps[name].script.parser().parse(steps[name].argv).input
        assert {row["messages"][0]["content"] for each in inputs for row in records(Path(each))} == wanted


def test_every_trainer_shards_the_model_and_one_variable_turns_reasoning_off(tmp_path):
    given = {"model": "model", "language": "pt", "chats": "chats", "thinking": "false"}
    flags = {step.name: step.script.parser().parse(step.argv) for step in read_recipe(ADAPT, tmp_path, given)}
    assert {flags[name].sections["parallel"]["strategy"] for name in ("trained", "sft", "adapted")} == {"fsdp"}
    assert flags["own/chats"].thinking is flags["own/prompts"].thinking is False
    assert flags["replies"].model_args == [("enable_thinking", False)]


if __name__ == "__main__":
    main(__file__)
