"""Recipes, here and as chains of jobs, and what status.py says of them."""

import json
import re
import shutil
from pathlib import Path

import pytest

from llm_foundry.tools.pipeline.recipe import read_recipe

from helpers import ROOT, call, cut_short, documents, jsonl, main, manifest, refused, results, run, snapshot, write
from loopback import serving
from training_helpers import LLAMA, TRAINING

QUICKSTART = ROOT / "tools/recipes/quickstart.toml"
RUN, STATUS = "tools/run", "tools/status"
SHORT = """
[variables]
input = ""
tokenizer = ""
workers = ""
seq_len = 16

[steps.tokens]
script = "data/tokenization/encode.py"
flags = { input = "${input}", tokenizer = "${tokenizer}", workers = "${workers}" }
array = 2
resources = { time = "10m", memory = "1G" }

[steps."rows/all"]
script = "pack"
flags = { input = "${tokens}", seq_len = "${seq_len}" }

[steps.file]
script = "data/tokenization/export"
flags = { input = "${output}/rows/all", output = "${output}/rows.jsonl" }
"""


def texts(folder, count=2):
    for part in range(count):
        write(folder / "raw" / f"{part}.jsonl.gz", documents(20, str(part)))
    return folder / "raw"


@pytest.fixture
def short(prepared, tmp_path):
    """The words of a run of three quick steps."""
    recipe, output = write(tmp_path / "recipe.toml", SHORT.encode()), tmp_path / 'it\'s 100% "a" run'
    return [recipe, "--output", output, "--set", f"input={texts(tmp_path)}", f"tokenizer={prepared / 'tok'}"], output


def tiny_quickstart(folder, source):
    config = write(folder / "tiny.json", json.dumps({"model": LLAMA, "training": TRAINING}).encode())
    variables = [f"input={source}", f"config={config}", "steps=3", "vocab_size=320", "seq_len=32", "tasks=2"]
    return [QUICKSTART, "--output", folder / "run", "--set", *variables], folder / "run"


def states(printed):
    return dict(re.findall(r"^(\S+) +(finished|running|queued|waiting|stopped|failed)\b", printed, re.MULTILINE))


def test_a_second_run_redoes_only_what_changed_even_after_a_move(short, tmp_path):
    words, output = [*short[0], "workers=1"], short[1]
    assert set(states(run(RUN, *words)).values()) == {"finished"}
    words[2] = output.rename(tmp_path / "moved")
    assert run(RUN, *words).count("already finished") == 3
    plan = run(RUN, *words, "seq_len=24", dry_run=True)
    assert re.findall(r"# (\S+): (finished|python)", plan) == [
        ("tokens", "finished"),
        ("rows/all", "python"),
        ("file", "python"),
    ]
    assert run(RUN, *words, "seq_len=24", overwrite=True).count("already finished") == 1
    assert max(len(json.loads(line)["labels"]) for line in (words[2] / "rows.jsonl").open()) == 24


def test_changed_steps_stop_the_run_before_it_starts_and_are_listed(short):
    words, output = [*short[0], "workers=1"], short[1]
    run(RUN, *words)
    before = snapshot(output)
    first = '[steps.early]\nscript = "convert"\nflags = { input = "${input}", workers = 1 }\n\n[steps.tokens]'
    words[0].write_text(SHORT.replace("[steps.tokens]", first))
    assert run(RUN, *words, "seq_len=24", dry_run=True).count("goes only with --overwrite") == 2
    code, printed = call(RUN, *words, "seq_len=24")
    assert (code, re.findall(r"^  (\S+): ", printed, re.MULTILINE)) == (2, ["rows/all", "file"])
    assert "seq_len: 16 -> 24" in printed
    assert snapshot(output) == before

    assert "Did you mean 'rows/all'?" in refused(RUN, *words, keep="row/all")
    assert "no finished output" in refused(RUN, *words, keep="early")
    assert set(states(run(RUN, *words, "seq_len=24", keep="rows/all", overwrite=True)).values()) == {"finished"}
    assert manifest(output / "early") and manifest(output / "rows/all")["settings"]["seq_len"] == 16


def test_a_mistyped_variable_costs_nothing_even_with_overwrite(short, tmp_path):
    words, output = [*short[0], "workers=1"], short[1]
    run(RUN, *words)
    before = results(output / "tokens")
    words[4] = f"input={write(tmp_path / 'other.jsonl', [{'body': 'a'}])}"
    assert "--overwrite would replace" in refused(RUN, *words)
    assert call(RUN, *words, overwrite=True)[0] == 2
    words[4] = f"input={tmp_path / 'rwa'}"
    assert "no such file" in refused(RUN, *words, overwrite=True)
    assert results(output / "tokens") == before


def test_a_failed_step_stops_the_run_and_older_outputs_do_not_pass_for_finished(short, tmp_path):
    words, output = [*short[0], "workers=1"], short[1]
    run(RUN, *words)
    repair = cut_short(tmp_path / "raw/1.jsonl.gz")
    code, printed = call(RUN, *words, overwrite=True)
    assert code == 2
    assert "The step tokens failed" in printed
    status = run(STATUS, output)
    assert states(status) == {"tokens": "failed", "rows/all": "waiting", "file": "waiting"}
    assert "failed: task 1" in status
    assert "1.jsonl.gz is cut short" in status
    assert f"foundry run {words[0]} --output" in status
    repair()
    assert set(states(run(RUN, *words, overwrite=True)).values()) == {"finished"}


def test_other_settings_train_a_new_model_and_leave_the_old_checkpoints(prepared, tmp_path):
    config = write(tmp_path / "tiny.json", json.dumps({"model": LLAMA, "training": TRAINING}).encode())
    flags = {"config": str(config), "datasets": str(prepared / "train"), "checkpoint": "${output}/checkpoints"}
    flags |= {"separate_runs": True, "set": ["training.max_steps=2", "${change}"]}
    recipe = {"variables": {"change": "training.seed=0"}, "steps": {"model": {"script": "train", "flags": flags}}}
    words = [write(tmp_path / "recipe.json", json.dumps(recipe).encode()), "--output", tmp_path / "run"]

    def trained(*change):
        run(RUN, *words, *change, overwrite=True)
        return (tmp_path / "run/model/model.safetensors").read_bytes(), len(list(tmp_path.glob("run/checkpoints/*")))

    first, _ = trained()
    other, runs = trained("--set", "change=training.learning_rate=0.1")
    assert (other != first, runs) == (True, 2)
    assert trained("--set", "change=training.logging_steps=2") == (first, 2)


def test_a_step_that_stops_early_is_not_taken_for_finished(prepared, tmp_path):
    config = write(
        tmp_path / "tiny.json", json.dumps({"model": LLAMA, "training": TRAINING | {"max_minutes": 1e-6}}).encode()
    )
    flags = {"config": str(config), "datasets": str(prepared / "train"), "checkpoint": "${output}/checkpoints"}
    steps = {"model": {"script": "train", "flags": flags}, "then": {"script": "doctor", "after": "model"}}
    code, printed = call(
        RUN, write(tmp_path / "r.json", json.dumps({"steps": steps}).encode()), output=tmp_path / "run"
    )
    assert code == 75, printed
    assert states(status := run(STATUS, tmp_path / "run")) == {"model": "stopped", "then": "waiting"}
    assert "step 1" in status


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"${tokens}"', '"${token}"', "Did you mean 'tokens'?"),
        ('"${input}"', '"${file}"', "${file} is no variable, nor an earlier step"),
        ('seq_len = "', 'seq_length = "', "has no flag 'seq-length'. Did you mean 'seq-len'?"),
        ("seq_len = 16", "seq_len = 1", "[steps.rows/all]: argument --seq-len"),
        ("seq_len = 16", 'seq_len = "${seq_len}"', "made of itself"),
        ('"pack"', '"export"', "could be data/tokenization/export.py or distributed/export.py"),
        ('"pack"', '"pack"\narray = 2', "cannot be an array"),
        ('"pack"', '"pack"\nseq_len = 2', "go under 'flags'"),
        ('"10m"', '"soon"', "'soon' is not a time"),
        ('"1G"', "16", "with its unit"),
        ("/rows.jsonl", "/tokens/rows.jsonl", "overlaps that of tokens"),
        ("steps.file", 'steps."../file"', "a step's name"),
    ],
)
def test_a_mistake_in_any_step_is_refused_before_the_first_runs(short, old, new, message):
    words, output = short
    words[0].write_text(SHORT.replace(old, new))
    assert message in refused(RUN, *words)
    assert not output.exists()


def test_a_trainers_config_is_checked_before_its_data_exists(tmp_path):
    words, _ = tiny_quickstart(tmp_path, "raw")
    write(tmp_path / "tiny.json", json.dumps({"model": LLAMA, "training": {"learningrate": 1}}).encode())
    assert "Did you mean 'learning_rate'?" in refused(RUN, *words)


def test_what_users_type_stays_text_and_a_step_that_nothing_uses_is_dropped(tmp_path):
    typed = ["${clean} $x {text}", "b"]
    steps = read_recipe(QUICKSTART, tmp_path, {"input": typed})
    assert (steps[0].name, steps[0].argv[:3]) == ("clean", ["--input", *typed])
    assert read_recipe(QUICKSTART, tmp_path, {})[1].after == {"documentation"}


def test_a_dry_run_prints_each_job_with_its_own_partition_and_environment(short, monkeypatch):
    words, output = short
    words[0].write_text(SHORT + 'resources = { gpus = 2, time = "20h" }\nvenv = "/envs/other"\nenv = { A = "b c" }\n')
    monkeypatch.setenv("LLM_FOUNDRY_ACCOUNT", "ours")
    first, _, last = run(RUN, *words, executor="slurm", cluster="marvin", dry_run=True).split("# ---- ")[1:]
    assert "--partition=intelsr_short" in first
    assert "--executor slurm --no-wait --tasks 2 --time 00:10:00 --memory 1G" in first
    wanted = ("file, after rows/all", "--partition=sgpu_medium", "--gres=gpu:a100:2", "A='b c'", "VENV=/envs/other")
    assert all(text in last for text in wanted)
    assert not output.exists()


def test_a_chain_stops_at_a_failed_array_task_and_the_same_command_finishes_it(cluster, short, tmp_path, full):
    words, output = tiny_quickstart(tmp_path, tmp_path / "raw") if full else ([*short[0], "workers=1"], short[1])
    repair = cut_short(tmp_path / "raw/1.jsonl.gz")
    on_slurm = [*words, "--executor", "slurm"]
    result = cluster.foundry(RUN, *on_slurm)
    assert result.returncode == 0, result.stderr
    (first, *later), jobs = zip(*re.findall(r"(\S+): job (\d+)", result.stderr), strict=True)
    assert "still in the queue" in cluster.foundry(RUN, *on_slurm).stderr
    cluster.drain()
    status = cluster.foundry(STATUS, output).stdout
    assert states(status) == {first: "failed"} | dict.fromkeys(later, "waiting")
    assert "1 of 2 tasks done; failed: task 1" in status
    assert "1.jsonl.gz is cut short" in status
    assert {cluster.job(job)["JobState"] for job in jobs[1:]} == {"CANCELLED"}
    assert {path.name for path in output.iterdir()} == {".recipe", "logs", first}

    repair()
    result = cluster.run("bash", "-c", f"{status.splitlines()[-1]} --wait")
    assert result.returncode == 0, result.stdout + result.stderr
    assert (output / first / "logs/task_00000.log").read_text().count("-00000: started") == 1
    assert ": job " not in cluster.foundry(RUN, *on_slurm).stderr
    words[2] = tmp_path / "local"
    run(RUN, *words)
    for stage in (path.parent.relative_to(output) for path in output.rglob("manifest.json")):
        if stage == Path("model"):
            assert snapshot(output / stage)["model.safetensors"] == snapshot(words[2] / stage)["model.safetensors"]
        elif stage != Path("report"):  # it shows times
            assert results(output / stage) == results(words[2] / stage)


@pytest.mark.full
def test_a_step_after_two_arrays_waits_for_both_and_all_jobs_keep_the_account(cluster, prepared, tmp_path):
    flags = {"tokenizer": str(prepared / "tok")}
    sources = {name: str(write(tmp_path / f"{name}.jsonl", documents(3, name))) for name in "ab"}
    steps = {name: {"script": "encode", "flags": flags | {"input": sources[name]}, "array": 1} for name in "ab"}
    steps["rows"] = {"script": "pack", "flags": {"input": ["${a}", "${b}"], "seq_len": 16}}
    write(tmp_path / "tokenize.py", b"raise SystemExit('a file in the working folder hid a module')")
    words = [
        write(tmp_path / "r.json", json.dumps({"steps": steps}).encode()),
        "--output",
        "run",
        "--executor",
        "slurm",
    ]
    variables = {"SBATCH_ACCOUNT": "ours", "SBATCH_PARTITION": "sgpu_short"}
    result = cluster.foundry(RUN, *words, "--cluster", "marvin", "--wait", cwd=tmp_path, env=variables)
    assert result.returncode == 0, result.stdout + result.stderr
    first = int(re.search(r"a: job (\d+)", result.stderr)[1])
    jobs = [line.split(maxsplit=1) for line in cluster.ask("squeue", "-h", "--states=all", "-o%A %a %P").splitlines()]
    ours = [rest for job, rest in jobs if int(job) >= first]
    assert len(ours) > len(steps)  # those that jobs submitted count too
    assert set(ours) == {"ours intelsr_short"}


def test_offline_nodes_run_a_recipe_after_download_only(cluster, short, prepared, tmp_path, monkeypatch, full):
    """The cluster reaches no network, and not the server either."""
    served = {"/texts.jsonl": jsonl(documents(40))}
    for name, value in {"WORKSPACE": tmp_path, "ACCOUNT": "ours", "CLUSTER": "jupiter"}.items():
        monkeypatch.setenv(f"LLM_FOUNDRY_{name}", str(value))
    monkeypatch.delenv("LLM_FOUNDRY_CACHE")
    shutil.rmtree(tmp_path / "raw")
    with serving(lambda path, body: served.get(path)) as address:
        source, (words, output) = f"{address}/texts.jsonl", short
        words, output = (
            tiny_quickstart(tmp_path, source) if full else ([*words[:4], f"input={source}", words[5]], output)
        )
        assert "--download-only" in cluster.foundry(RUN, *words, "--executor", "slurm").stderr
        run(RUN, *words, download_only=True)
    assert (tmp_path / "cache/inputs").exists()
    result = cluster.foundry(RUN, *words, "--executor", "slurm", "--wait", env={"LLM_FOUNDRY_CACHE": ""})
    assert result.returncode == 0, result.stdout + result.stderr
    assert manifest(output / "tokens")["counts"]["read"] == 40
    assert "cluster: jupiter" in (output / "logs/tokens.log").read_text()


if __name__ == "__main__":
    main(__file__)
