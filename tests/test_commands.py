"""What every script shares: how it is called, its config file, and its messages."""

import ast
import io
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llm_foundry.shared import cli, dispatcher
from llm_foundry.shared.dispatcher import DOMAINS, find_scripts
from llm_foundry.shared.utils import progress
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.languages import parse_language
from llm_foundry.shared.utils.logs import log_to_console
from llm_foundry.tools.pipeline.scripts import Script

from helpers import PACK, QUALITY, ROOT, call, documents, main, manifest, refused, run, write

SCRIPTS = sorted(find_scripts().values())
HEAVY = {"torch", "transformers", "datatrove", "numpy", "pyarrow", "tokenizers", "fsspec", "rich", "yaml"}
FOUNDRY = Path(sys.executable).with_name("foundry")


def shell(*words, **options):
    return subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_help_shows_an_example_and_imports_nothing_heavy(script, tmp_path):
    result = shell(sys.executable, "-X", "importtime", script, "--help", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"python {script.relative_to(ROOT)}" in result.stdout or "bash tools/" in result.stdout
    assert not HEAVY & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_foundry_lists_scripts_and_shares_their_parsers():
    assert "data filters quality" in shell(FOUNDRY).stdout
    assert "  quickstart" in shell(FOUNDRY, "--help").stdout
    by_path = shell(sys.executable, ROOT / "data/tokenization/pack.py", "--help").stdout
    assert shell(FOUNDRY, "data", "tokenization", "pack", "--help").stdout == by_path
    misspelt = shell(FOUNDRY, "data", "filter", "quality")
    assert misspelt.returncode == 2
    assert "Did you mean 'data filters quality'" in misspelt.stderr


def test_foundry_lists_each_script_under_one_task_with_a_whole_sentence(capsys):
    dispatcher.main([])
    lines = capsys.readouterr().out.splitlines()
    listed = [line.split("  ")[1] for line in lines if line.startswith("  ")]
    assert "Other" not in lines and [line for line in lines if line.startswith("  ") and line[-1] != "."] == []
    named = [name for names in dispatcher.COMMANDS_BY_TASK.values() for name in names.split(", ")]
    assert listed == named and lines.index("Get text") < lines.index("Train") < lines.index("Publish")


def test_a_script_that_takes_a_hub_name_can_download_it_and_one_with_an_output_has_a_dry_run():
    scripts = [Script(path.relative_to(ROOT).as_posix()) for path in SCRIPTS if path.parent.name != "benchmarks"]
    flags = {each.name: set(each.parser().flag_names()) for each in scripts if each.main.build_parser}

    def lacking(flag, *others):
        return {name for name, own in flags.items() if own & set(others) and flag not in own}

    # plan.py is a calculator for login nodes, and the other two name models that are stages.
    calculator = "distributed/plan.py"
    hub_names = ("model", "models", "tokenizer", "tokenizers")
    assert lacking("download-only", *hub_names) == {
        calculator,
        "tools/report.py",
        "tools/mixture.py",
    }
    assert lacking("dry-run", "output") == {calculator, "distributed/convert_config.py", "tools/quickstart.py"}


def test_a_script_run_by_path_uses_its_own_checkout_also_in_workers(tmp_path):
    copy = tmp_path / "other checkout"
    for domain in ("shared", "data"):
        shutil.copytree(ROOT / domain, copy / domain)
    cleaning = copy / "data/filters/fineweb/stage.py"
    cleaning.write_text(cleaning.read_text() + "\n\ndef find_rejection(text, rules):\n    return ['by_the_copy']\n")
    inputs = [write(tmp_path / f"{name}.jsonl", documents(1, name)) for name in "ab"]
    flags = ["--input", *inputs, "--output", tmp_path / "out", "--language", "en", "--workers", 2]
    result = shell(sys.executable, copy / "data/filters/quality.py", *flags)
    assert result.returncode == 0, result.stderr
    assert manifest(tmp_path / "out")["counts"]["rejected"] == {"by_the_copy": 2}


def test_choosing_the_same_checkout_again_keeps_what_is_imported():
    runpy.run_path(str(ROOT / "shared/checkout.py"))
    assert sys.modules["llm_foundry"].shared.utils.progress is progress


def test_no_file_beside_a_script_hides_a_module():
    from importlib.metadata import packages_distributions

    taken = set(sys.stdlib_module_names) | set(packages_distributions()) | {"evaluate"}
    for folder in {script.parent for script in SCRIPTS} | {ROOT / "tools/benchmarks"}:
        beside = {path.stem for path in folder.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}
        assert not beside & taken - {"__init__"}, folder


def test_scripts_do_not_import_scripts():
    modules = {".".join(("llm_foundry", *path.relative_to(ROOT).with_suffix("").parts)) for path in SCRIPTS}
    for path in (path for domain in {*DOMAINS, "shared"} - {"tools"} for path in (ROOT / domain).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not modules & {node.module, *(f"{node.module}.{name.name}" for name in node.names)}, path


def test_a_missing_extra_names_the_line_that_installs_it(tmp_path):
    write(tmp_path / "sitecustomize.py", b"import sys\nsys.modules['numpy'] = None\n")
    flags = ["--input", "a", "--output", "b", "--seq-len", 8]
    result = shell(sys.executable, ROOT / f"{PACK}.py", *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 2
    assert f"pip install -e '{ROOT}[data]'" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_flag_that_needs_torch_names_the_extra_that_has_it(capsys):
    @cli.script(extra="tokenizer")
    def uploading(argv):
        raise ModuleNotFoundError(name="torch")

    with pytest.raises(SystemExit):
        uploading([])
    assert "[tokenizer,distributed]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.toml", 'input = "{}"\nseq-len = 16\nstrategy = "concat"\n'),
        ("c.yaml", "input:\n  - {}\nseq_len: 16\nstrategy: concat\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_supplies_flags_and_flags_win(prepared, tmp_path, name, content, encoding):
    text = content.format(prepared / "tokens").replace("\n", "\r\n")
    run(PACK, config=write(tmp_path / name, text.encode(encoding)), output=tmp_path / "out", seq_len=24)
    assert manifest(tmp_path / "out")["settings"] == {"seq_len": 24, "strategy": "concat"}


def test_yaml_keeps_norwegian_and_reads_exponents(tmp_path):
    from llm_foundry.shared.utils.config import read_config

    config = write(tmp_path / "c.yml", b"language: no\nrate: 1e-3\nid: 007\non: true\n")
    assert read_config(config) == {"language": "no", "rate": 0.001, "id": "007", "on": True}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.toml", b'langauge = "en"', "unknown key 'langauge'. Did you mean 'language'?"),
        ("c.toml", b"tasks = 0", "tasks: '0' is not a whole number of 1 or more"),
        ("c.toml", b'keep_rejected = "sampel"', "Did you mean 'sample'?"),
        ("c.toml", b'overwrite = "maybe"', "must be true or false"),
        ("c.toml", b"tasks = \n", "line 1"),
        ("c.yaml", b"tasks: 1\ntasks: 2\n", "line 2 repeats the key 'tasks'"),
        ("c.yaml", b"- 1\n", "must hold keys"),
        ("c.yaml", "text_key: текст".encode()[:-1], "line 1: this is not UTF-8"),
        ("c.ini", b"", "ends in .toml"),
    ],
)
def test_a_bad_config_file_is_named_with_its_fault(tmp_path, name, content, message):
    error = refused(QUALITY, config=write(tmp_path / name, content), input="x", output="y", language="en")
    assert message in error
    assert name in error


def test_wrong_flags_get_one_message():
    assert "Did you mean '--seq-len'?" in refused(PACK, input="x", output="y", seqlen=8)
    assert "Required: --output, --seq-len" in refused(PACK, input="x")
    assert "mounted file system" in refused(PACK, input="x", output="s3://bucket/y", seq_len=8)


@pytest.mark.parametrize(
    ("spellings", "code"),
    [
        ("pt por por_Latn POR_latn pt-BR pt_Latn", "por_Latn"),
        ("zh cmn", "cmn_Hani"),
        ("sr-Latn", "srp_Latn"),
        ("no nb no-NO", "nob_Latn"),
        ("tl fil", "fil_Latn"),
    ],
)
def test_language_spellings(spellings, code):
    assert {parse_language(spelling) for spelling in spellings.split()} == {code}


@pytest.mark.parametrize("name", ["klingon", "xx", "por_Cyrl", ""])
def test_unknown_languages_are_refused(name):
    with pytest.raises(UserError, match=f"Unknown language '{name}'"):
        parse_language(name)


def test_dry_run_prints_the_settings_and_writes_nothing(prepared, tmp_path):
    plan = json.loads(run(PACK, input=prepared / "tokens", output=tmp_path / "out", seq_len=8, dry_run=True))
    assert (plan["settings"]["seq_len"], plan["action"]) == (8, "run")
    assert not (tmp_path / "out").exists()


def test_secrets_reach_no_message(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy_secret")
    _, printed = call(QUALITY, input="nosuch://me:password@host/hf_dummy_secret", output="y", language="en")
    assert "nosuch://***@host/***" in printed
    assert "password" not in printed


def test_progress_is_plain_lines_in_a_log_and_a_bar_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    log_to_console()
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setenv("TERM", "xterm")
    for stream in (log_file := io.StringIO(), terminal := Terminal()):
        monkeypatch.setattr(sys, "stderr", stream)
        with progress.show_progress("sorting", 4) as report:
            report(1, "[a note]")
    assert "sorting: 25%, [a note]" in log_file.getvalue()
    assert "\x1b" not in log_file.getvalue()
    assert all(text in terminal.getvalue() for text in ("\x1b", "25%", "[a note]"))


if __name__ == "__main__":
    main(__file__)
