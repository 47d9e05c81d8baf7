"""Counting tokens, subsets, trying a model, and summarising a run."""

import json
import random
import re
import shutil
from collections import Counter
from itertools import count

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.tools.generation import timing
from llm_foundry.tools.generation.stage import measure_drift

from alignment_helpers import chats, turns
from helpers import (
    CORPUS,
    ENCODE,
    PACK,
    TRAIN,
    corpus_texts,
    documents,
    jsonl,
    main,
    manifest,
    needs_corpus,
    read_jsonl,
    refused,
    run,
    snapshot,
    write,
)
from training_helpers import metrics, run_flags

pytestmark = pytest.mark.xdist_group("tools")

COUNT, SUBSET, TRY, SUMMARIZE = (f"tools/{name}" for name in ("count_tokens", "subset", "try_model", "summarize_run"))


def row_of(printed, start):
    """The cells of a printed table's last row that starts so."""
    return re.split(r"  +", [line for line in printed.splitlines() if line.startswith(str(start))][-1])


def own_count(tokenizer, texts):
    return sum(map(len, tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]))


def chat_count(tokenizer, rows):
    return sum(len(tokenizer.apply_chat_template(row["messages"], return_dict=False)) for row in rows)


def test_token_counts_are_the_tokenizers_own_for_each_input(prepared, tmp_path):
    tokenizer, rng = AutoTokenizer.from_pretrained(prepared / "tok"), random.Random(0)
    parts = ["ção", " ", "  ", "\n", "हिन्दी", "😀", "<think>", tokenizer.eos_token, "the", "12", "\t"]
    texts = ["".join(rng.choices(parts, k=rng.randrange(30))) for _ in range(200)]
    inputs = [write(tmp_path / "a.jsonl.gz", [{"text": text} for text in texts]), write(tmp_path / "b.jsonl", chats(9))]
    printed = run(COUNT, input=inputs, tokenizer=prepared / "tok", workers=1)
    tokenizer.add_tokens(["<think>"], special_tokens=True)  # so that transformers, too, leaves it as text
    expected = [own_count(tokenizer, texts), chat_count(tokenizer, chats(9))]
    assert row_of(printed, inputs[0])[1:] == ["200", f"{len(''.join(texts).encode()):,}", f"{expected[0]:,}"]
    assert [row_of(printed, start)[-1] for start in (inputs[1], "total")] == [f"{expected[1]:,}", f"{sum(expected):,}"]
    assert sorted(tmp_path.iterdir()) == inputs
    for _ in range(2):
        again = run(COUNT, input=inputs, tokenizer=prepared / "tok", output=tmp_path / "out", workers=1, tasks=2)
        assert row_of(again, "total") == row_of(printed, "total")
    assert "already finished" in again


@needs_corpus
@pytest.mark.parametrize(
    "name",
    [None, *(pytest.param(name, marks=pytest.mark.full) for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2"))],
)
def test_token_counts_on_real_text(prepared, tmp_path, name):
    name = {None: prepared / "tok", "gpt2": "openai-community/gpt2"}.get(name, name)
    tokenizer, small = AutoTokenizer.from_pretrained(name), name == prepared / "tok"
    source = CORPUS / ("text/ben_udhr.jsonl.gz" if small else "text")
    run(COUNT, input=source, tokenizer=name, output=tmp_path / "text", workers=1)
    print(expected := own_count(tokenizer, corpus_texts(*["ben_udhr"] * small)))
    assert manifest(tmp_path / "text")["counts"]["tokens"] == expected
    if tokenizer.chat_template and not small:
        run(COUNT, input=CORPUS / "chat/sft.jsonl.gz", tokenizer=name, output=tmp_path / "chat", workers=1)
        print(expected := chat_count(tokenizer, read_jsonl(CORPUS / "chat/sft.jsonl.gz")))
        assert manifest(tmp_path / "chat")["counts"]["tokens"] == expected


def test_a_tree_is_added_up_without_counting_a_token_twice(prepared, tmp_path):
    tree = shutil.copytree(prepared, tmp_path / "tree")
    shutil.copytree(prepared / "tokens", tree / "z/copy")
    (tree / "z/half/.foundry").mkdir(parents=True)
    (tree / "z/loop").symlink_to(tree)
    run(ENCODE, input=write(tmp_path / "a.jsonl", documents(2)), tokenizer=prepared / "tok", output=tree / "z/more")
    run(ENCODE, input=write(tmp_path / "b.jsonl", documents(1)), tokenizer=prepared / "tok", output=tree / "z/gone")
    shutil.rmtree(tree / "z/gone/data")
    printed = run(COUNT, input=tree)
    stored, more = (sum(len(row[0]) for row in open_dataset(str(tree / name)).rows()) for name in ("tokens", "z/more"))
    totals = {cells[1]: cells[3] for cells in map(str.split, printed.splitlines()) if cells[0] == "total"}
    assert totals == {"encode": f"{stored + more:,}", "split": f"{stored:,}", "pack": f"{stored:,}"}
    assert row_of(printed, tree / "z/half")[-1] == "unfinished"
    assert run("tools/status", tree).count("z/half") == 1  # and not again through the link
    assert "Give --tokenizer" in refused(COUNT, input=prepared / "raw")


def rows_in(folder):
    dataset = open_dataset(str(folder))
    return [tuple(tuple(array) for array in dataset.arrays(index).values()) for index in range(len(dataset))]


@pytest.mark.parametrize("method", ["spread", "first", "shuffled"])
def test_a_subset_is_whole_rows_just_within_its_budget(prepared, tmp_path, monkeypatch, method):
    for module in ("shared.tokens.dataset", "tools.corpora.subsets"):
        monkeypatch.setattr(f"llm_foundry.{module}.BLOCK", 7)
    run(ENCODE, input=write(tmp_path / "a.jsonl", chats(20)), tokenizer=prepared / "tok", output=tmp_path / "chats")
    run(PACK, input=tmp_path / "chats", output=tmp_path / "copy", seq_len=32, materialize=True, overlong="split")
    inputs, before = [f"{prepared / 'train'}:30-90", tmp_path / "copy"], snapshot(prepared)
    whole, smaller = [row for spec in inputs for row in rows_in(spec)], Counter()
    total = sum(len(row[0]) for row in whole)
    for budget in [*sorted(random.Random(method).sample(range(32, total), 3)), total]:
        run(SUBSET, input=inputs, output=tmp_path / str(budget), tokens=budget, method=method)
        rows, rest = rows_in(tmp_path / str(budget)), iter(whole)
        assert all(row in rest for row in rows)  # in the input's order, with their masks and boundaries
        assert budget - 32 < sum(len(row[0]) for row in rows) <= budget
        assert manifest(tmp_path / str(budget))["counts"]["tokens"] == sum(len(row[0]) for row in rows)
        assert smaller <= (smaller := Counter(rows))
        assert method != "first" or rows == whole[: len(rows)]
    assert rows == whole
    assert snapshot(prepared) == before


def test_spread_leaves_no_wide_gap_and_shuffled_follows_its_seed(prepared, tmp_path):
    def places(folder):
        dataset = open_dataset(str(folder))
        return [
            str(dataset._places(index)[0][1:]) + dataset._places(index)[0][0].ids.path for index in range(len(dataset))
        ]

    whole, found = places(prepared / "train"), []
    for number, flags in enumerate([{}, *({"method": "shuffled", "seed": seed} for seed in (1, 1, 2))]):
        run(SUBSET, input=prepared / "train", output=tmp_path / str(number), tokens="0.8k", **flags)
        found.append([whole.index(place) for place in places(tmp_path / str(number))])
    assert np.diff([*found[0], len(whole)]).max() < 2 * len(whole) / len(found[0])
    assert found[1] == found[2] != found[3]


def test_the_trainer_takes_a_subset_and_the_run_is_summarised(prepared, tmp_path):
    run(SUBSET, input=prepared / "train", output=tmp_path / "rows", tokens="1k")
    counts = manifest(tmp_path / "rows")["counts"]
    flags = run_flags(prepared, tmp_path, max_steps=counts["rows"], per_device_train_batch_size=1)
    run(TRAIN, **flags | {"datasets": tmp_path / "rows"})
    assert metrics(tmp_path, "tokens")[-1] == counts["tokens"]

    before = snapshot(tmp_path / "model")
    printed = run(SUMMARIZE, input=tmp_path / "model", output=tmp_path / "curves")
    (summary,) = json.loads((tmp_path / "curves/summary.json").read_text())["runs"]
    assert (summary["last_loss"], summary["best_eval_loss"]) == (
        metrics(tmp_path)[-1],
        metrics(tmp_path, "eval_loss")[0],
    )
    assert summary["hours"] * 3600 == pytest.approx(sum(metrics(tmp_path, "step_seconds")), rel=0.05)
    assert row_of(printed, "steps") == ["steps", str(counts["rows"])]
    plots = {path.stem for path in (tmp_path / "curves").glob("*.png") if path.read_bytes().startswith(b"\x89PNG")}
    assert plots == {"loss", "learning_rate", "grad_norm", "tokens_per_second"}
    assert snapshot(tmp_path / "model") == before


def test_wrong_subsets_are_refused(prepared, tmp_path):
    out = tmp_path / "out"
    for tokens in ("5.3b", 1):
        assert "It must be from one row's" in refused(SUBSET, input=prepared / "train", output=out, tokens=tokens)
    assert "not packed" in refused(SUBSET, input=prepared / "tokens", output=out, tokens=99)
    assert "given twice" in refused(SUBSET, input=[prepared / "train"] * 2, output=out, tokens=99)
    run(PACK, input=prepared / "tokens", output=tmp_path / "short", seq_len=8)
    assert "one length" in refused(SUBSET, input=[prepared / "train", tmp_path / "short"], output=out, tokens=99)
    assert not out.exists()


def test_a_running_jobs_hours_and_energy_are_as_computed_by_hand(tmp_path):
    lines = [
        {"step": 0, "eval_loss": 9},
        {"step": 1, "loss": 5, "tokens": 3_600_000, "tokens_per_second": 1000, "mfu": 0.1, "energy_kwh": 2},
        {"step": 2, "loss": None, "grad_norm": None, "eval_loss": 3},
        {"step": 3, "loss": 4, "tokens": 36_000_000, "tokens_per_second": 3000, "mfu": 0.3, "energy_kwh": 9},
    ]
    path = write(
        tmp_path / "run/metrics.jsonl", b"\xef\xbb\xbf" + jsonl(lines).replace(b"\n", b"\r\n") + b'{"step": 4, "l'
    )
    printed = run(SUMMARIZE, input=[tmp_path / "run", path], nodes=[4, 2])
    expected = {"hours": ["4", "4"], "node hours": ["16", "8"], "mfu": ["0.25"] * 2, "best eval step": ["2", "2"]}
    expected |= {"tokens per second": ["2,500"] * 2, "tokens per second per node": ["625", "1,250"]}
    expected |= {
        "steps without a finite loss": ["1", "1"],
        "energy kwh": ["9", "9"],
        "energy kwh per node": ["2.25", "4.5"],
    }
    assert {name: row_of(printed, f"{name}  ")[1:] for name in expected} == expected
    assert "line 2" in refused(SUMMARIZE, input=write(path, b'{"step": 1}\nnoise\n'))
    assert "There is no" in refused(SUMMARIZE, input=tmp_path)


@pytest.mark.parametrize("mode", ["chat", "completion"])
def test_replies_are_those_of_transformers_for_each_prompt_alone(base_model, tmp_path, mode):
    tokenizer, model = AutoTokenizer.from_pretrained(base_model), AutoModelForCausalLM.from_pretrained(base_model)
    with torch.no_grad():  # a model of four steps says the same after any prompt
        for weight in model.model.layers.parameters():
            weight.normal_(std=0.5, generator=torch.Generator().manual_seed(weight.numel()))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    prompts = ["The bada of", "Olá", "with the kibo and the end"]
    source = write(tmp_path / "a.csv", "\r\n".join(["N;Prompt", *(f"1;{text}" for text in prompts)]).encode("utf-16"))
    flags = {"model": tmp_path / "model", "input": source, "mode": mode, "max_new_tokens": 6, "language": "hi"}
    run(TRY, **flags, output=tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    for prompt, found in zip(prompts, report["replies"], strict=True):
        ids = tokenizer.encode(prompt)
        if mode == "chat":
            ids = tokenizer.apply_chat_template(turns(prompt), add_generation_prompt=True, return_dict=False)
        expected = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
        assert (found["prompt"], found["reply"]) == (prompt, tokenizer.decode(expected))
    assert len({found["reply"] for found in report["replies"]}) == 3
    with_letters = sum(any(map(str.isalpha, re.sub(r"<[\w/|]+>", "", found["reply"]))) for found in report["replies"])
    assert with_letters and report["summary"] == {"replies": 3, "cut_off": 3, "empty": 0, "drifted": with_letters}
    assert "already finished" in run(TRY, **flags, output=tmp_path / "out.json")


def test_only_a_model_that_was_pretrained_from_scratch_continues_text_unasked(base_model, tmp_path):
    def chosen(name, model, **flags):
        run(TRY, model=model, prompt="The", max_new_tokens=1, output=tmp_path / name, **flags)
        return json.loads((tmp_path / name).read_text())["settings"]["mode"]

    other = shutil.copytree(base_model, tmp_path / "other", ignore=shutil.ignore_patterns("manifest.json", ".foundry"))
    assert chosen("base.json", base_model) == "completion"
    assert chosen("other.json", other) == chosen("system.json", base_model, system_prompt="Be brief.") == "chat"


def test_speed_comes_from_the_clock_and_no_stop_token_shortens_a_row(base_model, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(base_model)
    model.generation_config.eos_token_id = list(range(400))
    for part in (model, AutoTokenizer.from_pretrained(base_model)):
        part.save_pretrained(tmp_path / "model")
    ticks = count()  # one at the start, one for the prompt, and one for each step
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    run(TRY, model=tmp_path / "model", output=tmp_path / "a.json", language="pt", max_new_tokens=4, time_batches=[1, 5])
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["summary"] == {"replies": 4, "cut_off": 0, "empty": 4, "drifted": 0}
    keys = ("new_tokens", "first_token_seconds", "later_token_seconds", "tokens_per_second")
    assert [[each[key] for key in keys] for each in report["speed"]] == [[4, 2, 1, 4 / 5], [4, 2, 1, 20 / 5]]


def test_a_batch_that_does_not_fit_is_noted_and_loses_no_other_figure(base_model, tmp_path, monkeypatch):
    from transformers import LlamaForCausalLM

    def generate(model, ids, generate=LlamaForCausalLM.generate, **settings):
        if len(ids) > 8:
            raise torch.OutOfMemoryError
        return generate(model, ids, **settings)

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
    run(TRY, model=base_model, output=tmp_path / "a.json", prompt="a", max_new_tokens=1, time_batches=[9, 2])
    large, small = json.loads((tmp_path / "a.json").read_text())["speed"]
    assert (large["out_of_memory"], small["new_tokens"]) == (True, 1)


def test_conversations_are_answered_at_their_last_question_and_wrong_prompts_refused(base_model, tmp_path):
    flags = {"model": base_model, "output": tmp_path / "a.json", "max_new_tokens": 1}
    source = write(tmp_path / "a.jsonl", [{"messages": turns("a", "b", "c", "d")}, {"text": "e"}, {"prompt": "f"}])
    assert "need --mode chat" in refused(TRY, **flags, input=source, mode="completion")
    assert "exceeds the model's context" in refused(TRY, **flags, prompt="z " * 300)
    assert "only for" in refused(TRY, **flags, language="th")
    assert "one of: body" in refused(TRY, **flags, input=write(tmp_path / "b.jsonl", [{"body": "a"}]))
    run(TRY, **flags, input=source, limit=2)
    assert [each["prompt"] for each in json.loads(flags["output"].read_text())["replies"]] == [
        turns("a", "b", "c"),
        "e",
    ]


@pytest.mark.parametrize(
    ("reply", "share", "drifted"),
    [("<think>नमन</think> 12!", 1, False), ("नमन abc", 0.5, True), ("कमल" * 3 + " a", 0.9, False), ("42", None, False)],
)
def test_drift_is_judged_by_letters_outside_markers(reply, share, drifted):
    assert measure_drift(reply, "Deva", ["</think>", "<think>"]) == {"script_share": share, "drifted": drifted}


@pytest.mark.full
def test_a_real_assistant_answers_and_an_english_one_drifts_out_of_bengali(tmp_path):
    flags = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_new_tokens": 12, "language": "bn"}
    print(run(TRY, **flags, prompt="What is the capital of France?", time_batches=[1, 4], output=tmp_path / "a.json"))
    report = json.loads((tmp_path / "a.json").read_text())
    assert "Paris" in report["replies"][0]["reply"]
    assert report["summary"] == {"replies": 1, "cut_off": 0, "empty": 0, "drifted": 1}
    assert [each["new_tokens"] for each in report["speed"]] == [12, 12]


if __name__ == "__main__":
    main(__file__)
