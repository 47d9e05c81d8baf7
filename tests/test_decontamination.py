"""Removing benchmarks' items from training data."""

import random
import re
import unicodedata

import pytest

from helpers import (
    CORPUS,
    DECONTAMINATE,
    WORDS,
    corpus_texts,
    documents,
    ids,
    main,
    manifest,
    needs_corpus,
    prose,
    read_jsonl,
    records,
    refused,
    run,
    write,
)

LONG = "Qual é a razão pela qual o céu parece azul durante o dia e avermelhado ao pôr do sol?"
SHORT = "Quem escreveu o romance Memórias Póstumas?"
CHINESE = "小明有五个苹果，他吃了两个，又买了七个，请问他现在一共有多少个苹果？"
THAI = "สมชายมีมะม่วงห้าผลเขากินไปสองผลแล้วซื้อมาอีกเจ็ดผลตอนนี้เขามีมะม่วงกี่ผล"
ALTERATIONS = [
    str.upper,
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)),
    lambda text: re.sub(r"[.,?!'’$，？]", "", text.lower()),
    lambda text: text.replace(" ", " \n\u00a0").replace(",", " ; "),
    lambda text: "".join(chr(ord(char) + 0xFEE0) if "!" <= char <= "~" else char for char in text),
    lambda text: "\u00ad".join(text[start : start + 7] for start in range(0, len(text), 7)),
]


@pytest.fixture
def removed(tmp_path):
    def of(rows, items, **flags):
        against = write(tmp_path / "items.jsonl", items) if isinstance(items, list) else items
        against = list(against) if isinstance(against, tuple) else against
        rows = [{"id": str(n), "text": row} if isinstance(row, str) else row for n, row in enumerate(rows)]
        source, output = write(tmp_path / "a.jsonl", rows), tmp_path / "out"
        run(DECONTAMINATE, input=source, output=output, against=against, overwrite=True, **flags)
        rejected = records(output, "rejected")
        assert sorted(ids(records(output) + rejected)) == sorted(ids(rows))
        return {row["id"]: row["metadata"] for row in rejected}

    return of


def test_altered_items_are_removed_by_name_also_short_ones_and_without_spaces(removed):
    items = [{"id": f"item{n}", "question": text} for n, text in enumerate([LONG, SHORT, CHINESE, THAI])]
    planted = [
        {"id": f"{item['id']}/{n}", "text": f"{prose(n, 1)}{alter(item['question'])}{prose(n, 2)}"}
        for item in items
        for n, alter in enumerate(ALTERATIONS)
    ]
    found = removed(planted + documents(30), items)
    assert {name: (why["benchmark"], why["benchmark_item"]) for name, why in found.items()} == {
        name: ("items.jsonl", name.split("/")[0]) for name in ids(planted)
    }


@pytest.mark.parametrize("window", [8, 13])
def test_a_run_is_found_exactly_from_the_length_of_the_window(removed, window):
    rng = random.Random(window)
    items = [rng.sample(WORDS, 30) for _ in range(60)]
    cuts = [(start := rng.randrange(10), start + rng.randrange(window - 3, window + 3)) for _ in items]
    texts = [f"9 {' '.join(words[start:stop])} 9" for words, (start, stop) in zip(items, cuts, strict=True)]
    found = removed(texts, [{"q": " ".join(words)} for words in items], window=window)
    assert set(found) == {str(n) for n, (start, stop) in enumerate(cuts) if stop - start >= window}


def test_short_common_and_counted_phrases_remove_nothing(removed):
    shared = "Read the following passage with great care and then choose the best one of the four answers below."
    counting, option = " ".join(map(str, range(1, 30))), "all of the answers given above are correct"
    items = [{"question": f"{shared} {prose(n, 2)}", "answer": "It is true", "choices": [option]} for n in range(6)]
    assert not removed([shared, "It is true", counting, option], [*items, {"question": counting}])


def test_a_stock_stem_removes_nothing_and_a_short_real_question_does(removed):
    stem = "Which of the following is true"
    items = [{"q": f"{prose(n, 1)} {stem} of {WORDS[n]}?"} for n in range(6)] + [{"q": stem}, {"q": SHORT}]
    assert list(removed([f"{stem} of printers?", SHORT], items)) == ["1"]


def test_other_benchmarks_and_repeated_passages_hide_no_item(removed, tmp_path):
    variants = [{"q": f"{LONG} {prose(n, 1)}", "passage": prose("read", 4)} for n in range(6)]
    files = (write(tmp_path / "variants.jsonl", variants), write(tmp_path / "original.jsonl", [{"q": LONG}]))
    found = removed([LONG, prose("read", 4)], files)
    assert [why["benchmark"] for why in found.values()] == ["original.jsonl", "variants.jsonl"]


def test_a_named_field_is_always_looked_for(removed):
    items = [{"source": LONG, "target": SHORT}]
    assert list(removed([LONG], items, against_keys=["source", "target"])) == ["0"]


def test_conversations_are_searched_and_a_replaced_word_is_found_on_request(removed):
    turns = [{"role": "user", "content": "Olá"}, {"role": "assistant", "content": LONG}]
    rows = [{"id": "chat", "messages": turns}, LONG.replace("parece", "fica")]
    assert list(removed(rows, [{"q": LONG}])) == ["chat"]
    assert list(removed(rows, [{"q": LONG}], allow_substitution=True)) == ["chat", "1"]


@pytest.mark.parametrize("content", [f"\ufeffID;Question\r\n\r\n7;{LONG}\r\n", f"id,question\n7,{LONG}\n,\n"])
def test_a_benchmark_saved_by_a_spreadsheet_works(removed, tmp_path, content):
    table = write(tmp_path / "items.csv", content.encode())
    assert list(removed([LONG, "Clean."], table, against_keys="question")) == ["0"]
    flags = {"input": tmp_path / "a.jsonl", "output": tmp_path / "other", "against": table}
    run(DECONTAMINATE, **flags | {"output": tmp_path / "usual"})
    assert manifest(tmp_path / "usual")["counts"]["rejected"] == {"contaminated": 1}
    write(table, content.replace("uestion", "uery").encode())
    assert "Set --against-keys to one of" in refused(DECONTAMINATE, **flags)


def test_a_benchmark_with_nothing_to_look_for_is_an_error(tmp_path):
    flags = {"input": write(tmp_path / "a.jsonl", documents(1)), "output": tmp_path / "out"}
    good, bad = write(tmp_path / "good.jsonl", [{"q": LONG}]), write(tmp_path / "bad.jsonl", [{"q": "Yes"}])
    assert "bad.jsonl has 1 item(s), and none" in refused(DECONTAMINATE, **flags, against=[good, bad])
    assert "--against-keys" in refused(DECONTAMINATE, **flags, against=good, against_keys=["q", "answre"])


def test_a_task_of_lm_eval_names_its_items(removed, tmp_path):
    data = write(tmp_path / "quiz.jsonl", [{"q": LONG, "a": "luz"}, {"q": SHORT, "a": "Machado"}])
    task = f"""
        task: my_quiz
        dataset_path: json
        dataset_kwargs: {{data_files: {{test: "{data}"}}, cache_dir: "{tmp_path}/cache"}}
        test_split: test
        output_type: generate_until
        doc_to_text: q
        doc_to_target: a
    """
    write(tmp_path / "tasks/quiz.yaml", task.encode())
    (why,) = removed([SHORT, "Clean."], "my_quiz", include_path=tmp_path / "tasks").values()
    assert (why["benchmark"], why["benchmark_item"]) == ("my_quiz", "1")


@needs_corpus
def test_of_real_text_just_the_documents_with_a_planted_item_go(removed, tmp_path):
    benchmark, texts, rng = CORPUS / "eval/gsm8k_test.jsonl.gz", corpus_texts(), random.Random(0)
    places = rng.sample(range(len(texts)), 200)
    for number, (place, item) in enumerate(zip(places, rng.sample(read_jsonl(benchmark), 200), strict=True)):
        cut, altered = rng.randrange(len(texts[place])), ALTERATIONS[number % len(ALTERATIONS)](item["question"])
        texts[place] = texts[place][:cut] + altered + texts[place][cut:]
    assert set(removed(texts, benchmark)) == set(map(str, places))
    assert manifest(tmp_path / "out")["counts"]["benchmarks"] == {benchmark.name: 200}


@pytest.mark.parametrize("long", [0, 60])
def test_a_held_out_sample_and_the_rest_share_no_record_however_short(tmp_path, long):
    short = [{"id": f"{copy}-{word}", "text": word} for word in WORDS[:60] for copy in range(2)]
    talks = [{"id": word, "messages": [{"role": "user", "content": word}] * 2} for word in WORDS[60:120]]
    source = write(tmp_path / "corpus.jsonl", rows := [*documents(long), *short, *talks])
    run("data/formatting/convert", input=source, output=tmp_path / "held-out", sample=0.2)
    run(DECONTAMINATE, input=source, output=tmp_path / "clean", against=tmp_path / "held-out", remove_copies=True)
    held, clean = (ids(records(tmp_path / name)) for name in ("held-out", "clean"))
    assert sorted(held + clean) == sorted(ids(rows))
    assert len(held) > 15


if __name__ == "__main__":
    main(__file__)
