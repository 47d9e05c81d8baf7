"""Each kind of writer on a disk that really fills, and beside a second job."""

import errno
import os
import shutil
import sys

import pytest

from llm_foundry.shared.stages import lock, runner, single_file
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.remote import RemoteFolder
from llm_foundry.shared.utils.errors import UserError

from helpers import (
    BPE,
    ENCODE,
    EXPORT,
    MINHASH,
    PACK,
    PIECES,
    QUALITY,
    SPLIT,
    TRAIN,
    call,
    documents,
    ids,
    main,
    manifest,
    records,
    run,
    snapshot,
    words_of,
    write,
)
from small_disk import small_disk
from web_helpers import CRAWL, LID_MODEL, crawl_files, page, unreliable

PAGE = 4096
CONVERT = "data/formatting/convert"


def texts(folder, count=60):
    return [write(folder / f"{part}.jsonl", documents(count, str(part))) for part in range(3)]


def pretraining(get, given, out):
    from training_helpers import run_flags

    flags = run_flags(get("prepared"), given, max_steps=4, save_steps=2)
    return TRAIN, flags | {"checkpoint": out.parent / "checkpoints", "validation": None}


def post_training(method):
    def command(get, given, out):
        from alignment_helpers import flags_of

        script = f"alignment/{method}"
        return script, flags_of(script, get("base_model"), given, max_steps=2, save_steps=1)

    return command


def crawling(script, **flags):
    return lambda get, given, out: (script, {"crawl": CRAWL, "server": get("crawl"), "workers": 1} | flags)


def classifier(get, given, out):
    from training_helpers import tiny_backbone

    rows = [row | {"score": 1 + number % 5} for number, row in enumerate(documents(60))]
    flags = {"input": write(given / "scored.jsonl", rows), "max_length": 8, "epochs": 1, "eval_steps": 1}
    return "data/filters/train_classifier", flags | {"model": tiny_backbone("bert", get("prepared"), given)}


def generation(get, given, out):
    return "synthetic/generate", {"input": texts(given, 10), **get("server").flags}


def checkpoints(get):
    return get("base_model").parent / "checkpoints"


def simple(script, **flags):
    return lambda get, given, out: (script, {"input": texts(given), "workers": 1} | flags)


LIGHT = {
    "records": simple(CONVERT),
    "parquet": simple(CONVERT, format="parquet"),
}
HEAVY = {
    "workers": simple(QUALITY, language="en", workers=2),
    "minhash": simple(MINHASH, language="en"),
    "bpe": simple(BPE, vocab_size=400, workers=None),
    "sentencepiece": simple(PIECES, vocab_size=400, workers=None),
    "tokens": lambda get, given, out: (
        ENCODE,
        {"input": texts(given), "tokenizer": get("prepared") / "tok", "workers": 1},
    ),
    "split": lambda get, given, out: (SPLIT, {"input": get("prepared") / "tokens", "validation": 3}),
    "rows": lambda get, given, out: (PACK, {"input": get("prepared") / "tokens", "seq_len": 8, "materialize": True}),
    "file": lambda get, given, out: (EXPORT, {"input": get("prepared") / "train", "output": out / "a.parquet"}),
    "pretraining": pretraining,
    "export": lambda get, given, out: ("distributed/export", {"checkpoint": checkpoints(get)}),
    **{method: post_training(method) for method in ("sft", "dpo", "reward", "grpo")},
    "archives": crawling("data/cc/download"),
    "crawl": crawling("data/cc/fineweb2", language="en", lid_model=LID_MODEL, no_url_filter=True, cycle=2),
    "shards": simple(CONVERT, shard_size="1M"),
    "gym": lambda get, given, out: ("alignment/gym/generate", {"language": "en", "count": 200, "task": "addition"}),
    "transplant": lambda get, given, out: (
        "merge/transplant",
        {"model": get("base_model"), "tokenizer": get("prepared") / "tok"},
    ),
    "classifier": classifier,
    "generation": generation,
    "evaluation": lambda get, given, out: ("evals/run", {"model": checkpoints(get), "benchmarks": texts(given, 2)[0]}),
    "merge": lambda get, given, out: (
        "merge/combine",
        {"models": [get("base_model"), *checkpoints(get).glob("step*")]},
    ),
}
WRITERS = [*LIGHT, *(pytest.param(name, marks=pytest.mark.full) for name in HEAVY)]


@pytest.fixture(scope="module")
def server():
    from fake_openai import FakeServer

    with FakeServer() as started:
        yield started


@pytest.fixture(scope="module")
def crawl():
    archives = [[("eng", page("en", f"{archive}/{seed}")) for seed in range(8)] for archive in range(4)]
    with unreliable(crawl_files(archives), lambda path: None) as (address, _):
        yield address


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLM_FOUNDRY_CACHE", str(tmp_path_factory.mktemp("cache")))
        with small_disk(folder) as call_there:
            yield folder, call_there


def command_of(name, request, given, folder):
    out = folder / "out [1] x"
    script, flags = (LIGHT | HEAVY)[name](request.getfixturevalue, given, out)
    return script, words_of(**flags | ({} if name == "file" else {"output": out}))


def products(folder):
    """All but what holds times and paths."""
    varying = ("logs/", ".foundry/", "checkpoints/", "manifest.json", "metrics.jsonl", "results/")
    found = {name: content for name, content in snapshot(folder).items() if not any(map(name.__contains__, varying))}
    assert found
    return found


@pytest.mark.xdist_group("small_disk")
@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_gives_one_message_wherever_it_strikes_and_the_rerun_completes(name, disk, request, tmp_path):
    folder, call_there = disk
    script, words = command_of(name, request, tmp_path / "given", folder)
    code, printed = call_there(script, words, 1 << 30, tmp_path / "clean")
    assert code == 0, printed
    room, failures = PAGE, 0
    while (answer := call_there(script, words, room, tmp_path / "rerun"))[0] != 0:
        code, printed = answer
        errors = [line for line in printed.splitlines() if line.startswith("error: ")]
        assert code == 1 and len(errors) == 1 and "Traceback" not in printed, printed
        assert "No space left on device" in errors[0] and "the same command" in errors[0]
        room, failures = room + max(room // PAGE // 4, 1 + 3 * (name == "workers")) * PAGE, failures + 1
    assert failures >= 1
    assert products(tmp_path / "rerun") == products(tmp_path / "clean")


@pytest.mark.parametrize(
    "name", [each for each in WRITERS if "evaluation" not in str(each) and "workers" not in str(each)]
)
def test_a_second_job_is_refused_and_changes_nothing(name, request, tmp_path, monkeypatch):
    """It starts when the first has written all but its manifest. Evaluations share their folder by design."""
    script, words = command_of(name, request, tmp_path / "given", tmp_path / "both")
    describe, second = runner.StageJob.manifest, []

    def meanwhile(job, *arguments):
        monkeypatch.setattr(runner.StageJob, "manifest", describe)
        before = products(tmp_path / "both")
        second.extend([*call(script, *words, overwrite=True, workers=None), products(tmp_path / "both") == before])
        return describe(job, *arguments)

    monkeypatch.setattr(runner.StageJob, "manifest", meanwhile)
    run(script, *words, workers=None)
    assert second[0] == 2 and "Another job is writing" in second[1] and second[2], second
    assert "already finished" in run(script, *words, workers=None)


def writing(content):
    def work(file):
        file.write(content)
        return {"counts": {}}

    return work


def test_a_file_that_another_job_finished_since_the_first_look_is_not_replaced(tmp_path, monkeypatch):
    out = OutputOptions(tmp_path / "a.txt")

    def overtaken(*arguments):
        monkeypatch.setattr(single_file, "lock_output", lock.lock_output)
        single_file.run_file_stage(runner.StageJob("a", {"n": 1}, []), out, writing(b"first"))
        return lock.lock_output(*arguments)

    monkeypatch.setattr(single_file, "lock_output", overtaken)
    with pytest.raises(UserError, match="results of another job"):
        single_file.run_file_stage(runner.StageJob("a", {"n": 2}, []), out, writing(b"second"))
    assert out.output.read_bytes() == b"first"


def test_a_finished_job_that_is_run_again_leaves_the_work_of_one_that_is_starting(tmp_path):
    job, out = runner.StageJob("a", {}, []), OutputOptions(tmp_path / "out")
    runner.run_stage(job, out, lambda folder: {"counts": {}})
    work = write(OutputDir(out.output).work / "part", b"1")
    with lock.lock_output(out.output / runner.LOCK, out.output):
        runner.run_stage(job, out, None)
        assert work.exists()
    runner.run_stage(job, out, None)
    assert not work.exists()


def test_jobs_on_two_machines_cannot_mix_their_uploads(tmp_path, monkeypatch):
    def on(machine, **flags):
        with monkeypatch.context() as patch:
            patch.setenv("LLM_FOUNDRY_CACHE", str(tmp_path / machine))
            source = write(tmp_path / f"{machine}.jsonl", documents(2, machine))
            return call(CONVERT, input=source, output=f"file://{tmp_path}/out", **flags)

    def interrupt(method, action):
        def meanwhile(*arguments):
            monkeypatch.setattr(RemoteFolder, method, original)
            action(lambda: original(*arguments))

        original = getattr(RemoteFolder, method)
        monkeypatch.setattr(RemoteFolder, method, meanwhile)

    second = []
    interrupt("upload", lambda go_on: (second.extend(on("b", overwrite=True)), go_on()))
    assert on("a")[0] == 0
    assert second[0] == 2 and "Another job is uploading" in second[1]
    assert ids(records(tmp_path / "out")) == ["a-0", "a-1"]

    # Finished by another after this one's first look.
    shutil.rmtree(tmp_path / "out")
    interrupt("check_writable", lambda go_on: on("b"))
    assert "results of another job" in on("a")[1]
    assert ids(records(tmp_path / "out")) == ["b-0", "b-1"]

    # A kill leaves the claim, which only the same working folder takes up.
    interrupt("upload", lambda go_on: (shutil.copytree(tmp_path / "out", tmp_path / "killed"), sys.exit(137)))
    assert on("a", overwrite=True)[0] == 137
    shutil.copytree(tmp_path / "killed", tmp_path / "out", dirs_exist_ok=True)
    assert "or delete" in on("c", overwrite=True)[1]
    assert on("a", overwrite=True)[0] == 0
    assert ids(records(tmp_path / "out")) == ["a-0", "a-1"]

    # The working folder holds the claim's name, so a kill while it is removed must find no claim left.
    claims, remove = [], shutil.rmtree

    def removing(folder, **settings):
        claims.extend(tmp_path.glob("out/.foundry/uploading/*"))
        remove(folder, **settings)

    monkeypatch.setattr(shutil, "rmtree", removing)
    assert on("c", overwrite=True)[0] == 0
    assert not claims and not any((tmp_path / "c/outputs").iterdir())


def test_a_lock_whose_file_was_removed_as_it_was_taken_is_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(lock.fcntl, "flock", lambda *_: (tmp_path / "lock").unlink(missing_ok=True))
    with pytest.raises(UserError, match="Another job"), lock.lock_output(tmp_path / "lock", tmp_path):
        pass


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, 524])
def test_without_flock_the_file_of_a_killed_job_keeps_nobody_out(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(lock.fcntl, "flock", unsupported)
    write(tmp_path / "out/.foundry/lock", b"1234\nanother-node\n")
    printed = run(QUALITY, input=write(tmp_path / "a.jsonl", documents(2)), output=tmp_path / "out", language="en")
    assert "has no locks" in printed
    assert manifest(tmp_path / "out")["counts"]["written"] == 2


HOLDER = """
import fcntl, runpy, sys, time
from pathlib import Path
runpy.run_path("shared/checkout.py")
from llm_foundry.shared.stages.lock import lock_output
fcntl.flock = lambda *_: None  # as Lustre's localflock is to another node
with lock_output(Path(sys.argv[1]), "out"):
    print("holding", flush=True)
    time.sleep(float(sys.argv[2]))
"""


@pytest.mark.full
def test_slurm_guards_an_output_where_each_node_grants_the_same_lock(cluster, tmp_path):
    holder = f"python {write(tmp_path / 'holder.py', HOLDER.encode())} {tmp_path / 'lock'}"
    first = cluster.sbatch("--wrap", f"{holder} 300")
    try:
        cluster.until(lambda: "holding" in cluster.log(first), 60)
        assert f"Another job is writing to out (Slurm job {first} on" in cluster.run(*holder.split(), 0).stderr
    finally:
        cluster.ask("scancel", first)
        cluster.drain()
    assert cluster.ask(*holder.split(), 0) == "holding"


if __name__ == "__main__":
    main(__file__)
