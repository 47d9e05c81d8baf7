"""tools/recipes/instructions.toml, against a teacher and a judge on loopback, and generate.py's --variants."""

import json
import random
import re
from collections import Counter

import pytest

from llm_foundry.tools.pipeline.recipe import read_recipe

from fake_openai import FakeServer, completion, last_turn
from helpers import ROOT, documents, ids, main, manifest, records, refused, run, write

RECIPE, GENERATE = ROOT / "tools/recipes/instructions.toml", "synthetic/generate"
PORTUGUESE = "Você pode me explicar por que a população da região não está satisfeita com as decisões do governo"
ENGLISH = "Could you explain to me why the people of that region are not happy with what their government has decided?"
PLANTED = ["english-question", "english-answer", "cut", "wrong", "garbled", "looping"]
NAMES = [*PLANTED, *(f"good{number}" for number in range(24)), *(f"twin{number}" for number in range(3))]


def shuffle(seed):
    return " ".join(random.Random(seed).sample(words := PORTUGUESE.split(), len(words)))


def passage(name):
    name = name.rstrip("012") if name.startswith("twin") else name
    return f"Código {name}. {shuffle(name + '1')}. {shuffle(name + '2')}."


def find_name(body):
    return re.search(r"Código ([\w-]+)", "".join(turn["content"] for turn in body["messages"]))[1]


def teach(body):
    name = find_name(body)
    if "<passage>" in last_turn(body):
        return ENGLISH if name == "english-question" else f"{shuffle(name)} governo?"
    planted = {
        "english-answer": ENGLISH,
        "cut": completion(PORTUGUESE, "length"),
        "looping": "A população não está satisfeita. " * 9,
    }
    return planted.get(name, f"A população não está satisfeita, porque o governo não ouviu ninguém em {name}.")


def judge(body):
    verdict = {"justification": "It is so.", "score": 2 if find_name(body) == "wrong" else 5}
    return "Five!" if find_name(body) == "garbled" else json.dumps(verdict)


def test_every_planted_fault_is_dropped_and_counted(tmp_path):
    corpus = write(tmp_path / "corpus.jsonl", [{"id": name, "text": passage(name)} for name in NAMES])
    out, given = tmp_path / "run", {"input": corpus, "language": "pt", "language_method": "langdetect"}
    with FakeServer(teach) as teacher, FakeServer(judge, "org/judge") as judging:
        given |= dict(zip(("teacher", "endpoint"), teacher.flags.values(), strict=True))
        given |= dict(zip(("judge", "judge_endpoint"), judging.flags.values(), strict=True))
        run("tools/run", RECIPE, output=out, set=[f"{name}={value}" for name, value in given.items()])
    # Twins are the same prompt if both carry their passage, or neither does.
    twins = [row for row in records(out / "prompts") if row["id"].startswith("twin")]
    first_twins = sorted({row["text"]: row["id"] for row in reversed(twins)}.values())
    counts = {step.name: manifest(step)["counts"].get("rejected") for step in out.glob("[a-z]*") if step.name != "logs"}
    assert {name: rejected for name, rejected in counts.items() if rejected} == {
        "instructions-in-language": {"other_language": 1},
        "unique": {"duplicate": 3 - len(first_twins)},
        "answers": {"cut_off": 1},
        "answers-in-language": {"other_language": 1},
        "scored": {"invalid_json": 1},
        "approved": {"low_score": 1},
        "chats": {"loops": 1},
    }
    chats = records(out / "chats")
    assert ids(chats) == [name for name in NAMES if name.startswith("good")] + first_twins
    for row in chats:
        question, answer = row["messages"]
        needs_passage = row["metadata"]["kind"] in ("summary", "reading", "extraction", "rewriting")
        assert question["content"].endswith(f"?\n\n{passage(row['id'])}" if needs_passage else "governo?")
        assert answer["content"].endswith(f"{passage(row['id']).split()[1]}")
        assert (row["metadata"]["document_id"], row["metadata"]["labels"]) == (row["id"], "model-labelled")
    assert len({row["metadata"]["kind"] for row in chats}) >= 7
    card = (out / "report/dataset-card.md").read_text()
    assert "# chats" in card and "- scored is model-labelled (the model is org/judge)." in card
    assert all(f"- {step} is model-written (the model is org/teacher)." in card for step in ("instructions", "answers"))


def test_without_a_judge_the_answers_go_straight_on(tmp_path):
    steps = read_recipe(RECIPE, tmp_path, {"input": "raw", "language": "pt", "teacher": "org/teacher"}, "laptop")
    needs = {step.name: step.after for step in steps}
    assert not {"sampled", "scored", "approved"} & needs.keys() and steps[0].argv[2:4] == ["--input", "raw"]
    assert (needs["conversations"], needs["chats"]) == ({"answers-in-language"}, {"conversations"})


def test_variants_fill_the_prompt_evenly_and_samples_take_different_ones(tmp_path):
    variants = json.dumps([{"style": "plain", "n": 1}, {"style": "formal"}, {}])
    flags = {"prompt": "{style}: {text}", "fill": "style=any", "variants": variants, "samples": 2}
    with FakeServer() as server:
        run(
            GENERATE,
            input=write(tmp_path / "in.jsonl", documents(90)),
            output=tmp_path / "out",
            **flags,
            **server.flags,
        )
    rows = records(tmp_path / "out")
    styles = [row["text"].split(": ")[1] for row in rows]
    assert styles == [row["metadata"].get("style", "any") for row in rows]
    assert min(Counter(styles).values()) > 40 and all(map(str.__ne__, styles[::2], styles[1::2]))


@pytest.mark.parametrize("variants", ["[", "[]", '{"a": "b"}', '[{"b": "c"}]', '[{"a": 1}]', '[{"text": "c"}]'])
def test_bad_variants_are_refused(variants, tmp_path):
    flags = {"input": write(tmp_path / "in.jsonl", documents(1)), "output": tmp_path / "out", "prompt": "{a} {text}"}
    with FakeServer() as server:
        assert "--variants" in refused(GENERATE, variants=variants, **flags, **server.flags)


if __name__ == "__main__":
    main(__file__)
