"""evals/report.py, on made-up results whose figures are known."""

import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from sklearn.metrics import f1_score

from llm_foundry.evals.reporting import plots
from llm_foundry.evals.reporting.comparison import compare
from llm_foundry.evals.reporting.leaderboard import read_leaderboard
from llm_foundry.evals.reporting.markdown import render
from llm_foundry.evals.reporting.model_page import find_new_tasks
from llm_foundry.evals.results import statistics
from llm_foundry.evals.results.store import ScoreEntry, ScoreStore
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log_to_console

from evals_helpers import REPORT
from helpers import main, read_jsonl, refused, run, write


def add(root, model, task, values, step=None, metric="acc", value=None, choices=4, bits=None, language=None, **counts):
    """Store a result as run.py does."""
    items = [{"task": task, "id": n, "hash": str(n), "values": {metric: own}} for n, own in enumerate(values)]
    items = [item | {"target": "1", "replies": [[-1.0]]} for item in items]
    score = {"value": float(np.mean(values)) if value is None else value, "higher_is_better": metric == "acc"}
    score["stderr"] = float(stats.sem(values)) if value is None else None
    summary = {"metrics": {metric: score}, "members": [task], "items": len(items), "data": str(len(items))}
    summary |= {"shots": 0, "version": "1", "guessing": 1 / choices}
    if bits:
        for item in items:
            item["values"]["answer_bits_per_byte"] = [-bits * math.log(2) * (9 + item["id"] % 2 * 2), 10]
            item |= {"question": f"<b>Q{item['id']}</b>", "choice_texts": ["no |", "*yes*"], "right": [1]}
            item["picks"] = {"acc": int(item["values"]["acc"])}
        summary["metrics"]["answer_bits_per_byte"] = {"value": bits, "stderr": 0.01, "higher_is_better": False}
    result = {"tasks": {task: summary}, "shown": [task], "generation": {}, "definition": task, "harness": "0"}
    result["counts"] = {"requests": len(items), "prompts_cut": 0} | counts
    result["settings"] = dict.fromkeys(("backend", "limit", "system_prompt", "seed", "model_args"))
    result["used"] = dict.fromkeys(("dtype", "batch_size", "max_length", "add_bos", "chat_template"))
    (store := ScoreStore(root)).save(key := digest([model, step, task]), result, items)
    store.record(
        ScoreEntry(model, step, step and 1000 * step, step and model, f"{model}{step}", task, key, language=language)
    )


def hits(count, of=100):
    return [1.0] * count + [0.0] * (of - count)


def report(folder, **flags):
    run(REPORT, input=folder / "scores", output=folder / "report", **flags)
    return json.loads((folder / "report/report.json").read_text()), (folder / "report/report.md").read_text()


def test_means_ranks_coverage_and_chance_and_a_report_follows_its_scores(tmp_path):
    root = tmp_path / "scores"
    for step, (four, two) in {10: (25, 50), 20: (70, 55)}.items():
        add(root, "/runs/a/checkpoints", "four", hits(four), step, truncated=step - 10)
        add(root, "/runs/a/checkpoints", "two", hits(two), step, choices=2)
    add(root, "/runs/c", "two", hits(90), choices=2)  # so that the task counts
    add(root, "/runs/b", "four", hits(100))
    figures, page = report(tmp_path)
    assert [(each["model"], each["step"], each["rank"], each["mean"]) for each in figures["models"]] == [
        ("a/checkpoints", 20, 1, pytest.approx((60 + 10) / 2)),
        ("a/checkpoints", 10, 2, 0),
        ("b", None, None, 100),  # it lacks the harder task
        ("c", None, None, pytest.approx(80)),
    ]
    error = 100 * math.hypot(stats.sem(hits(70)) / 0.75, stats.sem(hits(55)) / 0.5) / 2
    assert f"| 1 | a/checkpoints | 20 | 20,000 | 35.0 ± {error:.1f} | 2 of 2 |" in page
    assert "| a/checkpoints:20 | two |\n" in page.split("## Still at chance")[1]
    assert "| a/checkpoints:20 | four | 100 | 0 | 10 |" in page
    verdicts = {each["task"]: each["verdict"] for each in figures["comparisons"]}
    assert verdicts == {"four": "better", "two": "not clear", None: "better"}  # five items are too few
    pictures = re.findall(r"!\[.*\]\((.*)\)", page + (tmp_path / "report/comparison-1.md").read_text())
    assert sorted(pictures) == sorted(path.name for path in tmp_path.glob("report/*.png")) != []
    assert "already finished" in run(REPORT, input=root, output=tmp_path / "report")

    suite = write(tmp_path / "s.toml", b"[benchmarks]\nfour = {chance = 0.4}\n")
    figures, _ = report(tmp_path, suite=suite, compare=["b", "a/checkpoints:10"])
    assert [each["mean"] for each in figures["models"]] == pytest.approx([100, 50, -25])
    assert [(each["difference"], each["verdict"]) for each in figures["comparisons"]] == [(-0.75, "worse")]
    assert "Did you mean 'a/checkpoints:10'?" in refused(
        REPORT, input=root, output=tmp_path / "r", compare="a/checkpoints:11"
    )
    assert "holds no scores" in refused(REPORT, input=tmp_path / "report", output=tmp_path / "r")


def test_a_ranking_leaves_out_tasks_at_chance_and_then_goes_by_bits_per_byte(tmp_path):
    root = tmp_path / "scores"
    for model, (count, bits) in {"lucky": (33, 3.0), "learning": (20, 2.0), "between": (25, 2.5)}.items():
        add(root, model, "noise", hits(count), bits=bits)
        add(root, model, "unsolved", hits(0), choices=math.inf)
    figures, page = report(tmp_path)
    assert [(each["model"], each["bits_per_byte"]) for each in figures["models"]] == [
        ("learning", 2),
        ("between", 2.5),
        ("lucky", 3),
    ]
    assert figures["ranked_by"] == [{"task": "noise", "metric": "answer_bits_per_byte"}]
    assert "at chance or at zero: noise, unsolved." in page

    for model, count in {"lucky": 50, "learning": 51, "between": 52}.items():
        add(root, model, "telling", hits(count))
    figures, _ = report(tmp_path)
    assert [each["model"] for each in figures["models"]] == ["between", "learning", "lucky"]
    assert figures["ranked_by"] == [{"task": "telling", "metric": "acc"}]
    figures, page = report(tmp_path, suite=write(tmp_path / "s.toml", b"[benchmarks]\nunsolved = {}\n"))
    assert [each["rank"] for each in figures["models"]] == [None] * 3 and "No task is left" in page


def test_among_many_guessing_checkpoints_a_lucky_one_seldom_makes_a_task_count(tmp_path):
    rng = np.random.default_rng(0)
    for task in range(10):
        for step in range(30):
            add(tmp_path, "run", f"t{task}", hits(rng.binomial(100, 0.25)), step)
    board = read_leaderboard([tmp_path], None)
    assert sum(all(model.cells[task.name].is_at_chance() for model in board.models) for task in board.tasks) < 8
    assert len(board.tasks_at_chance) >= 9


def test_among_many_guessed_tasks_a_lucky_one_does_not_displace_bits_per_byte(tmp_path):
    for task in range(20):
        add(tmp_path / "scores", "lucky", f"t{task}", hits(25 if task else 37), bits=3.0)
        add(tmp_path / "scores", "learning", f"t{task}", hits(25), bits=2.0)
    assert [each["model"] for each in report(tmp_path)[0]["models"]] == ["learning", "lucky"]
    add(tmp_path / "scores", "lucky", "telling", hits(60))
    assert [each["task"] for each in report(tmp_path)[0]["ranked_by"]] == ["t0", "telling"]


def test_scores_without_the_right_answers_bits_are_ranked_and_shown_beside_newer_ones(tmp_path):
    for model, (count, answers, text) in {"new": (30, 1.0, 3.0), "released": (20, None, 2.0)}.items():
        add(tmp_path / "scores", model, "quiz", hits(count), bits=answers)
        add(tmp_path / "scores", model, "text", [[-text * math.log(2), 1]] * 9, metric="bits_per_byte", value=text)
    figures, _ = report(tmp_path)
    assert [(each["model"], each["rank"]) for each in figures["models"]] == [("released", 1), ("new", 2)]
    assert read_jsonl(tmp_path / "report/comparison-1.jsonl")[0]["right"] == "*yes*"
    suite = write(tmp_path / "s.toml", b'[benchmarks]\nquiz = {metric = "answer_bits_per_byte"}\n')
    assert "released on quiz" in run(REPORT, input=tmp_path / "scores", output=tmp_path / "report", suite=suite)
    assert [each["rank"] for each in report(tmp_path, suite=suite)[0]["models"]] == [1, None]


def test_a_models_page_has_its_gain_beside_its_loss_and_the_items_that_differ(tmp_path):
    from markdown_it import MarkdownIt

    root = tmp_path / "scores"
    for model, (first, second, old, bits) in {"base": (30, 50, 70, (3, 1)), "adapted": (60, 60, 55, (2, 1.25))}.items():
        add(root, model, "pt_a", hits(first), bits=bits[0], language="por_Latn")
        add(root, model, "pt_b", hits(second), choices=2, language="por_Latn")
        add(root, model, "en", hits(old), bits=bits[1], language="eng_Latn")
    figures, _ = report(tmp_path, compare=["base", "adapted"], new="pt")
    assert [
        [each[key] for key in ("language", "new", "mean", "difference", "verdict")] for each in figures["languages"]
    ] == [
        ["por_Latn", True, "score", pytest.approx((30 / 0.75 + 10 / 0.5) / 2), "better"],
        ["por_Latn", True, "bits per byte", pytest.approx(-1), "better"],
        ["eng_Latn", False, "score", pytest.approx(-15 / 0.75), "worse"],
        ["eng_Latn", False, "bits per byte", pytest.approx(0.25), "worse"],
    ]
    paired = stats.ttest_rel(hits(55), hits(70)).confidence_interval()
    assert figures["languages"][2]["interval"] == pytest.approx([100 * end / 0.75 for end in paired], abs=1.5)
    items = read_jsonl(tmp_path / "report/comparison-1.jsonl")
    assert [(item["id"], item["change"]) for item in items if item["task"] == "en"] == [
        (n, "worse") for n in range(55, 70)
    ]
    html = MarkdownIt().enable("table").render((tmp_path / "report/comparison-1.md").read_text()).replace("\n", "")
    assert "<td>eng_Latn</td><td>score</td><td>60.0</td><td>40.0</td><td>-20.0</td>" in html
    assert "<td>55</td><td>worse</td><td>&lt;b&gt;Q55&lt;/b&gt;</td><td>*yes*</td><td>*yes*</td><td>no |</td>" in html
    figures, _ = report(tmp_path, compare=["base", "adapted"], new="en")  # a task's name comes first
    assert (figures["languages"][0]["language"], figures["languages"][0]["new"]) == ("eng_Latn", True)
    assert "no such language or task" in refused(REPORT, input=root, output=tmp_path / "r", new="de")


def test_the_new_language_is_spelled_as_for_run(tmp_path):
    codes = {"swa": "swh_Latn", "zh-Hant": "cmn_Hani", "tgl": "fil_Latn", "pa-PK": "pan_Arab", "bgc": "bgc_Deva"}
    for code in [*codes.values(), "pan_Guru"]:
        add(tmp_path, "model", f"in {code}", hits(50), language=code)
    board = read_leaderboard([tmp_path], None)
    assert all(find_new_tasks(board, [word]) == {f"in {code}"} for word, code in codes.items())


def test_an_encoders_bits_are_neither_ranked_nor_judged_beside_a_decoders(tmp_path):
    for model, bits in {"decoder": 2.0, "encoder": 1.0}.items():
        add(tmp_path / "scores", model, "t", hits(25), bits=bits)
    path = tmp_path / f"scores/results/{digest(['encoder', None, 't'])}.json"
    result = json.loads(path.read_text())
    path.write_text(json.dumps(result | {"used": result["used"] | {"likelihood": "pseudo"}}))
    figures, _ = report(tmp_path, compare=["decoder", "encoder"])
    assert [each["rank"] for each in figures["models"]] == [None, None]
    assert {each["mean"]: each["verdict"] for each in figures["languages"]} == {
        "score": "not clear",
        "bits per byte": "no interval",
    }


@pytest.mark.parametrize(
    ("other", "tokens", "window_bytes", "is_fair"),
    [
        ({"tokenizer": "b"}, 65, None, False),
        ({"max_length": 128}, 65, None, False),
        ({"tokenizer": "b"}, 64, None, True),
        ({"tokenizer": "b"}, 65, 32, True),
        ({}, 65, None, True),
    ],
)
def test_texts_that_were_cut_in_other_places_get_no_rank_or_verdict(other, tokens, window_bytes, is_fair, tmp_path):
    store = ScoreStore(tmp_path)
    for model, bits, used in (("a", 2, {}), ("b", 1, other)):
        add(tmp_path, model, "t", [[-bits * math.log(2) * 10, 10]] * 8, metric="bits_per_byte", value=bits)
        result = store.result(key := digest([model, None, "t"]))
        result["used"] |= {"tokenizer": "a", "max_length": 64} | used
        result["settings"]["window_bytes"] = window_bytes
        store.save(key, result, [item | {"tokens": tokens} for item in store.items(key)])
    board = read_leaderboard([tmp_path], None)
    assert [rank for rank, _ in board.ranking()] == ([1, 2] if is_fair else [None, None])
    assert difference(tmp_path).verdict == ("better" if is_fair else "no interval")
    page = render(board, [], {}, [])
    assert ("--window-bytes" in page) == ("## Different settings" in page) == (not is_fair)


def test_a_curve_from_step_0_is_over_tokens_and_a_chance_that_was_edited_midway_is_told(tmp_path, capsys):
    for step in (0, 10):
        add(tmp_path, "run", "t", hits(50), step)
    (store := ScoreStore(tmp_path)).record(replace(store.entries()[1], chance=0.4))
    log_to_console()
    board, axes = read_leaderboard([tmp_path], None), Figure().add_subplot()
    assert "Choose with --suite" in capsys.readouterr().err
    plots._draw_curves(axes, board, lambda subject: subject.mean(board.tasks), None)
    assert list(axes.lines[0].get_xdata()) == [0, 10_000]


def test_another_bos_setting_or_task_version_is_flagged(tmp_path):
    for model in "ab":
        add(tmp_path / "scores", model, "t", hits(50))
    path = tmp_path / f"scores/results/{digest(['b', None, 't'])}.json"
    result = json.loads(path.read_text())
    result["used"]["add_bos"], result["tasks"]["t"]["version"] = True, "2"
    path.write_text(json.dumps(result))
    assert [each["setting"] for each in report(tmp_path)[0]["different_settings"]] == ["add_bos", "task_version"]


def difference(root):
    board = read_leaderboard([root], None)
    return compare(board, board.find("a"), board.find("b")).differences[0]


def test_a_paired_interval_is_scipys_and_sees_what_separate_errors_hide(tmp_path):
    rng = np.random.default_rng(0)
    first = (rng.random(2000) < 0.5).astype(float)
    second = np.where(rng.random(2000) < 0.05, rng.random(2000) < 0.85, first).astype(float)
    add(tmp_path, "a", "t", first.tolist())
    add(tmp_path, "b", "t", second.tolist())
    found = difference(tmp_path)
    assert found.interval == pytest.approx(tuple(stats.ttest_rel(second, first).confidence_interval()), abs=1e-3)
    assert found.verdict == "better"
    assert stats.ttest_ind(second, first).pvalue > 0.1

    add(tmp_path, "b", "t", second[:500].tolist())
    found = difference(tmp_path)
    assert (found.items, found.note) == (500, "only the items in common")
    assert found.value == pytest.approx((second - first)[:500].mean())


def test_intervals_cover_the_true_difference_about_95_times_in_100(monkeypatch, full):
    monkeypatch.setattr(statistics, "RESAMPLES", 2000 if full else 300)
    rng, covered, trials = np.random.default_rng(1), 0, 400 if full else 100
    for seed in range(trials):
        ease = rng.random(200)
        sides = [[{"task": "t", "values": {"acc": hit}} for hit in rng.random(200) < ease * own] for own in (0.8, 1.0)]
        before, after = (statistics.list_statistics(items, "acc")[0].resample(seed) for items in sides)
        low, high = np.percentile(after - before, [2.5, 97.5])
        covered += low <= 0.1 <= high
    print("covered", covered, "of", trials)
    assert 0.9 <= covered / trials <= 0.99


def test_each_kind_of_score_is_reproduced_from_its_items_or_has_no_interval():
    from lm_eval.api import metrics

    rng = np.random.default_rng(2)
    classes, reals = rng.integers(3, size=(50, 2)), rng.random((50, 2))
    texts = np.stack([-rng.random(50) * 90, rng.integers(20, 60, 50)], 1)
    for metric, values, reference in [
        ("perplexity", -reals[:, 0], metrics.perplexity(-reals[:, 0])),
        ("bits_per_byte", texts, metrics.bits_per_byte(texts)),
        ("byte_perplexity", texts, metrics.weighted_perplexity(texts)),
        ("f1", classes, f1_score(*classes.T, average="macro")),
        ("f1", classes % 2, f1_score(*(classes % 2).T)),
        ("pearsonr", reals, stats.pearsonr(*reals.T)[0]),
        ("acc", reals[:, 0], (reals[:10, 0].mean() + reals[10:, 0].mean()) / 2),  # a group that weights its tasks alike
    ]:
        items = [{"task": "ab"[n >= 10], "values": {metric: own}} for n, own in enumerate(values.tolist())]
        assert len(statistics.match_statistics(items, metric, reference)) == 1, metric
        assert statistics.bootstrap_stderr(items, metric, reference) > 0
        assert statistics.bootstrap_stderr(items, metric, reference + 0.01) is None
    assert statistics.list_statistics([{"task": "t", "values": {"bleu": ["a", "b"]}}] * 2, "bleu") == []


def test_bits_per_byte_alone_ranks_the_lower_first_and_names_stay_text(tmp_path):
    odd = "<img src=x> | *a* $\\frac$ [b](http://c) _d_\n# e"
    for name, nats in {odd: 1.0, "plain": 2.0}.items():
        values = [[-nats * size - size % 3, size] for size in range(10, 30)]
        value = -sum(own[0] for own in values) / sum(own[1] for own in values) / math.log(2)
        add(tmp_path / "scores", name, "t|`x`", values, metric="bits_per_byte", value=value)
    ScoreStore(tmp_path / "scores").record(
        ScoreEntry("plain", None, None, None, "plainNone", "other", "k", error="<b>No</b> | memory")
    )
    figures, page = report(tmp_path)
    assert [(each["model"], each["mean"]) for each in figures["models"]] == [(odd, None), ("plain", None)]
    assert figures["comparisons"][0]["verdict"] == "better"

    from markdown_it import MarkdownIt

    html = MarkdownIt().enable("table").render(page)
    assert "<td>&lt;img src=x&gt; | *a* $\\frac$ [b](http://c) _d_ # e</td>" in html
    assert "<td>&lt;b&gt;No&lt;/b&gt; | memory</td>" in html
    assert not re.search("<(em|code|b)[ >]|<img src=x", html)
    assert re.findall('<a href="(.*?)"', html) == ["comparison-1.md"]


if __name__ == "__main__":
    main(__file__)
