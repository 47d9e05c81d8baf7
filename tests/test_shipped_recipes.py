"""The recipes that ship, and new-language.toml from end to end."""

import re
import subprocess

import pytest

from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.tools.pipeline import launch
from llm_foundry.tools.pipeline.recipe import read_recipe

from fake_hub import fake_hub
from helpers import ROOT, main, manifest, read_jsonl, records, refused, run, write
from recipe_helpers import PAGES, assert_chained, make_crawl, publish
from web_helpers import CRAWL, inside

NEW_LANGUAGE = ROOT / "tools/recipes/new-language.toml"
NEEDED = {
    "ablation": {"input": "text"},
    "adapt": {"model": "model", "language": "de", "base": "base", "chats": "chats"},
    "continued-pretraining": {"model": "model", "language": "de", "benchmarks": "german"},
    "corpus": {"input": "text", "language": "de", "positives": "good"},
    "instructions": {"input": "text", "language": "de", "teacher": "model"},
    "long-context": {"model": "model", "input": "text", "replay": "text"},
    "new-language": {"language": "de"},
    "rejection-sampling": {"model": "model"},
    "win-rate": {"input": "text", "model": "model", "baseline": "model", "judge": "model"},
}


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("tools/recipes/*.toml")), ids=lambda path: path.stem)
def test_every_recipe_parses_chains_and_fits_a_cluster(recipe, tmp_path, monkeypatch, capsys):
    steps = read_recipe(recipe, tmp_path, NEEDED.get(recipe.stem, {}))
    assert_chained([(step.script, step.script.parser().parse(step.argv)) for step in steps], tmp_path)
    monkeypatch.setenv("LLM_FOUNDRY_ACCOUNT", "ours")
    launch.print_chain(ClusterProfile.load("marvin"), launch.make_run_folder(tmp_path, "", steps, steps, True), steps)
    assert capsys.readouterr().out.count("#SBATCH --partition=") == len(steps)


def test_the_builders_install_the_extras_of_every_recipe_and_of_the_howto():
    built = subprocess.check_output(["bash", ROOT / "tools/shell/build_venv.sh", "generic", "--help"], text=True)
    recipes = "".join(path.read_text() for path in (ROOT / "tools/recipes").glob("*.toml"))
    scripts = "".join((ROOT / name).read_text() for name in re.findall(r'^script = "(.+?)"', recipes, re.MULTILINE))
    needed = re.findall(r'@script\(.*extra="(.+?)"', scripts)
    needed += re.findall(r"pip install -e '\.\[(.+)\]", (ROOT / "HOWTO.md").read_text())
    installed = re.search(r"--extras LIST \((.+?)\)", built)[1].split(",")
    assert {"evals", "merge"} < set(",".join(needed).split(",")) <= {*installed, "tokenizer"}  # which data includes


def test_a_preset_replaces_variables_and_set_wins(tmp_path):
    def rows(**given):
        steps = read_recipe(NEW_LANGUAGE, tmp_path, {"language": "de"} | given, "laptop")
        return next(step.argv[3] for step in steps if step.name == "packed/train")

    assert (rows(), rows(seq_len="64")) == ("128", "64")
    assert "Did you mean 'laptop'?" in refused("tools/run", NEW_LANGUAGE, output=tmp_path, preset="lapto")
    misspelt = write(tmp_path / "r.toml", NEW_LANGUAGE.read_bytes().replace(b"seq_len = 128", b"seq_length = 128"))
    assert "Did you mean 'seq_len'?" in refused("tools/run", misspelt, output=tmp_path, preset="laptop")


def test_a_recipe_that_ships_is_found_by_its_name_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "raw.jsonl", [{"text": "A text."}])
    by_name, by_path = (
        re.findall("^# .*", run("tools/run", recipe, output="run", set="input=raw.jsonl", dry_run=True), re.MULTILINE)
        for recipe in ("ablation", ROOT / "tools/recipes/ablation.toml")
    )
    assert by_name and by_name == by_path
    for missing in ("ablation.toml", "tools/recipes/ablation.toml"):
        assert "Did you mean 'ablation'?" in refused("tools/run", missing, output="run")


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


def assert_walked(folder):
    assert manifest(folder / "fineweb2")["counts"]["written"] == PAGES
    counts = manifest(folder / "corpus")["counts"]
    assert (counts["read"], counts["rejected"]["duplicate"], 8 <= counts["written"] <= 10) == (30, 10, True)
    for stage, key in (("base", "loss"), ("sft", "eval_loss")):
        first, *_, last = (line[key] for line in read_jsonl(folder / stage / "metrics.jsonl") if key in line)
        assert last < first - 1, stage
    for stage, named in (("dpo", ["eval_rewards/margins"]), ("grpo", ["reward", "frac_reward_zero_std"])):
        logged = {key for line in read_jsonl(folder / stage / "metrics.jsonl") for key in line}
        assert all(key in logged for key in named)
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
def test_the_recipe_runs_as_a_chain_of_jobs(cluster, tmp_path):
    rehearsal = ["python", "tools/run.py", NEW_LANGUAGE, "--preset", "laptop", "--output", tmp_path / "run-rehearsal"]
    rehearsal = [*map(str, rehearsal), "--executor", "slurm", "--set", "language=de"]
    with cluster.serving(make_crawl(), tmp_path) as server, inside(cluster, fake_hub(tmp_path / "hub")) as hub:
        smaller = [f"crawl={CRAWL}", f"server={server}", "steps=60", "gym_train_rows=1200", "gym_test_rows=60"]
        environment = publish(hub) | {"HF_HOME": str(tmp_path / "hub")}
        result = cluster.run(*rehearsal, *smaller, "--wait", env=environment, timeout=2300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_walked(tmp_path / "run-rehearsal")
    assert manifest(tmp_path / "run-rehearsal/clean")["counts"]["read"] > PAGES


if __name__ == "__main__":
    main(__file__)
