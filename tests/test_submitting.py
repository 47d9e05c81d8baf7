"""Job files, partitions and the doctor's verdicts, without a cluster."""

import os
import random
import re
import shutil
import subprocess

import pytest

from llm_foundry.shared.utils.units import format_duration, format_memory, parse_duration, parse_memory
from llm_foundry.tools.diagnosis.machine import compare_cuda

from helpers import ROOT, call, main, refused, run, write

SUBMIT = "tools/submit"
TRAINING = ["distributed/train.py", "--config", ROOT / "distributed/configs/tiny.toml", "--datasets", "d"]
TRAINING += ["--checkpoint", "c", "--output", "m"]
PACKING = ["pack", "--input", "a", "--output", "b", "--seq-len", 8]
CONDOR = shutil.which("condor_submit", path=f"{os.environ['PATH']}:{ROOT}/build/htcondor/bin")
needs_condor = pytest.mark.skipif(not CONDOR, reason="condor_submit is missing: run tests/install_schedulers.sh")


@pytest.fixture(autouse=True)
def account(monkeypatch):
    monkeypatch.setenv("LLM_FOUNDRY_ACCOUNT", "ours")


def directives(*words):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", run(SUBMIT, "--dry-run", *words), re.MULTILINE))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            "marvin --nodes 2 --gpus 4",
            {"partition": "sgpu_short", "gres": "gpu:a100:4", "cpus-per-task": "64", "mem": "256G"},
        ),
        ("marvin --time 2d", {"partition": "sgpu_long", "time": "2-00:00:00", "signal": "B:USR1@90", "requeue": ""}),
        ("marvin --partition mlgpu_devel --gpus 8", {"gres": "gpu:a40:8", "time": "01:00:00", "account": "ours"}),
        ("marvin --gpus 0", {"partition": "intelsr_short", "gres": None}),
        ("bender --gpus 2", {"partition": "A40short", "gpus": "2", "gres": None}),
        ("bender --gpus 2 --nodes 2", {"gpus-per-node": "2", "gpus": None}),
        (
            "jupiter --gpus 4 --after 7 --after 9",
            {"partition": "booster", "gres": "gpu:4", "dependency": "afterok:7:9"},
        ),
        ("generic", {"partition": None, "gres": "gpu:1"}),
    ],
)
def test_a_job_file_has_the_clusters_own_words(words, expected):
    found = directives("--cluster", *words.split(), *TRAINING)
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("marvin --gpus 8", "These partitions would do: mlgpu_devel"),
        ("marvin --partition sgpu_devel --time 61", "allows a time of 01:00:00 at most"),
        ("marvin --partition intelsr_short", "allows 0 GPU(s) per node"),
        ("marvin --partition lm_short --gpus 0 --memory 2T", "vlm_devel"),
        ("marvin --partition sgpu_shrot", "Did you mean 'sgpu_short'?"),
        ("bender --time 2d", "1-00:00:00 at most"),
        ("jupiter --time 13h", "12:00:00 at most"),
        ("baf --nodes 2", "1 node(s) at most"),
        ("baf --time 169h", "7-00:00:00 at most"),
    ],
)
def test_a_request_that_the_partition_cannot_meet_is_refused(words, message):
    assert message in refused(SUBMIT, "--cluster", *words.split(), *TRAINING)


def test_a_scripts_own_mistakes_are_found_before_the_queue(monkeypatch):
    assert "Did you mean 'max_steps'?" in refused(SUBMIT, *TRAINING, "--set", "training.max_step=1")
    assert "a: no such" in refused(SUBMIT, *PACKING).replace("folder a", "a")
    assert "Put it before the script's name" in refused(SUBMIT, *PACKING, "--dry-run")
    assert "uses one node" in refused(SUBMIT, "--nodes", 2, *PACKING)
    assert "#SBATCH" in run(SUBMIT, "pack", "--dry-run", "--", *PACKING[1:])
    monkeypatch.delenv("LLM_FOUNDRY_ACCOUNT")
    assert "need an account" in refused(SUBMIT, "--cluster", "marvin", "--dry-run", *PACKING)


def test_a_new_cluster_is_one_file(tmp_path):
    profile = b"gpu_partitions = big\npartition.big = time=2h gpus=2 type=h100\ngpu_request = gres=gpu:{type}:{count}\n"
    found = directives("--cluster", write(tmp_path / "hydra.conf", profile), *TRAINING)
    assert (found["partition"], found["gres"], found["time"]) == ("big", "gpu:h100:1", "02:00:00")


def test_env_gives_a_shell_the_account_and_partition(monkeypatch):
    monkeypatch.setenv("LLM_FOUNDRY_ACCOUNT", "it's $ours")
    for gpus, partition in ((None, "sgpu_short"), ("0", "intelsr_short")):
        lines = run("tools/env", cluster="marvin", gpus=gpus)
        shell = subprocess.check_output(["bash", "-c", lines + 'echo "$SBATCH_ACCOUNT" $SBATCH_PARTITION'], text=True)
        assert shell == f"it's $ours {partition}\n"


def test_times_and_sizes_read_as_slurm_means_them_and_round_trip():
    texts = {"90": 5400, "2:30": 150, "1:00:00": 3600, "1-2": 93600, "1-0:30": 88200, "1.5h": 5400, "2D": 172800}
    assert {text: parse_duration(text) for text in texts} == texts
    for number in random.Random(0).sample(range(1, 10**7), 200):
        assert parse_duration(format_duration(number)) == parse_memory(format_memory(number)) == number


def class_ad(folder, *words):
    environment = os.environ | {"CONDOR_CONFIG": os.devnull}
    words = [CONDOR, "-dry-run", folder / "job.ad", *words]
    result = subprocess.run(words, env=environment, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "WARNING" not in result.stdout + result.stderr  # all that a misspelt key earns
    return dict(line.split("=", 1) for line in (folder / "job.ad").read_text().splitlines() if "=" in line)


@needs_condor
@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/baf/*.sub")), ids=lambda path: path.name)
def test_bafs_submit_files_pass_condors_dry_run(path, tmp_path):
    shutil.copytree(path.parent, tmp_path, dirs_exist_ok=True)
    ad = class_ad(tmp_path, path.name, "words=--output 'a b'")
    assert (ad["ContainerOS"], ad["TransferOutput"]) == ('"Rocky9"', '""')
    assert ad["Arguments"].endswith("--output a' 'b\"")
    if path.stem == "train":
        ad = class_ad(tmp_path, path.name, "gpus=4", "hours=2")
        assert (ad["RequestGPUs"], ad["MaxRuntimeHours"], ad["Environment"]) == (
            "4",
            "2",
            '"LLM_FOUNDRY_JOB_SECONDS=7200"',
        )


@needs_condor
def test_submit_writes_a_file_that_condor_takes(tmp_path):
    printed = run(SUBMIT, "--cluster", "baf", "--gpus", 2, "--time", "90m", "--dry-run", *TRAINING)
    write(tmp_path / re.search(r"executable = (.*)", printed)[1], b"#!/bin/sh\n").chmod(0o755)
    ad = class_ad(tmp_path, write(tmp_path / "job.sub", printed.encode()))
    assert (ad["RequestGPUs"], ad["MaxRuntimeHours"], ad["RequestMemory"]) == ("2", "2", "131072")
    assert 'CUDADeviceName == "NVIDIA H200"' in ad["Requirements"]


@pytest.mark.parametrize(
    ("built_for", "driver", "compiler", "levels"),
    [
        (None, None, None, ["ok"]),
        (None, (12, 4), None, ["FAIL"]),
        ("13.0", (12, 6), None, ["FAIL"]),
        ("12.6", (12, 4), (12, 4), ["note"]),
        ("12.6", (13, 0), (13, 0), ["ok", "WARN"]),
    ],
)
def test_doctor_compares_torch_driver_and_compiler(built_for, driver, compiler, levels):
    assert [finding.level for finding in compare_cuda("2.13.0", built_for, driver, compiler)] == levels


def test_doctor_reports_a_broken_driver_a_missing_extra_and_a_small_disk(tmp_path, monkeypatch):
    assert re.search(r"WARN +disk", run("tools/doctor", extras="data", folders=tmp_path, min_free="999999T"))
    write(tmp_path / "nvidia-smi", b"#!/bin/sh\necho Driver/library version mismatch\nexit 18\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("llm_foundry.tools.diagnosis.machine.installed_version", lambda name: None)
    code, printed = call("tools/doctor", extras="ray", cluster="marvin")
    assert code == 1
    assert re.search(r"FAIL +driver .*version mismatch", printed)
    assert re.search(r"FAIL +extras +ray lacks .*pip install", printed)
    assert "Not loaded: Python/3.12.3" in printed


if __name__ == "__main__":
    main(__file__)
