"""The package as users get it: from a wheel or a git URL, in a clean environment, outside the checkout."""

import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from shutil import copy, copytree, rmtree

import pytest
from test_adapting import assert_adapted, originals, settings  # noqa: F401
from test_examples import workshop  # noqa: F401
from test_executors import WITHOUT_NETWORK
from test_kernels import FP8

from llm_foundry.shared.dispatcher import DOMAINS
from llm_foundry.shared.scheduler.profile import ClusterProfile

from example_helpers import examples_of, stocked_hub, words_in
from helpers import BPE, QUALITY, ROOT, TRAIN, documents, jsonl, main, manifest, read_jsonl, words_of, write
from loopback import s3_server
from slurm_cluster import why_no_namespaces
from template_helpers import NOT_SUBMITTED, TEMPLATES, job_in
from training_helpers import metrics, run_flags

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TORCH = f"torch=={metadata.version('torch')}"
# A script that names several extras is tried with the one that includes them.
EXTRAS = {extra: [extra] for extra in ("tokenizer", "data", "distributed", "trl", "synth", "agents", "evals", "merge")}
EXTRAS |= {"tools": ["tools", "data,distributed"], "evals,synth": ["evals,synth"], "": ["None"]}
WITHOUT_TORCH = ("", "tokenizer", "data")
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
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONPYCACHEPREFIX")}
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
def install(tmp_path, build_once):
    """Installs into a new environment, and returns its folder of programs. Torch is installed once, and then linked."""

    def pip_install(folder, *words):
        succeed(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
        succeed(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", *words, cwd=folder)

    def installed(*requirements):
        if TORCH in requirements:
            with_torch = build_once("torch", lambda folder: pip_install(folder, "--compile", TORCH))
            copytree(with_torch / "venv/lib", tmp_path / "venv/lib", copy_function=os.link)
        pip_install(tmp_path, "--no-compile", *requirements)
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
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_laptop_presets_run_outside_the_checkout(origin, source, wheel, install, originals, tmp_path):  # noqa: F811
    address = wheel.as_uri() if origin == "wheel" else f"git+file://localhost{source}"
    foundry = install(TORCH, f"llm-foundry[data,distributed,evals,merge,synth,tools,trl] @ {address}") / "foundry"
    succeed(foundry, "run", "adapt", "--output", "adapting", *settings(originals), cwd=tmp_path)
    assert_adapted(tmp_path / "adapting", originals)
    text = write(tmp_path / "text.jsonl", documents(600))
    succeed(foundry, "run", "ablation", "--preset", "laptop", "--output", "one", "--set", f"input={text}", cwd=tmp_path)
    scores = {line["metric"]: line["value"] for line in read_jsonl(tmp_path / "one/scores/scores.jsonl")}
    assert scores["bits_per_byte"] < 3


def test_the_report_and_the_comparison_of_tokenizers_load_without_datatrove():
    modules = (
        "llm_foundry.tools.reporting.write, llm_foundry.tokenizer.compare, llm_foundry.tokenizer.vocabulary.comparison"
    )
    code = f"import runpy, sys; sys.modules['datatrove'] = None; runpy.run_path('shared/checkout.py'); import {modules}"
    succeed(sys.executable, "-c", code, cwd=ROOT)


def extra_of(script):
    return re.search(r'@script\(.*extra="?([\w,]+)', (ROOT / script).read_text())[1]


def in_turn(programs, commands, cwd):
    return succeed(programs / "python", "-c", IN_TURN, json.dumps([list(map(str, each)) for each in commands]), cwd=cwd)


def as_foundry(script, *words):
    return [*script.removeprefix("tools/").removesuffix(".py").split("/"), *words]


@pytest.mark.full
@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_alone_runs_its_scripts(extra, wheel, install, prepared, base_model, workshop, tmp_path):  # noqa: F811
    """Those with a template get its tiny job, and the others their examples."""
    jobs = {}
    for template in (name for name in TEMPLATES if not any(word in name for word in NEED_A_CLUSTER)):
        script = re.search(r"foundry-job \w+ (\S+\.py)", (ROOT / template).read_text())[1]
        if extra_of(script) in EXTRAS[extra]:
            words, check = job_in(tmp_path / script / "job", template, prepared, base_model)
            jobs[check] = as_foundry(script, *words)
    # Backwards, so that a run is looked at before it is rewound.
    others = [script for script in sorted(NOT_SUBMITTED, reverse=True) if extra_of(script) in EXTRAS[extra]]
    others = [script for script in others if script != "tools/cancel.py"]  # which needs jobs in a queue
    others += ["tools/upload.py"] * (extra == "tools")
    examples = [words_in(example)[1:] for script in others for example in examples_of(script)]
    if extra == "tokenizer":  # a checkpoint is exported first, which takes torch
        examples = [words for words in examples if not {"--checkpoints", "--all-branches"} & set(words)]
    examples = [as_foundry(*words) for words in examples if "submit" not in words[0] or "--dry-run" in words]
    assert jobs or examples
    programs = install(*[TORCH] * (extra not in WITHOUT_TORCH), f"{wheel}[{extra}]" if extra else wheel)
    with stocked_hub(workshop, tmp_path / "hub") as hub:
        os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path / "hub"), HF_HUB_DISABLE_XET="1")
        os.environ["LLM_FOUNDRY_ACCOUNT"] = "ours"
        folder = copytree(workshop, tmp_path / "work", symlinks=True)
        rmtree(folder / "raw")  # which an example writes
        log = in_turn(programs, [*jobs.values(), *examples], folder)
    for check in jobs:
        check(log)
    print(extra, len(jobs) + len(others), "scripts")


@pytest.mark.full
def test_the_multilingual_extra_passes_the_tests_of_all_word_splitters(wheel, install):
    programs = install(TORCH, f"{wheel}[multilingual]", "psutil", "pytest", "pytest-timeout", "pytest-xdist")
    printed = succeed(programs / "python", "-m", "pytest", "tests/test_splitters.py", cwd=ROOT)
    assert " passed" in printed and "splitter_helpers" not in printed


@pytest.mark.full
def test_the_s3_extra_alone_reads_a_bucket(wheel, install, tmp_path):
    programs = install(f"{wheel}[s3]")
    with s3_server() as (variables, files):
        os.environ.update(variables)
        files.pipe("bucket/a.jsonl", jsonl(documents(60)))
        in_turn(programs, [as_foundry(BPE, *words_of(input="s3://bucket", output="tok", vocab_size=400))], tmp_path)
    assert manifest(tmp_path / "tok")["counts"]["read"] == 60


@pytest.mark.full
@pytest.mark.skipif(bool(why_no_namespaces()), reason=str(why_no_namespaces()))
def test_the_ray_extra_alone_runs_a_stage(wheel, install, tmp_path):
    inputs = [write(tmp_path / f"{name}.jsonl", documents(3, name)) for name in "ab"]
    words = as_foundry(QUALITY, *words_of(input=inputs, output="out", language="en", executor="ray", workers=2))
    succeed(*WITHOUT_NETWORK, install(f"{wheel}[ray]") / "foundry", *words, cwd=tmp_path)
    assert manifest(tmp_path / "out")["counts"]["written"] == 6


@pytest.mark.full
@pytest.mark.parametrize("extra", ["fp8", "tracking"])
def test_an_extra_of_the_trainer_alone_takes_effect(extra, wheel, install, prepared, tmp_path):
    tracking = {"report_to": ["wandb", "trackio"], "offline": True, "carbon_country": "DEU"}
    asked = {"fp8": "rowwise", **FP8} if extra == "fp8" else {"sections": {"tracking": tracking}}
    words = words_of(**run_flags(prepared, tmp_path, max_steps=2, warmup_steps=1, **asked))
    log = in_turn(install(TORCH, f"{wheel}[{extra}]"), [as_foundry(TRAIN, *words)], tmp_path)
    assert metrics(tmp_path, "step") == [1, 2]
    if extra == "fp8":
        assert "14 layers with" in log
    else:
        assert all((tmp_path / "checkpoints/tracking" / name).is_dir() for name in tracking["report_to"])
        assert manifest(tmp_path / "model")["energy_kwh"] > 0 and "WARNING " not in log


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


# Each site's Python, and its nodes as uv names them. glibc is 2.34 on Rocky Linux 9.
SITES = {
    "marvin": ("3.12", "x86_64-manylinux_2_34"),
    "bender": ("3.12", "x86_64-manylinux_2_28"),
    "baf": ("3.12", "x86_64-manylinux_2_34"),
    "jupiter": ("3.13", "aarch64-manylinux_2_34"),
}
COMPILED = ("flash-attn==", "causal-conv1d==")  # their metadata needs nvcc
PURE_PYTHON = [
    "llm-foundry",
    "langdetect",
    "jieba",
    "rouge-score",
    "sqlitedict",
    "word2number",
    "antlr4-python3-runtime",
]


def builder_constant(name):
    script = 'source tools/shell/build_venv.sh; echo "${!1}"'
    return succeed("bash", "-c", script, "bash", name, cwd=ROOT).strip()


def list_kernels(site):
    profile = ClusterProfile.load(site)
    assert all("==" in package for package in profile["kernels"].split())
    return [each for each in f"{profile['kernels']} {profile['kernel_pins']}".split() if not each.startswith(COMPILED)]


@pytest.mark.full
@pytest.mark.parametrize("with_vllm", [False, True], ids=["usual", "vllm"])
@pytest.mark.parametrize("site", SITES)
def test_each_sites_set_resolves_to_wheels_for_its_python_and_its_nodes(site, with_vllm, source, install, tmp_path):
    python, platform = SITES[site]
    profile = ClusterProfile.load(site)
    assert re.search(rf"Python/{python}\.|py{python.replace('.', '')}", profile["modules"] or profile["amd_modules"])
    if with_vllm:
        wanted = [f"-e {source}[trl,evals,tracking]", builder_constant("VLLM_PACKAGE")]
    else:
        torch = f"torch=={builder_constant('FOUNDRY_TORCH_VERSION')}"
        wanted = [f"-e {source}[{builder_constant('BUILD_EXTRAS')}]", torch, *list_kernels(site)]
    built = [*PURE_PYTHON, *["llguidance"] * (site == "bender")]  # as docs/bender.md says
    options = ["--python-version", python, "--python-platform", platform, "--no-python-downloads"]
    options += ["--only-binary", ":all:", "--no-binary", ",".join(built)]
    listed = write(tmp_path / "wanted.txt", "\n".join(wanted).encode())
    resolved = succeed(install("uv") / "uv", "pip", "compile", listed, *options, cwd=tmp_path)
    assert f"torch=={builder_constant('VLLM_TORCH_VERSION' if with_vllm else 'FOUNDRY_TORCH_VERSION')}\n" in resolved


@pytest.mark.full
@pytest.mark.parametrize("site", ["marvin", "baf", "jupiter"])  # Bender's only kernel is compiled
def test_each_sites_kernels_in_python_import_together(site, install, tmp_path):
    """With this machine's Python and architecture, and the Triton that torch's CUDA build brings."""
    kernels = list_kernels(site)
    programs = install(TORCH, "numpy", "triton==3.7.1", *kernels)
    modules = {
        "flash-attn-4": "flash_attn.cute",
        "flash-linear": "fla.ops.gated_delta_rule",
        "torchao": "torchao.float8",
    }
    wanted = [module for name, module in modules.items() if any(each.startswith(name) for each in kernels)]
    assert wanted
    succeed(programs / "python", "-c", f"import {', '.join(wanted)}", cwd=tmp_path)


if __name__ == "__main__":
    main(__file__)
