"""What ships fits every site: its times, its memory, its limits on jobs, and nodes without a network."""

import json
import os
import re
from pathlib import Path

import pytest

from llm_foundry.shared.dispatcher import find_scripts
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.scheduler.arrays import allocate_tasks
from llm_foundry.shared.scheduler.job_files import JobTemplate
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.scheduler.resources import ResourceRequest, allocate, read_profile_limits
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.units import parse_duration
from llm_foundry.tools.pipeline import launch
from llm_foundry.tools.pipeline.recipe import read_recipe
from llm_foundry.tools.pipeline.scripts import Script

from helpers import ROOT, documents, jsonl, main, manifest, refused, run, words_of, write
from template_helpers import TEMPLATES
from web_helpers import CRAWL, LID_MODEL, crawl_files, page

PROFILES = sorted(path.stem for path in ROOT.glob("shared/clusters/*.conf"))
SCRIPTS = [path.relative_to(ROOT).as_posix() for path in find_scripts().values()]
RECIPES = {
    "ablation": {"input": "raw"},
    "quickstart": {"input": "raw"},
    "corpus": {"input": "raw", "language": "pt", "positives": "raw"},
    "new-language": {"language": "pt", "crawl": CRAWL},
    "continued-pretraining": {"model": "base", "input": "raw", "benchmarks": "portuguese"},
    "instructions": {"input": "raw", "language": "pt", "teacher": "base"},
    "adapt": {"model": "base", "language": "pt", "base": "base", "chats": "chats"},
    "long-context": {"model": "base", "input": "raw", "replay": "raw"},
    "rejection-sampling": {"model": "base"},
    "win-rate": {"input": "raw", "model": "base", "baseline": "base", "judge": "base"},
}
QUALITY = ["quality", "--input", "raw", "--output", "clean", "--language", "pt"]


@pytest.fixture(autouse=True)
def account(monkeypatch):
    monkeypatch.setenv("LLM_FOUNDRY_ACCOUNT", "ours")


def directives(text):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", text, re.MULTILINE))


def write_recipe(folder, **steps):
    return write(folder / "recipe.json", json.dumps({"steps": steps}).encode())


def chain(site, steps, capsys):
    """The job file of each step, by the line above it."""
    launch.print_chain(site, launch.make_run_folder(ROOT / "run", "", steps, steps, on_slurm=True), steps)
    return dict(part.split("\n", 1) for part in capsys.readouterr().out.split("# ---- ")[1:])


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    paths, output = sorted(ROOT.glob("tools/recipes/*.toml")), tmp_path_factory.mktemp("run")
    return [read_recipe(path, output, RECIPES[path.stem]) for path in paths]


@pytest.mark.parametrize("profile", PROFILES)
def test_every_template_and_recipe_fits_every_profile(profile, shipped, capsys):
    site = ClusterProfile.load(profile)
    for template in map(JobTemplate.of, SCRIPTS):  # as plain sbatch takes it, with nothing shrunk to fit
        given = allocate(site, ResourceRequest(), template.usual)
        assert (given.time, given.cpus, given.memory) == (
            template.usual.time,
            template.usual.cpus,
            template.usual.memory,
        )
    for steps in shipped if site["scheduler"] == "slurm" else ():
        jobs = chain(site, steps, capsys)
        assert len(jobs) == len(steps)
        for asked in filter(None, map(directives, jobs.values())):
            assert site["requeue"] == "yes" or not {"requeue", "no-requeue"} & asked.keys()
            if "partition" in asked:
                assert parse_duration(asked["time"]) <= read_profile_limits(site, asked["partition"]).most["time"]


def test_no_template_names_requeueing_and_those_of_stages_in_units_continue():
    assert [name for name in TEMPLATES if re.search(r"#SBATCH --(no-)?requeue", (ROOT / name).read_text())] == []
    stages = [name for name in SCRIPTS if "add_task_flags(parser)" in (ROOT / name).read_text()]
    assert stages and [name for name in stages if not JobTemplate.of(name).continues] == []


@pytest.mark.parametrize(
    ("profile", "partition", "time"),
    [
        ("jupiter", "booster", "12:00:00"),
        ("bender", "A40medium", "1-00:00:00"),
        ("marvin", "intelsr_long", "2-00:00:00"),
    ],
)
def test_a_step_that_continues_takes_the_time_that_there_is(profile, partition, time, tmp_path, capsys):
    step = {"script": "quality", "flags": {"input": "raw", "language": "pt"}, "resources": {"time": "2d"}}
    steps = read_recipe(write_recipe(tmp_path, clean=step), tmp_path, {})
    asked = directives(chain(ClusterProfile.load(profile), steps, capsys)["clean"])
    assert (asked["partition"], asked["time"]) == (partition, time)


def test_a_step_that_cannot_continue_is_refused_more_time_than_there_is(prepared, tmp_path):
    step = {"script": "train_bpe", "flags": {"input": str(prepared / "raw")}, "resources": {"time": "2d"}}
    flags = {"output": tmp_path / "run", "executor": "slurm", "cluster": "jupiter", "dry_run": True}
    assert "12:00:00 at most" in refused("tools/run", write_recipe(tmp_path, tok=step), **flags)


@pytest.mark.parametrize(
    ("words", "expected", "note"),
    [
        ([], ("intelsr_short", "08:00:00"), "The next one continues"),
        (["--workers", 1], ("intelsr_medium", "20:00:00"), ""),
        (["--partition", "intelsr_medium"], ("intelsr_medium", "20:00:00"), "the tasks take turns"),
    ],
)
def test_an_array_on_marvin_stays_where_its_tasks_run_at_once(words, expected, note, monkeypatch):
    said = []
    for level in ("info", "warning"):
        monkeypatch.setattr(log, level, said.append)
    options = Script.find("quality").check([*QUALITY[1:], "--time", "20h", *words]).task_options
    given = allocate_tasks(ClusterProfile.load("marvin"), options.request(), options.workers or 16)
    assert (given.partition, given.time) == (expected[0], parse_duration(expected[1]))
    assert note in said[0] if note else not said


@pytest.mark.parametrize(
    ("words", "memory", "warns"),
    [("--cpus 64", "128G", False), ("--cpus 8", "64G", False), ("--cpus 288", "480G", True)],
)
def test_memory_grows_with_the_workers_up_to_the_nodes(words, memory, warns):
    printed = run("tools/submit", "--cluster", "jupiter", "--dry-run", "--no-check", *words.split(), *QUALITY)
    assert (directives(printed)["mem"], "only 240 workers" in printed) == (memory, warns)


def test_an_exclusive_node_gets_no_more_workers_than_the_memory_was_asked_for(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(288))
    os.environ |= {"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "288", "SLURM_CPUS_PER_TASK": "32"}
    for memory, workers in (("65536", 32), ("0", 288)):
        os.environ["SLURM_MEM_PER_NODE"] = memory
        assert TaskOptions().count_workers() == workers


def test_where_jobs_get_whole_nodes_an_array_is_one_job(shipped, capsys):
    (steps,) = [steps for steps in shipped if any(step.name == "corpus" for step in steps)]
    jobs = chain(ClusterProfile.load("jupiter"), steps, capsys)
    (corpus,) = [text for title, text in jobs.items() if title.startswith("corpus")]
    assert (directives(corpus)["cpus-per-task"], directives(corpus)["mem"]) == ("60", "480G")
    assert "--workers 60" in corpus and not any("--executor slurm" in text for text in jobs.values())
    assert any(title.startswith("download, on this login node") for title in jobs)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tools/submit", "--dry-run", "data/cc/download.py", "--crawl", CRAWL], "Run it on a login node"),
        (["data/cc/download", "--executor", "slurm", "--crawl", CRAWL], "Run it on a login node"),
        (["tools/submit", "--no-check", "cc/extract", "--crawl", CRAWL], "give its output as --input"),
    ],
)
def test_what_needs_the_internet_is_refused_for_offline_nodes(words, message, tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_FOUNDRY_CLUSTER", "jupiter")
    assert message in refused(*words, "--server", "http://127.0.0.1:9", "--output", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_submit_downloads_a_jobs_input_for_offline_nodes_and_prints_only_its_id(cluster, prepared, tmp_path):
    with cluster.serving({"texts.jsonl": jsonl(documents(4))}, tmp_path) as server, cluster.paused("booster"):
        flags = words_of(input=f"{server}/texts.jsonl", tokenizer=prepared / "tok", output="out")
        result = cluster.foundry("tools/submit", "--cluster", "jupiter", "encode", *flags, cwd=tmp_path)
        assert result.stdout.strip().isdecimal(), result.stderr
        cluster.ask("scancel", result.stdout.strip())
    copies = Path(os.environ["LLM_FOUNDRY_CACHE"], "inputs").rglob("*")
    assert jsonl(documents(4)) in [path.read_bytes() for path in copies if path.is_file()]


def test_on_offline_nodes_a_template_says_so_at_once_and_a_recipe_downloads_on_the_login_node(cluster, tmp_path):
    jupiter = {"LLM_FOUNDRY_CLUSTER": "jupiter"}
    with cluster.serving(crawl_files([[("eng", page("en", 0))]]), tmp_path) as server:
        source = {"crawl": CRAWL, "server": server}
        words = ["--crawl", CRAWL, "--server", server, "--output", tmp_path / "warc"]
        code, log = cluster.finish(cluster.sbatch("data/slurm/download.sbatch", *words, env=jupiter))
        assert code == 2 and "compute nodes are offline" in log

        steps = {"warc": {"script": "cc/download", "flags": source}}
        local = {"url_filter": False, "lid_model": str(LID_MODEL)}
        steps["text"] = {"script": "cc/extract", "flags": {"input": "${warc}"} | local}
        late = {"script": "cc/download", "flags": source, "after": "text"}
        flags = ["--output", tmp_path / "run", "--executor", "slurm"]
        refusal = cluster.foundry("tools/run", write_recipe(tmp_path, **steps, late=late), *flags, env=jupiter)
        assert "--until text" in refusal.stderr and not (tmp_path / "run/warc").exists()
        with cluster.paused("booster"):
            result = cluster.foundry("tools/run", write_recipe(tmp_path, **steps), *flags, env=jupiter)
            assert re.findall(r"(\w+): job \d", result.stderr) == ["text"], result.stderr
            assert manifest(tmp_path / "run/warc")["kind"] == "archives"
            assert re.search(
                r"warc +finished.*\ntext +queued", cluster.foundry("tools/status", tmp_path / "run").stdout
            )
            cluster.foundry("tools/cancel", tmp_path / "run")
            assert cluster.ask("squeue", "--noheader", "--format=%j") == "server"


if __name__ == "__main__":
    main(__file__)
