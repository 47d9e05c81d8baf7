"""tools/corpus_stats.py, against plain counts and against what quality.py really does."""

import html
import json
import random
import re
import shutil
from collections import Counter
from dataclasses import asdict, replace

import numpy as np
import pytest
from markdown_it import MarkdownIt

from llm_foundry.data.filters.fineweb.thresholds import ENGLISH
from llm_foundry.tools.corpora.stats import tallies
from llm_foundry.tools.corpora.stats.bins import Bins
from llm_foundry.tools.corpora.stats.distributions import Distributions
from llm_foundry.tools.corpora.stats.passes import SampledDocument
from llm_foundry.tools.reporting.charts import make_histogram
from llm_foundry.tools.reporting.excerpts import HEAD_CHARACTERS, Redactor
from llm_foundry.tools.reporting.formatting import format_measure

from browser_helpers import chromium
from helpers import (
    MINHASH,
    QUALITY,
    cut_short,
    ids,
    main,
    manifest,
    prose,
    records,
    refused,
    results,
    run,
    words_of,
    write,
)
from loopback import serving
from release_helpers import unpack_outputs

pytestmark = pytest.mark.xdist_group("corpus_stats")
STATS = "tools/corpus_stats"
ARABIC = "هذا نص عربي يُقرأ من اليمين إلى اليسار."
ALPHA, SHORT = "gopher_below_alpha_threshold", "gopher_short_doc"


def pages(count=240):
    """Documents of which some are short, some full of numbers, and some both."""
    rng = random.Random(0)
    for number in range(count):
        figures = " ".join(str(rng.randrange(10**4)) for _ in range(rng.choice([0, 0, rng.randrange(30)])))
        site = min(rng.randrange(9), rng.randrange(9))
        yield {
            "id": f"page-{number}",
            "text": f"{prose(number, rng.randrange(3, 14))} {figures}".strip(),
            "url": f"https://{rng.choice(['www', 'news'])}.site{site}.co.uk/{number}",
            "date": f"{rng.randrange(2019, 2024)}-{rng.randrange(1, 13):02d}-01T10:00:00Z",
            "source": rng.choice(["web", "books", None]),
            "license": rng.choice(["CC-BY-4.0", None]),
            "score": rng.random(),
        }


def stats(output, **flags):
    run(STATS, **{"language": "en", "workers": 1} | flags, output=output)
    return json.loads((output / "stats.json").read_text())


def table(figures, key, part="kept", what="documents"):
    (found,) = [each for each in figures["tables"] if each["key"] == key]
    return {row["name"]: row["sizes"][part][what] for row in found["rows"] if row["sizes"][part]["documents"]}


def thresholds(figures, kind="rules"):
    return {each["key"]: each["threshold"] for each in figures[kind]}


def page_text(output):
    page = re.sub(r"<style>.*?</style>|<[^>]*>", " ", (output / "report.html").read_text(), flags=re.DOTALL)
    return " ".join(html.unescape(page).split())


def save_thresholds(path, **changes):
    return write(path, json.dumps(asdict(replace(ENGLISH, **changes))).encode())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("corpus"), list(pages())
    for number in range(3):
        write(root / f"raw/{number}.jsonl.gz", rows[number::3])
    own = save_thresholds(root / "own.json", max_non_alpha_words_ratio=0.82)
    run(QUALITY, input=root / "raw", output=root / "run/clean", language="en", thresholds=own)
    return root


@pytest.fixture(scope="module")
def figures(made):
    return stats(made / "run/stats", input=made / "run/clean")


def test_sizes_equal_plain_counts(made, figures):
    for part, folder in (("kept", "data"), ("rejected", "rejected")):
        rows = records(made / "run/clean", folder)
        about = [row["metadata"] for row in rows]
        assert figures["sizes"][part] == {"documents": len(rows), "bytes": sum(len(row["text"]) for row in rows)}
        assert table(figures, "source", part) == Counter(each["source"] or "" for each in about)
        assert table(figures, "license", part) == Counter(each["license"] or "" for each in about)
        assert table(figures, "date", part) == Counter(each["date"][:4] for each in about)
        assert table(figures, "domain", part) == Counter(re.search(r"site[^/]*", each["url"])[0] for each in about)
        size = sum(len(row["text"]) for row in rows if 300 <= len(row["text"]) < 1000)
        assert table(figures, "length", part, "bytes")["300 to 999"] == size > 0
    assert manifest(made / "run/stats")["counts"] == {"read": 240, "written": 240, "rejected": {}, "measured": 240}


def test_the_shares_are_what_the_filter_does_at_other_limits(made, figures, tmp_path):
    def keeps(limit):
        own = save_thresholds(tmp_path / f"{limit}.json", max_non_alpha_words_ratio=limit)
        run(QUALITY, input=made / "raw", output=tmp_path / str(limit), language="en", thresholds=own)
        return manifest(tmp_path / str(limit))["counts"]["written"]

    rule = thresholds(figures)[ALPHA]
    assert (figures["thresholds"], rule["limit"]) == ("manifest", 0.82) and rule["broken"] > rule["alone"] > 0
    assert round(rule["alone"] * 240) == keeps(0) - figures["sizes"]["kept"]["documents"]
    assert len({share for _, share in rule["kept_at"]}) > 3
    for limit, share in rule["kept_at"][::3]:
        assert round(share * 240) == keeps(limit)
    # The stage's input gives the same figures as its output with what it rejected.
    before = stats(tmp_path / "before", input=made / "raw", thresholds=made / "own.json")
    assert before["rules"] == figures["rules"] and before["thresholds"] == "given"


def test_the_result_depends_on_neither_tasks_nor_files(made, tmp_path):
    alone = stats(tmp_path / "a", input=made / "raw", sample=50)
    stats(tmp_path / "b", input=made / "raw", sample=50, tasks=3, workers=2)
    assert results(tmp_path / "a") == results(tmp_path / "b") and alone["sampled"]["kept"] == 50
    write(tmp_path / "raw/all.jsonl", list(pages())[::-1])
    assert stats(tmp_path / "c", input=tmp_path / "raw", sample=50) == alone
    assert stats(tmp_path / "d", input=made / "raw", sample=50, seed=1)["rules"] != alone["rules"]
    assert sum(map(sum, alone["rules"][0]["counts"].values())) == pytest.approx(240, abs=0.5)


@pytest.mark.full
def test_slurm_gives_the_local_result(cluster, made, figures, tmp_path):
    words = words_of(input=made / "run/clean", language="en", output=tmp_path / "out", executor="slurm", tasks=2)
    assert (result := cluster.foundry(STATS, *words)).returncode == 0, result.stderr
    assert results(tmp_path / "out") == results(made / "run/stats")


def test_a_dry_run_and_a_download_need_no_network_and_write_nothing(made, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run(QUALITY, input=made / "raw/0.jsonl.gz", output=tmp_path / "clean", language="de", thresholds=made / "own.json")
    flags = {"input": tmp_path / "clean", "language": "de", "output": tmp_path / "out"}
    run(STATS, **flags, download_only=True)
    assert '"action": "run"' in run(STATS, **flags, dry_run=True) and not (tmp_path / "out").exists()
    assert "--thresholds" in refused(STATS, **flags | {"input": made / "raw"}, download_only=True)


def test_a_stopped_run_continues(made, tmp_path):
    raw = shutil.copytree(made / "raw", tmp_path / "raw")
    repair = cut_short(raw / "2.jsonl.gz")
    assert "damaged" in refused(STATS, input=raw, output=tmp_path / "out", language="en", workers=1, sample=20)
    repair()
    assert "continuing with 1 of 3" in run(
        STATS, input=raw, output=tmp_path / "out", language="en", workers=1, sample=20
    )
    stats(tmp_path / "whole", input=raw, sample=20)
    assert results(tmp_path / "out") == results(tmp_path / "whole")


@pytest.mark.parametrize("saved, warning", [("sample", "no random sample"), ("none", "only those that it kept")])
def test_few_saved_rejects_are_weighted_or_missed_openly(figures, tmp_path, saved, warning):
    raw = write(tmp_path / "raw.jsonl", list(pages()))
    run(QUALITY, input=raw, output=tmp_path / "clean", language="en", keep_rejected=saved)
    found, counts = stats(tmp_path / "out", input=tmp_path / "clean"), manifest(tmp_path / "clean")["counts"]
    assert found["saved_rejected"] < 240 - counts["written"] and "rejected" not in found["sizes"]
    assert warning in page_text(tmp_path / "out")
    kept = dict(thresholds(found)[ALPHA]["kept_at"])[0.8]
    assert kept == pytest.approx(counts["written"] / 240 if saved == "sample" else 1, abs=1e-5)


def test_two_stages_are_compared(made, figures, tmp_path):
    found = stats(tmp_path / "a", input=made / "run/clean", compare=made / "raw")
    assert (found["name"], found["compared"], found["sizes"]["compared"]["documents"]) == ("clean", "raw", 240)
    assert table(found, "source", "compared") == Counter(row["source"] or "" for row in pages())
    assert thresholds(found)[SHORT]["broken_in_compared"] == thresholds(figures)[SHORT]["broken"] > 0
    assert stats(tmp_path / "b", input=[made / "raw", made / "run/clean"]) == found  # and not counted twice
    turned = thresholds(stats(tmp_path / "c", input=made / "raw", compare=made / "run/clean", sample=30))[ALPHA]
    assert (turned["limit"], turned["broken_in_compared"]) == (0.82, 0)
    other = write(tmp_path / "other.jsonl", [{"body": prose(0)}])
    assert stats(tmp_path / "d", input=made / "run/clean", compare=other, text_key="body")["sampled"]["compared"] == 1


def test_several_inputs_of_any_form_are_one_corpus(tmp_path):
    sheet = (
        "\ufeffText;URL;Date;Edu_Score\r\nOne.;WWW.Example.PT/a;31/12/2020;1,5\r\nTwo.;http://10.0.0.1/;20210304;2\r\n"
    )
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    inputs = [write(tmp_path / "sheet.csv", sheet.encode()), write(tmp_path / "chats.jsonl", [chat, {"text": ""}, {}])]
    found = stats(tmp_path / "out", input=inputs)
    assert table(found, "source") == {"sheet.csv": 2, "chats.jsonl": 2}
    assert table(found, "domain") == {"example.pt": 1, "an IP address": 1, "": 2}
    assert table(found, "date") == {"2020": 1, "2021-03": 1, "": 2}
    assert [(each["key"], each["quantiles"]) for each in found["scores"]] == [("edu_score", [1.5, 1.5, 1.5, 2, 2])]
    assert manifest(tmp_path / "out")["counts"]["rejected"] == {"malformed": 1}


def test_scores_show_the_limit_that_was_applied(tmp_path):
    rows = [{"text": prose(number) + " ж" * 30 * number, "size": 10**number} for number in range(10)]
    raw = write(tmp_path / "raw.jsonl", rows * 2)
    run("data/filters/language", input=raw, output=tmp_path / "latin", language="en", method="script")
    limits = thresholds(stats(tmp_path / "a", input=tmp_path / "latin"), "scores")
    lost = manifest(tmp_path / "latin")["counts"]["rejected"]["low_language_score"]
    assert (limits["language_score"]["limit"], limits["language_score"]["alone"]) == (0.85, lost / 20)
    assert limits["size"] is None
    nearest = max(row["metadata"]["measure"] for row in records(tmp_path / "latin", "rejected"))
    assert re.search(r"Measures (\S+), at a limit of 0.85", page_text(tmp_path / "a"))[1] == f"{nearest:.3g}"
    run(
        "data/filters/language",
        input=raw,
        output=tmp_path / "only",
        language="en",
        method="script",
        keep_rejected="none",
    )
    assert thresholds(stats(tmp_path / "c", input=tmp_path / "only"), "scores")["language_score"]["limit"] == 0.85
    run(MINHASH, input=raw, output=tmp_path / "unique", language="en")
    scores = {each["key"]: each for each in stats(tmp_path / "b", input=tmp_path / "unique")["scores"]}
    assert scores.keys() == {"size", "minhash_cluster_size"} and scores["minhash_cluster_size"]["quantiles"][0] == 2


def test_a_limit_is_found_in_the_rejected_records_and_ties_at_it_did_not_pass():
    kept = [SampledDocument("", "", "", 1, [], {"score": score}) for score in (2, 3)]
    lost = [SampledDocument("", "", "", 1, [], {"score": score}, "low_score", score, 2) for score in (1, 2)]
    (found,) = Distributions(kept + lost, [], show=None, excerpts=0).of_scores([], "eng_Latn")
    assert (found.threshold.limit, found.threshold.is_upper, dict(found.threshold.kept_at)[2]) == (2, False, 0.5)


def test_a_stage_that_kept_nothing_and_mistakes(made, tmp_path):
    raw = write(tmp_path / "raw.jsonl", [{"text": prose(1, 2)}, {"text": ""}])
    run(QUALITY, input=raw, output=tmp_path / "nothing", language="en")
    assert thresholds(stats(tmp_path / "a", input=tmp_path / "nothing"))[SHORT]["broken"] == 1
    flags = {"output": tmp_path / "out", "workers": 1}
    assert "filtered as eng_Latn" in refused(STATS, input=made / "run/clean", language="de", **flags)
    assert "is empty" in refused(STATS, input=raw, compare=write(tmp_path / "no.jsonl", []), language="en", **flags)


def test_outputs_of_the_first_release_are_read(tmp_path):
    unpack_outputs(tmp_path)
    for name in ("clean", "corpus"):  # of quality.py and of fineweb2.py
        counts = manifest(tmp_path / name)["counts"]
        found = stats(tmp_path / f"{name}-stats", input=tmp_path / name)
        assert (found["thresholds"], found["sizes"]["kept"]["documents"]) == ("manifest", counts["written"])
        assert {each["name"]: each["count"] for each in found["reasons"]} == counts["rejected"] and found["rules"]


def test_past_the_limit_of_names_the_common_ones_stay_within_the_stated_error(monkeypatch):
    monkeypatch.setattr(tallies, "MOST_NAMES", 100)
    rng, tally = random.Random(0), tallies.Tally()
    names = [str(int(rng.paretovariate(0.3))) for _ in range(20_000)]
    for name in names:
        tally.add(name, 1, 1)
        assert len(tally.sizes) <= 100
    assert 0 < tally.undercount <= len(names) / 50
    for name, count in Counter(names).items():
        assert count - tally.undercount <= tally.sizes.get(name, [0])[0] <= count


def test_no_bin_lies_on_both_sides_of_a_threshold():
    rng = np.random.default_rng(0)
    for _ in range(300):
        values = rng.normal(rng.choice([0, 1, 50]), rng.choice([0, 1, 30]), rng.choice([1, 200]))
        values = rng.choice([np.round, np.abs, np.exp, np.negative, lambda it: np.round(np.abs(it)) ** 3])(values)
        limit, is_upper = float(rng.choice([0, 0.3, 1, 2, 1e5, values[0]])), rng.random() < 0.5
        bins = Bins.fit(values, limit, is_upper)
        counts = bins.count(values, np.ones(len(values)))
        below = (values <= limit if is_upper else values < limit).sum()
        assert sum(counts[: bins.edges.index(limit)]) == below and sum(counts) == len(values)
        assert 0 <= make_histogram(bins.edges, bins.is_log, {"kept": counts}, None, limit).limit <= 100
    assert [format_measure(value, 0.3) for value in (0.30004, 0.3, 0.8139)] == ["0.30004", "0.3", "0.814"]


def test_personal_data_is_masked_and_no_excerpts_means_no_text(tmp_path):
    private = ["ana@gmail.com", "+351 912 345 678", "4111 1111 1111 1111", "hunter2", "8.8.4.4"]
    url = "https://ana:hunter2@8.8.4.4/ana%40gmail.com?token=hunter2"
    row = {"id": private[0], "text": "Write " + ", or ".join(private[:3]), "url": url, "source": private[0]}
    raw = write(tmp_path / "raw.jsonl", [row, {"text": prose(0)}])
    run(QUALITY, input=raw, output=tmp_path / "clean", language="en")
    shown = json.dumps(stats(tmp_path / "a", input=tmp_path / "clean")) + page_text(tmp_path / "a")
    assert "Write email@example.com" in shown and not [each for each in [*private, "gmail"] if each in shown]
    stats(tmp_path / "b", input=tmp_path / "clean", excerpts=0)
    assert not re.search(f"Write|https|{prose(0)[:20]}", page_text(tmp_path / "b"))
    head = (f"{'a' * 60}@gmail.com " * 35 + "secret.name@gmail.com")[:HEAD_CHARACTERS]  # it ends in half an address
    assert head.endswith("secret.name@gma") and "secret" not in Redactor("eng_Latn").make_excerpt("", "", head, "").text


def test_the_card_has_the_figures_of_its_own_stage(made, figures, tmp_path):
    run("tools/report", input=made / "run", output=tmp_path / "report")
    card = (tmp_path / "report/dataset-card.md").read_text()
    for key, name in (("license", "CC-BY-4.0"), ("domain", "site0.co.uk"), ("source", "books"), ("date", "2021")):
        assert f"| {name} | {table(figures, key)[name]} |" in card
    assert "stats/report.html" in page_text(tmp_path / "report") and "Cannot read" not in page_text(tmp_path / "report")
    root = shutil.copytree(made / "run", tmp_path / "run")
    run(QUALITY, input=made / "raw", output=root / "clean", language="en", overwrite=True)
    run("tools/report", input=root, output=tmp_path / "later")
    later = (tmp_path / "later/dataset-card.md").read_text()
    assert "| Licence |" in card and "| Licence |" not in later and "has not described this stage" in later


def test_the_report_shows_removed_passages_and_what_a_rule_measured(tmp_path):
    rows = [{"text": f"{prose(number)}\n{prose('shared')}"} for number in range(6)] + [{"text": prose(9, 3)}]
    run(QUALITY, input=write(tmp_path / "raw.jsonl", rows), output=tmp_path / "run/clean", language="en")
    run("data/filters/passages", input=tmp_path / "run/clean", output=tmp_path / "run/trimmed", language="en")
    run("tools/report", input=tmp_path / "run", output=tmp_path / "report")
    before, after = (sum(len(row["text"]) for row in records(tmp_path / "run" / it)) for it in ("clean", "trimmed"))
    page, card = page_text(tmp_path / "report"), (tmp_path / "report/dataset-card.md").read_text()
    assert all(f"removed {before - after:,} characters" in each for each in (page, card))
    assert "Measures 42, at a limit of 50" in page


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


def test_the_samples_are_the_nearest_on_their_sides(made, figures, browser):
    browser.open(made / "run/stats/report.html")
    rejected = [row for row in records(made / "run/clean", "rejected") if row["metadata"]["reason"] == ALPHA]
    nearest = sorted((row["metadata"]["measure"] for row in rejected), reverse=True)[:3]
    beyond, within = (browser.texts(f"#rule-{ALPHA} .side.{side} .value") for side in ("lost", "kept"))
    assert [float(note.split()[1]) for note in beyond] == pytest.approx(nearest, abs=1e-3)
    words = [re.findall(r"\w+|\.", row["text"]) for row in records(made / "run/clean")]
    nearest = sorted(sum(map(str.isalpha, each)) / len(each) for each in words)[:3]
    assert [float(note.split()[1]) for note in within] == pytest.approx(nearest, abs=1e-3)
    assert set(browser.texts(f"#rule-{ALPHA} .side.kept bdi:first-child")) <= set(ids(records(made / "run/clean")))
    boxes = f"['line.limit', 'path.alone', 'path.kept'].map(it => document.querySelector('#rule-{ALPHA} ' + it))"
    line, lost, kept = browser.value(f"{boxes}.map(it => it.getBoundingClientRect().toJSON())")
    assert lost["left"] < lost["right"] - 1 <= line["x"] <= kept["left"] + 1 < kept["right"]


def test_markup_and_right_to_left_text_show_as_text_and_nothing_is_requested(browser, tmp_path):
    asked = []
    with serving(lambda path, body: asked.append(path)) as address:
        markup = f"\"'></title></style></svg><script>window.ran=1</script><img src={address}/i onerror=window.ran=1>"
        markup += " {{ 7*7 }} &amp; ![a](b)"
        name = "<img src=x onerror=window.ran=1>\"'"
        rows = [
            {"id": each, "text": text, "url": url, "source": each, "license": each, "language": each, each: 1}
            for each, url in ((markup, f"javascript:{markup}"), (ARABIC, f"https://مثال.إختبار/\u202e{ARABIC}"))
            for text in (each, f"{each * 3}\n{prose(0, 40)}", "x" * 400)
        ]
        raw = write(tmp_path / f"{name}.jsonl", rows)
        run(QUALITY, input=raw, output=tmp_path / "run" / name, language="en")
        stats(tmp_path / "run/stats", input=tmp_path / "run" / name, compare=raw)
        page = tmp_path / "run/stats/report.html"
        for policy in (True, False):  # escaping must be enough by itself
            browser.open(page, policy)
            for selector in ("blockquote", ".excerpt bdi", "#by-source bdi", "#by-license bdi", "#scores h3 bdi"):
                assert {markup, ARABIC} <= set(browser.texts(selector)), selector
            assert f"javascript:{markup}" in browser.texts(".excerpt bdi") and browser.texts("h1") == [name]
            assert browser.value("window.ran") is None and not browser.texts("script, img, iframe, a:not([href^='#'])")
            assert browser.requests() == [page.as_uri()] and not browser.seen("Log.entryAdded")
    assert not asked
    each = (
        "[...document.querySelectorAll('blockquote, bdi')].map(it => [it.textContent, getComputedStyle(it).direction])"
    )
    assert {way for text, way in browser.value(each) if text == ARABIC} == {"rtl"}
    for width in (1400, 800, 320):
        browser.emulate(width, "dark")
        assert browser.value("document.documentElement.scrollWidth") <= width
    run("tools/report", input=tmp_path / "run", output=tmp_path / "report")
    card = MarkdownIt().enable("table").render((tmp_path / "report/dataset-card.md").read_text().split("\n---\n")[1])
    assert not re.search("<(script|img|a) ", card) and markup in html.unescape(card)


if __name__ == "__main__":
    main(__file__)
