"""Calibrating, cleaning conversations, classifiers, and reshaping records."""

import json
import random

import pyarrow.parquet
import pytest
import torch
from transformers import AutoTokenizer, RobertaConfig, RobertaModel

from llm_foundry.data.filters.chat import rules
from llm_foundry.data.filters.classifier import examples, fine_tuning
from llm_foundry.data.filters.classifier.model import SCORE_HEAD, Classifier
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.seeds import is_held_out

from helpers import (
    CORPUS,
    QUALITY,
    WORDS,
    documents,
    ids,
    main,
    manifest,
    needs_corpus,
    read_jsonl,
    records,
    refused,
    run,
    write,
)
from training_helpers import tiny_backbone
from web_helpers import LID_MODEL

CALIBRATE, CHATS = "data/filters/calibrate", "data/filters/conversations"
LEARN, ANNOTATE = "data/filters/train_classifier", "data/filters/run_classifier"
CONVERT, STRATIFY = "data/formatting/convert", "data/formatting/stratify"


@needs_corpus
@pytest.mark.parametrize(
    ("name", "language", "joined"), [("por_bosque", "pt", 2), ("hin_pud", "hi", 3), ("cmn_pud", "zh", 3)]
)
def test_calibrated_thresholds_keep_held_out_text_and_reject_junk(tmp_path, name, language, joined):
    lines, rng = [row["text"] for row in read_jsonl(CORPUS / f"text/{name}.jsonl.gz")][:900], random.Random(0)
    texts = ["\n".join(lines[n : n + joined]) for n in range(0, len(lines) - joined, joined)]
    rng.shuffle(texts)
    held_out, words = texts[: len(texts) // 3], " ".join(texts[0].split() if language != "zh" else texts[0]).split()
    reference = write(tmp_path / "reference.jsonl", [{"text": text} for text in texts[len(held_out) :]])
    run(CALIBRATE, input=reference, output=tmp_path / "limits", language=language, lid_model=LID_MODEL)
    junk = {
        "one line again and again": "\n".join([texts[0].split("\n")[0]] * 20),
        "one phrase again and again": texts[1] + f" {' '.join(words[:7])}" * 60 + ".",
        "a menu": "\n".join(rng.choices(words, k=80)),
        "numbers": texts[2] + " ".join(str(rng.random()) for _ in range(400)) + ".",
        "another language": documents(1)[0]["text"],
        "a dump": "\n".join(" ".join(rng.randbytes(30).hex() for _ in range(20)) + "." for _ in range(9))
        + texts[3][:99],
    }
    rows = [{"id": f"clean{n}", "text": text} for n, text in enumerate(held_out)] + [
        {"id": key, "text": text} for key, text in junk.items()
    ]
    run(
        QUALITY,
        input=write(tmp_path / "a.jsonl", rows),
        output=tmp_path / "out",
        language=language,
        thresholds=tmp_path / "limits",
    )
    kept = ids(records(tmp_path / "out"))
    print(f"{name}: kept {len(kept)} of {len(held_out)}")
    assert not junk.keys() & kept
    assert len(kept) >= 0.9 * len(held_out)


def test_calibration_says_when_the_reference_is_too_small(tmp_path):
    source = write(tmp_path / "a.jsonl", documents(10) + documents(60, "short", 1))
    assert "10 documents are usable, and 50 are needed. Left out: gopher_short_doc 60" in refused(
        CALIBRATE, input=source, output=tmp_path / "out", language="en"
    )


def chat(answer, **more):
    return {
        "messages": [{"role": "user", "content": "Como faço isso?"}, {"role": "assistant", "content": answer}],
        **more,
    }


@pytest.mark.parametrize(
    ("holds", "bad", "good"),
    [
        (rules.is_unfinished, "A resposta é", "A resposta é $x = 2$"),
        (rules.is_unfinished, "Veja:\n```python\nprint(1)", "Veja:\n```python\nprint(1)\n```"),
        (rules.is_unfinished, "उत्तर यह है", "उत्तर यह है।"),
        (rules.has_bad_fence, "```pitão\nx = 1\n```", "```\nx = 1\n```\n```C++\nint x;\n```"),
        (rules.has_bad_fence, "```java\nscript\nlet x\n```", "```java\nint x;\n```"),
        (rules.has_bad_fence, "```c sharp\nint x;\n```", "```python title=a.py\nx\n```"),
        (
            rules.make_keyword_check(["por"]),
            "```python\ndef f():\n    retorne 1\n```",
            "```python\n# retorne um\nclasse = 'importe isso'\n```",
        ),
        (
            rules.make_keyword_check(["por"]),
            "```js\n} senão {\n```",
            "```text\nretorne amanhã\n```\nimporte isso",
        ),
        (rules.has_escapes, "N\\u00e3o sei.", "Escreva `\\u00e3`:\n```js\n'\\u00e3'\n```"),
        (rules.has_leaked_marker, "São 42.\n#### 42", "#### 42 razões\nUma."),
        (rules.has_loop, "Sim " + "muito " * 6, "Sim " + "muito " * 5),
        (rules.has_loop, "e foi assim que " * 4, "e foi assim que " * 3),
        (
            rules.has_loop,
            " ".join(random.Random(0).choices("abcd", k=30)),
            " ".join(random.Random(0).sample("abcdef" * 5, 30)),
        ),
        (
            rules.has_loop,
            " ".join(f"{word}mente" for word in WORDS[:12]),
            " ".join(f"{word}mente" for word in WORDS[:11]),
        ),
    ],
)
def test_each_rule_for_conversations_on_both_sides(holds, bad, good):
    assert holds(chat(bad)["messages"])
    assert not holds(chat(good)["messages"])


def test_conversations_of_any_shape_are_tidied_counted_and_plotted(prepared, tmp_path):
    rows = [
        {
            "id": "share",
            "conversations": [
                {"from": "system", "value": "s"},
                {"from": "human", "value": " Oi "},
                {"from": "gpt", "value": "Olá.\n"},
            ],
            "score": 4,
        },
        {"id": "alpaca", "instruction": "Some", "input": "1 e 2", "output": "3.", "score": "4,5"},
        chat("Sim.", id="low", score=2),
        chat("Sim.", id="unscored"),
        chat("Sim. " * 3 + documents(1)[0]["text"], id="long", score=5),
        chat("Então", id="cut", score=5),
        chat(" ", id="silent", score=5),
        {"id": "wrong", "messages": [{"role": "narrator", "content": "a"}]},
    ]
    flags = {"tokenizer": prepared / "tok", "max_length": 99, "min_score": 3, "drop": "all", "remove_system": True}
    assert "the role 'narrator'" in run(
        CHATS, input=write(tmp_path / "a.jsonl", rows), output=tmp_path / "out", **flags
    )
    share, alpaca = records(tmp_path / "out")
    assert share["messages"] == [{"role": "user", "content": "Oi"}, {"role": "assistant", "content": "Olá."}]
    assert (list(share), alpaca["messages"][0]["content"]) == (["id", "messages", "score", "metadata"], "Some\n\n1 e 2")
    counts = manifest(tmp_path / "out")["counts"]
    assert counts["rejected"] == dict.fromkeys(
        ["low_score", "no_score", "too_long", "unfinished", "no_answer", "malformed"], 1
    )
    assert sum(counts["lengths"].values()) == 2
    assert (tmp_path / "out/lengths.png").read_bytes().startswith(b"\x89PNG")


@needs_corpus
def test_the_rules_for_garbled_text_spare_what_people_wrote(tmp_path):
    faults = ["bad-fence", "translated-code", "escapes", "markers", "loops"]
    run(CHATS, input=CORPUS / "chat/sft.jsonl.gz", output=tmp_path / "out", drop=faults)
    assert manifest(tmp_path / "out")["counts"]["written"] >= 0.99 * 676


def scored(count):
    """Texts whose score is the number of times that they have one word, among others of any length."""
    rng, rows = random.Random(0), []
    for number in range(count):
        words = (
            ["the"] * 3 * (score := rng.choice([1, 1, 3, 5]))
            + ["with"] * 3 * (5 - score)
            + rng.choices(WORDS, k=rng.randrange(3))
        )
        rows.append({"id": str(number), "text": " ".join(rng.sample(words, len(words))), "score": score})
    return rows


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_classifier_learns_resumes_exactly_and_scores_alike_at_any_batch_size(prepared, tmp_path, monkeypatch, kind):
    source = write(tmp_path / "a.jsonl", [*scored(200), {"text": "no score"}])
    flags = {"input": source, "model": tiny_backbone(kind, prepared, tmp_path), "max_length": 32}
    flags["global_batch_size"] = 16
    flags |= {"epochs": 8, "learning_rate": 0.005, "eval_steps": 25}
    run(LEARN, **flags, output=tmp_path / "model")
    found = manifest(tmp_path / "model")
    assert found["best"]["accuracy"] > found["majority_accuracy"] + 0.2
    assert found["best"]["f1"] == max(evaluation["f1"] for evaluation in found["evaluations"])
    assert found["counts"]["rejected"] == {"no_score": 1}
    assert found["held_out"] == sum(is_held_out(row["text"], 0.2, seed=0) for row in scored(200))

    reasons = iter([None] * 32 + ["the test"])
    monkeypatch.setattr(StopRequest, "reason", lambda *_: next(reasons, None))
    assert "stopped at step 33" in run(LEARN, **flags, output=tmp_path / "resumed")
    assert "unfinished work" in refused(LEARN, **flags, output=tmp_path / "resumed", seed=1)
    assert "Continuing from step 33" in run(LEARN, **flags, output=tmp_path / "resumed")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("model", "resumed")}) == 1

    for size in (1, 7, 500):
        run(ANNOTATE, input=source, model=tmp_path / "model", output=tmp_path / str(size), batch_size=size)
    alone, *batched = ([row["metadata"] for row in records(tmp_path / str(size))] for size in (1, 7, 500))
    for rows in batched:
        assert [row["score"] for row in rows] == pytest.approx([row["score"] for row in alone], abs=1.1e-4)
        assert [row["int_score"] for row in rows] == [row["int_score"] for row in alone]
    assert sum(row["int_score"] == row.get("score_") for row in alone) > 140  # the label that was there is kept
    assert "no trained head" in refused(ANNOTATE, input=source, model=flags["model"], output=tmp_path / "no")


def test_scores_of_another_scale_are_refused_and_a_frozen_backbone_stays(prepared, tmp_path):
    from safetensors.torch import load_file

    flags = {
        "model": tiny_backbone("bert", prepared, tmp_path),
        "max_length": 16,
        "epochs": 1,
        "output": tmp_path / "out",
    }
    zero = write(tmp_path / "zero.jsonl", [{"id": "z", "text": "a", "score": 0}])
    assert "Record z has the score 0" in refused(LEARN, **flags, input=zero)
    chats = [chat(row["text"], score=row["score"]) for row in scored(20)]
    flags["input"] = write(tmp_path / "a.jsonl", chats)
    assert "leaves none of 20 records" in refused(LEARN, **flags, holdout=20)
    run(LEARN, **flags, freeze_backbone=True, holdout=6)
    assert manifest(tmp_path / "out")["held_out"] == 6
    before, after = (load_file(folder / "model.safetensors") for folder in (flags["model"], tmp_path / "out"))
    assert {name.split(".")[0] for name, weight in before.items() if not weight.equal(after[f"bert.{name}"])} == {
        "pooler"
    }


def test_a_labelled_texts_side_depends_on_it_and_the_seed_alone(prepared, tmp_path, monkeypatch):
    rows, seen = scored(120), []
    flags = {"model": tiny_backbone("bert", prepared, tmp_path), "max_length": 64, "epochs": 1}
    original = fine_tuning.FineTuning.train
    monkeypatch.setattr(fine_tuning.FineTuning, "train", lambda self: seen.append(self) or original(self))

    def sides(rows, **more):
        run(LEARN, **flags, **more, input=write(tmp_path / "a.jsonl", rows), output=tmp_path / str(len(seen)))
        return [{row.tobytes() for row in half.rows} for half in (seen[-1].training, seen[-1].held_out)]

    trained, held = sides(rows[:60])
    relabelled = [row | {"id": "copy", "score": 2} for row in rows[:60]]
    later_trained, later_held = sides(random.Random(0).sample(rows + relabelled, 180))
    assert trained < later_trained
    assert held < later_held
    assert not later_trained & later_held
    assert sides(rows[:60], seed=1)[1] != held
    monkeypatch.setattr(examples, "_MOST_HELD_OUT", 5)
    assert set() < sides(rows[:60])[1] == sides(rows[:60], holdout=5)[1] < held


def test_a_classifier_cuts_texts_to_the_positions_that_follow_robertas_pad_id(prepared, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    pad = tokenizer.pad_token_id
    config = RobertaConfig(**sizes, vocab_size=400, pad_token_id=pad, max_position_embeddings=pad + 1 + 32)
    for part in (RobertaModel(config), tokenizer):
        part.save_pretrained(tmp_path)
    scorer = Classifier.load(str(tmp_path), None, SCORE_HEAD, torch.device("cpu"))
    rows = scorer.encode([Record("", documents(1)[0]["text"], {})])
    assert scorer.predict(rows, 1).shape == (1, 1)
    assert len(rows[0]) == 32
    with pytest.raises(UserError, match="takes 32 tokens at most"):
        Classifier.load(str(tmp_path), 33, SCORE_HEAD, torch.device("cpu"))


def test_a_classifier_reads_the_stock_ids_but_a_typed_control_token_stays_text(prepared, tmp_path):
    scorer = Classifier.load(str(tiny_backbone("llama", prepared, tmp_path)), 48, SCORE_HEAD, torch.device("cpu"))
    tokenizer, typed = scorer.tokenizer, f"a{scorer.tokenizer.eos_token}<think>b"
    control = set(tokenizer.added_tokens_decoder)
    assert len(control.intersection(tokenizer.encode(typed, add_special_tokens=False))) == 2

    def encoded(text):
        turns = [{"role": "user", "content": text}]
        ours = scorer.encode([Record("", text, {}), Record("", "", {}, {"messages": turns})])
        stock = tokenizer(text, truncation=True, max_length=48), tokenizer.apply_chat_template(turns)
        return [row.tolist() for row in ours], [found["input_ids"][:48] for found in stock]

    for text in (documents(1)[0]["text"], "ab"):
        plain, stock = encoded(text)
        assert plain == stock
    for row, usual in zip(encoded(typed)[0], plain, strict=True):
        assert typed in tokenizer.decode(row)
        assert [each for each in row if each in control] == [each for each in usual if each in control]


def test_macro_measures_equal_a_count_by_hand():
    import numpy as np

    found = fine_tuning.compute_metrics(np.array([0, 0, 0, 1, 1, 4]), np.array([0, 0, 1, 1, 2, 2]))
    expected = {"accuracy": 0.5, "precision": (1 + 0.5) / 4, "recall": (2 / 3 + 0.5) / 4, "f1": (0.8 + 0.5) / 4}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@needs_corpus
@pytest.mark.full
def test_a_small_real_encoder_beats_the_majority_class(tmp_path):
    """The scores stand for the kind of English web text, as the treebank's ids name it."""
    kinds = {"weblog": 5, "newsgroup": 4, "email": 3, "answers": 2, "reviews": 1}
    rows = read_jsonl(CORPUS / "text/eng_ewt.jsonl.gz")
    rows = [row | {"score": score} for row in rows for kind, score in kinds.items() if kind in row["id"]]
    flags = {"model": "sentence-transformers/all-MiniLM-L6-v2", "max_length": 64, "global_batch_size": 16, "epochs": 3}
    run(
        LEARN,
        input=write(tmp_path / "a.jsonl", rows),
        output=tmp_path / "model",
        learning_rate=1e-4,
        eval_steps=60,
        **flags,
    )
    found = manifest(tmp_path / "model")
    print(found["held_out"], found["best"], found["majority_accuracy"])
    assert found["best"]["accuracy"] > found["majority_accuracy"] + 0.1
    for size in (1, 64):
        run(
            ANNOTATE,
            input=f"{tmp_path}/a.jsonl:0-20",
            model=tmp_path / "model",
            output=tmp_path / str(size),
            batch_size=size,
        )
    alone, batched = ([row["metadata"]["score"] for row in records(tmp_path / size)] for size in ("1", "64"))
    assert batched == pytest.approx(alone, abs=1.1e-4)


def test_fields_that_come_late_or_change_type_survive_jsonl_and_parquet(tmp_path, monkeypatch):
    monkeypatch.setattr("llm_foundry.data.formatting.conversion.parquet._GROUP_BYTES", 2000)
    rows = [{"id": str(n), "text": f"a\u2028b\x85{n}", "metadata": {"late": None, "mixed": n}} for n in range(1500)]
    rows[-1]["metadata"] = {"late": "2024-01-01", "mixed": "007", "new": {"deep": [1, 2.5, None]}, "big": 2**70}
    rows.append({"id": "c", **chat("Sim.", tools=[{"type": "function", "function": {"name": "f"}}]), "metadata": {}})
    rows.append({"id": "p", "prompt": "a", "chosen": "b", "rejected": None, "metadata": {}})
    source = write(tmp_path / "a.jsonl", b"\xef\xbb\xbf" + write(tmp_path / "plain", rows).read_bytes())
    run(CONVERT, input=source, output=tmp_path / "table", format="parquet")
    assert pyarrow.parquet.ParquetFile(tmp_path / "table/data/00000.parquet").num_row_groups > 10
    run(CONVERT, input=tmp_path / "table", output=tmp_path / "back")
    assert records(tmp_path / "back") == rows


def test_datasets_loads_our_parquet(tmp_path):
    import datasets

    run(CONVERT, input=write(tmp_path / "a.csv", b"Text;lang\r\nOi;pt\r\n"), output=tmp_path / "out", format="parquet")
    (row,) = datasets.Dataset.from_parquet(str(tmp_path / "out/data/00000.parquet"), cache_dir=str(tmp_path / "cache"))
    assert (row["text"], row["metadata"]) in [("Oi", {"lang": "pt"}), ("Oi", json.dumps({"lang": "pt"}))]


PARSER = """
def validate(config):
    assert "cut" in config, "cut is missing"

def subsets(config):
    return ["long", "short"]

def parse(row, config):
    if row["body"] == "skip":
        return None
    return row.get("to") or ("long" if len(row["body"]) > config["cut"] else "short"), {"text": row["body"].upper()}
"""


def test_a_users_parser_drops_replaces_and_routes_and_its_faults_are_named(tmp_path):
    parser = write(tmp_path / "mine.py", PARSER.encode())
    rows = [{"id": body, "body": body} for body in ("abcd", "ab", "skip")]
    flags = {"input": write(tmp_path / "a.jsonl", rows), "output": tmp_path / "out", "parser": parser}
    assert "line 3, refuses its --parser-config: AssertionError: cut is missing" in refused(CONVERT, **flags)
    run(CONVERT, **flags, parser_config='{"cut": 3}')
    assert records(tmp_path / "out", "data/long") == [{"id": "abcd", "text": "ABCD", "metadata": {}}]
    assert manifest(tmp_path / "out")["counts"]["rejected"] == {"dropped_by_parser": 1}
    flags |= {"parser_config": write(tmp_path / "c.toml", b"cut = 3")}
    assert "already finished" in run(CONVERT, **flags)
    parser.write_text(PARSER.replace("upper", "title"))
    assert "parser" in refused(CONVERT, **flags)
    for row, message in (
        ({"id": "x"}, "line 9, failed on record x: KeyError"),
        ({"body": "a", "to": "b"}, "does not declare"),
    ):
        assert message in refused(
            CONVERT, **flags | {"input": write(tmp_path / "b.jsonl", [row]), "output": tmp_path / "no"}
        )


def test_stratifying_keeps_any_value_inside_the_output_and_the_parser_still_filters(tmp_path):
    values = ["a", "../../up", ".hidden", "a/b", "a%2Fb", "é" * 200, 3.0, None]
    rows = [{"text": "same", "kind": value, "score": score} for value in values for score in (4, "2", None)]
    flags = {"input": write(tmp_path / "a.jsonl", rows), "parser": "min_score", "parser_config": '{"minimum": 3}'}
    run(STRATIFY, **flags, output=tmp_path / "out", by="kind")
    assert manifest(tmp_path / "out")["counts"]["rejected"] == {"dropped_by_parser": 16, "no_value": 1}
    assert (len(list(tmp_path.glob("out/data/[!.]*/00000.jsonl.gz"))), (tmp_path / "out/data/3").is_dir()) == (7, True)
    assert "has a value for 'knd'" in refused(STRATIFY, input=flags["input"], output=tmp_path / "no", by="knd")
    for name in ("first", "second"):
        run(CONVERT, input=tmp_path / "out", output=tmp_path / name, parser="add_uuid")
    first, second = ([row["metadata"]["uuid"] for row in records(tmp_path / name)] for name in ("first", "second"))
    assert (first, len(set(first))) == (second, 7)


def test_a_parsers_arrays_sets_and_number_keys_keep_their_values(tmp_path):
    parser = b"""import numpy
def parse(row, config):
    more = {"count": numpy.int64(3), "flag": numpy.bool_(True), "vector": numpy.arange(2000, dtype="float32")}
    return {"text": row["text"], 7: {1: {10, 9}}, "tags": {"b", "a"}, **more}
"""
    source = write(tmp_path / "a.jsonl", documents(1))
    run(CONVERT, input=source, output=tmp_path / "out", parser=write(tmp_path / "mine.py", parser))
    expected = {"7": {"1": [9, 10]}, "tags": ["a", "b"], "count": 3, "flag": True, "vector": list(range(2000))}
    assert records(tmp_path / "out")[0]["metadata"] == expected


def test_a_text_beside_messages_that_are_no_list_is_a_text(tmp_path):
    rows = [{"id": "a", "text": "one", "messages": 12}, {"id": "b", "text": "two", "conversations": "none"}]
    run(CONVERT, input=write(tmp_path / "a.jsonl", rows), output=tmp_path / "out")
    found = [(row["text"], row["metadata"]) for row in records(tmp_path / "out")]
    assert found == [("one", {"messages": 12}), ("two", {"conversations": "none"})]
    assert "not a list of turns" in refused(CHATS, input=tmp_path / "a.jsonl", output=tmp_path / "no")


def test_stratifying_fails_only_if_no_file_has_the_field(tmp_path):
    write(tmp_path / "in/a.jsonl", documents(2))
    write(tmp_path / "in/b.jsonl", [{"text": "one", "kind": "x"}])
    flags = {"input": tmp_path / "in", "output": tmp_path / "out"}
    assert "has a value for 'knd'" in refused(STRATIFY, **flags, by="knd")
    run(STRATIFY, **flags, by="kind")
    counts = manifest(tmp_path / "out")["counts"]
    assert (counts["subsets"], counts["rejected"]) == ({"x": 1}, {"no_value": 2})


if __name__ == "__main__":
    main(__file__)
