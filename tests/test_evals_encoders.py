"""Masked models in evals/run.py: pseudo-log-likelihood against a plain loop, and the fine-tuning probe."""

import json
import math
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

from llm_foundry.evals.benchmarks.catalogue import read_suite_entries
from llm_foundry.evals.benchmarks.labelled import read_labelled
from llm_foundry.evals.reporting.leaderboard import read_leaderboard
from llm_foundry.evals.results.statistics import build_probe_statistic
from llm_foundry.evals.results.store import ScoreStore
from llm_foundry.evals.scoring.masked import PseudoLikelihoodLM
from llm_foundry.evals.scoring.pretrained import build_text_tokenizer
from llm_foundry.evals.scoring.settings import EvalSettings
from llm_foundry.evals.selection.stage import _format_suite

from encoder_helpers import minimal_pairs, reviews
from evals_helpers import CHOICE, REPORT, RUN, definition, own_benchmarks, planned, quiz, result_of, scores
from helpers import ENCODE, TRAIN, WORDS, call, main, prose, refused, run, write
from model_helpers import saved_model
from training_helpers import run_flags

pytestmark = pytest.mark.xdist_group("evals")

ROBERTA, DISTILBERT = "FacebookAI/roberta-base", "distilbert/distilbert-base-uncased"
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
QUICK = {"probe_seeds": 2, "probe_epochs": 6, "probe_learning_rate": 5e-3}


@pytest.fixture(scope="module")
def encoder(prepared, tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("encoder"), prepared / "tok", "roberta")


@torch.no_grad()
def plain_loop(model, tokenizer, ids, places):
    total = 0.0
    for place in places:
        masked = torch.tensor([[*ids[:place], tokenizer.mask_token_id, *ids[place + 1 :]]])
        total += model(masked).logits[0, place].log_softmax(-1)[ids[place]].item()
    return total


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def from_hub(name):
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")


def random_twin(name, folder):
    torch.manual_seed(0)
    for part in (from_hub(name), AutoModelForMaskedLM.from_config(AutoConfig.from_pretrained(name))):
        part.save_pretrained(folder)
    return folder


def labelled(count, seed=0):
    """The last words give the label away. A quarter of the rows are `no`."""
    rng = random.Random(seed)
    rows = [("no", " and" * 4) if number % 4 == 0 else ("yes", " with" * 4) for number in range(count)]
    return [{"text": f"The {rng.choice(WORDS)}{word}", "label": label} for label, word in rows]


# Pseudo-log-likelihood


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "deberta-v2", "electra", "distilbert"])
def test_batches_equal_a_loop_that_masks_one_token_at_a_time(kind, prepared):
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    ids = {f"{role}_token_id": tokenizer.eos_token_id for role in ("bos", "eos", "cls", "sep")}
    sizes = TINY | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(kind, **sizes, **ids)).eval()
    rng, asked, expected = random.Random(kind), [], []
    for number in range(6):
        context, answer = " ".join(rng.choices(WORDS, k=number % 3)), f" {rng.choice(WORDS)}"
        whole = tokenizer.encode(context + answer)
        places = range(len(tokenizer.encode(context)), len(whole))
        expected.append(plain_loop(model, tokenizer, [*whole, tokenizer.eos_token_id], places))
        asked.append((f"{context} ", answer[1:]) if number % 2 else (context, answer))
    shapes = set()
    model.register_forward_hook(lambda _, __, output: shapes.add(output.logits.shape[:2]))
    for size in ("auto", 3):
        found = PseudoLikelihoodLM(model, tokenizer, EvalSettings(), size).loglikelihood(requests(*asked))
        assert [value for value, _ in found] == pytest.approx(expected, abs=1e-3)
    assert {places for _, places in shapes} == {1} and max(rows for rows, _ in shapes) > 3


def test_long_text_is_scored_in_windows_and_long_prompts_are_cut(encoder):
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(encoder), AutoTokenizer.from_pretrained(encoder)
    scorer, end = PseudoLikelihoodLM(model, tokenizer, EvalSettings(), "auto"), [tokenizer.eos_token_id]
    assert scorer.max_length == 64 - tokenizer.pad_token_id - 1
    room, ids = scorer.max_length - 1, tokenizer.encode(text := prose(1, 3))
    whole, rest = divmod(len(ids), room)
    assert whole and rest
    expected = sum(plain_loop(model, tokenizer, ids[n * room :][:room] + end, range(room)) for n in range(whole))
    expected += plain_loop(model, tokenizer, ids[-room:] + end, range(room - rest, room))
    assert scorer.loglikelihood_rolling(requests((text,), ("",))) == pytest.approx([expected, 0], abs=1e-3)
    assert scorer.counts["prompts_cut"] == 0

    (cut, _), _ = scorer.loglikelihood(requests((text[:-1], "."), ("The", " of")))
    assert cut == pytest.approx(plain_loop(model, tokenizer, ids[-room:] + end, [room - 1]), abs=1e-4)
    assert scorer.counts["prompts_cut"] == 1


@pytest.mark.parametrize("name", [ROBERTA, DISTILBERT])
def test_stock_tokenizers_keep_their_markers_and_a_typed_mask_is_text(name):
    texts, prefix, suffix = build_text_tokenizer(tokenizer := from_hub(name), None)
    assert prefix + texts.encode("A cat.", add_special_tokens=False).ids + suffix == tokenizer.encode("A cat.")
    assert texts.encode("A cat.", "A dog.").ids == tokenizer.encode("A cat.", "A dog.")
    assert tokenizer.mask_token_id not in texts.encode(f"A {tokenizer.mask_token}.").ids


def test_text_in_a_script_that_the_tokenizer_lacks_is_counted(tmp_path):
    model = saved_model(tmp_path / "model", from_hub(DISTILBERT), "bert")
    text = write(tmp_path / "text.jsonl", [{"text": "ሰላም ለዓለም"}, {"text": "Hello."}])
    assert "of 2 requests, unknown 1" in run(RUN, model=model, benchmarks=text, output=tmp_path / "out")


@pytest.mark.parametrize("kind", ["roberta", "modernbert"])
def test_our_checkpoints_are_scored_and_generation_is_refused(kind, prepared, tmp_path):
    run(ENCODE, input=prepared / "raw", output=tmp_path / "windows", tokenizer=prepared / "tok", max_length=32)
    sizes = TINY | {"model_type": kind, "max_position_embeddings": 40}
    flags = run_flags(prepared, tmp_path, sizes, max_steps=4, save_steps=2)
    run(TRAIN, **flags | {"datasets": tmp_path / "windows", "validation": None})
    own, out = own_benchmarks(tmp_path / "own", 3), tmp_path / "out"
    definition(own, "defined", quiz(3), **CHOICE)
    write(own / "pairs.jsonl", minimal_pairs()[:2])
    flags = {"include_path": own, "output": out, "probe": write(tmp_path / "topics.jsonl", labelled(40))}
    flags |= QUICK | {"probe_epochs": 1, "benchmarks": ["recall", "defined", "pairs", "prose"]}
    code, printed = call(RUN, model=f"run={tmp_path / 'checkpoints'}", **flags)
    assert code == 1 and "on recall and 1 more: A masked model cannot generate text" in printed.splitlines()[-1]
    tasks = ("defined", "pairs", "prose", "topics_probe")
    assert {key[1:3] for key in scores(out)} == {(step, task) for step in (2, 4) for task in tasks}

    model = AutoModelForMaskedLM.from_pretrained(tmp_path / "model")
    tokenizer, key = AutoTokenizer.from_pretrained(tmp_path / "model"), scores(out)["run", 4, "pairs", "acc"]["result"]
    ids = [*tokenizer.encode(minimal_pairs()[0]["good"]), tokenizer.eos_token_id]
    found = ScoreStore(out).items(key)[0]["replies"][1][0][0]
    assert found == pytest.approx(plain_loop(model, tokenizer, ids, range(len(ids) - 1)), abs=1e-3)


def test_the_report_flags_an_encoder_beside_a_decoder(encoder, prepared, tmp_path):
    decoder = saved_model(tmp_path / "decoder", prepared / "tok", "gpt2", pad_token_id=None)
    flags = {"benchmarks": write(tmp_path / "pairs.jsonl", minimal_pairs()[:3]), "output": tmp_path / "out"}
    flags |= QUICK | {"probe": write(tmp_path / "topics.jsonl", labelled(100)), "batch_size": 4}
    run(RUN, model=[f"encoder={encoder}", f"decoder={decoder}"], **flags)
    assert min(row["value"] for key, row in scores(tmp_path / "out").items() if key[2] == "topics_probe") > 0.9
    run(REPORT, input=tmp_path / "out", output=tmp_path / "report")
    lines = (tmp_path / "report/report.md").read_text().splitlines()
    assert "| likelihood | exact for decoder; pseudo for encoder | pairs |" in lines
    assert any(line.startswith("| pairs") and "**different settings**: likelihood" in line for line in lines)


def test_what_a_masked_model_cannot_do_is_named(encoder, tmp_path):
    flags = {"model": encoder, "benchmarks": write(tmp_path / "pairs.jsonl", minimal_pairs()[:1])}
    for wrong, cause in [
        ({"backend": "vllm"}, "without --backend vllm"),
        ({"apply_chat_template": True}, "It is a masked model"),
        ({"max_length": 64}, "has positions for"),
        ({"max_length": 4}, "does not fit the context of 4"),
        ({"model_args": f"peft={encoder}"}, "Merge the weights"),
    ]:
        code, printed = call(RUN, **flags, **wrong, output=tmp_path / "out")
        assert code == 1 and cause in printed.splitlines()[-1]


# The probe


def test_a_probe_learns_and_is_stored_like_any_score(encoder, tmp_path):
    data, out = write(tmp_path / "topics.jsonl", labelled(120)), tmp_path / "out"
    flags = QUICK | {"model": encoder, "probe": data, "benchmarks": data, "output": out, "probe_epochs": None}
    run(RUN, **flags)
    values = {key[2:]: row["value"] for key, row in scores(out).items()}
    assert values["topics_probe", "acc"] > 0.9 and values["topics_probe", "macro_f1"] > 0.9
    assert ("topics", "bits_per_byte") in values
    result, items = result_of(out, "topics_probe")
    assert result["tasks"]["topics_probe"]["guessing"] == np.mean([item["target"] == "yes" for item in items])
    assert result["probe"]["train"] + len(items) == 120
    assert result["used"]["probe"]["epochs"] == math.ceil(200 / math.ceil(result["probe"]["train"] / 16))

    assert planned(**flags)["missing"] == {}
    assert planned(**flags | {"probe_seeds": 3})["missing"] == {str(encoder): ["topics_probe"]}
    assert planned(**flags, num_fewshot=1)["missing"] == {str(encoder): ["topics"]}
    assert planned(**flags, lid_model=write(tmp_path / "lid.bin", b"a"))["missing"] == {str(encoder): ["topics"]}

    board = read_leaderboard([out], None)
    suite = write(tmp_path / "suite.toml", _format_suite(list(board.models[0].cells.values()), tmp_path).encode())
    listed = planned(**flags | {"probe": None, "benchmarks": suite})
    assert (listed["missing"], sorted(listed["benchmarks"])) == ({}, ["topics", "topics_probe"])
    assert sorted(read_suite_entries(str(suite))) == ["topics", "topics_probe"]
    assert "a probe needs one of texts" in refused(RUN, model=encoder, probe="arc_easy", output=out)


def test_a_probe_reads_the_second_text_and_repeats_itself(prepared, tmp_path):
    model = saved_model(tmp_path / "model", prepared / "tok", "bert")
    rows = [{"text": WORDS[n], "text_pair": row["text"], "label": row["label"]} for n, row in enumerate(labelled(100))]
    rows[0]["text"] = prose(0)
    flags = QUICK | {"model": model, "probe": write(tmp_path / "pairs.jsonl", rows), "probe_epochs": 10}
    for name in "ab":
        assert "prompts_cut 1" in run(RUN, **flags, output=tmp_path / name)
    assert scores(tmp_path / "a") == scores(tmp_path / "b")
    assert scores(tmp_path / "a")[str(model), None, "pairs_probe", "acc"]["value"] > 0.9


def test_a_probe_needs_no_head_but_every_other_weight(encoder, tmp_path):
    for name, lacking in (("headless", "lm_head"), ("broken", "layer.1.output.dense.weight")):
        weights = shutil.copytree(encoder, tmp_path / name) / "model.safetensors"
        save_file({key: each for key, each in load_file(weights).items() if lacking not in key}, weights)
    flags = QUICK | {"probe": write(tmp_path / "topics.jsonl", labelled(40)), "probe_epochs": 1, "limit": 3}
    code, printed = call(RUN, model=[tmp_path / "headless", tmp_path / "broken"], **flags, output=tmp_path / "out")
    assert code == 1 and "layer.1.output.dense.weight, which would be random" in printed.splitlines()[-1]
    assert {(row["model"], row["items"]) for row in scores(tmp_path / "out").values()} == {(f"{tmp_path}/headless", 3)}


def test_a_row_keeps_its_side_and_its_copies_follow_it(tmp_path):
    rows = labelled(500)
    first = read_labelled(write(tmp_path / "a.jsonl", rows), "auto")
    assert 75 < len(first.test) < 125
    more = rows + [row | {"text": f" {row['text'].upper()}!".replace(" ", "  ")} for row in rows] + labelled(100, 1)
    random.Random(0).shuffle(more)
    second = read_labelled(write(tmp_path / "b.jsonl", more), "auto")
    assert set(first.test) < set(second.test) and set(first.train) < set(second.train)
    words = [{tuple(each.texts[0].lower().strip("!").split()) for each in own} for own in (second.train, second.test)]
    assert not words[0] & words[1]


def test_a_given_split_is_kept_less_the_training_rows_that_leak(tmp_path):
    table = "My data\r\n\r\nPremise;Hypothesis;LABEL;Split\r\na;b;1;Train\r\nc;d;0.0;train\r\nF;e.;1;train\r\n"
    table += "e;f;1.0;dev\r\ng;h;0;dev\r\n"
    data = read_labelled(write(tmp_path / "a.csv", table.encode("utf-8-sig")), "auto")
    assert [[each.texts for each in own] for own in (data.train, data.test)] == [
        [("a", "b"), ("c", "d")],
        [("e", "f"), ("g", "h")],
    ]
    assert (data.labels, data.left_out) == (["0", "1"], {"copies": 1, "validation": 0})
    data = read_labelled(write(tmp_path / "b.csv", f"{table}i;j;1;test\r\nk;l;0;test\r\n".encode()), "auto")
    assert (len(data.train), data.left_out) == (3, {"copies": 0, "validation": 2})


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda n, row: row | {"label": None} if n == 2 else row, "line 3 has no label"),
        (lambda n, row: row | {"text_pair": "b"} if n else row, "line 1 has no text_pair"),
        (lambda n, row: {"body": row["text"], "label": 1}, "has no text"),
        (lambda n, row: row | {"split": "holdout"}, "its split is 'holdout'"),
        (lambda n, row: row | {"split": "train"}, "0 row(s) to score"),
        (lambda n, row: row | {"label": "same"}, "fewer than two labels"),
        (lambda n, row: row | {"label": n % 25 / 5}, "neither numbers nor free text"),
    ],
)
def test_a_bad_labelled_file_is_refused_before_any_work(change, cause, encoder, tmp_path):
    data = write(tmp_path / "a.jsonl", [change(n, row) for n, row in enumerate(labelled(100))])
    assert cause in refused(RUN, model=encoder, probe=data, output=tmp_path / "out", dry_run=True)


def simulated_items(rng, count, skills):
    labels = rng.integers(3, size=count)
    is_right = rng.random((count, 1)) < skills  # hard items are hard for every seed
    predictions = np.where(is_right, labels[:, None], (labels[:, None] + 1) % 3)
    return [{"label": int(a), "predictions": b.tolist()} for a, b in zip(labels, predictions, strict=True)]


def test_the_metrics_are_scikit_learns_and_the_error_has_the_seeds_spread():
    from sklearn.metrics import accuracy_score, f1_score

    items = simulated_items(np.random.default_rng(0), 400, np.array([0.6, 0.7, 0.9]))
    labels, predictions = [item["label"] for item in items], np.array([item["predictions"] for item in items])
    for metric, score in (("macro_f1", lambda *pair: f1_score(*pair, average="macro")), ("acc", accuracy_score)):
        statistic, expected = build_probe_statistic(items, metric), [score(labels, own) for own in predictions.T]
        assert statistic.by_seed == pytest.approx(expected)
        assert statistic.value() == pytest.approx(np.mean(expected))
    by_item = (predictions == np.array(labels)[:, None]).mean(1)
    variance = by_item.var() / 400 + np.var(expected, ddof=1) / 3
    assert statistic.stderr() == pytest.approx(math.sqrt(variance), rel=0.02)


def test_the_luck_of_seeds_seldom_passes_for_a_difference():
    """Two equal models, whose seeds differ far more than their many items can explain."""
    rng, false_alarms = np.random.default_rng(0), 0
    for _ in range(20):
        sides = (simulated_items(np.random.default_rng(1), 300, rng.normal(0.7, 0.1, 5)) for _ in "ab")
        first, second = (build_probe_statistic(items, "acc").resample(0) for items in sides)
        low, high = np.percentile(second - first, [2.5, 97.5])
        false_alarms += not low <= 0 <= high
    assert false_alarms <= 2


# Real models


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_real_models_know_english_grammar_and_a_random_one_does_not(tmp_path):
    pairs, out = write(tmp_path / "pairs.jsonl", rows := minimal_pairs()), tmp_path / "out"
    assert len({row["good"] for row in rows}) == 120
    models = ["distilbert/distilgpt2", ROBERTA, f"random={random_twin(ROBERTA, tmp_path / 'random')}"]
    run(RUN, model=models, benchmarks=pairs, output=out)
    found = {key[0]: row for key, row in scores(out).items() if key[3] == "acc"}
    print({name: (row["value"], row["stderr"]) for name, row in found.items()})
    assert found[models[0]]["value"] > 0.8 and found[ROBERTA]["value"] > 0.8 and found["random"]["value"] < 0.65

    model, tokenizer = AutoModelForMaskedLM.from_pretrained(ROBERTA), from_hub(ROBERTA)
    stored = [item["replies"][1][0][0] for item in ScoreStore(out).items(found[ROBERTA]["result"])[::10]]
    encoded = [tokenizer.encode(row["good"]) for row in rows[::10]]
    expected = [plain_loop(model, tokenizer, ids, range(1, len(ids) - 1)) for ids in encoded]
    print("Largest difference from the plain loop:", np.abs(np.subtract(stored, expected)).max())
    assert stored == pytest.approx(expected, abs=1e-3)


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_the_probe_tells_a_pretrained_model_from_random_weights(tmp_path):
    models = [f"random={random_twin(DISTILBERT, tmp_path / 'random')}", f"pretrained={DISTILBERT}"]
    data = write(tmp_path / "reviews.jsonl", reviews())
    run(RUN, model=models, probe=data, probe_seeds=3, probe_epochs=3, output=tmp_path / "out")
    run(REPORT, input=tmp_path / "out", output=tmp_path / "report", compare=["random", "pretrained"])
    print(report := (tmp_path / "report/report.md").read_text(), json.dumps(list(scores(tmp_path / "out").values())))
    found = {key[0]: row["value"] for key, row in scores(tmp_path / "out").items() if key[3] == "acc"}
    assert found["pretrained"] > 0.85 and found["random"] < 0.65
    assert "| better |" in report


if __name__ == "__main__":
    main(__file__)
