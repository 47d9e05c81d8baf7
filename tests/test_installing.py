"""The package as users get it: from a wheel or a git URL, in a clean environment, outside the checkout."""

import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from shutil import copy, rmtree

import pytest
from test_templates import TEMPLATES, job_in, trained  # noqa: F401

from llm_foundry.shared.dispatcher import DOMAINS

from helpers import ROOT, documents, main, words_of, write
from training_helpers import metrics, run_flags

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TORCH = f"torch=={metadata.version('torch')}"
# A script that names several extras is tried with the one that includes them.
EXTRAS = {extra: [extra] for extra in ("tokenizer", "data", "distributed", "trl", "synth", "agents", "evals", "merge")}
EXTRAS["tools"] = ["tools", "data,distributed"]
NEED_A_CLUSTER = ("download", "_array", "enroot", "gpu_check")
# All of an extra's scripts in one process, since importing takes longer than their work.
IN_TURN = """
import json, sys
from llm_foundry.shared.dispatcher import main
if __name__ == "__main__":
    for words in json.loads(sys.argv[1]):
        main(words)
"""


def succeed(*words, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, words)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the checkout's files as they are now."""
    folder = tmp_path_factory.mktemp("source")
    listed = succeed("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in filter(lambda name: (ROOT / name).is_file(), listed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        copy(ROOT / name, folder / name)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
        succeed("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=(folder := tmp_path_factory.mktemp("wheel")))
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(tmp_path):
    """Installs into a new environment, and returns its folder of programs."""

    def installed(*requirements):
        succeed(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
        pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python"]
        succeed(*pip, "install", "--no-compile", *requirements, cwd=tmp_path)
        return tmp_path / "venv/bin"

    yield installed
    rmtree(tmp_path / "venv", ignore_errors=True)


def test_the_wheel_holds_every_file_of_the_domains(source, wheel):
    names = succeed("git", "ls-files", "shared", *DOMAINS, cwd=source).splitlines()
    assert not {f"llm_foundry/{name}" for name in names} - set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.full
def test_the_main_path_runs_from_a_git_url(source, install, tmp_path):
    programs = install(TORCH, f"llm-foundry[data,distributed] @ git+file://localhost{source}")
    text = write(tmp_path / "text.jsonl", documents(60))
    assert "Validation loss" in succeed(programs / "foundry", "quickstart", text, "--steps", 20, cwd=tmp_path)
    job = ["--cluster", "marvin", "--dry-run", "quality", "--input", text, "--output", "clean", "--language", "en"]
    assert "#SBATCH --partition" in succeed(programs / "foundry", "submit", "--account", "group", *job, cwd=tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_alone_runs_its_scripts(extra, wheel, install, prepared, trained, tmp_path):  # noqa: F811
    jobs = {}
    for template in (name for name in TEMPLATES if not any(word in name for word in NEED_A_CLUSTER)):
        script = re.search(r"foundry-job \w+ (\S+)\.py", (ROOT / template).read_text())[1]
        if re.search(r'@script\(extra="?([\w,]+)', (ROOT / f"{script}.py").read_text())[1] in EXTRAS[extra]:
            words, is_done = job_in(tmp_path / script / "job", template, prepared, trained)
            jobs[is_done] = [*script.removeprefix("tools/").split("/"), *map(str, words)]
    assert jobs
    programs = install(*[TORCH] * (extra not in ("tokenizer", "data")), f"{wheel}[{extra}]")
    log = succeed(programs / "python", "-c", IN_TURN, json.dumps(list(jobs.values())), cwd=tmp_path)
    assert [words[:3] for is_done, words in jobs.items() if not is_done(log)] == []
    print(extra, len(jobs), "scripts")


@pytest.mark.full
def test_the_trainer_runs_by_path_with_the_lowest_versions_of_its_core(install, prepared, tmp_path):
    core = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["distributed"]]
    lowest = [re.sub(r">=([\d.]+).*", r"==\1", each) for each in core if "chardet" not in each]
    programs, flags = install(*lowest), run_flags(prepared, tmp_path, max_steps=2)
    succeed(programs / "python", ROOT / "distributed/train.py", *words_of(**flags), cwd=tmp_path)
    assert metrics(tmp_path, "step") == [1, 2]


@pytest.mark.full
def test_uv_resolves_an_editable_install(source, install, tmp_path):
    programs = install("uv")
    words = ["pip", "install", "--dry-run", "--python", programs / "python", "-e", f"{source}[tests]"]
    assert "+ llm-foundry" in succeed(programs / "uv", *words, cwd=tmp_path)


if __name__ == "__main__":
    main(__file__)
