"""The whole path."""

import os
import re
import subprocess
import sys

import pytest

from helpers import CORPUS, QUALITY, ROOT, documents, main, needs_corpus, records, refused, run, write


def quickstart(*words, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment["OMP_WAIT_POLICY"] = "PASSIVE"  # threads that spin would take the cores from the tests beside this one
    words = [sys.executable, ROOT / "tools/quickstart.py", *words]
    return subprocess.run(words, capture_output=True, text=True, cwd=cwd, env=environment)


def losses(result):
    assert result.returncode == 0, result.stderr
    assert re.search(r"quality filters +[\d,]+ of [\d,]+\n +duplicate removal", result.stdout)
    assert re.search(r"prompt in brackets\n +\[.+\].{40}", result.stdout)
    return map(float, re.search(r"Validation loss ([\d.]+) .* unigram model: ([\d.]+)", result.stdout).groups())


def test_a_small_input_goes_all_the_way_and_a_second_run_repeats_nothing(tmp_path):
    source = write(tmp_path / "my texts.jsonl", documents(60))
    first = quickstart(source, "--steps", "60", cwd=tmp_path)
    model, unigram = losses(first)
    assert model < unigram - 0.3
    again = quickstart(source, "--steps", "60", cwd=tmp_path)
    assert again.stdout == first.stdout
    assert again.stderr.count("already finished") == 9
    assert "8 of 8" in (tmp_path / re.search("The report is (.*)", first.stdout)[1]).read_text()


def test_the_built_in_text_is_prose_that_mostly_passes_the_filters(tmp_path):
    run("tools/example_text", output=tmp_path / "raw", characters=200_000)
    run(QUALITY, input=tmp_path / "raw", output=tmp_path / "clean", language="en")
    assert sum(len(row["text"]) for row in records(tmp_path / "clean")) > 100_000


def test_mistakes_are_explained(tmp_path):
    assert "built-in text is English" in refused("tools/quickstart", language="pt")
    source = write(tmp_path / "a.jsonl", [{"text": "Nada."}])
    assert "passed the filters" in refused("tools/quickstart", input=source, output=tmp_path / "run")


MACHADO = [
    CORPUS / "text/por_machado.jsonl.gz",
    "--language",
    "pt",
    "--thresholds",
    CORPUS / "fineweb2_configs.json.gz",
]


@pytest.mark.full
@pytest.mark.parametrize("words", [[], pytest.param(MACHADO, marks=needs_corpus)], ids=["built-in", "machado"])
def test_the_model_clearly_beats_a_unigram_model(tmp_path, words):
    model, unigram = losses(quickstart(*words, cwd=tmp_path))
    assert model < unigram - 1


if __name__ == "__main__":
    main(__file__)
