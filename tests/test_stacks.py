""".modules.sh with real Lmod over made-up module trees, the settings behind it, and the environment builders."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.utils.errors import UserError

from helpers import ROOT, main, words_of, write
from training_helpers import metrics, run_flags

LMOD = Path("/usr/share/lmod/lmod/init/bash")
needs_lmod = pytest.mark.skipif(not LMOD.exists(), reason="Lmod is missing: run tests/install_schedulers.sh")
PYTHON = "Python/3.12.3-GCCcore-13.3.0"
REPORT = 'printf "%s\\n" "loaded=${LOADEDMODULES-}" "tree=${FROM_TREE-}" "path=${MODULEPATH-}" "venv=${VIRTUAL_ENV-}"'


def bash(code, *words, host="somewhere", vendor="GenuineIntel", folder, **variables):
    """Run code in a strict shell with no variables but these, on a host of that name and with those CPUs."""
    write(folder / "bin/lscpu", f"#!/bin/sh\necho Vendor ID: {vendor}\n".encode()).chmod(0o755)
    write(folder / "bin/hostname", f"#!/bin/sh\necho {host}\n".encode()).chmod(0o755)
    own = {"PATH": f"{folder}/bin:/usr/bin:/bin", "HOME": folder, "LLM_FOUNDRY_PERSONAL": folder / "personal.conf"}
    environment = {name: str(value) for name, value in (own | variables).items()}
    words = ["bash", "-c", f"set -euo pipefail\n{code}", "bash", *map(str, words)]
    return subprocess.run(words, env=environment, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def trees(tmp_path):
    """Settings for an AMD and an Intel tree, whose modules say which they came from."""
    for stack in ("amd", "intel"):
        for name in (PYTHON, "CUDA/12.6.0", "CUDA/12.4.0", "Other/1"):
            write(tmp_path / stack / f"{name}.lua", f'setenv("FROM_TREE", "{stack}")\n'.encode())
    return {f"LLM_FOUNDRY_{stack.upper()}_MODULE_TREE": tmp_path / stack for stack in ("amd", "intel")}


def sourced(folder, **variables):
    """Source .modules.sh twice after loading another module, and return what the shell has then."""
    code = f"""
        set +u; source {LMOD}; module use "$HOME/intel"; module load Other/1; set -u
        source .modules.sh
        first=$PATH
        source .modules.sh
        [[ $PATH == "$first" && $- == *e*u* && ${{LLM_FOUNDRY_STACK-}} == "$1" ]]
        {REPORT}
    """
    result = bash(code, variables.get("LLM_FOUNDRY_STACK", ""), folder=folder, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return dict(re.findall(r"^(\w+)[=:] *(.*)", result.stdout, re.MULTILINE))


STACK_TABLE = [
    ({"SLURM_JOB_PARTITION": "sgpu_long"}, "marvin", "amd", "/opt/software/easybuild-AMD", "CUDA/12.6.0"),
    ({"SLURM_JOB_PARTITION": "MLGPU_a40"}, "marvin", "amd", "/opt/software/easybuild-AMD", "CUDA/12.6.0"),
    (
        {"SLURM_JOB_PARTITION": "lm_short", "SLURM_CLUSTER_NAME": "Marvin"},
        "marvin",
        "intel",
        "/opt/software/easybuild-INTEL",
        None,
    ),
    ({"host": "login01.marvin.hpc.example"}, "marvin", "intel", "/opt/software/easybuild-INTEL", None),
    (
        {"host": "login03.marvin.hpc.example", "vendor": "AuthenticAMD"},
        "marvin",
        "amd",
        "/opt/software/easybuild-AMD",
        "CUDA/12.6.0",
    ),
    ({"host": "marvin", "LLM_FOUNDRY_STACK": "amd"}, "marvin", "amd", "/opt/software/easybuild-AMD", "CUDA/12.6.0"),
    (
        {"SLURM_JOB_PARTITION": "sgpu_short", "LLM_FOUNDRY_STACK": "intel"},
        "marvin",
        "intel",
        "/opt/software/easybuild-INTEL",
        None,
    ),
    (
        {"SLURM_JOB_PARTITION": "A100short", "SLURM_CLUSTER_NAME": "marvin"},
        "bender",
        "amd",
        "/software/easybuild-AMD_A100",
        "CUDA/12.4.0",
    ),
    ({"SLURM_JOB_PARTITION": "A40medium"}, "bender", "intel", "/software/easybuild-INTEL_A40", "CUDA/12.4.0"),
    ({"host": "BENDER.example"}, "bender", "intel", "/software/easybuild-INTEL_A40", "CUDA/12.4.0"),
]


@needs_lmod
@pytest.mark.parametrize(("where", "cluster", "stack", "tree", "cuda"), STACK_TABLE)
def test_each_row_of_the_stack_table(where, cluster, stack, tree, cuda, trees, tmp_path):
    shell = sourced(tmp_path, **where, **trees)
    assert (shell["cluster"].split()[0], shell["stack"].split()[0], shell["tree"]) == (cluster, stack, stack)
    assert shell["loaded"].split(":") == [PYTHON, *filter(None, [cuda])]
    assert shell["path"].startswith(f"{tmp_path / stack}:")
    assert all(map(os.path.isdir, shell["path"].split(":")))
    # Without the made-up trees, this is a site that only looks like ours. Its modules must stay.
    elsewhere = sourced(tmp_path, **where)
    assert f"from {tree}/modules/all (not loaded" in elsewhere["modules"]
    assert elsewhere["loaded"] == "Other/1"


@needs_lmod
def test_jupiter_loads_modules_that_its_stage_brings_into_view(tmp_path, trees):
    write(tmp_path / "intel/Stages/2026.lua", f'prepend_path("MODULEPATH", "{tmp_path}/stage")'.encode())
    names = ["GCCcore/.14.3.0", "Python/3.13.5", "CUDA/13", "CMake/4", "Ninja/1"]
    for name in names:
        write(tmp_path / f"stage/{name}.lua", b"")
    assert sourced(tmp_path, host="jpbl-s01-01")["loaded"].split(":") == ["Stages/2026", *names]


@needs_lmod
def test_each_stack_gets_its_own_environment_and_never_the_other_one(tmp_path, trees):
    for stack in ("amd", "intel"):
        write(tmp_path / f"env-{stack}/.foundry-stack", f"marvin-{stack}\n".encode())
        write(tmp_path / f"env-{stack}/bin/python", b"").chmod(0o755)
    on_gpus = trees | {"SLURM_JOB_PARTITION": "sgpu_short", "VIRTUAL_ENV": tmp_path / "env-intel"}
    assert sourced(tmp_path, **on_gpus, LLM_FOUNDRY_VENV=tmp_path / "env-{stack}")["venv"] == f"{tmp_path}/env-amd"
    job = bash("bash shared/shell/job.sh task tools/doctor.py", folder=tmp_path, **on_gpus)
    assert job.returncode == 2
    assert "was built for marvin-intel, and these nodes need one for marvin-amd" in job.stderr


@needs_lmod
def test_a_module_that_is_gone_is_an_error(tmp_path, trees):
    shutil.rmtree(tmp_path / "amd/CUDA")
    result = bash("source .modules.sh", folder=tmp_path, SLURM_JOB_PARTITION="sgpu_short", **trees)
    assert result.returncode == 2
    assert "CUDA/12.6.0 did not load" in result.stderr


@pytest.mark.parametrize(
    ("variables", "code", "text"),
    [
        ({}, 0, "warning: The cluster is unknown"),
        ({"SLURM_CLUSTER_NAME": "other", "host": "marvin"}, 0, "stack:   intel"),
        ({"host": "baf-login"}, 0, "miniforge/24.7.1-0-py312 (not loaded: there is no module system)"),
        ({"SLURM_JOB_PARTITION": "A100-40GB", "LLM_FOUNDRY_CLUSTER": "enroot"}, 0, "cluster: enroot"),
        ({"SLURM_JOB_PARTITION": "gpu", "SLURM_CLUSTER_NAME": "jupiter"}, 0, "cluster: jupiter"),
        ({"SLURM_JOB_PARTITION": "gpu", "SLURM_CLUSTER_NAME": "other"}, 0, "cluster: generic"),
        ({"SLURM_JOB_PARTITION": "A100-40GB", "SLURM_CLUSTER_NAME": "other"}, 0, "cluster: generic"),
        ({"LLM_FOUNDRY_STACK": "amd"}, 2, "No amd stack is known here"),
        ({"host": "marvin", "LLM_FOUNDRY_STACK": "arm"}, 2, "is amd or intel, not 'arm'"),
        ({"LLM_FOUNDRY_CLUSTER": "marvn"}, 2, "Choose from: baf bender"),
    ],
)
def test_without_a_module_system(variables, code, text, tmp_path):
    result = bash("source .modules.sh\nsource .modules.sh", folder=tmp_path, **variables)
    assert result.returncode == code
    assert text in result.stdout + result.stderr


@pytest.fixture
def personal(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_FOUNDRY_PERSONAL", str(tmp_path / "personal.conf"))
    return lambda content: write(tmp_path / "personal.conf", content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_are_text_in_layers_however_the_file_was_saved(personal, monkeypatch, tmp_path, encoding):
    lines = ["# mine", "", f'Account = "a # $(touch {tmp_path}/ran)"', " qos=low # cheap", "save-minutes = 3"]
    personal("\r\n".join([*lines, "workspace = ~/$WHO/$UNSET"]).encode(encoding))
    monkeypatch.setenv("WHO", "me & you")
    monkeypatch.setenv("LLM_FOUNDRY_SAVE_MINUTES", "4")
    site = ClusterProfile.load("Marvin")
    assert (site["account"], site["qos"], site["save_minutes"]) == (f"a # $(touch {tmp_path}/ran)", "low", "4")
    assert (site["workspace"], site["needs_account"]) == (f"{Path.home()}/me & you/$UNSET", "yes")
    assert not (tmp_path / "ran").exists()


def test_a_comment_in_windows_1252_hides_no_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    site = ClusterProfile.load(
        str(write(tmp_path / "My [1].CONF", b"# Jos\xe9\naccount = 007\nqos =\xc2\xa0s\xc3\xb3\n"))
    )
    assert (site["account"], site["qos"], site["name"]) == ("007", "só", "My [1]")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\nacount = a", "line 2: unknown setting 'acount'"),
        (b"account: a", "line 1: write 'key = value'"),
        ("account = a".encode("utf-16")[:-1], "in UTF-8"),
        (b"account = a\rqos = b\r", "one to a line"),
        (b"# mine\raccount = a\r", "one to a line"),
        (b"# Jos\xe9\nworkspace = /jos\xe9\nqos = a", "line 2: this is not UTF-8"),
        (b"offline = maybe", "offline is yes or no"),
        (b"max_requeues = a[$(id)]", "is a whole number"),
    ],
)
def test_a_bad_personal_file_is_named_with_its_fault(personal, content, message):
    personal(content)
    with pytest.raises(UserError, match=re.escape(message)):
        ClusterProfile.load("generic")


HYBRID = ["flash-linear-attention==0.6.2", "causal-conv1d==1.7.0"]
BUILDERS = {
    "distributed/slurm/create_venv_marvin.sh": ("cu126", ["flash-attn==2.8.3", *HYBRID]),
    "distributed/slurm/create_venv_bender.sh": ("cu126", ["flash-attn==2.8.3"]),
    "docs/jupiter/jupiter_installation_2026.sh": (
        "cu130",
        ["flash-attn-4[cu13]==4.0.0b43", *HYBRID, "torchao==0.18.0"],
    ),
    "docs/baf/create_venv.sh": ("cu126", ["flash-attn-4==4.0.0b43", *HYBRID, "torchao==0.18.0"]),
}


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_builder_installs_torch_then_the_project_then_its_kernels(builder, cluster, tmp_path):
    variables = {"LLM_FOUNDRY_ROOT": str(ROOT), "BUDDY": str(tmp_path), "LLM_FOUNDRY_VENV": str(tmp_path / "venv")}
    variables |= {"LLM_FOUNDRY_WORKSPACE": str(tmp_path / "workspace"), "HOME": str(tmp_path / "home")}
    if "slurm" in builder:
        printed = cluster.succeed(builder, "--dry-run", env=variables)
    else:
        printed = cluster.run("bash", builder, "--dry-run", env=variables).stderr
    build, kernels = BUILDERS[builder]
    assert printed.index(f"LLM_FOUNDRY_TORCH={build}") < printed.index("+ install_torch") < printed.index("--editable")
    held = re.findall(r"pip install --constraint \S+ (--no-build-isolation )?(\S+)", printed.split("--editable")[1])
    assert [name for _, name in held] == kernels
    assert {name for option, name in held if option} == {"flash-attn==2.8.3", HYBRID[1]}.intersection(kernels)
    held_before = printed.partition("+ hold_versions ")[2].splitlines()[0].split()
    assert {name.replace("[cu13]", "") for name in kernels} <= set(held_before)
    assert ("nvidia-cutlass-dsl==4.9.0" in held_before) == kernels[0].startswith("flash-attn-4")
    assert "doctor.py" in printed
    assert not (tmp_path / "venv").exists()


@pytest.mark.full
def test_baf_builds_an_archive_and_a_job_trains_from_it(prepared, tmp_path):
    variables = os.environ | {"LLM_FOUNDRY_ROOT": str(ROOT), "BUDDY": str(tmp_path), "LLM_FOUNDRY_TORCH": "cpu"}
    variables |= {"LLM_FOUNDRY_SCRATCH": str(tmp_path / "jwd"), "PYTHON": sys._base_executable}

    def condor(script, *words):
        return subprocess.run(
            ["bash", ROOT / "docs/baf" / script, *words], env=variables, capture_output=True, text=True
        )

    built = condor("create_venv.sh", "--extras", "distributed")
    assert built.returncode == 0, built.stderr
    assert "--overwrite" in condor("create_venv.sh").stderr
    shutil.rmtree(tmp_path / "jwd")
    code = condor("job.sh", "7", "ranks", "distributed/train.py", *words_of(**run_flags(prepared, tmp_path))).returncode
    log = (tmp_path / "logs/7.log").read_text()
    assert code == 0, log
    assert f"python:  {tmp_path}/jwd/venv/bin/python" in log
    assert len(metrics(tmp_path)) == 20
    shutil.copy(tmp_path / "llm-foundry-venv.tar.gz", tmp_path / "llm-foundry-venv-vllm.tar.gz")
    for job, script, unpacked in (("8", "tools/status.py", False), ("9", "alignment/grpo.py", True)):
        assert condor("job.sh", job, "task", script, "--help").returncode == 0
        assert (tmp_path / "jwd/venv-vllm").exists() == unpacked
    assert f"{tmp_path}/jwd/venv-vllm/bin/python (for vLLM)" in (tmp_path / "logs/9.log").read_text()


def test_a_builder_never_clears_a_folder_that_is_no_environment(tmp_path):
    write(tmp_path / "thesis/draft.txt", b"years of work")
    result = bash("bash tools/shell/build_venv.sh generic", folder=tmp_path, LLM_FOUNDRY_VENV=tmp_path / "thesis")
    assert result.returncode == 2
    assert "is in the way" in result.stderr


@pytest.mark.parametrize(
    ("where", "command"),
    [
        ({"host": "marvin"}, "sbatch --partition=sgpu_short --account=ACCOUNT "),
        ({"SLURM_JOB_PARTITION": "A100medium", "SLURM_JOB_GPUS": 0}, "sbatch --partition=A100medium "),
        ({"host": "jpbl-1"}, "bash "),
    ],
)
def test_the_advice_for_a_missing_vllm_builds_it_for_the_gpu_nodes_stack(where, command, tmp_path):
    code = "from llm_foundry.shared.models.vllm_env import make_missing_vllm_error as error; print(error(''))"
    code = f"import runpy; runpy.run_path('shared/checkout.py'); {code}"
    assert (
        f"`{command}alignment/slurm/create_venv.sh`"
        in bash('"$1" -c "$2"', sys.executable, code, folder=tmp_path, **where).stdout
    )


def test_vllm_is_not_built_for_a_stack_without_gpus(tmp_path):
    build = "bash alignment/slurm/create_venv.sh --dry-run"
    given = {"folder": tmp_path, "host": "marvin", "PYTHON": sys.executable, "LLM_FOUNDRY_ACCOUNT": "ours"}
    assert "GPU job: sbatch --partition=sgpu_short --account=ours " in bash(build, **given).stderr
    assert "--clear " + str(ROOT / ".venv-marvin-amd-vllm") in bash(build, **given, vendor="AuthenticAMD").stderr


def test_nothing_large_goes_into_a_small_home(tmp_path):
    home, build = tmp_path / "home", "bash tools/shell/build_venv.sh jupiter --dry-run"
    given = {"folder": home, "PYTHON": sys.executable, "LLM_FOUNDRY_VENV": tmp_path / "venv"}
    assert "would fill your home folder" in bash(build, **given | {"LLM_FOUNDRY_VENV": home / "venv"}).stderr
    assert "Set 'workspace'" in bash(build, **given).stderr
    given |= {"LLM_FOUNDRY_WORKSPACE": tmp_path / "scratch", "UV_CACHE_DIR": "/mine"}
    assert bash(build, **given).returncode == 0
    found = bash(
        'source .modules.sh >/dev/null; "$PYTHON" -m pip cache dir; echo "$UV_CACHE_DIR $VLLM_CACHE_ROOT"', **given
    )
    assert found.stdout.split() == [f"{tmp_path}/scratch/cache/pip", "/mine", f"{tmp_path}/scratch/cache/vllm"]


@pytest.mark.parametrize(
    ("pythons", "expected"),
    [
        ({"python3": "echo 3.15", "python3.13": "echo 3.13"}, "python3.13"),
        ({"python3": "echo 3.12", "python3.13": "echo 3.13"}, "python3"),
        ({"python3": "echo 3.14", "python": "echo 2.7"}, "(found python3: 3.14 python: 2.7)"),
        ({"python3": "kill -ILL $$", "python3.13": "echo 3.13"}, "another kind of CPU"),
    ],
)
def test_the_python_is_one_for_which_every_wheel_exists(pythons, expected, tmp_path):
    for name, code in pythons.items():
        write(tmp_path / "pythons" / name, f"#!/bin/sh\n{code}\n".encode()).chmod(0o755)
    found = bash("ulimit -c 0; source tools/shell/venv.sh; PATH=$HOME/pythons; find_python", folder=tmp_path)
    assert found.stdout.strip() == expected if found.returncode == 0 else expected in found.stderr


def test_kernels_are_compiled_for_one_architecture(tmp_path):
    write(tmp_path / "bin/nvcc", b'#!/bin/sh\necho "$@"\n').chmod(0o755)
    old, new = "arch=compute_80,code=sm_80", "arch=compute_90,code=sm_90"
    words = ["-c", "-gencode", old, "-gencode", new, f"-gencode={old}", "a.cu"]
    result = bash(
        'tools/shell/nvcc_for_one_architecture.sh "$@"', *words, folder=tmp_path, LLM_FOUNDRY_CUDA_ARCHITECTURE=90
    )
    assert result.stdout == f"-c -gencode {new} a.cu\n"


def test_a_workspace_is_allocated_prepared_and_recorded(tmp_path, personal):
    allocator = '#!/bin/sh\necho "$@" >&2\nmkdir -p "$HOME/me-first" && echo "$HOME/me-first"\n'
    write(tmp_path / "bin/ws_allocate", allocator.encode()).chmod(0o755)
    personal(b"mail = me@example.org")
    create = 'bash tools/slurm/marvin_create_workspace.sh "$@"'
    result = bash(create, "first", "--group", "ours", "--days", 30, folder=tmp_path)
    assert "-F scratch -G ours -m me@example.org -r 7 -d 30 -n first" in result.stderr
    assert (ClusterProfile.load("marvin")["workspace"], ClusterProfile.load("marvin")["mail"]) == (
        f"{tmp_path}/me-first",
        "me@example.org",
    )
    assert (tmp_path / "me-first/cache").is_dir()
    assert "from 1 to 90" in bash(create, "first", "--days", 91, folder=tmp_path).stderr


if __name__ == "__main__":
    main(__file__)
