"""What users stored with the released commit: today's code opens it, calls it finished, and continues it.

The outputs come from tests/release/, or with --full from the released code itself.
"""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from llm_foundry.shared.dispatcher import find_scripts
from llm_foundry.tools.pipeline.scripts import Script

from helpers import ROOT, main, manifest, read_jsonl, records, snapshot
from release_helpers import (
    COMMANDS,
    FINGERPRINTS,
    KILLED,
    MINHASH,
    STOPPED,
    UNFINISHED,
    commands_in,
    fingerprints,
    make_outputs,
    manifest_path,
    script_of,
    unpack_outputs,
)

pytestmark = pytest.mark.xdist_group("upgrades")  # they share their outputs

# A default changed the result, so the same command is another job. CHANGELOG.md must name each one's script.
CHANGED = {
    "tok": "the split pattern is Qwen3.5's",
    "split": "a document's side depends on its content",
    "classifier": "likewise",
    "unique-of-unique": "the copies that its input has removed are counted",
    "graded-all": "rewards are corrected for chance",
}
# A default changed, but not for this input. A released output is still finished, and a new one records the default.
# CHANGELOG.md must name these scripts too.
NEW_DEFAULT = {"graded": "rewards are corrected for chance", "assessed": "likewise"}
NEW_DEFAULT |= dict.fromkeys(["clean", "corpus", "crawled"], "more is masked, and blank lines count as empty")
NEW_DEFAULT |= {"thresholds": "blank lines count as empty", "pages": "charsets and block lists are read as meant"}
NEW_DEFAULT |= dict.fromkeys(
    ["unique", "unique-first", "unique-against", "unique-appended", "uncontaminated"], "spellings are folded"
)
NEW_DEFAULT |= (NEW_SEEDS := dict.fromkeys(["generated", "revised", "traces"], "seeds have 31 bits"))
NEW_DEFAULT |= {"archives-by-language": "the same records are in the order of their archives"}
# A new output names its starting model in today's way. A released one is still finished.
NEW_MODEL_IDENTITY = {"continued", "sft", "sft-held-out", "dpo", "reward", "grpo", "scores"}
NEW_MODEL_IDENTITY |= {"merged", "transplanted", "reset", "resized"}
REMADE = {"ranking", "report"}  # reports, which replace themselves whenever they would read otherwise
ADDED_SINCE_RELEASE = {"data/cc/download_fineweb2.py"}  # scripts that the first release lacks, and so has no output of
ADDED_SINCE_RELEASE |= {"data/cc/robots.py", "data/filters/run_blocks.py"}
ADDED_SINCE_RELEASE |= {"tools/export_gguf.py", "tools/takedown.py", "tools/mixture.py"}
ADDED_SINCE_RELEASE |= {"data/filters/exact.py", "data/filters/passages.py"}
ADDED_SINCE_RELEASE |= {"evals/judge.py", "evals/select_tasks.py"}
ADDED_SINCE_RELEASE |= {"tokenizer/extend.py"}
ADDED_SINCE_RELEASE |= {"data/tokenization/import_tokens.py"}
ADDED_SINCE_RELEASE |= {"synthetic/replay.py"}
ADDED_SINCE_RELEASE |= {"alignment/distill.py", "tools/corpus_stats.py"}
ADDED_SINCE_RELEASE |= {"distributed/validate.py"}  # its --output
NO_FINGERPRINT = {"tools/download.py", "tools/upload.py", "tools/quickstart.py"}  # the last is tools/run.py
NO_FINGERPRINT |= {"distributed/convert_config.py", "tools/experiment.py"}
NO_FINGERPRINT |= {"distributed/plan.py"}
# The release left the sizes of earlier records as they were. The last test puts them right.
STALE_SIZES = {"unique-appended", "crawled"}
DATA_ENDINGS = (".gz", ".npy", ".ds", ".index", ".loss", ".metadata", ".bin")  # without the checksums and keys of today


class Released:
    def __init__(self, folder, commands):
        self.commands, self.pinned = commands, fingerprints(folder)
        self._fresh = set()

    def fresh(self, name):
        """Return what today's code makes of the same command, which reads released inputs."""
        if name not in self._fresh:
            self.commands.run(name, f"fresh-{name}")
            self._fresh.add(name)
        return Path(f"fresh-{name}")


@pytest.fixture(scope="module")
def untouched(tmp_path_factory, full):
    (make_outputs if full else unpack_outputs)(folder := tmp_path_factory.mktemp("untouched"))
    return folder


@pytest.fixture(scope="module")
def released(untouched, tmp_path_factory):
    """The working folder is a copy of the outputs, so each test also shows that they can move."""
    folder = shutil.copytree(untouched, tmp_path_factory.mktemp("released") / "moved")
    with commands_in(folder) as commands:
        yield Released(folder, commands)


def stored(name):
    return json.loads(manifest_path(Path(name)).read_bytes())


def files_of(name):
    """All of an output and its checkpoints, but for logs, locks, and a recipe's note of its last command."""
    found = {}
    for path in map(Path, (name, f".{name}.manifest.json", f"{name}-checkpoints")):
        found |= {f"{path}/{below}": content for below, content in snapshot(path).items()}
        found |= {str(path): path.read_bytes()} if path.is_file() else {}
    return {key: content for key, content in found.items() if not key.endswith((".log", "lock", ".recipe/run.json"))}


def data_of(output):
    """Records, tokens, indexes and signatures. Another zlib may compress the same records to other bytes."""
    found = {"": Path(output).read_bytes()} if Path(output).is_file() else {}
    for name in stored(output).get("files", ()):
        if name.startswith(("data/", "rejected/", "signatures/")) and name.endswith(DATA_ENDINGS):
            content = (manifest_path(Path(output)).parent / name).read_bytes()
            found[name] = gzip.decompress(content) if name.endswith(".gz") else content
            if name.startswith("rejected/"):  # the release noted only the reason
                found[name] = re.sub(rb',"measure":[^,]+,"limit":[^,}]+', b"", found[name])
    return found


def as_released(counts):
    """The release did not look for lines in another language."""
    return {key: count for key, count in counts.items() if key != "lines"}


def without_seeds(output):
    return {name: re.sub(rb'"seed": ?\d+', b"", content) for name, content in data_of(output).items()}


def test_the_table_has_every_script_with_an_output_and_every_kind(released):
    scripts = {path.relative_to(ROOT).as_posix() for words, path in find_scripts().items() if words[0] != "benchmarks"}
    with_outputs = {script for script in scripts if Script(script).takes("--overwrite")}
    assert set(map(script_of, COMMANDS)) == with_outputs - NO_FINGERPRINT - ADDED_SINCE_RELEASE
    (row,) = [
        line for line in (ROOT / "docs/outputs.md").read_text().splitlines() if "`format_version`, `kind`" in line
    ]
    kinds = {stored(name).get("kind") for name in [*COMMANDS, "split/train"]} - {None}  # export.py's file has none
    assert kinds | {"megatron", "statistics"} == set(row.split("|")[2].split("`")[1::2])


def test_the_pinned_fingerprints_are_those_of_the_archive_and_the_table(tmp_path):
    unpack_outputs(tmp_path)
    found = {name: {"command": COMMANDS[name], "fingerprint": value} for name, value in fingerprints(tmp_path).items()}
    assert json.loads(FINGERPRINTS.read_bytes())["outputs"] == found
    assert (tmp_path / "large.jsonl").stat().st_size > 4 << 20


def test_the_changelog_names_each_script_whose_default_changed():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [name for name in CHANGED | NEW_DEFAULT if Path(script_of(name)).name not in changelog] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_command_calls_a_released_output_finished(released, name):
    before = files_of(name)
    if name in REMADE:
        assert f"Finished {name}" in released.commands.call(name, last_only=True)[1]
        return
    code, printed = released.commands.call(name, last_only=True)
    if name in CHANGED:
        assert (code, "of another job" in printed) == (2, True), printed
    else:
        assert (code, "0 score(s) to compute" in printed or "finished" in printed) == (0, True), printed
        assert "Finished" not in printed
    assert files_of(name) == before


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "example"])
def test_a_new_output_from_released_inputs_has_the_pinned_fingerprint_and_the_same_content(released, name):
    """The example text depends on the installed libraries."""
    old, new = stored(name), stored(fresh := released.fresh(name))
    is_new = name in {*CHANGED, *NEW_DEFAULT, *NEW_MODEL_IDENTITY, *REMADE}
    assert (new["fingerprint"] != released.pinned[name]) == is_new
    if name in CHANGED:
        assert new["counts"]["read"] == old["counts"]["read"]
    elif name != "replies.json":  # sampled ones differ between processors
        assert as_released(new["counts"]) == old["counts"]
        if name in NEW_SEEDS:
            assert without_seeds(fresh) == without_seeds(name)
        elif name == "archives-by-language":
            ours, theirs = (sorted(b"".join(data_of(one).values()).split(b"WARC/1.0")) for one in (fresh, name))
            assert ours == theirs
        elif name not in {"annotated", "assessed", *STALE_SIZES}:  # so do a model's last digits
            assert data_of(fresh) == data_of(name)


@pytest.mark.parametrize("name", UNFINISHED)
def test_status_reads_a_released_unfinished_output(released, untouched, name):
    printed = released.commands.run_line(f"tools/status {untouched}/{name}-unfinished")
    assert re.search(r"-unfinished +(stopped|failed)", printed), printed
    assert ("tasks done" in printed) == (untouched / f"{name}-unfinished/.foundry/work/phase.json").exists()


def test_verify_and_the_report_open_all_released_outputs(released, untouched, tmp_path):
    assert "damaged" not in released.commands.run_line(f"tools/verify {untouched}")
    released.commands.run_line(f"tools/report --input {untouched} --output {tmp_path}")
    stages = {
        name for name in COMMANDS if Path(name, "manifest.json").exists() and script_of(name) != "tools/report.py"
    }
    assert stages <= set(re.findall(r">([\w-]+)<", (tmp_path / "report.html").read_text()))


@pytest.mark.parametrize("kind", ["records", "model"])
def test_later_stages_read_all_of_each_released_output(released, tmp_path, kind):
    names = [name for name in COMMANDS if stored(name).get("kind") == kind]
    for name in names:
        if kind == "records":
            released.commands.run_line(
                f"data/formatting/convert --input {name} --output {tmp_path / name} --parser add_uuid"
            )
            assert manifest(tmp_path / name)["counts"]["read"] == stored(name)["counts"]["written"], name
        elif name != "reward":  # which is no language model
            released.commands.run_line(
                f"tools/try_model --model {name} --prompt A --max-new-tokens 1 --output {tmp_path / name}"
            )
            assert len(json.loads((tmp_path / name).read_bytes())["replies"]) == 1
    assert len(names) > 10


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_keeps_its_work_and_ends_as_an_unbroken_one(released, name):
    unbroken, output, server = released.fresh(name), Path(f"{name}-unfinished"), released.commands.server
    done = [path for part in ("data", "signatures") for path in output.glob(f"{part}/*")]
    inodes, asked = {path: path.stat().st_ino for path in done}, len(server.requests)
    printed = released.commands.run(name, output)
    assert manifest(output)["counts"] == as_released(manifest(unbroken)["counts"])
    assert data_of(output) == data_of(name if name in NEW_SEEDS else unbroken)
    if name in KILLED:
        rewritten = [path.name for path in done if path.stat().st_ino != inodes[path]]
        assert (len(done) > 1, rewritten) == (True, ["00000.jsonl.gz"] * (name in STALE_SIZES))
    elif name == "generated":
        assert len(server.requests) - asked == manifest(output)["counts"]["read"] - STOPPED[name]
    else:
        assert "Continuing from" in printed
        weights, expected = (load_file(folder / "model.safetensors") for folder in (output, unbroken))
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)
        losses, expected = (
            [line["loss"] for line in read_jsonl(folder / "metrics.jsonl") if "loss" in line]
            for folder in (output, unbroken)
        )
        assert losses == pytest.approx(expected, abs=1e-4)
    assert "already finished" in released.commands.run(name, output)


@pytest.mark.parametrize("name", ["clean", "thresholds", "unique-first", "uncontaminated", "crawled"])
def test_a_released_output_says_that_it_has_the_old_rules_and_only_overwrite_replaces_it(released, tmp_path, name):
    output = shutil.copytree(name, tmp_path / name)
    assert "keeps the rules of the release that began it" in released.commands.run(name, output)
    assert manifest(output)["fingerprint"] == released.pinned[name]
    if name in ("clean", "crawled"):  # new text would be masked by the old rules
        for flag, message in {"--append": "--append cannot add to", "--no-mask-phones": "of another job"}.items():
            code, printed = released.commands.call_line(f"{COMMANDS[name]} --output {output} {flag}")
            assert (code, message in printed) == (2, True), printed
    released.commands.run_line(f"{COMMANDS[name]} --output {output} --overwrite")
    assert manifest(output)["fingerprint"] == stored(released.fresh(name))["fingerprint"]
    assert "keeps the rules" not in released.commands.run(name, output)


def test_a_released_tokenizer_is_that_of_the_other_split_pattern(released, tmp_path):
    line = f"{COMMANDS['tok']} --split-pattern keep-joiners --output"
    assert "already finished" in released.commands.run_line(f"{line} tok")
    released.commands.run_line(f"{line} {tmp_path}")
    assert (tmp_path / "tokenizer.json").read_bytes() == Path("tok/tokenizer.json").read_bytes()


def test_a_released_token_store_takes_an_append_and_its_index_stays_valid(released, tmp_path):
    for name in ("tokens", "split"):
        shutil.copytree(name, tmp_path / name)
    for line in (
        f"encode --input uncontaminated raw --tokenizer tok --output {tmp_path}/tokens --append",
        f"export --input {tmp_path}/split/train --output {tmp_path}/later.jsonl",
        f"export --input split/train --output {tmp_path}/before.jsonl",
    ):
        released.commands.run_line(f"data/tokenization/{line}")
    assert manifest(tmp_path / "tokens")["counts"]["tokens"] == sum(
        stored(name)["counts"]["tokens"] for name in ("tokens", "raw-tokens")
    )
    assert read_jsonl(tmp_path / "later.jsonl") == read_jsonl(tmp_path / "before.jsonl")


def test_stale_cluster_sizes_are_put_right_by_the_next_append_or_a_join(released, tmp_path):
    def minhash(words, output):
        released.commands.run_line(f"{MINHASH} {words} --output {output}")
        rows = records(Path(output))
        for row in rows:  # a released output names no sources, and a join names them after its inputs
            row["metadata"].pop("source", None)
        return rows

    two = minhash("--input raw/0.jsonl raw/1.jsonl", tmp_path / "two")
    assert records(Path("unique-appended")) != two == minhash("--input unique-appended", tmp_path / "joined")
    assert records(released.fresh("unique-appended")) == two
    unrelated = minhash("--input raw/0.jsonl raw/1.jsonl scored.jsonl", tmp_path / "more")
    assert minhash("--input scored.jsonl --append", shutil.copytree("unique-appended", tmp_path / "grown")) == unrelated
    three = minhash("--input raw", tmp_path / "three")
    chain = minhash("--input unique-first unique-against", tmp_path / "chain")
    assert [row["metadata"] for row in chain] == [row["metadata"] for row in three]


if __name__ == "__main__":
    main(__file__)
