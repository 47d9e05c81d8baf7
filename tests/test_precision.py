"""The precision filter, derived word lists, and lines in another language."""

import json
import random
import re
from pathlib import Path

import pytest
from datatrove.utils.text import PUNCTUATION_SET, split_into_words

from llm_foundry.data.filters.fineweb import thresholds
from llm_foundry.data.filters.precision import sources
from llm_foundry.data.filters.precision.languages import CONTAMINATED
from llm_foundry.shared.utils.languages import parse_language

from helpers import call, corpus_texts, ids, manifest, needs_corpus, records, refused, run, snapshot, write
from loopback import serving
from web_helpers import LID_MODEL, THRESHOLDS, html, natural, warc_record

LANGUAGE, CALIBRATE, FINEWEB2 = "data/filters/language", "data/filters/calibrate", "data/cc/fineweb2"
ANY_CROATIAN = {"language": "hr", "method": "script", "language_score": 0}
WORDS = ["tjedna", "Također", "siječnja", *(f"riječ{letter}" for letter in "abcdefghijklmnopq")]
URL_TERMS = [".hr", "croatia", "istra-pula"]
PUBLISHED = {
    "misc/precision_filtering/wordlists-0.85/hrv_Latn.txt": "".join(f"{word}\n" for word in WORDS).encode(),
    "misc/precision_filtering/url_whitelist.json": json.dumps({"hrv": URL_TERMS}).encode(),
    "configs/hrv_Latn.yml": json.dumps(THRESHOLDS | {"language_score": 0}).encode(),
}
TWO = [{"id": "hr", "text": "Vlada je prošlog tjedna odlučila."}, {"id": "sr", "text": "Vlada je prošle nedelje."}]
NOTICE = "We use cookies to improve your experience on our website."
MENU = ["Home", "About us", "Privacy policy", "Terms of use", "Sign in"]


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """FineWeb-2's repository on loopback, and an empty cache. Yields the files, and the requests under "asked"."""
    files = PUBLISHED | {"asked": []}

    def answer(path, _):
        files["asked"].append(path)
        return files.get(path[1:])

    monkeypatch.setenv("LLM_FOUNDRY_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(sources, "CONTAMINATED", CONTAMINATED | {"hrv_Latn"})  # the language of the made-up list
    with serving(answer) as url:
        monkeypatch.setattr(thresholds, "REPOSITORY_URL", url)
        yield files


def paths(tmp_path, rows=TWO):
    rows = [{"url": "a.org/x"} | row for row in rows]
    return {"input": write(tmp_path / "a.jsonl", rows), "output": tmp_path / "out"}


def rejections(stage):
    keys = ("reason", "measure", "limit")
    return {row["id"]: tuple(map(row["metadata"].get, keys)) for row in records(stage, "rejected")}


def is_kept_by_fineweb2(text, url):
    letters = "".join(char for char in url if char.isascii() and (char.isalnum() or char in "/.")).lower()
    if "HRV" in url or "hrv" in re.split("[^a-zA-Z0-9]", url) or "croatia" in letters:
        return True
    bare = " ".join("".join(" " if char in PUNCTUATION_SET else char for char in text).split())
    return bool(set(split_into_words(bare, "hrv_Latn")) & set(WORDS))


def test_the_published_lists_decide_as_a_plain_reference(tmp_path):
    rng = random.Random(0)
    pieces = ["tjedna", "Tjedna", "«Također»,", "također", "sijecnja", "x-siječnja.", "tjednak", "1tjedna", "\n", "..."]
    urls = [
        "a.org/x",
        "a.hr/x",
        "hrv.a.org",
        "a.org/hrvat",
        "a.org/xHRVx",
        "a.org/?l=hrv_1",
        "Cro-atia.org",
        "cro.atia",
    ]
    rows = [
        {
            "id": str(number),
            "text": " ".join(["Vlada", *rng.sample(pieces, rng.randrange(3)), "je"]),
            "url": rng.choice([None, "a.org/istra-pula", *urls]),
        }
        for number in range(400)
    ]
    run(LANGUAGE, **paths(tmp_path, rows), **ANY_CROATIAN)
    expected = [row["id"] for row in rows if not row["url"] or is_kept_by_fineweb2(row["text"], row["url"])]
    assert ids(records(tmp_path / "out")) == expected
    assert 100 < len(expected) < 300
    assert set(rejections(tmp_path / "out").values()) == {("no_listed_word", 0, 1e-7)}


def test_a_short_list_is_warned_of(tmp_path, server):
    server[next(iter(PUBLISHED))] = b""
    assert "only 0 words" in run(LANGUAGE, **paths(tmp_path), **ANY_CROATIAN)


def test_a_list_that_rejects_most_documents_stops_the_run_until_that_is_allowed(tmp_path):
    flags = paths(tmp_path, [TWO[0], *(TWO[1] | {"id": str(number)} for number in range(20))]) | ANY_CROATIAN
    assert "rejected 20 documents, which is more than it kept" in refused(LANGUAGE, **flags)
    assert not (tmp_path / "out/manifest.json").exists()
    assert len(list(tmp_path.glob("out/rejected/*"))) == 1
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/data/*")}
    run(LANGUAGE, **flags, allow_list_losses=True)
    assert done == {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/data/*")}
    assert ids(records(tmp_path / "out")) == ["hr"]


def test_a_large_language_does_not_hide_the_losses_of_a_small_one(tmp_path):
    rows = [TWO[1] | {"id": str(number)} for number in range(20)]
    rows += [{"id": f"ru{number}", "text": "Правительство приняло решение."} for number in range(50)]
    flags = paths(tmp_path, rows) | {"language": ["hr", "ru"], "method": "script"}
    assert "list of hrv_Latn rejected 20 documents" in refused(LANGUAGE, **flags)
    run(LANGUAGE, **flags, allow_list_losses=True)
    counts = manifest(tmp_path / "out")["counts"]
    assert (counts["no_listed_word"], counts["subsets"]) == ({"hrv_Latn": 20}, {"rus_Cyrl": 50})


@pytest.mark.parametrize("language", ["hr", "srp_Latn"])
def test_the_lists_that_lose_true_news_are_not_applied(tmp_path, server, monkeypatch, language):
    monkeypatch.setattr(sources, "CONTAMINATED", CONTAMINATED)
    run(LANGUAGE, **paths(tmp_path), **ANY_CROATIAN | {"language": language})
    assert (ids(records(tmp_path / "out")), server["asked"]) == (["hr", "sr"], [])


def test_every_filtered_language_has_the_code_that_the_scripts_use():
    assert len(CONTAMINATED) == 508
    assert all(parse_language(name) == name for name in CONTAMINATED)


def test_lists_are_downloaded_once_and_only_where_they_are_needed(tmp_path, server, monkeypatch):
    flags = paths(tmp_path) | ANY_CROATIAN
    assert "word_lists" not in run(LANGUAGE, **flags | {"language": "pt"}, dry_run=True)
    run(LANGUAGE, **flags | {"output": tmp_path / "off"}, no_precision_filter=True)
    assert ids(records(tmp_path / "off")) == ["hr", "sr"]
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert "--download-only" in refused(LANGUAGE, **flags)
    assert server["asked"] == []
    server[name := next(iter(PUBLISHED))] = b"<html>Sign in</html>"
    assert "can never match" in refused(LANGUAGE, **flags)
    server[name] = PUBLISHED[name]
    run(LANGUAGE, **flags, download_only=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run(LANGUAGE, **flags)
    assert (ids(records(tmp_path / "out")), len(server["asked"])) == (["hr"], 3)
    assert "word_lists" in refused(LANGUAGE, **flags | {"output": tmp_path / "off"})


def test_given_thresholds_no_host_is_contacted_and_no_list_is_skipped(tmp_path, server):
    def fingerprint(path):
        printed = run(LANGUAGE, **flags, thresholds=path, dry_run=True)
        return re.search(r'"word_lists": \{\s+"hrv_Latn.*"fingerprint": "(\w+)"', printed, re.DOTALL)[1]

    flags = paths(tmp_path) | {"language": "hr", "lid_model": LID_MODEL}
    alone = write(tmp_path / "alone/hrv_Latn.yml", PUBLISHED["configs/hrv_Latn.yml"])
    message = refused(LANGUAGE, **flags, thresholds=alone)
    assert all(way in message for way in ("--download-only", "--word-list", "--no-precision-filter", "clone"))
    for name, content in PUBLISHED.items():
        write(tmp_path / "clone" / name, content)
    found = {fingerprint(tmp_path / "clone" / part) for part in ("", "configs", "configs/hrv_Latn.yml")}
    assert server["asked"] == []
    run(LANGUAGE, **flags, thresholds=alone, download_only=True)
    assert found == {fingerprint(alone)}


def test_an_output_from_before_the_filter_keeps_its_rules_until_it_is_overwritten(tmp_path, server, monkeypatch):
    flags = paths(tmp_path) | ANY_CROATIAN
    with monkeypatch.context() as before:
        before.setattr(sources, "CONTAMINATED", frozenset())
        run(LANGUAGE, **flags)
    stored = snapshot(tmp_path / "out/data")
    assert "had no precision filter" in run(LANGUAGE, **flags)
    assert "another job" in refused(LANGUAGE, **flags, word_list=write(tmp_path / "own.txt", b"tjedna"))
    assert (snapshot(tmp_path / "out/data"), server["asked"]) == (stored, [])
    run(LANGUAGE, **flags, overwrite=True)
    assert ids(records(tmp_path / "out")) == ["hr"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_users_list_replaces_the_published_one_as_a_file_or_in_a_folder(tmp_path, server, encoding):
    own = write(tmp_path / "lists/HRV_LATN.TXT", "# mine\r\n\r\n prošle \r\n".encode(encoding))
    for given in (own, own.parent):
        run(LANGUAGE, **paths(tmp_path), **ANY_CROATIAN, word_list=given)
    assert (ids(records(tmp_path / "out")), server["asked"]) == (["sr"], [])


@pytest.mark.parametrize(
    ("name", "content", "more", "message"),
    [
        ("a.txt", b"dobar\ntjedna,12\n", {}, "line 2"),
        ("a.txt", b"tjedna 12\n", {}, "one word a line"),
        ("a.txt", b"\n", {}, "one word a line"),
        ("srp_Latn.txt", b"nedelje\n", {}, "no list for hrv_Latn"),
        ("a.txt", b"tjedna\n", {"language": ["hr", "ru"]}, "one list for several"),
        ("a.txt", b"tjedna\n", {"no_precision_filter": True}, "contradicts"),
        ("a.txt", b"tjedna\n", {"word_list": Path("absent")}, "no such file"),
        ("a.txt", b"tjedna\n", {"foreign_lines": "remove"}, "needs --method fasttext"),
    ],
)
def test_mistakes_are_named(tmp_path, name, content, more, message):
    flags = paths(tmp_path) | ANY_CROATIAN | {"word_list": write(tmp_path / name, content)}
    assert message in refused(LANGUAGE, **flags | more)


def samples(language, seeds, sentences=14):
    return [{"id": f"{language}-{seed}", "text": natural(language, seed, sentences)} for seed in seeds]


def test_a_derived_list_takes_planted_neighbours_out_at_any_length(tmp_path):
    own, *others = (write(tmp_path / f"{name}.jsonl", samples(name, range(60))) for name in ("pt", "es", "de"))
    deriving = {"input": own, "output": tmp_path / "limits", "language": "pt"}
    assert "Hardly a word" in refused(CALIBRATE, **deriving, neighbours=own)
    assert "needs 4,000" in refused(CALIBRATE, **deriving, neighbours=write(tmp_path / "few.jsonl", TWO))
    run(CALIBRATE, **deriving, neighbours=others)
    assert manifest(tmp_path / "limits")["word_list"].items() >= {"kept": 1, "removed": [1, 1]}.items()
    run(CALIBRATE, **deriving, neighbours=[write(tmp_path / "moved" / path.name, path.read_bytes()) for path in others])
    write(others[0], samples("es", range(61)))
    assert "another job" in refused(CALIBRATE, **deriving, neighbours=others)

    rows = [row for name in ("pt", "es", "de") for size in (1, 5, 300) for row in samples(name, [100 + size], size)]
    quoting = {"id": "quoting", "text": f"{natural('es', 0, 30)}\n{natural('pt', 0, 1)}"}
    flags = paths(tmp_path, [*rows, quoting]) | {"language": "pt", "method": "script"}
    run(LANGUAGE, **flags, word_list=tmp_path / "limits")
    assert ids(records(tmp_path / "out")) == ids(rows[:3])
    reason, measure, limit = rejections(tmp_path / "out")["quoting"]
    assert (reason, limit) == ("neighbour_language", 0.5) and 0.9 < measure < 1
    flags |= {"method": "fasttext", "lid_model": LID_MODEL, "dry_run": True, "overwrite": True}
    listed = manifest(tmp_path / "out")["settings"]["word_lists"]["por_Latn"]
    for path in ("limits", "limits/por_Latn.yml"):
        assert listed in run(LANGUAGE, **flags, thresholds=tmp_path / path)


@pytest.mark.parametrize("minhash", [pytest.param(True, marks=pytest.mark.full), False])
def test_a_crawl_loses_its_foreign_lines_first_and_meets_its_list_last(tmp_path, minhash):
    texts = {
        "listed": f"{natural('pt', 0)}\n{NOTICE}\nEla comprou um limão para a mãe.",
        "repaired": f"{natural('pt', 1)}\nEla comprou um limÃ£o na feira da cidade.",
        "unlisted": f"{natural('pt', 2)}\n{NOTICE}\nEla escreveu para ana@correio.pt na semana passada.",
        "short": natural("pt", 3, 3),
    }
    source = write(tmp_path / "a.warc.gz", b"".join(warc_record(name, html(text)) for name, text in texts.items()))
    limits = write(tmp_path / "limits/por_Latn.yml", json.dumps(THRESHOLDS).encode()).parent
    write(limits / "por_Latn.words.txt", "limão\n".encode())
    flags = {"input": source, "output": tmp_path / "out", "language": "pt", "thresholds": limits}
    run(FINEWEB2, **flags, lid_model=LID_MODEL, no_url_filter=True, foreign_lines="remove", no_minhash=not minhash)
    kept, counts = records(tmp_path / "out"), manifest(tmp_path / "out")["counts"]
    assert ids(kept) == ["listed", "repaired"]
    assert kept[0]["text"] == texts["listed"].replace(f"{NOTICE}\n", "")
    assert counts["rejected"] == {"gopher_short_doc": 1, "no_listed_word": 1}
    assert (counts["lines"], counts["foreign_lines"]) == ({"checked": 31, "foreign": 1}, {"eng_Latn": 1})
    assert "masked" not in counts  # the address was in a rejected page


def test_foreign_lines_are_counted_by_default_and_removed_on_request(tmp_path):
    body = ["Notícias", *natural("pt", 0).split("\n"), "", "CAPÍTULO V - NO ESCRITÓRIO", "OK", natural("pt", 1, 1)]
    rows = [{"id": "page", "text": "\n".join([*MENU, *body, NOTICE, natural("de", 0, 1)])}]
    flags = paths(tmp_path, rows) | {"language": "pt", "lid_model": LID_MODEL}
    for action in ("count", "remove", "ignore"):
        run(LANGUAGE, **flags | {"output": tmp_path / action}, foreign_lines=None if action == "count" else action)
    assert records(tmp_path / "count") == records(tmp_path / "ignore")
    assert records(tmp_path / "remove")[0]["text"] == "\n".join(body)
    for action in ("count", "remove"):
        assert manifest(tmp_path / action)["counts"]["foreign_lines"] == {"deu_Latn": 1, "eng_Latn": len(MENU) + 1}
    run("tools/report", input=tmp_path / "remove", output=tmp_path / "report")
    assert "Lines in another language: 7 of 25, removed" in (tmp_path / "report/report.html").read_text()
    assert "lines" not in manifest(tmp_path / "ignore")["counts"]
    assert "foreign_lines" not in manifest(tmp_path / "count")["settings"]
    assert "another job" in refused(LANGUAGE, **flags | {"output": tmp_path / "count"}, foreign_lines="remove")
    chats = write(tmp_path / "chats.jsonl", [{"messages": [{"role": "user", "content": natural("pt", 0)}]}])
    assert call(LANGUAGE, **flags | {"input": chats}, foreign_lines="remove")[0] == 2


def test_a_low_score_and_a_page_of_foreign_lines_are_rejected_with_measure_and_limit(tmp_path):
    mixed = "\n".join([natural("pt", 0, 8), natural("en", 0, 5), natural("de", 0, 5)])
    flags = paths(tmp_path, [{"id": "mixed", "text": mixed}]) | {"language": "pt", "lid_model": LID_MODEL}
    run(LANGUAGE, **flags, language_score=0, foreign_lines="remove")
    reason, measure, limit = rejections(tmp_path / "out")["mixed"]
    assert (reason, limit, records(tmp_path / "out", "rejected")[0]["text"]) == ("mostly_foreign_lines", 0.5, mixed)
    assert 0.5 < measure < 0.7
    crawl = {"input": write(tmp_path / "a.warc.gz", warc_record("mixed", html(mixed))), "no_url_filter": True}
    for script, more in ((LANGUAGE, {}), ("data/cc/extract", crawl)):
        run(script, **flags | more | {"output": tmp_path / script}, language_score=0.99)
        score = records(tmp_path / script, "rejected")[0]["metadata"]["language_score"]
        assert rejections(tmp_path / script) == {"mixed": ("low_language_score", score, 0.99)}


@needs_corpus
@pytest.mark.parametrize(("name", "language"), [("por_bosque", "pt"), ("hin_pud", "hi"), ("cmn_pud", "zh")])
def test_true_lines_stay(tmp_path, name, language):
    rows = [{"text": text} for text in corpus_texts(name)[:400]]
    run(LANGUAGE, **paths(tmp_path, rows), language=language, lid_model=LID_MODEL)
    lines = manifest(tmp_path / "out")["counts"]["lines"]
    assert lines["foreign"] <= 0.001 * lines["checked"] and lines["checked"] > 900
