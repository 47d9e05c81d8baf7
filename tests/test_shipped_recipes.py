"""HOWTO.md, by the commands on the page itself, and the recipes that ship."""

import json
import os
import random
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path
from string import Template

import pytest

from llm_foundry.shared.inputs.slices import parse_slice
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.tools.pipeline import launch
from llm_foundry.tools.pipeline.recipe import parse_assignments, read_recipe, select_steps
from llm_foundry.tools.pipeline.scripts import Script

from fake_hub import fake_hub
from helpers import ROOT, WORDS, main, manifest, read_jsonl, records, refused, run, write
from web_helpers import (
    CRAWL,
    LID_MODEL,
    THRESHOLDS,
    crawl_files,
    fineweb2_files,
    html,
    inside,
    natural,
    page,
    unreliable,
    warc_record,
)

PAGE = (ROOT / "HOWTO.md").read_text()
BEFORE, *STEPS, AS_RECIPE, CRAWLING = (
    re.findall(r"```sh\n(.*?)```", section, re.DOTALL) for section in re.split(r"^## ", PAGE, flags=re.MULTILINE)[1:]
)
INSTALLING, ASSIGNMENTS = BEFORE
VARIABLES = dict(line.split("=") for line in ASSIGNMENTS.splitlines())
FORMS = {"laptop": [blocks[0] for blocks in STEPS], "sbatch": [blocks[-1] for blocks in STEPS]}
FORMS |= {f"{form} crawl": [FORMS[form][0], block] for form, block in zip(list(FORMS), CRAWLING, strict=True)}
NEW_LANGUAGE = ROOT / "tools/recipes/new-language.toml"
READ = ("input", "against", "tokenizer", "datasets", "dataset", "validation", "model", "models", "benchmarks", "config")
NEEDED = {
    "ablation": {"input": "text"},
    "adapt": {"model": "model", "language": "de", "base": "base", "chats": "chats"},
    "continued-pretraining": {"model": "model", "language": "de", "benchmarks": "german"},
    "corpus": {"input": "text", "language": "de", "positives": "good"},
    "instructions": {"input": "text", "language": "de", "teacher": "model"},
    "new-language": {"language": "de"},
    "rejection-sampling": {"model": "model"},
    "win-rate": {"input": "text", "model": "model", "baseline": "model", "judge": "model"},
}
PAGES = 160


def commands(blocks, **variables):
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    values = VARIABLES | variables
    return [[Template(word).substitute(values) for word in shlex.split(line, comments=True)] for line in lines]


def script_call(words):
    """The script that a python or an sbatch line runs, and its arguments."""
    if words[0] == "python":
        assert (ROOT / words[1]).is_file()
        return Script.find(words[1]), words[2:]
    template = next(word for word in words if word.endswith(".sbatch"))
    (name,) = re.findall(r"^exec bash foundry-job \w+ (\S+)", (ROOT / template).read_text(), re.MULTILINE)
    return Script(name), words[words.index(template) + 1 :]


@cache
def parsed(form):
    calls = [script_call(words) for words in commands(FORMS[form], run="/run") if words[0] != "cp"]
    return [(script, script.check(words)) for script, words in calls]


def values_of(args, names):
    values = [getattr(args, name, None) for name in names]
    return [str(item) for value in values if value for item in (value if isinstance(value, list) else [value])]


def assert_chained(calls, root):
    """Whatever a call reads below the run's folder, an earlier one wrote. Any other file ships."""
    written = []
    for script, args in calls:
        for value in values_of(args, READ):
            path = Path(parse_slice(value.rpartition("=")[2])[0])
            if path != root and path.is_relative_to(root):
                halves = [output / half for output in written for half in ("train", "validation")]
                assert path in written or (path in halves and path.parent.name == "split"), (script.name, value)
            elif "/" in value and path != root:
                assert (ROOT / path).is_file(), (script.name, value)
        written += map(Path, values_of(args, ["output"]))
    assert len(set(written)) == len(written) > 3


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("form", FORMS)
def test_every_command_parses_and_reads_only_what_is_there_by_then(form):
    assert_chained(parsed(form), Path("/run"))


def test_the_page_installs_the_extra_of_every_script_on_it():
    extras = set(re.search(r"\.\[(.+)\]", INSTALLING)[1].split(","))
    assert extras <= tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    for script, _ in parsed("laptop") + parsed("sbatch"):
        needed = re.findall(r'@script\(.*extra="(.+?)"', (ROOT / script.name).read_text())
        assert {extra for each in needed for extra in each.split(",")} <= extras | {"tokenizer"}, script.name


@pytest.mark.parametrize(
    ("form", "number"), [("laptop", 0), ("laptop", 1), ("sbatch", 2), ("laptop crawl", 0), ("sbatch crawl", 2)]
)
def test_the_recipe_has_the_steps_of_the_page(form, number):
    script, words = script_call(commands(AS_RECIPE)[number])
    args = script.parser().parse(words)
    given = parse_assignments(args.set) | ({"crawl": CRAWL} if "crawl" in form else {})
    steps = read_recipe(args.recipe, Path("/run"), given, args.preset)
    steps = select_steps(steps, ["corpus"]) if "crawl" in form else steps

    def settings(args):
        config = args.config and ROOT / args.config
        apart = {"argv", "command", "overwrite", "separate_runs"}
        return {name: value for name, value in vars(args).items() if name not in apart} | {"config": config}

    on_page = [args for _, args in parsed(form) if getattr(args, "output", None)]
    assert {step.output: settings(step.script.parser().parse(step.argv)) for step in steps} == {
        args.output: settings(args) for args in on_page
    }


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("tools/recipes/*.toml")), ids=lambda path: path.stem)
def test_every_recipe_parses_chains_and_fits_a_cluster(recipe, tmp_path, monkeypatch, capsys):
    steps = read_recipe(recipe, tmp_path, NEEDED.get(recipe.stem, {}))
    assert_chained([(step.script, step.script.parser().parse(step.argv)) for step in steps], tmp_path)
    monkeypatch.setenv("LLM_FOUNDRY_ACCOUNT", "ours")
    launch.print_chain(ClusterProfile.load("marvin"), launch.make_run_folder(tmp_path, "", steps, steps, True), steps)
    assert capsys.readouterr().out.count("#SBATCH --partition=") == len(steps)


def test_slurm_accepts_every_sbatch_line(cluster):
    lines = [words for words in commands([*FORMS["sbatch"], CRAWLING[-1]]) if words[0] == "sbatch"]
    assert len(lines) > len(STEPS)
    cluster.ask("bash", "-ec", "\n".join(shlex.join(["sbatch", "--test-only", *words[1:]]) for words in lines))


def test_a_preset_replaces_variables_and_set_wins(tmp_path):
    def rows(**given):
        steps = read_recipe(NEW_LANGUAGE, tmp_path, {"language": "de"} | given, "laptop")
        return next(step.argv[3] for step in steps if step.name == "packed/train")

    assert (rows(), rows(seq_len="64")) == ("128", "64")
    assert "Did you mean 'laptop'?" in refused("tools/run", NEW_LANGUAGE, output=tmp_path, preset="lapto")
    misspelt = write(tmp_path / "r.toml", NEW_LANGUAGE.read_bytes().replace(b"seq_len = 128", b"seq_length = 128"))
    assert "Did you mean 'seq_len'?" in refused("tools/run", misspelt, output=tmp_path, preset="laptop")


def test_gym_rows_become_conversations_and_only_mistakes_become_pairs(tmp_path):
    row = {"prompt": "Was ist 3 + 4?", "solution": "7", "task": "addition"}
    tried = {"right": ("7", 1), "wrong": ("8", 0), "half": ("7 oder so", 0.5), "blank": (" ", 0)}
    rows = [row | {"id": name, "completion": text, "reward": reward} for name, (text, reward) in tried.items()]
    for parser in ("solutions", "mistakes"):
        run("data/formatting/convert", input=write(tmp_path / "a.jsonl", rows), parser=parser, output=tmp_path / parser)
        flags = {"input": tmp_path / "a.jsonl", "parser": parser, "output": tmp_path / "no"}
        assert "no settings" in refused("data/formatting/convert", **flags, parser_config='{"minimum": 0.5}')
    turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "7"}]
    assert [chat["messages"] for chat in records(tmp_path / "solutions")] == [turns] * 4
    pairs = [(pair["prompt"], pair["chosen"], pair["rejected"]) for pair in records(tmp_path / "mistakes")]
    assert pairs == [(row["prompt"], "7", "8"), (row["prompt"], "7", "7 oder so")]


def german_text(seed):
    """Made-up place names keep the pages apart, and give the tokenizer enough to learn."""
    rng = random.Random(f"places/{seed}")
    ending = " in {} bei {}."
    lines = [
        line[:-1] + ending.format(*map(str.title, rng.sample(WORDS, 2))) for line in natural("de", seed, 20).split("\n")
    ]
    return "\n".join(lines)


def publish(hub):
    """Returns the environment in which other processes find it."""
    files = fineweb2_files("deu_Latn", [german_text(seed) for seed in range(PAGES)])
    hub.add("HuggingFaceFW/fineweb-2", files, "dataset", private=False)
    return {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1"}


@pytest.fixture
def crawl():
    """A crawl's files, with 10 German pages that FineWeb-2 lacks. The pipeline's other downloads are in the cache."""
    folder = Path(os.environ["LLM_FOUNDRY_CACHE"])
    write(folder / "models/lid.176.bin", LID_MODEL.read_bytes())
    thresholds = THRESHOLDS | {"stopwords": ["in", "dem", "der", "und"]}
    write(folder / "fineweb-2-d0defb2/deu_Latn.yml", json.dumps(thresholds).encode())
    pages = [("deu", warc_record(f"de-{seed}", html(german_text(seed)))) for seed in range(PAGES - 10, PAGES + 10)]
    pages += [("eng", page("en", seed)) for seed in range(10)]
    return crawl_files([pages[::2], pages[1::2]])


def assert_walked(folder):
    assert manifest(folder / "fineweb2")["counts"]["written"] == PAGES
    counts = manifest(folder / "corpus")["counts"]
    assert (counts["read"], counts["rejected"]["duplicate"], 8 <= counts["written"] <= 10) == (30, 10, True)
    for stage, key in (("base", "loss"), ("sft", "eval_loss")):
        first, *_, last = (line[key] for line in read_jsonl(folder / stage / "metrics.jsonl") if key in line)
        assert last < first - 1, stage
    for stage, named in (("dpo", ["eval_rewards/margins"]), ("grpo", ["reward", "frac_reward_zero_std"])):
        logged = {key for line in read_jsonl(folder / stage / "metrics.jsonl") for key in line}
        assert all(key in logged and f"`{key}`" in PAGE for key in named)
    scores = {line["metric"]: line["value"] for line in read_jsonl(folder / "scores/scores.jsonl")}
    assert scores["bits_per_byte"] < 3
    replies = [row["completion"].strip() for row in records(folder / "assessed")]
    assert sum(reply.isdigit() for reply in replies) > 0.9 * len(replies) > 0
    models = [(folder / name / "model.safetensors").read_bytes() for name in ("sft", "dpo", "grpo", "assistant")]
    assert len(set(models)) == len(models)
    card = (folder / "report/model-card.md").read_text()
    assert all(script in card for script in ("fineweb2.py", "train.py", "sft.py", "dpo.py", "grpo.py", "combine.py"))


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_the_laptop_commands_lead_from_fineweb2_to_an_upload(crawl, tmp_path):
    folder = tmp_path / "my run"
    with unreliable(crawl, lambda path: None) as (server, _), fake_hub(tmp_path / "hub") as hub:
        ours = {"run": folder, "server": server, "repo": "group/tiny", "steps": 60}
        assert ours.keys() <= VARIABLES.keys()
        lines = [ASSIGNMENTS, *(f"{name}={shlex.quote(str(value))}" for name, value in ours.items())]
        lines += [*FORMS["laptop"], CRAWLING[0]]
        environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HOME": str(tmp_path / "hub")}
        environment |= publish(hub)
        subprocess.run(["bash", "-euxc", "\n".join(lines)], env=os.environ | environment, check=True)
    assert_walked(folder)
    uploaded = hub.repos["model", "group/tiny"].files()
    assert uploaded["model.safetensors"] == (folder / "assistant/model.safetensors").read_bytes()
    assert uploaded["README.md"] == (folder / "report/model-card.md").read_bytes()


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_the_recipe_runs_as_a_chain_of_jobs(cluster, crawl, tmp_path):
    _, rehearsal, *_ = commands(AS_RECIPE, run=str(tmp_path / "run"))
    with cluster.serving(crawl, tmp_path) as server, inside(cluster, fake_hub(tmp_path / "hub")) as hub:
        smaller = [f"crawl={CRAWL}", f"server={server}", "steps=60", "gym_train_rows=1200", "gym_test_rows=60"]
        environment = publish(hub) | {"HF_HOME": str(tmp_path / "hub")}
        result = cluster.run(*rehearsal, *smaller, "--wait", env=environment, timeout=2300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_walked(tmp_path / "run-rehearsal")
    assert manifest(tmp_path / "run-rehearsal/clean")["counts"]["read"] > PAGES


if __name__ == "__main__":
    main(__file__)
