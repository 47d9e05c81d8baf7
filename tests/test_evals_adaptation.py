"""The table of an adaptation's steps, from real scores to the page and the card. All text is model-written."""

import html
import json
import math
import random
import re
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_foundry.evals.benchmarks.windows import cut_windows
from llm_foundry.evals.scoring.models import find_models
from llm_foundry.tools.reporting.run import ReportOptions, RunReport

from evals_helpers import REPORT, RUN, quiz, result_of
from helpers import BPE, documents, main, run, write

pytestmark = pytest.mark.xdist_group("evals")
STEPS = ["original", "transplanted", "adapted"]
MARKUP = "<script>window.ran=1</script> | Where is it?"


def new_texts(count, seed):
    rng = random.Random(seed)
    words = ["coração", "não", "estação", "informação", "cidade", "então", "água", "também"]
    return [{"text": " ".join(rng.choices(words, k=rng.randrange(10, 60)))} for _ in range(count)]


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), AutoTokenizer.from_pretrained(folder)


def sum_nats(model, ids, given):
    with torch.no_grad():
        scores = model(torch.tensor([ids[:-1]])).logits[0].double().log_softmax(-1)
    return -sum(float(scores[place - 1, ids[place]]) for place in range(given, len(ids)))


def measure(folder, rows):
    """Each text's tokens, bits and scored bytes, by transformers alone."""
    (model, tokenizer), found = load(folder), []
    for text in (row["text"] for row in rows):
        windows = cut_windows(text, 128)
        nats = sum(sum_nats(model, tokenizer.encode(a + b), len(tokenizer.encode(a))) for a, b in windows)
        tokens = len(tokenizer.encode(text, add_special_tokens=False))
        found.append([tokens, nats / math.log(2), sum(len(rest.encode()) for _, rest in windows)])
    return np.array(found)


@pytest.fixture(scope="module")
def adapted(base_model, tmp_path_factory):
    """A run whose last step changes nothing, so that two stages have equal weights."""
    root, data = tmp_path_factory.mktemp("adapted"), tmp_path_factory.mktemp("held")
    run(BPE, input=write(data / "train.jsonl", new_texts(40, 0)), output=root / "tokenizer", vocab_size=340)
    run("merge/transplant", model=base_model, tokenizer=root / "tokenizer", output=root / "transplanted")
    shutil.copytree(root / "transplanted", root / "adapted")
    recorded = json.loads((root / "adapted/manifest.json").read_text())
    command = f"merge/combine.py --models {root / 'transplanted'} --output {root / 'adapted'}"
    inputs = [{"name": "model 1", "hash": find_models(str(root / "transplanted"))[0].weights}]
    recorded |= {"script": "merge/combine.py", "command": command, "fingerprint": "0", "inputs": inputs, "settings": {}}
    write(root / "adapted/manifest.json", json.dumps(recorded).encode())
    files = {"new": new_texts(20, 1), "old": documents(8, sentences=2), "quiz": quiz(4)}
    files["prompts"] = [{"prompt": MARKUP}, {"messages": [{"role": "user", "content": "Why?"}]}]
    paths = [write(data / f"{name}.jsonl", rows) for name, rows in files.items()]
    models = [f"original={base_model}", *(f"{name}={root / name}" for name in STEPS[1:])]
    flags = {"window_bytes": 128, "apply_chat_template": True, "lid_model": "none", "max_new_tokens": 4}
    run(RUN, model=models, benchmarks=[f"pt={paths[0]}", *paths[1:]], output=root / "scores", **flags)
    run(REPORT, input=root / "scores", compare=STEPS, new="pt", output=root / "comparison")
    return root, files, json.loads((root / "comparison/adaptation.json").read_text())


def test_the_figures_and_their_intervals_are_those_of_a_plain_loop_and_of_scipy(adapted, base_model):
    root, files, table = adapted
    original, transplanted, last = table["steps"]
    assert [step["model"] for step in table["steps"]] == STEPS and table["notes"] == []
    assert list(last["figures"]) == ["new_tokens", "new_bits_per_byte", "old_bits_per_byte", "old_ended", "old_score"]
    assert last["figures"] == transplanted["figures"]
    assert {figure["change"] for figure in original["figures"].values()} == {0}
    old, new = ([measure(each, files[side]) for each in (base_model, root / "adapted")] for side in ("old", "new"))

    def saved(before, after):
        return 1 - after[:, 0].sum() / before[:, 0].sum()

    def relative(before, after):
        return after[:, 1].sum() / before[:, 1].sum() - 1

    checks = {"new_tokens": (saved, new), "new_bits_per_byte": (relative, new), "old_bits_per_byte": (relative, old)}
    for key, (change, (before, after)) in checks.items():
        figure = last["figures"][key]
        value = after[:, 0].sum() if key == "new_tokens" else after[:, 1].sum() / after[:, 2].sum()
        assert (figure["value"], figure["change"]) == pytest.approx((value, change(before, after)), abs=1e-4)
        low, high = stats.bootstrap(
            (np.arange(len(before)),),
            lambda rows, change=change, before=before, after=after: change(before[rows], after[rows]),
            n_resamples=2000,
            method="percentile",
            rng=0,
        ).confidence_interval
        assert figure["interval"] == pytest.approx([low, high], abs=(high - low) / 8)
    assert last["figures"]["new_tokens"]["change"] > 0.25


def test_the_page_and_the_card_show_the_table_though_two_steps_have_equal_weights(adapted, base_model, tmp_path):
    root, _, table = adapted
    run("tools/report", input=root, model="adapted", output=tmp_path / "report")
    page, card = ((tmp_path / "report" / name).read_text() for name in ("report.html", "model-card.md"))
    rows = re.findall(r"(?m)^\| (?:original|transplanted|adapted) \| [\d,]+[, ].*\d\.\d{3}[, ].*$", card)
    assert len(rows) == 3 and "\n".join(rows) in (root / "comparison/report.md").read_text()
    saved = f"{table['steps'][2]['figures']['new_tokens']['change']:.1%} saved"
    assert saved in rows[2] and saved in page and page.count('class="interval"') == 6
    assert f"It is based on {base_model.name}." in card and "| new | bits_per_byte |" in card
    assert "\nlanguage:\n- por\n" in card  # which only the scores name
    assert MARKUP in html.unescape(page) and "<script" not in page and "Where is it" not in card
    found = RunReport.read(ReportOptions(root, excerpts=0), tmp_path / "report")
    assert not found.adaptations[0].table.replies
    assert sorted(bar.label for bar in found.panels[0].scores) == sorted(STEPS)
    parents = {stage.name: [parent.name for parent in stage.parents] for stage in found.stages}
    assert (parents["adapted"], parents["transplanted"]) == (["transplanted"], ["tokenizer"])


def test_a_step_that_stops_ending_its_replies_is_shown_with_them(base_model, tmp_path):
    """Real generation: one model's stop token is whatever it says first."""
    stops = shutil.copytree(base_model, tmp_path / "stops")
    (stops / "manifest.json").unlink(missing_ok=True)
    shutil.rmtree(stops / ".foundry", ignore_errors=True)
    write(stops / "generation_config.json", json.dumps({"eos_token_id": list(range(len(load(stops)[1])))}).encode())
    prompts = write(tmp_path / "prompts.jsonl", [{"instruction": f"Count to {n}."} for n in range(8)])
    flags = {"apply_chat_template": True, "lid_model": "none", "max_new_tokens": 3, "output": tmp_path / "replies"}
    run(RUN, model=[f"original={stops}", f"adapted={base_model}"], benchmarks=prompts, **flags)
    texts = write(tmp_path / "new.jsonl", new_texts(3, 0))
    run(RUN, model=[f"original={stops}", f"unasked={stops}"], benchmarks=f"pt={texts}", output=tmp_path / "texts")
    inputs = [tmp_path / "texts", tmp_path / "replies"]
    run(REPORT, input=inputs, compare=["original", "unasked", "adapted"], new="pt", output=tmp_path / "report")
    table = json.loads((tmp_path / "report/adaptation.json").read_text())
    assert table["steps"][2]["figures"] == {
        "old_ended": {"value": 0, "change": -1, "interval": [-1, -1], "verdict": "worse"}
    }
    assert table["notes"] == ["new has no score for adapted."]
    ended = {reply["model"]: reply["ended"] for reply in table["replies"][0]["replies"]}
    assert ended == {"original": True, "adapted": False}
    assert "(did not end)" in (tmp_path / "report/report.md").read_text()


def test_windows_cover_any_text_once_and_fit():
    for seed in range(200):
        rng = random.Random(seed)
        alphabet = rng.choice(["ab \n", "aé漢😀 ", "漢字"])
        text, size = "".join(rng.choices(alphabet, k=rng.randrange(100, 900))), rng.randrange(128, 300)
        windows = cut_windows(text, size)
        assert all(word and rest and len((word + rest).encode()) <= size for word, rest in windows)
        joined = "".join(word + rest for word, rest in windows)
        assert text.startswith(joined) and len(text.removeprefix(joined).split()) <= 1


@pytest.mark.parametrize("window_bytes", [None, 128])
def test_bfloat16_is_summed_exactly_after_one_bos_and_without_an_eos(window_bytes, base_model, tmp_path):
    model, tokenizer = load(base_model, torch.bfloat16)
    marks = [(tokenizer.bos_token, tokenizer.bos_token_id), (tokenizer.eos_token, tokenizer.eos_token_id)]
    template = TemplateProcessing(f"{marks[0][0]} $A {marks[1][0]}", special_tokens=marks)
    tokenizer.backend_tokenizer.post_processor = template
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    text = "cidade então água também coração estação informação não"
    flags = {"model": tmp_path / "model", "benchmarks": write(tmp_path / "held.jsonl", [{"text": text}])}
    flags |= {"window_bytes": window_bytes, "apply_chat_template": True} if window_bytes else {}
    run(RUN, **flags, dtype="bfloat16", output=tmp_path / "out")
    ((item,),) = result_of(tmp_path / "out", "held")[1:]
    given = len(tokenizer.encode("cidade")) - 1 if window_bytes else 1
    expected = -sum_nats(model, tokenizer.encode(text)[:-1], given)
    assert item["values"]["bits_per_byte"][0] == pytest.approx(expected, rel=1e-5)
    if window_bytes:
        with pytest.raises(AssertionError, match="Lower --window-bytes"):
            run(RUN, **flags, max_length=8, output=tmp_path / "out")


if __name__ == "__main__":
    main(__file__)
