"""Selection without labels: learning from good examples, published classifiers, an exact share, and several ranks."""

import json
import os
import random
import shutil
import subprocess

import fasttext
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from test_annotation import ANNOTATE, LEARN, chat, scored
from transformers import AutoModelForSequenceClassification, pipeline

from llm_foundry.data.filters.classifier import ngrams, scorers
from llm_foundry.data.filters.classifier.examples import ContrastedTexts
from llm_foundry.shared.executors import pool
from llm_foundry.shared.scheduler.preemption import StopRequest

from helpers import WORDS, command, documents, main, manifest, records, refused, results, run, write
from training_helpers import on_ranks, tiny_backbone
from web_helpers import LID_MODEL

HAN = [chr(0x4E00 + number) for number in range(600)]


def made_up(name, count, favoured=(), words=WORDS[:600], length=(30, 60), space=" "):
    """Texts of the same words, of which a fifth are `favoured` ones."""
    rng = random.Random(name)

    def word():
        return rng.choice(favoured if favoured and rng.random() < 0.2 else words)

    texts = (space.join(word() for _ in range(rng.randint(*length))) for _ in range(count))
    return [{"id": f"{name}-{number}", "text": text} for number, text in enumerate(texts)]


def learn(folder, good, rest, **flags):
    files = {"positives": write(folder / "good.jsonl", good), "input": write(folder / "pool.jsonl", rest)}
    return run(LEARN, **files, output=folder / "selector", **flags)


def score(folder, rows, model, key="score", **flags):
    run(ANNOTATE, input=write(folder / "new.jsonl", rows), model=model, output=folder / "new", overwrite=True, **flags)
    return [row["metadata"][key] for row in records(folder / "new")]


def auc(folder, good, rest):
    return roc_auc_score([1] * len(good) + [0] * len(rest), score(folder, good + rest, folder / "selector"))


@pytest.fixture(scope="module")
def selector(tmp_path_factory):
    learn(folder := tmp_path_factory.mktemp("selector"), made_up("good", 60, WORDS[:20]), made_up("pool", 90))
    return folder / "selector"


@pytest.mark.parametrize("script", [{"words": WORDS[:600]}, {"words": HAN, "space": ""}], ids=["Latin", "Han"])
def test_a_selector_ranks_new_good_texts_first_and_reports_as_much(tmp_path, script):
    favoured = script["words"][:600:30]
    learn(tmp_path, made_up("good", 150, favoured, **script), made_up("pool", 150, **script))
    found = auc(tmp_path, made_up("new", 100, favoured, **script), made_up("other", 100, **script))
    assert found > 0.9
    assert manifest(tmp_path / "selector")["auc"] == pytest.approx(found, abs=0.07)


@pytest.mark.parametrize("tail", ["", " " * 30_000 + "end"], ids=["short", "longer than training keeps"])
def test_having_been_trained_on_does_not_lower_a_text_of_the_pool(tmp_path, tail):
    seen, unseen = ([{"text": row["text"] + tail} for row in made_up(name, 120)] for name in ("pool", "other"))
    learn(tmp_path, made_up("good", 100, WORDS[:20]), seen, holdout=1)
    assert auc(tmp_path, unseen, seen) == pytest.approx(0.5, abs=0.1)


def test_length_lines_and_case_teach_a_selector_nothing(tmp_path):
    def good(name):
        return [row | {"text": row["text"].upper()} for row in made_up(name, 150, length=(100, 200), space="\n")]

    assert "hardly tells" in learn(tmp_path, good("good"), made_up("pool", 150))
    assert manifest(tmp_path / "selector")["auc_of_length"] == 1
    assert auc(tmp_path, good("new"), made_up("other", 150)) == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("seed", range(5))
def test_both_classes_are_cut_to_the_same_lengths(seed):
    rng = random.Random(seed)
    sides = [["x" * rng.randint(1, rng.choice([50, 3000])) for _ in range(count)] for count in (300, 1100)]
    cut = ContrastedTexts(sides[0], [text * (1 + seed) + "y" * 40 for text in sides[1]]).cut_to_like_lengths(500, 2)
    assert (len(cut.good), len(cut.pool), max(map(len, cut.texts))) == (600, 2200, 500)
    assert cut.compute_length_auc() < 0.51


def test_positives_in_the_pool_copies_and_the_order_do_not_change_the_model(tmp_path):
    good, rest = made_up("good", 60, WORDS[:20]), made_up("pool", 90)
    planted = [{"text": row["text"].upper().replace(" ", " \r\n")} for row in good]
    learn(tmp_path / "a", good, rest, max_examples=25)
    learn(tmp_path / "b", good[::-1] + good[:9], [*planted, {"text": " "}, *rest[::-1], *rest], max_examples=25)
    assert len({(tmp_path / name / "selector/model.safetensors").read_bytes() for name in "ab"}) == 1
    counts = manifest(tmp_path / "b/selector")["counts"]
    assert (counts["read"], counts["written"], counts["positives"]) == (310, 50, 25)
    assert counts["rejected"] == {"in_positives": 60, "no_text": 1, "not_sampled": 199}


def test_which_files_are_the_positives_is_part_of_the_job(tmp_path):
    a, b, c = (write(tmp_path / f"{name}.jsonl", made_up(name, 30)) for name in "abc")
    run(LEARN, positives=a, input=[b, c], output=tmp_path / "out")
    assert "already finished" in run(LEARN, positives=a, input=[b, c], output=tmp_path / "out")
    assert "of another job" in refused(LEARN, positives=[a, b], input=c, output=tmp_path / "out")
    assert "without the positives, has 0 distinct" in refused(LEARN, positives=a, input=a, output=tmp_path / "no")
    assert "--positives has 3 distinct" in refused(LEARN, positives=f"{a}:0-10", input=b, output=tmp_path / "no")
    assert "lower --holdout" in refused(LEARN, positives=a, input=b, holdout=29, output=tmp_path / "few")
    assert "Give --model" in refused(LEARN, input=a, output=tmp_path / "no")
    run(LEARN, positives=tmp_path / "later", input=a, output=tmp_path / "no", download_only=True)
    assert not (tmp_path / "no").exists()


def test_the_buckets_equal_a_plain_loop_that_stored_weights_rely_on():
    def bucket(ngram, state=0):
        for character in ngram:
            state = (state ^ state >> 15 ^ ord(character)) * 0x9E3779B1 % 2**32
        return state >> 12

    for text in ("", "ab", "grüße aus 北京 🙂"):
        plain = [bucket(text[start : start + n]) for n in range(1, 6) for start in range(len(text) - n + 1)]
        assert ngrams.hash_ngrams(text).tolist() == plain


def test_a_score_ignores_form_and_length_and_a_scrap_is_not_the_best(selector, tmp_path):
    text = made_up("new", 1, WORDS[:20], length=(200, 200))[0]["text"]
    texts = [text, text.upper().replace(" ", "\n\n"), f"{text} " * 200, "", WORDS[0][:2]]
    plain, shouted, long, empty, scrap = score(tmp_path, [{"text": each} for each in texts], selector)
    assert max(empty, scrap) < plain == shouted == pytest.approx(long, abs=0.03)
    turns = chat(text)
    as_text = {"text": " ".join(turn["content"] for turn in turns["messages"])}
    assert len(set(score(tmp_path, [turns, as_text], selector))) == 1


def test_the_ngram_model_needs_no_torch_and_refuses_a_later_format(selector, tmp_path):
    write(tmp_path / "site/torch.py", b"raise ImportError")
    flags = {"input": selector.parent / "pool.jsonl", "workers": 1}
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(command(ANNOTATE, **flags, model=selector, output=tmp_path / "out"), env=env, check=True)
    later = shutil.copytree(selector, tmp_path / "later")
    write(later / "config.json", [json.loads((later / "config.json").read_text()) | {"format_version": 2}])
    assert "format" in refused(ANNOTATE, **flags, model=later, output=tmp_path / "no")


@pytest.mark.parametrize("seed", range(6))
def test_the_top_share_is_exact_among_ties_and_copies_in_any_files(tmp_path, seed):
    rng, share = random.Random(seed), [0.001, 0.1, 0.25, 0.5, 0.77, 0.999][seed]
    rows = [{"id": str(n), "text": str(rng.randrange(8)), "score": rng.choice([-1, 0, 0, 2.5])} for n in range(120)]
    files = [write(tmp_path / f"{n}.jsonl", part) for n, part in enumerate([rows[:7], rows[7:70], rows[70:]])]
    files.append(write(tmp_path / "unscored.jsonl", [{"text": "none"}]))
    run(ANNOTATE, input=files, output=tmp_path / "many", keep_top=share, tasks=3)
    run(ANNOTATE, input=write(tmp_path / "all.jsonl", rows), output=tmp_path / "one", keep_top=share)
    kept, count = records(tmp_path / "many"), max(1, round(120 * share))
    assert kept == records(tmp_path / "one")
    best = sorted(row["score"] for row in rows)[-count:]
    assert sorted(row["metadata"]["score"] for row in kept) == best
    assert manifest(tmp_path / "many")["threshold"] == best[0]
    *low, unscored = (row["metadata"] for row in records(tmp_path / "many", "rejected"))
    assert (len(low), unscored) == (120 - count, {"reason": "no_score"})
    assert all(row["score"] == row["measure"] <= row["limit"] == best[0] for row in low)


def test_a_stopped_selection_scores_nothing_twice_and_another_share_needs_no_model(selector, tmp_path, monkeypatch):
    files = [write(tmp_path / f"{name}.jsonl", made_up(name, 20)) for name in "abc"]
    files.append(write(tmp_path / "d.jsonl", b'{"text": "a"}\nbroken\n{"text": "b", "score": 7}\n'))
    flags, seen, call = {"input": files, "model": selector, "keep_top": "25%"}, [], scorers._NgramScorer.__call__

    def interrupted_once(scorer, batch):
        seen.append(batch[0].id)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return call(scorer, batch)

    monkeypatch.setattr(scorers._NgramScorer, "__call__", interrupted_once)
    with pytest.raises(AssertionError, match="Interrupted"):
        run(ANNOTATE, **flags, output=tmp_path / "top", tasks=1)
    run(ANNOTATE, **flags, output=tmp_path / "top", tasks=2)
    assert (seen[:4], len(seen)) == (["a-0", "b-0", "c-0", "c-0"], 5)
    assert manifest(tmp_path / "top")["counts"]["rejected"] == {"low_score": 46, "malformed": 1}
    run(ANNOTATE, input=files, model=selector, output=tmp_path / "scored")
    run(ANNOTATE, input=tmp_path / "scored", keep_top=0.25, output=tmp_path / "again")
    assert records(tmp_path / "again") == records(tmp_path / "top")
    limit = manifest(tmp_path / "top")["threshold"]
    run(ANNOTATE, input=files, model=selector, min_score=limit, output=tmp_path / "limited")
    assert records(tmp_path / "limited") == records(tmp_path / "top")


@pytest.mark.parametrize("selection", [{"keep_top": 0.3}, {"min_score": 0.2}])
def test_several_processes_share_one_file_with_the_same_bytes(selector, tmp_path, monkeypatch, selection):
    flags = {"input": write(tmp_path / "a.jsonl.gz", documents(1200)), "model": selector} | selection
    run(ANNOTATE, **flags, output=tmp_path / "one")
    opened, open_pool = [], pool.open_pool
    monkeypatch.setattr(pool, "BYTES_PER_PROCESS", 1000)
    monkeypatch.setattr(pool, "open_pool", lambda *arguments: opened.append(arguments) or open_pool(*arguments))
    run(ANNOTATE, **flags, output=tmp_path / "two", workers=2)
    assert opened
    assert results(tmp_path / "one") == results(tmp_path / "two")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"keep_top": 10}, "Write a tenth as 10%"),
        ({"keep_top": 0.1, "append": True}, "in a second command"),
        ({"keep_top": 0.1, "min_score": 0.5}, "Give one of them"),
        ({"min_score": 3}, "are probabilities"),
        ({"label": "hq"}, "pool, good"),
        ({"model": None}, "Give --model"),
        ({"model": None, "keep_top": 0.1}, "has a 'score' to rank by"),
        ({"model": LID_MODEL, "keep_top": 0.1}, "Give --label"),
        ({"model": __file__}, "is not a fastText model"),
    ],
)
def test_a_selection_that_cannot_be_meant_is_refused(selector, tmp_path, flags, message):
    given = {"input": selector.parent / "pool.jsonl", "model": selector, "output": tmp_path / "out"}
    assert message in refused(ANNOTATE, **given | flags)


def test_a_fasttext_files_scores_are_those_of_its_library(tmp_path):
    texts = ["Guten Morgen,\nwie geht es dir?", "Good morning to you.", ""]
    rows, model = [{"text": text} for text in texts], fasttext.load_model(str(LID_MODEL))
    answers = [model.predict(text.replace("\n", " "), k=-1, threshold=-1) for text in texts]
    expected = [dict(zip(*answer, strict=True))["__label__de"] for answer in answers]
    assert score(tmp_path, rows, LID_MODEL, label="__label__de") == pytest.approx(expected)
    assert "already finished" in run(
        ANNOTATE, input=tmp_path / "new.jsonl", model=LID_MODEL, output=tmp_path / "new", label="de"
    )
    assert score(tmp_path, rows[:2], LID_MODEL, "label") == ["de", "en"]


def check_against_the_pipeline(folder, model, label, rows):
    stock = pipeline("text-classification", str(model), top_k=None, truncation=True)([row["text"] for row in rows])
    expected = [entry["score"] for entries in stock for entry in entries if entry["label"] == label]
    assert score(folder, rows, model, label=label) == pytest.approx(expected, abs=1e-5)
    assert score(folder, rows, model, "label") == [entries[0]["label"] for entries in stock]
    assert np.ptp(expected) > 0.01


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_a_head_with_several_labels_scores_as_transformers_pipeline(prepared, tmp_path, problem):
    model, labels = tiny_backbone("bert", prepared, tmp_path), dict(enumerate(["Low", "Medium", "High"]))
    head = AutoModelForSequenceClassification.from_pretrained(model, id2label=labels, problem_type=problem)
    for weight in head.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    head.save_pretrained(model)
    check_against_the_pipeline(tmp_path, model, "High", made_up("new", 9, length=(1, 6)))
    flags = {"input": tmp_path / "new.jsonl", "model": model, "output": tmp_path / "no"}
    assert "Low, Medium, High" in refused(ANNOTATE, **flags, keep_top=0.5, dry_run=True)


@pytest.mark.full
def test_a_published_classifier_scores_as_transformers_pipeline(tmp_path):
    rows = [{"text": text} for text in ("A fine film.", "Dull,\nand too long.", "It is what it is. " * 200)]
    check_against_the_pipeline(tmp_path, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE", rows)


def test_an_encoder_learns_from_positives_whatever_their_lines(prepared, tmp_path):
    sizes = {"words": WORDS[:30], "length": (8, 12)}
    flags = {"model": tiny_backbone("bert", prepared, tmp_path), "max_length": 48, "global_batch_size": 32}
    good = made_up("good", 60, words=[*WORDS[:30], *["the"] * 30], length=(12, 16), space="\n")
    learn(tmp_path, good, made_up("pool", 2500, **sizes), **flags, epochs=6, learning_rate=0.003)
    assert manifest(tmp_path / "selector")["counts"]["written"] == 60 + 250  # it ranks the rest without bias
    assert manifest(tmp_path / "selector")["auc_like_lengths"] > 0.9
    rows = made_up("new", 5, ["the"], **sizes)
    lines = [{"text": row["text"].replace(" ", "\n")} for row in rows]
    stock = pipeline("text-classification", str(tmp_path / "selector"), top_k=None, truncation=True)
    expected = [it["score"] for row in rows for it in stock([row["text"]])[0] if it["label"] == "good"]
    assert score(tmp_path, lines, tmp_path / "selector") == pytest.approx(expected, abs=1e-5)


def test_two_ranks_train_as_one_process_and_continue_its_run(prepared, tmp_path, monkeypatch):
    flags = {"input": write(tmp_path / "a.jsonl", scored(60)), "model": tiny_backbone("llama", prepared, tmp_path)}
    flags |= {"max_length": 32, "global_batch_size": 13, "epochs": 2, "learning_rate": 0.002, "holdout": 7}
    run(LEARN, **flags, output=tmp_path / "one")
    with monkeypatch.context() as patch:
        reasons = iter([None, "the test"])
        patch.setattr(StopRequest, "reason", lambda *_: next(reasons))
        run(LEARN, **flags, output=tmp_path / "begun")
    contrast = {"positives": write(tmp_path / "good.jsonl", made_up("good", 30)), "output": tmp_path / "ngrams"}
    jobs = {name: flags | {"output": tmp_path / name, "batch_size": 3} for name in ("two", "begun", "stopped", "one")}
    jobs |= {"resumed": jobs["stopped"], "ngrams": contrast | {"input": flags["input"]}}
    jobs = {name: {"script": LEARN, "flags": each} for name, each in jobs.items()}
    jobs["stopped"] |= {"hooks": ["signal_classifying_rank"]}
    outcomes = on_ranks(2, tmp_path, jobs)
    assert {rank["code"] for ranks in outcomes.values() for rank in ranks} == {0}, outcomes
    assert "stopped at step 3 for SIGUSR1" in outcomes["stopped"][0]["printed"]
    assert "Continuing from step 2" in outcomes["begun"][0]["printed"]
    assert "already finished" in outcomes["one"][0]["printed"]
    assert manifest(tmp_path / "ngrams")["counts"]["positives"] == 30
    one, two, begun = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two", "begun"))
    torch.testing.assert_close([two, begun], [one, one], atol=1e-4, rtol=0)
    assert manifest(tmp_path / "two")["best"]["step"] == 10  # so these are the weights after the restart
    assert manifest(tmp_path / "two")["evaluations"] == manifest(tmp_path / "one")["evaluations"]
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("two", "stopped")}) == 1


if __name__ == "__main__":
    main(__file__)
