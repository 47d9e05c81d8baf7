"""The job templates, unedited, on a real Slurm."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from llm_foundry.shared.dispatcher import find_scripts
from llm_foundry.shared.scheduler.job_files import JobTemplate

from alignment_helpers import TRAINERS, tiny_job
from fake_openai import as_vllm
from helpers import (
    ENCODE,
    ROOT,
    TRAIN,
    call,
    cut_short,
    documents,
    main,
    manifest,
    results,
    run,
    wait_for,
    words_of,
    write,
)
from training_helpers import history, metrics, run_flags, saved, tiny_backbone, weight_bytes
from web_helpers import CRAWL, LID_MODEL, crawl_files, page

AWKWARD = """it's "a" $HOME `x` ü %j"""
TRAIN_TEMPLATE = ROOT / "distributed/slurm/train.sbatch"
FSDP = {"parallel": {"strategy": "fsdp"}}
TEMPLATES = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("[!.b]*/*/*.sbatch"))
NOT_SUBMITTED = {"tools/env.py", "tools/example_text.py", "tools/quickstart.py", "tools/status.py", "tools/submit.py"}
NOT_SUBMITTED |= {"distributed/plan.py", "distributed/rewind.py", "distributed/show_batch.py"}
NOT_SUBMITTED |= {"tools/inspect_model.py"}
NOT_SUBMITTED |= {"evals/report.py", "tools/report.py"}
NOT_SUBMITTED |= {"tools/download.py", "tools/upload.py", "tools/summarize_run.py"}


@pytest.fixture(scope="module")
def trained(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run(TRAIN, **run_flags(prepared, folder, max_steps=2))
    return folder


def stage(**flags):
    """A job that must leave a finished output."""

    def job(prepared, trained, folder):
        places = {"prepared": prepared, "trained": trained, "folder": folder}
        given = {name: value is True or str(value).format(**places) for name, value in flags.items()}
        return words_of(**given, output=folder / "out"), lambda log: manifest(folder / "out")["counts"]

    return job


def training(prepared, trained, folder):
    return words_of(**run_flags(prepared, folder, max_steps=2)), lambda log: len(metrics(folder)) == 2


def in_the_gym(**flags):
    def job(prepared, trained, folder):
        run("alignment/gym/generate", language="en", count=2, task="addition", difficulty=1, output=folder / "gym")
        return stage(input="{folder}/gym", **flags)(prepared, trained, folder)

    return job


def exporting(prepared, trained, folder):
    return words_of(input=prepared / "train", output=folder / "a.jsonl"), lambda log: (folder / "a.jsonl").read_text()


def averaging(prepared, trained, folder):
    models = [trained / "model", trained / "checkpoints/step-00000002"]
    return words_of(models=models, output=folder / "out"), lambda log: manifest(folder / "out")["counts"]


def validating(prepared, trained, folder):
    return words_of(model=trained / "model", datasets=prepared / "validation"), lambda log: '"perplexity"' in log


def trying(prepared, trained, folder):
    words = words_of(model=trained / "model", prompt=AWKWARD, max_new_tokens=2, output=folder / "a.json")
    return words, lambda log: json.loads((folder / "a.json").read_text())["replies"][0]["prompt"] == AWKWARD


def examining(prepared, trained, folder):
    return words_of(folders=folder), lambda log: f"{folder} has" in log


def checking(prepared, trained, folder):
    return words_of(parts="scaling", output=folder), lambda log: "several ranks" in (folder / "report.md").read_text()


def generating(**flags):
    """A job whose server is a fake vLLM."""

    def job(prepared, trained, folder):
        os.environ.update(as_vllm(folder.parent / "site"))
        served = {"model": "{trained}/model", "backend": "vllm", "max_new_tokens": 8, "max_model_len": 4096}
        return stage(input="{folder}/raw.jsonl", **served, **flags)(prepared, trained, folder)

    return job


def recording(prepared, trained, folder):
    """The fake vLLM's reply repeats the prompt."""
    tasks = write(folder / "tasks.jsonl", [{"prompt": "<code>final_answer(6 * 7)</code>", "ground_truth": 42}])
    words, _ = generating(tools="none")(prepared, trained, folder)
    words[words.index("--input") + 1] = tasks
    return words, lambda log: manifest(folder / "out")["counts"]["written"] == 1


def recipe(prepared, trained, folder):
    steps = {"rows": {"script": "pack", "flags": {"input": str(prepared / "tokens"), "seq_len": 8}}}
    path = write(folder / "recipe.json", json.dumps({"steps": steps}).encode())
    return [path, "--output", folder], lambda log: manifest(folder / "rows")["counts"]


def scoring(prepared, trained, folder):
    flags = {"input": write(folder / "scored.jsonl", SCORED), "max_length": 8, "output": folder / "out"}
    flags |= {"model": tiny_backbone("bert", prepared, folder), "epochs": 1}
    return words_of(**flags), lambda log: manifest(folder / "out")["best"]


def annotating(prepared, trained, folder):
    run("data/filters/train_classifier", *scoring(prepared, trained, folder)[0])
    words = words_of(input=folder / "raw.jsonl", model=folder / "out", output=folder / "scores")
    return words, lambda log: manifest(folder / "scores")["counts"]["scores"]


SCORED = [row | {"score": 1 + number % 5} for number, row in enumerate(documents(60))]
PAGES = {"input": "{folder}/a.warc.gz", "lid_model": LID_MODEL, "language": "en", "no_url_filter": True}
TINY_JOBS = {
    "alignment/slurm/generate.sbatch": stage(language="pt", count=80),
    "alignment/slurm/score.sbatch": in_the_gym(completion_key="solution", workers=1),
    "alignment/slurm/assess.sbatch": in_the_gym(model="{trained}/model", max_new_tokens=2),
    "data/slurm/download.sbatch": stage(crawl=CRAWL, server="http://127.0.0.1:8123"),
    "data/slurm/extract.sbatch": stage(**PAGES),
    "data/slurm/fineweb2.sbatch": stage(**PAGES, workers=1),
    "data/slurm/language.sbatch": stage(input="{folder}/raw.jsonl", language="en", method="script"),
    "data/slurm/calibrate.sbatch": stage(input="{folder}/scored.jsonl", language="en"),
    "data/slurm/conversations.sbatch": stage(input="{folder}/chat.jsonl"),
    "data/slurm/train_classifier.sbatch": scoring,
    "data/slurm/run_classifier.sbatch": annotating,
    "data/slurm/convert.sbatch": stage(input="{folder}/raw.jsonl"),
    "data/slurm/stratify.sbatch": stage(input="{folder}/scored.jsonl", by="score"),
    "data/slurm/quality.sbatch": stage(input="{folder}/raw.jsonl", language="en"),
    "data/slurm/minhash.sbatch": stage(input="{folder}/raw.jsonl", language="en", workers=1),
    "data/slurm/encode.sbatch": stage(input="{folder}/raw.jsonl", tokenizer="{prepared}/tok"),
    "data/slurm/split.sbatch": stage(input="{prepared}/tokens", validation=3),
    "data/slurm/pack.sbatch": stage(input="{prepared}/tokens", seq_len=16),
    "data/slurm/export.sbatch": exporting,
    "tokenizer/slurm/train_bpe.sbatch": stage(input="{prepared}/raw", vocab_size=320),
    "tokenizer/slurm/train_sentencepiece.sbatch": stage(input="{prepared}/raw", vocab_size=400),
    "tokenizer/slurm/compare.sbatch": stage(input="{folder}/raw.jsonl", tokenizers="{prepared}/tok"),
    "data/slurm/decontaminate.sbatch": stage(input="{folder}/scored.jsonl", against="{folder}/raw.jsonl"),
    "distributed/slurm/train.sbatch": training,
    "merge/slurm/combine.sbatch": averaging,
    "merge/slurm/transplant.sbatch": stage(model="{trained}/model", tokenizer="{prepared}/tok"),
    "tools/slurm/reset_weights.sbatch": stage(model="{trained}/model"),
    "tools/slurm/resize_embeddings.sbatch": stage(model="{trained}/model", pad_to_multiple_of=64),
    "distributed/slurm/validate.sbatch": validating,
    "distributed/slurm/export.sbatch": stage(checkpoint="{trained}/checkpoints"),
    "synthetic/slurm/generate.sbatch": generating(),
    "synthetic/slurm/generate_array.sbatch": generating(tasks=1, cpus=1, memory="1G", time="10m", wait=True),
    "synthetic/slurm/constitutional.sbatch": generating(constitution=ROOT / "synthetic/configs/constitution.md"),
    "evals/slurm/run.sbatch": stage(model="{trained}/model", benchmarks="{folder}/raw.jsonl"),
    "evals/slurm/run_array.sbatch": stage(model="{trained}/checkpoints", benchmarks="{folder}/raw.jsonl"),
    "synthetic/slurm/record.sbatch": recording,
    "tools/slurm/doctor.sbatch": examining,
    "tools/slurm/gpu_check.sbatch": checking,
    "tools/slurm/run.sbatch": recipe,
    "tools/slurm/count_tokens.sbatch": stage(input="{folder}/raw.jsonl", tokenizer="{prepared}/tok", workers=1),
    "tools/slurm/subset.sbatch": stage(input="{prepared}/train", tokens=100),
    "tools/slurm/try_model.sbatch": trying,
    "tools/slurm/verify.sbatch": lambda prepared, trained, folder: ([trained], lambda log: "intact" in log),
    "docs/enroot/encode.sbatch": stage(input="{folder}/raw.jsonl", tokenizer="{prepared}/tok"),
    "docs/enroot/train.sbatch": training,
    **{f"alignment/slurm/{script.split('/')[1]}.sbatch": tiny_job(script) for script in TRAINERS},
}


def job_in(folder, template, prepared, trained):
    """Return a tiny job's arguments, and a function that tells from its log whether it did its work."""
    write(folder / "raw.jsonl", documents(3))
    write(folder / "scored.jsonl", SCORED)
    write(folder / "chat.jsonl", [{"instruction": "Hello?", "output": "Hello."}])
    write(folder / "a.warc.gz", page("en", 0))
    return TINY_JOBS[template](prepared, trained, folder)


def test_every_template_has_a_tiny_job_and_every_script_a_template():
    assert sorted(TINY_JOBS) == TEMPLATES
    scripts = {path.relative_to(ROOT).as_posix() for words, path in find_scripts().items() if words[0] != "benchmarks"}
    assert {script for script in scripts if not JobTemplate.of(script).options} == NOT_SUBMITTED


def without_pyxis(folder):
    """The environment of a cluster whose srun notes the container's options, and runs the task outside it."""
    wrapper = f"""#!/bin/bash
        for word; do
            if [[ $word == --container-* ]]; then echo "pyxis: $word"; else kept+=("$word"); fi
        done
        exec {shutil.which("srun")} "${{kept[@]}}"
    """
    write(folder / "bin/srun", wrapper.encode()).chmod(0o755)
    prolog = write(folder / "prolog.sh", b"echo prolog ran\n")
    settings = {"container_image": "/enroot/torch.sqsh", "workspace": folder, "container_prolog": prolog}
    variables = {f"LLM_FOUNDRY_{name.upper()}": str(value) for name, value in settings.items()}
    return variables | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}


# Each of these takes seconds to import torch, and is launched like a template that always runs.
FULL_ONLY = {"assess", "dpo", "grpo", "reward", "run_classifier", "train_classifier", "export", "validate", "run"}
FULL_ONLY |= {"combine", "transplant", "reset_weights", "resize_embeddings", "try_model", "gpu_check", "train"}


@pytest.mark.parametrize(
    "template", [pytest.param(name, marks=[pytest.mark.full] * (Path(name).stem in FULL_ONLY)) for name in TEMPLATES]
)
def test_a_template_runs_unedited_with_awkward_arguments(template, cluster, prepared, trained, tmp_path):
    folder = tmp_path / AWKWARD
    words, is_done = job_in(folder, template, prepared, trained)
    in_container = "enroot" in template
    with (
        cluster.serving(crawl_files([[("eng", page("en", 0))] * 2]), tmp_path)
        if "download" in template
        else nullcontext()
    ):
        log = cluster.succeed(template, *words, env=without_pyxis(tmp_path) if in_container else None)
    assert is_done(log), log
    if in_container:
        assert "pyxis: --container-image=/enroot/torch.sqsh" in log
        assert f"pyxis: --container-mounts={tmp_path}:{tmp_path},{ROOT}:{ROOT}," in log
        assert log.count("prolog ran") == 1


def test_a_copy_in_another_folder_finds_the_project_through_the_environment(cluster, prepared, tmp_path):
    copy = shutil.copy(ROOT / "data/slurm/pack.sbatch", tmp_path / "mine.sbatch")
    cluster.succeed(copy, *words_of(input=prepared / "tokens", output="rows", seq_len=8), cwd=tmp_path)
    assert manifest(tmp_path / "rows")["counts"]["rows"]


def test_fsdp_on_two_nodes_gives_the_local_losses_and_says_that_it_has_no_gpu(cluster, prepared, tmp_path):
    flags = run_flags(prepared, tmp_path, sections=FSDP, per_device_train_batch_size=2, use_cpu=None)
    log = cluster.succeed("--nodes=2", "--gres=gpu:1", TRAIN_TEMPLATE, *words_of(**flags))
    assert "1 replica(s) of 2 shard(s)" in log
    assert "*** NO USABLE GPU on node1" in log
    run(TRAIN, **run_flags(prepared, tmp_path / "local"))
    assert metrics(tmp_path) == pytest.approx(metrics(tmp_path / "local"), abs=1e-5)


@pytest.mark.parametrize("fault", ["a CUDA build that finds no GPU", "a CPU build beside a driver"])
def test_a_job_that_cannot_use_its_gpus_fails(fault, prepared, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", "12.6" if "CUDA" in fault else None)
    if "driver" in fault:
        monkeypatch.setattr("llm_foundry.shared.scheduler.environment.NVIDIA_DEVICE", tmp_path)
    code, printed = call(TRAIN, **run_flags(prepared, tmp_path, use_cpu=None))
    assert code == 1
    assert "cannot use them" in printed


def with_code(folder, code):
    """The environment in which every Python first runs `code`."""
    return {"PYTHONPATH": str(write(folder / "first/sitecustomize.py", code.encode()).parent)}


SLOW_STEPS = """
import json, time
dumps = json.dumps
json.dumps = lambda value, **options: (time.sleep(0.5 * ("grad_norm" in str(value)[:150])), dumps(value, **options))[1]
"""


@pytest.mark.full
def test_a_job_that_meets_its_time_limit_twice_ends_with_the_unbroken_losses(cluster, prepared, tmp_path):
    flags = run_flags(prepared, tmp_path, max_steps=190)
    job = cluster.sbatch("--time=1", TRAIN_TEMPLATE, *words_of(**flags), env=with_code(tmp_path, SLOW_STEPS))
    after = cluster.sbatch(f"--dependency=afterok:{job}", "--wrap", f"test -f {tmp_path}/model/manifest.json")
    code, log = cluster.finish(job)
    assert code == 0, log
    assert log.count("Saved and stopped") == int(cluster.job(job)["Restarts"]) >= 2
    assert cluster.job(after)["JobState"] == "COMPLETED"
    run(TRAIN, **run_flags(prepared, tmp_path / "unbroken", max_steps=190))
    assert history(tmp_path) == history(tmp_path / "unbroken")
    assert weight_bytes(tmp_path) == weight_bytes(tmp_path / "unbroken")


@pytest.mark.full
def test_slurms_signal_requeues_two_ranks_up_to_a_limit_and_scancel_never_does(cluster, prepared, tmp_path):
    words = [
        "--gres=gpu:2",
        TRAIN_TEMPLATE,
        *words_of(**run_flags(prepared, tmp_path, max_steps=10**6, save_steps=10**6)),
    ]
    job = cluster.sbatch(*words, env={"LLM_FOUNDRY_MAX_REQUEUES": "1"})
    for start in (1, 2):
        cluster.until(lambda start=start: cluster.log(job).count("ranks: ") == start)  # before Python is up
        cluster.ask("scancel", "--batch", "--signal=USR1", job)
    code, log = cluster.finish(job)
    assert (code, saved(tmp_path)) == (75, [1, 2]), log
    assert "max_requeues" in log

    job = cluster.sbatch(*words)
    cluster.until(lambda: (tmp_path / "model/metrics.jsonl").read_text().count("\n") > 5)
    cluster.ask("scancel", job)
    cluster.drain()
    assert (cluster.job(job)["JobState"], cluster.job(job)["Restarts"]) == ("CANCELLED", "0")
    assert saved(tmp_path)[-1] > 5, cluster.log(job)


@pytest.mark.full
def test_a_signal_to_a_locally_run_template_saves_once_and_a_restart_resumes(prepared, tmp_path):
    """Neither the shell nor torchrun may keep the signal from the two ranks."""
    flags = run_flags(prepared, tmp_path, max_steps=10**6, save_steps=10**6)
    environment = os.environ | {"VIRTUAL_ENV": sys.prefix, "CUDA_VISIBLE_DEVICES": "0,1", "GLOO_SOCKET_IFNAME": "lo"}
    words = ["bash", TRAIN_TEMPLATE, *words_of(**flags)]
    process = subprocess.Popen(words, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True)
    path = tmp_path / "model/metrics.jsonl"
    assert wait_for(lambda: path.exists() and path.stat().st_size, process), process.communicate()[1]
    process.send_signal(signal.SIGUSR1)
    log = process.communicate(timeout=200)[1]
    assert process.returncode == 75, log
    assert "on 2 x cpu" in log
    (step,) = saved(tmp_path)
    words += ["--set", f"training.max_steps={step + 2}"]
    again = subprocess.run(
        words, cwd=ROOT, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert again.returncode == 0, again.stderr
    assert f"step-{step:08d}" in again.stderr
    assert len(metrics(tmp_path)) == step + 2


def test_a_job_stops_by_its_own_clock_also_inside_a_recipe_with_its_own_environment(prepared, tmp_path):
    flags = {name: str(value) for name, value in run_flags(prepared, tmp_path).items()}
    steps = {"model": {"script": "train", "flags": flags, "venv": sys.prefix}}
    words = [ROOT / "tools/slurm/run.sbatch", write(tmp_path / "r.json", json.dumps({"steps": steps}).encode())]
    environment = os.environ | {"VIRTUAL_ENV": sys.prefix, "LLM_FOUNDRY_JOB_SECONDS": "1"}
    result = subprocess.run(["bash", *words, "--output", tmp_path], cwd=ROOT, env=environment, capture_output=True)
    assert (result.returncode, saved(tmp_path)) == (75, [1]), result.stderr
    assert "for the time limit" in (tmp_path / "logs/model.log").read_text()


def test_a_users_own_script_gets_torchruns_variables_and_may_end_without_a_newline(cluster, tmp_path):
    code = "import os\nopen(os.environ['RANK'] + '-of-' + os.environ['WORLD_SIZE'], 'w')\nprint('done', end='')"
    words = ["--gpus", 2, "--ranks", "--wait", write(tmp_path / "own.py", code.encode())]
    result = cluster.foundry("tools/submit", *words, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in tmp_path.glob("*-of-*")) == ["0-of-2", "1-of-2"]


def test_status_continues_a_failed_job_as_a_job(cluster, prepared, tmp_path):
    for part in "ab":
        write(tmp_path / f"raw/{part}.jsonl.gz", documents(3, part))
    repair = cut_short(tmp_path / "raw/b.jsonl.gz")
    flags = words_of(input="raw", tokenizer=prepared / "tok", output="out", workers=1)
    assert cluster.finish(cluster.sbatch("--time=7", ROOT / "data/slurm/encode.sbatch", *flags, cwd=tmp_path))[0] == 2
    again = cluster.foundry("tools/status", tmp_path / "out").stdout.splitlines()[-1]
    assert "foundry submit --partition main --nodes 1 --cpus 32 --gpus 0 --time 7:00 --memory 65536M data/" in again
    repair()
    cluster.ask("bash", "-c", again)
    cluster.drain()
    assert manifest(tmp_path / "out")["counts"]["read"] == 6


def test_one_failing_rank_ends_the_job_promptly_and_nothing_follows(cluster, prepared, tmp_path):
    """The other rank would wait five minutes for it."""
    fault = with_code(tmp_path, "import os\nif os.environ.get('SLURM_PROCID') == '1': os._exit(3)")
    started, flags = time.monotonic(), run_flags(prepared, tmp_path, ddp_timeout=3000)
    job = cluster.sbatch("--nodes=2", TRAIN_TEMPLATE, *words_of(**flags), env=fault)
    after = cluster.sbatch(f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes", "--wrap", "true")
    code, log = cluster.finish(job)
    assert code != 0, log
    assert time.monotonic() - started < 300
    assert (cluster.job(job)["Restarts"], cluster.job(after)["JobState"]) == ("0", "CANCELLED")


def test_doctor_times_an_all_reduce_and_names_a_node_that_cannot_get_through(cluster, tmp_path):
    words = ["tools/slurm/doctor.sbatch", "--sizes", "1M"]
    assert "1M over 2 ranks on gloo" in cluster.succeed("--nodes=2", *words)
    astray = with_code(tmp_path, "import os\nif os.uname().nodename == 'node3': os.environ['MASTER_PORT'] = '9'")
    code, log = cluster.finish(cluster.sbatch("--nodes=3", "--gres=gpu:2", *words, "--timeout", 5, env=astray))
    assert code != 0
    assert "Unreachable: node3 did not get through to node1:" in log


def test_a_stage_of_one_task_goes_to_slurm_as_one_job(cluster, prepared, tmp_path):
    flags = ["--input", prepared / "tokens", "--executor", "slurm", "--output", "rows", "--seq-len"]
    assert cluster.foundry("data/tokenization/pack", *flags, 8, cwd=tmp_path).returncode == 0
    assert manifest(tmp_path / "rows")["counts"]["rows"]
    other = cluster.foundry("data/tokenization/pack", *flags, 9, cwd=tmp_path)
    assert other.returncode == 2
    assert "seq_len: 8 -> 9" in other.stderr


def test_submit_runs_any_script_and_keeps_secrets_out_of_its_job_file(cluster, prepared, tmp_path):
    own = write(tmp_path / AWKWARD / "own.py", b"import json, sys\njson.dump(sys.argv[1:], open('seen', 'w'))")
    words = [AWKWARD, "two\nlines", "https://me:dummy_password@host/a", "hf_dummy_token", ""]
    variables = {"HF_TOKEN": "hf_dummy_token", "SBATCH_PARTITION": "A40short"}
    submit = ["tools/submit", "--cluster", "marvin", "--account", "a b", "--wait"]
    result = cluster.foundry(*submit, own, *words, cwd=own.parent, env=variables)
    assert result.returncode == 0, result.stderr
    assert json.loads((own.parent / "seen").read_text()) == words
    assert cluster.job(job := result.stdout.strip())["Partition"] == "intelsr_short"
    assert "dummy_" not in result.stderr + cluster.ask("scontrol", "show", "job", job)
    assert "dummy_" not in cluster.foundry(*submit, "--dry-run", own, *words, env=variables).stdout

    flags = {"input": prepared / "raw", "tokenizer": prepared / "tok", "output": tmp_path / "tokens"}
    assert cluster.foundry(*submit, f"{ENCODE}.py", *words_of(**flags), cwd=tmp_path).returncode == 0
    assert results(tmp_path / "tokens") == results(prepared / "tokens")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--nodes", 4], "3 node(s) at most, according to sinfo"),
        (["--gpus", 5], "4 GPU(s) per node at most"),
        (["--time", "3d"], "2-00:00:00 at most"),
        (["--memory", "1T"], "per node at most"),
        (["--partition", "mian"], "Did you mean 'main'?"),
    ],
)
def test_submit_refuses_what_this_slurm_would_never_start(cluster, words, message):
    result = cluster.foundry("tools/submit", *words, "tools/doctor.py")
    assert (result.returncode, cluster.ask("squeue", "--noheader")) == (2, "")
    assert message in result.stderr


if __name__ == "__main__":
    main(__file__)
