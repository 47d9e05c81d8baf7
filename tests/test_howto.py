"""HOWTO.md, by the commands on the page itself."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import pytest

from llm_foundry.shared.dispatcher import find_scripts
from llm_foundry.tools.pipeline.recipe import find_recipe, parse_assignments, read_recipe
from llm_foundry.tools.pipeline.scripts import Script

from adaptation_helpers import build_originals
from fake_hub import fake_hub
from helpers import ROOT, main, read_jsonl
from model_helpers import find_llama_cpp
from recipe_helpers import assert_chained, make_crawl, publish

INSTALLING, VARIABLES, *STEPS = re.findall(r"```sh\n(.*?)```", (ROOT / "HOWTO.md").read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@cache
def list_calls():
    """Each script that the page runs, itself or in a recipe, with its flags as bash expands them."""
    stubs = ['foundry() { printf "%q " "$@"; echo; }', "cp() { :; }", "llama-cli() { :; }"]
    lines = [*stubs, VARIABLES, "run=/runs/pt settings=(language=pt model=original)", *STEPS]
    calls, scripts = {}, find_scripts()
    for line in subprocess.check_output(["bash", "-euc", "\n".join(lines)], text=True).splitlines():
        words = shlex.split(line)
        (name,) = (name for name in scripts if tuple(words[: len(name)]) == name)
        script = Script(scripts[name].relative_to(ROOT).as_posix())
        args = script.check(words[len(name) :])
        if name != ("run",):
            calls[line] = script, args
            continue
        for step in read_recipe(find_recipe(args.recipe), args.output, parse_assignments(args.set), args.preset):
            calls[step.output] = step.script, step.script.parser().parse(step.argv)
    return list(calls.values())


def test_every_command_parses_and_reads_only_what_is_there_by_then():
    assert_chained(list_calls(), Path("/runs"))


def test_the_page_installs_the_extra_of_every_script_on_it():
    extras = set(re.search(r"\.\[(.+)\]", INSTALLING)[1].split(","))
    assert extras <= tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    for script, _ in list_calls():
        needed = re.findall(r'@script\(.*extra="(.+?)"', (ROOT / script.name).read_text())
        assert {extra for each in needed for extra in each.split(",")} <= extras | {"tokenizer"}, script.name


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_the_commands_lead_from_fineweb2_to_llama_cpp_and_an_upload(prepared, tmp_path):
    build_originals(prepared, tmp_path, intermediate_size=64)  # Q8_0 takes multiples of 32
    run, model = tmp_path / "my run", tmp_path / "instruct"
    sizes = "passages=160 max_new_tokens=64 seq_len=128 own_texts=100 own_chats=48 window_bytes=400"
    sizes += " set=training.learning_rate=3e-3"
    ours = [f"run={shlex.quote(str(run))} repo=group/tiny", f"settings=(language=de model={model} {sizes}) language=de"]
    make_crawl()  # for the thresholds
    with fake_hub(tmp_path / "hub") as hub:
        path = f"{Path(sys.executable).parent}:{find_llama_cpp()}:{os.environ['PATH']}"
        environment = os.environ | publish(hub) | {"PATH": path, "HF_HOME": str(tmp_path / "hub")}
        subprocess.run(["bash", "-euxc", "\n".join([VARIABLES, *ours, *STEPS])], env=environment, check=True)

    figures = json.loads((run / "comparison/adaptation.json").read_text())["steps"][-1]["figures"]
    assert figures["new_tokens"]["change"] > 0.2 and figures["new_bits_per_byte"]["change"] < -0.2
    assert (run / "adapted.gguf").is_file() and (run / "stats/report.html").is_file()
    uploaded = hub.repos["model", "group/tiny"].files()
    assert uploaded["model.safetensors"] == (run / "adapted/model.safetensors").read_bytes()
    assert uploaded["README.md"] == (run / "report/model-card.md").read_bytes()
    scores = {line["metric"]: line["value"] for line in read_jsonl(tmp_path / "my run-new/scores/scores.jsonl")}
    assert scores["bits_per_byte"] < 3


if __name__ == "__main__":
    main(__file__)
